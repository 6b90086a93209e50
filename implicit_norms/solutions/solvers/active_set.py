"""The safe solver for min |u| subject to A u >= b: Goldfarb and Idnani's dual active set.

One constraint enters or leaves a step, and the factors change by one reflection. No Gram matrix
is formed, so the error grows with the condition number and not with its square.

It starts at u = 0, which is optimal with no constraints, and takes in the most violated one at a
time. So u is always the optimum of the active constraints, and |u| only grows. A row that depends
on the active ones, and can replace none of them, proves that there is no solution.

Shapes are fixed: there are m = min(n, d) slots, and a mask says which hold a constraint.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

RUNNING, SOLVED, INFEASIBLE = 0, 1, 2


class Outcome(NamedTuple):
    """A point u = A' duals and how the search ended. Duals of an infeasible problem prove it so.

    `status` is RUNNING if the search gave up, and otherwise SOLVED or INFEASIBLE.
    """

    point: Array
    duals: Array
    status: Array
    steps: Array


class _State(NamedTuple):
    """An orthonormal basis of the active rows, and how to make it from them.

    The two stand for a QR factorisation and its inverse triangle. So the part of an entering row
    outside the active ones, and its coefficients on them, each take only matrix-vector products.
    """

    point: Array  # (m,)
    basis: Array  # (m, m) orthonormal rows; those in `used` span the active constraints
    recipe: Array  # (m, m) with basis[used] = recipe[used] @ A[occupant]; zero elsewhere
    used: Array  # (m,) which slots hold a constraint
    occupant: Array  # (m,) the constraint in each slot
    duals: Array  # (m,)
    entering: Array  # the violated constraint on its way in
    entering_dual: Array
    status: Array
    steps: Array


def rounding(point: Array) -> Array:
    """How far rounding can move the product of a unit row with `point`."""
    return 2 * jnp.finfo(point.dtype).eps * jnp.linalg.norm(point)


def cancels(length: Array, total: Array) -> Array:
    """Whether unit rows, with weights that sum to `total`, add up to nothing but rounding."""
    return length < 8 * jnp.finfo(length.dtype).eps * total


def solve(A: Array, b: Array) -> Outcome:
    """Solve for unit rows `A` (n, d) and bounds `b` > 0."""
    n, d = A.shape
    # The answer lies in the rows' span, so a wide problem shrinks to a square one.
    if d > n:
        Q, R = jnp.linalg.qr(A.T)
        reduced = solve(R.T, b)
        return reduced._replace(point=Q @ reduced.point)

    zeros = jnp.zeros(d, A.dtype)
    limit = 100 + 40 * d

    def step(state: _State) -> _State:
        state = _move(A, b, state)
        # The search stops on a point that has drifted, so look again from a fresh one.
        return lax.cond(state.status == SOLVED, lambda s: _polish(A, b, s), lambda s: s, state)

    state = _State(
        point=zeros,
        basis=jnp.eye(d, dtype=A.dtype),
        recipe=jnp.zeros((d, d), A.dtype),
        used=jnp.zeros(d, bool),
        occupant=jnp.zeros(d, jnp.int32),
        duals=zeros,
        entering=jnp.argmax(b).astype(jnp.int32),
        entering_dual=jnp.zeros((), A.dtype),
        status=jnp.int32(RUNNING),
        steps=jnp.int32(0),
    )
    state = lax.while_loop(lambda s: (s.status == RUNNING) & (s.steps < limit), step, state)
    duals = jnp.zeros(n, A.dtype).at[state.occupant].add(state.duals)
    duals = duals.at[state.entering].add(state.entering_dual)
    return Outcome(state.point, duals, state.status, state.steps)


def _move(A: Array, b: Array, state: _State) -> _State:
    """Raise the entering dual until its constraint holds or another dual reaches zero.

    In the first case it joins the active set. In the second, that other constraint leaves. If
    neither can ever happen, the problem is infeasible.
    """
    row = A[state.entering]
    # The entering row is `exchange` times the active rows, plus a part `outside` them. Moving along
    # that part keeps the active constraints as they are.
    coordinates = state.basis @ row
    outside = jnp.where(state.used, 0, coordinates)
    exchange = coordinates @ state.recipe
    squared = outside @ outside
    dependent = cancels(jnp.sqrt(squared), 1 + jnp.linalg.norm(exchange))
    direction = jnp.where(dependent, 0, outside @ state.basis)

    to_hold = jnp.where(dependent, jnp.inf, (b[state.entering] - row @ state.point) / squared)
    to_zero = jnp.where(exchange > 0, state.duals / exchange, jnp.inf)
    leaving = jnp.argmin(to_zero)
    length = jnp.maximum(jnp.minimum(to_hold, to_zero[leaving]), 0)

    def advanced() -> _State:
        return state._replace(
            point=state.point + length * direction,
            duals=jnp.maximum(state.duals - length * exchange, 0),
            entering_dual=state.entering_dual + length,
        )

    def enter() -> _State:
        return _choose(A, b, _add(advanced(), outside, direction, exchange))

    def leave() -> _State:
        return _drop(advanced(), leaving)

    def refute() -> _State:
        return state._replace(
            duals=-exchange, entering_dual=jnp.ones_like(length), status=jnp.int32(INFEASIBLE)
        )

    branch = jnp.where(jnp.isinf(length), 2, jnp.where(to_hold <= to_zero[leaving], 0, 1))
    return lax.switch(branch, (enter, leave, refute))._replace(steps=state.steps + 1)


def _mirror(x: Array, slot: Array) -> tuple[Array, Array, Array]:
    """v, c and s such that (I - c v v') x = -s e_slot."""
    signed = jnp.where(x[slot] < 0, -1, 1) * jnp.linalg.norm(x)
    v = x + jnp.where(jnp.arange(x.size) == slot, signed, 0)
    return v, 1 / (signed * (signed + x[slot])), signed


def _add(state: _State, outside: Array, direction: Array, exchange: Array) -> _State:
    """Gives the entering constraint a free slot, whose basis row turns to its new direction."""
    slot = jnp.argmin(state.used)
    here = jnp.arange(outside.size) == slot
    v, c, signed = _mirror(outside, slot)
    return state._replace(
        basis=state.basis - jnp.outer(c * v, direction + signed * state.basis[slot]),
        recipe=state.recipe.at[slot].set(jnp.where(here, -1, exchange) / signed),
        used=state.used | here,
        occupant=jnp.where(here, state.entering, state.occupant),
        duals=jnp.where(here, state.entering_dual, state.duals),
        entering_dual=jnp.zeros_like(state.entering_dual),
    )


def _drop(state: _State, slot: Array) -> _State:
    """Frees a slot. The entering constraint stays the same, and goes on from where it was."""
    # Turn the basis so that only one of its rows involves the leaving constraint.
    v, c, _ = _mirror(state.recipe[:, slot], slot)
    used = state.used & (jnp.arange(v.size) != slot)
    recipe = state.recipe - jnp.outer(c * v, v @ state.recipe)
    return state._replace(
        basis=state.basis - jnp.outer(c * v, v @ state.basis),
        recipe=jnp.where(used[:, None] & used[None, :], recipe, 0),
        used=used,
        duals=jnp.where(used, state.duals, 0),
    )


def _choose(A: Array, b: Array, state: _State) -> _State:
    """Pick the most violated constraint, or stop."""
    violation = b - A @ state.point
    # A copy of an active row inherits its residual, and must not be taken for a violation.
    drift = jnp.max(jnp.where(state.used, jnp.abs(violation[state.occupant]), 0))
    # Ties can cycle on rounding alone, so a search that runs long becomes less strict.
    patience = jnp.maximum(1, state.steps // (20 + 5 * state.used.size)).astype(A.dtype) ** 2
    entering = jnp.argmax(violation).astype(jnp.int32)
    solved = violation[entering] <= drift + patience * rounding(state.point)
    hopeless = cancels(jnp.linalg.norm(state.point), jnp.sum(state.duals))
    status = jnp.where(hopeless, INFEASIBLE, jnp.where(solved, SOLVED, RUNNING))
    return state._replace(entering=entering, status=status.astype(jnp.int32))


def _polish(A: Array, b: Array, state: _State) -> _State:
    """Solve the active constraints afresh, with iterative refinement."""
    rows, bounds = A[state.occupant], b[state.occupant]

    def refine(_: Array, point: Array) -> Array:
        return point + (state.recipe @ (bounds - rows @ point)) @ state.basis

    point = lax.fori_loop(0, 3, refine, jnp.zeros_like(state.point))
    duals = (state.basis @ point) @ state.recipe
    duals += (state.basis @ (point - duals @ rows)) @ state.recipe
    return _choose(A, b, state._replace(point=point, duals=jnp.maximum(duals, 0)))
