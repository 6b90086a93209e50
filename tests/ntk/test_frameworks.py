"""Real Flax NNX and Equinox models, trained in their own loops with our transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from tests.frameworks import framework

eqx = framework("equinox")

RNG = np.random.default_rng(0)
X, UNLABELED = np.float32(RNG.normal(size=(6, 3))), np.float32(RNG.normal(size=(40, 3)))
Y = np.sin(X[:, :2])


def flat(tree):
    leaves = jax.tree.leaves(eqx.filter(tree, eqx.is_array))
    return np.concatenate([np.float64(leaf).ravel() for leaf in leaves])


def flax_model():
    nnx = framework("flax.nnx")
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 16, rngs=rngs), jnp.tanh, nnx.Linear(16, 2, rngs=rngs))
    graph, params = nnx.split(model)
    return model, lambda params, x: nnx.merge(graph, params)(x), params


def equinox_model():
    model = eqx.nn.MLP(3, 2, 16, 1, jnp.tanh, key=jax.random.key(0))
    return model, lambda model, x: jax.vmap(model)(x), model


def train_flax(model, transformation):
    nnx = framework("flax.nnx")
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: optax.l2_loss(m(X), Y).sum() / 6)(model))

    for _ in range(100):
        step(model, optimizer)
    return nnx.state(model)


def train_equinox(model, optimizer):
    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(lambda m: optax.l2_loss(jax.vmap(m)(X), Y).sum() / 6)(model)
        updates, state = optimizer.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    state = optimizer.init(eqx.filter(model, eqx.is_array))
    for _ in range(100):
        model, state = step(model, state)
    return model


FRAMEWORKS = pytest.mark.parametrize(
    "build, train", [(flax_model, train_flax), (equinox_model, train_equinox)], ids=["nnx", "eqx"]
)


@pytest.mark.mostly_slow
@FRAMEWORKS
def test_adam_stays_in_the_span_of_the_initial_jacobian(build, train):
    model, apply, params = build()
    start, before = flat(params), np.mean((apply(params, X) - Y) ** 2)
    J = np.float64(inorm.ntk.empirical_features(apply, params, X))
    np.testing.assert_allclose(inorm.ntk.empirical_kernel(apply, params, X), J @ J.T, atol=1e-4)
    end = train(model, inorm.projected(optax.adam(0.01), inorm.jacobian_span(apply, params, X)))
    moved = flat(end) - start
    assert np.linalg.norm(moved - np.linalg.pinv(J) @ J @ moved) < 1e-4 * np.linalg.norm(moved)
    assert np.mean((apply(end, X) - Y) ** 2) < before / 10


@pytest.mark.slow
@FRAMEWORKS
@pytest.mark.parametrize("solver", ["exact", "iterative"])
def test_natural_gradient_fits_and_agrees_with_model_problem(build, train, solver):
    model, apply, params = build()
    options = {"damping": 0.1, "refresh": 25, "solver": solver}
    problem = inorm.ModelProblem(apply, params, X, Y)
    through_problem = inorm.natural_gradient(0.1, problem.predict, UNLABELED, **options)
    # The problem must hold a copy, since the Flax model is about to change in place.
    if build is equinox_model:
        static = eqx.filter(model, eqx.is_array, inverse=True)
        apply = lambda params, x: jax.vmap(eqx.combine(params, static))(x)
    end = train(model, inorm.natural_gradient(0.1, apply, UNLABELED, **options))
    run = inorm.train(problem, through_problem, steps=100, record=[])
    np.testing.assert_allclose(flat(end), flat(run.params), atol=1e-4)
    assert run.metrics["train_loss"][-1] < run.metrics["train_loss"][0] / 100
