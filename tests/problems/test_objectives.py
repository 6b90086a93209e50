"""A user's own loss, sample weights, a penalty and softmax, against hand-written loops."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special
from sklearn.datasets import load_digits
from sklearn.svm import LinearSVC

import implicit_norms as inorm
from implicit_norms.tracing import programs
from tests.oracles import assert_derivatives, gaussian, optax_loop, relative_error

X, Y, W0 = gaussian(0, 8, 20), 3 * gaussian(1, 8), gaussian(2, 20) / 5
WEIGHT, CLASSES = np.array([0, 1, 2, 0.5, 1, 3, 1, 1]), np.arange(8) % 3


def huber_descent(delta, rate, steps, weight=None, decay=0.0, batches=None):
    w, weight = W0, np.ones(8) if weight is None else weight / weight.mean()
    for step in range(steps):
        rows = np.arange(8) if batches is None else batches[step]
        slopes = weight[rows] * np.clip(X[rows] @ w - Y[rows], -delta, delta)
        w = w - rate * (X[rows].T @ slopes / len(rows) + 2 * decay * w)
    return w


@dataclasses.dataclass
class Huber(inorm.Loss):
    delta: float = 1.0

    def value(self, predictions, targets):
        return optax.huber_loss(predictions, targets, delta=self.delta)


FORMS = {
    "each example": optax.huber_loss,
    "the batch's mean": lambda f, y: optax.huber_loss(f, y).mean(),
    "a Loss": Huber(),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("batch_size", [None, 2])
def test_an_own_loss_with_weights_and_a_penalty(form, batch_size):
    options = {"sample_weight": WEIGHT, "penalty": lambda w: 0.05 * jnp.sum(w**2)}
    linear = inorm.LinearProblem(X, Y, FORMS[form], w0=W0, **options)
    column = lambda w, x: (x @ w)[:, None]
    model = inorm.ModelProblem(column, jnp.asarray(W0), X, Y, FORMS[form], **options)
    assert linear.loss is FORMS[form]
    batches = np.asarray(inorm.batch_indices(jax.random.key(0), 8, batch_size, 10))
    expected = huber_descent(1.0, 0.1, 10, WEIGHT, 0.05, batches)
    objective = WEIGHT @ scipy.special.huber(1, X @ expected - Y) / WEIGHT.sum()
    run = {"steps": 10, "batch_size": batch_size, "record": 1}
    result = inorm.sweep(linear, {"sgd": optax.sgd(0.1)}, keep_params=True, **run)
    assert result.route.item() == "reduced"
    trained = inorm.train(model, optax.sgd(0.1), key=jax.random.key(0), **run)
    for w, losses in (
        (result.params[0, 0], result.train_loss[0, 0]),
        (trained[0], trained[1]["train_loss"]),
    ):
        assert relative_error(w, expected) < 1e-5
        assert losses[-1] == pytest.approx(objective + 0.05 * expected @ expected, rel=1e-4)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "penalty, route",
    [
        (None, "spectral"),
        (lambda w: 0.1 * w @ w, "spectral"),
        (lambda w: 0.1 * jnp.linalg.norm(w), "reduced"),
        (lambda w: 0.1 * jnp.sum(jnp.abs(w)), "general"),
    ],
)
def test_weights_and_penalties_take_the_routes_on_which_they_are_exact(penalty, route, x64):
    problem = inorm.LinearProblem(X, Y, w0=W0, sample_weight=WEIGHT, penalty=penalty)
    objective = lambda w: WEIGHT @ (X @ w - Y) ** 2 / 2 / WEIGHT.sum() + (penalty or jnp.size)(w)
    metrics = ["train_loss", {"first": lambda problem, w: problem.predict(w, problem.X)[0]}]
    result = inorm.sweep(
        problem, {"gd": inorm.pgd(0.05)}, steps=9, metrics=metrics, keep_params=True
    )
    expected, _ = optax_loop(optax.sgd(0.05), objective, W0, 9)
    assert result.route.item() == route
    assert relative_error(result.params[0, 0], expected) < 1e-10
    assert result.train_loss[0, 0, -1] == pytest.approx(
        objective(expected) - (0 if penalty else 20)
    )


@pytest.mark.parametrize("uses_key", [True, False])
def test_its_constants_are_grid_axes_of_one_program(uses_key):
    def problem(key, delta, decay):
        rows = X + 0 * jax.random.normal(key) if uses_key else X
        loss = functools.partial(optax.huber_loss, delta=delta)
        return inorm.LinearProblem(rows, Y, loss, w0=W0, penalty=lambda w: decay * w @ w)

    before, grid = set(programs._compiled), {"delta": [0.5, 1, 2], "decay": [0.01, 0.1]}
    result = inorm.sweep(problem, {"sgd": optax.sgd(0.1)}, grid, steps=10, keep_params=True)
    assert len(set(programs._compiled) - before) <= 2
    for delta in grid["delta"]:
        found = result.params.sel(delta=delta, decay=0.1)[0, 0]
        assert relative_error(found, huber_descent(delta, 0.1, 10, decay=0.1)) < 1e-5


def test_its_constants_are_differentiable(x64):
    def end(delta, decay, weight):
        options = {"sample_weight": weight, "penalty": lambda w: decay * w @ w}
        problem = inorm.LinearProblem(X, Y, Huber(delta), w0=W0, **options)
        return inorm.train(problem, optax.sgd(0.1), steps=10, record=1).params

    assert_derivatives(end, 1.0, 0.1, WEIGHT + 1)


def test_a_changed_global_in_a_loss_is_seen():
    delta = [1.0]
    problem = inorm.LinearProblem(X, Y, lambda f, y: optax.huber_loss(f, y, delta=delta[0]), w0=W0)
    for delta[0] in (1.0, 2.0):
        expected = huber_descent(delta[0], 0.1, 5)
        assert relative_error(inorm.train(problem, optax.sgd(0.1), steps=5).params, expected) < 1e-5


def test_targets_are_left_as_given_and_smoothed_labels_are_not_taken_for_classes():
    smoothed = np.where(Y > 0, 0.9, 0.1)
    own = inorm.LinearProblem(X, smoothed, optax.sigmoid_binary_cross_entropy)
    np.testing.assert_allclose(own.y, smoothed, rtol=1e-6)
    run = inorm.train(own, optax.sgd(1.0), steps=2000, metrics="train_accuracy")
    np.testing.assert_allclose(scipy.special.expit(X @ run.params), smoothed, atol=1e-3)
    assert run.metrics["train_accuracy"][-1] == 1
    with pytest.raises(ValueError, match="smoothed.*sigmoid_binary_cross_entropy"):
        inorm.LinearProblem(X, smoothed, "logistic")


def softmax_descent(features, start, steps):
    w = np.zeros(features.shape[-1])
    for _ in range(steps):
        errors = scipy.special.softmax(start + features @ w, axis=1) - np.eye(3)[CLASSES]
        w = w - 0.3 * np.einsum("ik,ikp->p", errors, features) / 8
    return w


@pytest.mark.parametrize("loss", ["softmax", optax.softmax_cross_entropy_with_integer_labels])
def test_linear_softmax(loss):
    problem = inorm.LinearProblem(
        X, CLASSES, loss, w0=None if loss == "softmax" else np.zeros((20, 3))
    )
    metrics = ["train_accuracy", "margin", "outside_span"]
    result = inorm.sweep(
        problem, {"sgd": optax.sgd(0.3)}, steps=20, metrics=metrics, keep_params=True
    )
    W = softmax_descent(np.einsum("id,kc->ikdc", X, np.eye(3)).reshape(8, 3, 60), 0, 20)
    scores = X @ W.reshape(20, 3)
    gaps = scores[np.arange(8), CLASSES] - np.where(np.eye(3)[CLASSES], -np.inf, scores).max(axis=1)
    last = result.isel(optimizer=0, seed=0, step=-1)
    assert last.route == "reduced" and relative_error(last.params, W) < 1e-5
    assert last.margin == pytest.approx(gaps.min() / np.linalg.norm(W), rel=1e-4)
    assert last.train_accuracy == np.mean(gaps > 0) and last.outside_span < 1e-5


@pytest.mark.parametrize("batch_size", [None, 4])
def test_a_softmax_network_is_linearised(batch_size):
    start = gaussian(3, 20, 3) / 5
    model = inorm.ModelProblem(lambda w, x: jnp.tanh(x @ w), start, X, CLASSES, "softmax")
    linear = model.linearize()
    slopes = 1 - np.tanh(X @ start) ** 2
    features = np.einsum("ik,id,kc->ikdc", slopes, X, np.eye(3)).reshape(8, 3, 60)
    options = {"steps": 20, "keep_params": True, "batch_size": batch_size}
    result = inorm.sweep(linear, {"sgd": optax.sgd(0.3)}, **options)
    assert result.route.item() == "reduced"
    w = np.zeros(60)
    for rows in np.asarray(inorm.batch_indices(jax.random.key(0), 8, batch_size, 20)):
        p = scipy.special.softmax(np.tanh(X @ start)[rows] + features[rows] @ w, axis=1)
        w -= 0.3 * np.einsum("ik,ikp->p", p - np.eye(3)[CLASSES[rows]], features[rows]) / len(rows)
    assert relative_error(result.params[0, 0], w) < 1e-5


@pytest.mark.parametrize("kind", ["linear", "model"])
def test_normalised_descent_on_softmax_goes_on_to_the_maximum_margin_in_float32(kind):
    x, y = (array[:100] for array in load_digits(return_X_y=True))
    x = x / 16
    options = {"multi_class": "crammer_singer", "fit_intercept": False, "max_iter": 10**6}
    best = LinearSVC(C=1e4, tol=1e-6, **options).fit(x, y).coef_.T

    def margin(W):
        scores = x @ W
        others = np.where(np.eye(10)[y], -np.inf, scores).max(axis=1)
        return np.min(scores[np.arange(100), y] - others) / np.linalg.norm(W)

    problem = inorm.LinearProblem(x, y, "softmax")
    if kind == "model":
        problem = inorm.ModelProblem(lambda W, x: x @ W, problem.w0, x, y, "softmax")
    run = inorm.train(problem, inorm.normalized_pgd(0.1), steps=5000, record=1)
    assert margin(np.float64(run.params)) > 0.97 * margin(best)


class Pulled(inorm.LinearProblem):
    def __init__(self, X, y):
        super().__init__(X, y)
        self.penalty = 0.5

    def train_loss(self, params):
        return super().train_loss(params) + self.penalty * jnp.sum((params - 1) ** 4)


class Squashed(inorm.LinearProblem):
    def predict(self, params, X):
        return jnp.tanh(super().predict(params, X))


@pytest.mark.parametrize("kind", [Pulled, Squashed])
def test_a_subclass_is_honoured(kind):
    problem = kind(X, Y)
    expected, _ = optax_loop(optax.sgd(0.01), problem.train_loss, np.zeros(20), 9)
    result = inorm.sweep(problem, {"gd": inorm.pgd(0.01)}, steps=9, keep_params=True)
    assert relative_error(result.params[0, 0], expected) < 1e-5
    assert result.train_loss[0, 0, -1] == pytest.approx(
        float(problem.train_loss(expected)), rel=1e-5
    )
    assert relative_error(inorm.train(problem, inorm.pgd(0.01), steps=9).params, expected) < 1e-5


def test_the_loss_can_be_assigned():
    problem = inorm.LinearProblem(X, np.sign(Y), optax.huber_loss)
    problem.loss = "logistic"
    assert float(problem.train_loss(problem.w0)) == pytest.approx(np.log(2))


def test_an_overridden_objective_is_refused_with_mini_batches():
    with pytest.raises(ValueError, match="Pulled overrides train_loss"):
        inorm.sweep(Pulled(X, Y), {"gd": inorm.pgd(0.01)}, steps=9, batch_size=2)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"loss": lambda f, y: (f[:, None] - y) ** 2}, ValueError, "a value for each example"),
        ({"loss": lambda f, y: f > y}, TypeError, "array of floats"),
        ({"loss": Huber}, TypeError, "Call it first"),
        ({"loss": "softmax"}, ValueError, "class numbers"),
        ({"sample_weight": -WEIGHT}, ValueError, "negative"),
        ({"sample_weight": 0 * WEIGHT}, ValueError, "zero for every"),
        ({"sample_weight": WEIGHT[:3]}, ValueError, "one entry for each"),
        (
            {"loss": lambda f, y: jnp.sum((f - y) ** 2), "sample_weight": WEIGHT},
            ValueError,
            "a sum",
        ),
        ({"loss": lambda f, y: jnp.var(f - y), "sample_weight": WEIGHT}, ValueError, "interact"),
        ({"loss": FORMS["the batch's mean"], "y": Y[:, None], "w0": W0}, ValueError, "w0 must"),
        ({"penalty": 0.1}, TypeError, "function of the parameters"),
        ({"penalty": jnp.square}, ValueError, "scalar"),
        ({"y": Y * np.inf, "loss": optax.huber_loss}, ValueError, "infinite"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        inorm.LinearProblem(**{"X": X, "y": Y, **options})
