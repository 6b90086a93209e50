"""From a table to a comparison: its targets, its rows, and the notes on what was done to them.

`compare` and the command each read their table, and meet in `compare_norms`. That decides between
regression and classification, cuts a long table down, and looks for what would make the scores
misleading, such as repeated rows. Each decision becomes a note, with the option that changes it.
"""

import os

import numpy as np

from implicit_norms.comparison.cross_validation import cross_validate
from implicit_norms.comparison.methods import MARGINS, Task, lost_directions
from implicit_norms.comparison.results import Compared
from implicit_norms.comparison.saved import Saved
from implicit_norms.core.checks import require_choice, require_count
from implicit_norms.core.types import ArrayLike
from implicit_norms.data.tables.reading import (
    Parsed,
    TableLike,
    as_source,
    labelled_table,
    parse_like,
)
from implicit_norms.diagnostics.families import class_numbers

_MAX_ROWS, _MAX_CLASSES, _MIN_ROWS = {"raw": 1000, "ntk": 400}, 50, 10


def _targets(table: Parsed, task: str | None, folds: int) -> tuple[np.ndarray, list[str]]:
    """Returns the (n, k) outputs to fit, and the names of the classes if there are any.

    Numbers are taken for classes if there are two, or up to ten whole ones that each fill every
    fold. Classes become ±1: one column for two, and otherwise one for each against the rest.
    """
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
            f"{folds} folds needs one. Correct or merge the class, or lower --folds."
        )
    Y = np.where(index[:, None] == np.arange(len(classes)), 1.0, -1.0)
    return (Y[:, 1:] if len(classes) == 2 else Y), classes


def _subsample(Y: np.ndarray, classify: bool, limit: int, folds: int, seed: int) -> np.ndarray:
    """`limit` random rows. Classes keep their shares, but each gets a row for every fold."""
    order = np.random.default_rng(seed).permutation(len(Y))
    if not classify:
        return np.sort(order[:limit])
    classes, priority = class_numbers(Y)[order], np.empty(len(Y))
    if limit < (least := folds * (classes.max() + 1)):
        raise ValueError(f"{folds} folds of these classes need --max-rows {least} or more.")
    # A row's priority is its quantile within its class, so the lowest ones keep the shares.
    for number, count in enumerate(np.bincount(classes)):
        rank = np.arange(count)
        priority[classes == number] = np.where(rank < folds, 0, (rank + 0.5) / count)
    return np.sort(order[np.argsort(priority, kind="stable")[:limit]])


def _keys(X: np.ndarray) -> list[bytes]:
    """Bytes that are equal for equal rows, whatever the sign of a zero or the bits of a NaN."""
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
    *,
    task: str | None,
    features: str,
    standardize: bool,
    folds: int,
    repeats: int,
    max_rows: int | None,
    seed: int,
) -> Compared:
    """Does the work of `compare`, on tables that have been read and options that are valid."""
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
    kind = "Binary" if len(classes) == 2 else f"Multiclass ({len(classes)})"
    kind = f"{kind} classification" if classes else "Regression"
    inputs = "raw features" if features == "raw" else "columns, as NTK features"
    setup = (
        f"{kind} of {table.target!r} (--task changes that), from {len(X):,} rows and "
        f"{X.shape[1]:,} {inputs}, by {repeats} x {folds}-fold cross-validation."
    )
    saved = Saved(result.best, table.target, classes, table.columns, result.model)
    return Compared(title, setup, notes, result, saved, Y, np.unique(table.targets))


def compare(
    table: TableLike,
    target: str | int | ArrayLike,
    *,
    unlabeled: TableLike | None = None,
    task: str | None = None,
    features: str = "raw",
    standardize: bool = True,
    folds: int = 5,
    repeats: int = 3,
    max_rows: int | None = None,
    seed: int = 0,
) -> Compared:
    """Finds which norm, optimizer or ridge predicts a table best, by repeated cross-validation.

    This is the command `implicit-norms compare`, with its options as keywords. It runs on the CPU.

    It scores these methods, in float64 except for Adam, Adagrad and logistic regression:

    - no features: the mean, or the commonest class;
    - the least-squares fit of minimum ℓ2 norm, and except on NTK features that of minimum ℓ1 norm;
    - ridge, at 28 values from 1e-6 to 1e3 times the mean eigenvalue of X'X;
    - gradient descent from zero, stopped after 1 to a million steps;
    - the covariance norm, P = (Σ + λI) ** -p for p of 1/2 or 1 and λ of 0.01 or 1 times Σ's mean
      eigenvalue, with and without early stopping. Without unlabeled rows or early stopping, it
      gives the weights of minimum norm;
    - Adam and Adagrad, for 300 full-batch steps at 4 step sizes, with and without projection;
    - for classes, the maximum margin and the relative one (p = 1, λ = 0.01), if every fold is
      separable; and scikit-learn's logistic regression, at 5 values of C, standardised or not.

    All but the margins and logistic regression fit the squared loss, with targets ±1 for classes.
    With three classes or more, all but logistic regression fit each class against the rest. Each
    training fold computes its own scaling, means for missing numbers, intercept and NTK features.
    Within it, ridge is tuned by leave-one-out, and the rest by 3-fold cross-validation.

    The error is the mean squared error, or the error rate. For m paired differences with variance
    s², from k folds, the interval is their mean ± t s sqrt(1/m + 1/(k - 1)), with t from Student's
    distribution. A few folds can agree by chance, so it is widened to cover the one from the rows'
    own paired errors, in which a row counts once. For classes, that gives no verdict unless
    McNemar's exact test does.

    Args:
        table: a data frame, an (n, d) array, or the path of a file that `read_table` reads.
        target: a column's name, its number from 1, or the n targets themselves.
        unlabeled: more rows, with no targets. They improve the covariance that two of the methods
            use as a preconditioner. They are matched by column name, those that repeat a labelled
            row are left out, and up to twice `max_rows` are used.
        task: `classification` is detected for text, for two values, or for up to 10 whole numbers
            that each occur at least once for every fold, and otherwise `regression`.
        features: `ntk` fits features of the infinite-width NTK of a ReLU network with one hidden
            layer.
        standardize: false centres the columns, but keeps their relative scales.
        folds, repeats, seed: the splits of scikit-learn's `RepeatedKFold`, stratified for classes.
        max_rows: a longer table is subsampled, for the saved model too. By default 1000, or 400
            for `ntk`.

    Returns:
        A `Compared`, which prints its findings. It has `.best`, `.scores`, `.settings` and
        `.notes`. `.predict(table)` uses the best method, refitted on all rows, and `.save(folder)`
        writes the report.

    Reference: Nadeau and Bengio (2003), Inference for the Generalization Error, for the intervals.

    >>> import numpy as np
    >>> from implicit_norms.comparison import compare
    >>> X = np.random.default_rng(0).normal(size=(30, 3))
    >>> found = compare(X, 2 * X[:, 0] + 1, repeats=1)
    >>> found.best, found.predict([[1.0, 5.0, 5.0]]).round(4).tolist()
    ('minimum norm', [3.0])
    """
    if task is not None:
        require_choice(task, ("regression", "classification"), "task")
    require_choice(features, _MAX_ROWS, "features")
    parsed = labelled_table(table, target)
    name = os.path.basename(table) if isinstance(table, str | os.PathLike) else repr(parsed.target)
    return compare_norms(
        parsed,
        None if unlabeled is None else parse_like(as_source(unlabeled), parsed.columns),
        f"Norms compared on {name}",
        task=task,
        features=features,
        standardize=standardize,
        folds=require_count(folds, "folds", 2),
        repeats=require_count(repeats, "repeats", 1),
        max_rows=None if max_rows is None else require_count(max_rows, "max_rows", 1),
        seed=seed,
    )
