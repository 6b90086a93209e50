"""Experiments described by TOML files: config -> sweep -> figures and a report."""

from implicit_norms.experiments._fields import ConfigError
from implicit_norms.experiments._run import run

__all__ = ["ConfigError", "run"]
