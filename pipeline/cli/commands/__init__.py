"""One module for each command. It has `add_parser(commands)`, and imports what it needs only when it runs."""
