"""The shortest u with A u >= 1, which is the hard-margin classifier in the Euclidean norm.

The answer is exact once the support, the set of constraints that hold with equality, is known. With
no more rows than columns, `by_pivoting` tries first. Each round factors the Gram matrix of the
guessed support and exchanges every wrong guess at once. That can cycle, and it squares the
condition number, so an answer counts only once it has been refined and checked against A itself.
Otherwise the status stays RUNNING, and the slower but safe `active_set` takes over.

A free intercept needs no other solver. A constant column gives a penalised intercept. But if the
origin is a mixture of the support vectors that weighs both classes alike, the intercept is 0, and
its penalty changes nothing. So the origin moves to such a mixture until the support stays the same,
which takes two or three solves.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, safe_divide, safe_norm
from implicit_norms.solutions.solvers import active_set
from implicit_norms.solutions.solvers.active_set import (
    INFEASIBLE,
    RUNNING,
    SOLVED,
    Outcome,
    cancels,
    rounding,
)
from implicit_norms.solutions.solvers.rows import cholesky_solve

# With rows of more even lengths, rounding costs each about as much as a second pass would.
_UNEVEN = 0.01


# Lanes take different branches and numbers of steps; batched, each would pay for all of them.
@jax.custom_batching.sequential_vmap
def least_distance(A: Array) -> Outcome:
    """Solve for any `A` (n, d). The duals come up to a positive factor, which keeps them in range.

    Input that is not finite leaves the status RUNNING.
    """
    n, d = A.shape
    # Dividing by the largest entry first keeps the squares in range, whatever the units.
    peaks = jnp.max(jnp.abs(A), axis=1)
    scaled = A / jnp.where(peaks > 0, peaks, 1)[:, None]
    lengths = peaks * jnp.linalg.norm(scaled, axis=1)
    shortest = jnp.min(lengths)

    nothing = Outcome(
        jnp.zeros(d, A.dtype), jnp.zeros(n, A.dtype), jnp.int32(RUNNING), jnp.int32(0)
    )

    def search() -> Outcome:
        rows, bounds = A / lengths[:, None], shortest / lengths

        # Rounding can take much of a very long row's bound, or leave its side to chance. A second
        # pass then asks for that much more.
        def another_pass(carry: tuple[Outcome, int]) -> Array:
            found, passes = carry
            least = jnp.min(bounds)
            tolerance = jnp.where(least < _UNEVEN, epsilon(A) ** (2 / 3), 1 / 4)
            unresolved = rounding(found.point) > tolerance * least
            return (passes == 0) | ((passes == 1) & (found.status == SOLVED) & unresolved)

        def one_pass(carry: tuple[Outcome, int]) -> tuple[Outcome, int]:
            found, passes = carry
            return _solve(rows, bounds + 4 * rounding(found.point)), passes + 1

        found, _ = lax.while_loop(another_pass, one_pass, (nothing, 0))
        return found._replace(point=found.point / shortest, duals=found.duals * bounds)

    finite = jnp.all(jnp.isfinite(lengths))

    def refuse() -> Outcome:
        # A zero row is on neither side of any hyperplane.
        status = jnp.where(finite, INFEASIBLE, RUNNING).astype(jnp.int32)
        return nothing._replace(duals=(lengths == 0).astype(A.dtype), status=status)

    return lax.cond(finite & (shortest > 0), search, refuse)


def _solve(rows: Array, bounds: Array) -> Outcome:
    """For unit rows. The Gram matrix of a tall A is singular, so only a wide one is pivoted."""
    if rows.shape[0] > rows.shape[1]:
        return active_set.solve(rows, bounds)
    quick = by_pivoting(rows, bounds)
    return lax.cond(quick.status == RUNNING, lambda: active_set.solve(rows, bounds), lambda: quick)


_MOST_SOLVES = 12


def balanced(duals: Array, signs: Array) -> Array:
    """The duals, with those of each class scaled to sum to a half."""
    positive, negative = (jnp.sum(jnp.where(signs == sign, duals, 0)) for sign in (1, -1))
    return safe_divide(duals, 2 * jnp.where(signs > 0, positive, negative))


def least_distance_with_intercept(rows: Array, signs: Array) -> Outcome:
    """As `least_distance` on the rows times their signs. The duals are `balanced`."""

    def solve(mixture: Array) -> Outcome:
        shifted = rows - (mixture @ rows)[None, :]
        # With a shorter column, one class alone could hold all the support.
        size = jnp.max(safe_norm(shifted, axis=1))
        column = jnp.full((len(rows), 1), jnp.where(size == 0, 1, size))
        found = least_distance(jnp.hstack([shifted, column]) * signs[:, None])
        return found._replace(duals=balanced(found.duals, signs))

    def unsettled(found: Outcome) -> Array:
        tilted = jnp.abs(found.point[-1]) > 16 * epsilon(rows) * safe_norm(found.point)
        return (found.status == SOLVED) & tilted & (found.steps < _MOST_SOLVES)

    def again(before: Outcome) -> Outcome:
        found = solve(before.duals)
        same = (before.steps > 0) & jnp.all((found.duals > 0) == (before.duals > 0))
        return found._replace(steps=jnp.where(same, _MOST_SOLVES, before.steps + 1))

    point = jnp.ones(rows.shape[1] + 1, rows.dtype)
    start = Outcome(point, balanced(jnp.ones_like(signs), signs), jnp.int32(SOLVED), jnp.int32(0))
    found = lax.while_loop(unsettled, again, start)
    return found._replace(point=found.point[:-1])


_GUESS_STEPS = 30
_ROUNDS_WITHOUT_PROGRESS = 4
_MAX_ROUNDS = 40
_GRAM_BLOCK = 256


class _State(NamedTuple):
    """The guessed support, and how many more rounds may pass without fewer wrong guesses."""

    outcome: Outcome
    support: Array
    fewest_wrong: Array
    patience: Array


def by_pivoting(A: Array, b: Array) -> Outcome:
    """Try to solve for unit rows `A` (n, d) and bounds `b` > 0.

    A guess is wrong if its constraint is in the support with a negative dual, or outside it and
    violated.
    """
    n, d = A.shape
    K = _gram(A)
    bound = jnp.max(jnp.sum(jnp.abs(K), axis=1))
    # Lets repeated rows be factored. Refinement takes its effect out again.
    ridge = 4 * jnp.finfo(A.dtype).eps * bound

    def exchange(state: _State) -> _State:
        support = state.support
        block = jnp.where(support[:, None] & support[None, :], K, 0)
        block += jnp.diag(jnp.where(support, ridge, 1))
        # The block is symmetric, and its transpose is already in LAPACK's layout.
        factor = lax.linalg.cholesky(block.T, symmetrize_input=False)
        duals = cholesky_solve(factor, jnp.where(support, b, 0))
        violated = b - K @ duals > 2 * ridge * jnp.max(duals)
        wrong = jnp.where(support, duals < 0, violated)

        def verify() -> tuple[Outcome, Array]:
            point, refined, residual = _refine(A, b, factor, support, duals)
            tolerance = 2 * rounding(point)
            wrong = jnp.where(support, refined < 0, residual > tolerance)
            solved = ~jnp.any(wrong | (support & ~(jnp.abs(residual) <= tolerance)))
            status = jnp.where(solved, SOLVED, RUNNING).astype(jnp.int32)
            return Outcome(point, refined, status, state.outcome.steps), wrong

        outcome, wrong = lax.cond(jnp.any(wrong), lambda: (state.outcome, wrong), verify)

        def refute() -> Outcome:
            # Inverse iteration leaves only the combination of rows that cancels.
            proof = lax.fori_loop(0, 3, lambda _, v: cholesky_solve(factor, ridge * v), duals)
            proof = jnp.maximum(proof, 0)
            hopeless = cancels(jnp.linalg.norm(proof @ A), jnp.sum(proof))
            status = jnp.where(hopeless, INFEASIBLE, RUNNING).astype(jnp.int32)
            return outcome._replace(duals=proof, status=status)

        # Duals on the scale of 1 / ridge suggest that the support contradicts itself.
        suspect = (outcome.status == RUNNING) & (ridge * jnp.max(duals) > 0.01 * jnp.min(b))
        outcome = lax.cond(suspect, refute, lambda: outcome)
        count = jnp.sum(wrong, dtype=jnp.int32)
        patience = jnp.where(
            count < state.fewest_wrong, _ROUNDS_WITHOUT_PROGRESS, state.patience - 1
        )
        return _State(
            outcome._replace(steps=outcome.steps + 1),
            support ^ wrong,
            jnp.minimum(count, state.fewest_wrong),
            jnp.where(count == 0, 0, patience),
        )

    def unfinished(state: _State) -> Array:
        outcome = state.outcome
        return (outcome.status == RUNNING) & (state.patience > 0) & (outcome.steps < _MAX_ROUNDS)

    nothing = Outcome(jnp.zeros(d, A.dtype), jnp.zeros_like(b), jnp.int32(RUNNING), jnp.int32(0))
    start = _State(nothing, _guess_support(K, b), jnp.int32(n + 1), jnp.int32(1))
    return lax.while_loop(unfinished, exchange, start).outcome


def _gram(A: Array) -> Array:
    """A A', with each block below the diagonal computed once: XLA has no symmetric product."""
    n = A.shape[0]
    if n < 2 * _GRAM_BLOCK:
        return A @ A.T
    top, bottom = A[: n // 2], A[n // 2 :]
    corner = bottom @ top.T
    return jnp.block([[_gram(top), corner.T], [corner, _gram(bottom)]])


def _guess_support(K: Array, b: Array) -> Array:
    """Accelerated projected gradient steps on the dual, which are far cheaper than a round."""

    def power(_: Array, v: Array) -> Array:
        return K @ (v / jnp.linalg.norm(v))

    curvature = 1.2 * jnp.linalg.norm(lax.fori_loop(0, 6, power, b))

    def ascend(_: Array, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        duals, previous = pair
        ahead = duals + 0.5 * (duals - previous)
        return jnp.maximum(ahead + (b - K @ ahead) / curvature, 0), duals

    duals, _ = lax.fori_loop(0, _GUESS_STEPS, ascend, (jnp.zeros_like(b), jnp.zeros_like(b)))
    return ~(duals <= 0)


def _refine(
    A: Array, b: Array, factor: Array, support: Array, duals: Array
) -> tuple[Array, Array, Array]:
    """The point, duals and residual b - A u, corrected for as long as that halves the error."""

    def error(residual: Array) -> Array:
        return jnp.max(jnp.where(support, jnp.abs(residual), 0))

    def improving(carry: tuple[Array, ...]) -> Array:
        point, _, residual, before = carry
        return (error(residual) > rounding(point) / 2) & (error(residual) < before / 2)

    def correct(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        point, duals, residual, _ = carry
        change = cholesky_solve(factor, jnp.where(support, residual, 0))
        point += change @ A
        return point, duals + change, b - A @ point, error(residual)

    point = duals @ A
    start: tuple[Array, ...] = (point, duals, b - A @ point, jnp.asarray(jnp.inf, b.dtype))
    point, duals, residual, _ = lax.while_loop(improving, correct, start)
    return point, duals, residual
