"""Checkpoints, estimators and optimizer states of commit 73da61a open, and go on."""

import lzma
import pickle
import shutil
import sys

import jax
import numpy as np
import pytest
import xarray
from sklearn.base import clone

import implicit_norms as inorm
from tests.released import stored
from tests.released.stored import FOLDER, ROWS, SIGNS
from tests.transforms.released import START, advance, by_path


@pytest.mark.parametrize("name", stored.SWEEPS)
def test_a_checkpoint_opens_and_goes_on(name, tmp_path, stepped):
    folder = shutil.copytree(FOLDER / f"checkpoint_{name}", tmp_path / name)
    before = inorm.load_results(folder / "results.nc")
    longer = stored.sweep(name, 40, folder)
    # Another JAX or Optax traces differently, and then one batch of each optimizer is checked.
    stack = [(result.jax_version, result.optax_version) for result in (before, longer)]
    checked = 0 if stack[0] == stack[1] else 2 * 20 * before.ran.isel(seed=0).size
    assert 0 <= sum(stepped) - 20 * before.ran.size <= checked
    past = longer.train_loss.sel(step=before.step)
    xarray.testing.assert_equal(past, before.train_loss)
    xarray.testing.assert_allclose(longer, stored.sweep(name, 40), rtol=1e-4, atol=1e-6)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.parametrize("name", stored.estimators())
def test_a_pickled_estimator_predicts_and_refits(name):
    estimator, expected = pickle.loads((FOLDER / "estimators.pickle").read_bytes())[name]
    np.testing.assert_allclose(stored.answers(estimator, ROWS + 0.1), expected, atol=1e-5)
    assert repr(estimator) == repr(stored.estimators()[name])
    found = stored.answers(clone(estimator).fit(ROWS, SIGNS), ROWS + 0.1)
    if name == "features":  # which are unique only up to a rotation
        found, expected = found @ found.T, expected @ expected.T
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("name", stored.TRANSFORMATIONS)
def test_an_optimizer_state_keeps_its_layout_and_steps(name):
    run = pickle.loads((FOLDER / "optimizer_states.pickle").read_bytes())[name]
    optimizer = stored.TRANSFORMATIONS[name]()
    assert list(by_path(jax.eval_shape(optimizer.init, START))) == run["paths"]
    later, _ = advance(optimizer, run["params"], run["state"])
    for leaf, expected in run["later"].items():
        np.testing.assert_allclose(later[leaf], expected, atol=1e-5)


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="cloudpickle stores bytecode")
@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", stored.TRANSFORMATIONS)
def test_a_pickled_optimizer_still_steps(name):
    run = pickle.loads((FOLDER / "optimizer_states.pickle").read_bytes())[name]
    optimizers = pickle.loads(
        lzma.decompress((FOLDER / "optimizers_python_3_11.pickle.xz").read_bytes())
    )
    later, _ = advance(pickle.loads(optimizers[name]), run["params"], run["state"])
    for leaf, expected in run["later"].items():
        np.testing.assert_allclose(later[leaf], expected, atol=1e-5)
