import numpy as np

from pipeline.algorithms.run_lengths import RunLengths


def test_single_pixels_are_read_from_their_runs():
    labels = np.random.default_rng(0).integers(0, 3, (2, 5, 70)).astype(np.uint32)
    labels[1, 2] = 7  # each word is one run
    places = np.argwhere(np.ones_like(labels))
    assert np.array_equal(RunLengths.encode(labels).at(places), labels.ravel())
