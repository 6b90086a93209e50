"""The norm that given weights minimise, and how the alternatives fare.

The geometry needs only the training rows: whether w fits them, how much of it lies outside their
span, and its angle to the ℓ2 solution. From that angle comes the quadratic norm in which w is
optimal. The profile over other norms takes a solver for each, so it waits until it is read.

With validation data, each alternative is tuned within the training rows and scored once. Its errors
are paired with w's row by row, which shows a smaller difference than two means could.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np

from implicit_norms.core.checks import require
from implicit_norms.core.layouts import Layout
from implicit_norms.core.types import ArrayLike, Inputs, Params
from implicit_norms.diagnostics.families import (
    COVARIANCE,
    COVARIANCE_STOPPING,
    RIDGE,
    STOPPING,
    Families,
    Linear,
    choose,
    errors,
)
from implicit_norms.diagnostics.findings import Diagnosis, Score, paired_interval
from implicit_norms.diagnostics.inputs import Case, read_case
from implicit_norms.geometry.layerwise import LargestOverLayers, in_layout
from implicit_norms.geometry.lp import SchattenNorm
from implicit_norms.geometry.norm import Norm, Preconditioner
from implicit_norms.geometry.preconditioners import NormLike
from implicit_norms.linalg.host import float64_on_cpu, on_cpu, pad, shared_size
from implicit_norms.solutions.equivalent import equivalent_preconditioner
from implicit_norms.solutions.profile import Profile, norm_profile
from implicit_norms.solutions.solvers.least_norm import Flattened

_Given = TypeVar("_Given", bound=NormLike)
_INTERPOLATES, _RIGHT_ANGLE, _FOLDS = 1e-3, 1e-5, 5


def _angle(u: np.ndarray, v: np.ndarray) -> float:
    """In degrees, between two arrays as flat vectors. NaN if either is zero."""
    if not (u.any() and v.any()):
        return np.nan
    u, v = u.ravel() / np.linalg.norm(u), v.ravel() / np.linalg.norm(v)
    # Unlike the arc cosine, this keeps its digits near zero.
    return float(np.degrees(2 * np.arctan2(np.linalg.norm(u - v), np.linalg.norm(u + v))))


def _normal(case: Case) -> np.ndarray:
    """The ν of `margin_preconditioner`, with support vectors that tie within rounding."""
    w, signs, lengths = case.model.weights, case.Y[:, 0], np.linalg.norm(case.X, axis=1)
    margins = signs * case.model(case.X)[:, 0] / np.linalg.norm(w)
    # An intercept can move the boundary until each class has its own nearest rows on the margin.
    sides = [signs > 0, signs < 0] if case.has_intercept else [signs != 0]
    support, nearest = np.zeros(len(signs), bool), []
    for side in sides:
        nearest.append(worst := np.argmin(np.where(side, margins, np.inf)))
        slack = np.minimum(8 * case.eps * (lengths + lengths[worst]), 0.01 * margins[worst])
        support |= side & (margins - margins[worst] <= slack)
    found = Families(case.X[support], case.Y[support], None, case.has_intercept).margin()
    return case.X[nearest].T @ case.Y[nearest] if found is None else found.weights


def _equivalent(w: np.ndarray, normal: np.ndarray) -> tuple[Preconditioner | None, float]:
    """P and its condition number. One row along ν defines the same P as all of X."""
    theta = np.radians(_angle(w, normal))
    if not np.cos(theta) > _RIGHT_ANGLE:
        return None, np.inf
    u, v = (vector[:, 0] / np.linalg.norm(vector) for vector in (w, normal))
    P = equivalent_preconditioner(u, v[None], [float(u @ v)])
    return P, float(((1 + np.sin(theta)) / np.cos(theta)) ** 2)


def _tuned(whole: Families, classify: bool) -> dict[str, Linear]:
    """Tunes on the training rows alone, so that the validation scores stay fair to w.

    Ridge takes leave-one-out, and the others five folds.
    """
    X, Y, options = whole.X, whole.Y, (whole.unlabeled, whole.intercept, whole.eps)
    best = {RIDGE: choose(whole.left_out(), Y, classify)}
    # Dealing out the rows in the order of their targets balances the folds.
    order = np.lexsort(Y.T)
    held = [order[start::_FOLDS] for start in range(min(_FOLDS, len(X)))]
    folds = [Families(np.delete(X, i, 0), np.delete(Y, i, 0), *options) for i in held]
    for name in [STOPPING, COVARIANCE_STOPPING] + ([] if whole.unlabeled is None else [COVARIANCE]):
        outputs = [fold.family(name)(X[i]) for i, fold in zip(held, folds, strict=True)]
        best[name] = choose(np.concatenate(outputs, 1), Y[np.concatenate(held)], classify)
    return {name: whole.family(name).at(setting) for name, setting in best.items()}


def _score(own: np.ndarray, reference: np.ndarray, rounding: float, classify: bool) -> Score:
    """From each row's error, and w's. A mean difference up to `rounding` counts as none."""
    difference = own - reference
    if np.mean(np.abs(difference)) <= rounding:
        return Score(float(own.mean()), 0.0, 0.0)
    return Score(float(own.mean()), *paired_interval(difference[None], classify))


def _scores(
    methods: dict[str, Linear], X: np.ndarray, Y: np.ndarray, classify: bool
) -> dict[str, Score]:
    """Each method on the validation rows, beside the one that is named "w"."""
    each = {name: errors(model(X), Y, classify) for name, model in methods.items()}
    noise = 0 if classify else 1e-4 * each["w"].mean() + 1e-12 * np.mean(Y**2)
    return {name: _score(own, each["w"], noise, classify) for name, own in each.items()}


def _fit(case: Case) -> tuple[float, bool]:
    """The residual, and whether it counts as none."""
    outputs, Y = case.model(case.X), case.Y
    if case.classify:
        leads = Y * outputs
        if Y.shape[1] > 1:
            leads = outputs[Y > 0] - np.max(outputs, 1, where=Y < 0, initial=-np.inf)
        return float(np.mean(leads <= 0)), bool(np.all(leads > 0))
    # Beside a large mean, any fit would look exact.
    spread = np.linalg.norm(Y - Y.mean() if np.ptp(Y) else Y) or 1
    residual = float(np.linalg.norm(outputs - Y) / spread)
    sizes = Linear(*map(np.abs, case.model))(np.abs(case.X))
    return residual, bool(residual <= _INTERPOLATES + 8 * case.eps * np.linalg.norm(sizes) / spread)


def diagnose(
    w: Params,
    X: Inputs,
    y: ArrayLike,
    loss: str | None = None,
    validation: tuple[Inputs, ArrayLike] | None = None,
    *,
    unlabeled: Inputs | None = None,
    intercept: ArrayLike | None = None,
    norms: Mapping[str, NormLike] | Iterable[Norm] | None = None,
    layout: Layout = "jax",
) -> Diagnosis:
    """Says which norm the weights `w` of a linear model minimise, and what would do better.

    If w interpolates (|Xw - y| <= 0.001 |y - ȳ|) or separates, it is the minimum-norm or
    maximum-margin solution for P⁻¹ = I - ŵŵ' + ν̂ν̂'; see `equivalent_preconditioner`. For an angle
    θ between w and ν, P has condition number (1 + sin θ) / (1 - sin θ). It works in float64 on the
    CPU whatever JAX's settings, and not under jit.

    The model is x'w + b, and nothing is scaled. A scikit-learn model is checked against its own
    predictions, so one with a link function, such as `PoissonRegressor`, is an error. X may be a
    data frame or a sparse matrix. For three classes or more, one margin covers them all, and there
    is no preconditioner. Regression takes one output at a time. For a network, use
    `network_profile`, or pass its NTK features and the change in its parameters.

    The profile is solved when it is first read or printed, and each norm compiles its solver. With
    many classes it is slow from a few hundred rows, as is the angle. The span includes every
    direction above the rounding of X, with a `PrecisionWarning` if float64 cannot resolve one. The
    scores' intervals are those of `compare`, on the validation rows.

    For a classifier, the condition number jumps where support vectors tie. Weights that are only
    near the maximum margin can have a large one, so judge nearness by the angle.

    Args:
        w: a vector or pytree of d entries, a (d, classes) matrix, or a fitted scikit-learn linear
            model, whose intercept and classes are then used.
        X: shape (n, d), or a pytree shaped like `w` with a leading example axis. The columns of
            data frames are matched by name, in `validation` and `unlabeled` too.
        y: shape (n,). Labels may be numbers or words, which name the classes in their order.
        loss: "squared", the default unless `w` is a fitted classifier; or a classification loss:
            "logistic", "exponential", "squared_hinge" or "softmax".
        validation: (X, y), on which to score w, its projection, the other norms, ridge and early
            stopping. The last two fit least squares, tuned within the training rows.
        unlabeled: more rows like X, for the covariance.
        intercept: the value of the model's intercept, if it has one. Every solution that w is
            compared with then has one too, unpenalised.
        norms: the norms for `.profile`, as in `norm_profile`; `()` leaves the profile out.
        layout: `torch` if a matrix `w` is (classes, d), which only a square one leaves in doubt.
            `torch` holds for the Schatten and operator norms in `norms` too.

    Returns:
        A `Diagnosis`, which prints as a report. It has `.fits`, `.residual`, `.outside_span`,
        `.angle`, `.preconditioner`, `.condition_number`, `.profile` and `.scores`.

    Reference: Vaswani et al. (2020), Lemmas 1 and 2.

    >>> import implicit_norms as inorm
    >>> inorm.diagnose([1.0, 1.0], [[2.0, 0.0]], [2.0], norms=[inorm.lp_norm(2)])
    Interpolates                        yes; the relative residual is 0
    Outside the data span               70.7% of |w|
    Angle to the minimum-norm solution  45.00 degrees
    Equivalent norm                     condition number 5.828 (1 is the l2 norm)
    Share of each norm's optimum        l2 0.707; no clear winner
    <BLANKLINE>
    Pass validation=(X, y) to see whether another norm would do better.
    """
    with float64_on_cpu():
        case = read_case(w, X, y, loss, validation, unlabeled, intercept, layout)
    many = case.Y.shape[1] > 1
    if case.classify and case.has_intercept and not np.all(np.ptp(case.Y, axis=0)):
        raise ValueError("With an intercept, y needs a training row of every class.")
    if many:  # what all the classes' weights share decides nothing
        weights = case.model.weights - case.model.weights.mean(1, keepdims=True)
        case = case._replace(model=case.model._replace(weights=weights))
    whole = Families(case.X, case.Y, case.unlabeled, case.has_intercept, case.rounding)
    require(
        whole.paths.lost == 0,
        f"The rows or columns of X differ so much in size that float64 loses {whole.paths.lost} of "
        "its directions, and the diagnosis leaves them out. Rescale them, and w or y with them.",
        fatal=False,
    )
    weights, projection = case.model.weights, whole.project(case.model)
    residual, fits = _fit(case)
    plain = whole.margin(jointly=True) if case.classify else whole.min_norm()

    # An equivalent norm exists only for one output that fits, with something left to fit.
    P, condition = None, np.nan
    if fits and weights.any() and not many and (case.Y - whole.paths.level).any():
        P, condition = _equivalent(weights, _normal(case) if case.classify else projection.weights)
    scores = {}
    if case.validation:
        methods = {"w": case.model, "w, projected": projection}
        if plain is not None:
            methods["maximum margin" if case.classify else "minimum norm"] = plain
        if case.classify and plain and (relative := whole.margin(relative=True, jointly=True)):
            methods["relative margin"] = relative
        scores = _scores(methods | _tuned(whole, case.classify), *case.validation, case.classify)
    outside = np.linalg.norm(weights - projection.weights) / (np.linalg.norm(weights) or 1)
    listed = norms if norms is None or isinstance(norms, Mapping | Norm) else list(norms)
    find_profile = functools.partial(shares, case, whole.paths.basis, listed, layout)
    return Diagnosis(
        loss=case.loss,
        fits=fits,
        residual=residual,
        outside_span=float(outside),
        angle=np.nan if plain is None else _angle(weights, plain.weights),
        preconditioner=P,
        condition_number=condition,
        scores=scores,
        find_profile=find_profile if fits else Profile,
    )


def _on_columns(norm: _Given, case: Case, layout: str) -> _Given | Norm:
    """A norm that reads layers, for the weights as `shares` has them: (d, k), or flat."""
    if not isinstance(norm, SchattenNorm | LargestOverLayers) or norm.quadratic_form():
        return norm
    if case.tree is None:
        return in_layout(norm, "jax")
    if getattr(case.tree, "shape", None) == case.model.weights.shape:
        return Flattened(in_layout(norm, "jax"), case.tree)
    return Flattened(norm if layout == "jax" else in_layout(norm, layout), case.tree)


def shares(
    case: Case,
    basis: np.ndarray,
    norms: Mapping[str, NormLike] | Iterable[Norm] | None,
    layout: str = "jax",
) -> Profile:
    """The `norm_profile` of weights that fit.

    `basis` is an orthonormal one of the rows, centred for an intercept. For regression it stands in
    for X, since it has the same solutions.
    """
    if isinstance(norms, list | Mapping) and not norms:
        return Profile()
    (W, intercept), (n, d) = case.model, case.X.shape
    # Padding lets diagnoses share their compiled solvers, but a user's norm may have a size.
    width = shared_size(d) if norms is None else d
    if isinstance(norms, Mapping):
        norms = {name: _on_columns(norm, case, layout) for name, norm in norms.items()}
    elif norms is not None:
        listed = [norms] if isinstance(norms, Norm) else norms
        norms = [_on_columns(norm, case, layout) for norm in listed]
    w, norms = pad(W, width, W.shape[1]), on_cpu(norms)
    w = w[:, 0] if W.shape[1] == 1 else w
    with float64_on_cpu():
        if not case.classify:
            rows = pad(basis.T, min(shared_size(basis.shape[1]), width), width)
            return norm_profile(w, rows, rows @ w, norms=norms)
        again = np.arange(shared_size(n)) % n
        labels = case.Y[again, 0] if W.shape[1] == 1 else case.Y[again].argmax(1)
        rows = pad(case.X[again], len(again), width)
        shift = intercept.reshape(w.shape[1:]) if case.has_intercept else None
        return norm_profile(w, rows, labels, "logistic", norms, intercept=shift)
