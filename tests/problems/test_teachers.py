import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_norms as inorm
from implicit_norms import teachers

KEY = jax.random.key(0)


def linear(w, x):
    return x @ w


def test_noise_reaches_training_and_validation_targets_only():
    x = np.random.default_rng(0).normal(size=(4000, 2))
    problem = teachers.student_problem(
        KEY, linear, jnp.zeros(2), lambda x: x[:, 0], x, noise=0.5, validation=x, test=x
    )
    errors = np.stack([problem.y, problem.validation.y]) - x[:, 0]
    # Four standard errors of a variance, which is more than four of the covariance.
    np.testing.assert_allclose(np.cov(errors), 0.25 * np.eye(2), atol=np.sqrt(2 / 4000))
    np.testing.assert_allclose(problem.test.y, x[:, 0], rtol=1e-6)


@pytest.mark.parametrize("alignment", [-1.0, 0.0, 2.0])
def test_the_teacher_follows_a_power_of_the_fisher(alignment):
    scales, start = np.array([1.0, 0.3, 0.1]), jnp.ones(4)
    x = np.eye(3, 4) * scales[:, None]
    teacher = teachers.along_fisher(KEY, linear, start, x, alignment=alignment, distance=0.5)
    expected = np.append(scales**alignment * jax.random.normal(KEY, (4,))[:3], np.zeros(1))
    expected *= 0.5 / np.sqrt(np.mean((x @ expected) ** 2))
    np.testing.assert_allclose(teacher(np.eye(4)) - start, expected, atol=1e-5)


def test_one_teacher_at_several_stages_along_a_grid_axis():
    def make(key, stage):
        teacher = teachers.trained(inorm.LinearProblem([[1.0]], [4.0]), inorm.pgd(0.5), stage)
        return teachers.student_problem(key, linear, jnp.zeros(1), teacher, jnp.ones((1, 1)))

    stages = np.array([0, 1, 5])
    result = inorm.sweep(make, {"gd": inorm.pgd(0.1)}, grid={"stage": stages}, steps=1, seeds=1)
    expected = (4 * (1 - 0.5**stages)) ** 2 / 2
    np.testing.assert_allclose(result["train_loss"].sel(step=0).squeeze(), expected, rtol=1e-6)


def test_bad_arguments():
    with pytest.raises(ValueError, match="whole number"):
        teachers.trained(inorm.LinearProblem([[1.0]], [4.0]), inorm.pgd(0.5), 1.5)
    with pytest.raises(ValueError, match="noise must be zero or more"):
        teachers.student_problem(KEY, linear, jnp.zeros(1), jnp.sin, jnp.ones((1, 1)), noise=-1)


def test_a_teacher_trained_on_batches_takes_one_example_a_step():
    problem = inorm.LinearProblem(np.eye(4), np.ones(4))
    outputs = [
        inorm.teachers.trained(problem, inorm.pgd(1.0), steps, batch_size=1, key=jax.random.key(0))(
            problem.X
        )
        for steps in (1, 100)
    ]
    assert sorted(outputs[0].tolist()) == [0, 0, 0, 1] and outputs[1].tolist() == [1] * 4
    with pytest.raises(ValueError, match="needs a key"):
        inorm.teachers.trained(problem, inorm.pgd(1.0), 1, batch_size=1)
