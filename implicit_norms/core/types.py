"""Names for the kinds of value that pass through the library."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy.typing

# Nested containers of arrays. No static type can describe them, so the names say what they hold.
PyTree: TypeAlias = Any
Params: TypeAlias = PyTree
# An array, or a pytree of arrays, with a leading example axis.
Inputs: TypeAlias = PyTree

# What `json` reads and writes.
Json: TypeAlias = Any

# A class of jaxlib, which has no stubs.
Device: TypeAlias = Any

# Anything that converts to an array of numbers: JAX and NumPy arrays, nested lists, data frames.
ArrayLike: TypeAlias = jax.Array | numpy.typing.ArrayLike
DType: TypeAlias = jax.typing.DTypeLike
Key: TypeAlias = jax.Array
# A number, which may be traced.
ScalarLike: TypeAlias = float | jax.Array
ScalarOrSchedule: TypeAlias = ScalarLike | Callable[[jax.Array], ScalarLike]
# A condition that is a Python bool where it is known, and an array where it is traced.
Flag: TypeAlias = bool | numpy.bool_ | jax.Array
# A value on a sweep's grid, as given or traced.
GridValue: TypeAlias = float | str | tuple[object, ...] | jax.Array | None
