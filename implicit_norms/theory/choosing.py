"""Preconditioners that are best for the variance, for the bias, or for their sum.

The two parts of the risk pull apart. The variance is least for P = Σ⁻¹, natural gradient, and the
bias for P = T, the prior. `optimal_preconditioner` has the best P of all for given rows. The other
functions stay on a path from gradient descent to natural gradient, where P shares Σ's eigenvectors:
one decomposition of Σ then makes each asymptotic risk a sum over d numbers.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, precise, safe_divide, safe_power, working_dtype
from implicit_norms.core.checks import require, require_choice
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import gathered_rows
from implicit_norms.core.types import DType, Inputs, Params, ScalarLike
from implicit_norms.geometry.bases import span_bases
from implicit_norms.geometry.low_rank import LowRank
from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.geometry.preconditioners import Dense, Diagonal, PreconditionerLike
from implicit_norms.linalg.eigen import first_tangent_only, graded_eigh, root_condition
from implicit_norms.linalg.iterative import grid_minimum, increasing_root, stationary
from implicit_norms.linalg.rank import ranked_svd, warn_if_unresolved
from implicit_norms.theory.asymptotic import sample_size, solve_spectrum, spectral_limit
from implicit_norms.theory.population import (
    Optimum,
    Parts,
    Risk,
    as_operator,
    as_population,
    combined,
    dense,
    diagonal,
    is_diagonal,
    low_rank,
    nonnegative,
    population_without_data,
    pseudo_inverse,
)

_KINDS = ("additive", "geometric")


def variance_optimal_preconditioner(covariance: PreconditionerLike) -> Preconditioner:
    """The preconditioner with the least variance at convergence, whatever the rows are.

    Returns:
        Σ⁻¹ as a `Preconditioner`, which makes PGD natural gradient descent.

    Reference: Amari et al. (2021), slide "Variance Term: NGD is Optimal".

    >>> from implicit_norms import theory
    >>> theory.variance_optimal_preconditioner([2.0, 4.0]).apply([1.0, 1.0]).tolist()
    [0.5, 0.25]
    """
    return as_operator(covariance, "covariance").inverse()


@precise
def bias_optimal_preconditioner(
    prior: PreconditionerLike, *, covariance: PreconditionerLike = None
) -> Preconditioner:
    """The preconditioner with the least bias at convergence, whatever the rows are.

    It is the prior T itself. Given `covariance`, with eigenvectors U, it is U diag(U'TU) U'
    instead: asymptotically the best P with those eigenvectors. That is d x d unless `covariance` is
    diagonal.

    Returns:
        A `Preconditioner` of the prior's size.

    Reference: Amari et al. (2021), slide "Well-specified Bias (continued)".

    >>> from implicit_norms import theory
    >>> T = [[2.0, 1.0], [1.0, 3.0]]
    >>> theory.bias_optimal_preconditioner(T, covariance=[1.0, 5.0]).to_dense().tolist()
    [[2.0, 0.0], [0.0, 3.0]]
    """
    T = as_operator(prior, "prior")
    if covariance is None:
        return T
    population, d = population_without_data(covariance, T, None, 0.0)
    _, U = _eigen(population.covariance, d, population.noise_variance.dtype)
    if U is None:
        return Diagonal(jnp.maximum(population.prior_diagonal(d), 0))
    return Dense((U * jnp.sum(U * T.matmul(U), axis=0)[None, :]) @ U.T)


@precise
def interpolated_preconditioner(
    covariance: PreconditionerLike, alpha: ScalarLike, *, kind: str = "additive"
) -> Preconditioner:
    """A preconditioner between gradient descent, at α = 0, and natural gradient, at α = 1.

    "additive" is (αΣ + (1 - α)I)⁻¹, and "geometric" is Σ ** -α.

    Returns:
        A `Preconditioner`, which is diagonal or low-rank if Σ is.

    Reference: Amari et al. (2021), slide "Bias-variance Tradeoff: Interpolating between P".

    >>> from implicit_norms import theory
    >>> theory.interpolated_preconditioner([3.0, 7.0], 0.5).apply([1.0, 1.0]).tolist()
    [0.5, 0.25]
    """
    require_choice(kind, _KINDS, "kind")
    S = as_operator(covariance, "covariance")
    dtype = working_dtype(S)
    weight = nonnegative(alpha, "alpha", dtype)
    require(weight <= 1, "alpha must be between 0 and 1.")
    if kind == "geometric":
        return S.power(-alpha)
    weight = jnp.where(weight <= 1, weight, jnp.nan)
    nothing = jnp.zeros((S.size or 1, 0), dtype), jnp.zeros((0, 0), dtype)
    return combined(S, weight, 1 - weight, *nothing).inverse()


@precise
def best_interpolation(
    n: ScalarLike,
    *,
    covariance: PreconditionerLike,
    prior: PreconditionerLike = None,
    teacher: Params | None = None,
    noise_variance: ScalarLike,
    misspecification: ScalarLike = 0.0,
    kind: str = "additive",
) -> Optimum:
    """Finds the α in [0, 1] for `interpolated_preconditioner` with the lowest `asymptotic_risk`.

    A covariance that is not diagonal is decomposed once, as a d x d matrix.

    Returns:
        An `Optimum`, with the scalar α in `.value` and its `Risk` in `.risk`.

    Reference: Amari et al. (2021), slide "Bias-variance Tradeoff: Interpolating between P".

    >>> import jax.numpy as jnp
    >>> from implicit_norms import theory
    >>> s = jnp.repeat(jnp.array([1.0, 20.0]), 300) / 10.5
    >>> best = theory.best_interpolation(300, covariance=s, prior=1 / 600, noise_variance=0.2)
    >>> round(float(best.value), 1), round(float(best.risk.total), 3)
    (0.7, 0.534)
    """
    require_choice(kind, _KINDS, "kind")
    population, d = population_without_data(covariance, prior, teacher, noise_variance)
    dtype = population.noise_variance.dtype
    s, U = _eigen(population.covariance, d, dtype)
    t = population.prior_diagonal(d) if U is None else jnp.sum(U * population.times_prior(U), 0)
    residual = nonnegative(misspecification, "misspecification", dtype)
    problem = sample_size(n, dtype), s, jnp.maximum(t, 0), population.noise_variance, residual
    return _best_alpha(problem, kind)


@jit(static_argnames="kind")
@precise
def _best_alpha(problem: tuple[Array, ...], kind: str) -> Optimum:
    """`problem` is n, Σ's eigenvalues, T's diagonal in their basis, σ² and c²."""

    def risk(alpha: Array, problem: tuple[Array, ...]) -> Risk:
        n, s, t, noise_variance, residual = problem
        if kind == "additive":
            h = safe_divide(s, alpha * s + (1 - alpha))
        else:
            h = safe_power(s, 1 - alpha)
        return spectral_limit(n, h, s * t).risk(noise_variance, residual)

    fixed = lax.stop_gradient(problem)
    # With a wide spectrum the additive family changes within a hair of α = 0 or 1.
    edge = jnp.asarray(-jnp.log(epsilon(fixed[1])) + 1, fixed[1].dtype)

    def alpha_at(x: Array) -> Array:
        return jnp.where(jnp.abs(x) < edge - 1, jax.nn.sigmoid(x), (x > 0).astype(x.dtype))

    found = alpha_at(grid_minimum(lambda x: risk(alpha_at(x), fixed).total, -edge, edge, 129))
    candidates = jnp.stack([jnp.zeros_like(found), jnp.ones_like(found), found])
    totals = lax.map(lambda alpha: risk(alpha, fixed).total, candidates)
    # The ends come first, and win over a point that is lower only by rounding.
    choice = jnp.argmax(totals <= jnp.min(totals) * (1 + 16 * epsilon(totals)))
    alpha, interior = jnp.where(jnp.isnan(totals[0]), jnp.nan, candidates[choice]), choice == 2

    def slope(alpha: Array, problem: tuple[Array, ...]) -> Array:
        return jax.jacfwd(lambda alpha: risk(alpha, problem).total)(alpha)

    gradient, curvature = jax.jvp(lambda x: slope(x, fixed), (alpha,), (jnp.ones_like(alpha),))
    # Values place a minimum only to sqrt(eps); a Newton step on the slope does the rest.
    shift = safe_divide(gradient, curvature)
    alpha -= jnp.where(interior & (jnp.abs(shift) < 0.05 * alpha * (1 - alpha)), shift, 0)
    alpha = stationary(alpha, slope(alpha, problem), curvature, interior)
    return Optimum(alpha, risk(alpha, problem))


@precise
def transition_exponent(n: ScalarLike, *, covariance: PreconditionerLike) -> Array:
    """Finds the priors Σʳ for which gradient descent has less bias than natural gradient.

    It needs d > n and a covariance that is not a multiple of I. Otherwise the two always tie,
    which is an error, or NaN under a trace. Σ is decomposed as in `best_interpolation`.

    Returns:
        The scalar r* in (-1, 0). GD has less asymptotic bias exactly when r > r*.

    Reference: Amari et al. (2021), slide "Well-specified Bias (continued)".

    >>> import jax.numpy as jnp
    >>> from implicit_norms import theory
    >>> s = jnp.repeat(jnp.array([1.0, 20.0]), 300)
    >>> round(float(theory.transition_exponent(300, covariance=s)), 3)
    -0.5
    """
    population, d = population_without_data(covariance, 1.0, None, 0.0)
    dtype = population.noise_variance.dtype
    s, _ = _eigen(population.covariance, d, dtype)
    count = sample_size(n, dtype)
    smallest = jnp.min(s, where=s > 0, initial=jnp.inf)
    wide = jnp.sum(s > 0, dtype=dtype) > count
    differ = wide & (smallest < jnp.max(s) * (1 - epsilon(s) ** (1 / 3)))
    require(differ, "GD and natural gradient tie unless d > n and the eigenvalues of Σ differ.")
    return jnp.where(differ, _crossing(count, s), jnp.nan)


@jit
@precise
def _crossing(n: Array, s: Array) -> Array:
    """The r at which the two biases are equal, for the eigenvalues s of Σ."""
    s = s / jnp.max(s)
    amplification, unfitted = solve_spectrum(n, s)
    by_gd = (1 + amplification) * unfitted(s) ** 2
    by_natural = 1 - n / jnp.sum(s > 0, dtype=s.dtype)

    def advantage(r: Array) -> Array:
        signal = safe_power(s, 1 + r)
        return jnp.log(by_natural * jnp.sum(signal) / jnp.vdot(by_gd, signal))

    low, high, guess = jnp.array([-1, 0, -0.5], s.dtype)
    return increasing_root(advantage, low, high, guess)


def _eigen(covariance: Preconditioner, d: int, dtype: DType) -> tuple[Array, Array | None]:
    """Eigenvalues and eigenvectors (None for the axes), with finite derivatives at ties."""
    if is_diagonal(covariance):
        return diagonal(covariance, d, dtype), None
    matrix = dense(covariance, d, dtype)
    fixed = lax.stop_gradient(matrix)
    if isinstance(covariance, LowRank):
        s, U, condition = _eigen_by_root(lax.stop_gradient(covariance), d, dtype)
    else:
        s, U, condition = graded_eigh(fixed)
    warn_if_unresolved(condition, "covariance")
    s = jnp.maximum(s, 0)
    change = first_tangent_only(U.T @ matrix @ U)
    # An eigenvalue is rounded relative to the entries that it is made of, and to Σ's root.
    size = jnp.sum(jnp.abs(U) * (jnp.abs(fixed) @ jnp.abs(U)), axis=0)
    size = jnp.minimum(size + jnp.sqrt(s) * jnp.sqrt(s[-1]), s[-1])
    rounding = 8 * epsilon(s) * jnp.maximum(size[None, :], size[:, None])
    gaps = s[None, :] - s[:, None]
    # First-order perturbation of the eigenvectors. Tied ones do not turn into each other.
    turn = safe_divide(change, jnp.where(jnp.abs(gaps) > rounding, gaps, 0))
    return jnp.where(s == 0, 0, s + jnp.diag(change)), U + U @ turn


def _eigen_by_root(covariance: LowRank, d: int, dtype: DType) -> tuple[Array, Array, Array]:
    """As a dense matrix, a long factor would round the other eigenvalues away."""
    U, singular, _, kept = ranked_svd(covariance.factor().times(jnp.eye(d, dtype=dtype)))
    s = jnp.where(kept | jnp.isnan(singular), singular**2, 0)[::-1]
    stored = jnp.append(jnp.diag(covariance.spectrum.core), covariance.spectrum.rest).astype(dtype)
    return s, U[:, ::-1], jnp.maximum(root_condition(s), root_condition(stored))


@precise
def optimal_preconditioner(
    X: Inputs,
    *,
    covariance: PreconditionerLike,
    prior: PreconditionerLike = None,
    teacher: Params | None = None,
    noise_variance: ScalarLike,
) -> Preconditioner:
    """The preconditioner with the lowest `excess_risk` at convergence on these rows.

    It is T + σ² N N', with N = Σ⁻¹X'(XΣ⁻¹X')⁺, so Σ must be invertible. The arguments are those of
    `excess_risk`. A diagonal or low-rank prior gives a low-rank P.

    For a `teacher` that formula is singular. The result is then a definite P with the same
    solution for every y, and with X P X' = X X', so that it converges as fast as GD.

    Returns:
        A `Preconditioner` of size d.

    Reference: it solves the problem of Vaswani et al. (2020), Lemma 12, whose printed solution is
    indefinite.

    >>> from implicit_norms import theory
    >>> X, known = [[1.0, 1.0]], dict(covariance=[1.0, 9.0], prior=1.0, noise_variance=4.0)
    >>> P = theory.optimal_preconditioner(X, **known)
    >>> [round(float(theory.excess_risk(X, p, **known).total), 2) for p in (None, P)]
    [15.0, 10.73]
    """
    rows, columns = gathered_rows(X)
    population = as_population(columns, rows.dtype, covariance, prior, teacher, noise_variance)
    # A singular Σ gives a pseudo-inverse without complaint, so a probe tests the round trip.
    precision = population.covariance.inverse()
    probe = jnp.cos(jnp.arange(rows.shape[1], dtype=rows.dtype))[:, None]
    lost = precision.matmul(population.covariance.matmul(probe)) - probe
    invertible = jnp.vdot(lost, lost) <= epsilon(rows) ** 0.5 * jnp.vdot(probe, probe)
    require(
        invertible,
        "covariance is singular, or nearly so in this precision. Add a multiple of the identity.",
    )
    basis, _, kept = span_bases(rows, precision)
    inverse = jnp.where(invertible, pseudo_inverse(rows @ basis, kept), jnp.nan)
    if population.prior is not None:
        core = population.noise_variance * inverse @ inverse.T
        return combined(population.prior, 1.0, 0.0, basis, core)

    # The best map from y to w is A = N + (w* - N z) z'/(|z|² + σ²), with z = X w*.
    assert population.teacher is not None
    Q = span_bases(rows).basis
    z, features = rows @ population.teacher, rows @ Q
    gain = safe_divide(z @ features, z @ z + population.noise_variance)
    lifted = basis @ (inverse @ features)
    lifted += jnp.outer(population.teacher - basis @ (inverse @ z), gain)
    # Any eigenvalue serves outside the rows. With 1, the stored rank would drop where Σ is a
    # multiple of I, and the derivative in Σ with it.
    outside = 0.5
    weights = jnp.repeat(jnp.array([1, -outside], rows.dtype), Q.shape[1])
    total = Parts(jnp.full((), outside, rows.dtype), jnp.hstack([lifted, Q]), jnp.diag(weights))
    return low_rank(total, columns)
