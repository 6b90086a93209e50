"""Networks with dropout and batch normalisation, against each framework's own loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.training.schedule import step_key
from tests.frameworks import framework
from tests.oracles import gaussian

X, Y = np.float32(2 + gaussian(0, 12, 3)), np.float32(gaussian(1, 12, 2))
TEST, STEPS, KEY = (X[:5] + 1, Y[:5]), 6, jax.random.key(0)
# Not Adam: the bias before a normalisation has a gradient of pure rounding.
OPTIMIZER = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9))


def mean_loss(outputs, y=Y):
    return optax.l2_loss(outputs, y).sum() / len(y)


def near(value):
    return pytest.approx(float(value), rel=1e-4)


def assert_same_leaves(found, expected):
    plain = lambda x: jax.random.key_data(x) if "key" in str(x.dtype) else x
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    for ours, theirs in pairs:
        np.testing.assert_allclose(plain(ours), plain(theirs), atol=1e-5)


def nnx_model(key=0):
    nnx = framework("flax.nnx")
    rngs = nnx.Rngs(key)
    layers = nnx.Linear(3, 8, rngs=rngs), nnx.BatchNorm(8, momentum=0.5, rngs=rngs), jnp.tanh
    return nnx, nnx.Sequential(*layers, nnx.Dropout(0.3, rngs=rngs), nnx.Linear(8, 2, rngs=rngs))


@pytest.mark.slow
def test_flax_nnx():
    nnx, model = nnx_model()
    problem = inorm.ModelProblem.from_nnx(model, X, Y, test=TEST)
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: mean_loss(m(X)))(m)))
    for _ in range(STEPS):
        step(model, optimizer)
    run = inorm.train(problem, OPTIMIZER, steps=STEPS, record=1)
    assert_same_leaves((run.params, run.state), nnx.state(model, nnx.Param, ...))
    model.eval()
    assert run.metrics["test_loss"][-1] == near(mean_loss(model(TEST[0]), TEST[1]))
    _, other = nnx_model(1)
    nnx.update(other, run.params, run.state)
    other.eval()
    np.testing.assert_allclose(other(X), problem.predict(run.params, X, run.state), atol=1e-5)


def test_flax_linen():
    linen = framework("flax.linen")

    class Network(linen.Module):
        @linen.compact
        def __call__(self, x, training):
            x = linen.BatchNorm(use_running_average=not training, momentum=0.5)(linen.Dense(8)(x))
            return linen.Dense(2)(linen.Dropout(0.3, deterministic=not training)(jnp.tanh(x)))

    def apply_fn(params, state, x, key, training):
        options = {"rngs": {"dropout": key}, "mutable": ["batch_stats"]}
        return Network().apply({"params": params, **state}, x, training, **options)

    state = Network().init(KEY, X, False)
    params = state.pop("params")
    run = inorm.train(
        inorm.ModelProblem.stateful(apply_fn, params, state, X, Y), OPTIMIZER, steps=STEPS, record=1
    )
    params, state = own_loop(apply_fn, params, state)
    assert_same_leaves((run.params, run.state), (params, state))
    evaluated = Network().apply({"params": params, **state}, X, False)
    assert run.metrics["train_loss"][-1] == near(mean_loss(evaluated))
    whole = {"params": params, **state}
    plain = inorm.ModelProblem(lambda v, x: Network().apply(v, x, False), whole, X, Y)
    assert jax.tree.leaves(plain.w0["batch_stats"]) == []


def own_loop(apply_fn, params, state):
    @jax.jit
    def step(params, state, opt_state, key):
        def loss(params):
            outputs, new_state = apply_fn(params, state, X, key, True)
            return mean_loss(outputs), new_state

        grads, new_state = jax.grad(loss, has_aux=True)(params)
        updates, opt_state = OPTIMIZER.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), new_state, opt_state

    opt_state = OPTIMIZER.init(params)
    for index in range(STEPS):
        params, state, opt_state = step(params, state, opt_state, step_key(KEY, index))
    return params, state


def test_equinox():
    eqx = framework("equinox")
    layers = lambda: eqx.nn.Sequential(
        [
            eqx.nn.Linear(3, 8, key=KEY),
            eqx.nn.BatchNorm(8, "batch", momentum=0.5, mode="batch"),
            eqx.nn.Lambda(jnp.tanh),
            eqx.nn.Dropout(0.3),
            eqx.nn.Linear(8, 2, key=jax.random.key(1)),
        ]
    )
    model, state = eqx.nn.make_with_state(layers)()

    def apply_fn(model, state, x, key, training):
        model = eqx.nn.inference_mode(model, not training)
        one = lambda x, key: model(x, state, key=key)
        keys = jax.random.split(key, len(x))
        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(x, keys)

    problem = inorm.ModelProblem.stateful(apply_fn, model, state, X, Y)
    run = inorm.train(problem, OPTIMIZER, steps=STEPS, record=1)
    arrays, rest = eqx.partition(model, eqx.is_inexact_array)
    expected = own_loop(lambda arrays, *a: apply_fn(eqx.combine(arrays, rest), *a), arrays, state)
    assert_same_leaves((eqx.filter(run.params, eqx.is_array), run.state), expected)


def test_every_step_and_seed_gets_a_fresh_mask():
    def noting(w, seen, x, key, training):
        return x @ w, jnp.roll(seen, 1).at[0].set(jax.random.uniform(key))

    problem = inorm.ModelProblem.stateful(noting, jnp.zeros((3, 2)), jnp.zeros(4), X, Y)
    draws = {"draws": lambda problem, w: problem.state}
    result = inorm.sweep(problem, {"gd": inorm.pgd(0.1)}, steps=4, seeds=3, metrics=draws)
    assert len(np.unique(result.draws.sel(step=4))) == 12
    again = jax.jit(lambda key: inorm.train(problem, inorm.pgd(0.1), steps=4, key=key))
    params, metrics, steps, diverged = run = again(jax.random.key(2))
    np.testing.assert_array_equal(run.state, result.draws.sel(step=4, seed=2)[0])


def test_an_nnx_model_made_inside_the_problem_function():
    make = lambda key: inorm.ModelProblem.from_nnx(nnx_model(key)[1], X, Y)
    options = {"steps": STEPS, "batch_size": 4, "record": 1}
    framework("flax.nnx")
    result = inorm.sweep(make, {"sgd": OPTIMIZER}, seeds=2, **options)
    run = inorm.train(make(jax.random.key(1)), OPTIMIZER, key=jax.random.key(1), **options)
    np.testing.assert_allclose(result.train_loss[0, 1], run.metrics["train_loss"], rtol=1e-4)


@pytest.mark.slow
def test_kernels_and_natural_gradient_use_evaluation_mode():
    nnx, model = nnx_model()
    problem = inorm.ModelProblem.from_nnx(model, X, Y)
    model.eval()
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    blocks = jax.jacrev(lambda params: nnx.merge(graph, params, rest)(X).ravel())(params)
    J = np.hstack([np.float64(block).reshape(24, -1) for block in jax.tree.leaves(blocks)])
    np.testing.assert_allclose(problem.linearize().X, J, atol=1e-5)
    natural = inorm.natural_gradient(1.0, problem.with_state(rest).predict, X, damping=1.0)
    ones = optax.tree.ones_like(problem.w0)
    step = jax.flatten_util.ravel_pytree(natural.update(ones, natural.init(problem.w0))[0])[0]
    expected = np.linalg.solve(J.T @ J / 12 + np.eye(len(step)), -np.ones(len(step)))
    np.testing.assert_allclose(step, expected, atol=1e-4)


def test_the_plain_constructor_freezes_statistics_and_refuses_training_mode():
    nnx, model = nnx_model()

    def problem():
        graph, state = nnx.split(model)
        return inorm.ModelProblem(lambda state, x: nnx.merge(graph, state)(x), state, X, Y)

    with pytest.raises(ValueError, match="dropout.*from_nnx"):
        problem()
    model.set_attributes(deterministic=True)
    with pytest.raises(ValueError, match="BatchNorm is in training mode"):
        problem()
    model.eval()
    assert len(jax.tree.leaves(problem().w0)) == len(jax.tree.leaves(nnx.state(model, nnx.Param)))
