"""Complexity, generalization and margin bounds for linear classifiers (Vaswani et al., 2020).

The first three bound the test error of a classifier by its norm, and show how the choice of P
enters: only through tr(P X'X). The two rates bound how quickly PGD approaches the maximum margin,
for which they solve first.
"""

import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, precise, safe_divide, safe_power
from implicit_norms.core.checks import is_concrete, require
from implicit_norms.core.flatten import gathered_rows
from implicit_norms.core.types import ArrayLike, Inputs, Params, ScalarLike
from implicit_norms.geometry.bases import span_bases
from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.geometry.preconditioners import PreconditionerLike
from implicit_norms.linalg.rank import svd
from implicit_norms.solutions.margins import labelled_rows, solve_max_margin
from implicit_norms.theory.population import as_operator, nonnegative


def _squared_lengths(rows: Array, P: Preconditioner) -> Array:
    """x'Px for each row."""
    return jnp.sum(rows.T * P.matmul(rows.T), axis=0)


@precise
def vc_bound(X: Inputs, radius: ArrayLike, preconditioner: PreconditionerLike = None) -> Array:
    """Bounds the VC dimension of linear classifiers with a given norm and a margin of 1.

    No more than radius sqrt(tr(P X'X)) rows of X can be shattered with y x'w ≥ 1 and |w| ≤ radius.

    |w| is the P⁻¹ norm, X has shape (n, d), and `radius` may be an array.

    Returns:
        The bound, with the shape of `radius`.

    Reference: Vaswani et al. (2020), Appendix B.3.

    >>> from implicit_norms import theory
    >>> float(theory.vc_bound([[3.0, 0.0], [0.0, 4.0]], 0.25))
    1.25
    """
    rows, columns = gathered_rows(X)
    P = as_operator(preconditioner, "preconditioner", columns)
    radius = nonnegative(radius, "radius", rows.dtype, scalar=False)
    return radius * safe_power(jnp.sum(_squared_lengths(rows, P)), 0.5)


def rademacher_bound(
    X: Inputs, radius: ArrayLike, preconditioner: PreconditionerLike = None
) -> Array:
    """Bounds the Rademacher complexity of linear classifiers with |w| ≤ radius.

    The complexity is E sup |(2/n) Σ σᵢ xᵢ'w|, and the bound (2 radius / n) sqrt(tr(P X'X)).

    |w| is the P⁻¹ norm, X has shape (n, d), and `radius` may be an array. Among P with the same
    determinant, multiples of (X'X)⁻¹ give the lowest bound.

    Returns:
        The bound, with the shape of `radius`.

    Reference: Vaswani et al. (2020), Lemma 3.

    >>> from implicit_norms import theory
    >>> float(theory.rademacher_bound([[3.0, 0.0], [0.0, 4.0]], 1.0))
    5.0
    """
    return 2 * vc_bound(X, radius, preconditioner) / len(gathered_rows(X)[0])


@precise
def margin_bound(
    w: Params,
    X: Inputs,
    y: ArrayLike,
    margin: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    delta: ScalarLike = 0.05,
) -> Array:
    """A bound on the error rate of sign(x'w), which holds with probability 1 - δ over the rows.

    With w scaled to length 1 in the P⁻¹ norm and γ = `margin`, it is
    mean(max(0, 1 - y x'w / γ)) + rademacher_bound(X, 1, P) / γ + 3 sqrt(log(2/δ) / 2n).
    The guarantee is for a γ and a P that were chosen without looking at X and y.
    X has shape (n, d), and `margin` may be an array.

    Returns:
        The bound, with the shape of `margin`.

    Reference: Vaswani et al. (2020), Equation 3.

    >>> import jax.numpy as jnp
    >>> from implicit_norms import theory
    >>> round(float(theory.margin_bound([1.0], jnp.ones((400, 1)), jnp.ones(400), 1.0)), 3)
    0.304
    """
    rows, signs, columns = labelled_rows(X, y)
    P = as_operator(preconditioner, "preconditioner", columns)
    margin = nonnegative(margin, "margin", rows.dtype, scalar=False)
    delta = nonnegative(delta, "delta", rows.dtype)
    valid = (margin > 0) & (delta > 0) & (delta < 1)
    require(valid, "margin must be positive, and delta between 0 and 1.")
    w = columns.vector(w, "w", rows.dtype)
    margins = safe_divide(signs * (rows @ w), P.norm(w))
    slack = jnp.vectorize(lambda gamma: jnp.mean(jnp.maximum(0, 1 - margins / gamma)))(margin)
    chance = 3 * jnp.sqrt(jnp.log(2 / delta) / (2 * len(rows)))
    return jnp.where(valid, slack + rademacher_bound(rows, 1.0, P) / margin + chance, jnp.nan)


def _separable(
    X: Inputs, y: ArrayLike, preconditioner: PreconditionerLike, w0: Params | None
) -> tuple[Array, Preconditioner, Array, Array, Array]:
    """The rows times their labels, P, the start, and the best weights with their margin."""
    rows, signs, columns = labelled_rows(X, y)
    P = as_operator(preconditioner, "preconditioner", columns)
    solution = solve_max_margin(rows, signs, P)
    require(solution.separable, "The data is not separable, so it has no margin to converge to.")
    margin = jnp.where(solution.separable, solution.margin, jnp.nan)
    Z = rows * signs[:, None]
    start = jnp.zeros_like(rows[0]) if w0 is None else columns.vector(w0, "w0", rows.dtype)
    return Z, P, start, solution.weights, margin


def _where_positive(bound: Array, informative: Array) -> Array:
    """The derivations divide by an upper bound on |w|, which is wrong for a negative margin."""
    return jnp.where(jnp.isnan(bound) | (informative & (bound > 0)), bound, -jnp.inf)


@precise
def exponential_margin_rate(
    X: Inputs,
    y: ArrayLike,
    learning_rate: ScalarLike,
    steps: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    w0: Params | None = None,
) -> Array:
    """Bounds from below the margin min y x'w / |w| after k steps of PGD on the exponential loss.

    With norms in P⁻¹, γ the maximum margin, R² = max x'Px and f0 the mean loss at w0, it is
    γ - (γ|w0| + η R² f0 + log(n f0)) / (|w0| + log(1 + η f0 γ² k / 2) / R), or -inf where that is
    not positive. It needs η ≤ 1 / (R² f0). X has shape (n, d), and `steps` may be an array.

    Returns:
        The bound, with the shape of `steps`.

    Reference: a corrected form of Vaswani et al. (2020), Lemma 4.

    >>> from implicit_norms import theory
    >>> theory.exponential_margin_rate([[1.0]], [1], 1.0, [1, 1000]).round(2).tolist()
    [-inf, 0.8...]
    """
    Z, P, start, _, margin = _separable(X, y, preconditioner, w0)
    rate = nonnegative(learning_rate, "learning_rate", Z.dtype)
    steps = nonnegative(steps, "steps", Z.dtype, scalar=False)
    squared, loss = jnp.max(_squared_lengths(Z, P)), jnp.mean(jnp.exp(-Z @ start))
    length = P.norm(start)
    limit = 1 / (squared * loss)
    stable = rate <= limit * (1 + 16 * epsilon(Z))
    shown = f" = {float(limit):.4g}" if is_concrete(limit) else ""
    require(stable, f"The bound needs a learning_rate of at most 1 / (R² f0){shown}.")
    travelled = length + jnp.log1p(rate * loss * margin**2 * steps / 2) / jnp.sqrt(squared)
    lag = margin * length + rate * squared * loss + jnp.log(len(Z) * loss)
    bound = jnp.where(stable, margin - safe_divide(lag, travelled), jnp.nan)
    return _where_positive(bound, travelled > 0)


@precise
def squared_hinge_margin_rate(
    X: Inputs,
    y: ArrayLike,
    steps: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    w0: Params | None = None,
    accelerated: bool = False,
) -> Array:
    """Bounds from below the margin after k steps of PGD on the squared hinge loss, in a ball.

    The margin is min y x'w / |w|, and γ is its maximum. The ball has radius 1/γ in the P⁻¹ norm,
    and the step size is 1/L for L = 2 λmax(X P X')/n. With D = |w0 - w*|, the bound is
    γ (1 - D sqrt(nL / 2k)), or with Nesterov's acceleration γ (1 - D sqrt(2nL) / (k + 1)). It is
    -inf where that is not positive. X has shape (n, d), and `steps` may be an array.

    Returns:
        The bound, with the shape of `steps`.

    Reference: Vaswani et al. (2020), Proposition 2, with other constants.

    >>> from implicit_norms import theory
    >>> theory.squared_hinge_margin_rate([[1.0]], [1], [0, 4, 16]).round(2).tolist()
    [-inf, 0.5, 0.75]
    """
    Z, P, start, best, margin = _separable(X, y, preconditioner, w0)
    steps = nonnegative(steps, "steps", Z.dtype, scalar=False)
    features = Z @ span_bases(Z, P).basis
    U, _, Vt = svd(lax.stop_gradient(features))
    reach = P.norm(start - best) * (U[:, 0] @ features @ Vt[0])  # D sqrt(nL / 2)
    lag = 2 * reach / (steps + 1) if accelerated else reach * safe_power(steps, -0.5)
    return _where_positive(jnp.where(jnp.isnan(steps), jnp.nan, margin * (1 - lag)), steps > 0)
