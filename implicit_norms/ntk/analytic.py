"""Finite features for the NTK of an infinitely wide network.

Such a network has a kernel but no finite Jacobian. Training only ever combines the kernel's columns
at the n training inputs, though, so n features are enough. The kernel is decomposed once, and each
later call computes its rows for the new inputs, a block at a time.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import precise, safe_divide, safe_norm, safe_power
from implicit_norms.core.checks import require
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import widen
from implicit_norms.core.memory import choose_batch_size, require_memory
from implicit_norms.core.types import ArrayLike
from implicit_norms.linalg.eigen import in_eigenbasis, tangent_only
from implicit_norms.linalg.rank import eigen_floor
from implicit_norms.models.network import as_inputs, count_examples, map_blocks
from implicit_norms.tracing.functions import Staged

KernelFn: TypeAlias = Callable[[jax.Array, jax.Array, str], jax.Array]


@jit(static_argnums=1)
def _in_blocks(rows: Staged, size: int, x: jax.Array) -> jax.Array:
    return map_blocks(rows, x, size)


@precise
def _kernel(kernel_fn: KernelFn, size: int, x: jax.Array, x_train: jax.Array) -> jax.Array:
    """Θ(x, x_train), shape (m, n), computed `size` rows at a time."""

    def rows(block: jax.Array) -> jax.Array:
        kernel = kernel_fn(block, x_train, "ntk")
        if kernel.ndim != 2:
            raise ValueError(
                f"kernel_fn returned shape {kernel.shape}, with spatial axes left. End the "
                "network with stax.Flatten() or stax.GlobalAvgPool(), then stax.Dense."
            )
        return kernel

    size = min(size, count_examples(x))
    return _in_blocks(Staged(rows, jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype)), size, x)


def _as_floats(x: ArrayLike, name: str) -> jax.Array:
    return widen(as_inputs(jnp.asarray(x), name) * 1.0)


def _features(
    kernel_fn: KernelFn,
    size: int,
    x_train: jax.Array,
    vectors: jax.Array,
    scales: jax.Array,
    given: ArrayLike,
) -> jax.Array:
    """φ of the `given` inputs. `analytic_features` binds all the other arguments."""
    x = _as_floats(given, "x")
    if x.shape[1:] != x_train.shape[1:]:
        raise ValueError(
            f"x has shape {x.shape}, but the training examples each have shape "
            f"{x_train.shape[1:]}. Keep the leading example axis, even for one example."
        )
    # Multiplying out K^(-1/2) first would lose a factor sqrt(condition number) of accuracy.
    coordinates = jnp.matmul(_kernel(kernel_fn, size, x, x_train), vectors, precision="highest")
    return jnp.matmul(coordinates * scales[None], vectors.T, precision="highest")


@jit
@precise
def _inverse_root(kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
    """V and s with V diag(s) V' = K^(-1/2) on its range. V carries that product's derivative."""
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(kernel))
    # A negative eigenvalue can only be rounding, so it shows how large rounding is.
    noise = jnp.maximum(eigen_floor(values[-1]), -2 * values[0])
    values = jnp.where(values > noise, values, 0)
    scales = safe_power(values, -0.5)
    root = in_eigenbasis(lambda x: safe_power(x, -0.5), values, vectors.T @ kernel @ vectors)
    # A symmetric change A in V moves the product by A s + s A.
    change = safe_divide(root, scales[:, None] + scales[None, :])
    return vectors + tangent_only(vectors @ change), scales


def _count_distinct(x: jax.Array) -> jax.Array:
    """The number of distinct nonzero examples, told apart by their lengths and one projection."""
    rows = jax.lax.stop_gradient(x).reshape(len(x), -1)
    lengths = safe_norm(rows, axis=1)
    marks = jnp.sum(rows * jnp.cos(jnp.arange(rows.shape[1], dtype=x.dtype))[None, :], axis=1)
    same = (marks[:, None] == marks[None, :]) & (lengths[:, None] == lengths[None, :])
    return jnp.sum(~jnp.any(jnp.tril(same, -1), axis=1) & (lengths > 0))


def analytic_features(
    kernel_fn: KernelFn, x_train: ArrayLike, *, batch_size: int | None = None
) -> Callable[[ArrayLike], jax.Array]:
    """Builds features on which a linear model behaves as an infinitely wide network.

    They are φ(x) = Θ(x, X) Θ(X, X)^(-1/2), for the network's neural tangent kernel (NTK) Θ.

    φ(x) φ(X)' = Θ(x, X) for any x, so gradient descent on these features is kernel gradient
    descent. The root is the symmetric one, and a pseudo-inverse where Θ(X, X) is singular,
    with a `PrecisionWarning` unless repeated examples explain that.
    Any rotation of φ has the same kernel: Adam, Adagrad and other coordinate-wise optimizers
    depend on that choice, and do not here behave as they would on a wide network's parameters.

    It has first derivatives in x and in the training inputs, also where eigenvalues repeat.

    Args:
      kernel_fn: from `stax.serial`; it is called as `kernel_fn(x1, x2, "ntk")`.
      x_train: the n training inputs X, with a leading example axis.
      batch_size: rows of the kernel computed at a time. The default allows for pooling layers,
        which need the covariance of every pair of pixels.

    Returns:
      A function from m inputs to an (m, n) array. It is a pytree, so it passes through jit.

    Reference: Jacot et al. (2018), Neural Tangent Kernel: Convergence and Generalization in Neural
    Networks.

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
    vectors, scales = _inverse_root(_kernel(kernel_fn, size, x_train, x_train))
    require(
        jnp.sum(scales > 0) >= _count_distinct(x_train),
        f"In {scales.dtype} the kernel has fewer eigenvalues above rounding than there are "
        "distinct examples, so these features cannot fit all targets. Unless the kernel has low "
        "rank in truth, scale the inputs to about unit length, or use float64.",
        fatal=False,
    )
    return jax.tree_util.Partial(
        functools.partial(_features, kernel_fn, size), x_train, vectors, scales
    )
