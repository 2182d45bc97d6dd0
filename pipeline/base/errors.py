"""The errors that users are meant to see."""

from typing import Any

from pipeline.base.redaction import without_secrets


class UserError(ValueError):
    """An error that the user can fix, in the config, the input or the device.

    The message names the file or key in a line or two. The command line prints it and exits with status 2.

    Examples
    --------
    >>> import pipeline
    >>> try:
    ...     pipeline.run({"input": {"path": "a.tif"}, "meanshift": {"radius": 7}, "output": {"path": "out"}})
    ... except pipeline.UserError as error:
    ...     print(error)
    meanshift.radius is not a known key; did you mean meanshift.link_radius?
    """

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class SetupError(UserError):
    """An error of the cluster, the device or the output folder, not of one input. Such an error ends a batch."""


class DamagedError(UserError):
    """A file that seamfree stored is missing, or is not as it was written. A run repairs its own unfinished files."""

    def __init__(self, path: Any, state: str = "damaged") -> None:
        """`path` is the file's `Location`."""
        super().__init__(path, state)
        self.path = path
        self.state = state

    def __str__(self) -> str:
        return f"{self.path} is {self.state}"


class RunError(RuntimeError):
    """The run failed though nothing is wrong with the config. The same command resumes it. The exit status is 1."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())
