"""Which stages a config asks for, and their order. Each is imported only if it runs, to save start-up time."""

from pipeline.config import Config
from pipeline.results.record import ChunksRecord, Findings
from pipeline.stages.layers import NumberedLayer
from pipeline.stages.regions import make_regions
from pipeline.stages.runner import StageRunner


def run_stages(runner: StageRunner, config: Config) -> Findings:
    """Run the stages that the config has sections for, and return what they found."""
    plan, kmeans_over, svm_over = runner.context.plan, config.kmeans and config.kmeans.over, None
    if config.svm:
        from pipeline.stages.svm import Training, classify_pixels

        training = Training(runner, config)
        svm_over = training.over
    is_assigned = "regions" in (kmeans_over, svm_over) or bool(config.regions_from)
    regions = _regions(runner, config, table_is_final=not is_assigned)
    model = training.finish(regions.stored if regions else None) if config.svm else None

    kmeans = svm = None
    if regions and is_assigned:
        from pipeline.stages.assign import assign

        kmeans, svm = assign(
            runner,
            regions,
            config.kmeans if kmeans_over == "regions" else None,
            model if svm_over == "regions" else None,
        )
    if config.kmeans and kmeans_over == "pixels":
        from pipeline.stages.kmeans import cluster_pixels

        kmeans = cluster_pixels(runner, config.kmeans)
    if model and svm_over == "pixels":
        svm = classify_pixels(runner, model)

    chunk = list(plan.chunk[-plan.image.ndim :])
    return Findings(
        regions=regions.count if regions else None,
        chunks=ChunksRecord(total=len(plan.chunks), reused=runner.reused_chunks or 0, shape=chunk),
        meanshift=plan.meanshift if config.learns else None,
        kmeans=kmeans,
        svm=svm,
    )


def _regions(runner: StageRunner, config: Config, table_is_final: bool) -> NumberedLayer | None:
    if config.regions_from:
        from pipeline.stages.reuse import reuse_regions

        return reuse_regions(runner, config)
    return make_regions(runner, config.output.filtered, table_is_final) if runner.context.plan.region_spec else None
