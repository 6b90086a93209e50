"""Exchanging arrays between the processes of a `jax.distributed` run."""

import jax
import numpy as np


def from_all_hosts(array: np.ndarray) -> np.ndarray:
    """Every process's array, stacked. All processes must call this in the same order."""
    if jax.process_count() == 1:
        return array[None]
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array))
