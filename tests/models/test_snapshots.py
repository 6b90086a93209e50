"""No cache outlives what a model was traced from, and a model's closure travels with it."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.tracing import programs
from tests.oracles import gaussian, projector, relative_error

X, W, Y = np.float32(gaussian(0, 4, 6)), jnp.asarray(gaussian(1, 6) / 3), gaussian(2, 4)
GAIN = [1.0]


def network(w, x):
    return jnp.tanh(GAIN[0] * x @ w) + GAIN[0] * w[0] ** 2


def jacobian():
    J = GAIN[0] * X / np.cosh(GAIN[0] * X @ np.asarray(W))[:, None] ** 2
    J[:, 0] += 2 * GAIN[0] * float(W[0])
    return np.float64(J)


def natural_step(solver):
    optimizer = inorm.natural_gradient(1.0, network, X, damping=1.0, solver=solver)
    return optimizer.update(jnp.ones(6), optimizer.init(W), W)[0]


def in_a_sweep():
    trace = lambda problem, w: jnp.trace(inorm.ntk.empirical_kernel(network, w, problem.X))
    problem = inorm.ModelProblem(network, W, X, Y)
    return inorm.sweep(problem, {"gd": inorm.pgd(0.0)}, steps=1, metrics={"k": trace}).k[0, 0, 0]


def kernel_fn(x1, x2, kind):
    return GAIN[0] * x1 @ x2.T


NATURAL = lambda J: -np.linalg.solve(J.T @ J / 4 + np.eye(6), np.ones(6))
USES = {
    "features": (lambda: inorm.ntk.empirical_features(network, W, X), lambda J: J),
    "kernel": (lambda: inorm.ntk.empirical_kernel(network, W, X), lambda J: J @ J.T),
    "kernel in a sweep": (in_a_sweep, lambda J: np.sum(J**2)),
    "span": (
        lambda: inorm.jacobian_span(network, W, X).project(W + 1) - W,
        lambda J: projector(J) @ np.ones(6),
    ),
    "iterative natural gradient": (lambda: natural_step("iterative"), NATURAL),
    "exact natural gradient": (lambda: natural_step("exact"), NATURAL),
    "analytic features": (
        lambda: (lambda F: F @ F.T)(inorm.ntk.analytic_features(kernel_fn, X)(X)),
        lambda J: GAIN[0] * X @ X.T,
    ),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", USES)
def test_a_changed_global_is_seen(name):
    found, expected = USES[name]
    for GAIN[0] in (1.5, 0.3):
        assert relative_error(found(), expected(jacobian())) < 1e-4


def test_a_changed_custom_derivative_is_seen():
    def spiking(slope):
        step = jax.custom_jvp(lambda z: jnp.sign(z))
        step.defjvp(lambda z, dz: (jnp.sign(z[0]), slope * dz[0]))
        return lambda w, x: step(x @ w)

    for slope in (1.0, 2.0):
        np.testing.assert_allclose(inorm.ntk.empirical_features(spiking(slope), W, X), slope * X)


@pytest.mark.parametrize(
    "use",
    [
        inorm.ntk.empirical_features,
        inorm.ntk.empirical_kernel,
        inorm.jacobian_span,
        lambda f, w, x: inorm.natural_gradient(0.1, f, x, damping=1.0).init(w),
        lambda f, w, x: inorm.ModelProblem(f, w, x, Y).linearize(),
    ],
)
def test_examples_that_interact_are_refused(use):
    def standardised(w, x):
        return (x @ w - jnp.mean(x @ w)) / (jnp.std(x @ w) + 1e-5)

    with pytest.raises(ValueError, match="examples interact"):
        use(standardised, W, X)


@pytest.mark.parametrize("draw", ["jax", "numpy"])
def test_a_model_made_inside_the_problem_function(draw):
    def features(key):
        if draw == "jax":
            return jax.random.normal(key, (6, 5))
        return np.float32(gaussian(int(jax.random.key_data(key)[1]), 6, 5))

    def problem(key):
        hidden = features(key)
        return inorm.ModelProblem(lambda a, x: jnp.tanh(x @ hidden) @ a, jnp.zeros(5), X, Y)

    before, two = set(programs._compiled), {"two": lambda p, a: p.predict(a, p.X[:2])}
    options = {"steps": 1, "seeds": 3, "keep_params": True, "metrics": two}
    result = inorm.sweep(problem, {"gd": optax.sgd(1.0)}, **options)
    assert len(set(programs._compiled) - before) <= 2
    for seed in range(3):
        H = np.tanh(X @ np.asarray(features(jax.random.key(seed))))
        assert relative_error(result.params[0, seed], H.T @ Y / 4) < 1e-5
        assert relative_error(result.two[0, seed, -1], H[:2] @ H.T @ Y / 4) < 1e-5


def test_what_a_sweep_closed_over_is_freed():
    def sweep(seed):
        big = jnp.asarray(gaussian(seed, 6, 1000 + seed))
        problem = inorm.ModelProblem(lambda a, x: jnp.tanh(x @ big) @ a, big[0] * 0, X, Y)
        inorm.sweep(
            problem, {"gd": optax.sgd(0.1)}, steps=2, metrics={"m": lambda p, a: a @ big[1]}
        )
        return weakref.ref(big)

    references = [sweep(seed) for seed in range(2)]
    gc.collect()
    assert [reference() is None for reference in references] == [True, True]


@pytest.mark.parametrize("bias", [0.1, 1.0])
def test_analytic_features_interpolate_or_say_that_they_cannot(bias, recwarn):
    stax, x = inorm.ntk.stax, np.linspace(-20, 20, 80)[:, None]
    *_, relu = stax.serial(stax.Dense(1, 1.0, bias), stax.Relu(), stax.Dense(1, 1.0, bias))
    features, y = np.float64(inorm.ntk.analytic_features(relu, x)(x)), np.sin(2 * x[:, 0])
    residual = relative_error(features @ np.linalg.lstsq(features, y, rcond=1e-5)[0], y)
    warned = any(warning.category is inorm.PrecisionWarning for warning in recwarn)
    assert warned == (residual > 1e-3) == (bias < 1)
