"""The interpolant nearest the start in a norm that is not quadratic, or in a divergence.

This is the part of `min_norm_solution` that needs an iterative solver. The equations are made
orthonormal and the targets scaled to length 1, so that the solver's tolerances hold in any units.

With k outputs, a norm of the entries splits into k problems, and a norm of the singular values has
a closed form. Only a user's own norm needs all d k unknowns at once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, precise, safe_divide, safe_norm, working_dtype
from implicit_norms.core.checks import require
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import gathered, gathered_data, starting_point
from implicit_norms.core.pytrees import Extended
from implicit_norms.core.types import ArrayLike, Inputs, Params
from implicit_norms.geometry.lp import LpNorm
from implicit_norms.geometry.norm import Norm
from implicit_norms.geometry.potentials import Entropy, Potential, Power
from implicit_norms.linalg.rank import warn_if_ill_conditioned
from implicit_norms.solutions.equations import Equations, orthonormal_equations
from implicit_norms.solutions.solvers.bregman import bregman_projection
from implicit_norms.solutions.solvers.least_norm import Flattened, is_accurate, least_norm, solvable
from implicit_norms.solutions.solvers.rows import DenseRows, PairwiseRows, System


class _Status(NamedTuple):
    rank: jax.Array
    relative_residual: jax.Array
    ok: jax.Array


class SolutionStatus(Extended, _Status):  # type: ignore[misc]
    """What `min_norm_solution(..., full_output=True)` returns beside the weights.

    It unpacks as (rank, relative_residual, ok).

    Attributes:
        rank: the rank of X.
        relative_residual: |Xw - y| / |y - X w0|.
        ok: whether the solution is finite, and its duality gap small.
        value: the solution's distance from w0, in the norm or the divergence.
        gap: the relative duality gap. No solution is nearer than `value` (1 - gap). It is 0 for a
            closed form.
        consistent: whether some w meets X w = y, to rounding.
    """

    value: jax.Array
    gap: jax.Array
    consistent: jax.Array


def fits(rows: jax.Array, weights: jax.Array, targets: jax.Array) -> jax.Array:
    """Whether rows @ weights equals the targets, to the rounding of a stable solve."""
    terms = safe_norm(rows, axis=1)[:, None] * safe_norm(weights, axis=0)[None, :]
    sizes = terms + jnp.abs(targets)
    return safe_norm(rows @ weights - targets) <= 32 * epsilon(rows) * safe_norm(sizes)


def general_interpolant(
    X: Inputs, y: ArrayLike, geometry: Norm | Potential, w0: Params | None
) -> tuple[Params, SolutionStatus]:
    """The weights, shaped like w0 or a row of X, and their status."""
    rows, targets, columns = gathered_data(X, y)
    rows = rows.astype(working_dtype(rows, y))
    origin = starting_point(X, rows, targets, w0)
    if isinstance(geometry, Potential):
        if w0 is None and isinstance(geometry, Entropy):
            origin = jax.tree.map(jnp.ones_like, origin)
        jax.tree.map(geometry.check_start, columns.select(origin, "X")[0])
    start, restore = columns.matrix(origin, "X", rows.dtype)
    targets = targets.astype(rows.dtype).reshape(len(rows), -1)
    power = geometry.p if isinstance(geometry, Power) and w0 is None else None
    if power is not None:  # whose solver also has a primal method
        geometry = LpNorm(power)
    if isinstance(geometry, Norm):
        leaves = columns.select(origin, "X")[0]
        like = gathered(origin if len(leaves) == len(jax.tree.leaves(origin)) else leaves)
        geometry = solvable(geometry, like)
    weights, status, condition = _solve(rows, targets, start, geometry)
    warn_if_ill_conditioned(condition, "The rows of X")
    if isinstance(geometry, Entropy):
        require(
            status.ok,
            "Found no weights without a negative entry that fit y, as the entropy needs. Give X "
            "each column with both signs, or use inorm.potentials.hyperbolic.",
        )
        weights = jnp.where(status.ok, weights, jnp.nan)
    # From the ℓp norm back to the potential's own value, |w|^p / p.
    if power is not None:
        status = status._replace(
            value=status.value**power / power, gap=1 - (1 - status.gap) ** power
        )
    return restore(weights), status


@jit
@precise
def _solve(
    rows: Array, targets: Array, start: Array, geometry: Norm | Potential
) -> tuple[Array, SolutionStatus, Array]:
    """For rows (n, d), targets (n, k) and a start (d, k). The condition number comes last."""
    residual = targets - rows @ start
    if isinstance(geometry, Potential):
        # From the targets themselves, since a solution may be far smaller than the start.
        equations = orthonormal_equations(rows, targets)
        least_squares = equations.A.T @ equations.b
        weights, value, gap = _nearest_in_divergence(equations, start, geometry)
    else:
        equations = orthonormal_equations(rows, residual)
        least_squares = start + equations.A.T @ equations.b
        move, value, gap = least_move(equations, geometry)
        weights = start + move
    ok = is_accurate(gap, geometry) & jnp.all(jnp.isfinite(weights))
    misfit = safe_divide(safe_norm(rows @ weights - targets), safe_norm(residual))
    status = SolutionStatus(jnp.sum(equations.kept), misfit, ok)
    status = status._replace(value=value, gap=gap, consistent=fits(rows, least_squares, targets))
    return weights, status, equations.condition


def _system(equations: Equations, b: Array) -> System:
    return System(DenseRows(equations.A), b, (~equations.kept).astype(b.dtype))


def _nearest_in_divergence(
    equations: Equations, start: Array, potential: Potential
) -> tuple[Array, Array, Array]:
    """The weights (d, k), their divergence from the start, and the largest gap of any output."""

    def column(pair: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        b, start = pair
        return bregman_projection(_system(equations, b), potential, start)

    points, values, gaps = lax.map(column, (equations.b.T, start.T))
    return points.T, jnp.sum(values), jnp.max(gaps)


@jit
@precise
def least_move(equations: Equations, norm: Norm) -> tuple[Array, Array, Array]:
    """The solution of least `solvable` norm, that norm, and the duality gap.

    The solution has shape (d, k), for the k columns of the equations' right-hand side.
    """
    A, b, kept, _ = equations
    outputs = b.shape[1]
    if norm.depends_on == "entries":  # each output is a problem of its own
        points, values, gaps = lax.map(lambda b: _scaled_solve(_system(equations, b), norm), b.T)
        return points.T, norm.norm(values), jnp.max(gaps)
    system = _system(equations, b[:, 0])
    if outputs > 1:
        if isinstance(norm, Flattened) and norm.of_tree.depends_on == "singular_values":
            # Projecting onto X's rows lowers every singular value, whatever the norm.
            return A.T @ b, norm.of_tree.norm(b), jnp.zeros((), b.dtype)
        unused = jnp.repeat((~kept).astype(b.dtype), outputs)
        each_output = jnp.tile(jnp.eye(outputs, dtype=b.dtype), (len(A), 1, 1))
        system = System(PairwiseRows(A, each_output), b.ravel(), unused)
    point, value, gap = _scaled_solve(system, norm)
    return point.reshape(-1, outputs), value, gap


def _scaled_solve(system: System, norm: Norm) -> tuple[Array, Array, Array]:
    """The point, its norm and the gap, from the same problem with |b| = 1."""
    size = lax.stop_gradient(safe_norm(system.b))
    # For b = 0 the answer is 0, and any other b keeps the solver's arithmetic finite.
    b = jnp.where(
        size == 0, 1 - system.softness(size, size), system.b / jnp.where(size == 0, 1, size)
    )
    found = least_norm(system._replace(b=b), norm)
    scale = jnp.where(found.found | (size == 0), size, jnp.nan)
    return scale * found.point, scale * found.value, jnp.where(size == 0, 0, found.gap)
