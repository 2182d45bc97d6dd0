"""The errors that users are meant to see."""


class UserError(ValueError):
    """Something the user can fix: the config, the input or the device.

    The message names the file or key in a line or two. The command line prints it and exits with status 2.
    """


class SetupError(UserError):
    """A fault of the cluster, the device or the output folder, not of one input. It ends a batch."""


class RunError(RuntimeError):
    """The run failed through no fault of the config, and the same command resumes it. The exit status is 1."""
