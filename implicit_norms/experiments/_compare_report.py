"""The page that `compare` writes. All text from the table is escaped."""

import base64
import io
import warnings
from html import escape
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from implicit_norms.diagnostics._comparison import Comparison
from implicit_norms.diagnostics._estimators import class_numbers
from implicit_norms.diagnostics._findings import interval
from implicit_norms.diagnostics._methods import ADAPTIVE_STEPS, BASELINE, INNER_FOLDS, MIN_NORM
from implicit_norms.experiments._report import _STYLE
from implicit_norms.experiments._saved import SIGNATURE, Saved
from implicit_norms.plots.style import line_style, literal

_LISTS = "li { overflow-wrap: anywhere; }"
_METHOD = (
    "Scaling, missing values and the intercept are fitted inside each training fold, and every "
    f"tuned choice by {INNER_FOLDS} folds within it. “No features” predicts the mean, or the "
    "commonest class. "
    f"Adam and Adagrad take {ADAPTIVE_STEPS} "
    "full-batch steps on the squared loss; “+ span” projects them onto the span of the training "
    "rows. Intervals are paired 95% t intervals with Nadeau and Bengio's correction for "
    "overlapping training sets, each taken alone. “No real difference” means that the interval "
    "holds zero: more rows might still show one. The lowest of many errors is a little optimistic."
)


def _metric(classify: bool) -> str:
    return "error rate" if classify else "mean squared error"


def summary_rows(result: Comparison, classify: bool) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [("method", _metric(classify), "minus the best (95%)", "verdict")]
    for name, errors in result.scores.items():
        gap = result.difference(name, result.best)
        against = interval(gap.low, gap.high), gap.verdict
        rows.append(
            (name, f"{errors.mean():.4g}", *(("", "best") if name == result.best else against))
        )
    return rows


def _differences(ax: Axes, result: Comparison, classify: bool) -> str:
    names = [name for name in result.scores if name not in (BASELINE, MIN_NORM)]
    marks = {"better": (0, "o"), "worse": (3, "s"), "no real difference": (6, "D")}
    gaps = [result.difference(name, MIN_NORM) for name in names]
    for verdict, (colour, marker) in marks.items():
        if rows := [row for row, gap in enumerate(gaps) if gap.verdict == verdict]:
            means, lows, _ = np.array([gaps[row] for row in rows]).T
            shade = line_style(colour)["color"]
            ax.errorbar(means, rows, xerr=means - lows, fmt=marker, color=shade, label=verdict)
    ax.axvline(0, color="0.5", linewidth=1)
    ax.set_yticks(range(len(names)), names)
    ax.invert_yaxis()
    ax.set_xlabel(f"{_metric(classify)} minus that of the minimum norm")
    ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize="small")
    return "Paired differences from the minimum-norm solution, with 95% intervals"


def _label(text: str, width: int) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return literal(text if len(text) <= width else text[: width - 1] + "…")


def _held_out(ax: Axes, result: Comparison, saved: Saved, Y: np.ndarray) -> str:
    outputs, classes = result.held_out, saved.classes
    if classes:
        true, guess = class_numbers(Y), class_numbers(outputs)
        counts = np.zeros((len(classes), len(classes)), int)
        np.add.at(counts, (guess, true), 1)
        image = ax.imshow(counts, cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
        ax.figure.colorbar(image, ax=ax, label="rows")
        labels = [_label(name, 20) for name in classes]
        ax.set_xticks(range(len(classes)), labels, rotation=90 * (len("".join(labels)) > 60))
        ax.set_yticks(range(len(classes)), labels)
        for (row, column), count in np.ndenumerate(counts) if len(classes) <= 12 else ():
            shade = "white" if count > counts.max() / 2 else "black"
            ax.text(column, row, str(count), ha="center", va="center", color=shade)
    else:
        ax.axline((Y.mean(), Y.mean()), slope=1, color="0.5", linewidth=1)
        ax.plot(Y[:, 0], outputs[:, 0], "o", color=line_style(0)["color"], markersize=4, alpha=0.7)
    ax.set_xlabel(f"true {_label(saved.target, 60)}")
    ax.set_ylabel(f"predicted {_label(saved.target, 30)}")
    return f"Held-out predictions of {result.best}, in the first repeat"


def _image(figure: Figure, title: str) -> str:
    figure.axes[0].spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    # As SVG text, names in any script are drawn by the browser, which has the fonts.
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": SIGNATURE}
    with matplotlib.rc_context(style), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    data = base64.b64encode(buffer.getvalue()).decode()
    return f'<img alt="{escape(title)}" src="data:image/svg+xml;base64,{data}">'


def render(
    title: str, setup: str, notes: list[str], result: Comparison, saved: Saved, Y: np.ndarray
) -> str:
    def wrap(tag: str, texts: list[str] | tuple[str, ...]) -> str:
        return "".join(f"<{tag}>{escape(text)}</{tag}>" for text in texts)

    header, *rows = summary_rows(result, bool(saved.classes))
    figures = [Figure(figsize=(8.5, 4.2), layout="constrained") for _ in range(2)]
    first = _differences(figures[0].add_subplot(), result, bool(saved.classes))
    second = _held_out(figures[1].add_subplot(), result, saved, Y)
    lines = [
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta name="generator" content="{SIGNATURE}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title>\n<style>{_STYLE}{_LISTS}</style>\n</head>\n<body>",
        wrap("h1", [title]) + wrap("p", [setup]),
        f"<h2>Findings</h2>\n<ul>{wrap('li', result.findings())}</ul>",
        f"<h2>Notes on the data</h2>\n<ul>{wrap('li', notes)}</ul>" if notes else "",
        f'<h2>Scores</h2>\n<div class="scroll"><table><tr>{wrap("th", header)}</tr>',
        *(f"<tr>{wrap('td', row)}</tr>" for row in rows),
        f'</table></div>\n<p class="note">{escape(_METHOD)}</p>',
        *map(_image, figures, (first, second)),
        "</body>\n</html>\n",
    ]
    return "\n".join(lines)
