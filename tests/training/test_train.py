import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from tests.oracles import (
    LOSSES,
    assert_derivatives,
    definite,
    descend,
    gaussian,
    gradient,
    mean_loss,
    projector,
    relative_error,
)
from tests.transforms.test_composition import degrees, max_margin

X, Y, W0 = gaussian(0, 7, 12), np.sign(gaussian(1, 7)), gaussian(2, 12) / 5
TEST = gaussian(3, 40, 12), np.sign(gaussian(4, 40))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("batch_size", [None, 3])
@pytest.mark.parametrize("loss", LOSSES)
def test_it_follows_the_plain_loop(loss, batch_size):
    key = jax.random.key(5)
    problem = inorm.LinearProblem(X, Y, loss, test=TEST, w0=W0)
    run = inorm.train(
        problem, optax.adagrad(0.1), steps=31, batch_size=batch_size, key=key, record=[4, 29]
    )
    batches = np.asarray(inorm.batch_indices(key, 7, batch_size, 31))
    path = descend(X, Y, 0.1, 31, loss=loss, w0=W0, adagrad=True, batches=batches)
    assert run.steps.tolist() == [0, 4, 15, 29, 31] and not run.diverged
    assert relative_error(run.params, path[-1]) < 1e-5
    for name, data in (("train_loss", (X, Y)), ("test_loss", TEST)):
        expected = [mean_loss(loss, *data, w) for w in path[np.asarray(run.steps)]]
        np.testing.assert_allclose(run.metrics[name], expected, rtol=1e-4)


def test_each_epoch_is_a_fresh_shuffle():
    epochs = np.asarray(inorm.batch_indices(jax.random.key(0), 12, 4, 9)).reshape(3, 12)
    np.testing.assert_array_equal(np.sort(epochs), np.tile(np.arange(12), (3, 1)))
    assert len({tuple(epoch) for epoch in epochs}) == 3


@pytest.mark.slow
def test_every_metric_equals_its_definition():
    teacher, covariance, P = gaussian(5, 12), definite(6, 12), definite(7, 12)
    problem = inorm.LinearProblem(
        X, Y, "logistic", TEST, TEST, W0, teacher=teacher, covariance=covariance, noise_variance=0.3
    )
    own = {
        "first": lambda problem, w: w[0],
        "p_margin": inorm.metrics.margin(P),
        "to_teacher": inorm.metrics.angle(lambda problem: problem.teacher),
    }
    run = inorm.train(problem, optax.adagrad(0.5), steps=9, metrics=[*inorm.metrics.NAMES, own])
    *_, before, w = descend(X, Y, 0.5, 9, loss="logistic", w0=W0, adagrad=True)
    expected = {
        "batch_loss": mean_loss("logistic", X, Y, before),
        "population_risk": (w - teacher) @ covariance @ (w - teacher) + 0.3,
        "norm": np.linalg.norm(w),
        "outside_span": np.linalg.norm(w - projector(X) @ w) / np.linalg.norm(w),
        "min_norm_distance": np.linalg.norm(w - W0 - np.linalg.pinv(X) @ (Y - X @ W0)),
        "margin": np.min(Y * (X @ w)) / np.linalg.norm(w),
        "max_margin_angle": degrees(w, max_margin(X * Y[:, None])),
        "gradient_norm": np.linalg.norm(gradient("logistic", X, Y, w)),
        "sharpness": np.linalg.eigvalsh(X.T * (0.25 / np.cosh(X @ w / 2) ** 2) @ X / len(X))[-1],
        "ntk_drift": 0,
        "first": w[0],
        "p_margin": np.min(Y * (X @ w)) / np.sqrt(w @ np.linalg.solve(P, w)),
        "to_teacher": degrees(w, teacher),
    }
    for name, (rows, y) in {"train": (X, Y), "validation": TEST, "test": TEST}.items():
        expected[f"{name}_loss"] = mean_loss("logistic", rows, y, w)
        expected[f"{name}_accuracy"] = np.mean(np.sign(rows @ w) == y)
    actual = {name: float(values[-1]) for name, values in run.metrics.items()}
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("outputs", [(), (3,)])
def test_accuracy_of_regression_on_zero_one_targets(outputs):
    rows = gaussian(0, 30, 4)
    scores = rows @ gaussian(1, 4, *outputs)
    y = np.eye(3)[scores.argmax(1)] if outputs else 1.0 * (scores > 0)
    run = inorm.train(
        inorm.LinearProblem(rows, y), inorm.pgd(0.5), steps=5, metrics="train_accuracy"
    )
    f = rows @ descend(rows, y, 0.5, 5)[-1]
    expected = np.mean(f.argmax(1) == y.argmax(1) if outputs else (f > 0.5) == y)
    assert run.metrics["train_accuracy"][-1] == pytest.approx(expected)


def test_pytree_rows_and_an_offset():
    offset = gaussian(8, 7)
    problem = inorm.LinearProblem({"w": X[:, :11], "b": X[:, 11]}, Y, offset=offset)
    params = inorm.train(problem, inorm.pgd(0.1), steps=9).params
    expected = descend(X, Y - offset, 0.1, 9)[-1]
    assert relative_error(np.append(params["w"], params["b"]), expected) < 1e-5


def test_a_logarithmic_schedule_and_no_steps():
    problem, gd = inorm.LinearProblem(X, Y), inorm.pgd(0.1)
    run = inorm.train(problem, gd, steps=1000, record=4, spacing="log")
    assert run.steps.tolist() == [0, 1, 10, 100, 500, 1000]
    assert inorm.train(problem, gd, steps=0).metrics["train_loss"].tolist() == [0.5]


@pytest.mark.slow
def test_hypergradients_in_the_step_size_preconditioner_and_data(x64):
    def test_losses(rate, log_p, rows):
        problem = inorm.LinearProblem(rows, Y, "logistic", test=TEST)
        optimizer = inorm.projected(inorm.pgd(rate, jnp.exp(log_p)), inorm.data_span(rows))
        run = inorm.train(
            problem, optimizer, steps=30, record=3, batch_size=4, key=jax.random.key(0)
        )
        return run.metrics["test_loss"]

    assert_derivatives(test_losses, 0.3, np.zeros(12), X)


@pytest.mark.parametrize(
    "optimizer", [inorm.newton(0.5, damping=0.3), inorm.full_matrix_adagrad(0.1, eps=0.1)]
)
def test_in_a_chain_a_dense_method_has_derivatives_that_part_duplicate_rows(optimizer, x64):
    def final(rows):
        problem = inorm.LinearProblem(rows, gaussian(3, 3))
        return inorm.train(problem, optax.chain(optimizer), steps=2, record=1).params

    rows, direction = X[[0, 1, 1], :4], gaussian(4, 3, 4)
    moved = jax.jit(lambda t: jax.jvp(final, (rows + t * direction,), (direction,)))
    assert relative_error(moved(0.0)[1], (moved(1e-6)[0] - moved(-1e-6)[0]) / 2e-6) < 1e-5


def test_vmap_over_problems_and_step_sizes():
    def final(rows, rate):
        return inorm.train(inorm.LinearProblem(rows, Y), inorm.pgd(rate), steps=200)

    run = jax.jit(jax.vmap(final))(np.stack([X, 2 * X]), jnp.array([0.1, 10.0]))
    assert run.diverged.tolist() == [False, True]
    assert relative_error(run.params[0], descend(X, Y, 0.1, 200)[-1]) < 1e-5


def test_the_memory_of_a_hypergradient_grows_with_the_root_of_the_steps():
    problem = inorm.LinearProblem(gaussian(0, 50, 2000), gaussian(1, 50))

    def memory(steps):
        def last_loss(rate, problem):
            run = inorm.train(problem, optax.adagrad(rate), steps=steps, record=2)
            return run.metrics["train_loss"][-1]

        compiled = jax.jit(jax.grad(last_loss)).lower(0.1, problem).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    short, long = memory(100), memory(10_000)
    assert long < 12 * short
    assert long < 10_000 * 2000 * 4 / 10


@pytest.mark.parametrize("loss", ["exponential", "logistic"])
def test_normalized_descent_does_not_stall_when_the_loss_underflows(loss):
    problem = inorm.LinearProblem(X, Y, loss)
    run = inorm.train(
        problem, inorm.normalized_pgd(0.3), steps=4000, metrics=["train_loss", "norm"]
    )
    assert run.metrics["train_loss"][25] == 0
    assert run.metrics["norm"][-1] > 1.9 * run.metrics["norm"][25]
    assert degrees(run.params, max_margin(X * Y[:, None])) < 0.5


@pytest.mark.parametrize(
    "optimizer", [optax.adam(1.0, b2=0.9), inorm.normalized_pgd(1.0), inorm.armijo_pgd(10.0)]
)
def test_the_exponential_loss_recovers_from_margins_that_overflow(optimizer):
    problem = inorm.LinearProblem(X, Y, "exponential", w0=-120 * np.linalg.pinv(X) @ Y)
    run = inorm.train(problem, optimizer, steps=3000, metrics="train_accuracy")
    assert run.metrics["train_accuracy"][-1] == 1 and not run.diverged


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"steps": -1}, "steps must be a whole number"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"record": [11]}, "between 0 and steps"),
        ({"spacing": "logarithmic"}, "Unknown spacing"),
        ({"batch_size": 2}, "need a key"),
        ({"batch_size": 8}, "only 7 examples"),
        ({"metrics": ["test_los"]}, "Did you mean 'test_loss'"),
        ({"metrics": ["test_loss"]}, "need test data"),
        ({"metrics": ["population_risk"]}, "teacher="),
        ({"metrics": [lambda problem, w: 0]}, "needs a name"),
        ({"metrics": {"all": lambda problem, w: None}}, "must return a real scalar or array"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        inorm.train(inorm.LinearProblem(X, Y), inorm.pgd(0.1), **{"steps": 10, **arguments})


def test_an_example_without_weight_does_not_bound_the_maximum_margin():
    rows, start = [[1.0, 1.0], [-1.0, 1.0], [0.1, 1.0]], [1.0, 0.0]
    problem = inorm.LinearProblem(rows, [1, -1, -1], "logistic", w0=start, sample_weight=[1, 2, 0])
    run = inorm.train(problem, optax.sgd(0.1), steps=0, metrics=["max_margin_angle"])
    assert run.metrics["max_margin_angle"][0] < 1e-3
