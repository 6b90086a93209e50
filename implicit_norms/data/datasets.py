"""Public data sets by name, and a scaler that does not leak."""

import functools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_BUNDLED = ("wine", "digits", "breast_cancer")
NAMES = (*_BUNDLED, "mushroom", "mnist", "cifar10")


class Dataset(NamedTuple):
    """Inputs with a leading example axis, and class numbers from 0."""

    inputs: np.ndarray
    labels: np.ndarray


def load_dataset(name: str, folder: str | None = None) -> Dataset:
    """Returns a data set, read-only. Images are (rows, columns, channels).

    Mushroom, MNIST and CIFAR-10 come from their publishers' files in `folder`. Without one, they
    are downloaded from OpenML once, into scikit-learn's cache.
    """
    if name not in NAMES:
        raise ValueError(f"Unknown data set {name!r}; choose from {', '.join(NAMES)}.")
    return _load(name, folder, () if folder is None else _stamp(Path(folder).expanduser()))


def _stamp(folder: Path) -> tuple[tuple[Path, int, int], ...]:
    """What changes whenever the files in `folder` do."""
    files = [*folder.glob("*"), *folder.glob("cifar-10-batches-bin/*")]
    stats = {path.resolve(): path.stat() for path in sorted(files) if path.is_file()}
    return tuple((path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items())


@functools.lru_cache(len(NAMES))
def _load(name: str, folder: str | None, stamp: object) -> Dataset:
    if name in _BUNDLED:
        from sklearn import datasets

        bunch = getattr(datasets, f"load_{name}")()
        inputs, labels = bunch.images[..., None] if name == "digits" else bunch.data, bunch.target
    else:
        from implicit_norms.data import published

        inputs, labels = published.load(name, folder)
    dataset = Dataset(inputs, labels)
    for array in dataset:
        array.setflags(write=False)
    return dataset


def standardize(x: jax.Array, reference: jax.Array) -> jax.Array:
    """Returns (x - mean) / deviation, with both statistics taken from `reference` alone.

    A table gets one pair a column. Images get one pair a channel, which keeps their translation
    structure and does not blow up a pixel that is blank in nearly all of `reference`.
    A constant column is only centred.
    """
    axes = tuple(range(reference.ndim - 1))
    constant = jnp.ptp(reference, axes, keepdims=True) == 0
    deviation = jnp.where(constant, 1, reference.std(axes, keepdims=True))
    return (x - reference.mean(axes, keepdims=True)) / deviation
