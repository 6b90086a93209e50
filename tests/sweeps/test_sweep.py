import logging
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.sweeps.placement import Placement
from implicit_norms.tracing import programs
from tests.oracles import definite, descend, gaussian, mean_loss, relative_error

X, Y = gaussian(0, 6, 10), gaussian(1, 6)
GD = {"gd": lambda problem, learning_rate: inorm.pgd(learning_rate)}
RATES = {"learning_rate": [0.03, 0.1]}


def fresh(key, noise=0.0, width=10):
    rows = jax.random.normal(key, (6, width))
    return inorm.LinearProblem(rows, rows[:, 0] + noise * Y)


def data(seed, **arguments):
    problem = fresh(jax.random.key(seed), **arguments)
    return np.float64(problem.X), np.float64(problem.y)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["a seed a call", "seeds together, lanes in chunks"])
def test_axes_reach_the_functions_that_name_them(layout, monkeypatch):
    if layout != "a seed a call":
        monkeypatch.setattr(Placement, "instances_per_call", lambda *_: 4)
        monkeypatch.setattr(Placement, "lanes_per_call", lambda *_: 2)
    counts = []
    result = inorm.sweep(
        fresh,
        {
            "gd": lambda problem, learning_rate, noise: inorm.pgd(learning_rate / (1 + noise)),
            "adagrad": optax.adagrad,
            "fixed": inorm.pgd(0.05),
        },
        {
            "learning_rate": {"gd": [0.1, 0.03, 0.01], "adagrad": [0.1, 0.5]},
            "width": [8, 10],
            "noise": [0.0, 0.5, 1.0],
        },
        static="width",
        steps=12,
        seeds=[7, 3, 11],
        batch_size=2,
        keep_params=True,
        progress=lambda done, total: counts.append((done, total)),
    )
    assert result.train_loss.dims == (
        "optimizer",
        "seed",
        "learning_rate",
        "width",
        "noise",
        "step",
    )
    assert result.learning_rate.values.tolist() == [0.01, 0.03, 0.1, 0.5]
    assert counts[-1] == (108, 108)
    ran = result.ran.all(["seed", "width", "noise"]).values.astype(int).tolist()
    assert ran == [[1, 1, 1, 0], [0, 0, 1, 1], [1, 1, 1, 1]]
    for index in np.ndindex(result.ran.shape):
        run = result.isel(dict(zip(result.ran.dims, index, strict=True)))
        if not run.ran:
            assert run.train_loss.isnull().all() and not run.diverged
            continue
        name, seed, rate, width, noise = (run[dim].item() for dim in result.ran.dims)
        rate = {"gd": rate / (1 + noise), "adagrad": rate, "fixed": 0.05}[name]
        rows, y = data(seed, noise=noise, width=width)
        batches = np.asarray(inorm.batch_indices(jax.random.key(seed), 6, 2, 12))
        w = descend(rows, y, rate, 12, adagrad=name == "adagrad", batches=batches)[-1]
        assert relative_error(run.params[:width], w) < 1e-5
        assert run.params[width:].isnull().all()


def test_fixed_data_fill_every_seed_and_strings_are_static():
    result = inorm.sweep(
        inorm.LinearProblem(X, Y),
        {"gd": lambda problem, norm: inorm.pgd(0.1, {"l2": None, "scaled": 0.5}[norm])},
        {"norm": ["l2", "scaled"]},
        steps=5,
        seeds=3,
    )
    expected = [mean_loss("squared", X, Y, descend(X, Y, rate, 5)[-1]) for rate in (0.1, 0.05)]
    np.testing.assert_allclose(result.train_loss.sel(step=5)[0], [expected] * 3, rtol=1e-5)


def test_an_axis_of_negative_exponents_is_not_integer_arithmetic():
    optimizers = {"gd": lambda problem, exponent: inorm.pgd(10**exponent)}
    result = inorm.sweep(fresh, optimizers, {"exponent": [-2, -1]}, steps=3, keep_params=True)
    assert relative_error(result.params[0, 0, 0], descend(*data(0), 0.01, 3)[-1]) < 1e-5


def test_a_problem_function_may_use_numpy():
    def from_numpy(key):
        seed = int(jax.random.key_data(key)[1])
        return inorm.LinearProblem(gaussian(seed, 6, 10), Y)

    result = inorm.sweep(from_numpy, {"gd": inorm.pgd(0.1)}, steps=5, seeds=3, keep_params=True)
    for seed in range(3):
        expected = descend(gaussian(seed, 6, 10), Y, 0.1, 5)[-1]
        assert relative_error(result.params[0, seed], expected) < 1e-5
    stream = np.random.default_rng(0)
    ignores_key = lambda key: inorm.LinearProblem(stream.normal(size=(6, 10)), Y)
    result = inorm.sweep(ignores_key, {"gd": inorm.pgd(0.1)}, steps=5, seeds=3)
    assert len(np.unique(result.train_loss.sel(step=5))) == 3


@pytest.mark.parametrize("route", ["spectral", "reduced", "general"])
def test_a_diverged_run_is_flagged_and_leaves_the_others_alone(route):
    def run(rate):
        grid = {"learning_rate": [0.1, rate]}
        return inorm.sweep(fresh, GD, grid, steps=300, seeds=2, route=route)

    calm, wild = run(0.05), run(50.0)
    assert wild.diverged.values[0].tolist() == [[False, True]] * 2
    np.testing.assert_array_equal(wild.train_loss[:, :, 0], calm.train_loss[:, :, 0])


@pytest.mark.slow
def test_a_second_call_compiles_nothing_and_is_never_stale(caplog):
    settings = {"scale": 1.0, "P": definite(0, 10)}

    def run(rates, seeds):
        optimizers = {
            "pgd": lambda problem, rate: inorm.pgd(settings["scale"] * rate, settings["P"]),
            "span": lambda problem, rate: inorm.projected(
                optax.adagrad(rate), inorm.data_span(problem.X)
            ),
            "switch": lambda problem, rate: inorm.switch_to_gd(optax.adam(rate), rate, 3),
        }
        metrics = ["train_loss", "outside_span", {"first": lambda problem, w: w[0]}]
        return inorm.sweep(
            fresh, optimizers, {"rate": rates}, steps=7, seeds=seeds, metrics=metrics
        )

    def compilations(*arguments):
        caplog.clear()
        before = set(programs._compiled)
        with caplog.at_level(logging.WARNING), jax.log_compiles():
            result = run(*arguments)
        logged = sum("ompil" in record.message for record in caplog.records)
        return result, logged + len(set(programs._compiled) - before)

    assert compilations([0.01, 0.02], [0, 1])[1] > 0
    settings["P"] = definite(1, 10)
    assert compilations([0.03, 0.04], [5, 6])[1] == 0
    settings["scale"] = 2.0
    expected = descend(*data(5), 0.06, 7, P=settings["P"])[-1, 0]
    result = run([0.03, 0.04], [5, 6])
    assert result["first"].sel(optimizer="pgd", seed=5, rate=0.03, step=7) == pytest.approx(
        expected, rel=1e-4
    )


def compiled_program(d, steps):
    rows, P = gaussian(0, 20, d), inorm.inverse_covariance(gaussian(1, 20, d), damping=1.0)
    optimizer = inorm.projected(optax.chain(inorm.pgd(0.01, P)), inorm.data_span(rows))
    inorm.sweep(inorm.LinearProblem(rows, rows[:, 0]), {"pgd": optimizer}, steps=steps, record=10)
    return next(reversed(programs._compiled.values())).executable


@pytest.mark.slow
def test_the_program_grows_with_neither_the_data_nor_the_steps():
    small, wide, long = (
        compiled_program(50, 100),
        compiled_program(5000, 100),
        compiled_program(50, 10**4),
    )
    assert len(wide.as_text()) < 2 * len(small.as_text())
    assert wide.memory_analysis().argument_size_in_bytes > 3 * 20 * 5000 * 4
    assert long.memory_analysis().temp_size_in_bytes <= small.memory_analysis().temp_size_in_bytes


def test_traced_data_may_be_huge_but_not_infinite():
    def with_entries(key, size):
        rows = jnp.full((6, 10), 3e38) + jax.random.uniform(key)
        return inorm.LinearProblem(rows.at[2, :2].set(jnp.stack([size, -size])), Y)

    call = lambda size: inorm.sweep(with_entries, {"sgd": optax.sgd(0.0)}, {"size": size}, steps=1)
    assert call([3e38]).ran.all()
    with pytest.raises(ValueError, match="size=inf: X has NaN or infinite"):
        call([np.inf])


@pytest.mark.slow
def test_checks_on_traced_values_still_raise_and_warn():
    def spoiled(key):
        rows = jax.random.normal(key, (6, 10))
        return inorm.LinearProblem(jnp.where(jax.random.key_data(key)[1] == 2, jnp.nan, rows), Y)

    with pytest.raises(ValueError, match="Seed 2: X has NaN"):
        inorm.sweep(spoiled, GD, RATES, steps=3, seeds=4)
    three_classes = lambda key: inorm.LinearProblem(fresh(key).X, jnp.arange(6) % 3, "logistic")
    with pytest.raises(ValueError, match="two-valued"):
        inorm.sweep(three_classes, GD, RATES, steps=3)
    indefinite = {"pgd": lambda problem: inorm.pgd(0.1, jnp.eye(10) - problem.X.T @ problem.X)}
    with pytest.raises(ValueError, match="optimizer 'pgd': The preconditioner is indefinite"):
        inorm.sweep(fresh, indefinite, steps=3)
    barely = lambda problem: inorm.pgd(0.1, inorm.inverse_covariance(problem.X, damping=1e-7))
    with pytest.warns(inorm.PrecisionWarning, match="little damping"):
        inorm.sweep(fresh, {"pgd": barely}, steps=3)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"grid": {"learning_rate": []}}, "'learning_rate' is empty"),
        ({"grid": {}}, "takes 'learning_rate', but the grid has no such axis"),
        ({"grid": {"learning_rate": 0.1}}, "must be a list"),
        ({"grid": {"learning_rate": [0.1, 0.1]}}, "repeats"),
        ({"grid": {"learning_rate": [np.nan]}}, "NaN"),
        ({"grid": {"learning_rate": [-1.0]}}, "learning_rate must be zero or more"),
        ({"grid": {**RATES, "momentum": [0.9]}}, "Nothing takes the grid axis 'momentum'"),
        ({"grid": {**RATES, "method": [1]}}, "cannot be named 'method'"),
        ({"grid": {"learning_rate": {"adam": [0.1]}}}, "optimizers that take it"),
        ({"grid": {**RATES, "width": [8, 9]}}, "static="),
        ({"static": ["rate"]}, "Unknown static axis"),
        ({"optimizers": {}}, "at least one"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": [1, 1]}, "seeds must be"),
        ({"route": "fast"}, "Unknown route"),
        ({"metrics": {"seed": "norm"}}, "cannot be named 'seed'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        inorm.sweep(fresh, **{"optimizers": GD, "grid": RATES, "steps": 3, **arguments})


def test_float64_from_a_context_manager_reaches_the_worker_threads():
    with jax.enable_x64(True):
        result = inorm.sweep(fresh, GD, RATES, steps=3, seeds=3, keep_params=True)
        expected = descend(*data(2), 0.1, 3)[-1]
    assert relative_error(result.params[0, 2, 1], expected) < 1e-12


def test_a_terminal_gets_a_bar_and_a_log_one_for_each_quarter(capsys, monkeypatch):
    def shown(progress):
        inorm.sweep(fresh, GD, RATES, steps=3, seeds=8, progress=progress)
        return capsys.readouterr().err

    assert shown(None) == ""
    assert set(re.findall(r"(\d+)/16", shown(True))) == {"0", "4", "8", "12", "16"}
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert "100%|" in shown(True)
    assert shown(False) == ""
