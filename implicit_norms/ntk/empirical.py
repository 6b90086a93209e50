"""Features and kernel of a finite network, and measures of a task and of how far training went.

neural-tangents does the differentiation. This module gives it a snapshot of the model, reduced to
its trainable leaves, and feeds it blocks of examples so that the working memory stays bounded.
Sizes are checked before anything is allocated.
"""

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import as_float, precise, safe_norm
from implicit_norms.core.checks import require, require_finite, require_nonnegative
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import ravel
from implicit_norms.core.memory import choose_batch_size, require_memory
from implicit_norms.core.types import ArrayLike, Inputs, Params, ScalarLike
from implicit_norms.linalg.rank import eigen_floor
from implicit_norms.models import network
from implicit_norms.models.jacobian import ExampleWise, dense_jacobian
from implicit_norms.models.network import ApplyFn, Model, Trainable
from implicit_norms.ntk.loader import load


def empirical_features(
    apply_fn: ApplyFn,
    params: Params,
    x: Inputs,
    *,
    trainable: Trainable = None,
    batch_size: int | None = None,
) -> jax.Array:
    """Returns the Jacobian J = df(θ, x)/dθ: the features of the linearised network.

    Row `i * outputs + j` is the gradient of output j on example i, so the rows match
    `apply_fn(params, x).ravel()`. Columns follow `jax.flatten_util.ravel_pytree` of the
    trainable leaves. Half-precision parameters give float32 features.

    Flax's running statistics and the settings of an Equinox module get no columns. Any other Python
    float is trained, as by Optax. Products have the highest matmul precision.

    Args:
      apply_fn: `apply_fn(params, x)` returns an array with a leading example axis. Examples that
        interact are refused, so put batch normalisation and dropout in evaluation mode.
      params: any pytree.
      x: an array or a pytree of arrays, with a leading example axis.
      trainable: booleans shaped like `params` or its upper levels, or a function from `params`
        to those. Frozen leaves, and leaves that are not floating arrays, get no columns.
      batch_size: examples differentiated at a time. By default, about 128 MB of Jacobian.

    Returns:
      An array of shape (examples * outputs, trainable parameters).

    Raises:
      MemoryError: before allocating, if the result cannot fit on the device.

    Reference: Jacot et al. (2018), Neural Tangent Kernel: Convergence and Generalization in Neural
    Networks.

    Example:
      >>> import jax, jax.numpy as jnp
      >>> from implicit_norms import ntk
      >>> stax = ntk.stax
      >>> init, apply, _ = stax.serial(stax.Dense(8), stax.Erf(), stax.Dense(2))
      >>> _, params = init(jax.random.key(0), (-1, 3))
      >>> ntk.empirical_features(apply, params, jnp.ones((5, 3))).shape
      (10, 40)
    """
    x = network.as_inputs(x)
    model = ExampleWise(Model(apply_fn, params, trainable), x)
    leaves = model.leaves
    examples, outputs = network.count_examples(x), model.count_outputs(x)
    columns = network.count_entries(leaves)
    example_bytes = outputs * columns * jnp.result_type(*leaves).itemsize
    require_memory(
        examples * example_bytes,
        f"The {examples * outputs:,} x {columns:,} matrix of NTK features",
        "ntk.empirical_kernel and jacobian_span work without storing it.",
    )
    return _features(model, x, choose_batch_size(batch_size, examples, example_bytes))


@jit(static_argnums=2)
def _features(model: ExampleWise, x: Inputs, size: int) -> jax.Array:
    return dense_jacobian(load().linearize(model, model.leaves), model.leaves, x, size)


def empirical_kernel(
    apply_fn: ApplyFn,
    params: Params,
    x1: Inputs,
    x2: Inputs | None = None,
    *,
    trainable: Trainable = None,
    batch_size: int | None = None,
) -> jax.Array:
    """Computes a network's empirical neural tangent kernel (NTK), J(x1) J(x2)'.

    It is the Gram matrix of `empirical_features`. neural-tangents computes it block by block, so
    only two batches of the Jacobian exist at a time. Rows, columns and arguments are as in
    `empirical_features`; `x2=None` means `x1`.

    Returns:
      An array of shape (examples1 * outputs, examples2 * outputs).

    Reference: Novak et al. (2020), Neural Tangents: Fast and Easy Infinite Neural Networks in
    Python.

    Example:
      >>> import jax.numpy as jnp
      >>> from implicit_norms import ntk
      >>> x = jnp.array([[1.0, 0.0], [1.0, 2.0]])
      >>> print(ntk.empirical_kernel(lambda w, x: x @ w, jnp.zeros(2), x))
      [[1. 1.]
       [1. 5.]]
    """
    symmetric = x2 is None
    x1 = network.as_inputs(x1, "x1")
    x2 = x1 if symmetric else network.as_inputs(x2, "x2")
    shapes = [[leaf.shape[1:] for leaf in jax.tree.leaves(x)] for x in (x1, x2)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"Examples of x1 have shapes {shapes[0]}, but those of x2 {shapes[1]}.")
    model = ExampleWise(Model(apply_fn, params, trainable), x1)
    leaves = model.leaves
    n1, n2 = network.count_examples(x1), network.count_examples(x2)
    outputs = model.count_outputs(x1)
    itemsize = jnp.result_type(*leaves).itemsize
    require_memory(
        n1 * n2 * outputs**2 * itemsize,
        f"The {n1 * outputs:,} x {n2 * outputs:,} kernel",
        "Use fewer examples or outputs; jax.vjp followed by jax.jvp multiplies by it implicitly.",
    )
    example_bytes = outputs * network.count_entries(leaves) * itemsize
    kernel = _kernel(model, x1, x2, choose_batch_size(batch_size, max(n1, n2), example_bytes))
    return (kernel + kernel.T) / 2 if symmetric else kernel


@jit(static_argnums=3)
@precise
def _kernel(model: ExampleWise, x1: Inputs, x2: Inputs, size: int) -> jax.Array:
    """Assembled from blocks of `size` by `size` examples, with each example's outputs adjacent."""

    def between(a: Inputs, b: Inputs) -> jax.Array:
        # neural-tangents gets row numbers, because it reads tuples of inputs as parallel networks.
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts), a, b)
        index = jnp.arange(network.count_examples(both))
        ntk_fn = load().empirical_ntk_fn(
            lambda leaves, at: model(leaves, jax.tree.map(lambda leaf: leaf[at], both)),
            trace_axes=(),
            vmap_axes=0,
        )
        first = network.count_examples(a)
        return ntk_fn(index[:first], index[first:], model.leaves)

    def rows(a: Inputs) -> jax.Array:
        return network.map_blocks(lambda b: between(a, b).swapaxes(0, 1), x2, size).swapaxes(0, 1)

    blocks = network.map_blocks(rows, x1, size)
    n1, n2, outputs, _ = blocks.shape
    return blocks.swapaxes(1, 2).reshape(n1 * outputs, n2 * outputs)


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
    definite = values[0] > eigen_floor(values[-1])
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
    trees = [network.trainable_part(tree) for tree in (params, origin)]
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
    x = network.as_inputs(x)
    after, before = (network.checked_outputs(apply_fn(w, x), x) for w in (params, origin))
    return safe_norm(as_float(after - before, "The outputs")) / len(after) ** 0.5
