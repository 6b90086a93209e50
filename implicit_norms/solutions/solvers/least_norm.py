"""The least norm under linear constraints: the norm's own solver, and then derivatives.

The search runs on constants. At its answer, A'ν and b - A w are formed again from the arrays that
carry derivatives. Their changes are what disturbs the conditions of optimality, and one solve with
the solver's linearised system turns those into the changes of w and ν.

To add a solver, write a module with `solve` and `sensitivity`, list it in `SOLVERS`, and return its
name from a norm's `solver_name`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, precise
from implicit_norms.core.checks import require
from implicit_norms.core.flatten import ravel
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import PyTree, ScalarLike
from implicit_norms.geometry.norm import Norm
from implicit_norms.linalg.eigen import first_tangent_only
from implicit_norms.solutions.solvers import linear_programs, smooth_norms, splitting
from implicit_norms.solutions.solvers.certificates import Certificate
from implicit_norms.solutions.solvers.rows import System

# By `Norm.solver_name`. Each has `solve(system, norm)`, which returns its last iterate and a
# `Certificate`. The first two also have `sensitivity`, their Newton system at that iterate.
SOLVERS = {"linear_program": linear_programs, "newton": smooth_norms, "splitting": splitting}


class Flattened(Norm):
    """A norm of a pytree, as a norm of its flattened entries.

    The solvers know only vectors, but a matrix norm needs its shapes, which `like` supplies.
    """

    def __init__(self, of_tree: Norm, like: object) -> None:
        self.of_tree, self.like = of_tree, like

    @property
    def smooth(self) -> bool:
        return self.of_tree.smooth

    @property
    def name(self) -> str:
        return self.of_tree.name

    def solver_name(self) -> str:
        return self.of_tree.solver_name()

    def _shaped(self, vector: Array) -> object:
        return ravel(self.like)[1](vector)

    def norm(self, w: Array) -> Array:
        return self.of_tree.norm(self._shaped(w))

    def dual_norm(self, g: Array) -> Array:
        return self.of_tree.dual_norm(self._shaped(g))

    def steepest_direction(self, g: Array) -> Array:
        return ravel(self.of_tree.steepest_direction(self._shaped(g)), g.dtype)[0]

    def project_to_ball(self, w: Array, radius: ScalarLike = 1.0) -> Array:
        return ravel(self.of_tree.project_to_ball(self._shaped(w), radius), w.dtype)[0]


def solvable(norm: Norm, like: object) -> Norm:
    """The norm on flattened weights that are shaped like `like`. Raises if no solver handles it."""
    if isinstance(norm, Flattened):  # it knows its shapes already
        return solvable(norm.of_tree, norm.like)
    return Flattened(norm, like) if norm.solver_name() == "splitting" else norm


class LeastNorm(NamedTuple):
    """A `Certificate` whose point, value and duals have derivatives. Here b'ν = 1.

    Attributes:
        point, value: the optimal w and its norm.
        duals: ν, one for each row of A.
        gap: the relative duality gap.
        found, refuted: whether there is a feasible point, or the proof that there is none. If
            neither holds, the solver failed.
    """

    point: Array
    value: Array
    duals: Array
    gap: Array
    found: Array
    refuted: Array


# Lanes take different numbers of steps; batched, each would pay for all of them.
@jax.custom_batching.sequential_vmap
def _search(system: System, norm: Norm) -> tuple[PyTree, Certificate]:
    return SOLVERS[norm.solver_name()].solve(system, norm)


@precise
def least_norm(system: System, norm: Norm) -> LeastNorm:
    """Minimise a `solvable` norm. Without a feasible point, the point and value are 0."""
    side = min(system.A.shape)
    require_memory(
        4 * side**2 * system.b.dtype.itemsize,
        f"Factorising the solver's {side:,} x {side:,} matrix",
        "Use fewer examples, classes or features.",
    )
    fixed, fixed_norm = lax.stop_gradient((system, norm))
    state, best = _search(fixed, fixed_norm)
    found = jnp.isfinite(best.upper) & jnp.isfinite(best.lower)
    # A lane without a solution holds harmless values, so that its derivatives are zero.
    state, safe = jax.tree.map(lambda x: jnp.where(found, x, 1), (state, best))
    w, duals = jnp.where(found, best.point, 0), jnp.where(found, best.duals, 0)
    pull, unmet = system.A.transposed(duals), system.b - system.A.times(w)
    # By the envelope theorem, the least norm changes as the duals times the constraints do.
    growth = safe.duals @ unmet
    if (solver := SOLVERS[norm.solver_name()]) is not splitting:
        move, change = solver.sensitivity(fixed, fixed_norm, state)(pull, unmet)
    else:  # the norm's own arrays move the solution too
        move, change = splitting.response(fixed, norm, safe, pull, unmet)
        growth += norm.norm(safe.point)
    duals = best.duals + first_tangent_only(change)
    return LeastNorm(
        point=w + first_tangent_only(move),
        value=jnp.where(found, best.upper, 0) + first_tangent_only(growth),
        duals=duals / (system.b @ duals),
        gap=best.gap,
        found=found,
        refuted=best.refuted,
    )


def is_accurate(gap: Array, norm: object) -> Array:
    """Whether a gap is what the norm's solver promises in this type."""
    promised = 1e-3 if isinstance(norm, Flattened) else 1e-6
    return gap <= (promised if epsilon(gap) < 1e-10 else 1e-2)


def warn_if_inaccurate(accurate: Array) -> None:
    """For the flag from `is_accurate`."""
    require(
        accurate,
        "The solver stopped short of the optimum: its duality gap says how far. Standardise the "
        "columns, or use float64.",
        fatal=False,
    )
