"""A grid axis gives what Python's own numbers would."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.tracing import programs
from tests.oracles import descend, gaussian, optax_loop, relative_error

X, Y = gaussian(0, 8, 20), gaussian(1, 8)
PROBLEM = inorm.LinearProblem(X, Y)
RATES = {
    "a negative power": (lambda k: 10**-k, [1, 2, 3]),
    "a square past int32": (lambda m: 1e9 / m**2, [100_000, 200_000]),
    "a whole number past float32": (lambda m: (m % 10) / 100, [2**24 + 1, 2**40 + 3]),
    "a product past float32": (lambda m: (m * m % 7) / 100, [12_345, 54_321]),
    "a cancellation": (lambda b: 1e7 * (1 - b), [1 - 1e-8, 1 - 3e-9]),
    "an underflow": (lambda t: t * t * 1e30 * 1e29, [1e-30, 5e-31]),
    "a floor": (lambda x: (x * 100 // 1 - 25) / 100, [0.29, 0.3]),
    "a threshold": (lambda f: jnp.sum(jnp.arange(100) < f * 100) / 500, [0.15, 0.3]),
    "a Python test": (lambda k: 0.1 if k > 1 else 0.01, [1, 2]),
    "the math module": (lambda k: math.exp(-k), [2, 3.5]),
    "an index": (lambda k: [0.1, 0.03, 0.01][k], [0, 2]),
    "a shift": (lambda k: 1 / (1 << k), [4, 6]),
}


def assert_rates(result, rates):
    for found, rate in zip(result.params[0, 0], rates, strict=True):
        assert relative_error(found, descend(X, Y, float(rate), 5)[-1]) < 1e-4


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", RATES)
def test_an_optimizers_axis(name):
    rate, values = RATES[name]
    optimizers = {"gd": lambda problem, k: inorm.pgd(rate(k))}
    result = inorm.sweep(PROBLEM, optimizers, {"k": values}, steps=5, keep_params=True)
    assert_rates(result, map(rate, values))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["a negative power", "a cancellation", "a Python test"])
@pytest.mark.parametrize("user", ["the problem", "both"])
def test_a_problems_axis(name, user):
    rate, values = RATES[name]

    def problem(key, k):
        scale = rate(k) ** 0.5 if user == "the problem" else 1
        return inorm.LinearProblem(scale * (X + 0 * jax.random.normal(key)), scale * jnp.asarray(Y))

    optimizers = {"gd": lambda problem, k: inorm.pgd(rate(k)) if user == "both" else inorm.pgd(1.0)}
    result = inorm.sweep(problem, optimizers, {"k": values}, steps=5, keep_params=True)
    assert_rates(result, map(rate, values))


OPERATIONS = [
    lambda x, c: x * c,
    lambda x, c: x + c,
    lambda x, c: x**2,
    lambda x, c: x // c,
    lambda x, c: x % c,
    lambda x, c: 2 ** -(x % 9),
    lambda x, c: max(x, c),
]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("seed", range(6))
def test_a_traced_axis_equals_the_same_axis_made_static(seed):
    rng = np.random.default_rng(seed)
    program = [(rng.choice(OPERATIONS), int(rng.integers(2, 10**4))) for _ in range(3)]

    def factory(problem, k):
        for operation, constant in program:
            k = operation(k, constant)
        return optax.sgd((1 + k % 13) / 200)

    grid = {"k": rng.choice(10**5, 3, replace=False).tolist()}
    traced, static = (
        inorm.sweep(PROBLEM, {"sgd": factory}, grid, steps=5, keep_params=True, static=static)
        for static in ((), "k")
    )
    np.testing.assert_allclose(traced.params, static.params, atol=1e-5)


@pytest.mark.parametrize("make, route", [(optax.sgd, "reduced"), (optax.adam, "general")])
def test_a_schedule_that_tests_its_peak_in_python_is_still_one_program(make, route):
    def factory(problem, decay, learning_rate):
        schedule = optax.warmup_cosine_decay_schedule(0.0, learning_rate, 2, 7)
        return optax.chain(optax.add_decayed_weights(decay), make(schedule))

    before, grid = (
        set(programs._compiled),
        {"decay": [0.0, 0.5], "learning_rate": [0.1, 0.03, 0.01]},
    )
    result = inorm.sweep(PROBLEM, {"warm": factory}, grid, steps=7, keep_params=True)
    assert len(set(programs._compiled) - before) == 1 and result.route.item() == route
    for decay, rate in [(0.0, 0.03), (0.5, 0.01)]:
        expected, _ = optax_loop(factory(None, decay, rate), PROBLEM.train_loss, np.zeros(20), 7)
        found = result.params.sel(decay=decay, learning_rate=rate)[0, 0]
        assert relative_error(found, expected) < 1e-4


def test_an_axis_leaves_a_fixed_value_alone():
    optimizers = {"fixed": functools.partial(inorm.pgd, momentum=0.9), "tuned": inorm.pgd}
    grid = {"learning_rate": [0.05], "momentum": [0.0, 0.5]}
    result = inorm.sweep(PROBLEM, optimizers, grid, steps=5, keep_params=True).squeeze()
    for index, momenta in enumerate([(0.9, 0.9), (0.0, 0.5)]):
        for found, momentum in zip(result.params[index], momenta, strict=True):
            assert relative_error(found, descend(X, Y, 0.05, 5, momentum=momentum)[-1]) < 1e-5


def test_a_real_mistake_in_a_factory_is_reported_with_its_values():
    def factory(problem, k):
        raise KeyError(f"no entry {k}")

    with pytest.raises(KeyError, match="no entry 3"):
        inorm.sweep(PROBLEM, {"gd": factory}, {"k": [3, 4]}, steps=1)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"steps": 10**10}, "steps must be at most"),
        ({"steps": 10**9, "record": 10**9}, "record must be at most"),
        ({"steps": 1, "seeds": 10**9}, "at most 10,000,000 seeds"),
        ({"steps": 1, "seeds": range(10**9)}, "at most 10,000,000 seeds"),
        ({"steps": 1, "grid": {"learning_rate": range(10**9)}}, "more than 10,000,000 values"),
    ],
)
def test_counts_past_a_limit_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        inorm.sweep(PROBLEM, {"gd": lambda problem, learning_rate=0.1: inorm.pgd(0.1)}, **options)


def test_train_refuses_more_steps_than_int32_counts():
    with pytest.raises(ValueError, match="steps must be at most"):
        inorm.train(PROBLEM, inorm.pgd(0.1), steps=10**10)
