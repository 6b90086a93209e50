"""Ordinary inputs that a problem must read as they were meant, or refuse."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO

import implicit_norms as inorm
from implicit_norms.core import memory
from tests.frameworks import framework
from tests.oracles import descend, gaussian, relative_error

X, Y = gaussian(0, 8, 3), gaussian(1, 8)
ce = optax.softmax_cross_entropy_with_integer_labels
linear = lambda w, x: x @ w


@pytest.mark.parametrize(
    "sparse", [scipy.sparse.csr_array, BCOO.fromdense, lambda X: BCOO.fromdense(X, n_batch=1)]
)
def test_a_sparse_matrix_is_its_dense_form(sparse):
    dense = np.float32(np.triu(X[:3]))
    problem = inorm.LinearProblem(sparse(dense), Y[:3], test=(sparse(dense), Y[:3]))
    network = inorm.ModelProblem(linear, jnp.zeros(3), sparse(dense), Y[:3])
    for found in (problem.X, problem.test.X, network.X):
        np.testing.assert_array_equal(found, dense)
    w = inorm.min_norm_solution(sparse(dense), Y[:3])
    assert relative_error(w, np.linalg.solve(dense, Y[:3])) < 1e-4
    assert relative_error(problem.predict(w, sparse(dense)), Y[:3]) < 1e-4


def test_a_sparse_matrix_that_cannot_be_dense_is_refused_with_its_size():
    with pytest.raises(MemoryError, match="8,000,000.0 GB"):
        inorm.LinearProblem(scipy.sparse.coo_array((10**6, 10**9)), np.zeros(10**6))


def test_memory_is_that_of_the_default_device(monkeypatch):
    class Card:
        def memory_stats(self):
            return {"bytes_limit": 123}

    monkeypatch.setattr(memory.jax, "default_device", type("Setting", (), {"value": Card()}))
    assert memory.memory_limit() == 123


@pytest.mark.parametrize(
    "make",
    [
        inorm.LinearProblem,
        lambda *data, **more: inorm.ModelProblem(linear, jnp.zeros((3, 2)), *data, **more),
    ],
)
def test_later_data_frames_are_matched_by_name(make):
    frame, targets = (
        pd.DataFrame(X, columns=list("abc")),
        pd.DataFrame(X[:, :2], columns=["p", "q"]),
    )
    reordered = frame[["c", "a", "b"]]
    problem = make(frame, targets, test=(reordered, targets[["q", "p"]]), unlabeled=reordered)
    for found in (problem.test.X, problem.unlabeled):
        np.testing.assert_allclose(found, X, rtol=1e-6)
    for found in (problem.test.y, problem.predict(np.eye(3, 2), reordered)):
        np.testing.assert_allclose(found, X[:, :2], rtol=1e-6)
    with pytest.raises(ValueError, match=r"lacks \['c'\], adds \['d'\]"):
        make(frame, targets, validation=(frame.rename(columns={"c": "d"}), targets))


def test_a_python_float_is_trained():
    problem = inorm.ModelProblem(
        lambda p, x: x @ p["w"] + p["b"], {"w": jnp.zeros(3), "b": 0.0}, X, Y
    )
    params = inorm.train(problem, optax.sgd(0.1), steps=20).params
    expected = descend(np.c_[X, np.ones(8)], Y, 0.1, 20)[-1]
    assert relative_error(np.append(params["w"], params["b"]), expected) < 1e-5


def test_numpy_parameters_can_be_indexed_by_tokens():
    tokens, start = np.arange(5), {"table": np.zeros((5, 5)), "order": np.arange(5)[::-1]}
    problem = inorm.ModelProblem(
        lambda w, x: w["table"][w["order"][x]], start, tokens, tokens, "softmax"
    )
    table = inorm.train(problem, optax.sgd(5.0), steps=1).params["table"]
    np.testing.assert_allclose(table, np.eye(5)[::-1] - 0.2, atol=1e-6)


def test_a_trained_equinox_model_can_be_called_and_its_floats_stay():
    eqx = framework("equinox")
    layers = [
        eqx.nn.MLP(3, "scalar", 4, 1, key=jax.random.key(0)),
        eqx.nn.Dropout(0.25, inference=True),
    ]
    model, apply_fn = eqx.nn.Sequential(layers), lambda model, x: jax.vmap(model)(x)
    problem = inorm.ModelProblem(apply_fn, model, X, Y)
    train = lambda rate: inorm.train(problem, optax.sgd(rate), steps=3)
    for run in (train(0.1), jax.jit(train)(0.1)):
        loss = np.mean((jax.vmap(run.params)(X) - Y) ** 2) / 2
        np.testing.assert_allclose(
            [run.metrics["train_loss"][-1], problem.train_loss(run.params)], loss, 1e-5
        )
        assert run.params.layers[1].p == 0.25 and eqx.tree_equal(
            eqx.combine(run.params, model), run.params
        )
    assert np.isfinite(problem.linearize().train_loss(run.params))
    with pytest.raises(ValueError, match="network_profile"):
        inorm.norm_profile(run.params, X, Y)
    assert inorm.ntk.parameter_distance(run.params, problem.w0) > 0
    assert jax.vmap(inorm.jacobian_span(apply_fn, model, X).project(run.params))(X).shape == (8,)
    assert jax.tree.structure(jax.jit(lambda: train(0.1).params)()) == jax.tree.structure(
        problem.w0
    )


def masked_mean(f, y):
    return (ce(f, jnp.maximum(y, 0)) * (y > 0)).sum() / (y > 0).sum()


def test_a_mean_over_unmasked_labels_is_not_taken_apart_by_weights():
    labels, constant = np.array([[1, 0, 0, 0], [2, 2, 2, 2]]), lambda w, x: x[..., None] * w
    with pytest.raises(ValueError, match="lets the examples interact"):
        inorm.ModelProblem(
            constant, jnp.zeros(3), np.ones((2, 4)), labels, masked_mean, sample_weight=np.ones(2)
        )


def test_accuracy_leaves_out_padding():
    labels = np.array([[1, 2, -100, -100]])
    problem = inorm.ModelProblem(
        lambda w, x: w[x], 9 * np.eye(3), np.array([[1, 2, 0, 0]]), labels, masked_mean
    )
    run = inorm.train(problem, optax.sgd(0.1), steps=1, metrics=["train_accuracy"])
    np.testing.assert_array_equal(run.metrics["train_accuracy"], [1, 1])


def test_outputs_are_never_scrambled_to_fit():
    scaled, one = lambda w, x: w * x, jnp.ones(())
    with pytest.raises((TypeError, ValueError), match=r"\(5, 3, 4\).*\(5, 4, 3\)"):
        inorm.ModelProblem(
            scaled, one, np.ones((5, 3, 4)), np.ones((5, 4, 3)), lambda f, y: (f - y) ** 2
        )
    x = np.ones((5, 3, 4))
    with pytest.raises(ValueError, match=r"test y has shape \(5, 4, 3\)"):
        inorm.ModelProblem(scaled, one, x, x, optax.l2_loss, test=(x, np.ones((5, 4, 3))))
    for labels in (np.zeros(2), np.zeros((2, 3))):
        with pytest.raises(ValueError, match="a class number for each row"):
            inorm.ModelProblem(scaled, one, np.ones((2, 4, 3)), labels, "softmax")


def standardising(w, statistics, x, key, training):
    used = (x.mean(0), x.std(0)) if training else statistics
    following = jax.tree.map(lambda old, new: 0.5 * old + 0.5 * new, statistics, used)
    following = jax.lax.stop_gradient(following)  # as Flax does
    return (x - used[0]) / used[1] @ w, following


def far_from_its_statistics(key=None):
    shift = 100 if key is None else 100 + jax.random.uniform(key)
    return inorm.ModelProblem.stateful(
        standardising, jnp.zeros(3), (jnp.zeros(3), jnp.ones(3)), X + shift, Y
    )


STANDARD = (X - X.mean(0)) / X.std(0)
LEAST_LOSS = np.mean((STANDARD @ np.linalg.lstsq(STANDARD, Y)[0] - Y) ** 2) / 2


def test_trained_weights_ask_for_their_running_statistics():
    problem = far_from_its_statistics()
    run = inorm.train(problem, optax.sgd(0.5), steps=60)
    for stale in (lambda w: problem.predict(w, problem.X), problem.train_loss):
        with pytest.raises(ValueError, match="running statistics"):
            stale(run.params)
        assert np.isnan(jax.jit(stale)(run.params)).all() and np.isfinite(stale(problem.w0)).all()
    assert np.isnan(jax.jit(jax.grad(problem.train_loss))(run.params)).all()
    hidden = inorm.natural_gradient(0.5, lambda w, x: problem.predict(w, x), problem.X, damping=1.0)
    with pytest.raises(ValueError, match="problem.predict itself"):
        hidden.init(problem.w0)
    np.testing.assert_allclose(
        problem.with_state(run.state).train_loss(run.params), LEAST_LOSS, 1e-3
    )
    copies = [run._replace(diverged=False), copy.copy(run), pickle.loads(pickle.dumps(run))]
    for each in copies:
        np.testing.assert_allclose(each.state[0], X.mean(0) + 100, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"refresh": 5, "solver": "iterative"}])
def test_natural_gradient_uses_the_statistics_that_training_does(options):
    natural = lambda problem: inorm.natural_gradient(
        0.5, problem.predict, problem.X, damping=1e-3, **options
    )
    result = inorm.sweep(far_from_its_statistics, {"natural": natural}, steps=30, record=1)
    np.testing.assert_allclose(result.train_loss.isel(step=-1), LEAST_LOSS, 1e-3)


def test_the_gradient_in_a_weight_of_zero(x64):
    def outcome(weight):
        problem = inorm.LinearProblem(X[:3], [1, -1, 1], "logistic", sample_weight=weight)
        return inorm.train(problem, inorm.normalized_pgd(0.1), steps=3).params.sum()

    weight, outcome = np.array([0.0, 1, 1]), jax.jit(outcome)
    differences = [(outcome(weight + 1e-7 * step) - outcome(weight)) / 1e-7 for step in np.eye(3)]
    np.testing.assert_allclose(jax.grad(outcome)(weight), differences, atol=1e-5)


def test_a_run_that_overflowed_is_flagged_even_if_its_loss_is_zero():
    problem = inorm.LinearProblem([[1.0], [-1.0]], [1, -1], "exponential", w0=[-60.0])
    run = inorm.train(problem, optax.sgd(1.0), steps=2)
    assert run.metrics["train_loss"][-1] == 0 and run.diverged
