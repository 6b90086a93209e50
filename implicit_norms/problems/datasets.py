"""Small public data sets that ship with scikit-learn, and a scaler that does not leak."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

NAMES = ("wine", "digits", "breast_cancer")


class Dataset(NamedTuple):
    """Inputs with a leading example axis, and class numbers from 0."""

    inputs: np.ndarray
    labels: np.ndarray


@functools.cache
def load_dataset(name: str) -> Dataset:
    """Returns a data set, read-only. Digits are 8 x 8 x 1 images. Nothing is downloaded."""
    if name not in NAMES:
        raise ValueError(f"Unknown data set {name!r}; choose from {', '.join(NAMES)}.")
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")()
    dataset = Dataset(bunch.images[..., None] if name == "digits" else bunch.data, bunch.target)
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
