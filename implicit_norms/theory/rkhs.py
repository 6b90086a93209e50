"""Kernel regression with a damped natural gradient (Amari et al., 2021).

Preconditioning by (Σ + α)⁻¹ in a kernel's function space is plain gradient descent with another
kernel, which the unlabeled inputs determine. So both have the closed form of `pgd_iterate`, and any
number of steps costs one decomposition of an n x n matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import as_float, precise, working_dtype
from implicit_norms.core.checks import is_concrete, require, require_finite
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import as_targets, gathered
from implicit_norms.core.types import ArrayLike, ScalarLike
from implicit_norms.linalg.eigen import in_eigenbasis
from implicit_norms.solutions.least_squares import descent_filter
from implicit_norms.theory.population import nonnegative


class RKHSSchedule(NamedTuple):
    """What `rkhs_schedule` returns. Each field has the shape of its argument `n`.

    Attributes:
        damping: α, for the damped update.
        steps: when to stop the damped update.
        gd_steps: when to stop plain gradient descent.
    """

    damping: Array
    steps: Array
    gd_steps: Array


def rkhs_schedule(
    n: ArrayLike, *, smoothness: ScalarLike, capacity: ScalarLike, learning_rate: ScalarLike = 0.5
) -> RKHSSchedule:
    """Chooses the damping and the number of steps for `rkhs_regression`.

    They reach the best possible (minimax) rate, a risk of order n ** (-2rs / (2rs + 1)).

    α = n ** (-s / (2rs + 1)). The damped update stops after log(n) / 2η steps, and GD after
    1 / ηα. The theory fixes only the orders; these constants suit a kernel whose largest
    eigenvalue is near 1. The step counts are whole numbers, stored as floats.

    Args:
        n: the number of labelled examples; a number or an array.
        smoothness: r, the exponent for which the target is Lʳ h for a square-integrable h.
        capacity: s > 1, the decay of the kernel's eigenvalues: λⱼ ~ j ** -s.
        learning_rate: η.

    Returns:
        An `RKHSSchedule`, whose `.damping`, `.steps` and `.gd_steps` have the shape of `n`.

    Reference: Amari et al. (2021), slide "Fast Decay of Population Risk (continued)", whose α is
    the square of this one.

    >>> from implicit_norms import theory
    >>> schedule = theory.rkhs_schedule(8192, smoothness=0.5, capacity=2.0)
    >>> round(float(schedule.damping), 4), int(schedule.steps), int(schedule.gd_steps)
    (0.0025, 10, 813)
    """
    dtype = working_dtype(n, smoothness, capacity, learning_rate)
    n = nonnegative(n, "n", dtype, scalar=False)
    r, s = nonnegative(smoothness, "smoothness", dtype), nonnegative(capacity, "capacity", dtype)
    rate = nonnegative(learning_rate, "learning_rate", dtype)
    valid = (n >= 1) & (r > 0) & (s > 1) & (rate > 0)
    require(valid, "The rule needs n >= 1, smoothness > 0, capacity > 1 and learning_rate > 0.")
    n = jnp.where(valid, n, jnp.nan)
    damping = n ** (-s / (2 * r * s + 1))
    steps = jnp.maximum(jnp.ceil(jnp.log(n) / (2 * rate)), 1)
    return RKHSSchedule(damping, steps, jnp.ceil(1 / (rate * damping)))


@precise
def rkhs_regression(
    kernel: Callable[[Array, Array], ArrayLike],
    X: ArrayLike,
    y: ArrayLike,
    X_test: ArrayLike,
    *,
    steps: ArrayLike,
    learning_rate: ScalarLike = 0.5,
    unlabeled: ArrayLike | None = None,
    damping: ScalarLike | None = None,
) -> Array:
    """Kernel regression by damped natural gradient, computed in closed form.

    From f = 0, it takes `steps` updates f <- f - η (Σ + α)⁻¹ ∇L(f).

    L is the mean squared loss, and Σ the kernel's covariance operator on the `unlabeled` inputs.
    Without `unlabeled` and `damping` this is plain kernel GD. A step size at which the iteration
    diverges is an error, or NaN under a trace.

    Args:
        kernel: maps two batches of inputs to their Gram matrix. Given a neural-tangents
            `kernel_fn`, it uses that network's NTK.
        X, y: n labelled inputs, and targets of shape (n,) or (n, k).
        X_test: the m inputs to predict.
        steps: a whole number, or an array of them that all share one decomposition.
        learning_rate: η.
        unlabeled: inputs from the same distribution; the more the better.
        damping: α > 0, as from `rkhs_schedule`.

    Returns:
        The predictions on `X_test`, of shape steps.shape + (m,) + y.shape[1:].

    Reference: Amari et al. (2021), slide "RKHS Regression: Fast Decay of Population Risk".

    >>> import jax.numpy as jnp
    >>> from implicit_norms import theory
    >>> x = jnp.array([[1.0], [-1.0]])
    >>> theory.rkhs_regression(lambda a, b: a @ b.T, x, [2.0, -2.0], x[:1], steps=[0, 1],
    ...                        unlabeled=x, damping=1.0).round(3).tolist()
    [[0.0], [0.5]]
    """
    if (unlabeled is None) != (damping is None):
        raise ValueError("unlabeled and damping go together: give both, or neither for plain GD.")
    X, X_test = gathered((as_float(X, "X"), as_float(X_test, "X_test")))
    targets = as_targets(gathered(y), len(X))

    def gram(a: Array, b: Array) -> Array:
        result = kernel(a, b)
        matrix = as_float(getattr(result, "ntk", result), "The kernel")
        if matrix.shape != (len(a), len(b)):
            raise ValueError(f"kernel must return shape {(len(a), len(b))}, not {matrix.shape}.")
        require_finite(matrix, "The kernel")
        return matrix

    train, test = gram(X, X), gram(X_test, X)
    dtype = train.dtype
    if unlabeled is not None and damping is not None:
        pool = as_float(gathered(unlabeled), "unlabeled")
        alpha = nonnegative(damping, "damping", dtype)
        require(alpha > 0, "damping must be positive.")
        # By Woodbury's identity the update is plain GD with another kernel.
        shifted = gram(pool, pool) + len(pool) * alpha * jnp.eye(len(pool), dtype=dtype)
        lower = jnp.linalg.cholesky(shifted)
        require(
            jnp.isfinite(lower),
            f"The kernel is not positive definite, or damping is below its {dtype} rounding.",
        )
        left, right = (
            jax.scipy.linalg.solve_triangular(lower, gram(pool, x), lower=True) for x in (X_test, X)
        )
        train, test = (train - right.T @ right) / alpha, (test - left.T @ right) / alpha

    rate = nonnegative(learning_rate, "learning_rate", dtype)
    steps = lax.stop_gradient(nonnegative(steps, "steps", dtype, scalar=False))
    require(steps % 1 == 0, "steps must be whole numbers.")
    predictions, largest = _descend(train, test, targets.astype(dtype), rate, steps)
    stable = rate * largest < 2
    shown = f" {2 / float(largest):.3g}" if is_concrete(largest) and largest > 0 else " 2 / λmax"
    require(
        stable,
        f"The iteration diverges unless learning_rate is below{shown}. Lower it, or give more "
        "unlabeled inputs or more damping.",
    )
    return jnp.where(stable, predictions, jnp.nan)


@jit
@precise
def _descend(train: Array, test: Array, y: Array, rate: Array, steps: Array) -> tuple[Array, Array]:
    """The test predictions after each number of steps, and the largest curvature."""
    n = len(train)
    eigenvalues, U = jnp.linalg.eigh(lax.stop_gradient(train) / n)
    eigenvalues = jnp.maximum(eigenvalues, 0)
    hessian, gradient, readout = U.T @ train @ U / n, U.T @ y / n, test @ U

    @jax.checkpoint
    def predict(count: Array) -> Array:
        response = in_eigenbasis(lambda x: descent_filter(x, rate, count), eigenvalues, hessian)
        return jnp.where(count % 1 == 0, readout @ (response @ gradient), jnp.nan)

    predictions = lax.map(predict, steps.ravel())
    return predictions.reshape(steps.shape + predictions.shape[1:]), eigenvalues[-1]
