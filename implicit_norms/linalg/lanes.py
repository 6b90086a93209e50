"""Costly work that only some lanes of a `vmap` need. A lane is one entry of the mapped axis."""

from collections.abc import Callable
from typing import TypeVar

import jax

from implicit_norms.core.arrays import any_lane
from implicit_norms.core.types import PyTree

_Result = TypeVar("_Result")


def where_needed(
    needed: jax.Array, function: Callable[..., _Result], otherwise: _Result, *arrays: PyTree
) -> _Result:
    """`function(*arrays)` if `needed`, else `otherwise`. It has no derivatives.

    Under `vmap`, the lanes that need it run one after another, and the others not at all.
    `function` must close over no traced value.
    """

    @jax.custom_batching.sequential_vmap
    def one_lane(needed: jax.Array, otherwise: _Result, arrays: tuple[PyTree, ...]) -> _Result:
        return jax.lax.cond(needed, lambda: function(*arrays), lambda: otherwise)

    otherwise, arrays = jax.lax.stop_gradient((otherwise, arrays))
    return jax.lax.cond(
        any_lane(needed), lambda: one_lane(needed, otherwise, arrays), lambda: otherwise
    )
