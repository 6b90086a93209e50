"""The spectral route: a linear optimizer on the squared loss, solved mode by mode."""

import functools

import jax
import jax.numpy as jnp

from implicit_norms.core.compiler import jit
from implicit_norms.routes.base import Plan, Request
from implicit_norms.routes.proving import Reduction
from implicit_norms.routes.proving.equivariance import Equivariant
from implicit_norms.routes.reduced import ReducedRoute
from implicit_norms.routes.views import DiagonalProblem
from implicit_norms.solutions.least_squares import descent_filter

# The closed form's program grows with the cube of this.
_MOST_VECTOR_STATES = 3


class SpectralRoute(ReducedRoute):
    name = "spectral"
    summary = "the optimizer is linear and constant in time, so the squared loss has a closed form"

    def obstacle(self, request: Request) -> str | None:
        if isinstance(reduction := request.reduction, str):
            return reduction
        if obstacle := request.least_squares_obstacle or super().obstacle(request):
            return obstacle
        if reduction.proof is None or not reduction.proof.is_linear:
            return "its steps are not one fixed linear map, as with a schedule, clipping or a ball"
        if len(reduction.proof.vector_states) > _MOST_VECTOR_STATES:
            return f"it keeps more than {_MOST_VECTOR_STATES} vectors of state"
        return None

    def seconds(self, request: Request) -> float:
        return request.speeds.decomposing(*request.problem.X.shape)

    def plan(self, request: Request) -> Plan:
        plan, reduction = super().plan(request), request.reduction
        assert isinstance(reduction, Reduction)
        bits = request.steps.bit_length()
        solve = functools.partial(_solve, plan.problem, reduction.proof, bits)
        return plan._replace(closed_form=solve)


@jit(static_argnums=2)
def _solve(
    modes: DiagonalProblem, optimizer: Equivariant, bits: int, steps: jax.Array
) -> jax.Array:
    """The coordinates after `steps` < 2 ** `bits` steps.

    In each mode a step maps z = (coordinate, vector states) to z + E z + u. So after t steps z has
    moved by the sum of (I + E)^i over i < t, times its first move.
    """
    start, vectors = modes.w0, optimizer.vector_states
    state = optimizer.init(start)
    update, following = optimizer.update(modes.gradient_at(start), state, start)
    moves = [update, *(following[i] - state[i] for i in vectors)]
    change = _change_in_a_step(optimizer, state, modes.X**2)
    if vectors:
        gains = _summed_powers(change, steps, bits)
    else:
        gains = [descent_filter(-change[0][0], 1, steps.astype(start.dtype))]
    # An unstable mode that nothing excites stays where it is, although its gain overflows.
    pairs = zip(gains, moves, strict=True)
    return start + sum(jnp.where(move == 0, 0, gain * move) for gain, move in pairs)


_Matrix = list[list[jax.Array]]


def _change_in_a_step(
    optimizer: Equivariant, state: list[jax.Array], eigenvalues: jax.Array
) -> _Matrix:
    """E, with an array over the modes in each entry."""
    vectors = optimizer.vector_states
    columns = []
    for column in range(1 + len(vectors)):
        unit = [jnp.full_like(eigenvalues, row == column) for row in range(1 + len(vectors))]
        given = [unit[1 + vectors.index(i)] if i in vectors else x for i, x in enumerate(state)]
        update, following = optimizer.update(eigenvalues * unit[0], given, unit[0])
        columns.append([update, *(following[i] - given[i] for i in vectors)])
    return [list(row) for row in zip(*columns, strict=True)]


def _times(row: list[jax.Array], matrix: _Matrix) -> list[jax.Array]:
    columns = zip(*matrix, strict=True)
    return [functools.reduce(jnp.add, map(jnp.multiply, row, column)) for column in columns]


def _summed_powers(change: _Matrix, steps: jax.Array, bits: int) -> list[jax.Array]:
    """The first row of the sum of (I + E)^i over i < `steps`, by repeated squaring.

    Squaring I + E as E -> 2E + E², and never forming the sum, keeps slow modes accurate.
    """

    def advanced(row: list[jax.Array], added: list[jax.Array], E: _Matrix) -> list[jax.Array]:
        return [a + b + c for a, b, c in zip(added, row, _times(row, E), strict=True)]

    def double(bit: jax.Array, carry: tuple[_Matrix, _Matrix]) -> tuple[_Matrix, _Matrix]:
        E, (block, total) = carry
        due = (steps >> bit) & 1 == 1
        longer = advanced(total, block, E)
        total = [jnp.where(due, new, old) for new, old in zip(longer, total, strict=True)]
        return [advanced(row, row, E) for row in E], [advanced(block, block, E), total]

    first = [jnp.full_like(entry, column == 0) for column, entry in enumerate(change[0])]
    start = (change, [first, [jnp.zeros_like(entry) for entry in first]])
    return jax.lax.fori_loop(0, bits, double, start)[1][1]
