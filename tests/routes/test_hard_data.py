"""Every route in float32, on data that invite a shortcut to lose something."""

import jax
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from tests.oracles import descend, gaussian, relative_error

pytestmark = [
    pytest.mark.accuracy,
    pytest.mark.filterwarnings("ignore::implicit_norms.PrecisionWarning"),
]


def hard(kind, seed, n, d):
    X = gaussian(seed, n, d)
    if kind == "one huge column":
        X[:, 1] = 1e7 * (1 + 0.3 * X[:, 1])
    if kind == "repeated rows":
        X = X[np.arange(n) % 5]
    if kind == "deficient rank":
        X = X[:, :4] @ gaussian(seed + 1, 4, d)
    return np.float64(np.float32(X)), np.float64(np.float32(gaussian(seed + 2, n)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(20, 50), (50, 12)], ids=["wide", "tall"])
def test_each_route_stays_near_the_float64_loop(shape):
    kinds = ["plain", "one huge column", "repeated rows", "deficient rank"]
    data = [hard(kind, seed, *shape) for kind in kinds for seed in (0, 10)]
    top = lambda problem: jax.numpy.sum(problem.X**2) / len(problem.X)
    constant = lambda rate: lambda step: rate * (step >= 0)
    optimizers = {
        "linear": lambda p: optax.sgd(1 / top(p), 0.9),
        "scheduled": lambda p: optax.sgd(constant(1 / top(p)), 0.9),
        "adagrad": lambda p: optax.adagrad(0.01),
    }
    problems = [inorm.LinearProblem(X, y) for X, y in data]
    auto, general = (
        inorm.sweep(problems, optimizers, steps=300, record=1, keep_params=True, route=route)
        for route in ("auto", "general")
    )
    firsts = [route.split("+")[0] for route in auto.route.values]
    assert firsts == ["spectral", "reduced", "general" if shape[0] < shape[1] else "compressed"]
    for seed, (X, y) in enumerate(data):
        heavy_ball = descend(X, y, len(X) / np.sum(X**2), 300, momentum=0.9)[-1]
        exact = [heavy_ball, heavy_ball, descend(X, y, 0.01, 300, adagrad=True)[-1]]
        for index, expected in enumerate(exact):
            loop_error = relative_error(general.params[index, seed], expected)
            assert relative_error(auto.params[index, seed], expected) < max(1e-3, 10 * loop_error)


def with_a_huge_column():
    X = gaussian(0, 50, 80)
    y = X[:, 2:7].sum(1)
    X[:, 1] = 1e7 * (1 + 0.3 * X[:, 1])
    return inorm.LinearProblem(X, y)


@pytest.mark.parametrize("how", ["sweep", "train", "train under jit"])
def test_a_basis_that_dropped_a_real_direction_is_not_used(how):
    newton = inorm.newton(0.5, damping=1e-3)
    last = lambda problem: inorm.train(problem, newton, steps=40, record=1).metrics["train_loss"][
        -1
    ]
    if how == "sweep":
        result = inorm.sweep(with_a_huge_column(), {"newton": newton}, steps=40, record=1)
        assert result.route.item() == "general" and "the data" in result.route_reason.item()
        loss = result.train_loss[0, 0, -1]
    else:
        loss = (jax.jit(last) if "jit" in how else last)(with_a_huge_column())
    assert loss < 1e-9


def test_only_the_seed_that_needs_it_leaves_the_route():
    problems = [inorm.LinearProblem(gaussian(1, 50, 80), gaussian(2, 50)), with_a_huge_column()]
    result = inorm.sweep(problems, {"newton": inorm.newton(0.5, damping=1e-3)}, steps=40, record=1)
    assert result.route.item() == "reduced+general"
    assert result.train_loss[0, :, -1].max() < 1e-9
