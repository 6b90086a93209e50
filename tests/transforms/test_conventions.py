"""Extra arguments, large counts and `inject_hyperparams`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms import theory
from tests.oracles import gaussian, relative_error

HUGE = 10**10
linear = lambda w, x: x @ w


@pytest.mark.parametrize(
    "optimizer",
    [inorm.armijo_pgd(1.0), inorm.accelerated_pgd(0.5), inorm.newton(1.0, damping=0.0)],
    ids=["armijo", "accelerated", "newton"],
)
def test_a_loss_that_takes_any_keyword_gets_the_extra_arguments(optimizer):
    def loss(w, **options):
        assert set(options) == {"centre"}
        return jnp.sum((w - options["centre"]) ** 2) / 2

    @jax.jit
    def step(w, state):
        value, grad = jax.value_and_grad(loss)(w, centre=3.0)
        extra = {"value": value, "grad": grad, "value_fn": loss, "centre": 3.0}
        updates, state = optimizer.update(grad, state, w, **extra)
        return w + updates, state

    w = jnp.zeros(2)
    state = optimizer.init(w)
    for _ in range(40):
        w, state = step(w, state)
    np.testing.assert_allclose(w, 3, atol=1e-4)


def test_complex_parameters_work_as_the_error_advises():
    optimizer, g = optax.contrib.split_real_and_imaginary(inorm.pgd(1.0)), jnp.array([1 + 2j])
    assert optimizer.update(g, optimizer.init(g))[0].tolist() == [-1 - 2j]


@pytest.mark.parametrize(
    "build",
    [
        lambda: inorm.switch(optax.sgd(0.5), optax.sgd(9.0), HUGE),
        lambda: inorm.switch(optax.sgd(0.5), optax.sgd(9.0), np.int64(2**32)),
        lambda: inorm.armijo_pgd(0.5, max_halvings=HUGE),
        lambda: inorm.pgd(1.0, inorm.MatrixFree(lambda v: 2 * v, 1, max_iterations=HUGE).inverse()),
        lambda: inorm.natural_gradient(
            1.0, linear, jnp.ones((1, 1)), damping=1.0, refresh=HUGE, solver="iterative",
            max_iterations=HUGE,
        ),
    ],
)  # fmt: skip
def test_a_limit_beyond_32_bits_is_never_reached(build):
    optimizer, w, loss = build(), jnp.ones(1), lambda w: jnp.sum(w**2) / 2
    step, _ = optimizer.update(w, optimizer.init(w), w, value_fn=loss)
    np.testing.assert_allclose(step, -0.5, rtol=1e-6)


def test_a_loop_beyond_32_bits_is_refused():
    with pytest.raises(ValueError, match="refinements must"):
        inorm.jacobian_span(linear, jnp.ones(1), jnp.ones((1, 1)), refinements=HUGE)
    with pytest.raises(ValueError, match="steps must"):
        theory.learn_preconditioner(
            [[1.0]], optax.sgd(1.0), steps=HUGE, covariance=1.0, prior=1.0, noise_variance=1.0
        )


@pytest.mark.slow
def test_closed_forms_take_counts_beyond_32_bits():
    fitted = 1 - np.exp(-1.0)
    for steps in HUGE, np.array([HUGE]):
        np.testing.assert_allclose(inorm.pgd_iterate([[1.0]], [1.0], 1e-10, steps), fitted, 1e-5)
        known = {"covariance": 1.0, "prior": 1.0, "noise_variance": 0.0}
        risk = theory.excess_risk([[1.0]], learning_rate=1e-10, steps=steps, **known)
        np.testing.assert_allclose(risk.bias, (1 - fitted) ** 2, 1e-5)
        schedule = theory.rkhs_schedule(steps, smoothness=0.5, capacity=2.0)
        np.testing.assert_allclose(schedule.damping, HUGE ** (-2 / 3), 1e-5)


def test_an_injected_size_gets_the_exact_mend():
    injected = optax.inject_hyperparams(inorm.natural_gradient, static_args="apply_fn")
    with pytest.raises(ValueError, match='add "max_iterations" to static_args'):
        injected(1.0, linear, jnp.ones((1, 1)), damping=1.0).init(jnp.ones(1))


def test_learning_a_preconditioner_sees_a_schedule_as_it_is_now():
    settings = {"rate": 0.1}
    optimizer = optax.sgd(lambda _: settings["rate"])
    known = {"covariance": [1.0, 9.0], "prior": 1.0, "noise_variance": 4.0}
    learn = lambda: theory.learn_preconditioner([[1.0, 1.0]], optimizer, steps=1, **known).history
    before = learn()
    settings["rate"] = 0.0
    assert before[1] < before[0] == learn()[1]


@pytest.mark.parametrize("solver", ["exact", "iterative"])
def test_natural_gradient_takes_its_curvature_from_a_users_loss(solver):
    class Poisson(inorm.Loss):
        def value(self, predictions, targets):
            return jnp.exp(predictions) - targets * predictions

        def hessian_root(self, predictions, vectors):
            return jnp.exp(predictions / 2) * vectors

    X, w, g = gaussian(0, 5, 3), gaussian(1, 3), gaussian(2, 3)
    optimizer = inorm.natural_gradient(1.0, linear, X, damping=0.1, loss=Poisson(), solver=solver)
    fisher = (X.T * np.exp(X @ w)) @ X / 5 + 0.1 * np.eye(3)
    step, _ = optimizer.update(g, optimizer.init(w), w)
    assert relative_error(step, -np.linalg.solve(fisher, g)) < 1e-5
