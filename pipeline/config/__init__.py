"""The config: its keys (`schema`), and reading it from YAML with errors that name the key (`load`)."""

from pipeline.config.load import load_config, validate
from pipeline.config.schema import Config

__all__ = ["Config", "load_config", "validate"]
