import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import implicit_norms as inorm
from tests.ntk.test_empirical import PARAMS, X, differences, network

Y = np.random.default_rng(6).normal(size=(7, 2))
CLASSES = np.array([0, 1, 1, 0, 1, 0, 0])
F = network(PARAMS, X, np)


@pytest.mark.parametrize(
    "loss, y, slopes",
    [
        ("squared", Y, F - Y),
        ("logistic", Y > 0, scipy.special.expit(F) - (Y > 0)),
        ("softmax", CLASSES, scipy.special.softmax(F, axis=1) - np.eye(2)[CLASSES]),
    ],
)
def test_a_step_follows_the_gradient_of_the_trainable_leaves(loss, y, slopes):
    trainable = {"w": True, "b": True, "v": False}
    problem = inorm.ModelProblem(network, PARAMS, X, y, loss, trainable=trainable)
    params = inorm.train(problem, inorm.pgd(0.5), steps=1).params
    moved = np.concatenate([np.ravel(params[name] - PARAMS[name]) for name in "bw"])
    np.testing.assert_allclose(moved, -0.5 * slopes.ravel() @ differences(X, "bw") / 7, atol=1e-5)
    assert params["v"] is None


def test_softmax_loss_and_accuracy():
    problem = inorm.ModelProblem(network, PARAMS, X, CLASSES, "softmax", test=(X[:3], CLASSES[:3]))
    run = inorm.train(problem, inorm.pgd(0.1), steps=1, metrics=["test_loss", "train_accuracy"])
    expected = -scipy.special.log_softmax(F, axis=1)[np.arange(3), CLASSES[:3]].mean()
    np.testing.assert_allclose(run.metrics["test_loss"][0], expected, rtol=1e-5)
    np.testing.assert_allclose(run.metrics["train_accuracy"][0], np.mean(F.argmax(1) == CLASSES))


def test_a_sweep_starts_each_seed_afresh_and_matches_a_numpy_loop():
    def start(key):
        return jax.random.normal(key, (3,))

    result = inorm.sweep(
        lambda key: inorm.ModelProblem(lambda w, x: jnp.tanh(x @ w), start(key), X, Y[:, 0]),
        {"gd": lambda problem, learning_rate: inorm.pgd(learning_rate)},
        grid={"learning_rate": [0.1, 0.3]},
        steps=20,
        seeds=2,
        keep_params=True,
    )
    for seed in (0, 1):
        w = np.float64(start(jax.random.key(seed)))
        for _ in range(20):
            f = np.tanh(X @ w)
            w -= 0.3 * X.T @ ((f - Y[:, 0]) * (1 - f**2)) / 7
        found = result["params"].sel(optimizer="gd", seed=seed, learning_rate=0.3)
        np.testing.assert_allclose(found, w, atol=1e-5)


@pytest.mark.slow
def test_the_linearised_problem_keeps_the_initial_outputs():
    problem = inorm.ModelProblem(network, PARAMS, X, Y, test=(X + 1, Y), unlabeled=X[:2])
    linear = problem.linearize()
    np.testing.assert_allclose(linear.X, differences(X), atol=1e-5)
    np.testing.assert_allclose(linear.unlabeled, differences(X[:2]), atol=1e-5)
    np.testing.assert_allclose(linear.test.offset, network(PARAMS, X + 1, np).ravel(), atol=1e-5)
    w = np.linspace(-1, 1, 24)
    expected = np.mean((F.ravel() + differences(X) @ w - Y.ravel()) ** 2) / 2
    np.testing.assert_allclose(linear.train_loss(w), expected, rtol=1e-5)


def test_a_linearisation_that_cannot_fit_is_refused():
    x = np.ones(10**6, np.float32)
    with pytest.raises(MemoryError, match="GB.*jacobian_span"):
        inorm.ModelProblem(lambda w, x: x * w[0], jnp.zeros(10**7), x, x).linearize()


@pytest.mark.parametrize(
    "change, message",
    [
        ({"y": Y[:5]}, "one row for each example"),
        ({"y": CLASSES}, "model has 2 outputs"),
        ({"y": CLASSES + 1, "loss": "softmax"}, "class numbers from 0 to 1"),
        ({"loss": "softmax"}, "sum to 1"),
        ({"loss": "logistic"}, "two"),
        ({"test": (X[:, :2], Y)}, "Examples of test x"),
        ({"test": X}, "must be a pair"),
        ({"x": X * np.inf}, "infinite"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        inorm.ModelProblem(network, PARAMS, **{"x": X, "y": Y, **change})
