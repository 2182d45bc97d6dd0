"""The features that an SVM takes of a pixel: each channel's mean and standard deviation in boxes around it."""

from dataclasses import dataclass

from pipeline.base.geometry import Vec, vec


@dataclass(frozen=True)
class Neighbourhood:
    """A box of 2 * radius + 1 pixels along each axis, and the statistics taken in it.

    Pixels that are masked or outside the image are left out.
    """

    radii: Vec  # with no radius, the mean is the pixel's own feature
    mean: bool
    std: bool


@dataclass(frozen=True)
class LocalStatistics:
    """The list of a pixel's features.

    They come neighbourhood by neighbourhood: each channel's mean, then each channel's standard deviation.
    """

    channels: int
    neighbourhoods: tuple[Neighbourhood, ...]

    @property
    def halo(self) -> Vec:
        """The largest radius along each axis."""
        return vec(max(box.radii[axis] for box in self.neighbourhoods) for axis in range(3))

    @property
    def features(self) -> int:
        """The number of features."""
        return self.channels * sum(box.mean + box.std for box in self.neighbourhoods)

    def rows(self) -> list[tuple[Vec, int, int, int]]:
        """For each neighbourhood and channel: the radii, the channel, the mean's row and the standard deviation's row.

        The row of a statistic that is not taken is -1.
        """
        rows, first = [], 0
        for box in self.neighbourhoods:
            second = first + self.channels * box.mean
            rows += [
                (box.radii, c, first + c if box.mean else -1, second + c if box.std else -1)
                for c in range(self.channels)
            ]
            first = second + self.channels * box.std
        return rows
