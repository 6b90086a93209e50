"""The exact bias and variance of PGD on the squared loss, given the training rows.

Along each eigenvector of X P X'/n, called a mode, an estimator has fitted some share of the target.
That share is its progress: 1 - (1 - ηλ)ᵏ after k steps, λ / (λ + ridge) for ridge, and 1 at
convergence. The risk is a quadratic function of the progress.

`_modes` computes that function's coefficients once, as matrices of side min(n, d). Each point of a
curve then costs only a few small products, which also makes the search for the best stop cheap.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import precise, safe_divide
from implicit_norms.core.checks import namespace, require
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import gathered_rows
from implicit_norms.core.types import ArrayLike, DType, Inputs, Params, ScalarLike
from implicit_norms.geometry.bases import Bases, escaping, span_bases
from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.geometry.preconditioners import PreconditionerLike
from implicit_norms.linalg.eigen import in_eigenbasis, tangent_only
from implicit_norms.linalg.iterative import grid_minimum, stationary
from implicit_norms.linalg.rank import scaled_svd
from implicit_norms.solutions.least_squares import descent_filter
from implicit_norms.theory.population import (
    Optimum,
    Population,
    Risk,
    as_operator,
    as_population,
    nonnegative,
    pseudo_inverse,
    risk_of,
)


class _Modes(NamedTuple):
    """The problem along the eigenvectors of X P X'/n.

    An estimator is w0 + basis Π (reader'(w* - w0) + noise), where the progress Π is a function of
    the Hessian: 0 at the start and 1 at convergence.
    """

    eigenvalues: Array
    hessian: Array
    basis: Array
    reader: Array
    metric: Array  # basis' Σ basis
    noise: Array  # the covariance of the noise above
    signal: Array  # reader' T reader
    cross: Array  # reader' T Σ basis
    initial: Array  # tr(Σ T)
    complete: Array  # whether the basis spans every direction


@precise
def excess_risk(
    X: Inputs,
    preconditioner: PreconditionerLike = None,
    *,
    covariance: PreconditionerLike,
    prior: PreconditionerLike = None,
    teacher: Params | None = None,
    noise_variance: ScalarLike,
    learning_rate: ArrayLike | None = None,
    steps: ArrayLike | None = None,
    time: ArrayLike | None = None,
    ridge: ArrayLike | None = None,
) -> Risk:
    """Predicts the test error that PGD reaches on these rows, exactly, without running it.

    The model is y = X w* + noise, the loss the mean squared error, and the risk E (x'(w - w*))².

    At convergence, with A = P X'(X P X')⁺ and B = I - A X, the bias is tr(B'ΣB T) and the variance
    σ² tr(A'ΣA). `steps`, `time` or `ridge` asks for another estimator. Each may be an array, and
    the whole curve costs one decomposition.

    With a `prior`, the bias is computed as a difference, so its absolute error is about eps tr(ΣT).

    Args:
        X: the training rows, shape (n, d), or a pytree with a leading example axis.
        preconditioner: P.
        covariance: Σ = E xx', in any form that P takes. Structured forms never become d x d.
        prior: T = E (w* - w0)(w* - w0)', in the same forms.
        teacher: a fixed w* - w0 of d entries, in place of `prior`.
        noise_variance: σ².
        learning_rate: with `steps`, the step size; the two broadcast.
        steps: stop PGD after this many steps.
        time: stop the gradient flow at this time, which is learning_rate * steps for small steps.
        ridge: minimise |Xw - y|²/2n + ridge (w - w0)'P⁻¹(w - w0)/2 instead.

    Returns:
        A `Risk`. Its `.bias`, `.variance` and `.total` are scalars, or have the shape of the arrays
        among `learning_rate`, `steps`, `time` and `ridge`.

    Reference: Vaswani et al. (2020), Lemma 11, which holds as an equality.

    >>> from implicit_norms import theory
    >>> known = dict(covariance=1.0, teacher=[2.0, 1.0], noise_variance=0.25)
    >>> risk = theory.excess_risk([[1.0, 0.0]], **known)
    >>> float(risk.bias), float(risk.variance)
    (1.0, 0.25)
    >>> theory.excess_risk([[1.0, 0.0]], learning_rate=0.5, steps=[0, 1], **known).bias.tolist()
    [5.0, 2.0]
    """
    rows, columns = gathered_rows(X)
    population = as_population(columns, rows.dtype, covariance, prior, teacher, noise_variance)
    kind, when = _estimator(rows.dtype, learning_rate, steps, time, ridge)
    P = as_operator(preconditioner, "preconditioner", columns)
    return _curve(rows, P, span_bases(rows, P), population, kind, when)


@precise
def best_stopping_time(
    X: Inputs,
    preconditioner: PreconditionerLike = None,
    *,
    covariance: PreconditionerLike,
    prior: PreconditionerLike = None,
    teacher: Params | None = None,
    noise_variance: ScalarLike,
    learning_rate: ArrayLike | None = None,
) -> Optimum:
    """Finds when to stop PGD for the lowest `excess_risk`, which describes the arguments.

    `.value` is a time of the gradient flow or, given a `learning_rate`, a whole number of steps.
    It is infinite where stopping early does not help.

    Returns:
        An `Optimum`, with that scalar in `.value` and the `Risk` there in `.risk`.

    Reference: Amari et al. (2021), slide "Bias-variance Tradeoff: Early Stopping".

    >>> from implicit_norms import theory
    >>> best = theory.best_stopping_time([[1.0]], covariance=1.0, prior=1.0, noise_variance=1.0)
    >>> round(float(best.value), 2), round(float(best.risk.total), 4)  # log 2
    (0.69, 0.5)
    """
    rows, columns = gathered_rows(X)
    population = as_population(columns, rows.dtype, covariance, prior, teacher, noise_variance)
    rate = None
    if learning_rate is not None:
        rate = nonnegative(learning_rate, "learning_rate", rows.dtype)
        require(rate > 0, "learning_rate must be positive.")
    P = as_operator(preconditioner, "preconditioner", columns)
    return _best_stop(rows, P, span_bases(rows, P), population, rate)


def _estimator(
    dtype: DType,
    learning_rate: ArrayLike | None,
    steps: ArrayLike | None,
    time: ArrayLike | None,
    ridge: ArrayLike | None,
) -> tuple[str, tuple[Array, ...]]:
    """Which estimator is asked for, and its checked settings as arrays of one shape."""
    options = {"steps": steps, "time": time, "ridge": ridge}
    given = {name: value for name, value in options.items() if value is not None}
    if len(given) > 1:
        raise ValueError(f"Give at most one of steps, time and ridge, not {' and '.join(given)}.")
    if (learning_rate is None) != (steps is None):
        raise ValueError("learning_rate and steps go together. For the gradient flow, give time.")
    if callable(learning_rate):
        raise TypeError("The closed form needs a constant learning_rate, not a schedule.")
    if not given:
        return "limit", ()
    ((kind, value),) = given.items()
    when = nonnegative(value, kind, dtype, scalar=False)
    if learning_rate is None:
        return kind, (when,)
    xp = namespace(steps)
    require(xp.floor(xp.asarray(steps)) == xp.asarray(steps), "steps must be whole numbers.")
    rate = nonnegative(learning_rate, "learning_rate", dtype, scalar=False)
    when = jnp.where(jnp.floor(when) == when, when, jnp.nan)
    return kind, tuple(jnp.broadcast_arrays(rate, lax.stop_gradient(when)))


def _progress(kind: str, when: tuple[Array, ...], eigenvalues: Array) -> Array:
    """How much of each mode an estimator has fitted.

    `when` is (ridge,), (time,) or (learning rate, steps), as `kind` says. The result is shaped like
    the eigenvalues.
    """
    if kind == "ridge":
        return safe_divide(eigenvalues, eigenvalues + when[0])
    forever = jnp.isinf(when[-1])
    length = jnp.where(forever, 0, when[-1])
    if kind == "time":
        return jnp.where(forever, 1, -jnp.expm1(-length * eigenvalues))
    rate = when[0] * eigenvalues
    limit = jnp.where(rate < 2, jnp.sign(rate), jnp.inf)
    return jnp.where(forever, limit, eigenvalues * descent_filter(eigenvalues, when[0], length))


def _modes(
    rows: Array, P: Preconditioner, bases: Bases, population: Population, rotate: bool
) -> _Modes:
    """Without `rotate` the basis is not turned to the eigenvectors, which the limit can spare."""
    (n, d), (basis, _, kept) = rows.shape, bases
    features = rows @ basis
    inverse = pseudo_inverse(features, kept)
    eigenvalues = jnp.ones(len(kept), rows.dtype)
    if rotate:
        _, singular, Vt = scaled_svd(lax.stop_gradient(features))
        eigenvalues = jnp.where(jnp.arange(len(kept)) < jnp.sum(kept), singular**2 / n, 0)
        features, inverse = features @ Vt.T, Vt @ inverse
        basis = basis @ Vt.T + escaping(rows, P, bases, inverse.T, Vt.T)
    reader = rows.T @ inverse.T
    weighted, expected = population.covariance.matmul(basis), population.times_prior(reader)
    return _Modes(
        eigenvalues=eigenvalues,
        hessian=features.T @ features / n,
        basis=basis,
        reader=reader,
        metric=basis.T @ weighted,
        noise=population.noise_variance * inverse @ inverse.T,
        signal=reader.T @ expected,
        cross=expected.T @ weighted,
        initial=jnp.sum(population.signal(d)),
        complete=jnp.sum(kept) == d,
    )


def _risk(modes: _Modes, population: Population, progress: Array) -> Risk:
    """The risk at a progress Π, given as a matrix or, far more cheaply, as its diagonal."""

    def spread(Pi: Array, covariance: Array) -> Array:
        if Pi.ndim == 1:
            return Pi @ (modes.metric * covariance) @ Pi
        return jnp.vdot(modes.metric @ Pi, Pi @ covariance)

    diagonal = progress.ndim == 1
    variance = spread(progress, modes.noise)
    if population.teacher is not None:
        read = population.teacher @ modes.reader
        fitted = progress * read if diagonal else progress @ read
        error = population.teacher - modes.basis @ fitted
        return risk_of(error @ population.covariance.matmul(error[:, None])[:, 0], variance)
    # With a prior, expand the square: the start's risk, less twice the overlap, plus the
    # estimate's.
    gain = jnp.vdot(progress, jnp.diag(modes.cross) if diagonal else modes.cross)
    bias = modes.initial - 2 * gain + spread(progress, modes.signal)
    # The difference above cancels as the bias tends to 0, which it does with a complete basis.
    left = (1 if diagonal else jnp.eye(len(progress), dtype=progress.dtype)) - progress
    bias = jnp.where(modes.complete, spread(left, modes.signal), bias)
    return risk_of(jnp.where(bias < 0, 0, bias), variance)


def _risk_at(modes: _Modes, population: Population, kind: str, when: tuple[Array, ...]) -> Risk:
    """The risk at one setting, or infinity if descent has diverged by then."""
    progress = functools.partial(_progress, kind, when)
    fitted = progress(modes.eigenvalues)
    value = lax.stop_gradient(_risk(modes, population, fitted))
    # Only derivatives need the dense Π, since a change in X or P turns the eigenvectors.
    moved = _risk(modes, population, in_eigenbasis(progress, modes.eigenvalues, modes.hessian))
    diverged = jnp.any(jnp.isinf(fitted**2))
    return jax.tree.map(
        lambda value, moved: jnp.where(diverged, jnp.inf, value) + tangent_only(moved), value, moved
    )


@jit(static_argnames="kind")
@precise
def _curve(
    rows: Array,
    P: Preconditioner,
    bases: Bases,
    population: Population,
    kind: str,
    when: tuple[Array, ...],
) -> Risk:
    """The risk at each setting, one at a time, so that memory does not grow with them."""
    modes = _modes(rows, P, bases, population, rotate=kind != "limit")
    if kind == "limit":
        return _risk(modes, population, jnp.ones_like(modes.eigenvalues))
    point = jax.checkpoint(lambda when: _risk_at(modes, population, kind, when))
    risks = lax.map(point, tuple(value.ravel() for value in when))
    return jax.tree.map(lambda values: values.reshape(when[0].shape), risks)


@jit
@precise
def _best_stop(
    rows: Array, P: Preconditioner, bases: Bases, population: Population, rate: Array | None
) -> Optimum:
    """Searches a grid in log time, since the risk can have a minimum for each scale of mode."""
    modes = _modes(rows, P, bases, population, rotate=True)
    fixed, known, fixed_rate = lax.stop_gradient((modes, population, rate))
    kind, settings = ("time", ()) if rate is None else ("steps", (rate,))

    def total(length: Array) -> Array:
        when = (*lax.stop_gradient(settings), length)
        return _risk(fixed, known, _progress(kind, when, fixed.eigenvalues)).total

    # From where the quickest mode has barely moved to where the slowest has converged.
    decay = fixed.eigenvalues
    low = jnp.log(1e-6 / jnp.max(decay))
    if fixed_rate is not None:
        decay = jnp.minimum(fixed_rate * decay, 2 - fixed_rate * decay)
        low = jnp.zeros_like(low)
    high = jnp.log(40 / jnp.min(jnp.where(decay > 0, decay, jnp.inf)))

    def length_at(x: Array) -> Array:
        return jnp.exp(x) if rate is None else jnp.round(jnp.exp(x))

    found = length_at(grid_minimum(lambda x: total(length_at(x)), low, jnp.maximum(low, high), 256))
    # Steps past 1 / λ overshoot, so that the risk zigzags and the neighbours matter.
    nearby = [found] if rate is None else [found, found - 1, found + 1]
    candidates = jnp.stack([jnp.full_like(found, jnp.inf), jnp.zeros_like(found), *nearby])
    totals = lax.map(total, candidates)
    totals = jnp.where(jnp.isnan(totals), jnp.inf, totals)
    # The ends come first, and win over a point that is lower only by rounding.
    slack = 8 * jnp.finfo(totals.dtype).eps * (jnp.min(totals) + fixed.initial)
    choice = jnp.argmax(totals <= jnp.min(totals) + slack)
    best = jnp.where(jnp.isfinite(jnp.min(totals)), candidates[choice], jnp.nan)
    if rate is None:
        interior = choice == 2
        at = jnp.where(interior, best, 0)
        slope = jax.grad(total)
        curvature = jax.grad(slope)(at)
        # Values place a minimum only to sqrt(eps); a Newton step on the slope does the rest.
        shift = safe_divide(slope(at), curvature)
        at = jnp.where(interior & (jnp.abs(shift) < 0.01 * at), at - shift, at)
        moving = _flow_slope(modes, population, at)
        best = stationary(jnp.where(interior, at, best), moving, curvature, interior)
    return Optimum(best, _risk_at(modes, population, kind, (*settings, best)))


def _flow_slope(modes: _Modes, population: Population, time: Array) -> Array:
    """d risk / d time, as a function of the problem that can be differentiated once more."""
    eigenvalues, hessian = modes.eigenvalues, modes.hessian
    progress = in_eigenbasis(lambda x: -jnp.expm1(-time * x), eigenvalues, hessian)
    speed = in_eigenbasis(lambda x: x * jnp.exp(-time * x), eigenvalues, hessian)
    return jax.jvp(lambda Pi: _risk(modes, population, Pi).total, (progress,), (speed,))[1]
