"""The page that `compare` writes."""

import io
import warnings

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from implicit_norms.comparison.adaptive import ADAPTIVE_STEPS
from implicit_norms.comparison.cross_validation import Comparison
from implicit_norms.comparison.methods import BASELINE, INNER_FOLDS, MIN_NORM
from implicit_norms.comparison.saved import SIGNATURE, Saved
from implicit_norms.diagnostics.families import class_numbers
from implicit_norms.diagnostics.findings import interval
from implicit_norms.plots.style import line_style, literal
from implicit_norms.reports.pages import Image, render_page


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


def _image(figure: Figure, title: str) -> Image:
    figure.axes[0].spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    # As SVG text, names in any script are drawn by the browser, which has the fonts.
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": SIGNATURE}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return Image(title, buffer.getvalue(), "image/svg+xml")


def render(
    title: str, setup: str, notes: list[str], result: Comparison, saved: Saved, Y: np.ndarray
) -> str:
    header, *rows = summary_rows(result, bool(saved.classes))
    figures = [Figure(figsize=(8.5, 4.2), layout="constrained") for _ in range(2)]
    first = _differences(figures[0].add_subplot(), result, bool(saved.classes))
    second = _held_out(figures[1].add_subplot(), result, saved, Y)
    return render_page(
        "comparison.html",
        generator=SIGNATURE,
        title=title,
        setup=setup,
        findings=result.findings(),
        notes=notes,
        header=header,
        rows=rows,
        inner_folds=INNER_FOLDS,
        adaptive_steps=ADAPTIVE_STEPS,
        images=list(map(_image, figures, (first, second))),
    )
