"""The spectral route: a linear optimizer on the squared loss, solved mode by mode.

In the reduced route's basis, the modes of the squared loss do not interact. If each step is the
same linear map, then a mode and its momentum follow a small linear recurrence. Its t-th iterate
takes O(log t) work, by repeated squaring, so no steps are taken at all.
"""

import functools

import jax
import jax.numpy as jnp

from implicit_norms.core.compiler import jit
from implicit_norms.core.types import PyTree
from implicit_norms.routes.base import Plan, Request
from implicit_norms.routes.proving import Reduction
from implicit_norms.routes.proving.equivariance import Equivariant
from implicit_norms.routes.reduced import ReducedRoute, own_state, plan_in_eigenbasis
from implicit_norms.routes.views import DiagonalProblem, Snapshot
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
        reduction = request.reduction
        assert isinstance(reduction, Reduction) and reduction.proof is not None
        (plan, view), proof = plan_in_eigenbasis(request, reduction), reduction.proof
        bits = request.steps.bit_length()
        solve = functools.partial(_solve, plan.problem, proof, bits, request.differentiable)

        def opt_state(at: Snapshot) -> PyTree:
            state = proof.init(view.start)  # its scalars never change
            for row, index in enumerate(proof.vector_states, 1):
                state[index] = solve(row, at.step)
            return own_state(request, view, state)

        return plan._replace(closed_form=functools.partial(solve, 0), opt_state=opt_state)


@jit(static_argnums=(2, 3, 4))
def _solve(
    modes: DiagonalProblem,
    optimizer: Equivariant,
    bits: int,
    smooth: bool,
    row: int,
    steps: jax.Array,
) -> jax.Array:
    """A row of z after `steps` < 2 ** `bits` steps. If `smooth`, all its derivatives are exact.

    In each mode a step maps z = (coordinate, vector states) to z + E z + u. So after t steps z has
    moved by the sum of (I + E)^i over i < t, times its first move.
    """
    start, vectors = modes.w0, optimizer.vector_states
    state = optimizer.init(start)
    update, following = optimizer.update(modes.gradient_at(start), state, start)
    moves = [update, *(following[i] - state[i] for i in vectors)]
    change = _change_in_a_step(optimizer, state, modes.X**2)
    if vectors or smooth:  # a polynomial, so that not even critical damping is a special case
        gains = _summed_powers(change, row, steps, bits)
    else:
        gains = [descent_filter(-change[0][0], 1, steps.astype(start.dtype))]
    # An unstable mode that nothing excites stays where it is, although its gain overflows.
    pairs = zip(gains, moves, strict=True)
    moved = sum(
        jnp.where((move == 0) & ~jnp.isfinite(gain), 0, gain) * move for gain, move in pairs
    )
    return [start, *(state[i] for i in vectors)][row] + moved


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


def _summed_powers(change: _Matrix, index: int, steps: jax.Array, bits: int) -> list[jax.Array]:
    """One row of the sum of (I + E)^i over i < `steps`, by repeated squaring.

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

    first = [jnp.full_like(entry, column == index) for column, entry in enumerate(change[0])]
    start = (change, [first, [jnp.zeros_like(entry) for entry in first]])
    return jax.lax.fori_loop(0, bits, double, start)[1][1]
