"""Trials, pruning, restoring a run and watching a sweep."""

import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import optax
import pandas
import pytest
import xarray
from scipy import stats

import implicit_norms as inorm
from implicit_norms.sweeps import batch
from implicit_norms.sweeps.placement import Placement
from tests.frameworks import framework
from tests.oracles import descend, gaussian, mean_loss, relative_error
from tests.released.stored import SWEEPS

X, Y = gaussian(0, 6, 10), np.sign(gaussian(1, 6))
RATES = np.random.default_rng(0).permutation(np.geomspace(0.01, 1, 12))


def fresh(key, scale=1.0):
    return inorm.LinearProblem(scale * jax.random.normal(key, X.shape), Y, "logistic")


def rows_of(seed):
    return np.float64(fresh(jax.random.key(seed)).X)


@pytest.fixture
def in_stages(monkeypatch):
    """Even these small runs then stop at the rungs, as long ones do."""
    monkeypatch.setattr(batch, "LONGEST_CALL_SECONDS", 0)


def test_trials_fill_their_spaces_evenly_and_a_larger_count_keeps_them():
    spaces = {"rate": stats.loguniform(1e-4, 1), "b": [None, 1, 0.5, "x"], "k": stats.randint(0, 8)}
    trials = inorm.sample_trials(64, seed=3, **spaces)
    assert sorted(np.floor(16 * np.log10(trials.rate)).astype(int)) == list(range(-64, 0))
    assert sorted(map(repr, trials.b)) == sorted(map(repr, 16 * spaces["b"]))
    assert trials.k.dtype.kind == "i" and np.bincount(trials.k).tolist() == [8] * 8
    pandas.testing.assert_frame_equal(inorm.sample_trials(9, seed=3, **spaces), trials[:9])
    assert not np.isin(inorm.sample_trials(9, **spaces).rate, trials.rate).any()


@pytest.mark.parametrize(
    "count, spaces, message",
    [
        (0, {"a": [1]}, "count must be"),
        (10**8, {"a": [1]}, "at most"),
        (4, {}, "at least one space"),
        (4, {"a": (0.1, 1.0)}, "list of values"),
        (4, {"a": []}, "list of values"),
        (4, {"a": 0.1}, "list of values"),
        (4, {"a": stats.loguniform(1, -1)}, "no finite numbers"),
    ],
)
def test_a_bad_space_is_named(count, spaces, message):
    with pytest.raises(ValueError, match=message):
        inorm.sample_trials(count, **spaces)


def test_each_trial_is_its_own_run_crossed_with_the_grid():
    def optimizer(learning_rate, kind, damping):
        return {"sgd": optax.sgd, "adagrad": optax.adagrad}[kind](learning_rate / damping)

    columns = {
        "learning_rate": [0.3, 0.1, 0.3, 0.2, 0.3],
        "kind": ["sgd", "adagrad", "sgd", "sgd", "adagrad"],
        "batch_size": [2, 2, 2, 6, 3],
    }
    trials = pandas.DataFrame(columns, index=[10, 11, 12, 13, 20])
    options = {"steps": 9, "seeds": 2, "keep_params": True, "trials": trials}
    result = inorm.sweep(fresh, {"a": optimizer}, {"damping": [1, 2]}, **options)
    assert result.ran.dims == ("optimizer", "seed", "damping", "trial") and result.ran.all()
    for trial, (rate, kind, size) in trials.iterrows():
        run = result.sel(optimizer="a", seed=1, damping=2, trial=trial)
        assert (run.learning_rate, run.kind, run.batch_size) == (rate, kind, size)
        batches = np.asarray(inorm.batch_indices(jax.random.key(1), 6, size, 9))
        how = {"loss": "logistic", "adagrad": kind == "adagrad", "batches": batches}
        assert relative_error(run.params, descend(rows_of(1), Y, rate / 2, 9, **how)[-1]) < 1e-5


def test_a_problem_may_take_a_column_and_the_best_trial_is_still_chosen():
    trials = [{"scale": s, "learning_rate": r} for s, r in [(1, 0.1), (2, 0.3), (0.5, 0.2)]]
    branching = lambda learning_rate: optax.sgd(learning_rate if learning_rate > 0 else 1)
    optimizers = {"sgd": optax.sgd, "branching": branching}
    result = inorm.sweep(fresh, optimizers, trials=trials, steps=5, keep_params=True)
    for index, trial in enumerate(trials):
        path = descend(trial["scale"] * rows_of(0), Y, trial["learning_rate"], 5, loss="logistic")
        np.testing.assert_allclose(result.params[:, 0, index], [path[-1]] * 2, atol=1e-6)
    best = inorm.select_best(result).isel(optimizer=0, seed=0)
    assert (best.trial, best.scale, best.learning_rate, best.at_edge) == (1, 2, 0.3, True)


def test_trials_take_shortcuts_together_and_grow_in_a_checkpoint(tmp_path, computed):
    def search(count):
        trials = inorm.sample_trials(count, learning_rate=stats.uniform(0, 0.1), momentum=[0, 0.5])
        problem, options = inorm.LinearProblem(X, Y), {"steps": 500, "checkpoint": tmp_path}
        return inorm.sweep(problem, {"sgd": optax.sgd}, trials=trials, **options)

    first = search(8)
    assert first.route == "spectral" and computed == [8]
    grown = search(11)
    assert computed == [8, 3]
    xarray.testing.assert_equal(grown.isel(trial=slice(8)), first)
    xarray.testing.assert_identical(inorm.load_results(tmp_path / "results.nc"), grown)


def test_equal_trials_are_all_found_in_a_checkpoint(tmp_path, computed):
    options = {"trials": {"learning_rate": [0.1, 0.2, 0.1]}, "steps": 4, "checkpoint": tmp_path}
    first, again = (inorm.sweep(fresh, {"sgd": optax.sgd}, **options) for _ in range(2))
    assert computed == [3]
    xarray.testing.assert_identical(again, first)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"trials": {"learning_rate": [0.1], "momentum": [0, 0.5]}}, "differ in length"),
        ({"grid": {"learning_rate": [0.1]}}, "both a grid axis and a column"),
        ({"trials": {"learning_rate": []}}, "is empty"),
        ({"trials": {"learning_rate": 0.1}}, "must be a list"),
        ({"trials": {"learning_rate": {0: 0.1, 1: 0.2}}}, "to_dict"),
        ({"trials": [0.1, 0.2]}, "must be a table"),
        ({"trials": [{"learning_rate": 0.1}, {"momentum": 0.1}]}, "same names"),
        ({"trials": pandas.DataFrame({"learning_rate": [0.1, None]})}, "holds NaN"),
        ({"trials": {"learning_rate": [0.1], "lr": [0.1]}}, "Nothing takes the column"),
        ({"trials": {"learning_rate": [0.1], "batch_size": [2]}, "batch_size": 2}, "only one"),
        ({"trials": {"learning_rate": [0.1], "batch_size": [2.5]}}, "whole number"),
        ({"prune": inorm.halving("test_loss")}, "Unknown metric to prune by"),
        ({"prune": inorm.halving("norm"), "metrics": ["train_loss"]}, "Unknown metric to prune"),
        ({"prune": inorm.halving("loss"), "metrics": {"loss": lambda p, w: w}}, "one number"),
        ({"prune": inorm.halving("train_loss", first_step=30)}, "would stop nothing"),
        ({"on_record": "print"}, "must be a function"),
    ],
)
def test_a_bad_search_is_refused_before_any_work(arguments, message, computed):
    arguments = {"trials": {"learning_rate": [0.1]}, "steps": 30, **arguments}
    with pytest.raises(ValueError, match=message):
        inorm.sweep(fresh, {"sgd": optax.sgd}, **arguments)
    assert not computed


def test_a_bad_rule_is_named():
    for arguments, message in [({"factor": 1}, "at least 2"), ({"first_step": 0}, "first_step")]:
        with pytest.raises(ValueError, match=message):
            inorm.halving("train_loss", **arguments)
    with pytest.raises(ValueError, match="more or less is better"):
        inorm.halving("wiggle")


def pruned(count=12, optimizers=None, problem=fresh, **options):
    rule = inorm.halving("train_loss", factor=2, first_step=3)
    defaults = {"prune": rule, "record": [3, 6, 12], "seeds": 2, "keep_params": True, "steps": 20}
    trials = {"learning_rate": RATES[:count]}
    optimizers = optimizers or {"adagrad": optax.adagrad}
    return inorm.sweep(problem, optimizers, trials=trials, **{**defaults, **options})


def halved(losses):
    """The step at which each row stops, given its loss at every step."""
    running, stops = list(range(len(losses))), np.full(len(losses), np.nan)
    for rung in (3, 6, 12):
        running.sort(key=lambda trial: losses[trial][rung])
        kept = (len(running) + 1) // 2
        stops[running[kept:]], running = rung, running[:kept]
    return stops


@pytest.mark.parametrize("longest_call", [0, 1], ids=["in stages", "in one call"])
def test_halving_stops_the_worst_and_leaves_the_others_as_they_were(
    longest_call, stepped, monkeypatch
):
    monkeypatch.setattr(batch, "LONGEST_CALL_SECONDS", longest_call)
    result = pruned(batch_size=2)
    losses = np.zeros((2, len(RATES), 21))
    for seed, trial in np.ndindex(2, len(RATES)):
        batches = np.asarray(inorm.batch_indices(jax.random.key(seed), 6, 2, 20))
        how = {"loss": "logistic", "adagrad": True, "batches": batches}
        path = descend(rows_of(seed), Y, RATES[trial], 20, **how)
        losses[seed, trial] = [mean_loss("logistic", rows_of(seed), Y, w) for w in path]
    stops, steps = halved(losses.mean(0)), result.step.values
    np.testing.assert_array_equal(result.stopped_at[0], [stops, stops])
    expected = np.where(steps > stops[:, None], np.nan, losses[:, :, steps])
    np.testing.assert_allclose(result.train_loss[0], expected, rtol=1e-4)
    assert (result.params.isnull().all("parameter") == result.stopped_at.notnull()).all()
    assert result.ran.all() and not result.diverged.any()
    assert longest_call or sum(stepped) == 2 * np.nan_to_num(stops, nan=20).sum()


@pytest.mark.slow
@pytest.mark.parametrize("instances, lanes", [(1, 1), (2, 5)])
def test_the_survivors_do_not_depend_on_the_batches(instances, lanes, in_stages, monkeypatch):
    optimizers = {"adagrad": optax.adagrad, "sgd": optax.sgd}
    options = {"optimizers": optimizers, "seeds": 3, "grid": {"scale": [0.3, 9.0]}}
    whole = pruned(**options)
    for optimizer, scale in np.ndindex(2, 2):
        assert whole.stopped_at[optimizer, 0, scale].isnull().sum() == 2
    assert not whole.stopped_at[:, :, 0].equals(whole.stopped_at[:, :, 1])
    xarray.testing.assert_allclose(pruned(memory_budget=1, **options), whole, 1e-3, 1e-6)
    monkeypatch.setattr(Placement, "instances_per_call", lambda *_: instances)
    monkeypatch.setattr(Placement, "lanes_per_call", lambda *_: lanes)
    xarray.testing.assert_allclose(pruned(**options), whole, 1e-3, 1e-6)


def test_rivals_span_programs_and_ties_go_to_the_earlier():
    grid = {"kind": ["sgd", "same", "adam"], "rate": {"a": [0.1, 1e30], "b": [0.3]}}
    optimizers = {
        "a": lambda kind, rate: optax.adam(1e-3 * rate) if kind == "adam" else optax.sgd(rate),
        "b": lambda rate: optax.sgd(rate),
    }
    rule = inorm.halving("train_loss", factor=6, first_step=5)
    result = inorm.sweep(inorm.LinearProblem(X, Y), optimizers, grid, steps=10, prune=rule)
    finished = (result.ran & result.stopped_at.isnull()).isel(seed=0)
    assert finished.sel(optimizer="a").sum() == 1 == finished.loc["a", "sgd", 0.1]
    assert finished.loc["b", :, 0.3].all() and result.diverged.loc["a", 0, "sgd", 1e30]


def test_a_pruned_search_resumes_and_grows_to_what_a_fresh_one_gives(tmp_path, stepped, in_stages):
    def interrupt(piece):
        if piece.step[-1] == 10:
            raise KeyboardInterrupt

    whole, work = pruned(8), sum(stepped)
    stepped.clear()
    with pytest.raises(KeyboardInterrupt):
        pruned(8, checkpoint=tmp_path, on_record=interrupt)
    xarray.testing.assert_identical(pruned(8, checkpoint=tmp_path), whole)
    assert sum(stepped) == work
    stepped.clear()
    xarray.testing.assert_identical(pruned(8, checkpoint=tmp_path, memory_budget=1), whole)
    assert not stepped
    grown = pruned(12, checkpoint=tmp_path)
    before, after = (result.stopped_at.fillna(20) for result in (whole, grown))
    assert sum(stepped) == (after - before.reindex_like(after, fill_value=0)).clip(0).sum()
    xarray.testing.assert_allclose(grown, pruned(12), atol=1e-6)


def test_a_checkpoint_finishes_stopped_runs_but_takes_no_new_rungs(tmp_path, stepped, in_stages):
    options = {"record": 2, "seeds": 1, "checkpoint": tmp_path}
    pruned(4, **options)
    assert pruned(4, prune=None, **options).train_loss.notnull().all() and sum(stepped) == 4 * 20
    with pytest.raises(ValueError, match="'prune' differs.*rungs were not recorded"):
        pruned(4, prune=inorm.halving("train_loss", first_step=5), **options)


def test_a_complex_state_comes_back_under_the_labels_of_a_saved_table():
    turning = lambda w, state, x, key, training: (x @ w, state * 1j)
    problem = inorm.ModelProblem.stateful(turning, np.zeros(10), 2 + 0j, X, Y)
    options = {"trials": {"trial": [7], "learning_rate": [0.1]}, "keep_params": True}
    result = inorm.sweep(problem, {"sgd": optax.sgd}, steps=3, **options)
    assert inorm.restore(result.sel(trial=7), problem)[1] == -2j


KILLED = """
import os, signal, sys
from tests.sweeps.test_search import batch, pruned
batch.LONGEST_CALL_SECONDS = 0
die = lambda piece: piece.step[-1] == 6 and os.kill(os.getpid(), signal.SIGKILL)
pruned(checkpoint=sys.argv[1], on_record=die)
"""


@pytest.mark.slow
def test_a_killed_search_resumes_to_the_same_survivors(tmp_path, stepped, in_stages):
    process = subprocess.run(
        [sys.executable, "-c", KILLED, tmp_path], cwd=Path(__file__).parents[2]
    )
    assert process.returncode == -signal.SIGKILL
    resumed, work = pruned(checkpoint=tmp_path), sum(stepped)
    xarray.testing.assert_identical(resumed, pruned())
    assert work < (sum(stepped) - work) - 2 * 12 * 3


def test_a_stopped_run_is_never_chosen():
    # Every norm grows, so a run that stopped early has the least.
    result = pruned(metrics=["train_loss", "norm"])
    survivors = np.flatnonzero(result.stopped_at[0, 0].isnull())
    assert np.isin(inorm.select_best(result, "norm").trial, survivors).all()
    none = inorm.select_best(result.drop_sel(trial=survivors), "norm")
    assert none.norm.isnull().all() and none.learning_rate.isnull().all()
    assert (none.stopped_at == 12).all() and not none.diverged.any()


def test_the_winner_of_a_saved_search_reproduces_its_score(tmp_path, in_stages):
    problem = SWEEPS["network"]()["problem"]
    result = pruned(4, {"adam": optax.adam}, problem, batch_size=2, seeds=[5])
    inorm.save_results(result, tmp_path / "results.nc")
    best = inorm.select_best(inorm.load_results(tmp_path / "results.nc"))
    params, state = inorm.restore(best, problem)
    score = problem.with_state(state).train_loss(params)
    assert score == pytest.approx(best.train_loss.sel(step=20).item(), rel=1e-5)
    adam, key = optax.adam(best.learning_rate.item()), jax.random.key(5)
    run = inorm.train(problem, adam, steps=20, batch_size=2, key=key)
    assert jax.tree.all(
        jax.tree.map(
            lambda a, b: relative_error(a, b) < 1e-3, (params, state), (run.params, run.state)
        )
    )
    stopped = np.flatnonzero(result.stopped_at.notnull())[0]
    for run, other, message in [
        (result, problem, "these dimensions have several: {'trial': 4}"),
        (result.sel(trial=stopped), problem, "stopped early"),
        (best.drop_vars("params"), problem, "keep_params=True"),
        (best.drop_vars("model_state"), problem, "has a model state"),
        (best, inorm.LinearProblem(X, Y), "the problem that this run was trained on"),
    ]:
        with pytest.raises(ValueError, match=message):
            inorm.restore(run, other)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["equinox", "flax.nnx"])
def test_a_frameworks_model_comes_back_whole(name):
    library, x, key = framework(name), np.float32(X), jax.random.key(3)
    if name == "equinox":
        model = library.nn.MLP(10, "scalar", 4, 1, key=key)
        problem = inorm.ModelProblem(lambda m, x: jax.vmap(m)(x), model, x, Y)
    else:
        rngs = library.Rngs(0)
        layers = [library.BatchNorm(10, rngs=rngs), library.Dropout(0.5, rngs=rngs)]
        model = library.Sequential(*layers, library.Linear(10, 1, rngs=rngs))
        problem = inorm.ModelProblem.from_nnx(model, x, Y[:, None])
    options = {"steps": 5, "batch_size": 3}
    result = inorm.sweep(problem, {"sgd": optax.sgd(0.1)}, seeds=[3], keep_params=True, **options)
    found, run = (
        inorm.restore(result, problem),
        inorm.train(problem, optax.sgd(0.1), key=key, **options),
    )
    assert jax.tree.structure(found) == jax.tree.structure((run.params, run.state))
    for ours, theirs in zip(*map(jax.tree.leaves, (found, (run.params, run.state))), strict=True):
        is_float = getattr(ours, "dtype", None) == np.float32
        assert np.allclose(ours, theirs, atol=1e-6) if is_float else np.all(ours == theirs)


def test_the_slices_hold_each_record_once_and_come_in_the_callers_thread(in_stages, monkeypatch):
    def watch(piece):
        assert threading.current_thread() is threading.main_thread()
        pieces.append(piece.train_loss.to_series())

    pieces, counts = [], []
    monkeypatch.setattr(Placement, "lanes_per_call", lambda *_: 5)
    optimizers = {"a": lambda learning_rate, b: optax.adagrad(learning_rate * b), "b": optax.sgd}
    show = lambda done, total: counts.append((done, total))
    result = pruned(4, optimizers, grid={"b": [1, 3]}, on_record=watch, progress=show)
    expected = result.train_loss.to_series().dropna()
    pandas.testing.assert_series_equal(pandas.concat(pieces).sort_index(), expected.sort_index())
    assert counts[-1] == (24, 24)


def test_an_error_in_the_callback_loses_no_finished_run(tmp_path, computed):
    def fail(piece):
        raise ZeroDivisionError

    options = {"prune": None, "seeds": 30, "checkpoint": tmp_path}
    with pytest.raises(ZeroDivisionError) as caught:
        pruned(2, on_record=fail, **options)
    partial = caught.value.result
    assert 2 <= partial.ran.sum() == sum(computed)
    whole = pruned(2, **options)
    assert sum(computed) == 60
    xarray.testing.assert_equal(partial.train_loss, whole.train_loss.where(partial.ran))
