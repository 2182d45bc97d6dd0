"""The options of the commands that take a config."""

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.config import Config


def add_config_options(parser: argparse.ArgumentParser) -> None:
    """Add the config's path, and the options that change its keys."""
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, such as configs/slide.yaml")
    parser.add_argument("--input", metavar="PATH", help="in place of input.path")
    parser.add_argument("--output", metavar="DIR", help="in place of output.path")
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a dotted key and a YAML value; may be repeated"
    )


def overrides_from(options: argparse.Namespace) -> list[tuple[str, Any]]:
    """The keys that the options change, with their values."""
    from pipeline.config.load import parse_setting

    paths = [
        (key, path)
        for key, path in (("input.path", options.input), ("output.path", options.output))
        if path is not None
    ]
    return [*map(parse_setting, options.set), *paths]


def config_from(options: argparse.Namespace) -> "Config":
    """The config, with those changes."""
    from pipeline.config import load_config

    return load_config(options.config, overrides_from(options))
