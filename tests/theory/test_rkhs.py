import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_norms as inorm
from implicit_norms import ntk, theory
from implicit_norms.problems import synthetic
from tests.solutions.margin_oracle import distance
from tests.theory.reference import slope

_rng = np.random.default_rng(0)
TRAIN, POOL, TEST = (_rng.normal(size=(rows, 3)) for rows in (12, 40, 5))
Y = np.sin(TRAIN[:, :2])


def iterate(gram, steps, damping):
    """The update itself, on explicit features of every input."""
    inputs = np.r_[TRAIN, POOL, TEST]
    values, U = np.linalg.eigh(np.asarray(gram(inputs, inputs), np.float64))
    train, pool, test = np.split(U * np.sqrt(np.maximum(values, 0)), [12, 52])
    P = np.eye(57) if damping is None else np.linalg.inv(pool.T @ pool / 40 + damping * np.eye(57))
    w = np.zeros((57, 2))
    for _ in range(steps):
        w -= 0.2 * P @ train.T @ (train @ w - Y) / 12
    return test @ w


def gaussian(a, b, width=2.0, xp=np):
    return xp.exp(-xp.sum((a[:, None] - b[None]) ** 2, axis=2) / width)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("damping", [None, 0.1])
def test_predictions_match_the_iteration(damping):
    damped = {} if damping is None else {"unlabeled": POOL, "damping": damping}
    found = theory.rkhs_regression(
        gaussian, TRAIN, Y, TEST, steps=[3, 40], learning_rate=0.2, **damped
    )
    assert distance(found, np.stack([iterate(gaussian, k, damping) for k in (3, 40)])) < 1e-4


def test_an_analytic_ntk_is_a_kernel():
    _, _, kernel = ntk.stax.serial(ntk.stax.Dense(1, b_std=0.5), ntk.stax.Erf(), ntk.stax.Dense(1))
    settings = {"steps": 10, "learning_rate": 0.2, "unlabeled": POOL, "damping": 0.1}
    found = jax.jit(lambda x: theory.rkhs_regression(kernel, x, Y, TEST, **settings))(TRAIN)
    gram = jax.jit(lambda a, b: kernel(a, b, "ntk"))
    assert distance(found, iterate(gram, 10, 0.1)) < 1e-3


def test_derivative_in_the_kernel_and_the_damping(x64):
    def ours(t):
        kernel = lambda a, b: gaussian(a, b, 2 + t, jnp)
        settings = {"steps": 10, "learning_rate": 0.2, "unlabeled": POOL, "damping": 0.1 + t}
        return theory.rkhs_regression(kernel, TRAIN, Y, TEST, **settings).sum()

    expected = slope(lambda t: iterate(lambda a, b: gaussian(a, b, 2 + t), 10, 0.1 + t).sum())
    assert float(jax.jit(jax.grad(ours))(0.0)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_the_schedule_gives_the_minimax_rate_in_few_steps():
    def risks(n):
        schedule = theory.rkhs_schedule(n, smoothness=0.5, capacity=2.0)
        steps, gd_steps = int(schedule.steps), int(schedule.gd_steps)

        def run(key):
            problem = synthetic.rkhs(key, n=n, d=64, test=0)
            P = 1 / (problem.covariance.values + schedule.damping)
            runs = [(inorm.pgd(0.5, P), steps), (inorm.pgd(0.5), gd_steps)]
            errors = [inorm.train(problem, o, steps=k).params - problem.teacher for o, k in runs]
            return jnp.stack([error @ problem.covariance.apply(error) for error in errors])

        values = np.asarray(jax.lax.map(run, jax.random.split(jax.random.key(n), 24)))
        return values.mean(axis=0), values.std(axis=0) / values.mean(axis=0) / 24**0.5, schedule

    (few, few_error, _), (many, many_error, schedule) = risks(256), risks(2048)
    error = np.hypot(few_error, many_error) / np.log(8)
    assert np.all(np.abs(np.log(many / few) / np.log(8) + 2 / 3) < 4 * error)
    assert many[0] < 2 * many[1] and 30 * schedule.steps < schedule.gd_steps


def test_bad_input_is_named():
    for settings, message in [
        ({"damping": 0.1}, "go together"),
        ({"damping": 0.0, "unlabeled": POOL}, "damping must be positive"),
        ({"learning_rate": 100.0}, "diverges unless learning_rate is below"),
    ]:
        with pytest.raises(ValueError, match=message):
            theory.rkhs_regression(gaussian, TRAIN, Y, TEST, steps=[3, 40], **settings)
    with pytest.raises(ValueError, match="capacity > 1"):
        theory.rkhs_schedule(100, smoothness=0.5, capacity=1.0)
