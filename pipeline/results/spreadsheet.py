"""Text that a spreadsheet shows as it is."""


def as_text(value: str) -> str:
    """A CSV cell that no spreadsheet takes for a formula: one that starts like a formula gets an apostrophe first."""
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r")) else value
