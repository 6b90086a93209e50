"""Experiments described by TOML files: config -> sweep -> figures and a report."""

from implicit_norms.experiments.running import run
from implicit_norms.experiments.schema.keys import ConfigError

__all__ = ["ConfigError", "run"]
