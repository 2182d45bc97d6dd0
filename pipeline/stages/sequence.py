"""Which stages a config asks for, and their order. Each is imported only if it runs, to save start-up time."""

from typing import TYPE_CHECKING

from pipeline.config import Config
from pipeline.results.record import ChunksRecord, Findings, KMeansRecord, SvmRecord
from pipeline.stages.layers import NumberedLayer
from pipeline.stages.regions import make_regions
from pipeline.stages.runner import StageRunner

if TYPE_CHECKING:
    from pipeline.learning.model import Model


def run_stages(runner: StageRunner, config: Config) -> Findings:
    """Run the stages that the config has sections for, and return what they found."""
    plan, model = runner.context.plan, None
    if config.svm:
        from pipeline.stages.svm import begin_model

        finish_model = begin_model(runner, config)
    regions = _regions(runner, config)
    if config.svm:
        model = finish_model(regions.stored if regions else None)
    kmeans, svm = _learn(runner, config, regions, model) if config.learns else (None, None)
    chunk = list(plan.chunk[-plan.image.ndim :])
    return Findings(
        regions=regions.count if regions else None,
        chunks=ChunksRecord(total=len(plan.chunks), reused=runner.reused_chunks or 0, shape=chunk),
        meanshift=plan.meanshift if config.learns else None,
        kmeans=kmeans,
        svm=svm,
    )


def _regions(runner: StageRunner, config: Config) -> NumberedLayer | None:
    if config.regions_from:
        from pipeline.stages.reuse import reuse_regions

        return reuse_regions(runner, config)
    return make_regions(runner, config.output.filtered) if runner.context.plan.region_spec else None


def _learn(
    runner: StageRunner, config: Config, regions: NumberedLayer | None, model: "Model | None"
) -> tuple[KMeansRecord | None, SvmRecord | None]:
    """k-means and the SVM: those over regions together, then those over pixels."""
    kmeans = svm = None
    if regions:
        from pipeline.stages.assign import assign

        kmeans, svm = assign(
            runner,
            regions,
            config.kmeans if config.kmeans and config.kmeans.over == "regions" else None,
            model if model and model.spec.over == "regions" else None,
        )
    if config.kmeans and config.kmeans.over == "pixels":
        from pipeline.stages.kmeans import cluster_pixels

        kmeans = cluster_pixels(runner, config.kmeans)
    if model and model.spec.over == "pixels":
        from pipeline.stages.svm import classify_pixels

        svm = classify_pixels(runner, model)
    return kmeans, svm
