"""Array metrics, what they may read, and the metrics of curvature."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import linprog

import implicit_norms as inorm
from tests.oracles import descend, gaussian, gradient, optax_loop, relative_error

X, Y = gaussian(0, 8, 20), gaussian(1, 8)
PROBLEM = inorm.LinearProblem(X, Y)


def test_a_metric_may_be_an_array_and_read_the_grid_the_step_and_the_state():
    metrics = {
        "weights": lambda problem, w: w.reshape(4, 5),
        "time": lambda problem, w, step, learning_rate: step * learning_rate,
        "velocity": lambda problem, w, opt_state: optax.tree.get(opt_state, "trace"),
        "above": lambda problem, w, level, unused=None: jnp.sum(w > level),
    }
    optimizers = {"heavy": lambda learning_rate: optax.sgd(learning_rate, 0.9)}
    grid = {"learning_rate": [0.01, 0.05], "level": [0.0, 0.02]}
    result = inorm.sweep(PROBLEM, optimizers, grid, steps=2, metrics=metrics).squeeze()
    assert result.weights.dims[-3:] == ("step", "weights_dim_0", "weights_dim_1")
    path, last = descend(X, Y, 0.05, 2, momentum=0.9), result.isel(learning_rate=1, level=1, step=2)
    assert relative_error(last.weights, path[2].reshape(4, 5)) < 1e-5
    assert relative_error(last.velocity, (path[1] - path[2]) / 0.05) < 1e-5
    assert (last.time, last.above) == (pytest.approx(0.1), np.sum(path[2] > 0.02))
    assert "reads the optimizer's state" in result.route_reason.item()
    with pytest.raises(ValueError, match="weights is an array"):
        inorm.select_best(result, "weights")
    with pytest.raises(ValueError, match="'time' takes .*learning_rate"):
        inorm.train(PROBLEM, optax.sgd(0.1), steps=1, metrics=metrics)


def test_schedule_free_is_scored_at_its_evaluation_parameters():
    optimizer = optax.contrib.schedule_free_sgd(0.1)
    training_point, state = optax_loop(optimizer, PROBLEM.train_loss, np.zeros(20), 9)
    expected = optax.contrib.schedule_free_eval_params(state, training_point)
    assert relative_error(training_point, expected) > 1e-2
    options = {"steps": 9, "evaluate": "schedule_free"}
    result = inorm.sweep(PROBLEM, {"free": optimizer, "sgd": optax.sgd(0.1)}, **options)
    losses = [PROBLEM.train_loss(w) for w in (expected, descend(X, Y, 0.1, 9)[-1])]
    np.testing.assert_allclose(result.train_loss[:, 0, -1], losses, rtol=1e-4)
    run = inorm.train(PROBLEM, optimizer, steps=9, evaluate=optax.contrib.schedule_free_eval_params)
    assert relative_error(run.params, expected) < 1e-5


@pytest.mark.mostly_slow
@pytest.mark.parametrize("examples, tolerance", [(8, 1e-6), (100, 0.2)])
def test_the_metrics_of_curvature_equal_the_dense_ones(examples, tolerance, x64):
    x, y, w0 = gaussian(0, examples, 12), gaussian(1, examples), gaussian(2, 12) / 3
    problem = inorm.ModelProblem(lambda w, x: jnp.tanh(x @ w), w0, x, y)
    adams = lambda problem, opt_state: 1 / (1e-3 + optax.tree.get(opt_state, "nu") ** 0.5)
    metrics = ["sharpness", "gradient_norm", "ntk_drift", {"P": inorm.metrics.sharpness(adams)}]
    run = inorm.train(problem, optax.adam(0.05), steps=6, record=1, metrics=metrics)
    w, state = optax_loop(optax.adam(0.05), problem.train_loss, w0, 6)
    f = np.tanh(x @ np.asarray(w))
    J, J0 = (x * (1 - np.tanh(x @ np.asarray(at)) ** 2)[:, None] for at in (w, w0))
    H = (J.T @ J - 2 * x.T * ((f - y) * f * (1 - f**2)) @ x) / examples
    found = {name: float(values[-1]) for name, values in run.metrics.items()}
    assert found["sharpness"] == pytest.approx(np.linalg.eigvalsh(H)[-1])
    assert found["P"] == pytest.approx(np.linalg.eigvals(np.diag(adams(0, state)) @ H).real.max())
    assert found["gradient_norm"] == pytest.approx(np.linalg.norm(J.T @ (f - y)) / examples)
    assert found["ntk_drift"] == pytest.approx(relative_error(J @ J.T, J0 @ J0.T), rel=tolerance)


def test_a_long_concrete_run_takes_a_shortcut_to_the_same_end():
    rows, y = gaussian(0, 20, 300), gaussian(1, 20)
    run = inorm.train(inorm.LinearProblem(rows, y), optax.sgd(0.01), steps=10**9, record=1)
    assert relative_error(run.params, np.linalg.pinv(rows) @ y) < 1e-4


def test_derivatives_pass_through_idle_steps(x64):
    problem = inorm.LinearProblem(X, Y)
    end = lambda rate: inorm.train(problem, optax.sgd(rate), steps=23, record=[1, 9]).params
    path = descend(X, Y, 0.05, 23)
    tangent = np.zeros(20)
    for w in path[:-1]:
        tangent = tangent - 0.05 * X.T @ (X @ tangent) / 8 - gradient("squared", X, Y, w)
    assert relative_error(jax.jacrev(end)(0.05), tangent) < 1e-10


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["squared", "logistic", "softmax"])
def test_optimality_follows_the_share_of_the_l1_optimum(loss, x64):
    y = {"squared": Y, "logistic": np.sign(Y), "softmax": np.arange(8) % 3}[loss]
    metrics = {"l1": inorm.metrics.optimality(inorm.lp_norm(1)), "w": lambda problem, w: w.ravel()}
    problem = lambda key: inorm.LinearProblem(X + 0 * jax.random.normal(key), y, loss)
    grid = {"learning_rate": [0.1, 0.2]}
    result = inorm.sweep(problem, {"sgd": optax.sgd}, grid, steps=2000, record=1, metrics=metrics)
    w, Z = result.w.values[0, 0, 1, -1], y[:, None] * X
    if loss == "softmax":
        pairs = [(x, own, c) for x, own in zip(X, y, strict=True) for c in range(3) if c != own]
        Z = np.array([np.kron(x, np.eye(3)[own] - np.eye(3)[c]) for x, own, c in pairs])
    if loss == "squared":
        least = linprog(np.ones(40), A_eq=np.hstack([X, -X]), b_eq=y).fun
    else:
        least = linprog(np.ones(2 * len(w)), np.hstack([-Z, Z]), -np.ones(len(Z))).fun * min(Z @ w)
    assert result.l1[0, 0, 1, -1] == pytest.approx(least / np.abs(w).sum(), rel=1e-5)


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_the_first_float32_loss_is_right_from_a_constant_start_under_jit(steps):
    rows, y = np.float32(gaussian(0, 1797, 64)), gaussian(1, 1797, 10)
    run = lambda rows: inorm.train(inorm.LinearProblem(rows, y), optax.adam(0.1), steps=steps)
    first = jax.jit(run)(rows).metrics["train_loss"][0]
    assert float(first) == pytest.approx(np.sum(y**2) / 2 / 1797, rel=1e-5)
