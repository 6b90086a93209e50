"""The held-out residuals of all n leave-one-out folds, from the eigenvectors of K = X P X'/n.

Ridge has a closed form. A fold's ridge residual over λ is the resolvent of that fold's own
Hessian, so a contour integral over complex λ gives any function of it, such as k steps of descent.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, precise, safe_divide
from implicit_norms.core.compiler import jit
from implicit_norms.linalg.eigen import first_tangent_only


class Modes(NamedTuple):
    """K = U diag(eigenvalues) U', with zero columns and eigenvalues beyond the rank.

    Attributes:
        constant: the unit vector that an intercept fits; zero without one.
        spare: 1 less each row's leverage. It is exactly 0 where the other rows do not span a row.
        moved: K U, as a function of X and P, if the result needs derivatives in those.
    """

    U: Array
    eigenvalues: Array
    constant: Array
    spare: Array
    moved: Array | None = None

    def beyond(self, columns: Array) -> Array:
        """The part of each column that no weights fit."""
        centred = columns - self.constant[:, None] * (self.constant @ columns)[None, :]
        return jnp.where(self.spare[:, None] > 0, centred - self.U @ (self.U.T @ centred), 0)


def modes_of(U: Array, eigenvalues: Array, constant: Array) -> Modes:
    spare = 1 - constant**2 - jnp.sum(U**2, axis=1)
    complete = jnp.sum(eigenvalues > 0) + jnp.any(constant != 0) >= len(U)
    spanned = ~complete & (spare > epsilon(U) ** 0.75)
    return Modes(U, eigenvalues, constant, jnp.where(spanned, spare, 0))


def _times(real: Array, other: Array) -> Array:
    """A real matrix times an array that may be complex, at half the cost of a complex product."""
    if not jnp.iscomplexobj(other):
        return jnp.tensordot(real, other, 1)
    return lax.complex(_times(real, other.real), _times(real, other.imag))


def _changes(modes: Modes, moved: Array, Y: Array, ridge: Array, gains: Array) -> tuple[Array, ...]:
    """Terms that are linear in `moved`, with the derivatives of both parts of a residual."""
    inside, outside = modes.U.T @ moved, modes.beyond(moved)
    leftover, along = moved.T @ modes.beyond(Y), modes.U.T @ Y
    spanned = modes.spare > 0

    @jax.checkpoint
    def change(setting: tuple[Array, Array]) -> tuple[Array, Array]:
        ridge, gains = setting
        damped, fitted = modes.U * gains[None, :], gains[:, None] * along
        response = jnp.where(spanned, ridge, 1)[:, None] * _times(inside, damped.T).T + outside
        returned = jnp.where(spanned, 1, safe_divide(1, ridge))[:, None] * (damped @ leftover)
        return -response @ fitted - returned, -jnp.sum((response + outside) * damped, axis=1)

    top, bottom = lax.map(change, (ridge, gains.T))
    return top.transpose(1, 0, 2), bottom.T


@jit
@precise
def ridge_residuals(modes: Modes, Y: Array, ridge: Array) -> Array:
    """(S Y)ᵢ / Sᵢᵢ for S = λ(K + λ)⁻¹, or its limit at λ = 0. The shape is (ridges, n, outputs)."""
    U, eigenvalues, constant, spare, moved = modes
    Y = Y - constant[:, None] * (constant @ Y)[None, :]
    kept = eigenvalues[:, None] != 0
    gains = jnp.where(kept, 1 / jnp.where(kept, eigenvalues[:, None] + ridge[None, :], 1), 0)
    # Where nothing is spare, both parts are multiples of λ, which cancels.
    scale = jnp.where(spare[:, None] > 0, ridge[None, :], 1)
    top = scale[..., None] * _times(U, gains[..., None] * (U.T @ Y)[:, None, :])
    top += modes.beyond(Y)[:, None, :]
    bottom = scale * _times(U**2, gains) + spare[:, None]
    if moved is not None:
        changes = _changes(modes, moved, *lax.stop_gradient((Y, ridge, gains)))
        top, bottom = top + first_tangent_only(changes[0]), bottom + first_tangent_only(changes[1])
    return (top / bottom[..., None]).transpose(1, 0, 2)


def _contour(steps: Array, reach: Array) -> tuple[Array, Array]:
    """Points z - 1 and weights with Re Σ weight / (z - x) = x ** steps, for -reach <= x <= 1.

    Few steps take the trapezoid rule on a circle. Many take it on two Talbot contours in log ±z,
    with the constants of Trefethen, Weideman and Schmelzer (2006). Conjugate points are left out.
    """
    eps, dtype = epsilon(steps), jnp.result_type(steps.dtype, np.complex64)
    count, few = (28, 16) if eps < 1e-10 else (14, 8)
    turns = np.exp(1j * np.pi * (np.arange(count) + 0.5) / count).astype(dtype)
    circle = (reach * eps ** (-1 / (2 * count + few))).astype(dtype) * turns
    around = jnp.exp((jnp.minimum(steps, few) + 1).astype(dtype) * jnp.log(circle)) / count

    angles = 2 * np.pi * (np.arange(count // 2) + 0.5) / count
    cotangent = 1 / np.tan(0.6407 * angles)
    path = count * (0.5017 * angles * cotangent - 0.6122 + 0.2645j * angles)
    slope = 0.5017 * (cotangent - 0.6407 * angles * (1 + cotangent**2)) + 0.2645j
    many = jnp.maximum(steps, few)
    logs = path.astype(dtype) / many.astype(dtype)
    right = (-2j * slope * np.exp(path)).astype(dtype) * jnp.exp(logs) / many.astype(dtype)
    mirrored = jnp.where(steps % 2 == 0, -1, 1) * reach ** (many + 1)
    points = jnp.concatenate([jnp.expm1(logs), -reach.astype(dtype) * jnp.exp(logs) - 1])
    weights = jnp.concatenate([right, mirrored.astype(dtype) * right])
    return jnp.where(steps < few, circle - 1, points), jnp.where(steps < few, around, weights)


@jit
@precise
def descent_residuals(modes: Modes, Y: Array, rates: Array, steps: Array) -> Array:
    """After each number of steps, at its own rate. The shape is (settings, n, outputs)."""

    def residuals(setting: tuple[Array, Array]) -> Array:
        rate, steps = setting
        reach = jnp.maximum(lax.stop_gradient(rate) * jnp.max(modes.eigenvalues) - 1, 1)
        points, weights = _contour(steps, reach)
        held_out = ridge_residuals(modes, Y, points / rate.astype(points.dtype))
        return jnp.tensordot(weights / points, held_out, 1).real

    return lax.map(residuals, (rates, lax.stop_gradient(steps)))
