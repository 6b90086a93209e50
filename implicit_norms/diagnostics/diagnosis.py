"""The norm that given weights minimise, and how the alternatives fare."""

import jax
import numpy as np

from implicit_norms.core.checks import require, require_choice, require_finite
from implicit_norms.core.flatten import Columns, as_rows, as_targets, is_array_like
from implicit_norms.core.labels import as_signs
from implicit_norms.core.types import ArrayLike, Inputs, Params, PyTree
from implicit_norms.diagnostics.families import Families, choose, errors
from implicit_norms.diagnostics.findings import Diagnosis, Score
from implicit_norms.geometry.preconditioners import Preconditioner
from implicit_norms.losses.named import LOSSES
from implicit_norms.solutions.equivalent import equivalent_preconditioner

_INTERPOLATES, _RIGHT_ANGLE, _FOLDS = 1e-3, 1e-5, 5


def _angle(u: np.ndarray, v: np.ndarray) -> float:
    if not (u.any() and v.any()):
        return np.nan
    u, v = u.ravel() / np.linalg.norm(u), v.ravel() / np.linalg.norm(v)
    # Unlike the arc cosine, this keeps its digits near zero.
    return float(np.degrees(2 * np.arctan2(np.linalg.norm(u - v), np.linalg.norm(u + v))))


def _plain(value: PyTree) -> PyTree:
    """Sparse matrices, frames of mixed types and PyTorch's tensors, as NumPy arrays."""

    def leaf(array: PyTree) -> ArrayLike:
        if hasattr(array, "detach"):
            return array.detach().cpu().numpy()
        if hasattr(array, "columns") and all(dtype.kind in "biuf" for dtype in array.dtypes):
            return array.to_numpy(None if array.to_numpy().dtype != object else float)
        return array.toarray() if hasattr(array, "toarray") else array

    return value if isinstance(value, list) and is_array_like(value) else jax.tree.map(leaf, value)


def _matrix(X: Inputs, name: str, like: Columns) -> np.ndarray:
    rows, columns = as_rows(_plain(X), name)
    if columns.size != like.size:
        raise ValueError(f"{name} has {columns.size} columns, but X has {like.size}.")
    return np.asarray(rows, float)


def _column(y: np.ndarray, rows: int, name: str) -> np.ndarray:
    targets = np.asarray(as_targets(y, rows, name), float).reshape(rows, -1)
    if targets.shape[1] != 1:
        raise ValueError(f"{name} has {targets.shape[1]} outputs. Diagnose one output at a time.")
    return targets


def _signs(labels: list[np.ndarray]) -> list[np.ndarray]:
    """Each split's labels as ±1. Of two words the later is positive, as in scikit-learn."""
    if any(part.dtype.kind in "OSU" for part in labels):
        labels = [part.astype(str) for part in labels]
        names = np.unique(np.concatenate([part.ravel() for part in labels]))
        if len(names) != 2:
            raise ValueError(f"Classification needs two labels, not {names[:5].tolist()}.")
        labels = [part == names[1] for part in labels]
    return [np.asarray(as_signs(part, among=labels)) for part in labels]


def _normal(w: np.ndarray, Z: np.ndarray, eps: float) -> np.ndarray:
    """The ν of `margin_preconditioner`, with support vectors that tie within `eps`."""
    margins, lengths = Z @ w[:, 0] / np.linalg.norm(w), np.linalg.norm(Z, axis=1)
    worst = margins.argmin()
    slack = np.minimum(8 * eps * (lengths + lengths[worst]), 0.01 * margins[worst])
    support = Z[margins - margins[worst] <= slack]
    ones = np.ones((len(support), 1))
    found = Families(support, ones, None).margin(ones, Z.shape)
    return Z[worst, :, None] if found is None else found[0]


def _equivalent(w: np.ndarray, normal: np.ndarray) -> tuple[Preconditioner | None, float]:
    """P and its condition number. One row along ν defines the same P as all of X."""
    theta = np.radians(_angle(w, normal))
    if not np.cos(theta) > _RIGHT_ANGLE:
        return None, np.inf
    u, v = (vector[:, 0] / np.linalg.norm(vector) for vector in (w, normal))
    P = equivalent_preconditioner(u, v[None], [float(u @ v)])
    return P, float(((1 + np.sin(theta)) / np.cos(theta)) ** 2)


def _tuned(
    whole: Families, unlabeled: np.ndarray | None, rounding: float, classify: bool
) -> dict[str, np.ndarray]:
    """Tunes on the training rows alone, so that the validation scores stay fair to w."""
    families = {"ridge": Families.ridge, "early stopping": Families.early_stopping}
    families["covariance norm + early stopping"] = Families.covariance_stopping
    if unlabeled is not None:
        families["covariance norm"] = Families.covariance_norm
    X, Y = whole.X, whole.Y
    # Dealing out the rows in the order of their targets balances the folds.
    order = np.argsort(Y[:, 0], kind="stable")
    held = [order[start::_FOLDS] for start in range(min(_FOLDS, len(X)))]
    folds = [Families(np.delete(X, i, 0), np.delete(Y, i, 0), unlabeled, rounding) for i in held]
    weights = {}
    for name, family in families.items():
        outputs = [X[i] @ family(fold) for i, fold in zip(held, folds, strict=True)]
        best = choose(np.concatenate(outputs, 1), Y[np.concatenate(held)], classify)
        weights[name] = family(whole)[best]
    return weights


def _score(own: np.ndarray, reference: np.ndarray, rounding: float, classify: bool) -> Score:
    from scipy import stats

    difference, n = own - reference, len(own)
    if np.mean(np.abs(difference)) <= rounding:
        return Score(float(own.mean()), 0.0, 0.0)
    # Errors come in whole rows; a continuity correction keeps a few from passing for a gain.
    half = stats.t.ppf(0.975, n - 1) * stats.sem(difference) + classify / n
    mean = difference.mean()
    return Score(float(own.mean()), float(mean - half), float(mean + half))


def diagnose(
    w: Params,
    X: Inputs,
    y: ArrayLike,
    loss: str = "squared",
    validation: tuple[Inputs, ArrayLike] | None = None,
    *,
    unlabeled: Inputs | None = None,
) -> Diagnosis:
    """Says which norm the weights `w` of a linear model minimise, and what would do better.

    If w interpolates (|Xw - y| <= 0.001 |y - ȳ|) or separates, it is the minimum-norm or
    maximum-margin solution for P⁻¹ = I - ŵŵ' + ν̂ν̂'; see `equivalent_preconditioner`. For an angle
    θ between w and ν, P has condition number (1 + sin θ) / (1 - sin θ). It works in float64
    whatever JAX's setting, and not under jit.

    Args:
        w: a vector or pytree of d entries, from any source. For an intercept, append it to w and
            a column of ones to X.
        X: shape (n, d), or a pytree shaped like `w` with a leading example axis.
        y: shape (n,); two numbers or two words, unless the loss is squared.
        loss: "squared", or a classification loss: "logistic", "exponential" or "squared_hinge".
        validation: (X, y), on which to score w, its projection, the other norms, ridge and early
            stopping. The last two fit least squares, tuned by 5 folds of the training rows.
        unlabeled: more rows like X, for the covariance.

    Returns:
        A report that prints itself, with `.fits`, `.residual`, `.outside_span`, `.angle`,
        `.preconditioner`, `.condition_number` and `.scores`.

    >>> import implicit_norms as inorm
    >>> inorm.diagnose([1.0, 1.0], [[2.0, 0.0]], [2.0])
    Interpolates                        yes; the relative residual is 0
    Outside the data span               70.7% of |w|
    Angle to the minimum-norm solution  45.00 degrees
    Equivalent norm                     condition number 5.828 (1 is the l2 norm)
    <BLANKLINE>
    Pass validation=(X, y) to see whether another norm would do better.
    """
    known = [name for name, kind in LOSSES.items() if name == "squared" or kind.signed_labels]
    require_choice(loss, known, "loss")
    paired = isinstance(validation, tuple | list) and len(validation) == 2
    if validation is not None and not paired:
        raise ValueError("validation must be a pair (X, y).")
    classify = loss != "squared"
    # Rounding float64 rows to float32 would lose the small directions of their span.
    with jax.enable_x64(True):
        rows, columns = as_rows(_plain(X))
        w = _plain(w)
        if is_array_like(w) and np.ndim(w) == 2 and np.shape(w)[1] == columns.size:
            w = np.transpose(w)  # scikit-learn and PyTorch keep one output a row
        given = np.asarray(columns.matrix(w, "X")[0])
        require_finite(given, "w")
        if given.shape[1] != 1:
            raise ValueError(f"w has {given.shape[1]} outputs. Diagnose one output at a time.")
        labels = [np.asarray(_plain(part)) for part in ([y, validation[1]] if validation else [y])]
        labels = _signs(labels) if classify else labels
        A, Y = np.asarray(rows, float), _column(labels[0], len(rows), "y")
        extra = None if unlabeled is None else _matrix(unlabeled, "unlabeled", columns)
        if validation:
            held = _matrix(validation[0], "the validation X", columns)
            targets = _column(labels[1], len(held), "the validation y")
            if min(len(held), len(A)) < 2:
                raise ValueError("Scores need two training rows and two validation rows, or more.")
    weights, eps = given.astype(float), max(float(np.finfo(a.dtype).eps) for a in (rows, given))
    rounding = float(np.finfo(rows.dtype).eps)
    whole = Families(A, Y, extra, rounding)
    require(
        whole.lost == 0,
        f"The columns of X differ so much in size that float64 loses {whole.lost} of its "
        "directions, and the diagnosis leaves them out. Rescale the columns, and w with them.",
        fatal=False,
    )
    normal = projection = whole.project(weights)

    norms = {}
    if classify:
        residual = float(np.mean(Y * (A @ weights) <= 0))
        if fits := residual == 0:
            normal = _normal(weights, Y * A, eps)
        for name in ("maximum margin", "relative margin")[: 1 + paired]:
            if found := whole.margin(Y, A.shape, relative=name == "relative margin"):
                norms[name] = found[0]
    else:
        norms["minimum norm"] = whole.min_norm()[0]
        # Beside a large mean, any fit would look exact.
        spread = np.linalg.norm(Y - Y.mean() if np.ptp(Y) else Y) or 1
        residual = float(np.linalg.norm(A @ weights - Y) / spread)
        slack = 8 * eps * np.linalg.norm(np.abs(A) @ np.abs(weights)) / spread
        fits = bool(residual <= _INTERPOLATES + slack)
    P, condition = _equivalent(weights, normal) if fits and Y.any() else (None, np.nan)

    scores = {}
    if paired:
        methods = {"w": weights, "w, projected": projection, **norms}
        methods |= _tuned(whole, extra, rounding, classify)
        each = {name: errors(held @ W, targets, classify) for name, W in methods.items()}
        noise = 0 if classify else 1e-4 * each["w"].mean() + 1e-12 * np.mean(targets**2)
        scores = {name: _score(own, each["w"], noise, classify) for name, own in each.items()}
    plain = norms.get("maximum margin" if classify else "minimum norm")
    return Diagnosis(
        loss=loss,
        fits=fits,
        residual=residual,
        outside_span=float(np.linalg.norm(weights - projection) / (np.linalg.norm(weights) or 1)),
        angle=np.nan if plain is None else _angle(weights, plain),
        preconditioner=P,
        condition_number=condition,
        scores=scores,
    )
