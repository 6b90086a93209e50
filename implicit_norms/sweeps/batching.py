"""Batches of runs: padding them, mapping a function over them, and reading their checks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.checks import Complaint, PrecisionWarning, require
from implicit_norms.sweeps.plan import Instances

Arrays = list[jax.Array]


class Varies(NamedTuple):
    """Whether an array differs between instances, and between lanes."""

    instances: bool = False
    lanes: bool = False


class Widths(NamedTuple):
    """How many instances and lanes one call runs. An axis of width 1 is left out of arrays."""

    instances: int
    lanes: int

    def leading(self, varies: Varies) -> tuple[int, ...]:
        return tuple(width for width, own in zip(self, varies, strict=True) if own and width > 1)

    def shape(self, one: jax.ShapeDtypeStruct, varies: Varies) -> jax.ShapeDtypeStruct:
        shape = self.leading(varies) + one.shape
        return jax.ShapeDtypeStruct(shape, one.dtype, weak_type=one.weak_type)

    def mapped(
        self,
        function: Callable[[Arrays], Arrays],
        inputs: Sequence[Varies],
        outputs: Sequence[Varies] | None = None,
    ) -> Callable[[Arrays], Arrays]:
        """`function` of one run, over all runs. By default every output has both axes."""
        for level in (1, 0):
            if self[level] > 1:
                in_axes = [0 if varies[level] else None for varies in inputs]
                out_axes = 0 if outputs is None else [0 if v[level] else None for v in outputs]
                function = jax.vmap(function, (in_axes,), out_axes, axis_size=self[level])
        return function

    def on_host(self, array: jax.Array) -> np.ndarray:
        """An output that has both axes, with those of width 1 put back."""
        skipped = len(self.leading(Varies(True, True)))
        return np.asarray(array).reshape(*self, *array.shape[skipped:])


def padded(array: np.ndarray, width: int) -> np.ndarray:
    """The last entry repeated up to `width`, so that one program serves all; for 1, a scalar."""
    return np.asarray(array[np.minimum(np.arange(width), len(array) - 1) if width > 1 else 0])


def number_shapes(arrays: dict[str, np.ndarray], width: int) -> dict[str, jax.ShapeDtypeStruct]:
    """Floats are weakly typed, as Python's are: they adopt the type of what they meet."""
    shape = (width,) if width > 1 else ()
    return {
        name: jax.ShapeDtypeStruct(shape, array.dtype, weak_type=array.dtype.kind == "f")
        for name, array in arrays.items()
    }


def instance_shapes(instances: Instances, width: int) -> dict[str, jax.ShapeDtypeStruct]:
    return number_shapes(instances.take([0]).arrays(), width)


def stacked_flags(flags: Sequence[jax.Array | bool]) -> jax.Array:
    return jnp.stack([jnp.asarray(flag) for flag in flags]) if flags else jnp.zeros(0, bool)


def raise_failures(
    complaints: Sequence[Complaint],
    passed: np.ndarray,
    context: Callable[[int], str],
    warned: set[str],
) -> None:
    """`passed` has a row for each instance, which `context` describes, and a column a check."""
    for flags, (message, category) in zip(passed.T, complaints, strict=True):
        if not flags.all() and message not in warned:
            warned.update([message] if category else [])
            text = f"{context(int(np.argmin(flags)))}: {message}"
            require(False, text, fatal=category is None, category=category or PrecisionWarning)
