"""Runs every bundled experiment, and gathers their verdicts in one report."""

import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path

import xarray as xr

from implicit_norms.experiments.claims.verdicts import Verdict, claims_csv
from implicit_norms.experiments.loading import load_config
from implicit_norms.experiments.output import CLAIMS, RunFolder
from implicit_norms.experiments.report import Section, render_index
from implicit_norms.experiments.running import check_output, compute, finished, publish
from implicit_norms.experiments.schema.errors import ConfigError, show, suggest
from implicit_norms.experiments.schema.files import bundled_configs
from implicit_norms.reports.pages import REPORT
from implicit_norms.sweeps.placement import Placement, one_blas_thread, thread_pool


def _chosen(names: Collection[str], only: Collection[str]) -> list[str]:
    for prefix in only:
        if not any(name.startswith(prefix) for name in names):
            raise ConfigError(
                f"--only: no name starts with {show(prefix)}; {suggest(prefix, names)}"
            )
    return [name for name in names if not only or name.startswith(tuple(only))]


def reproduce_all(
    out: Path,
    *,
    quick: bool = False,
    only: Collection[str] = (),
    data: Path | None = None,
    device: str | None = None,
    tell: Callable[[str], None] = print,
) -> list[tuple[str, Verdict]]:
    """Writes a folder for each experiment, then report.html and claims.csv, into `out`.

    Returns each verdict beside the name of its experiment.

    An experiment that has finished there, with the same settings and code, is not run again. It
    is part of the report even if `only` does not name it.
    """
    bundled = bundled_configs()
    chosen = _chosen(bundled, only)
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
        if stopped.is_set():
            raise KeyboardInterrupt

    def result_of(name: str) -> xr.Dataset:
        kept = stored[name]
        return compute(configs[name], out / name, stop_if_asked, device) if kept is None else kept

    # With two at a time, one runs while the other is traced. An accelerator's memory holds one.
    together = 2 if Placement.of(device, None).on_cpu else 1
    with one_blas_thread(True), thread_pool(together) as pool:
        try:
            for name, result in zip(names, pool.map(result_of, names), strict=True):
                config = configs[name]
                sections.append(Section(name, config, *publish(config, result, out / name, device)))
                note = "" if stored[name] is None else " (kept from an earlier run)"
                tell(
                    f"[{len(sections)}/{len(names)}, {time.monotonic() - start:.0f} s] {name}{note}"
                )
        finally:
            stopped.set()
    rows = [(section.name, verdict) for section in sections for verdict in section.verdicts]
    with RunFolder(out).staged() as folder:
        (folder / CLAIMS).write_text(claims_csv(rows), encoding="utf-8")
        (folder / REPORT).write_text(render_index(sections, quick), encoding="utf-8")
    return rows
