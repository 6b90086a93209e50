"""The pages of one experiment and of all. They need no other file and no network."""

import collections
import importlib.metadata
import re
from collections.abc import Iterable
from typing import NamedTuple

from implicit_norms.experiments.claims.verdicts import VERDICTS, Verdict
from implicit_norms.experiments.output import CLAIMS, SIGNATURE
from implicit_norms.experiments.schema.config import Config
from implicit_norms.experiments.summary import FinalTable
from implicit_norms.reports.pages import REPORT, Image, render_page

QUICK_CAVEAT = "This quick run has fewer seeds and steps. No claim can fail in it."
_QUARTILES = re.compile(r"(.*) (\[[-+.e\d]+, [-+.e\d]+\])")


def _software() -> str:
    wanted = ("implicit-norms", "jax", "optax", "neural-tangents")
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in wanted}
    return ", ".join(f"{name} {package.version}" for name, package in found.items() if package)


def _page(template: str, title: str, quick: bool, **values: object) -> str:
    caveat = QUICK_CAVEAT if quick else ""
    return render_page(
        template, generator=SIGNATURE, title=title, caveat=caveat, software=_software(), **values
    )


def _with_quartiles(cell: str) -> tuple[str, ...]:
    return found.groups() if (found := _QUARTILES.fullmatch(cell)) else (cell, "")


def render_report(
    config: Config, table: FinalTable, images: list[Image], verdicts: list[Verdict]
) -> str:
    """Returns the page of one experiment."""
    return _page(
        "experiment.html",
        config.title,
        config.quick,
        config=config,
        header=table.header,
        rows=[list(map(_with_quartiles, row)) for row in table.rows],
        caption=table.caption,
        edge_warning=table.edge_warning,
        routes=table.routes,
        images=images,
        verdicts=verdicts,
    )


class Section(NamedTuple):
    name: str
    config: Config
    images: list[Image]
    verdicts: list[Verdict]


def tally(verdicts: Iterable[Verdict]) -> str:
    counts = collections.Counter(row.verdict for row in verdicts)
    return ", ".join(f"{name}: {counts[name]}" for name in VERDICTS if counts[name]) or "no claims"


def render_index(sections: list[Section], quick: bool) -> str:
    """Returns one page with the claims and figures of every experiment."""
    return _page(
        "reproduction.html",
        "Implicit norms: the experiments of two papers",
        quick,
        sections=sections,
        tally=tally,
        total=tally(row for section in sections for row in section.verdicts),
        claims_file=CLAIMS,
        report_file=REPORT,
    )
