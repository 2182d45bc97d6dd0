"""The version of seamfree."""

__version__ = "0.2.0"
