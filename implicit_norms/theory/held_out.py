"""The risk of ridge, early stopping and the interpolant, estimated from the rows alone."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import (
    as_float,
    epsilon,
    precise,
    safe_norm,
    safe_power,
    working_dtype,
)
from implicit_norms.core.checks import namespace, require
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import as_targets, gathered, gathered_rows
from implicit_norms.core.types import ArrayLike, DType, Inputs
from implicit_norms.geometry.bases import conditioned_bases
from implicit_norms.geometry.preconditioners import (
    Preconditioner,
    PreconditionerLike,
    as_preconditioner,
    require_fits,
)
from implicit_norms.linalg.lanes import where_needed
from implicit_norms.linalg.rank import warn_if_ill_conditioned
from implicit_norms.linalg.svd import svd
from implicit_norms.solutions.intercepts import with_constant, without_constant
from implicit_norms.solutions.rows import symmetric_product
from implicit_norms.theory.folds import Modes, descent_residuals, modes_of, ridge_residuals

# U, the eigenvalues of X P X', and the condition number to warn of.
_Factors = tuple[Array, Array, Array]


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
    rows, columns = gathered_rows(X)
    targets = as_targets(gathered(y), len(rows))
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
        array = as_float(given, name)
        values = namespace(array).asarray(array)
        valid = (values > 0 if kind == "positive" else values >= 0) & (values < jnp.inf)
        if name == "steps":
            valid &= namespace(array).floor(values) == values
        require(valid, f"{name} must be finite and {kind}.")
        if array.size == 0:
            raise ValueError(f"{name} is empty.")
        return jnp.where(valid, array, jnp.nan).astype(dtype)

    if rate is None or steps is None:
        return (checked(0.0 if ridge is None else ridge, "ridge", "zero or more"),)
    return checked(rate, "learning_rate", "positive"), checked(steps, "steps", "whole, from 0")


@jit(static_argnames="intercept")
@precise
def _curve(
    rows: Array, targets: Array, P: Preconditioner, settings: tuple[Array, ...], intercept: bool
) -> tuple[LeaveOneOut, Array]:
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
    accurate = eigenvalues[0] * least_spare > epsilon(rows) ** 0.4 * eigenvalues[-1]
    return where_needed(~accurate, _by_svd, (U, eigenvalues, jnp.ones((), rows.dtype)), rows, P)


def _by_svd(rows: Array, P: Preconditioner) -> _Factors:
    (basis, _, kept), condition = conditioned_bases(rows, P)
    U, singular, _ = svd(rows @ basis)
    # Multiplying by the mask lets NaN show.
    mask = (jnp.arange(len(kept)) < jnp.sum(kept)).astype(rows.dtype)
    return U * mask[None, :], singular**2 * mask, condition
