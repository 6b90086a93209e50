"""Where descent on the squared loss is, and where it ends.

In the basis of `geometry.bases`, PGD is plain gradient descent on features F with at most n
columns: `reduce_problem` makes that change. Along each eigenvector of F'F/n, every method here then
multiplies the first gradient by a function of the eigenvalue λ, which is called its filter:

| Method | Filter |
|---|---|
| k steps of size η | (1 - (1 - ηλ)ᵏ) / λ |
| the flow at time t | (1 - exp(-tλ)) / λ |
| ridge | 1 / (λ + ridge) |

So one decomposition gives a whole curve. The limit 1/λ needs none, and is solved by QR.
`min_norm_solution` passes a norm that is not quadratic on to `interpolants`.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from implicit_norms.core.arrays import (
    as_float,
    epsilon,
    precise,
    safe_divide,
    safe_norm,
    working_dtype,
)
from implicit_norms.core.checks import namespace, require, require_nonnegative
from implicit_norms.core.flatten import gathered_data, starting_point
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import ArrayLike, Inputs, Params, ScalarLike
from implicit_norms.geometry.bases import escaping, span_bases
from implicit_norms.geometry.kronecker import Kronecker
from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.geometry.potentials import Potential
from implicit_norms.geometry.preconditioners import (
    NormLike,
    PreconditionerLike,
    as_norm,
    as_preconditioner,
    require_fits,
)
from implicit_norms.linalg.eigen import in_eigenbasis, tangent_only
from implicit_norms.linalg.rank import scaled_svd
from implicit_norms.solutions.equations import centred, reduced_least_squares
from implicit_norms.solutions.interpolants import SolutionStatus, fits, general_interpolant
from implicit_norms.solutions.solvers.least_norm import warn_if_inaccurate


class Reduced(NamedTuple):
    """The problem in coordinates c, where w = w0 + basis c and PGD is plain GD.

    `lift` takes c and, for weights that are smooth where the rank changes, the α with
    basis c = P X'α.

    Attributes:
        features: F = X basis, shape (n, m) for m = min(n, d), with zero columns beyond the rank.
        residual: y - X w0, shape (n, k).
        kept: which of the m columns count.
        lift: maps coordinates (m, k) to the caller's result.
    """

    features: jax.Array
    residual: jax.Array
    kept: jax.Array
    lift: Callable[..., Params]


def _one_output(rows: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same mean loss with a row for each example and output, for a P that couples outputs."""
    k = targets.shape[1]
    require_memory(
        k**2 * rows.size * rows.dtype.itemsize,
        f"A row for each of {len(rows):,} examples and {k:,} outputs",
        "If the right factor is invertible, the left one alone has the same min_norm_solution.",
    )
    return jnp.kron(rows, k**0.5 * jnp.eye(k, dtype=rows.dtype)), k**0.5 * targets.ravel()


def reduce_problem(
    X: Inputs, y: ArrayLike, preconditioner: PreconditionerLike, w0: Params | None, intercept: bool
) -> Reduced:
    """Checks the arguments that the closed forms share, and changes the coordinates."""
    X, y, result = centred(X, y, intercept)
    rows, targets, columns = gathered_data(X, y)
    rows = rows.astype(working_dtype(rows, y))
    P = as_preconditioner(preconditioner)
    like = starting_point(X, rows, targets, w0)
    shape = rows.shape[1:] + targets.shape[1:]
    if isinstance(P, Kronecker) and (P.left.size, P.right.size) == shape:
        require_fits(P.left, columns)
        (rows, targets), columns = _one_output(rows, targets), P.columns
    require_fits(P, columns)
    start, restore = columns.matrix(like, "X", rows.dtype)
    bases = span_bases(rows, P)
    residual = targets.astype(rows.dtype).reshape(len(rows), -1)
    if w0 is not None:
        residual -= rows @ start

    def lift(coordinates: jax.Array, duals: jax.Array | None = None) -> Params:
        weights = start + bases.basis @ coordinates
        if duals is not None:
            weights += escaping(rows, P, bases, duals, coordinates)
        return result(restore(weights))

    return Reduced(rows @ bases.basis, residual, bases.kept, lift)


@overload
def min_norm_solution(
    X: Inputs,
    y: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    w0: Params | None = None,
    full_output: Literal[False] = False,
    norm: NormLike | Potential = None,
    intercept: bool = False,
) -> Params: ...
@overload
def min_norm_solution(
    X: Inputs,
    y: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    w0: Params | None = None,
    full_output: Literal[True],
    norm: NormLike | Potential = None,
    intercept: bool = False,
) -> tuple[Params, SolutionStatus]: ...
@precise
def min_norm_solution(
    X: Inputs,
    y: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    w0: Params | None = None,
    full_output: bool = False,
    norm: NormLike | Potential = None,
    intercept: bool = False,
) -> Params | tuple[Params, SolutionStatus]:
    """Solves for the least-squares weights that are nearest w0, in a norm of your choice.

    For a preconditioner P they are w0 + P X'(X P X')⁺(y - X w0), which is where PGD from w0 ends.
    With `norm`, it minimises |w - w0| in that norm or, for a potential, the Bregman divergence from
    w0, which is where `mirror_descent` ends. X may be rank-deficient, and y inconsistent: the
    status says so or, with such a `norm`, a warning.

    The solution has first derivatives in X, y and w0 where it is unique and smooth, and so has the
    status's `.value`.

    ℓ1 and ℓ∞ are solved by an interior-point method; ℓp for 1.01 <= p <= 50 by Newton's method, and
    a potential by Newton's method on the dual; Schatten, operator and layer-wise norms, and your
    own with `euclidean_projection = True`, by ADMM. Any other norm is an error. A duality gap above
    1e-6 in float64 (1e-3 for ADMM), or 1e-2 in float32, gives a `PrecisionWarning` and a status
    that is not `ok`.

    Args:
        X: shape (n, d), or a pytree shaped like the parameters with a leading example axis.
        y: shape (n,) or (n, k).
        preconditioner: P, of size d.
        w0: the start; zero by default, or one for the entropy.
        full_output: also return a `SolutionStatus`, which says how accurate the solution is.
        norm: an `inorm.Norm`, a preconditioner or a potential, in place of `preconditioner`.
        intercept: also fit an unpenalised intercept b, and return the pair (w, b) in place of w.

    Returns:
        Weights of shape (d,) or (d, k), or a pytree like w0 or X. With `intercept`, the pair
        (w, b); with `full_output`, that result and the status. Under a trace, bad data give NaN.

    Reference: Vaswani et al. (2020), Equation 1 and Lemma 8. For ℓ1 and ℓ∞ the solver follows
    Mehrotra (1992), On the Implementation of a Primal-Dual Interior Point Method.

    >>> import implicit_norms as inorm
    >>> inorm.min_norm_solution([[1.0, 1.0]], [4.0], [3.0, 1.0]).round(4).tolist()
    [3.0, 1.0]
    >>> w, status = inorm.min_norm_solution(
    ...     [[1.0, 2.0]], [4.0], norm=inorm.lp_norm(1), full_output=True)
    >>> abs(w).round(4).tolist(), bool(status.gap < 1e-5)
    ([0.0, 2.0], True)
    """
    chosen = norm
    if not isinstance(chosen, Potential):
        chosen = as_norm(chosen, preconditioner)
    elif preconditioner is not None:
        raise ValueError("Give norm or preconditioner, not both.")
    if isinstance(chosen, Preconditioner):
        features, residual, kept, lift = reduce_problem(X, y, chosen, w0, intercept)
        coordinates = reduced_least_squares(features, residual, kept)
        if not full_output:
            return lift(coordinates)
        return lift(coordinates), _closed_form_status(features, residual, kept, coordinates)
    X, y, result = centred(X, y, intercept)
    weights, found = general_interpolant(X, y, chosen, w0)
    if full_output:
        return result(weights), found
    require(
        found.consistent | jnp.isnan(found.relative_residual),
        "No weights meet X w = y, so these are the nearest among the least-squares solutions. "
        "With full_output=True, the status gives the residual in place of this warning.",
        fatal=False,
        category=UserWarning,
    )
    warn_if_inaccurate(found.ok)
    return result(weights)


def _closed_form_status(
    features: jax.Array, residual: jax.Array, kept: jax.Array, coordinates: jax.Array
) -> SolutionStatus:
    """In these coordinates the solution's norm is Euclidean, and there is no gap."""
    misfit = safe_divide(safe_norm(features @ coordinates - residual), safe_norm(residual))
    return SolutionStatus(jnp.sum(kept), misfit, jnp.isfinite(misfit))._replace(
        value=safe_norm(coordinates),
        gap=jnp.zeros_like(misfit),
        consistent=fits(features, coordinates, residual),
    )


def descent_filter(
    eigenvalues: jax.Array, learning_rate: ScalarLike, steps: ScalarLike
) -> jax.Array:
    """(1 - (1 - ηλ)ᵏ) / λ, accurate for tiny ηλ and smooth through λ = 0 and ηλ = 1."""
    rate = learning_rate * eigenvalues
    gentle = rate < 0.5
    contraction = jnp.maximum(jnp.abs(1 - rate), jnp.finfo(rate.dtype).tiny ** 0.25)
    logarithm = jnp.where(gentle, jnp.log1p(-jnp.where(gentle, rate, 0)), jnp.log(contraction))
    change = jnp.expm1(steps * logarithm)
    progress = jnp.where((rate > 1) & (steps % 2 == 1), 2 + change, -change)
    # The series is exact for one step, and has the right limit and slope at λ = 0.
    short = (jnp.abs(rate) * steps < epsilon(rate) ** 0.5) | (steps == 1)
    series = learning_rate * steps * (1 - (steps - 1) * rate / 2)
    return jnp.where(short, series, progress / jnp.where(short, 1, eigenvalues))


def flow_filter(eigenvalues: jax.Array, time: ScalarLike) -> jax.Array:
    """(1 - exp(-tλ)) / λ, smooth through λ = 0."""
    finite = jnp.isfinite(time)
    time = jnp.where(finite, time, 0)
    rate = time * eigenvalues
    tiny = rate < epsilon(rate) ** 0.5
    at_time = jnp.where(
        tiny, time * (1 - rate / 2), -jnp.expm1(-rate) / jnp.where(tiny, 1, eigenvalues)
    )
    return jnp.where(finite, at_time, safe_divide(1, eigenvalues))


def filtered(
    reduced: Reduced, spectral_filter: Callable[..., jax.Array], *when: jax.Array
) -> Params:
    """Weights with coordinates φ(F'F/n) F'r/n, for each entry of the arrays in `when`.

    φ is `spectral_filter(eigenvalues, *scalars)`. The arrays broadcast, and their shape becomes the
    leading axes of the result.
    """
    features, residual, kept, lift = reduced
    n = len(features)
    U, singular, Vt = scaled_svd(stop_gradient(features))
    eigenvalues = jnp.where(jnp.arange(len(kept)) < jnp.sum(kept), singular**2 / n, 0)
    rotated = features @ Vt.T
    hessian, along = rotated.T @ rotated / n, U.T @ residual / n
    # Multiplied out, the long rows' rounding would swamp the directions of the short ones.
    gradient = stop_gradient(jnp.where(eigenvalues > 0, singular, 0)[:, None] * along)
    gradient += tangent_only(rotated.T @ residual / n)
    beyond = residual / n - U @ along if n > len(kept) else jnp.zeros_like(residual)

    def weights(*scalars: jax.Array) -> Params:
        response = in_eigenbasis(lambda x: spectral_filter(x, *scalars), eigenvalues, hessian)
        # This is read only if the rank falls short, and then the last eigenvalue is 0.
        gains = jnp.diag(response)[:, None]
        return lift(Vt.T @ (response @ gradient), U @ (gains * along) + gains[-1] * beyond)

    arrays = jnp.broadcast_arrays(*(value.astype(features.dtype) for value in when))
    for _ in arrays[0].shape:
        weights = jax.vmap(weights)
    return weights(*arrays)


@precise
def pgd_iterate(
    X: Inputs,
    y: ArrayLike,
    learning_rate: ArrayLike,
    steps: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    w0: Params | None = None,
    intercept: bool = False,
) -> Params:
    """Computes where PGD is after k steps on the loss |Xw - y|² / 2n, without running it.

    With K = X P X', w_k = w0 + P X' K⁺ (I - (I - ηK/n)ᵏ)(y - X w0). It converges when
    0 < η < 2n / λmax(K). X, y, P, w0 and `intercept` are as in `min_norm_solution`.

    `learning_rate` and `steps` may be arrays. They broadcast against each other, and all their
    entries share one decomposition.

    Returns:
        Weights as from `min_norm_solution`, with the broadcast shape of `learning_rate` and `steps`
        as leading axes.

    Reference: Vaswani et al. (2020), Lemma 6.

    >>> import implicit_norms as inorm
    >>> inorm.pgd_iterate([[1.0, 0.0]], [4.0], 0.5, [0, 1, 2]).round(4).tolist()
    [[0.0, 0.0], [2.0, 0.0], [3.0, 0.0]]
    """
    if callable(learning_rate):
        raise TypeError("The closed form needs a constant learning_rate; use inorm.train.")
    steps = as_float(steps, "steps")
    count = namespace(steps).asarray(steps)
    require((count >= 0) & (count % 1 == 0), "steps must be whole numbers, zero or more.")
    rate = as_float(learning_rate, "learning_rate")
    reduced = reduce_problem(X, y, preconditioner, w0, intercept)
    return filtered(reduced, descent_filter, rate, stop_gradient(steps))


@precise
def pgd_flow(
    X: Inputs,
    y: ArrayLike,
    time: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    w0: Params | None = None,
    intercept: bool = False,
) -> Params:
    """Computes where PGD with infinitely small steps is at time t, without running it.

    This gradient flow, dw/dt = -P X'(Xw - y)/n, is `pgd_iterate` as η -> 0 with ηk = t.

    With K = X P X', w(t) = w0 + P X' K⁺ (I - exp(-tK/n))(y - X w0). The other arguments are as in
    `min_norm_solution`. `time` may be an array, or infinite.

    Returns:
        Weights as from `min_norm_solution`, with the shape of `time` as leading axes.

    Reference: Vaswani et al. (2020), Lemma 6, in the limit of small steps.

    >>> import math, implicit_norms as inorm
    >>> inorm.pgd_flow([[1.0, 0.0]], [4.0], math.log(2)).round(4).tolist()
    [2.0, 0.0]
    """
    time = as_float(time, "time")
    require_nonnegative(time, "time")
    return filtered(reduce_problem(X, y, preconditioner, w0, intercept), flow_filter, time)


def _ridge_filter(eigenvalues: jax.Array, ridge: ScalarLike) -> jax.Array:
    """1 / (λ + ridge), and 0 where both are 0."""
    return jnp.where(ridge >= 0, safe_divide(1, eigenvalues + ridge), jnp.nan)


@precise
def ridge_solution(
    X: Inputs,
    y: ArrayLike,
    ridge: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    w0: Params | None = None,
    intercept: bool = False,
) -> Params:
    """Solves ridge regression, with the penalty in a preconditioner's norm.

    It minimises |Xw - y|²/2n + ridge (w - w0)'P⁻¹(w - w0)/2.

    The solution is w0 + P X'(X P X' + n ridge)⁻¹(y - X w0), so scikit-learn's `alpha` is n times
    `ridge`. At 0 it is `min_norm_solution`, which describes the other arguments. X may be wide or
    tall.

    `ridge` may be an array, whose entries all share one decomposition. The result has first
    derivatives in X, y, `ridge`, P and w0.

    Returns:
        Weights as from `min_norm_solution`, with the shape of `ridge` as leading axes.

    Reference: Hoerl and Kennard (1970), Ridge Regression: Biased Estimation for Nonorthogonal
    Problems.

    >>> import implicit_norms as inorm
    >>> inorm.ridge_solution([[1.0, 0.0]], [4.0], [0.0, 1.0, 3.0]).round(4).tolist()
    [[4.0, 0.0], [2.0, 0.0], [1.0, 0.0]]
    """
    ridge = as_float(ridge, "ridge")
    require_nonnegative(ridge, "ridge")
    return filtered(reduce_problem(X, y, preconditioner, w0, intercept), _ridge_filter, ridge)
