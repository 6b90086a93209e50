"""Optimizers that evaluate the loss or the model, on a part of parameters that interact."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from tests.oracles import gaussian, gradient, optax_loop, relative_error

X, Y, RATE = gaussian(0, 8, 3), gaussian(1, 8), 0.1
START = {"b": np.float32(0.5), "w": np.zeros(3, np.float32)}
# Each with its first step for a gradient g. That of the line search is accepted at once.
OPTIMIZERS = {
    "newton": (inorm.newton(1.0, damping=0.0), lambda g: np.linalg.solve(X.T @ X / 8, g)),
    "armijo_pgd": (inorm.armijo_pgd(RATE), lambda g: RATE * g),
    "accelerated_pgd": (inorm.accelerated_pgd(RATE), lambda g: RATE * g),
}


def model(params, x):
    return x @ params["w"] + params["b"]


def on_the_weights(optimizer):
    return optax.partition({"w": optimizer, "b": optax.sgd(RATE)}, {"w": "w", "b": "b"})


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_in_train_they_work_on_their_part(name):
    (optimizer, move), w, b = OPTIMIZERS[name], np.zeros(3), 0.5
    for _ in range(2):
        w, b = w - move(gradient("squared", X, Y - b, w)), b - RATE * np.mean(X @ w + b - Y)
    problem = inorm.ModelProblem(model, START, X, Y)
    found = inorm.train(problem, on_the_weights(optimizer), steps=2, record=1).params
    assert relative_error(np.append(found["w"], found["b"]), np.append(w, b)) < 1e-5


@pytest.mark.parametrize("name", [*OPTIMIZERS, "natural_gradient"])
def test_where_the_other_leaves_are_unknown_they_say_so(name):
    natural = lambda: inorm.natural_gradient(RATE, model, X, damping=1.0)
    optimizer = on_the_weights(OPTIMIZERS[name][0] if name in OPTIMIZERS else natural())
    loss = lambda params: jnp.sum((model(params, X) - Y) ** 2)
    with pytest.raises(ValueError, match=f"{name} sees only its own leaves"):
        jax.eval_shape(lambda: optax_loop(optimizer, loss, START, 1))
