"""Finite features for the NTK of an infinitely wide network."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from implicit_norms.core.memory import choose_batch_size, require_memory
from implicit_norms.models.network import as_inputs, map_blocks, widen


@functools.partial(jax.jit, static_argnums=(0, 1))
def _kernel(kernel_fn: Any, size: int, x: jax.Array, x_train: jax.Array) -> jax.Array:
    def rows(block: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            kernel = kernel_fn(block, x_train, "ntk")
        if kernel.ndim != 2:
            raise ValueError(
                f"kernel_fn returned shape {kernel.shape}, with spatial axes left. End the "
                "network with stax.Flatten() or stax.GlobalAvgPool(), then stax.Dense."
            )
        return kernel

    return map_blocks(rows, x, size)


def _as_floats(x: Any, name: str) -> jax.Array:
    return widen(as_inputs(jnp.asarray(x), name) * 1.0)


def _features(
    kernel_fn: Any, size: int, x_train: jax.Array, vectors: jax.Array, scales: jax.Array, x: Any
) -> jax.Array:
    x = _as_floats(x, "x")
    if x.shape[1:] != x_train.shape[1:]:
        raise ValueError(
            f"x has shape {x.shape}, but the training examples each have shape "
            f"{x_train.shape[1:]}. Keep the leading example axis, even for one example."
        )
    # Multiplying out K^(-1/2) first would lose a factor sqrt(condition number) of accuracy.
    coordinates = jnp.matmul(_kernel(kernel_fn, size, x, x_train), vectors, precision="highest")
    return jnp.matmul(coordinates * scales[None], vectors.T, precision="highest")


def analytic_features(
    kernel_fn: Callable[..., Any], x_train: Any, *, batch_size: int | None = None
) -> Callable[[Any], jax.Array]:
    """Returns the feature map φ(x) = Θ(x, X) Θ(X, X)^(-1/2) of an infinite-width NTK Θ.

    φ(x) φ(X)' = Θ(x, X) for any x, so gradient descent on these features is kernel gradient
    descent. The root is the symmetric one, and a pseudo-inverse where Θ(X, X) is singular.
    Any rotation of φ has the same kernel: Adam, Adagrad and other coordinate-wise optimizers
    depend on that choice, and do not here behave as they would on a wide network's parameters.

    Args:
      kernel_fn: from `stax.serial`; it is called as `kernel_fn(x1, x2, "ntk")`.
      x_train: the n training inputs X, with a leading example axis.
      batch_size: rows of the kernel computed at a time. The default allows for pooling layers,
        which need the covariance of every pair of pixels.

    Returns:
      A function from m inputs to an (m, n) array. It is a pytree, so it passes through jit.

    Example:
      >>> import jax.numpy as jnp
      >>> from implicit_norms import ntk
      >>> stax = ntk.stax
      >>> _, _, kernel_fn = stax.serial(stax.Dense(1), stax.Erf(), stax.Dense(1))
      >>> x = jnp.array([[1.0, 0.0], [1.0, 2.0], [1.0, 2.0]])
      >>> features = ntk.analytic_features(kernel_fn, x)(x)
      >>> bool(jnp.allclose(features @ features.T, kernel_fn(x, None, "ntk"), atol=1e-5))
      True
    """
    x_train = _as_floats(x_train, "x_train")
    if x_train.ndim < 2:
        raise ValueError(f"x_train must be (examples, features, ...), got {x_train.shape}.")
    n, itemsize = len(x_train), x_train.dtype.itemsize
    require_memory(
        4 * n * n * itemsize,
        f"The eigendecomposition of a {n:,} x {n:,} kernel",
        "Build the map from a subset of the training inputs, which approximates the kernel.",
    )
    pixels = x_train[0].size // x_train.shape[-1]
    size = choose_batch_size(batch_size, max(n, 256), 8 * n * pixels**2 * itemsize)
    values, vectors = jnp.linalg.eigh(_kernel(kernel_fn, size, x_train, x_train))
    # A negative eigenvalue can only be rounding, so it shows how large rounding is.
    noise = jnp.maximum(4 * jnp.finfo(values.dtype).eps * values[-1], -2 * values[0])
    kept = values > noise
    scales = jnp.where(kept, jax.lax.rsqrt(jnp.where(kept, values, 1)), 0)
    return jax.tree_util.Partial(
        functools.partial(_features, kernel_fn, size), x_train, vectors, scales
    )
