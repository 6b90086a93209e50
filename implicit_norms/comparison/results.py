"""What `compare` returns, and the folder that it writes.

  report.html   the findings, the table and two figures
  scores.csv    each method's error and setting in every split
  summary.csv   each method's difference from the best one, and from the minimum norm
  model.json    the winner, for `predict`

The same comparison writes the same bytes, which is how a folder tells a repeat from a new result.
"""

import dataclasses
import filecmp
import io
import warnings
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from implicit_norms.comparison.cross_validation import Comparison
from implicit_norms.comparison.methods import ADAPTIVE_STEPS, BASELINE, INNER_FOLDS, MIN_NORM
from implicit_norms.comparison.saved import MODEL, SIGNATURE, Saved, dump
from implicit_norms.data.tables.reading import Location, TableLike, as_source, parse_like
from implicit_norms.diagnostics.families import class_numbers
from implicit_norms.diagnostics.findings import interval
from implicit_norms.plots.style import line_style, literal
from implicit_norms.reports.folders import ResultFolder, is_marked
from implicit_norms.reports.pages import REPORT, Image, render_page
from implicit_norms.reports.text import as_csv, text_table


def _metric(saved: Saved) -> str:
    return "error rate" if saved.classes else "mean squared error"


def _summary_rows(result: Comparison, saved: Saved) -> list[tuple[str, ...]]:
    """The header, and a row for each method, best first. The terminal and the page share them."""
    rows: list[tuple[str, ...]] = [("method", _metric(saved), "minus the best (95%)", "verdict")]
    for name, errors in result.scores.items():
        gap = result.difference(name, result.best)
        against = (
            ("", "best") if name == result.best else (interval(gap.low, gap.high), gap.verdict)
        )
        rows.append((name, f"{errors.mean():.4g}", *against))
    return rows


def _differences(ax: Axes, result: Comparison, saved: Saved) -> str:
    """Draws each method's interval against the minimum norm, and returns the title."""
    names = [name for name in result.scores if name not in (BASELINE, MIN_NORM)]
    marks = {"better": (0, "o"), "worse": (3, "s"), "no real difference": (6, "D")}
    gaps = [result.difference(name, MIN_NORM) for name in names]
    for verdict, (colour, marker) in marks.items():
        if rows := [row for row, gap in enumerate(gaps) if gap.verdict == verdict]:
            means, lows, highs = np.array([gaps[row] for row in rows]).T
            shade, arms = line_style(colour)["color"], [means - lows, highs - means]
            ax.errorbar(means, rows, xerr=arms, fmt=marker, color=shade, label=verdict)
    ax.axvline(0, color="0.5", linewidth=1)
    ax.set_yticks(range(len(names)), names)
    ax.invert_yaxis()
    ax.set_xlabel(f"{_metric(saved)} minus that of the minimum norm")
    ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize="small")
    return "Paired differences from the minimum-norm solution, with 95% intervals"


def _label(text: str, width: int) -> str:
    """A user's name or class, made printable and cut to `width`."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    return literal(text if len(text) <= width else text[: width - 1] + "…")


def _held_out(ax: Axes, result: Comparison, saved: Saved, Y: np.ndarray) -> str:
    """Draws a confusion matrix, or predictions against the truth, and returns the title."""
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
    """The figure as SVG, without the date and the random names that would make two runs differ."""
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


def _page(compared: "Compared") -> str:
    result = compared.result
    header, *rows = _summary_rows(result, compared.saved)
    figures = [Figure(figsize=(8.5, 4.2), layout="constrained") for _ in range(2)]
    first = _differences(figures[0].add_subplot(), result, compared.saved)
    second = _held_out(figures[1].add_subplot(), result, compared.saved, compared.targets)
    return render_page(
        "comparison.html",
        generator=SIGNATURE,
        title=compared.title,
        setup=compared.setup,
        findings=result.findings(),
        notes=compared.notes,
        header=header,
        rows=rows,
        inner_folds=INNER_FOLDS,
        adaptive_steps=ADAPTIVE_STEPS,
        images=list(map(_image, figures, (first, second))),
    )


_SCORES = ("method", "repeat", "fold", "error", "setting")
_SUMMARY = ("method", "error", "reference", "difference", "low", "high", "verdict")
# What the start of each file holds if an earlier comparison wrote it.
_MARKS = {
    REPORT: SIGNATURE,
    "scores.csv": ",".join(_SCORES),
    "summary.csv": ",".join(_SUMMARY),
    MODEL: SIGNATURE,
}


class _ComparisonFolder(ResultFolder):
    """The folder of `compare`. The scores and the model decide whether a result is a repeat."""

    work = "comparison"

    def wrote(self, file: Path) -> bool:
        return is_marked(file, _MARKS[file.name])

    def is_repeated_in(self, new: Path) -> bool:
        same, _, _ = filecmp.cmpfiles(self.path, new, ["scores.csv", MODEL], shallow=False)
        return len(same) == 2


def check_output(out: Path) -> None:
    """Raises ValueError if writing into `out` would lose a user's file."""
    _ComparisonFolder(out).check(_MARKS)


def _tables(result: Comparison) -> dict[str, str]:
    """The text of both CSV files, by name. Unlike the page, they hold numbers in full."""
    scores = [
        (name, split // result.folds + 1, split % result.folds + 1, float(error), setting)
        for name, errors in result.scores.items()
        for split, (error, setting) in enumerate(zip(errors, result.settings[name], strict=True))
    ]
    summary = [
        (name, float(errors.mean()), reference, *difference, difference.verdict)
        for reference in dict.fromkeys((result.best, MIN_NORM))
        for name, errors in result.scores.items()
        for difference in [result.difference(name, reference)]
    ]
    return {"scores.csv": as_csv([_SCORES, *scores]), "summary.csv": as_csv([_SUMMARY, *summary])}


@dataclasses.dataclass(frozen=True, repr=False)
class Compared:
    """What `compare` returns. It prints the same summary as the command.

    Attributes:
        best: the name of the method with the lowest mean error.
        scores: for each method, best first, its error in every split: shape (repeats * folds,).
        settings: for each method, the setting that was tuned in every split, as text.
        notes: a sentence for each thing that was done to the data.
    """

    title: str
    setup: str
    notes: list[str]
    result: Comparison
    saved: Saved
    targets: np.ndarray
    # Each class as the user gave it.
    labels: np.ndarray

    @property
    def best(self) -> str:
        return self.result.best

    @property
    def scores(self) -> dict[str, np.ndarray]:
        return self.result.scores

    @property
    def settings(self) -> dict[str, list[str]]:
        return {name: self.result.settings[name] for name in self.scores}

    def predict(self, table: TableLike) -> np.ndarray:
        """Predicts new rows with the best method. They need the columns that it was fitted on.

        Returns:
            An array of shape (rows,), of numbers or of class labels.
        """
        outputs = self.saved.model(parse_like(as_source(table), self.saved.columns).features)
        return self.labels[class_numbers(outputs)] if self.saved.classes else outputs[:, 0]

    def save(self, folder: Location) -> None:
        """Writes the report, the scores, and the model that `implicit-norms predict` reads.

        Another comparison in that folder moves to a subfolder, which a warning names.
        """
        files = {REPORT: _page(self), **_tables(self.result), MODEL: dump(self.saved)}
        check_output(Path(folder))
        with _ComparisonFolder(Path(folder)).staged() as staged:
            for name, text in files.items():
                (staged / name).write_bytes(text.encode())

    def __repr__(self) -> str:
        header, *lines = _summary_rows(self.result, self.saved)
        findings, notes = "\n".join(self.result.findings()), "\n".join(self.notes)
        return "\n\n".join([self.setup, text_table(lines, header), findings, notes]).rstrip()
