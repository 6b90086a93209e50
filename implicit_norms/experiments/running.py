"""Runs one config from end to end, or all the bundled ones.

`run` is four steps: `load_config`, `check_output`, `compute` and `publish`. All that can refuse
comes before the long step, and only the last one touches an earlier result. The command line takes
the same steps itself, to print between them, and so does `reproduce_all`, which checks every config
before it computes any, and computes the next while it publishes one.
"""

import functools
import hashlib
import os
import sys
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import xarray as xr

from implicit_norms.core.checks import warn
from implicit_norms.core.types import Device
from implicit_norms.experiments.claims.verdicts import Verdict, claims_csv, judge
from implicit_norms.experiments.figures import figure_names, render_figures
from implicit_norms.experiments.loading import bundled_configs, load_config
from implicit_norms.experiments.output import (
    CLAIMS,
    RESULTS,
    SIGNATURE,
    Checkpoints,
    RunFolder,
    settings_key,
)
from implicit_norms.experiments.report import Section, render_index, render_report, summarize
from implicit_norms.experiments.schema.config import CASE, Config
from implicit_norms.experiments.schema.keys import ConfigError, fail, show, suggest
from implicit_norms.experiments.sweeping import sweep_config
from implicit_norms.reports.pages import REPORT, Image
from implicit_norms.sweeps.observers import ProgressLike
from implicit_norms.sweeps.placement import choose_devices, one_blas_thread
from implicit_norms.sweeps.store.files import load_results, provenance, save_results


@functools.cache
def source_code() -> str:
    """A hash of the library, since a report that other code made is drawn again."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _devices(config: Config, device: str | None) -> tuple[Device, ...]:
    """A TPU only emulates float64, so a config that asks for it runs on the CPU."""
    devices = choose_devices(device)
    float64 = any(case.training.float64 for case in config.cases.values() or [config])
    return choose_devices("cpu") if float64 and devices[0].platform == "tpu" else devices


def _stored(out: Path) -> xr.Dataset | None:
    """The result in `out`, or None if there is none that can be read."""
    try:
        return load_results(out / RESULTS)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def check_output(config: Config, out: Path) -> None:
    """Raises ConfigError if writing into `out` would lose a user's file, or a fuller result.

    A quick run, or one that lacks a data set, would only push a fuller result into a subfolder. But
    it is far more likely a forgotten flag than a wish, so it is refused.
    """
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
    """Returns the result in `out`, if these settings, this code and this kind of device made it.

    The claims and the look of the figures are no part of that, so they can be edited and published
    again without any training.
    """
    stored = _stored(out)
    wanted = {
        "settings_key": settings_key(config),
        "source_key": source_code(),
        **provenance(_devices(config, device)[0]),
    }
    return stored if stored is not None and wanted.items() <= stored.attrs.items() else None


def compute(
    config: Config, out: Path, progress: ProgressLike = None, device: str | None = None
) -> xr.Dataset:
    """Returns the sweep of a checked config, with a checkpoint in `out`.

    It writes nothing else there, so an earlier result stays whole until `publish`.
    """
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
    """Writes the result, stamped with its config, and its report. Returns figures and verdicts.

    Figures and verdicts are made in memory first, so that a failure there leaves the folder as it
    was. The stamps are what `finished`, `check_output` and `RunFolder` later know the result by.
    """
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
    progress: ProgressLike = None,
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


def reproduce_all(
    out: Path,
    *,
    quick: bool = False,
    only: Collection[str] = (),
    data: Path | None = None,
    device: str | None = None,
) -> list[tuple[str, Verdict]]:
    """Writes a folder for each experiment, then report.html and claims.csv, into `out`.

    Returns each verdict beside the name of its experiment, and prints a line to standard error as
    each experiment ends.

    An experiment that has finished there, with the same settings and code, is not run again. It is
    part of the report even if `only` does not name it.
    """
    bundled = bundled_configs()
    for prefix in only:
        if not any(name.startswith(prefix) for name in bundled):
            fail("--only", f"no name starts with {show(prefix)}; {suggest(prefix, bundled)}")
    chosen = [name for name in bundled if not only or name.startswith(tuple(only))]
    configs = {
        name: load_config(path, quick=quick, folder=data)
        for name, path in bundled.items()
        if name in chosen or (out / name).exists()
    }
    RunFolder(out).check([REPORT, CLAIMS])
    for name, config in configs.items():
        check_output(config, out / name)
    stored = {name: finished(config, out / name, device) for name, config in configs.items()}
    names = [name for name in configs if name in chosen or stored[name] is not None]
    stopped, start, sections = threading.Event(), time.monotonic(), []

    def stop_if_asked(*_: int) -> None:
        """Ctrl-C reaches only the main thread. As a sweep's `progress`, this ends the others."""
        if stopped.is_set():
            raise KeyboardInterrupt

    def result_of(name: str) -> xr.Dataset:
        kept = stored[name]
        return compute(configs[name], out / name, stop_if_asked, device) if kept is None else kept

    # With two at a time, one runs while the other is traced. An accelerator's memory holds one.
    pool = ThreadPoolExecutor(2 if choose_devices(device)[0].platform == "cpu" else 1)
    with one_blas_thread(True):
        try:
            for name, result in zip(names, pool.map(result_of, names), strict=True):
                config = configs[name]
                sections.append(Section(name, config, *publish(config, result, out / name, device)))
                note = "" if stored[name] is None else " (kept from an earlier run)"
                seconds = time.monotonic() - start
                print(
                    f"[{len(sections)}/{len(names)}, {seconds:.0f} s] {name}{note}", file=sys.stderr
                )
        finally:
            stopped.set()
            pool.shutdown(wait=False, cancel_futures=True)
    rows = [(section.name, verdict) for section in sections for verdict in section.verdicts]
    with RunFolder(out).staged() as folder:
        (folder / CLAIMS).write_text(claims_csv(rows), encoding="utf-8")
        (folder / REPORT).write_text(render_index(sections, quick), encoding="utf-8")
    return rows
