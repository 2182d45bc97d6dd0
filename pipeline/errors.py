"""The one error that users are meant to see."""


class UserError(ValueError):
    """Something the user can fix: the config, the input or the device.

    The message names the file or key in a line or two. The command line prints it and exits with status 2.
    """
