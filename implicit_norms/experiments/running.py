"""Runs a config from end to end."""

import os
from pathlib import Path

import jax
import xarray as xr

from implicit_norms.core.checks import warn
from implicit_norms.core.types import Device
from implicit_norms.experiments.checkpoints import Checkpoints
from implicit_norms.experiments.claims.verdicts import Verdict, claims_csv, judge
from implicit_norms.experiments.figures import figure_names, render_figures
from implicit_norms.experiments.loading import load_config
from implicit_norms.experiments.output import CLAIMS, RESULTS, SIGNATURE, RunFolder
from implicit_norms.experiments.report import render_report
from implicit_norms.experiments.schema.config import Config
from implicit_norms.experiments.schema.errors import ConfigError
from implicit_norms.experiments.schema.identity import settings_key
from implicit_norms.experiments.schema.tables import (
    CASE,
)
from implicit_norms.experiments.summary import summarize
from implicit_norms.experiments.sweeping import Progress, sweep_config
from implicit_norms.reports.pages import REPORT, Image
from implicit_norms.sweeps.checkpoints import source_code
from implicit_norms.sweeps.placement import choose_devices
from implicit_norms.sweeps.storage import load_results, provenance, save_results


def _devices(config: Config, device: str | None) -> tuple[Device, ...]:
    """A TPU only emulates float64, so a config that asks for it runs on the CPU."""
    devices = choose_devices(device)
    float64 = any(case.training.float64 for case in config.cases.values() or [config])
    return choose_devices("cpu") if float64 and devices[0].platform == "tpu" else devices


def _stored(out: Path) -> xr.Dataset | None:
    try:
        return load_results(out / RESULTS)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def check_output(config: Config, out: Path) -> None:
    """Raises ConfigError if writing into `out` would lose a user's file, or a fuller result."""
    names = [RESULTS, REPORT, *figure_names(config)]
    RunFolder(out).check([*names, CLAIMS] if config.claims else names)
    if (stored := _stored(out)) is None:
        return
    if config.quick and not stored.attrs.get("quick"):
        raise ConfigError(f"--out: {out} holds a full-size result; name another folder for --quick")
    for case in config.absent:
        if CASE in stored.dims and case in stored[CASE].values.tolist():
            raise ConfigError(f"--out: {out} holds the case {case}; pass --data, or another folder")


def finished(config: Config, out: Path, device: str | None) -> xr.Dataset | None:
    """Returns the result in `out`, if these settings, this code and this kind of device made it."""
    stored = _stored(out)
    wanted = {
        "settings_key": settings_key(config),
        "source_key": source_code(),
        **provenance(_devices(config, device)[0]),
    }
    return stored if stored is not None and wanted.items() <= stored.attrs.items() else None


def compute(
    config: Config, out: Path, progress: Progress = None, device: str | None = None
) -> xr.Dataset:
    """Returns the sweep of a checked config, with a checkpoint in `out`."""
    devices = _devices(config, device)
    if devices != choose_devices(device):
        warn(f"{config.name} runs on the CPU: it sets training.float64, which a TPU lacks.")
    with jax.default_device(devices[0]):
        if config.quick:  # it is over sooner than a checkpoint would repay
            return sweep_config(config, progress, None, devices)
        checkpoints = Checkpoints(config, out)
        with checkpoints.tidied():
            return sweep_config(config, progress, checkpoints, devices)


def publish(
    config: Config, result: xr.Dataset, out: Path, device: str | None
) -> tuple[list[Image], list[Verdict]]:
    """Writes the result, stamped with its config, and its report. Returns figures and verdicts."""
    # A figure of boundaries draws its seed's rows again.
    with jax.default_device(_devices(config, device)[0]):
        images, verdicts = render_figures(config, result), judge(config, result)
    result.attrs.update(
        title=config.title,
        config=config.text,
        quick=int(config.quick),
        settings_key=settings_key(config),
        source_key=source_code(),
        generator=SIGNATURE,
        figures=" ".join(images),
    )
    report = render_report(config, summarize(config, result), list(images.values()), verdicts)
    with RunFolder(out).staged() as folder:
        save_results(result, folder / RESULTS)
        (folder / REPORT).write_text(report, encoding="utf-8")
        if verdicts:
            rows = claims_csv((config.name, verdict) for verdict in verdicts)
            (folder / CLAIMS).write_text(rows, encoding="utf-8")
        for name, image in images.items():
            (folder / name).write_bytes(image.content)
    return list(images.values()), verdicts


def run(
    config: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    progress: Progress = None,
    device: str | None = None,
    quick: bool = False,
    data: str | os.PathLike[str] | None = None,
) -> xr.Dataset:
    """Runs a config and writes its report, as `implicit-norms run CONFIG --out OUT` does.

    Args:
      config: the path of a TOML file, or the name of a bundled config.
      out: the folder for results.nc, the PNG figures and report.html. It keeps the runs, so a
        config with more seeds, grid values or optimizers computes only the new ones. Another
        experiment's result there moves to a subfolder, which a warning names.
      progress: as in `sweep`.
      device: `cpu`, `gpu` or `tpu`; by default JAX's own choice.
      quick: apply the config's [quick] table.
      data: the folder of published data sets, for a config that names none.

    Returns:
      The dataset that results.nc holds. It is that of `sweep`, with a dimension `case` if the
      config has cases.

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
    checked = load_config(config, quick=quick, folder=None if data is None else Path(data))
    check_output(checked, Path(out))
    result = compute(checked, Path(out), progress, device)
    publish(checked, result, Path(out), device)
    return result
