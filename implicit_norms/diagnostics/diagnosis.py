"""The norm that given weights minimise, and how the alternatives fare."""

from typing import Any

import numpy as np

from implicit_norms.diagnostics._estimators import Estimators, choose, errors
from implicit_norms.diagnostics._findings import Diagnosis, Score
from implicit_norms.operators.checks import require_choice, require_finite
from implicit_norms.operators.flatten import as_rows, as_targets
from implicit_norms.operators.labels import as_signs
from implicit_norms.solutions.equivalent import equivalent_preconditioner, margin_preconditioner

_LOSSES = ("squared", "logistic", "exponential", "squared_hinge")
_INTERPOLATES, _FOLDS = 1e-3, 5


def _angle(u: np.ndarray, v: np.ndarray) -> float:
    if not (u.any() and v.any()):
        return np.nan
    u, v = u.ravel() / np.linalg.norm(u), v.ravel() / np.linalg.norm(v)
    # Unlike the arc cosine, this keeps its digits near zero.
    return float(np.degrees(2 * np.arctan2(np.linalg.norm(u - v), np.linalg.norm(u + v))))


def _matrix(X: Any, name: str, like: Any) -> np.ndarray:
    rows, columns = as_rows(X, name)
    if columns.size != like.size:
        raise ValueError(f"{name} has {columns.size} columns, but X has {like.size}.")
    return np.asarray(rows, float)


def _column(y: Any, rows: int, name: str) -> np.ndarray:
    targets = np.asarray(as_targets(y, rows, name), float).reshape(rows, -1)
    if targets.shape[1] != 1:
        raise ValueError(f"{name} has {targets.shape[1]} outputs. Diagnose one output at a time.")
    return targets


def _tuned(
    whole: Estimators, unlabeled: np.ndarray | None, cutoff: float, classify: bool
) -> dict[str, np.ndarray]:
    """Tunes on the training rows alone, so that the validation scores stay fair to w."""
    families = {"ridge": Estimators.ridge, "early stopping": Estimators.early_stopping}
    families["covariance norm, early stopping"] = Estimators.covariance_stopping
    if unlabeled is not None:
        families["covariance norm"] = Estimators.covariance_norm
    X, Y = whole.X, whole.Y
    # Dealing out the rows in the order of their targets balances the folds.
    order = np.argsort(Y[:, 0], kind="stable")
    held = [order[start::_FOLDS] for start in range(min(_FOLDS, len(X)))]
    folds = [Estimators(np.delete(X, i, 0), np.delete(Y, i, 0), unlabeled, cutoff) for i in held]
    weights = {}
    for name, family in families.items():
        outputs = [X[i] @ family(fold) for i, fold in zip(held, folds, strict=True)]
        best = choose(np.concatenate(outputs, 1), Y[np.concatenate(held)], classify)
        weights[name] = family(whole)[best]
    return weights


def _score(own: np.ndarray, reference: np.ndarray) -> Score:
    from scipy import stats

    difference, n = own - reference, len(own)
    # The second term keeps rounding from passing for a consistent gain.
    half = stats.t.ppf(0.975, n - 1) * stats.sem(difference) + 1e-5 * reference.mean()
    mean = difference.mean()
    return Score(float(own.mean()), float(mean - half), float(mean + half))


def diagnose(
    w: Any, X: Any, y: Any, loss: str = "squared", validation: Any = None, *, unlabeled: Any = None
) -> Diagnosis:
    """Says which norm the weights `w` of a linear model minimise, and what would do better.

    If w interpolates (|Xw - y| <= 0.001 |y|) or separates, it is the minimum-norm or
    maximum-margin solution for P⁻¹ = I - ŵŵ' + ν̂ν̂'; see `equivalent_preconditioner`. For an angle
    θ between w and ν, P has condition number (1 + sin θ) / (1 - sin θ). Not for use under jit.

    Args:
        w: a vector or pytree of d entries, from any source. For an intercept, append it to w and
            a column of ones to X.
        X: shape (n, d), or a pytree shaped like `w` with a leading example axis.
        y: shape (n,); two-valued, unless the loss is squared.
        loss: "squared", or a classification loss: "logistic", "exponential" or "squared_hinge".
        validation: (X, y), on which to score w, its projection, the other norms, ridge and early
            stopping. The last two fit least squares, tuned by 5 folds of the training rows.
        unlabeled: more rows like X, for the covariance.

    >>> import implicit_norms as inorm
    >>> inorm.diagnose([1.0, 1.0], [[2.0, 0.0]], [2.0])
    Interpolates                        yes; |Xw - y| / |y| is 0
    Outside the data span               70.7% of |w|
    Angle to the minimum-norm solution  45.00 degrees
    Equivalent norm                     condition number 5.828 (1 is the l2 norm)
    <BLANKLINE>
    Pass validation=(X, y) to see whether another norm would do better.
    """
    require_choice(loss, _LOSSES, "loss")
    classify = loss != "squared"
    rows, columns = as_rows(X)
    weights = np.asarray(columns.matrix(w, "X", rows.dtype)[0], float)
    require_finite(weights, "w")
    if weights.shape[1] != 1:
        raise ValueError(f"w has {weights.shape[1]} outputs. Diagnose one output at a time.")
    if validation is not None and not (
        isinstance(validation, tuple | list) and len(validation) == 2
    ):
        raise ValueError("validation must be a pair (X, y).")
    labels = (y,) if validation is None else (y, validation[1])
    if classify:
        among = [np.asarray(part) for part in labels]
        labels = tuple(as_signs(part, among=among) for part in labels)
    A, Y = np.asarray(rows, float), _column(labels[0], len(rows), "y")
    extra = None if unlabeled is None else _matrix(unlabeled, "unlabeled", columns)
    cutoff = 8 * float(np.finfo(rows.dtype).eps)
    whole = Estimators(A, Y, extra, cutoff)
    projection, length = whole.project(weights), np.linalg.norm(weights)

    norms = {} if classify else {"minimum norm": whole.min_norm()[0]}
    if classify:
        residual = float(np.mean(Y * (A @ weights) <= 0))
        for name in ("maximum margin", "relative margin")[: len(labels)]:
            if found := whole.margin(Y, name == "relative margin", len(A), intercept=False):
                norms[name] = found[0]
    else:
        residual = float(np.linalg.norm(A @ weights - Y) / (np.linalg.norm(Y) or 1))
    fits = residual == 0 if classify else residual <= _INTERPOLATES
    P, condition = None, np.nan
    if fits and Y.any():
        P = (margin_preconditioner if classify else equivalent_preconditioner)(w, X, Y[:, 0])
        # P⁻¹w points along ν.
        flat = weights[:, 0].astype(rows.dtype)
        theta = np.radians(_angle(flat.astype(float), np.asarray(P.solve(flat), float)))
        condition = float(((1 + np.sin(theta)) / np.cos(theta)) ** 2)

    scores = {}
    if validation is not None:
        held = _matrix(validation[0], "the validation X", columns)
        targets = _column(labels[1], len(held), "the validation y")
        if min(len(held), len(A)) < 2:
            raise ValueError("Scores need two training rows and two validation rows, or more.")
        methods = {"w": weights, "w, projected": projection, **norms}
        methods |= _tuned(whole, extra, cutoff, classify)
        each = {name: errors(held @ W, targets, classify) for name, W in methods.items()}
        scores = {name: _score(own, each["w"]) for name, own in each.items()}
    plain = norms.get("maximum margin" if classify else "minimum norm")
    return Diagnosis(
        loss=loss,
        fits=fits,
        residual=residual,
        outside_span=float(np.linalg.norm(weights - projection) / (length or 1)),
        angle=np.nan if plain is None else _angle(weights, plain),
        preconditioner=P,
        condition_number=condition,
        scores=scores,
    )
