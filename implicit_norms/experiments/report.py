"""The summary table of an experiment, its page, and the page of all the experiments.

The table has a row for each optimizer, at each point of the axes that are not tuned. Each seed
takes its own best grid point, and the cells are statistics over those seeds. The terminal and the
page show the same cells. A page holds its images, so it needs no other file and no network.
"""

import collections
import importlib.metadata
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from implicit_norms.experiments.building.metrics import is_by_layer
from implicit_norms.experiments.claims.verdicts import VERDICTS, Verdict
from implicit_norms.experiments.output import CLAIMS, SIGNATURE
from implicit_norms.experiments.schema.config import CASE, Config
from implicit_norms.reports.pages import REPORT, Image, render_page
from implicit_norms.reports.text import text_table
from implicit_norms.sweeps.plan.grid import TRIAL
from implicit_norms.sweeps.selection import is_stopped, select_best


class FinalTable(NamedTuple):
    """Cells as text. `edge_warning` may be empty, and `routes` says why each route was taken."""

    caption: str
    header: list[str]
    rows: list[list[str]]
    edge_warning: str
    routes: list[str]

    def __str__(self) -> str:
        return text_table(self.rows, self.header, rule=True)


def _named(axis: str, value: str | float) -> str:
    """One coordinate in a label. A case's name speaks for itself, and a number needs its axis."""
    return str(value) if isinstance(value, str) else f"{axis} = {value:g}"


def conditions(
    result: xr.Dataset, axes: list[str], case_label: str
) -> Iterator[tuple[str, xr.Dataset]]:
    """Yields a label and a part of the result for each point of axes that are never tuned.

    Cases may have different values of an axis. A point at which nothing ran is left out.
    """
    for values in itertools.product(*(result[axis].values for axis in axes)):
        point = dict(zip(axes, values, strict=True))
        label = ", ".join(_named(case_label if a == CASE else a, v) for a, v in point.items())
        if (part := result.sel(point, drop=True))["ran"].any():
            yield label, part


def _spread(values: np.ndarray) -> str:
    """The median and quartiles of the finite values."""
    values = values[np.isfinite(values)].astype(float)
    if len(values) < 2:
        return f"{values[0]:.3g}" if len(values) else "-"
    lower, median, upper = np.quantile(values, [0.25, 0.5, 0.75])
    return f"{median:.3g} [{lower:.3g}, {upper:.3g}]"


def _typical(values: np.ndarray) -> str:
    """The median of the chosen values: the lower one, so that it is a value that was tried."""
    values = values[np.isfinite(values)]
    return f"{statistics.median_low(values):.3g}" if len(values) else "-"


def summarize(config: Config, result: xr.Dataset) -> FinalTable:
    """Returns a table of each optimizer's final metrics, at each seed's best grid point.

    The columns are the chosen value of each tuned axis, the metrics, the counts of runs that
    diverged or were stopped, and the route. The counts cover all of an optimizer's runs, and not
    only the best: they show how hard it is to tune.
    """
    data_axes, tuned, training = config.untuned, config.tuned, config.training
    chosen = [*(axis for axis in tuned if axis != TRIAL), *config.columns]
    counted = ["diverged", "stopped"] if training.prune else ["diverged"]
    result = result.assign(stopped=is_stopped(result) & ~result["diverged"])
    metrics = [metric for metric in training.metrics if not is_by_layer(metric)]
    rows, edges = [], []
    reasons: dict[str, dict[str, None]] = {}
    for label, part in conditions(result, data_axes, config.case_label):
        best = select_best(part, by=training.select_by, over=tuned)
        for name, optimizer in config.optimizers.items():
            runs, own = part.sel(optimizer=name), best.sel(optimizer=name)
            finals = own[metrics].isel(step=-1).where(~own["diverged"])
            # An axis that an optimizer lacks repeats its runs; count each once.
            flags = runs[["ran", *counted]].any(
                [a for a in tuned if a not in config.dimensions(name)]
            )
            ran = flags["ran"]
            if tuned and (count := int(own["at_edge"].sum())):
                where = f"{name}, {label}" if label else name
                edges.append(f"{where} ({count} of {own.sizes['seed']} seeds)")
            reasons.setdefault(str(runs["route_reason"].values.flat[0]), {})[name] = None
            rows.append(
                ([label, name] if data_axes else [name])
                + [_typical(own[a].values) if a in optimizer.axes else "-" for a in chosen]
                + [_spread(finals[metric].values) for metric in metrics]
                + [f"{int((flags[flag] & ran).sum())}/{int(ran.sum())}" for flag in counted]
                + [str(runs["route"].values.flat[0])]
            )
    header = [*(["data"] if data_axes else []), "optimizer", *chosen, *metrics]
    caption = f"After {training.steps:,} steps: median [quartiles] over seeds."
    if tuned:
        caption += (
            f" Each seed uses its best grid point by {training.select_by}; the median choice"
            " is shown. Diverged runs are counted over the whole grid."
        )
    if rule := training.halving:
        caption += f" Runs that were stopped early, by {rule.by}, are never chosen."
    warning = (
        f"The best value is on the edge of the grid for {'; '.join(edges)}. A wider grid might do "
        "better."
    )
    routes = [f"{', '.join(names)}: {reason}" for reason, names in reasons.items()]
    return FinalTable(caption, [*header, *counted, "route"], rows, warning if edges else "", routes)


QUICK_CAVEAT = "This quick run has fewer seeds and steps. No claim can fail in it."
_QUARTILES = re.compile(r"(.*) (\[[-+.e\d]+, [-+.e\d]+\])")


def _software() -> str:
    """The versions of the packages that decide the numbers, for the foot of a page."""
    wanted = ("implicit-norms", "jax", "optax", "neural-tangents")
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in wanted}
    return ", ".join(f"{name} {package.version}" for name, package in found.items() if package)


def _page(template: str, title: str, quick: bool, **values: object) -> str:
    caveat = QUICK_CAVEAT if quick else ""
    return render_page(
        template, generator=SIGNATURE, title=title, caveat=caveat, software=_software(), **values
    )


def _with_quartiles(cell: str) -> tuple[str, ...]:
    """Splits a cell into its median and its quartiles, which the page sets in smaller type."""
    return found.groups() if (found := _QUARTILES.fullmatch(cell)) else (cell, "")


def render_report(
    config: Config, table: FinalTable, images: list[Image], verdicts: list[Verdict]
) -> str:
    """Returns the page of one experiment."""
    values = {"config": config, "table": table, "images": images, "verdicts": verdicts}
    return _page("experiment.html", config.title, config.quick, split=_with_quartiles, **values)


class Section(NamedTuple):
    """One experiment's part of the page of all."""

    name: str
    config: Config
    images: list[Image]
    verdicts: list[Verdict]


def tally(verdicts: Iterable[Verdict]) -> str:
    """Returns the count of each verdict, as a phrase."""
    counts = collections.Counter(row.verdict for row in verdicts)
    return ", ".join(f"{name}: {counts[name]}" for name in VERDICTS if counts[name]) or "no claims"


def render_index(sections: list[Section], quick: bool) -> str:
    """Returns one page with the claims and figures of every experiment."""
    title = "Implicit norms: the experiments of two papers"
    total = tally(row for section in sections for row in section.verdicts)
    files = {"claims_file": CLAIMS, "report_file": REPORT}
    return _page(
        "reproduction.html", title, quick, sections=sections, tally=tally, total=total, **files
    )
