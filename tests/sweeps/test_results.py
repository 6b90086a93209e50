import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray

import implicit_norms as inorm
from tests.oracles import descend, gaussian


def handmade():
    """One optimizer, two seeds, three rates, at steps 0, 5 and 10."""
    losses = np.array([[[[9, 8, 0.1], [9, 2, 1], [9, 0, 0]], [[9, 1, 1], [9, 1, 1], [9, 1, 1]]]])
    diverged = np.array([[[False, False, True], [True, True, True]]])
    dims = ("optimizer", "seed", "rate", "step")
    return xarray.Dataset(
        {
            "train_loss": (dims, losses),
            "validation_loss": (dims, losses),
            "diverged": (dims[:3], diverged),
            "ran": (dims[:3], np.ones_like(diverged)),
        },
        {"optimizer": ["gd"], "seed": [0, 1], "rate": [0.1, 1.0, 10.0], "step": [0, 5, 10]},
    )


@pytest.mark.parametrize("by, rate, loss", [("train_loss", 1, 1), ("validation_loss", 0.1, 0.1)])
def test_the_best_run_that_did_not_diverge_is_chosen(by, rate, loss):
    best = inorm.select_best(handmade(), by).squeeze("optimizer")
    np.testing.assert_array_equal(best.rate, [rate, np.nan])
    np.testing.assert_array_equal(best.train_loss.sel(step=10), [loss, np.nan])
    assert best.diverged.values.tolist() == [False, True]


def test_selection_needs_its_metric():
    with pytest.raises(ValueError, match="no validation_loss"):
        inorm.select_best(handmade().drop_vars("validation_loss"), "validation_loss")


def small_sweep():
    return inorm.sweep(
        inorm.LinearProblem(gaussian(0, 3, 4), gaussian(1, 3)),
        {"gd": lambda problem, rate, momentum: inorm.pgd(rate, momentum=momentum)},
        {"rate": [0.1, 99.0], "momentum": [None, 0.5]},
        steps=10,
        record=2,
        keep_params=True,
    )


def test_results_survive_a_round_trip_and_a_failed_write(tmp_path):
    result, path = small_sweep(), tmp_path / "results.nc"
    assert inorm.select_best(result, over="rate").rate.values.tolist() == [[[0.1, 0.1]]]
    inorm.save_results(result, path)
    with pytest.raises(TypeError):
        inorm.save_results(result.assign_attrs(bad=object()), path)
    xarray.testing.assert_identical(inorm.load_results(path), result)
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_of_format_1_opens_whole():
    stored = inorm.load_results(Path(__file__).with_name("results_format_1.nc"))
    assert stored.diverged.values.ravel().tolist() == [False, False, True, True]
    assert stored.route.item() == "spectral"
    expected = descend(gaussian(0, 3, 4), gaussian(1, 3), 0.1, 10)[-1]
    np.testing.assert_allclose(stored.params.sel(rate=0.1, momentum="None")[0, 0], expected, 1e-4)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "results.nc"
    inorm.save_results(handmade().assign_attrs(format_version=99), path)
    with pytest.raises(ValueError, match="format 99"):
        inorm.load_results(path)
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match="not a readable"):
        inorm.load_results(path)


def test_any_metric_name_survives_a_checkpoint_and_a_file(tmp_path):
    metrics = {"train/loss": "train_loss", "a/b": lambda problem, w: w, "größe %2F": "norm"}
    problem = inorm.LinearProblem(gaussian(0, 3, 4), gaussian(1, 3))
    result = inorm.sweep(
        problem, {"gd": inorm.pgd(0.1)}, steps=2, metrics=metrics, checkpoint=tmp_path
    )
    assert set(metrics) <= set(result.data_vars)
    xarray.testing.assert_identical(inorm.load_results(tmp_path / "results.nc"), result)


@pytest.mark.parametrize("used", [False, True])
def test_a_folder_with_another_result_is_refused_before_any_work(used, tmp_path):
    problem = inorm.LinearProblem(gaussian(0, 3, 4), gaussian(1, 3))
    if used:
        inorm.sweep(problem, {"gd": inorm.pgd(0.1)}, steps=2, checkpoint=tmp_path)
    inorm.save_results(handmade(), tmp_path / "results.nc")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="results.nc, which it did not write"):
        inorm.sweep(problem, {"gd": lambda: pytest.fail("it ran")}, steps=2, checkpoint=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


FULL_DISK = """
import errno, resource, sys, numpy as np, xarray, implicit_norms as inorm
result = xarray.Dataset({"loss": (("rate", "step"), np.ones((200, 51)))})
_, most = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, most))
try:
    inorm.save_results(result, sys.argv[1] + "/full.nc")
except OSError as error:
    assert error.errno == errno.EFBIG
    resource.setrlimit(resource.RLIMIT_FSIZE, (most, most))
    inorm.save_results(result, sys.argv[1] + "/elsewhere.nc")
"""


@pytest.mark.slow
def test_a_full_disk_is_only_an_error(tmp_path):
    subprocess.run([sys.executable, "-c", FULL_DISK, tmp_path], check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["elsewhere.nc"]
    assert inorm.load_results(tmp_path / "elsewhere.nc").loss.sum() == 200 * 51
