"""The `compare` command's work: from a parsed table to a folder of results."""

from pathlib import Path

import numpy as np

from implicit_norms.comparison.cross_validation import Comparison, cross_validate
from implicit_norms.comparison.methods import MARGINS, MIN_NORM, Task, lost_directions
from implicit_norms.comparison.report import render, summary_rows
from implicit_norms.comparison.saved import MODEL, SIGNATURE, Saved, dump
from implicit_norms.data.tables.reading import Parsed
from implicit_norms.diagnostics.families import class_numbers
from implicit_norms.reports.folders import ResultFolder, is_marked
from implicit_norms.reports.pages import REPORT
from implicit_norms.reports.text import as_csv, text_table

_MAX_ROWS, _MAX_CLASSES, _MIN_ROWS = {"raw": 1000, "ntk": 400}, 50, 10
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


def check_output(out: Path) -> None:
    """Raises ValueError if writing into `out` would lose a user's file."""
    _ComparisonFolder(out).check(_MARKS)


def _targets(table: Parsed, task: str | None, folds: int) -> tuple[np.ndarray, list[str]]:
    """Returns the outputs to fit, and the names of the classes if there are any."""
    values, index, counts = np.unique(table.targets, return_inverse=True, return_counts=True)
    worded, name = values.dtype.kind == "U", f"The target {table.target!r}"
    if len(values) < 2:
        raise ValueError(f"{name} is the same in every row, so there is nothing to predict.")
    if worded and task == "regression":
        raise ValueError(
            f"{name} holds text, such as {str(values[0])!r}; regression needs numbers."
        )
    if task is None and not worded:
        codes = len(values) <= 10 and not np.any(values % 1) and counts.min() >= folds
        task = "classification" if codes or len(values) == 2 else "regression"
    if task == "regression":
        return table.targets[:, None], []
    classes = [str(value) if worded else f"{value:.15g}" for value in values]
    if len(classes) > _MAX_CLASSES:
        raise ValueError(f"{name} has {len(classes)} classes; the limit is {_MAX_CLASSES}.")
    if counts.min() < folds:
        raise ValueError(
            f"{name} has only {counts.min()} row(s) of the class {classes[counts.argmin()]!r}, "
            f"first in row {table.rows[np.argmax(index == counts.argmin())]}, and each of the "
            f"{folds} folds needs one. Mend or merge the class, or lower --folds."
        )
    Y = np.where(index[:, None] == np.arange(len(classes)), 1.0, -1.0)
    return (Y[:, 1:] if len(classes) == 2 else Y), classes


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


def _subsample(Y: np.ndarray, classify: bool, limit: int, folds: int, seed: int) -> np.ndarray:
    """`limit` random rows. Classes keep their shares, but each gets a row for every fold."""
    order = np.random.default_rng(seed).permutation(len(Y))
    if not classify:
        return np.sort(order[:limit])
    classes, priority = class_numbers(Y)[order], np.empty(len(Y))
    if limit < (least := folds * (classes.max() + 1)):
        raise ValueError(f"{folds} folds of these classes need --max-rows {least} or more.")
    for number, count in enumerate(np.bincount(classes)):
        rank = np.arange(count)
        priority[classes == number] = np.where(rank < folds, 0, (rank + 0.5) / count)
    return np.sort(order[np.argsort(priority, kind="stable")[:limit]])


def _keys(X: np.ndarray) -> list[bytes]:
    return [row.tobytes() for row in np.where(np.isnan(X), np.inf, X + 0.0)]


def _unlabeled_rows(
    table: Parsed, X: np.ndarray, limit: int, seed: int, notes: list[str]
) -> np.ndarray:
    """Leaves out the labelled rows, which would bring each held-out fold into the covariance."""
    labelled = set(_keys(X))
    fresh = table.features[[key not in labelled for key in _keys(table.features)]]
    if not len(fresh):
        raise ValueError("--unlabeled: every row is also in the labelled table. Give other rows.")
    used = np.random.default_rng(seed).permutation(fresh)[:limit]
    notes.append(f"Used {len(used):,} of {len(table.rows):,} unlabeled rows.")
    if repeated := len(table.rows) - len(fresh):
        notes.append(f"Left out {repeated:,} unlabeled row(s) that repeat a labelled one.")
    notes += [f"Unlabeled rows: {note}" for note in table.notes]
    return used


def compare_norms(
    table: Parsed,
    unlabeled: Parsed | None,
    title: str,
    out: Path,
    *,
    task: str | None,
    features: str,
    standardize: bool,
    folds: int,
    repeats: int,
    max_rows: int | None,
    seed: int,
) -> str:
    """Writes the report, the scores and the best model into `out`, and returns a summary."""
    X, notes, limit = table.features, list(table.notes), max_rows or _MAX_ROWS[features]
    if min(len(X), limit) < (least := max(_MIN_ROWS, 2 * folds)):
        raise ValueError(f"{folds} folds need {least} rows or more, not {min(len(X), limit)}.")
    Y, classes = _targets(table, task, folds)
    if np.isnan(X).any():
        notes.append("A missing number takes its column's mean over the training rows.")
    if len(X) > limit:
        notes.append(
            f"Used a random {limit:,} of the {len(X):,} rows, for the saved model too; "
            "--max-rows changes that."
        )
        rows = _subsample(Y, bool(classes), limit, folds, seed)
        X, Y = X[rows], Y[rows]
    if copies := len(X) - len(set(_keys(np.hstack([X, Y])))):
        notes.append(
            f"{copies:,} row(s) repeat another in full. If they are copies, delete them: a copy "
            "in the training rows makes a held-out score too good."
        )
    extra = None
    if unlabeled is None:
        notes.append(
            "Without --unlabeled rows, the covariance norm leads to the minimum-norm solution "
            "itself, and differs only when stopped early."
        )
    else:
        extra = _unlabeled_rows(unlabeled, X, 2 * limit, seed, notes)
    problem = Task(X, Y, bool(classes), extra, features, standardize)
    if (lost := lost_directions(problem)) > 0:
        notes.append(
            f"{lost:,} direction(s) of the features are too small to resolve, so the minimum norm "
            "leaves them out and may not interpolate."
        )
    result = cross_validate(problem, folds, repeats, seed, progress=True)
    if classes and (absent := [name for name in MARGINS if name not in result.scores]):
        notes.append(
            f"Left out the {' and '.join(absent)}: the classes could not always be separated."
        )
    kind = "Binary" if len(classes) == 2 else f"Multiclass ({len(classes)}, one against the rest)"
    kind = f"{kind} classification" if classes else "Regression"
    inputs = "raw features" if features == "raw" else "columns, as NTK features"
    setup = (
        f"{kind} of {table.target!r} (--task changes that), from {len(X):,} rows and "
        f"{X.shape[1]:,} {inputs}, by {repeats} x {folds}-fold cross-validation."
    )
    saved = Saved(result.best, table.target, classes, table.columns, result.model)
    page = render(title, setup, notes, result, saved, Y)
    with _ComparisonFolder(out).staged() as folder:
        for name, text in {REPORT: page, **_tables(result), MODEL: dump(saved)}.items():
            (folder / name).write_bytes(text.encode())
    header, *lines = summary_rows(result, bool(classes))
    grid = text_table(lines, header)
    return "\n\n".join([setup, grid, "\n".join(result.findings()), "\n".join(notes)]).rstrip()
