"""The risk of the interpolant and of ridge as n and d grow in proportion (Amari et al., 2021).

In that limit the random rows matter only through one number m, the root of a scalar equation. The
risk follows from traces of the resolvent R = (I + m Σ P)⁻¹, found in one of three ways:

- Σ and P are diagonal: `spectral_limit` sums over the eigenvalues of ΣP.
- Both are diagonal plus low rank, and large: `_structured_limit` uses Woodbury's identity.
- Otherwise `_dense_limit` decomposes a d x d matrix.

m ranges over many decades, so the root is sought in its logarithm.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import as_float, epsilon, precise, safe_divide
from implicit_norms.core.checks import is_concrete, namespace, require
from implicit_norms.core.compiler import jit
from implicit_norms.core.types import ArrayLike, DType, Params, PyTree, ScalarLike
from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.geometry.preconditioners import PreconditionerLike
from implicit_norms.linalg.eigen import first_tangent_only, in_eigenbasis, matrix_power
from implicit_norms.linalg.iterative import increasing_root
from implicit_norms.linalg.rank import ranked_svd, resolved_condition, warn_if_unresolved
from implicit_norms.theory.population import (
    Parts,
    Population,
    Risk,
    as_operator,
    dense,
    diagonal,
    finite_setting,
    is_diagonal,
    nonnegative,
    parts,
    population_without_data,
    risk_of,
)

# Up to this size a dense decomposition is cheap, and more accurate than Woodbury's identity.
_SMALL = 256


class Limit(NamedTuple):
    """q - 1, which multiplies the noise, and tr(Σ T R²) for R = (I + m Σ P)⁻¹."""

    amplification: Array
    missed: Array

    def risk(self, noise_variance: Array, misspecification: Array) -> Risk:
        """What goes unlearned acts as noise too, so it is amplified by the same q."""

        def amplified(value: Array) -> Array:
            # At d = n the amplification is infinite, but nothing times it is still nothing.
            return jnp.where(jnp.isinf(self.amplification) & (value == 0), 0, self.amplification)

        unlearned = self.missed + misspecification
        return risk_of(
            unlearned * (1 + amplified(unlearned)), noise_variance * amplified(noise_variance)
        )


@precise
def asymptotic_risk(
    n: ScalarLike,
    preconditioner: PreconditionerLike = None,
    *,
    covariance: PreconditionerLike,
    prior: PreconditionerLike = None,
    teacher: Params | None = None,
    noise_variance: ScalarLike,
    misspecification: ScalarLike = 0.0,
    ridge: ArrayLike = 0.0,
) -> Risk:
    """Predicts the risk of PGD at convergence on n random rows, in the limit of large n and d.

    With h the eigenvalues of ΣP, m solves Σ hm/(1 + hm) = n, and
    q = n / Σ hm/(1 + hm)². Then variance = σ²(q - 1) and bias = q (tr(Σ T (I + mΣP)⁻²) + c²).
    The matrices need not commute. For d < n this is least squares, with q = n/(n - d) and no
    other bias. At d = n, noise or misspecification makes the risk infinite.

    With a ridge λ, for any d, nλm joins the sum that equals n, and q = 1/(1 - Σ (hm/(1 + hm))²/n).

    Args:
        n: the number of training rows; any positive number.
        preconditioner, covariance, prior, teacher, noise_variance: as in `excess_risk`. At least
            one must have a size, which is d. A large diagonal or low-rank Σ or P is never made
            dense.
        misspecification: c², the variance of a part of the target that no linear model fits.
            It counts as bias.
        ridge: λ, as in `excess_risk`. It may be an array, whose shape the result takes.

    Returns:
        A `Risk`, whose `.bias`, `.variance` and `.total` have the shape of `ridge`.

    Reference: Amari et al. (2021), slide "Bias-variance Decomposition".

    >>> import jax.numpy as jnp
    >>> from implicit_norms import theory
    >>> risk = theory.asymptotic_risk(50, covariance=jnp.ones(100), prior=0.01, noise_variance=2)
    >>> round(float(risk.bias), 4), round(float(risk.variance), 4)
    (0.5, 2.0)
    """
    P = as_operator(preconditioner, "preconditioner")
    population, d = population_without_data(covariance, prior, teacher, noise_variance, P)
    dtype = population.noise_variance.dtype
    residual = nonnegative(misspecification, "misspecification", dtype)
    count, ridges = sample_size(n, dtype), finite_setting(ridge, "ridge", dtype)

    def curve(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        at_ridge = functools.partial(function, count, *arguments)
        for _ in ridges.shape:
            at_ridge = jax.vmap(at_ridge)  # type: ignore[assignment]
        return at_ridge(ridges)

    if is_diagonal(P) and is_diagonal(population.covariance):
        s = diagonal(population.covariance, d, dtype)
        limit = curve(spectral_limit, s * diagonal(P, d, dtype), population.signal(d))
    elif _is_large_and_structured(n, d, dtype, population.covariance, P):
        limit, solved = curve(_structured_limit, P, population)
        require(
            solved,
            "The fixed point was not found in low-rank form: ΣP has rank n or less, or rounding "
            "is too coarse. Pass dense matrices, or use float64.",
        )
    else:
        limit, condition = curve(_dense_limit, dense(P, d, dtype), population)
        warn_if_unresolved(condition, "the covariance times the preconditioner")
    return limit.risk(population.noise_variance, residual)


def sample_size(n: ScalarLike, dtype: DType) -> Array:
    n = as_float(n, "n")
    values = namespace(n).asarray(n)
    require((values > 0) & (values < float("inf")), "n must be positive and finite.")
    return nonnegative(n, "n", dtype)


def _is_large_and_structured(
    n: ScalarLike, d: int, dtype: DType, *operators: Preconditioner
) -> bool:
    """Whether the low-rank form applies, and is much smaller than the dense one."""
    known = [jax.eval_shape(lambda x: parts(x, d, dtype), operator) for operator in operators]
    if any(part is None for part in known) or (is_concrete(n) and d <= float(n)):
        return False
    return d > max(_SMALL, 4 * sum(part.core.shape[0] for part in known))


def _penalty(n: Array, ridge: ScalarLike, log_m: Array) -> Array:
    """nλm. Without a ridge, m may be too large to form."""
    return n * ridge * jnp.exp(jnp.minimum(log_m, 0.99 * jnp.log(jnp.finfo(n.dtype).max)))


def _ridge_bracket(
    n: Array, ridge: ScalarLike, trace: Array, otherwise: tuple[Array, ...]
) -> tuple[Array, ...]:
    """For a positive ridge, m is between 1/(λ + tr(ΣP)/n) and 1/λ."""
    safe = jnp.where(ridge > 0, ridge, 1)
    low, high = -jnp.log(safe + trace / n) - 1, -jnp.log(safe) + 1
    return tuple(
        jnp.where(ridge > 0, *ends) for ends in zip((low, high, low + 1), otherwise, strict=True)
    )


def _fixed_point(
    counts: Callable[[Array], tuple[Array, Array]],
    n: Array,
    size: Array,
    bracket: tuple[Array, ...],
    ridge: ScalarLike,
) -> Array:
    """log m, given the two parts into which it splits `size`: tr(I - R) = n - nλm, and tr(R)."""

    # As log odds the equation is accurate at both ends of d/n, and nearly linear.
    def excess(log_m: Array) -> Array:
        fitted, unfitted = counts(log_m)
        penalty = _penalty(n, ridge, log_m)
        surplus, shortfall = jnp.maximum(size - n, 0), jnp.maximum(n - size, 0)
        log_fitted = jnp.log((fitted + penalty) / n)
        return log_fitted - jnp.log((unfitted + shortfall) / (surplus + penalty))

    return increasing_root(excess, *bracket)


def solve_spectrum(
    n: Array, h: Array, ridge: ScalarLike = 0.0
) -> tuple[Array, Callable[[Array], Array]]:
    """q - 1, and the map h -> 1/(1 + hm). At a rank of n or less, m is infinite unless λ > 0.

    h holds the d eigenvalues of ΣP. Each is fitted by the share hm/(1 + hm), and m makes those
    shares add up to n, less the ridge's part.
    """
    positive = ~(h <= 0)
    rank = jnp.sum(positive).astype(h.dtype)
    wide = (rank > n) | (rank > 0) & (ridge != 0)
    # The idle branch still needs a root, so that its derivatives stay finite.
    rows = jnp.where(wide, n, 0.5)
    size, active = jnp.maximum(rank, 1), positive | (rank == 0) & (jnp.arange(h.size) == 0)
    log_h = jnp.log(jnp.where(positive, h, 1))

    def shares(log_m: Array) -> tuple[Array, Array]:
        x = log_h + log_m
        return jnp.where(active, jax.nn.sigmoid(x), 0), jnp.where(active, jax.nn.sigmoid(-x), 0)

    def counts(log_m: Array) -> tuple[Array, Array]:
        fitted, unfitted = shares(log_m)
        return jnp.sum(fitted), jnp.sum(unfitted)

    # The root lies between those for spectra that are all the largest h, and all the smallest.
    odds = jnp.log(rows / jnp.where(size > rows, size - rows, 1))
    low = odds - jnp.max(log_h, where=active, initial=-jnp.inf) - 1
    high = odds - jnp.min(log_h, where=active, initial=jnp.inf) + 1
    ridge = jnp.where(wide, ridge, 0)
    bracket = _ridge_bracket(n, ridge, jnp.sum(h), (low, high, (low + high) / 2))
    log_m = _fixed_point(counts, rows, size, bracket, ridge)
    fitted, unfitted = shares(log_m)
    # This ratio is q - 1, with nothing to cancel.
    amplification = jnp.vdot(fitted, fitted) / (
        jnp.vdot(fitted, unfitted) + _penalty(n, ridge, log_m)
    )
    classical = jnp.where(rank == n, jnp.inf, safe_divide(rank, n - rank))

    def unfitted_share(h: Array) -> Array:
        some = ~(h <= 0)
        share = jax.nn.sigmoid(-log_m - jnp.log(jnp.where(some, h, 1)))
        return jnp.where(some, jnp.where(wide, share, 0), 1)

    return jnp.where(wide, amplification, classical), unfitted_share


@jit
@precise
def spectral_limit(n: Array, h: Array, signal: Array, ridge: ScalarLike = 0.0) -> Limit:
    """The limit from the eigenvalues h of ΣP, and the diagonal of ΣT in their basis."""
    amplification, unfitted = solve_spectrum(n, h, ridge)
    valid = jnp.all(h >= 0) & jnp.all(signal >= 0)
    return Limit(jnp.where(valid, amplification, jnp.nan), jnp.vdot(signal, unfitted(h) ** 2))


@jit
@precise
def _dense_limit(n: Array, P: Array, population: Population, ridge: Array) -> tuple[Limit, Array]:
    """The limit for a (d, d) matrix P, and the condition number to warn of."""
    d, dtype = len(P), P.dtype
    root = _root(dense(population.covariance, d, dtype))
    # The singular values of a product of roots resolve twice the decades that ΣP itself would.
    roots = lax.stop_gradient(root.T @ _root(P))
    U, singular, _, kept = found = ranked_svd(roots)
    h = jnp.where(kept | jnp.isnan(singular), singular**2, 0)
    frame = root @ U
    product = frame.T @ P @ frame
    moving = jnp.where(h == 0, 0, h + first_tangent_only(jnp.diag(product)))
    amplification, unfitted = solve_spectrum(n, moving, ridge)
    response = in_eigenbasis(lambda x: unfitted(x) ** 2, h, product)
    missed = jnp.vdot(response, frame.T @ population.times_prior(frame))
    # Beside a large enough rank, small eigenvalues count as unfitted whatever their size.
    matters = jnp.sum(singular > 100 * epsilon(P) * singular[0]).astype(dtype) <= n
    return Limit(amplification, missed), jnp.where(matters, resolved_condition(roots, found), 1)


def _root(matrix: Array) -> Array:
    """L with L L' = matrix. Scaling to a unit diagonal first keeps small variances."""
    entries = lax.stop_gradient(jnp.diag(matrix))
    scale = jnp.sqrt(jnp.where(entries == 0, 1, entries))
    return scale[:, None] * matrix_power(matrix / jnp.outer(scale, scale), 0.5)


@jit
@precise
def _structured_limit(
    n: Array, P: Preconditioner, population: Population, ridge: Array
) -> tuple[Limit, Array]:
    """The limit without any d x d matrix, and whether m was found. If not, the limit is NaN."""
    covariance, dtype = population.covariance, n.dtype
    d = covariance.size or P.size or 0
    S: Parts
    M: Parts
    S, M = parts(covariance, d, dtype), parts(P, d, dtype)  # type: ignore[assignment]
    # ΣP = diag(h) + U V'.
    ones = jnp.ones(d, dtype)
    h = S.base * M.base * ones
    U = jnp.hstack([covariance.matmul(M.factors), S.factors])
    V = jnp.hstack([M.factors @ M.core, (M.base * ones)[:, None] * S.factors @ S.core])

    def resolvent(log_m: Array) -> tuple[Array, Array, Array, Array]:
        """R = diag(Δ) - a b', by Woodbury's identity; and 1 - Δ."""
        m = jnp.exp(log_m)
        delta = 1 / (1 + m * h)
        a, b = m * delta[:, None] * U, delta[:, None] * V
        capacitance = jnp.eye(U.shape[1], dtype=dtype) + V.T @ a
        return delta, a @ jnp.linalg.inv(capacitance), b, m * h * delta

    def counts(log_m: Array) -> tuple[Array, Array]:
        delta, a, b, fitted = resolvent(log_m)
        return jnp.sum(fitted) + jnp.vdot(a, b), jnp.sum(delta) - jnp.vdot(a, b)

    # By Jensen's inequality, equal eigenvalues would give the smallest m.
    start = jnp.log(n / jnp.maximum(d - n, 0)) - jnp.log((jnp.sum(h) + jnp.vdot(U, V)) / d)
    bracket = _ridge_bracket(n, ridge, jnp.sum(h) + jnp.vdot(U, V), (start - 1, start + 50, start))
    log_m = _fixed_point(counts, n, jnp.asarray(d, dtype), bracket, ridge)
    penalty = _penalty(n, ridge, log_m)
    delta, a, b, fitted = resolvent(log_m)
    inner, moved = b.T @ a, jnp.sum(a * b, axis=1)
    # tr(R - R²), term by term. With the penalty it is n / q.
    overlap = jnp.vdot(delta, fitted) + jnp.vdot(2 * delta - 1, moved) - jnp.vdot(inner, inner.T)
    overlap += penalty

    def weighted(left: Array, right: Array) -> Array:
        """tr(Σ T left right')."""
        return jnp.vdot(covariance.matmul(right), population.times_prior(left))

    missed = jnp.vdot(delta**2, population.signal(d)) - weighted(delta[:, None] * a, b)
    missed -= weighted(a, delta[:, None] * b - b @ inner.T)
    error = jnp.abs(jnp.sum(fitted) + jnp.sum(moved) + penalty - n)
    # Past the rank, only rounding can meet the equation, and then the slope is rounding too.
    noise = epsilon(n) * jnp.exp(log_m) * jnp.vdot(jnp.abs(delta[:, None] ** 2 * U), jnp.abs(V))
    solved = (overlap > 0) & (error + noise < 0.01 * overlap)
    limit = Limit(n / overlap - 1, missed)
    return jax.tree.map(lambda x: jnp.where(solved, x, jnp.nan), limit), solved
