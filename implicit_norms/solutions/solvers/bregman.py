"""The Bregman projection onto A w = b, by Newton's method on the dual.

It is w = m(z0 + A'ν), for the mirror map m and the ν that minimises ψ*(z0 + A'ν) - b'ν.

That is the form of mirror descent's iterates too, whose dual point moves only along the rows. So
this finds where it ends, in tens of steps and not millions.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, precise, safe_divide, safe_norm
from implicit_norms.geometry.potentials import Potential
from implicit_norms.linalg.eigen import first_tangent_only
from implicit_norms.solutions.solvers.certificates import line_search
from implicit_norms.solutions.solvers.rows import NewtonSolve, System, newton_solver

_MOST_STEPS, _PATIENCE = 300, 30


def _linearised(system: System, potential: Potential, z: Array) -> NewtonSolve:
    """The Newton system at the dual point z. A floor on the slopes keeps it definite."""
    slopes = jax.jvp(potential.to_primal, (z,), (jnp.ones_like(z),))[1]
    largest = jnp.max(slopes)
    floor = jnp.where(largest > 0, epsilon(z) * largest, 1)
    return newton_solver(system.A, slopes + floor, system.softness(z, z))


def _misfit(system: System, w: Array) -> Array:
    size = jnp.maximum(safe_norm(system.b), safe_norm(w))
    return safe_divide(safe_norm(system.b - system.A.times(w)), size)


@jax.custom_batching.sequential_vmap
def _search(system: System, potential: Potential, start: Array) -> Array:
    """z, which is carried instead of ν: near 0 it keeps its own relative accuracy."""
    A, b, _ = system
    Carry = tuple[Array, Array, Array, Array, Array]

    def unfinished(carry: Carry) -> Array:
        _, _, least, count, idle = carry
        patience = jnp.where(least < epsilon(b) ** 0.75, 2, _PATIENCE)
        return (least > epsilon(b)) & (count < _MOST_STEPS) & (idle < patience)

    def advance(carry: Carry) -> Carry:
        z, best, least, count, idle = carry
        w = potential.to_primal(z)
        unmet = b - A.times(w)
        _, change = _linearised(system, potential, z)(jnp.zeros_like(z), unmet)
        turn = A.transposed(change)

        def slope(t: Array) -> Array:
            return (potential.to_primal(z + t * turn) - w) @ turn - unmet @ change

        z = z + line_search(slope, jnp.full_like(least, jnp.inf))[0] * turn
        misfit = _misfit(system, potential.to_primal(z))
        best = jnp.where(misfit < least, z, best)
        idle = jnp.where(misfit < 0.9 * least, 0, idle + 1)
        return z, best, jnp.fmin(misfit, least), count + 1, idle

    first = start, start, _misfit(system, potential.to_primal(start)), jnp.int32(0), jnp.int32(0)
    return lax.while_loop(unfinished, advance, first)[1]


@precise
def bregman_projection(
    system: System, potential: Potential, start: Array
) -> tuple[Array, Array, Array]:
    """w, its divergence from the start, and the larger of its relative gap and residual."""
    A, b, _ = system
    z0 = potential.to_dual(start)
    fixed, fixed_potential, fixed_z0 = lax.stop_gradient((system, potential, z0))
    z = _search(fixed, fixed_potential, fixed_z0)
    w, duals = fixed_potential.to_primal(z), fixed.A.times(z - fixed_z0)
    solve = _linearised(fixed, fixed_potential, z)
    # The potential's own parameters move w at a fixed z, and z is left to fix the rest.
    drift = potential.to_primal(z)
    pull = z0 + A.transposed(duals)
    move, _ = solve(pull, b - A.times(drift))
    dual_value = b @ duals + jnp.sum(
        potential.conjugate(z0) - potential.conjugate(z + first_tangent_only(pull))
    )
    value = jnp.sum(w * (z - z0) - potential.conjugate(z) + potential.conjugate(z0))
    gap = _gap(*lax.stop_gradient((system, potential, z, value)), solve)
    value = lax.stop_gradient(value) + first_tangent_only(dual_value)
    return w + first_tangent_only(drift + move), value, gap


def _gap(system: System, potential: Potential, z: Array, value: Array, solve: NewtonSolve) -> Array:
    """One more Newton step is feasible, and its duality gap is its divergence from w."""
    w = potential.to_primal(z)
    repair, _ = solve(jnp.zeros_like(z), system.b - system.A.times(w))
    # The divergence taken both ways bounds it, and does not cancel.
    bound = repair * (potential.to_dual(w + repair) - z)
    # An entry that the step takes out of the domain is on its way to the edge.
    bound = jnp.where(jnp.isfinite(bound), bound, jnp.abs(repair * z))
    excess = jnp.sum(jnp.where(jnp.abs(repair) > 4 * epsilon(w) * jnp.max(jnp.abs(w)), bound, 0))
    return jnp.maximum(safe_divide(excess, jnp.maximum(value, excess)), _misfit(system, w))
