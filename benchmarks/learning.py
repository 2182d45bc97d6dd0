"""k-means and the SVM, beside PyTorch on a GPU and scikit-learn on one core; and the SVM's F1 on real nuclei."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import tifffile
from skimage.color.colorconv import rgb2luv
from sklearn.cluster import KMeans
from sklearn.metrics import f1_score
from sklearn.svm import SVC
from threadpoolctl import threadpool_limits

import pipeline
from benchmarks.common import Row, cpu_seconds, crop_of, median_seconds, write_mosaic
from pipeline.algorithms.svm import SvmWeights
from pipeline.api.train import train
from pipeline.backends import get_backend
from pipeline.config import load_config

VECTORS, FEATURES = 2048, 16
PREDICTION = f"RBF prediction, {VECTORS:,} support vectors, {FEATURES} features"
_FLOAT32 = np.dtype(np.float32)
_QUIET = {"compute": {"device": "cpu", "threads": 1}, "cluster": {"dashboard": None}}


def fitted_svc() -> tuple[SVC, SvmWeights]:
    """With random labels and a small C, every training point is a support vector."""
    points = np.random.default_rng(0).normal(size=(VECTORS, FEATURES))
    svc = SVC(C=0.01, gamma=1 / FEATURES).fit(points, np.arange(VECTORS) % 2)
    assert len(svc.support_) == VECTORS
    return svc, SvmWeights.of(svc, np.zeros(FEATURES), np.ones(FEATURES))


def gpu_rows(slide: Path) -> Iterator[Row]:
    """The points are on the GPU already. PyTorch gets the best of three chunk sizes."""
    try:
        import torch
    except ImportError:
        yield Row("nearest centre and RBF prediction on the GPU", "not run: their peer, PyTorch, is missing")
        return
    for features, clusters, count, target in ((3, 16, 2**26, 3), (32, 256, 2**23, 1.5)):
        yield _nearest_row(torch, features, clusters, count, target)
    yield _prediction_row(torch)


def _nearest_row(torch: Any, features: int, clusters: int, count: int, target: float) -> Row:
    backend = get_backend("cuda")
    points, centres = torch.randn(count, features, device="cuda"), torch.randn(clusters, features, device="cuda")
    norms = centres.square().sum(1)

    def theirs(chunk: Any) -> tuple[Any, Any]:
        distances, labels = torch.addmm(norms, chunk, centres.T, alpha=-2).min(1)
        return labels, distances + chunk.square().sum(1)

    host_centres = centres.cpu().numpy()
    with backend.stream():
        resident, marker = backend.to_device(points.cpu().numpy()), backend.to_device(np.zeros(1))
        labels = backend.to_host(backend.nearest(resident, host_centres, planar=False)[0])
        ours = median_seconds(lambda: (backend.nearest(resident, host_centres, planar=False), backend.to_host(marker)))
    assert (theirs(points[:100_000])[0].cpu().numpy() == labels[:100_000]).mean() > 0.999
    peer = _best_chunked(torch, theirs, points, clusters)
    return _versus(f"nearest centre, d={features}, K={clusters}", count / ours, count / peer, "PyTorch", target)


def _prediction_row(torch: Any) -> Row:
    backend, (_, weights) = get_backend("cuda"), fitted_svc()
    points, gamma = torch.randn(2**22, FEATURES, device="cuda"), weights.kernel.gamma
    vectors, coefficients = (
        torch.tensor(a, dtype=torch.float32, device="cuda") for a in (weights.vectors, weights.coefficients[:, 0])
    )
    norms = -gamma * vectors.square().sum(1)

    def theirs(chunk: Any) -> Any:
        matrix = torch.addmm(norms, chunk, vectors.T, alpha=2 * gamma).sub_(gamma * chunk.square().sum(1, keepdim=True))
        return matrix.exp_() @ coefficients + weights.intercepts[0] <= 0

    with backend.stream():
        resident = backend.to_device(points.T.cpu().numpy())
        classes = backend.predict(resident, weights, _FLOAT32)
        ours = median_seconds(lambda: backend.predict(resident, weights, _FLOAT32))
    assert (theirs(points[:100_000]).cpu().numpy() == classes[:100_000]).mean() > 0.999
    peer = _best_chunked(torch, theirs, points, VECTORS)
    return _versus(PREDICTION, len(points) / ours, len(points) / peer, "PyTorch", 5)


def _best_chunked(torch: Any, work: Callable[[Any], Any], points: Any, columns: int) -> float:
    def seconds(rows: int) -> float:
        return median_seconds(lambda: ([work(chunk) for chunk in points.split(rows)], torch.cuda.synchronize()))

    return min(seconds(2**power // columns) for power in (23, 26, 29))


def cpu_rows(slide: Path) -> Iterator[Row]:
    (svc, weights), backend = fitted_svc(), get_backend("cpu")
    points = np.random.default_rng(1).normal(size=(400_000, FEATURES)).astype(np.float32)
    few, planar = points[:20_000], backend.to_device(points.T)
    assert (backend.predict(few.T, weights, _FLOAT32) == svc.predict(few)).mean() > 0.999
    ours, peer = cpu_seconds(lambda: backend.predict(planar, weights, _FLOAT32)), cpu_seconds(lambda: svc.predict(few))
    yield _versus(f"{PREDICTION}, one core", len(points) / ours, len(few) / peer, "`SVC.predict`", 20)
    yield _kmeans_row(slide)


def _kmeans_row(slide: Path, side: int = 4096, clusters: int = 8) -> Row:
    """Ours is the whole run, from a JPEG file to the result folder. `KMeans` is given the features in memory.

    Both start from the same centres, and take at most the iterations that ours needs to converge.
    """
    with tempfile.TemporaryDirectory() as name, threadpool_limits(1):
        image = write_mosaic(Path(name, "mosaic.tif"), crop_of(slide), side)

        def run(**kmeans: Any) -> dict[str, Any]:
            config = {"input": {"path": image}, "kmeans": kmeans, "output": {"path": Path(name, "out")}, **_QUIET}
            return _run(config).summary["kmeans"]

        start, found = run(clusters=clusters, max_iter=0)["centers"], {}
        ours = cpu_seconds(lambda: found.update(run(init=start)))
        features = rgb2luv(tifffile.imread(image).astype(np.float32) / 255).reshape(-1, 3)
        theirs = KMeans(clusters, init=np.array(start), n_init=1, tol=0, max_iter=found["iterations"])
        peer = cpu_seconds(lambda: theirs.fit(features))
    measure = f"k-means of a {side}² H&E mosaic, K={clusters}, {theirs.n_iter_} iterations, one core"
    return _versus(measure, side**2 / ours, side**2 / peer, "`KMeans`", 10)


def nuclei_rows(slide: Path) -> Iterator[Row]:
    """The images are those in the folder `nuclei` beside the slide's. The first two by name train; the others test."""
    images = sorted((slide.parents[1] / "nuclei").glob("histology_??????????.png"))
    if len(images) < 4:
        yield Row("F1 of nuclei", "not run: the folder of nuclei is missing")
        return
    nuclei = {image: imagecodecs.imread(image.with_stem(f"{image.stem}_labels")) > 0 for image in images}
    for over in ("pixels", "regions"):
        with tempfile.TemporaryDirectory() as name:
            for image in images[:2]:
                tifffile.imwrite(Path(name, f"{image.stem}.tif"), nuclei[image].astype(np.uint8) + 1)
            svm = {"over": over, "annotations": Path(name, "{stem}.tif")}
            config = {"input": {"path": images[:2]}, "svm": svm, "output": {"path": Path(name, "model")}, **_QUIET}
            train(load_config(config | ({"meanshift": {}} if over == "regions" else {})))
            config["svm"] = {"model": Path(name, "model", "model.npz")}
            found = [
                _run(config | {"input": {"path": image}, "output": {"path": Path(name, image.stem)}}).classes[:]
                for image in images[2:]
            ]
        truth = np.concatenate([nuclei[image].ravel() for image in images[2:]])
        f1 = f1_score(truth, np.concatenate([classes.ravel() == 2 for classes in found]))
        yield Row(f"F1 of nuclei in two held-out images, SVM over {over}", f"{f1:.3f}")


def _run(config: dict[str, Any]) -> pipeline.Result:
    return pipeline.Result(pipeline.run(config, overwrite=True).path)


def _versus(measure: str, ours: float, theirs: float, peer: str, target: float) -> Row:
    result = f"{ours / 1e6:,.5g} million points/s, {ours / theirs:.1f} times {peer} ({theirs / 1e6:,.4g})"
    return Row(measure, result, f"{target} times", ours >= target * theirs)
