"""The maximum margin as a problem for the solvers, and their answer as a `MaxMargin`.

Write Z for the matrix with rows yᵢxᵢ. The task is the least |w| with Z w >= 1, in three forms:

- `solve_max_margin`: two classes and a preconditioner. A factor of P makes the norm Euclidean, and
  `least_distance` finds the exact support vectors.
- `binary_margin`: two classes and any other norm, by `least_norm`.
- `multiclass_margin`: a constraint for each example and each rival class, by `least_norm` too.
  A preconditioner whitens the rows first.

Inseparable data is an answer, not an error: the duals are then a mixture of rows that cancels,
which proves it. Such a lane of a `vmap` computes with zeros, and gets its NaN only at the end, so
that it cannot spoil the derivatives.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, precise, safe_divide, safe_norm, safe_power
from implicit_norms.core.checks import jit_with_checks, require
from implicit_norms.core.flatten import Columns, gathered, gathered_rows
from implicit_norms.core.pytrees import Extended
from implicit_norms.core.types import ArrayLike, Inputs, Params
from implicit_norms.geometry.bases import conditioned_bases
from implicit_norms.geometry.lp import LpNorm
from implicit_norms.geometry.norm import Norm, Operator, Preconditioner
from implicit_norms.geometry.preconditioners import Dense
from implicit_norms.linalg.eigen import graded_power, tangent_only
from implicit_norms.linalg.rank import ranked_svd, warn_if_ill_conditioned
from implicit_norms.losses.targets import as_signs
from implicit_norms.solutions.solvers.active_set import INFEASIBLE, SOLVED
from implicit_norms.solutions.solvers.least_distance import (
    least_distance,
    least_distance_with_intercept,
)
from implicit_norms.solutions.solvers.least_norm import is_accurate, least_norm, warn_if_inaccurate
from implicit_norms.solutions.solvers.rows import DenseRows, Intercepts, PairwiseRows, Rows, System


class _Fields(NamedTuple):
    weights: Params
    margin: Array
    duals: Array
    gap: Array
    separable: Array
    converged: Array


class MaxMargin(Extended, _Fields):  # type: ignore[misc]
    """What `max_margin_solution` returns.

    It unpacks as (weights, margin, duals, gap, separable, converged). Below, Z has rows yᵢxᵢ.

    Attributes:
        weights: w, shape (d,) or (d, classes), scaled so that the smallest entry of Z w is 1. NaN
            unless `separable`.
        margin: γ = 1/|w|. 0 for inseparable data, and NaN if the solver reached no verdict.
        duals: α ≥ 0, shape (n,), with w = P Z'α; positive only on support vectors. For
            inseparable data, the proof: weights that sum to 1, with P Z'α = 0. In any
            norm, α sums to |w|² and Z'α has the dual norm |w|. For k classes its shape is (n, k).
        gap: the relative duality gap. The best margin is at most that of w over (1 - gap).
        separable: whether a separating w was found.
        converged: whether the solver reached a verdict, either the optimum or the proof.
        intercept: a number or one for each class. It is 0 unless asked for.
    """

    intercept: Array | float = 0.0


def labelled_rows(X: Inputs, y: ArrayLike) -> tuple[Array, Array, Columns]:
    """X as a checked matrix, y as signs of the same type, and X's columns."""
    rows, columns = gathered_rows(X)
    signs = as_signs(gathered(y))
    if signs.shape != rows.shape[:1]:
        raise ValueError(
            f"y must have shape ({len(rows)},), one label for each row of X, not {signs.shape}."
        )
    return rows, signs.astype(rows.dtype), columns


@functools.partial(jit_with_checks, static_argnums=3)
@precise
def solve_max_margin(
    rows: Array, signs: Array, P: Preconditioner, intercept: bool = False
) -> MaxMargin:
    """For rows (n, d) and signs (n,)."""
    centre = jnp.mean(rows, axis=0)
    Z = (rows - centre[None, :] if intercept else rows) * signs[:, None]
    # The search runs on constants, in coordinates where the norm is Euclidean.
    A, lift, condition = _whiten(*lax.stop_gradient((Z, P)))
    warn_if_ill_conditioned(condition, "The preconditioned rows of X")
    if intercept:
        point, duals, status, _ = least_distance_with_intercept(A * signs[:, None], signs)
        # The boundary passes through this mixture of the support vectors, even as they move. From
        # there, the problem has no intercept.
        origin = duals * signs
        centre += origin @ Z
        Z, A = (M - signs[:, None] * (origin @ M)[None, :] for M in (Z, A))
    else:
        point, duals, status, _ = least_distance(A)
    solved, refuted = status == SOLVED, status == INFEASIBLE

    mixture = safe_divide(duals, jnp.sum(duals))
    proved = _cancels(mixture @ A, jnp.max(jnp.abs(A), axis=0)).all()
    proved &= _hides_no_column(P, (mixture @ Z)[:, None], jnp.max(jnp.abs(Z), axis=0), mixture @ A)
    refuted = _if_proved(refuted, proved)
    length = safe_norm(point)
    # A lane without a solution holds zeros until the end, so that its derivatives are zero.
    weights = jnp.where(solved, lift(point[:, None])[:, 0], 0)
    gap = _gap(*lax.stop_gradient((Z, P)), weights, length, mixture)
    warn_if_inaccurate(~solved | (gap < 1e-2))
    duals = jnp.where(solved, mixture * length * length, 0)
    weights, duals = _with_derivatives(Z, P, A, weights, duals, min(len(Z), Z.shape[1] + intercept))
    if intercept:
        duals -= tangent_only(duals @ signs) * origin
    margin = 1 / length + tangent_only(safe_power(jnp.sum(duals), -0.5))
    result = MaxMargin(
        weights=jnp.where(solved, weights, jnp.nan),
        margin=jnp.where(solved, margin, jnp.where(refuted, 0, jnp.nan)),
        duals=jnp.where(solved, duals, jnp.where(refuted, mixture, jnp.nan)),
        gap=jnp.where(solved, gap, jnp.nan),
        separable=solved,
        converged=solved | refuted,
    )
    if not intercept:
        return result
    return result._replace(intercept=jnp.where(solved, -centre @ weights, jnp.nan))


def _gap(Z: Array, P: Preconditioner, weights: Array, length: Array, mixture: Array) -> Array:
    """From Z itself, since whitening may have rounded its small columns away."""
    least = jnp.min(Z @ weights - DenseRows(Z).rounding(weights))
    # Every separator bounds the best margin from below, and every mixture of rows from above.
    return jnp.maximum(1 - least / jnp.maximum(length * P.dual_norm(mixture @ Z), 1), 0)


def _cancels(leftover: Array, sizes: Array) -> Array:
    """Where a mixture of rows is negligible beside the largest entry of its column."""
    return jnp.abs(leftover) <= epsilon(leftover) ** 0.5 * sizes


def _hides_no_column(P: Preconditioner, leftover: Array, sizes: Array, whitened: Array) -> Array:
    """Whether a mixture (d, k) that cancels once whitened does so in each column, or in P's kernel.

    Whitening mixes small columns into the rounding of large ones, so it can hide that they do not.
    """
    uncancelled = jnp.where(_cancels(leftover, sizes[:, None]), 0, leftover)
    # Only in the kernel of P is a vector far shorter than it would be with other signs.
    scrambled = uncancelled * jnp.cos(jnp.arange(len(sizes), dtype=sizes.dtype))[:, None]
    visible = lax.stop_gradient(P).dual_norm(lax.stop_gradient(scrambled))
    return (visible == 0) | (safe_norm(whitened) <= epsilon(visible) ** (1 / 3) * visible)


def _if_proved(refuted: Array, proved: Array) -> Array:
    """Rows that cancel only in their large columns do not prove the data inseparable."""
    require(
        ~refuted | proved,
        "No margin shows above rounding, but small columns may separate the data. Standardise "
        "the columns, or use float64 in place of float32.",
        fatal=False,
    )
    return refuted & proved


def _whiten(Z: Array, P: Preconditioner) -> tuple[Array, Operator, Array]:
    """A = Z L and u -> L u, for an L that makes the P⁻¹ norm Euclidean; a condition to warn of.

    L is the Cholesky factor of a dense P, or P's own factor. For a P with neither, it is a basis of
    the span of P Z', which holds the solution.
    """
    condition = jnp.ones((), Z.dtype)
    times: Operator
    transposed: Operator
    if isinstance(P, Dense):
        L, condition = _dense_factor(P.matrix.astype(Z.dtype))
        times, transposed = (lambda u: L @ u), (lambda v: L.T @ v)
    elif (factor := P.factor()) is not None:
        times, transposed = factor
    else:
        (basis, _, _), condition = conditioned_bases(Z, P)
        return Z @ basis, lambda u: basis @ u, condition
    # Under a trace nothing has checked P, and a root would silently drop its negative part.
    probe = jnp.cos(jnp.arange(Z.shape[1], dtype=Z.dtype))[:, None]
    image = P.matmul(probe)
    valid = safe_norm(times(transposed(probe)) - image) <= epsilon(Z) ** (1 / 3) * safe_norm(image)
    return jnp.where(valid, transposed(Z.T).T, jnp.nan), times, condition


@jax.custom_batching.sequential_vmap
def _dense_factor(matrix: Array) -> tuple[Array, Array]:
    """Cholesky's, whose accuracy does not depend on the features' units, if P is definite."""
    lower = jnp.linalg.cholesky(matrix)
    definite = jnp.all(jnp.diag(lower) ** 2 > 16 * epsilon(matrix) * jnp.diag(matrix))
    return lax.cond(
        definite, lambda: (lower, jnp.ones((), matrix.dtype)), lambda: graded_power(matrix, 0.5)
    )


@jax.custom_batching.sequential_vmap
def _inverse_gram_factor(A: Array) -> Array:
    """W such that W W' inverts A A' on its range."""
    scale = safe_divide(1, safe_norm(A, axis=1))[:, None]
    found = ranked_svd(scale * A)
    return scale * found.U * found.inverse[None, :]


def _with_derivatives(
    Z: Array, P: Preconditioner, A: Array, weights: Array, duals: Array, most_support: int
) -> tuple[Array, Array]:
    """The same values, differentiable as the root of w = P V'α and V w = 1 on the support V.

    Once the support is fixed those conditions are linear, so `lax.custom_root` differentiates them
    without the search. `most_support` bounds its size, to give V a fixed shape.
    """
    support_duals, index = lax.top_k(duals, most_support)
    active = (support_duals > 0)[:, None]
    V, whitened = jnp.where(active, Z[index], 0), jnp.where(active, A[index], 0)

    def combine(alpha: Array) -> Array:
        return P.matmul((alpha @ V)[:, None])[:, 0]

    def conditions(solution: tuple[Array, Array]) -> tuple[Array, Array]:
        w, alpha = solution
        return w - combine(alpha), V @ w - active[:, 0].astype(w.dtype)

    def solve_linearised(_: object, residuals: tuple[Array, Array]) -> tuple[Array, Array]:
        stationarity, feasibility = residuals
        W = _inverse_gram_factor(whitened)
        alpha = lax.custom_linear_solve(
            lambda alpha: V @ combine(alpha),
            feasibility - V @ stationarity,
            lambda _, rhs: W @ (rhs @ W),
            symmetric=True,
        )
        return stationarity + combine(alpha), alpha

    weights, support_duals = lax.custom_root(
        conditions, (weights, support_duals), lambda _, known: known, solve_linearised
    )
    return weights, jnp.zeros_like(duals).at[index].set(support_duals)


def _unit_rows(rows: Array, intercept: bool) -> tuple[Array, Array, Array]:
    """The rows, less a centre and over their lengths; those lengths; and that centre."""
    centre = lax.stop_gradient(intercept * jnp.mean(rows, axis=0))
    rows = rows - centre[None, :] if intercept else rows
    lengths = lax.stop_gradient(safe_norm(rows, axis=1))
    if intercept:  # then a row at the centre is as easy to classify as any other
        lengths = jnp.maximum(lengths, jnp.median(lengths))
    lengths = jnp.where(lengths == 0, 1, lengths)  # a zero row stays, and refutes every w
    return rows / lengths[:, None], lengths, centre


@functools.partial(jit_with_checks, static_argnums=3)
@precise
def binary_margin(rows: Array, signs: Array, norm: Norm, intercept: bool = False) -> MaxMargin:
    """For rows (n, d), signs (n,) and a `solvable` norm."""
    unit, lengths, centre = _unit_rows(rows, intercept)
    own = (signs > 0).astype(jnp.int32)
    pairs = (own, 1 - own, 2) if intercept else None
    sizes = jnp.max(jnp.abs(unit), axis=0)
    found = _margin(DenseRows(unit * signs[:, None]), lengths, sizes, norm, pairs)
    if not intercept:
        return found
    return found._replace(intercept=jnp.diff(found.intercept)[0] - centre @ _solved(found))


@functools.partial(jit_with_checks, static_argnums=3)
@precise
def multiclass_margin(
    rows: Array, one_hot: Array, norm: Norm, intercept: bool = False
) -> MaxMargin:
    """With (d, k) weights, and (n, k) duals that are 0 in each example's own class."""
    classes, own = one_hot.shape[1], jnp.argmax(one_hot, 1)
    # Shape (n, k - 1): each example's rivals, in the order that follows its own class.
    others = (own[:, None] + jnp.arange(1, classes)[None, :]) % classes
    rivals = jax.nn.one_hot(others, classes, dtype=rows.dtype)
    unit, lengths, centre = _unit_rows(rows, intercept)
    A = PairwiseRows(unit, (one_hot[:, None, :] - rivals) / 2**0.5)
    sizes = jnp.repeat(jnp.max(jnp.abs(unit), axis=0), classes)
    pairs = (jnp.repeat(own, classes - 1), others.ravel(), classes) if intercept else None
    found = _margin(A, jnp.repeat(lengths * 2**0.5, classes - 1), sizes, norm, pairs)
    duals = jnp.sum(found.duals.reshape(len(rows), -1, 1) * rivals, axis=1)
    found = found._replace(weights=found.weights.reshape(-1, classes), duals=duals)
    if not intercept:
        return found
    return found._replace(intercept=found.intercept - centre @ _solved(found))


def preconditioned_multiclass_margin(
    rows: Array, one_hot: Array, P: Preconditioner, intercept: bool
) -> MaxMargin:
    """With w = P^½ u for every class, the norm of u is Euclidean."""
    root = P.sqrt()
    whitened = root.matmul(rows.T).T
    found = multiclass_margin(whitened, one_hot, LpNorm(2), intercept)
    refuted = found.converged & ~found.separable
    # Each dual adds its row to the example's own class, and takes it from the rival.
    mixture = one_hot * jnp.sum(found.duals, axis=1, keepdims=True) - found.duals
    if intercept:  # a column's mean then cancels, and its rounding must not count as left over
        rows, whitened = (M - jnp.mean(M, axis=0, keepdims=True) for M in (rows, whitened))
    sizes = jnp.max(jnp.abs(rows), axis=0)
    proved = _hides_no_column(P, rows.T @ mixture, sizes, whitened.T @ mixture)
    stands = ~refuted | _if_proved(refuted, proved)
    return found._replace(
        weights=jnp.where(found.separable, root.matmul(_solved(found)), jnp.nan),
        margin=jnp.where(stands, found.margin, jnp.nan),
        duals=jnp.where(stands, found.duals, jnp.nan),
        converged=found.converged & stands,
    )


def _solved(found: MaxMargin) -> Array:
    """The weights, with zeros in place of an inseparable problem's NaN."""
    return jnp.where(found.separable, found.weights, 0)


def _margin(
    A: Rows, lengths: Array, sizes: Array, norm: Norm, pairs: tuple[Array, Array, int] | None
) -> MaxMargin:
    """Row i of A is that of Z over `lengths[i]`, and `sizes` are the largest in its columns.

    For intercepts, `pairs` has each row's own class, its rival, and the number of classes.
    """
    # On unit rows, a margin of 1 is a bound of 1 / length. Scaled so that the largest is 1.
    shortest = jnp.min(lengths)
    b = shortest / lengths
    if pairs is not None:
        A.intercepts = Intercepts(*pairs, b)
    found = least_norm(System(A, b, None), norm)
    solved, refuted = found.found, found.refuted
    accurate = solved & is_accurate(found.gap, norm)
    warn_if_inaccurate(accurate | refuted)
    leftover = A.transposed(found.duals) / jnp.sum(found.duals)
    refuted = _if_proved(refuted, _cancels(leftover, sizes).all())
    mixture, length = found.duals * b, found.value / shortest
    result = MaxMargin(
        weights=jnp.where(solved, found.point / shortest, jnp.nan),
        margin=jnp.where(solved, safe_divide(1, length), jnp.where(refuted, 0, jnp.nan)),
        duals=jnp.where(solved, mixture * length * length, jnp.where(refuted, mixture, jnp.nan)),
        gap=jnp.where(solved, found.gap, jnp.nan),
        separable=solved,
        converged=accurate | refuted,
    )
    if A.intercepts is None:
        return result
    intercepts = A.intercepts.best(A.times(found.point))
    return result._replace(intercept=jnp.where(solved, intercepts, jnp.nan))
