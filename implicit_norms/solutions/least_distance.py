"""The shortest u with A u >= 1: scaling, and the choice between the two solvers."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon
from implicit_norms.solutions import active_set, pivoting
from implicit_norms.solutions.active_set import INFEASIBLE, RUNNING, SOLVED, Outcome, rounding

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
    if rows.shape[0] > rows.shape[1]:
        return active_set.solve(rows, bounds)
    quick = pivoting.solve(rows, bounds)
    return lax.cond(quick.status == RUNNING, lambda: active_set.solve(rows, bounds), lambda: quick)
