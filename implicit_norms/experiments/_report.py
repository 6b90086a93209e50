"""One HTML page that needs no other file and no network."""

import base64
import collections
import importlib.metadata
import re
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

from implicit_norms.experiments._claims import VERDICTS, Verdict
from implicit_norms.experiments._config import Config
from implicit_norms.experiments._figures import Image
from implicit_norms.experiments._output import CLAIMS, REPORT, SIGNATURE
from implicit_norms.experiments._summary import Summary

_QUARTILES = re.compile(r" (\[[-+.e\d]+, [-+.e\d]+\])$")
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff;
  max-width: 68rem; margin: 2rem auto; padding: 0 1rem; }
h1 { line-height: 1.2; }
h1, p { overflow-wrap: anywhere; }
.scroll, pre { overflow-x: auto; }
.note { color: #555; font-size: 0.9rem; }
table { border-collapse: collapse; font-size: 0.875rem; font-variant-numeric: tabular-nums; }
th, td { padding: 0.35rem 0.6rem; text-align: left; border-bottom: 1px solid #ddd; }
td { white-space: nowrap; vertical-align: top; }
small { display: block; color: #555; }
th { border-bottom: 2px solid #888; vertical-align: bottom; }
img { display: block; width: 100%; max-width: 64rem; margin: 1.5rem 0; }
pre { background: #f5f5f5; padding: 1rem; font-size: 0.85rem; }
.claims td, .contents td { white-space: normal; }
.claims span { font-weight: 600; padding: 0.1rem 0.4rem; border-radius: 0.25rem; }
.holds { background: #cfe8f7; } .corrected { background: #fbe7b6; }
.fails { background: #a63d00; color: #fff; } .skipped { background: #e8e8e8; }
"""
QUICK_CAVEAT = "This quick run has fewer seeds and steps. Verdicts may differ at full size."
_INTRODUCTION = """Vaswani et al. (2020), "To Each Optimizer a Norm, To Each Norm its \
Generalization", and Amari et al. (2021), "When Does Preconditioning Help or Hurt Generalization?".

Each verdict is computed from the result, by a check in the experiment's config. A claim holds or \
fails as printed; it is corrected if it fails and the stated correction holds; and it is skipped \
if its data is absent. Measured values are medians over seeds."""


def _versions() -> dict[str, str]:
    wanted = ("implicit-norms", "jax", "optax", "neural-tangents")
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in wanted}
    return {name: package.version for name, package in found.items() if package}


def _row(cells: Iterable[str], tag: str) -> str:
    # Quartiles go under their median, which keeps the table within the page.
    cells = (_QUARTILES.sub(r" <small>\1</small>", escape(cell)) for cell in cells)
    return "<tr>" + "".join(f"<{tag}>{cell}</{tag}>" for cell in cells) + "</tr>"


def _image(image: Image) -> str:
    data = base64.b64encode(image.png).decode()
    return f'<img alt="{escape(image.title)}" src="data:image/png;base64,{data}">'


def _paragraphs(text: str) -> list[str]:
    return [f"<p>{escape(part)}</p>" for part in text.split("\n\n") if part]


def _claims(verdicts: list[Verdict]) -> list[str]:
    rows = [
        f'<tr><td><span class="{row.verdict}">{row.verdict}</span></td>'
        + "".join(f"<td>{escape(cell)}</td>" for cell in row[:-1])
        + "</tr>"
        for row in verdicts
    ]
    header = _row(("verdict", "claim", "paper", "measured"), "th")
    return ['<div class="scroll"><table class="claims">', header, *rows, "</table></div>"] * bool(
        rows
    )


def _page(title: str, quick: bool, body: list[str]) -> str:
    software = ", ".join(f"{name} {version}" for name, version in _versions().items())
    lines = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta name="generator" content="{SIGNATURE}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        f"<h1>{escape(title)}</h1>",
        *[f"<p><strong>{QUICK_CAVEAT}</strong></p>"] * quick,
        *body,
        f'<p class="note">Made with {escape(software)}.</p>\n</body>\n</html>\n',
    ]
    return "\n".join(lines)


def render_report(
    config: Config, summary: Summary, images: list[Image], verdicts: list[Verdict]
) -> str:
    """Returns the page of one experiment. All text from the config is escaped."""
    body = [
        *_paragraphs(config.description),
        *(f"<p>Skipped {escape(f'{name}: {why}')}.</p>" for name, why in config.absent.items()),
        *(["<h2>Claims</h2>", *_claims(verdicts)] if verdicts else []),
        '<h2>Results</h2>\n<div class="scroll"><table>',
        _row((name.replace("_", " ") for name in summary.header), "th"),
        *(_row(row, "td") for row in summary.rows),
        f'</table></div>\n<p class="note">{escape(summary.caption)}</p>',
        *(["<h2>Figures</h2>", *map(_image, images)] if images else []),
        f"<h2>Config</h2>\n<pre>{escape(config.text)}</pre>",
    ]
    return _page(config.title, config.quick, body)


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
    body = [
        *_paragraphs(_INTRODUCTION),
        f"<p>In all, {tally(row for section in sections for row in section.verdicts)}. "
        f'The verdicts are also in <a href="{CLAIMS}">{CLAIMS}</a>.</p>',
        '<table class="contents">',
        *(
            f'<tr><td><a href="#{name}">{escape(config.title)}</a></td>'
            f"<td>{tally(verdicts)}</td></tr>"
            for name, config, _, verdicts in sections
        ),
        "</table>",
    ]
    for name, config, images, verdicts in sections:
        body += [
            f'<h2 id="{name}">{escape(config.title)}</h2>',
            *_paragraphs(config.description),
            *_claims(verdicts),
            *map(_image, images),
            f'<p class="note"><a href="{name}/{REPORT}">Table and config of {name}</a></p>',
        ]
    return _page("Implicit norms: the experiments of two papers", quick, body)
