"""The risk of ridge, early stopping and the interpolant, estimated from the rows alone.

Leaving each row out in turn would take n fits. Here all n residuals come from one decomposition of
K = X P X'/n, held as `Modes`.

Ridge has a closed form, `ridge_residuals`. Early stopping has none, since each fold has
eigenvectors of its own. But a fold's ridge residual over λ is the resolvent of that fold's Hessian,
so a contour integral over complex λ gives any function of it, such as k steps of descent.
`descent_residuals` is therefore a weighted sum of a few dozen ridge residuals at most.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from implicit_norms.core.arrays import (
    epsilon,
    precise,
    safe_divide,
    safe_norm,
    safe_power,
    where_needed,
    working_dtype,
)
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import gathered_data
from implicit_norms.core.types import ArrayLike, DType, Inputs
from implicit_norms.geometry.bases import conditioned_bases
from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.geometry.preconditioners import (
    PreconditionerLike,
    as_preconditioner,
    require_fits,
)
from implicit_norms.linalg.eigen import first_tangent_only
from implicit_norms.linalg.rank import svd, warn_if_ill_conditioned
from implicit_norms.solutions.equations import with_constant, without_constant
from implicit_norms.solutions.solvers.rows import symmetric_product
from implicit_norms.theory.population import finite_setting

# U, the eigenvalues of X P X', and the condition number to warn of.
_Factors = tuple[Array, Array, Array]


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
    """From U (n, m), its eigenvalues (m,) and the intercept's vector (n,)."""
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
    """(S Y)ᵢ / Sᵢᵢ for S = λ(K + λ)⁻¹, or its limit at λ = 0. The shape is (ridges, n, outputs).

    Y is (n, outputs). `ridge` is a vector, which may be complex.
    """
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


class LeaveOneOut(NamedTuple):
    """What `leave_one_out` returns.

    Where `ridge`, `learning_rate` or `steps` is an array, its shape gives each field's leading
    axes.

    Attributes:
        risk: the mean over the rows of the squared residual, summed over outputs.
        standard_error: the standard error of this mean, as if the n errors were independent.
        residuals: each target minus its prediction from the other rows, shaped like y.
    """

    risk: Array
    standard_error: Array
    residuals: Array


@precise
def leave_one_out(
    X: Inputs,
    y: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    ridge: ArrayLike | None = None,
    learning_rate: ArrayLike | None = None,
    steps: ArrayLike | None = None,
    intercept: bool = False,
) -> LeaveOneOut:
    """The exact leave-one-out error of `min_norm_solution`, `ridge_solution` or `pgd_iterate`.

    With S = λ(X P X'/n + λ)⁻¹, ridge's residual on row i is (S y)ᵢ / Sᵢᵢ, and the interpolant's is
    its limit at λ = 0. A whole curve costs one decomposition, and a million steps cost no more than
    ten. Each fit to n - 1 rows keeps the factor 1/n in its loss. The risk includes the noise.

    It is noisy for the interpolant, and too low if P was fitted to these same targets.

    An inverse covariance of these rows biases it too. The standard error assumes that the n errors
    are independent, which the interpolant's are far from, so distrust small differences. The lowest
    point of a curve is a little optimistic. For early stopping, it is accurate at any step size at
    which descent on all the rows converges.

    Args:
        X: shape (n, d), or a pytree with a leading example axis. Any rank will do.
        y: shape (n,) or (n, k).
        preconditioner: P.
        ridge: λ in |Xw - y|²/2n + λ w'P⁻¹w/2; a number or an array.
        learning_rate, steps: stop PGD early instead; the two broadcast.
        intercept: whether each fold also fits an unpenalised intercept, by centring its rows.

    Returns:
        A `LeaveOneOut`, with scalar `.risk` and `.standard_error`, and `.residuals` shaped like y.
        An array of settings adds leading axes. All have first derivatives in X, y, P, `ridge` and
        `learning_rate`. Under a trace, bad input gives NaN.

    Reference: Rifkin and Lippert (2007), Notes on Regularized Least Squares, for ridge.

    >>> from implicit_norms import theory
    >>> found = theory.leave_one_out([[1.0], [1.0]], [1.0, 3.0], ridge=[0.0, 0.5])
    >>> found.residuals.round(4).tolist(), found.risk.round(4).tolist()
    ([[-2.0, 2.0], [-0.5, 2.5]], [4.0, 3.25])
    """
    rows, targets, columns = gathered_data(X, y)
    if len(rows) < 2:
        raise ValueError("Leaving one row out needs two rows or more.")
    dtype, P = working_dtype(rows, targets), as_preconditioner(preconditioner)
    require_fits(P, columns)
    settings = _settings(dtype, ridge, learning_rate, steps)
    found, condition = _curve(rows.astype(dtype), targets.astype(dtype), P, settings, intercept)
    warn_if_ill_conditioned(condition, "The preconditioned rows of X")
    return found


def _settings(
    dtype: DType, ridge: ArrayLike | None, rate: ArrayLike | None, steps: ArrayLike | None
) -> tuple[Array, ...]:
    """The ridges, or the rates and the steps; NaN where a traced one is invalid."""
    if (rate is None) != (steps is None):
        raise ValueError("Early stopping needs both learning_rate and steps.")
    if ridge is not None and steps is not None:
        raise ValueError("Give ridge, or learning_rate and steps, not both.")
    if callable(rate):
        raise TypeError("The closed form needs a constant learning_rate, not a schedule.")

    def checked(given: ArrayLike, name: str, kind: str) -> Array:
        array = finite_setting(given, name, dtype, kind)
        if array.size == 0:
            raise ValueError(f"{name} is empty.")
        return array

    if rate is None or steps is None:
        return (checked(0.0 if ridge is None else ridge, "ridge", "zero or more"),)
    return checked(rate, "learning_rate", "positive"), checked(steps, "steps", "whole, from 0")


@jit(static_argnames="intercept")
@precise
def _curve(
    rows: Array, targets: Array, P: Preconditioner, settings: tuple[Array, ...], intercept: bool
) -> tuple[LeaveOneOut, Array]:
    """The result for every setting, and the condition number to warn of."""
    n, Y = len(rows), targets.reshape(len(rows), -1)
    modes, condition = _modes(rows, P, intercept)
    shape = jnp.broadcast_shapes(*(setting.shape for setting in settings))
    flat = [jnp.broadcast_to(setting, shape).ravel() for setting in settings]
    residuals = (ridge_residuals if len(flat) == 1 else descent_residuals)(modes, Y, *flat)
    errors = jnp.sum(residuals**2, axis=-1).reshape(*shape, n)
    risk = jnp.mean(errors, axis=-1)
    spread = safe_norm(errors - risk[..., None], axis=-1) / (n * (n - 1)) ** 0.5
    return LeaveOneOut(risk, spread, residuals.reshape(shape + targets.shape)), condition


def _modes(rows: Array, P: Preconditioner, intercept: bool) -> tuple[Modes, Array]:
    """The modes of K, with an intercept's direction taken out, and the condition to warn of."""
    n = len(rows)
    constant = jnp.full(n, intercept / n**0.5, rows.dtype)
    reduced = without_constant(rows - rows[:1], constant) if intercept else rows
    U, eigenvalues, condition = _decompose(*lax.stop_gradient((reduced, P)))
    moved = reduced @ P.matmul(reduced.T @ U) / n
    if intercept:
        U, moved = with_constant(U, constant), with_constant(moved, constant)
    return modes_of(U, eigenvalues / n, constant)._replace(moved=moved), condition


def _decompose(rows: Array, P: Preconditioner) -> _Factors:
    """From the smaller Gram matrix, which is several times quicker, unless that loses digits."""
    (n, d), factor = rows.shape, P.factor()
    if n <= d:
        gram = symmetric_product(rows, P.matmul(rows.T).T)
        eigenvalues, U = jnp.linalg.eigh(gram)
        least_spare = jnp.ones((), rows.dtype)
    elif factor is not None:
        whitened = factor.transposed(rows.T).T
        eigenvalues, V = jnp.linalg.eigh(whitened.T @ whitened)
        U = whitened @ (V * safe_power(eigenvalues, -0.5)[None, :])
        least_spare = jnp.maximum(1 - jnp.max(jnp.sum(U**2, axis=1)), 0)
    else:
        return _by_svd(rows, P)
    # A residual divides by a row's spare leverage, which magnifies the Gram matrix's rounding.
    accurate = eigenvalues[0] * least_spare > epsilon(rows) ** 0.4 * eigenvalues[-1]
    return where_needed(~accurate, _by_svd, (U, eigenvalues, jnp.ones((), rows.dtype)), rows, P)


def _by_svd(rows: Array, P: Preconditioner) -> _Factors:
    """The slower factors, from the rows themselves, which hold at any rank."""
    (basis, _, kept), condition = conditioned_bases(rows, P)
    U, singular, _ = svd(rows @ basis)
    # Multiplying by the mask lets NaN show.
    mask = (jnp.arange(len(kept)) < jnp.sum(kept)).astype(rows.dtype)
    return U * mask[None, :], singular**2 * mask, condition
