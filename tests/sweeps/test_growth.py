"""A sweep grows, goes on for more steps, and is saved and stopped in the middle of a run."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import xarray

import implicit_norms as inorm
from implicit_norms.routes.compressed import CompressedRoute
from implicit_norms.sweeps import batch
from implicit_norms.sweeps.placement import Placement
from implicit_norms.sweeps.store import checkpoint as store
from tests.oracles import descend, gaussian, relative_error

ROOT = Path(__file__).parents[2]
Y = np.sign(gaussian(1, 6))
KEY = jax.random.key(0)
OPTIMIZERS = {"adagrad": optax.adagrad, "sgd": optax.sgd}


def fresh(key, scale=1.0):
    return inorm.LinearProblem(scale * jax.random.normal(key, (6, 10)), Y, "logistic")


def run(checkpoint=None, rates=(0.1, 0.3), optimizers=OPTIMIZERS, problem=fresh, **options):
    options = {"steps": 40, "record": 4, "seeds": 2, "keep_params": True, **options}
    grid = {"learning_rate": list(rates), **options.pop("grid", {})}
    return inorm.sweep(problem, optimizers, grid, checkpoint=checkpoint, **options)


@pytest.mark.slow
@pytest.mark.parametrize("together", [1, 3])
def test_only_new_runs_are_computed(together, tmp_path, computed, monkeypatch):
    monkeypatch.setattr(Placement, "instances_per_call", lambda *_: together)
    run(tmp_path, optimizers={"sgd": optax.sgd}, grid={"scale": [1]})
    computed.clear()
    larger = {"rates": (0.01, 0.1, 0.3), "seeds": 3, "grid": {"scale": [0.5, 1.0]}}
    grown = run(tmp_path, **larger)
    assert sum(computed) == grown.ran.sum() - 4
    computed.clear()
    xarray.testing.assert_identical(run(tmp_path, memory_budget=1, **larger), grown)
    assert not computed
    xarray.testing.assert_identical(inorm.load_results(tmp_path / "results.nc"), grown)
    xarray.testing.assert_allclose(grown, run(**larger), atol=1e-6)


def test_a_grown_sweep_still_refuses_other_data_or_another_optimizer(tmp_path):
    run(tmp_path)
    with pytest.raises(ValueError, match=r"the data differ \(seed 0\)"):
        run(tmp_path, seeds=3, problem=lambda key: fresh(key, 2.0))
    with pytest.raises(ValueError, match="the optimizer 'sgd'"):
        run(tmp_path, rates=[0.7], optimizers={"sgd": optax.adam})
    with pytest.raises(ValueError, match="'steps' differs.*keep_state=True"):
        run(tmp_path, steps=80)


def test_an_axis_of_python_numbers_grows_too(tmp_path, computed):
    warm = {"warm": lambda learning_rate: optax.sgd(0.1 if learning_rate > 0.2 else learning_rate)}
    run(tmp_path, optimizers=warm)
    computed.clear()
    grown = run(tmp_path, rates=(0.05, 0.1, 0.3), optimizers=warm)
    assert sum(computed) == 2
    np.testing.assert_allclose(grown.params[0, :, 1], grown.params[0, :, 2], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [None, 2])
def test_more_steps_go_on_from_the_stored_states(batch_size, tmp_path, stepped):
    options = {"keep_state": True, "batch_size": batch_size}
    run(tmp_path, **options)
    stepped.clear()
    longer = run(tmp_path, steps=80, **options)
    assert sum(stepped) == 8 * 40
    xarray.testing.assert_allclose(longer, run(steps=80, batch_size=batch_size), atol=1e-6)
    stepped.clear()
    uneven = run(tmp_path, steps=130, **options)
    assert sum(stepped) == 8 * 50
    assert uneven.step.values.tolist() == [0, 20, 40, 60, 80, 98, 130]
    X = np.float64(fresh(jax.random.key(1)).X)
    batches = np.asarray(inorm.batch_indices(jax.random.key(1), 6, batch_size, 130))
    for index, adagrad in enumerate([True, False]):
        expected = descend(X, Y, 0.3, 130, loss="logistic", adagrad=adagrad, batches=batches)
        assert relative_error(uneven.params[index, 1, 1], expected[-1]) < 1e-4
    stepped.clear()
    xarray.testing.assert_identical(run(tmp_path, steps=130, **options), uneven)
    assert not stepped


def test_a_long_run_is_saved_as_it_goes_and_shows_its_progress(tmp_path, stepped, monkeypatch):
    monkeypatch.setattr(batch, "LONGEST_CALL_SECONDS", 0)
    options = {"optimizers": {"adam": optax.adam}, "seeds": 1, "record": 20, "batch_size": 4}
    whole, original, shown = run(**options), batch.Batch.advance, []

    def slowly(*args):
        time.sleep(0.03)
        return original(*args)

    def interrupt(done, total):
        shown.append(done)
        raise KeyboardInterrupt

    stepped.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(batch.Batch, "advance", slowly)
        run(tmp_path, progress=interrupt, **options)
    assert shown == [1] and 2 * 20 <= sum(stepped) < 2 * 40
    xarray.testing.assert_identical(run(tmp_path, **options), whole)
    assert sum(stepped) == 2 * 40 and not list(tmp_path.glob("*.state.npz"))


@pytest.mark.parametrize("record, blocks_in_a_call", [(40, 7), ([1, 2, 11, 37], 3)])
def test_a_call_takes_several_blocks_and_records_each(
    record, blocks_in_a_call, tmp_path, stepped, monkeypatch
):
    monkeypatch.setattr(batch, "_STRETCH_RECORD_BYTES", 8 * blocks_in_a_call)  # two float32s
    options = {"optimizers": {"adagrad": optax.adagrad}, "seeds": 1, "batch_size": 2}
    found = run(tmp_path, keep_state=True, record=record, metrics=["train_loss"], **options)
    assert sum(stepped) == 2 * 40 and 1 < len(stepped) < found.step.size
    X = np.float64(fresh(jax.random.key(0)).X)
    batches = np.asarray(inorm.batch_indices(jax.random.key(0), 6, 2, 40))
    path = descend(X, Y, 0.3, 40, loss="logistic", adagrad=True, batches=batches)
    losses = np.logaddexp(0, -Y * (np.asarray(path)[found.step] @ X.T)).mean(axis=1)
    np.testing.assert_allclose(found.train_loss[0, 0, 1], losses, rtol=1e-4)


def test_a_run_of_no_steps_keeps_its_state_and_records_its_start(tmp_path):
    found = run(tmp_path, keep_state=True, steps=0, seeds=1, optimizers={"adam": optax.adam})
    np.testing.assert_allclose(found.train_loss, np.full((1, 1, 2, 1), np.log(2)), rtol=1e-6)


LONG = """
import signal, sys, time, optax, implicit_norms as inorm
from implicit_norms.sweeps import batch, driver
from tests.oracles import gaussian
signal.signal(signal.SIGINT, signal.default_int_handler)
driver._SECONDS_BETWEEN_SAVES = 0.2
# Many stretches, with a pause in each: on no machine does a run end before its signal.
batch.LONGEST_CALL_SECONDS = batch._BLOCK_SECONDS = 0.002
advance = batch.Batch.advance
batch.Batch.advance = lambda *call: time.sleep(float(sys.argv[2])) or advance(*call)
problem = inorm.LinearProblem(gaussian(0, 100, 1000), gaussian(1, 100))
grid = {"learning_rate": [1e-5 * k for k in range(1, 9)]}
inorm.sweep(problem, {"adam": optax.adam}, grid, steps=5000, checkpoint=sys.argv[1])
"""


@pytest.mark.slow
def test_after_ctrl_c_or_a_kill_the_same_call_gives_an_identical_result(tmp_path):
    def start(folder, pause="0"):
        command = [sys.executable, "-c", LONG, folder, pause]
        return subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE)

    saved = lambda: {path.stat().st_mtime_ns for path in (tmp_path / "cut").glob("*.state.npz")}
    for number in (signal.SIGINT, signal.SIGKILL):
        before, process = saved(), start(tmp_path / "cut", "0.3")
        while saved() == before and process.poll() is None:
            time.sleep(0.02)
        os.kill(process.pid, number)
        errors = process.communicate()[1].decode()
        assert process.returncode == -number and "terminate called" not in errors
        assert not (tmp_path / "cut" / "results.nc").exists()
    assert [start(tmp_path / name).wait() for name in ("cut", "whole")] == [0, 0]
    results = (inorm.load_results(tmp_path / name / "results.nc") for name in ("cut", "whole"))
    xarray.testing.assert_identical(*results)


def test_problems_with_programs_of_their_own_resume(tmp_path, computed):
    def problems():
        pulls = [np.float32(gaussian(seed, 10)) for seed in (0, 1)]
        options = [{"penalty": lambda w, pull=pull: w @ pull} for pull in pulls]
        return [inorm.LinearProblem(gaussian(2, 6, 10), Y, **each) for each in options]

    first = run(tmp_path, problem=problems())
    computed.clear()
    xarray.testing.assert_identical(run(tmp_path, problem=problems()), first)
    assert not computed


def test_a_static_axis_of_the_problem_grows(tmp_path, computed):
    options = {"static": "scale", "optimizers": {"sgd": optax.sgd}}
    run(tmp_path, grid={"scale": [1, 2]}, **options)
    computed.clear()
    assert run(tmp_path, grid={"scale": [3, 1, 2]}, **options).ran.all() and sum(computed) == 4


def test_runs_are_found_however_an_axis_reached_them(tmp_path, computed):
    options = {"optimizers": {"sgd": optax.sgd}, "problem": lambda scale: fresh(KEY, scale)}
    run(tmp_path, grid={"scale": [1, 2]}, static="scale", **options)
    computed.clear()
    assert run(tmp_path, grid={"scale": [1, 2]}, **options).ran.all() and not computed


def test_runs_that_no_seed_changes_serve_every_seed_later(tmp_path, computed):
    options = {"optimizers": {"sgd": optax.sgd}, "problem": fresh(KEY)}
    run(tmp_path, grid={"batch_size": [None]}, **options)
    computed.clear()
    grown = run(tmp_path, grid={"batch_size": [None, 2]}, **options)
    assert sum(computed) == 4
    xarray.testing.assert_allclose(grown, run(grid={"batch_size": [None, 2]}, **options))


def folds(last_scale=1.0):
    scales = [1.0, 1.0, last_scale]
    return [inorm.LinearProblem(gaussian(i, 6, 10), scale * Y) for i, scale in enumerate(scales)]


def test_after_an_upgrade_one_seed_does_not_vouch_for_anothers_data(tmp_path, monkeypatch):
    run(tmp_path, problem=folds(), seeds=3)
    monkeypatch.setattr(store, "TRACE_REVISION", "a later release")
    with pytest.raises(ValueError, match=r"does not reproduce it on these data \(seed 2\)"):
        run(tmp_path, problem=folds(10.0), seeds=3)


def test_an_optimizer_that_is_traced_differently_is_refused_if_it_has_changed(tmp_path):
    options = {"problem": folds(100.0), "seeds": 3, "rates": (0.01, 0.03)}
    run(tmp_path, optimizers={"sgd": optax.sgd}, **options)
    clipped = lambda learning_rate: optax.chain(
        optax.clip_by_global_norm(10.0), optax.sgd(float(learning_rate))
    )
    with pytest.raises(ValueError, match="'sgd', the loss or a metric computes something else"):
        run(tmp_path, optimizers={"sgd": clipped}, **options)


def test_stored_runs_are_checked_on_their_own_route(tmp_path, monkeypatch):
    tall = inorm.LinearProblem(gaussian(0, 40, 8), gaussian(1, 40))
    options = {
        "problem": tall,
        "optimizers": {"adam": optax.adam},
        "rates": (0.1, 1),
        "steps": 1000,
    }
    with monkeypatch.context() as patch:
        patch.setattr(CompressedRoute, "obstacle", lambda *_: "it did not exist")
        first = run(tmp_path, **options)
    monkeypatch.setattr(store, "TRACE_REVISION", "a later release")
    xarray.testing.assert_equal(run(tmp_path, **options).train_loss, first.train_loss)
