"""Runs a config from end to end."""

import contextlib
import hashlib
import importlib.metadata
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xarray as xr

from implicit_norms.experiments._config import Config, load_config
from implicit_norms.experiments._figures import figure_names, render_figures
from implicit_norms.experiments._metrics import for_sweep
from implicit_norms.experiments._optimizers import optimizer_factory
from implicit_norms.experiments._output import REPORT, RESULTS, SIGNATURE, check_folder, staged
from implicit_norms.experiments._problem import problem_factory
from implicit_norms.experiments._report import render_report
from implicit_norms.experiments._summary import summarize
from implicit_norms.sweeps.placement import choose_devices
from implicit_norms.sweeps.storage import save_results
from implicit_norms.sweeps.sweep import sweep

Progress = bool | Callable[[int, int], None] | None


def _versions() -> dict[str, str]:
    wanted = ("implicit-norms", "jax", "optax", "neural-tangents")
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in wanted}
    return {name: package.version for name, package in found.items() if package}


def sweep_config(config: Config, progress: Progress = None, **options: Any) -> xr.Dataset:
    """Returns the sweep that a config describes."""
    passed = ("steps", "seeds", "batch_size", "record", "spacing")
    return sweep(
        problem_factory(config),
        {name: optimizer_factory(optimizer) for name, optimizer in config.optimizers.items()},
        grid=config.grid or None,
        metrics=for_sweep(config.training["metrics"]),
        progress=progress,
        **options,
        **{name: config.training[name] for name in passed},
    )


def run_config(
    config: Config, out: Path, progress: Progress = None, device: str | None = None
) -> xr.Dataset:
    """Sweeps a checked config, and writes its result into `out`."""
    names = figure_names(config)
    check_folder(out, [RESULTS, REPORT, *names])
    devices = choose_devices(device)
    # Named after the config, so that editing it starts afresh and leaves the old run resumable.
    checkpoint = out / f".checkpoint-{hashlib.sha256(config.text.encode()).hexdigest()[:12]}"
    try:
        result = sweep_config(config, progress, checkpoint=checkpoint, devices=devices)
    except (ValueError, MemoryError):
        if not any(checkpoint.glob("*.npz")):  # a refused run leaves nothing behind
            shutil.rmtree(checkpoint, ignore_errors=True)
            with contextlib.suppress(OSError):
                out.rmdir()
        raise
    result = result.assign_attrs(
        title=config.title, config=config.text, generator=SIGNATURE, figures=" ".join(names)
    )
    images = render_figures(config, result)
    report = render_report(config, summarize(config, result), images.values(), _versions())
    with staged(out) as folder:
        save_results(result, folder / RESULTS)
        (folder / REPORT).write_text(report, encoding="utf-8")
        for name, image in images.items():
            (folder / name).write_bytes(image.png)
    shutil.rmtree(checkpoint, ignore_errors=True)
    return result


def run(
    config: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    progress: Progress = None,
    device: str | None = None,
) -> xr.Dataset:
    """Does what `implicit-norms run CONFIG --out OUT` does, and returns the sweep's result.

    Args:
      config: the path of a TOML file, or the name of a bundled config.
      out: the folder for results.nc, the PNG figures and report.html.
      progress: as in `sweep`.
      device: `cpu`, `gpu` or `tpu`; by default JAX's own choice.

    Raises:
      ConfigError: before any work, if the config or the folder cannot be used.

    Example:
      >>> import pathlib, tempfile
      >>> from implicit_norms import experiments
      >>> with tempfile.TemporaryDirectory() as folder:
      ...     config = pathlib.Path(folder, "small.toml")
      ...     _ = config.write_text('''
      ...         data = { source = "gaussian", dimension = 8, train = 4 }
      ...         training = { steps = 10, seeds = 2 }
      ...         optimizers = [{ kind = "sgd", learning_rate = [0.01, 0.1] }]
      ...         figures = []''')
      ...     experiments.run(config, folder)["test_loss"].dims
      ('optimizer', 'seed', 'learning_rate', 'step')
    """
    return run_config(load_config(config), Path(out), progress, device)
