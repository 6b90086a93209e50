"""Features and kernel of a finite network at given parameters."""

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import precise
from implicit_norms.core.compiler import jit
from implicit_norms.core.memory import choose_batch_size, require_memory
from implicit_norms.core.types import Inputs, Params
from implicit_norms.models.detached import ExampleWise
from implicit_norms.models.jacobian import dense_jacobian
from implicit_norms.models.network import (
    ApplyFn,
    Model,
    Trainable,
    as_inputs,
    count_entries,
    count_examples,
    map_blocks,
)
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
    x = as_inputs(x)
    model = ExampleWise(Model(apply_fn, params, trainable), x)
    leaves = model.leaves
    examples, outputs = count_examples(x), model.count_outputs(x)
    columns = count_entries(leaves)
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
    x1 = as_inputs(x1, "x1")
    x2 = x1 if symmetric else as_inputs(x2, "x2")
    shapes = [[leaf.shape[1:] for leaf in jax.tree.leaves(x)] for x in (x1, x2)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"Examples of x1 have shapes {shapes[0]}, but those of x2 {shapes[1]}.")
    model = ExampleWise(Model(apply_fn, params, trainable), x1)
    leaves = model.leaves
    n1, n2, outputs = count_examples(x1), count_examples(x2), model.count_outputs(x1)
    itemsize = jnp.result_type(*leaves).itemsize
    require_memory(
        n1 * n2 * outputs**2 * itemsize,
        f"The {n1 * outputs:,} x {n2 * outputs:,} kernel",
        "Use fewer examples or outputs; jax.vjp followed by jax.jvp multiplies by it implicitly.",
    )
    size = choose_batch_size(batch_size, max(n1, n2), outputs * count_entries(leaves) * itemsize)
    kernel = _kernel(model, x1, x2, size)
    return (kernel + kernel.T) / 2 if symmetric else kernel


@jit(static_argnums=3)
@precise
def _kernel(model: ExampleWise, x1: Inputs, x2: Inputs, size: int) -> jax.Array:
    def between(a: Inputs, b: Inputs) -> jax.Array:
        # neural-tangents gets row numbers, because it reads tuples of inputs as parallel networks.
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts), a, b)
        index = jnp.arange(count_examples(both))
        ntk_fn = load().empirical_ntk_fn(
            lambda leaves, at: model(leaves, jax.tree.map(lambda leaf: leaf[at], both)),
            trace_axes=(),
            vmap_axes=0,
        )
        return ntk_fn(index[: count_examples(a)], index[count_examples(a) :], model.leaves)

    def rows(a: Inputs) -> jax.Array:
        return map_blocks(lambda b: between(a, b).swapaxes(0, 1), x2, size).swapaxes(0, 1)

    blocks = map_blocks(rows, x1, size)
    n1, n2, outputs, _ = blocks.shape
    return blocks.swapaxes(1, 2).reshape(n1 * outputs, n2 * outputs)
