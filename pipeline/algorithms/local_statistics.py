"""The features that an SVM takes of a pixel: means and standard deviations of each channel in boxes round it."""

from dataclasses import dataclass

from pipeline.base.geometry import Vec, vec


@dataclass(frozen=True)
class Neighbourhood:
    """A box of 2 * radius + 1 pixels along each axis. Pixels that are masked or outside the image do not count."""

    radii: Vec  # with no radius, the mean is the pixel's own feature
    mean: bool
    std: bool


@dataclass(frozen=True)
class LocalStatistics:
    """The features come neighbourhood by neighbourhood: each channel's mean, then each channel's deviation."""

    channels: int
    neighbourhoods: tuple[Neighbourhood, ...]

    @property
    def halo(self) -> Vec:
        return vec(max(box.radii[axis] for box in self.neighbourhoods) for axis in range(3))

    @property
    def features(self) -> int:
        return self.channels * sum(box.mean + box.std for box in self.neighbourhoods)

    def rows(self) -> list[tuple[Vec, int, int, int]]:
        """For each neighbourhood and channel: the radii, the channel, and the rows of its mean and deviation, or -1."""
        rows, first = [], 0
        for box in self.neighbourhoods:
            second = first + self.channels * box.mean
            rows += [
                (box.radii, c, first + c if box.mean else -1, second + c if box.std else -1)
                for c in range(self.channels)
            ]
            first = second + self.channels * box.std
        return rows
