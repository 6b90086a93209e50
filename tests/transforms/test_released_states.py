"""Optimizer states that release 0.1 stored go on as they did there."""

import pickle

import jax
import numpy as np
import pytest

from tests.frameworks import framework
from tests.transforms.released import FAMILIES, FOLDER, START, advance, by_path

chex = framework("chex")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_released_state_loads_and_steps(name):
    optimizer = FAMILIES[name]()
    like = {"params": START, "state": optimizer.init(START), "later": START}
    with np.load(FOLDER / f"{name}.npz") as stored:
        assert list(stored) == list(by_path(like))
        run = jax.tree.unflatten(jax.tree.structure(like), list(stored.values()))
    unpickled = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    chex.assert_trees_all_equal(unpickled, run["state"])
    chex.assert_trees_all_equal(pickle.loads(pickle.dumps(unpickled)), unpickled)
    state = framework("flax.serialization").from_bytes(
        like["state"], framework("flax.serialization").to_bytes(unpickled)
    )
    later, _ = advance(optimizer, run["params"], state)
    chex.assert_trees_all_close(later, run["later"], atol=1e-5)
