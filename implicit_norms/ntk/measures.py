"""How hard a task is for a kernel, and how far training has moved a model."""

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import as_float, epsilon, precise, safe_norm
from implicit_norms.core.checks import require, require_finite, require_nonnegative
from implicit_norms.core.flatten import ravel
from implicit_norms.core.types import ArrayLike, Inputs, Params, ScalarLike
from implicit_norms.models.network import ApplyFn, as_inputs, checked_outputs, trainable_part


@precise
def misspecification(kernel: ArrayLike, y: ArrayLike, *, damping: ScalarLike = 0.0) -> jax.Array:
    """Measures how hard a kernel K finds the targets y.

    Undamped, it is the norm of the smallest function of the kernel that fits y, over sqrt(n).
    Targets that are noisy, or that the kernel finds hard, make it large. A kernel that is
    singular to rounding is an error (NaN under a trace) unless it is damped.

    Args:
      kernel: K, of shape (n, n), shared by all outputs; or (n * outputs, n * outputs), in the
        order of `empirical_kernel`.
      y: targets, of shape (n,) or (n, outputs).
      damping: added to each eigenvalue of K.

    Returns:
      The scalar sqrt(y'(K + damping I)⁻¹y / n).

    Reference: Amari et al. (2021), slide "Misspecification ≈ Label Noise".

    Example:
      >>> from implicit_norms import ntk
      >>> float(ntk.misspecification([[4.0, 0.0], [0.0, 1.0]], [2.0, 1.0]))
      1.0
    """
    K, y = as_float(kernel, "kernel"), as_float(y, "y")
    if y.ndim not in (1, 2) or not y.size or K.shape not in ((len(y),) * 2, (y.size,) * 2):
        raise ValueError(
            f"kernel must be square, with a row for each example or each entry of y; it is "
            f"{K.shape} and y is {y.shape}."
        )
    require_finite(K, "kernel")
    require_finite(y, "y")
    require_nonnegative(damping, "damping")
    K = K + damping * jnp.eye(len(K), dtype=K.dtype)
    values = jnp.linalg.eigvalsh(jax.lax.stop_gradient(K))
    definite = values[0] > 4 * epsilon(K) * values[-1]
    require(
        definite,
        f"The kernel is indefinite, or singular in {K.dtype}. Pass damping > 0, drop repeated "
        "examples, or use float64.",
    )
    root = jnp.linalg.cholesky(K)
    whitened = jax.scipy.linalg.solve_triangular(root, y.reshape(len(K), -1), lower=True)
    return jnp.where(definite, safe_norm(whitened) / len(y) ** 0.5, jnp.nan)


def parameter_distance(params: Params, origin: Params) -> jax.Array:
    """Returns the scalar |θ - θ0|, over all floating leaves of two pytrees of the same shape.

    Example:
      >>> import jax.numpy as jnp
      >>> from implicit_norms import ntk
      >>> float(ntk.parameter_distance({"w": jnp.array([3.0, 5.0])}, {"w": jnp.array([0.0, 1.0])}))
      5.0
    """
    trees = [trainable_part(tree) for tree in (params, origin)]
    shapes = [[(p, leaf.shape) for p, leaf in jax.tree.leaves_with_path(tree)] for tree in trees]
    if shapes[0] != shapes[1]:
        raise ValueError("params and origin must have the same leaves, with the same shapes.")
    return safe_norm(ravel(trees[0])[0] - ravel(trees[1])[0])


@precise
def function_distance(apply_fn: ApplyFn, params: Params, origin: Params, x: Inputs) -> jax.Array:
    """Measures how far a model's outputs have moved from those at `origin`.

    Gradient descent keeps `parameter_distance` small, and natural gradient keeps this small.
    Pass unlabeled or test inputs as x: on the training inputs, all interpolants agree.

    Returns:
      The scalar sqrt(mean over x of |f(θ, x) - f(θ0, x)|²).

    Reference: Amari et al. (2021), slide "Implicit Bias of Natural Gradient Descent".

    Example:
      >>> import jax.numpy as jnp
      >>> from implicit_norms import ntk
      >>> x = jnp.array([[2.0, 0.0], [-2.0, 0.0]])
      >>> round(float(ntk.function_distance(lambda w, x: x @ w, jnp.ones(2), jnp.zeros(2), x)), 4)
      2.0
    """
    x = as_inputs(x)
    change = checked_outputs(apply_fn(params, x), x) - checked_outputs(apply_fn(origin, x), x)
    return safe_norm(as_float(change, "The outputs")) / len(change) ** 0.5
