"""What `compare` returns, and the folder that it writes."""

import dataclasses
import filecmp
from pathlib import Path

import numpy as np

from implicit_norms.comparison.cross_validation import Comparison
from implicit_norms.comparison.methods import MIN_NORM
from implicit_norms.comparison.report import render, summary_rows
from implicit_norms.comparison.saved import MODEL, SIGNATURE, Saved, dump
from implicit_norms.comparison.sources import TableLike, as_source
from implicit_norms.data.tables.reading import Location, parse_like
from implicit_norms.diagnostics.families import class_numbers
from implicit_norms.reports.folders import ResultFolder, is_marked
from implicit_norms.reports.pages import REPORT
from implicit_norms.reports.text import as_csv, text_table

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
    return {
        "scores.csv": as_csv([_SCORES, *scores]),
        "summary.csv": as_csv([_SUMMARY, *summary]),
    }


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
        page = render(self.title, self.setup, self.notes, self.result, self.saved, self.targets)
        files = {REPORT: page, **_tables(self.result), MODEL: dump(self.saved)}
        check_output(Path(folder))
        with _ComparisonFolder(Path(folder)).staged() as staged:
            for name, text in files.items():
                (staged / name).write_bytes(text.encode())

    def __repr__(self) -> str:
        header, *lines = summary_rows(self.result, bool(self.saved.classes))
        findings, notes = "\n".join(self.result.findings()), "\n".join(self.notes)
        return "\n\n".join([self.setup, text_table(lines, header), findings, notes]).rstrip()
