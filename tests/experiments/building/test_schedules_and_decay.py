"""Schedules, weight decay and Optax's optimizers, against loops and closed forms in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.experiments import ConfigError
from implicit_norms.experiments.building.assembly import optimizer_factory, read_optimizer
from implicit_norms.experiments.building.optimizers import KINDS
from implicit_norms.experiments.building.predictions import is_predictable
from implicit_norms.experiments.loading import parse_config
from implicit_norms.experiments.sweeping import sweep_config
from implicit_norms.transforms.conventions import optax_factories

X, Y = np.array([[1.0, 2.0, 0.0], [0.5, -1.0, 1.0]]), np.array([1.0, -2.0])
PROBLEM, T = inorm.LinearProblem(X, Y), np.arange(12)


def table(steps=10, **given):
    return read_optimizer(given, "it", {}, steps)


def end(optimizer, steps):
    return inorm.train(PROBLEM, optimizer, steps=steps, record=[]).params


AFTER_TWO = np.clip((T - 2) / 8, 0, 1)


@pytest.mark.parametrize(
    "schedule, expected",
    [
        ("linear", np.maximum(1 - T / 10, 0)),
        ({"kind": "linear", "steps": 4, "final": 0.5}, np.maximum(1 - T / 8, 0.5)),
        ({"kind": "constant", "warmup_steps": 4}, np.minimum(T / 4, 1)),
        (
            {"kind": "cosine", "warmup_steps": 2, "final": 0.2},
            np.minimum(T / 2, 0.6 + 0.4 * np.cos(np.pi * AFTER_TWO)),
        ),
        ({"kind": "exponential", "final": 0.01}, 0.01 ** np.minimum(T / 10, 1)),
        ("inverse_sqrt", (1 + np.minimum(T, 10)) ** -0.5),
        (
            {"kind": "piecewise", "boundaries": [4, 8], "warmup_steps": 2},
            np.minimum(T / 2, 0.1 ** (T // 4)),
        ),
    ],
)
def test_a_schedule_is_a_factor_on_the_step_size(schedule, expected):
    keys = table(kind="sgd", learning_rate=3, schedule=schedule)
    np.testing.assert_allclose(jax.jit(jax.vmap(keys.rate))(T), 3 * expected, atol=1e-6)
    assert not is_predictable(keys)


def test_a_sweep_over_decay_and_a_scheduled_step_size_equals_the_loop():
    text = f"""
        data = {{ source = "points", inputs = {X.tolist()}, targets = {Y.tolist()}, train = 2 }}
        training = {{ steps = 10, seeds = 1, metrics = ["norm"] }}
        grid = {{ learning_rate = [0.1, 0.2], weight_decay = [0, 0.5] }}
        optimizers = [
          {{ kind = "sgd", schedule = "linear" }}, {{ kind = "adamw", b1 = 0, b2 = 0, eps = 1 }},
        ]"""
    found = sweep_config(parse_config(text, "name"))["norm"].isel(step=-1, seed=0)
    for rate, decay in [(0.1, 0), (0.2, 0.5)]:
        w, v = np.zeros((2, 3))
        for step in range(10):
            w = w - rate * (1 - step / 10) * (X.T @ (X @ w - Y) / 2 + decay * w)
            grad = X.T @ (X @ v - Y) / 2
            v = v - rate * (grad / (np.abs(grad) + 1) + decay * v)
        own = found.sel(learning_rate=rate, weight_decay=decay)
        np.testing.assert_allclose(own, np.linalg.norm([w, v], axis=1), rtol=1e-5)


@pytest.mark.parametrize(
    "given, steps",
    [
        ({"kind": "newton", "learning_rate": 1, "damping": 1e-6}, 1),
        ({"kind": "armijo_pgd", "learning_rate": 4}, 200),
        ({"kind": "lbfgs"}, 10),
    ],
)
def test_methods_that_read_the_loss_reach_the_ridge_solution(given, steps):
    optimizer = optimizer_factory(table(weight_decay=0.5, **given))(PROBLEM)
    ridge = np.linalg.solve(X.T @ X / 2 + 0.5 * np.eye(3), X.T @ Y / 2)
    np.testing.assert_allclose(end(optimizer, steps), ridge, atol=1e-3)


@pytest.mark.parametrize(
    "given, expected",
    [
        (
            {"kind": "rmsprop", "decay": 0.5, "centered": True},
            optax.rmsprop(0.1, 0.5, centered=True),
        ),
        ({"kind": "optax.adagrad"}, optax.adagrad(0.1)),
        ({"kind": "prodigy", "betas": [0.5, 0.6]}, optax.contrib.prodigy(0.1, (0.5, 0.6))),
    ],
)
def test_an_optax_optimizer_gets_its_own_arguments(given, expected):
    optimizer = optimizer_factory(table(learning_rate=0.1, **given))(PROBLEM)
    np.testing.assert_allclose(end(optimizer, 5), end(expected, 5), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", optax_factories())
def test_every_optax_optimizer_sweeps_as_its_own_loop_runs(name):
    axis = "max_learning_rate" if name == "polyak_sgd" else "learning_rate"
    text = f"""
        data = {{ source = "points", inputs = {X.tolist()}, targets = {Y.tolist()}, train = 2 }}
        training = {{ steps = 3, seeds = 1, metrics = ["norm"] }}
        optimizers = [{{ kind = "optax.{name}", {axis} = [0.01, 0.3] }}]"""
    found = sweep_config(parse_config(text, "name"))["norm"].sel({axis: 0.3, "step": 3})
    factory = getattr(optax, name, None) or getattr(optax.contrib, name)
    optimizer = optax.with_extra_args_support(factory(**{axis: 0.3}))
    loss = lambda w: jnp.mean((X @ w - Y) ** 2) / 2

    @jax.jit
    def step(w, state):
        value, grad = jax.value_and_grad(loss)(w)
        extra = {"obj_fn": loss} if name == "sophia" else {"value_fn": loss}
        updates, state = optimizer.update(grad, state, w, value=value, grad=grad, **extra)
        return w + updates, state

    w, state = jnp.zeros(3), optimizer.init(jnp.zeros(3))
    for _ in range(3):
        w, state = step(w, state)
    if name.startswith("schedule_free"):
        w = optax.contrib.schedule_free_eval_params(state, w)
    np.testing.assert_allclose(found.item(), np.linalg.norm(w), rtol=1e-3)


@pytest.mark.parametrize(
    "given, message",
    [
        ({"kind": "adamv"}, 'nearest is "adam'),
        ({"kind": "lion", "b_1": 0.5}, 'it.b_1: unknown key; the nearest is "b1"'),
        ({"kind": "lion", "b1": 2}, "it.b1: expected a number at least 0 and below 1"),
        ({"kind": "muon", "preconditioning": "none"}, "it: Optax refuses"),
        ({"kind": "sgd", "schedule": "cosin"}, 'it.schedule.kind: .* nearest is "cosine"'),
        ({"kind": "sgd", "schedule": {"kind": "linear", "warmup_steps": 10}}, "must be below"),
        ({"kind": "sgd", "schedule": {"kind": "piecewise", "boundaries": [10]}}, "below 10"),
        ({"kind": "sgd", "weight_decay": -1}, "it.weight_decay: expected a number at least 0"),
    ],
)
def test_mistakes(given, message):
    with pytest.raises(ConfigError, match=message):
        table(learning_rate=0.1, **given)


def test_a_new_optimizer_takes_a_class_and_one_line(monkeypatch):
    class Doubled(KINDS["adagrad"]):
        def build(self, parts):
            return optax.sgd(2 * self.rate)

    monkeypatch.setitem(KINDS, "doubled", Doubled)
    optimizer = optimizer_factory(table(kind="doubled", learning_rate=0.1))(PROBLEM)
    np.testing.assert_allclose(end(optimizer, 1), 0.2 * X.T @ Y / 2, atol=1e-7)
