"""Optimizers that differ only in their numbers, as one whose numbers are looked up by lane."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.checks import is_concrete, require
from implicit_norms.core.types import OptState, Params, PyTree, Updates
from implicit_norms.geometry.preconditioners import Scalar
from implicit_norms.losses.base import Objective
from implicit_norms.tracing.functions import Staged
from implicit_norms.transforms.base import Covariant, Transformation, description_of


def merged(optimizers: Sequence[Transformation], index: jax.Array) -> Transformation:
    """`optimizers[index]`. Using it raises unless they trace to one program."""
    method = description_of(optimizers[0])
    if method is not None:
        plain = isinstance(method, Covariant) and isinstance(method.preconditioner, Scalar)
        if isinstance(method, Covariant):
            plain &= not (method.span or method.ball or method.curvature)
        require(plain, "Merging would hide the optimizer's description from the routes.")

    def init(params: Params) -> OptState:
        return _looked_up([optimizer.init for optimizer in optimizers], index, params)

    def update(
        updates: Updates, state: OptState, params: Params, *, value_fn: Objective, **extra: PyTree
    ) -> tuple[Updates, OptState]:
        def of(optimizer: Transformation) -> Callable[..., PyTree]:
            return lambda args, extra: optimizer.update(*args, value_fn=value_fn, **extra)

        return _looked_up(list(map(of, optimizers)), index, (updates, state, params), extra)

    return Transformation(init, update)  # type: ignore[arg-type]


def _looked_up(
    functions: Sequence[Callable[..., PyTree]], index: jax.Array, *args: PyTree
) -> PyTree:
    versions = [Staged(function, *args).with_numbers_as_leaves() for function in functions]
    require(len({version.recipe for version in versions}) == 1, "The programs differ.")

    def one_of(*values: jax.Array) -> jax.Array:
        first = values[0]
        if all(value is first for value in values):
            return first
        if is_concrete(values) and all(np.array_equal(value, first) for value in values):
            return first
        require(np.size(first) == 1, "The arrays differ.")
        return jnp.asarray(np.stack(values) if is_concrete(values) else jnp.stack(values))[index]

    return jax.tree.map(one_of, *versions)(*args)
