"""Float64 work on the CPU, in shapes that many data sets share."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import jax
import numpy as np

_Tree = TypeVar("_Tree")


@contextlib.contextmanager
def float64_on_cpu() -> Iterator[None]:
    """A TPU has no real float64. Arrays that are already on a device must come as NumPy's."""
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def on_cpu(tree: _Tree) -> _Tree:
    """A pytree, such as a norm, with its JAX arrays on the CPU and their floats in float64."""

    def move(leaf: object) -> object:
        if not isinstance(leaf, jax.Array):
            return leaf
        return jax.device_put(np.asarray(leaf, float if leaf.dtype == np.float32 else None))

    with float64_on_cpu():
        return jax.tree.map(move, tree)


def shared_size(size: int, least: int = 32) -> int:
    """`size` rounded up, so that similar sizes share a compiled program.

    Small ones go to a power of two, and large ones grow by at most a quarter.
    """
    power = 1 << (max(size, least) - 1).bit_length()
    unit = power if power <= 128 else max(power // 8, 64)
    return -(-max(size, least) // unit) * unit


def pad(array: np.ndarray, *shape: int) -> np.ndarray:
    """Appends zeros."""
    return np.pad(array, [(0, want - have) for want, have in zip(shape, array.shape, strict=True)])


def mean_row(X: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The weighted mean, exact for a constant column: a sign step would amplify what is left."""
    return X[0] + np.average(X - X[0], 0, weight)
