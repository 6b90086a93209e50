"""A sweep gives what calling the user's functions in a Python loop would."""

import contextlib
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.sweeps.placement import Placement
from tests.oracles import descend, gaussian, relative_error

X, Y = gaussian(0, 8, 20), gaussian(1, 8)
FIRST_TARGET = {"y": lambda problem, w: problem.y[0]}


def first_targets(problem, grid=None, **options):
    result = inorm.sweep(
        problem, {"gd": optax.sgd(0.1)}, grid, steps=1, metrics=FIRST_TARGET, **options
    )
    return result.y.isel(step=0).values.ravel()


def with_targets(key, y):
    return inorm.LinearProblem(jax.random.normal(key, (8, 20)), y)


def test_a_draw_beside_the_key_is_made_for_each_seed():
    fresh = first_targets(
        lambda key: with_targets(key, np.random.default_rng().normal(size=8)), seeds=3
    )
    assert len(set(fresh)) == 3
    coin = np.random.default_rng(0)
    tossed = first_targets(lambda key: with_targets(key, np.full(8, coin.integers(2))), seeds=5)
    np.testing.assert_array_equal(tossed, np.random.default_rng(0).integers(2, size=5))


@pytest.mark.parametrize("grid", [{}, {"scale": [1.0, 2.0]}])
def test_no_entry_of_an_iterator_is_shared_or_skipped(grid):
    scales = np.tile(grid.get("scale", [1.0]), 3)
    holder = {"folds": iter(np.arange(len(scales), dtype=float)[:, None] + np.ones(8))}
    problem = lambda key, scale=1.0: with_targets(key, scale * next(holder["folds"]))
    expected = scales * (1 + np.arange(len(scales)))
    np.testing.assert_array_equal(first_targets(problem, grid, seeds=3), expected)


def test_numpys_global_generator_is_never_rewound():
    drawn = []

    def problem(key):
        thread = threading.Thread(target=lambda: drawn.append(np.random.random()))
        thread.start()
        thread.join()
        return inorm.LinearProblem(X, Y + int(jax.random.key_data(key)[1]))

    first_targets(problem, seeds=2)
    assert len(set(drawn)) == len(drawn) >= 2


@pytest.mark.parametrize(
    "rate",
    [
        lambda m: m / 10 if isinstance(m, float) else 0.01,
        lambda m: m / 10 if type(m) is float else m / 20,
        lambda m: m / 10 if np.isscalar(m) else 0.01,
        lambda m: m / 10 if not hasattr(m, "shape") else 0.01,
        lambda m: {"0.25": 0.025}.get(str(m), 0.05),
        lambda m: {"0.5": 0.025}.get(f"{2 * m}", 0.05),
    ],
)
def test_an_axis_whose_type_is_tested_or_that_is_turned_into_text(rate):
    optimizers, grid = (
        {"gd": lambda m, rate=rate: optax.sgd(rate(m), momentum=m)},
        {"m": [0.25, 0.5]},
    )
    result = inorm.sweep(inorm.LinearProblem(X, Y), optimizers, grid, steps=20, keep_params=True)
    for m in grid["m"]:
        w = velocity = np.zeros(20)
        for _ in range(20):
            velocity = m * velocity + X.T @ (X @ w - Y) / 8
            w = w - m / 10 * velocity
        assert relative_error(result.params.sel(m=m).squeeze(), w) < 1e-4


def test_an_axis_that_only_python_numbers_reach():
    optimizers = {"gd": lambda rate: optax.sgd(0.0 if isinstance(rate, jax.Array) else rate)}
    result = inorm.sweep(
        inorm.LinearProblem(X, Y), optimizers, {"rate": [0.1]}, steps=3, keep_params=True
    )
    assert relative_error(result.params.squeeze(), descend(X, Y, 0.1, 3)[-1]) < 1e-5


def test_a_problem_or_a_metric_may_test_a_type_too():
    doubled = lambda x: 2 * x if isinstance(x, float) else x
    problem = lambda key, level: with_targets(key, jnp.full(8, doubled(level)))
    np.testing.assert_array_equal(first_targets(problem, {"level": [1.0, 3.0]}), [2, 6])
    metrics = {"twice": lambda problem, w, level: doubled(level)}
    fixed, grid = inorm.LinearProblem(X, Y), {"level": [1.0, 3.0]}
    result = inorm.sweep(fixed, {"gd": optax.sgd(0.1)}, grid, steps=1, metrics=metrics)
    np.testing.assert_array_equal(result.twice.isel(step=0).squeeze(), [2, 6])


def test_an_axis_that_counts_steps():
    optimizers = {"gd": lambda k: optax.chain(optax.apply_every(k), optax.sgd(0.05))}
    result = inorm.sweep(
        inorm.LinearProblem(X, Y), optimizers, {"k": [1, 2]}, steps=6, keep_params=True
    )
    for k in (1, 2):
        expected = descend(X, Y, 0.05 * k, 6 // k)[-1]
        assert relative_error(result.params.sel(k=k).squeeze(), expected) < 1e-5


def test_an_axis_named_batch_size_sets_the_batches():
    problem = lambda key: inorm.LinearProblem(
        X + 0 * jax.random.normal(key), Y, lambda f, y: (f - y) ** 2 / 2
    )
    optimizers = {
        "scaled": lambda batch_size: optax.sgd(0.01 * batch_size),
        "fixed": optax.sgd(0.02),
    }
    grid = {"batch_size": [2, 8]}
    result = inorm.sweep(problem, optimizers, grid, steps=9, seeds=2, keep_params=True)
    for size in grid["batch_size"]:
        batches = np.asarray(inorm.batch_indices(jax.random.key(1), 8, size, 9))
        for name, rate in (("scaled", 0.01 * size), ("fixed", 0.02)):
            found = result.params.sel(optimizer=name, seed=1, batch_size=size)
            assert relative_error(found, descend(X, Y, rate, 9, batches=batches)[-1]) < 1e-5
    with pytest.raises(ValueError, match="both an argument and a grid axis"):
        inorm.sweep(problem, optimizers, grid, steps=9, batch_size=2)


@pytest.mark.parametrize("name", ["steps", "seed", "seeds", "record"])
def test_no_other_axis_is_named_after_a_setting(name):
    factory = lambda problem, steps=1, seed=1, seeds=1, record=1: optax.sgd(0.1)
    with pytest.raises(ValueError, match="rename it"):
        inorm.sweep(inorm.LinearProblem(X, Y), {"gd": factory}, {name: [1, 2]}, steps=2)


@contextlib.contextmanager
def configured(name, value):
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def drawn(key):
    return inorm.LinearProblem(X, jax.random.normal(jax.random.split(key)[1], (8,)))


@pytest.mark.parametrize("generator", ["rbg", pytest.param("unsafe_rbg", marks=pytest.mark.slow)])
def test_batched_seeds_draw_what_each_would_alone(generator, monkeypatch):
    monkeypatch.setattr(Placement, "instances_per_call", lambda *_: 3)
    with configured("jax_default_prng_impl", generator):
        options = {"steps": 12, "seeds": 3, "batch_size": 4, "keep_params": True, "record": 1}
        result = inorm.sweep(drawn, {"gd": optax.adagrad(0.1)}, **options)
        key = jax.random.key(1)
        y, batches = np.float64(drawn(key).y), np.asarray(inorm.batch_indices(key, 8, 4, 12))
        np.testing.assert_array_equal(inorm.batch_indices(key, 8, 4, 5), batches[:5])
    expected = descend(X, y, 0.1, 12, adagrad=True, batches=batches)[-1]
    assert relative_error(result.params[0, 1], expected) < 1e-5


def test_a_changed_jax_setting_takes_effect_and_is_no_checkpoints(tmp_path):
    before = first_targets(drawn, checkpoint=tmp_path)
    with configured("jax_threefry_partitionable", False):
        assert before != first_targets(drawn) == drawn(jax.random.key(0)).y[0]
        with pytest.raises(ValueError, match="another sweep"):
            first_targets(drawn, checkpoint=tmp_path)


@pytest.mark.parametrize("route", ["spectral", "reduced", "compressed", "general"])
def test_strict_promotion(route):
    rows = X[:, :3] if route == "compressed" else X
    options = {"steps": 6, "keep_params": True, "route": route}
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        problem = inorm.LinearProblem(rows, Y)
        result = inorm.sweep(problem, {"gd": optax.sgd}, {"learning_rate": [0.05]}, **options)
        if route == "general":  # by itself, Adam does not run under strict promotion
            first = inorm.train(problem, optax.adam(0.1), steps=1).params
            np.testing.assert_allclose(first, 0.1 * np.sign(Y @ X), rtol=1e-4)
    assert relative_error(result.params.squeeze(), descend(rows, Y, 0.05, 6)[-1]) < 1e-4


def test_whole_numbers_stay_exact(tmp_path):
    metrics = {"count": lambda problem, w: 2**24 + 1}
    run = inorm.train(inorm.LinearProblem(X, Y), optax.sgd(0.1), steps=1, metrics=metrics)
    assert run.metrics["count"].tolist() == [2**24 + 1] * 2
    options = {"steps": 1, "metrics": {"count": lambda problem, w: jnp.int32(2**24 + 1)}}
    options |= {"checkpoint": tmp_path, "keep_state": True}
    for steps in (2, 2, 4):
        options["steps"] = steps
        result = inorm.sweep(inorm.LinearProblem(X, Y), {"gd": optax.sgd(0.1)}, **options)
        assert (result["count"].values.astype(np.int64) == 2**24 + 1).all()
