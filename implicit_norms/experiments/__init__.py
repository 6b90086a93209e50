"""Experiments described by TOML files: config -> sweep -> figures and a report.

A config is a sweep that needs no Python. This package adds no numerics of its own to that sweep: it
turns tables into the arguments of `sweep`, and the result into files. `running.run` takes these
steps, which is also the order in which to read:

  loading    text -> `Config`. It applies [[cases]] and [quick], and runs every check of
             `schema/` and a rehearsal of the claims.
  output     refuses an `--out` folder in which something would be lost, and finds the
             checkpoints there.
  sweeping   `Config` -> one or more calls of `sweep` -> one dataset. `building/` makes the
             problem, the optimizers and the metrics that it passes.
  claims/    dataset -> verdicts.
  figures    dataset -> images.
  report     all of these -> the summary table and the page.

Two rules shape the code. Every mistake that the text or the data can reveal is found before any
work, since a sweep may take hours, and is told in one line that names the key. And a stored run is
recognised by a hash of the checked tables, so the names, order and defaults of keys are part of a
file format: see `output.settings_key` before changing any.
"""

from implicit_norms.experiments.running import run
from implicit_norms.experiments.schema.keys import ConfigError

__all__ = ["ConfigError", "run"]
