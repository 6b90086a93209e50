import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import implicit_norms as inorm
from tests.ntk.test_empirical import PARAMS, X, differences, network

RNG = np.random.default_rng(4)
GRADS = {name: RNG.normal(size=value.shape) for name, value in PARAMS.items()}
SOLVERS = ["exact", "iterative"]


def linear(w, x):
    return x @ w


def flat(tree, names="bvw"):
    return np.concatenate([np.ravel(tree[name]) for name in names])


def inverse_power(F, damping, power):
    values, vectors = np.linalg.eigh(F)
    return (vectors * (values + damping) ** -power) @ vectors.T


def fisher(loss, names="bvw"):
    J, f = differences(X, names).reshape(len(X), 2, -1), network(PARAMS, X, np)
    hessians = {
        "squared": [np.eye(2)] * len(X),
        "softmax": [np.diag(p) - np.outer(p, p) for p in scipy.special.softmax(f, axis=1)],
        "logistic": [np.diag(p * (1 - p)) for p in scipy.special.expit(f)],
    }[loss]
    return np.mean([j.T @ h @ j for j, h in zip(J, hessians, strict=True)], axis=0)


def first_update(optimizer, params=PARAMS, grads=GRADS):
    return jax.jit(lambda p, g: optimizer.update(g, optimizer.init(p), p)[0])(params, grads)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("loss, power", [("squared", 0.5), ("softmax", 1.0), ("logistic", 1.0)])
def test_matches_the_dense_formula(solver, loss, power):
    optimizer = inorm.natural_gradient(
        0.5, network, X, damping=0.1, power=power, loss=loss, solver=solver
    )
    expected = -0.5 * inverse_power(fisher(loss), 0.1, power) @ flat(GRADS)
    error = np.linalg.norm(flat(first_update(optimizer)) - expected)
    assert error < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("solver", SOLVERS)
def test_frozen_leaves_do_not_move(solver):
    trainable = {"w": True, "b": True, "v": False}
    optimizer = inorm.natural_gradient(1, network, X, damping=1, trainable=trainable, solver=solver)
    update = first_update(optimizer)
    expected = -inverse_power(fisher("squared", "bw"), 1, 1) @ flat(GRADS, "bw")
    np.testing.assert_allclose(flat(update, "bw"), expected, atol=1e-4)
    np.testing.assert_array_equal(update["v"], 0)


@pytest.mark.slow
def test_for_a_linear_model_it_is_pgd_and_the_sample_fisher_leads_where_gd_does():
    rng = np.random.default_rng(5)
    rows, y = rng.normal(size=(60, 12)) * np.geomspace(0.3, 3, 12), rng.normal(size=4)
    train, unlabeled = rows[:4], rows[4:]
    problem = inorm.LinearProblem(train, y)
    end = lambda optimizer: inorm.train(problem, optimizer, steps=300).params
    P = np.linalg.inv(unlabeled.T @ unlabeled / len(unlabeled))
    natural = end(inorm.natural_gradient(0.1, linear, unlabeled, damping=0.0))
    expected = P @ train.T @ np.linalg.solve(train @ P @ train.T, y)
    np.testing.assert_allclose(natural, expected, atol=1e-4)
    np.testing.assert_allclose(
        natural, end(inorm.pgd(0.1, inorm.inverse_covariance(unlabeled))), atol=1e-5
    )
    sample = end(inorm.natural_gradient(0.5, linear, train, damping=0.0, pseudo=True))
    np.testing.assert_allclose(sample, np.linalg.pinv(train) @ y, atol=1e-4)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("refresh, traced", [(None, True), (2, True), (2, False)])
def test_refresh_and_schedule(solver, refresh, traced):
    # f = w²/2, so F = w² at the point where it was last computed.
    optimizer = inorm.natural_gradient(
        lambda count: count + 1.0,
        lambda w, x: x * w**2 / 2,
        jnp.ones((1, 1)),
        damping=1.0,
        refresh=refresh,
        solver=solver,
    )
    update = jax.jit(optimizer.update) if traced else optimizer.update
    state, steps = optimizer.init(jnp.ones(1)), []
    for w in (1.0, 2.0, 3.0, 4.0):
        step, state = update(jnp.ones(1), state, jnp.array([w]))
        steps.append(step[0])
    anchors = np.array([1, 1, 3, 3] if refresh else [1, 1, 1, 1])
    np.testing.assert_allclose(steps, -np.arange(1, 5) / (anchors**2 + 1), rtol=1e-5)


@pytest.mark.parametrize("solver", SOLVERS)
def test_damping_can_be_batched_and_differentiated(solver):
    def total(damping):
        optimizer = inorm.natural_gradient(1.0, linear, X, damping=damping, solver=solver)
        return optimizer.update(jnp.ones(3), optimizer.init(jnp.zeros(3)))[0].sum()

    slopes = jax.jit(jax.vmap(jax.grad(total)))(jnp.array([0.1, 1.0]))
    expected = [inverse_power(X.T @ X / len(X), damping, 2).sum() for damping in (0.1, 1.0)]
    np.testing.assert_allclose(slopes, expected, rtol=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_bfloat16_and_donation_in_a_chain(solver):
    optimizer = optax.chain(
        optax.clip(1.0), inorm.natural_gradient(1.0, linear, X, damping=1.0, solver=solver)
    )

    @jax.jit(donate_argnums=(0, 1))
    def step(w, state):
        updates, state = optimizer.update(jnp.full_like(w, 5), state, w)
        return w + updates, state

    w = jnp.zeros(3, jnp.bfloat16)
    w, _ = step(w, optimizer.init(w))
    expected = -inverse_power(X.T @ X / len(X), 1, 1).sum(axis=1)
    assert w.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32(w), expected, rtol=2**-8)


def test_an_unconverged_solve_is_never_silent():
    optimizer = inorm.natural_gradient(
        1.0, network, X, damping=1e-3, solver="iterative", max_iterations=2
    )
    with pytest.raises(ValueError, match="did not converge in 2 products"):
        optimizer.update(GRADS, optimizer.init(PARAMS))
    assert np.isnan(flat(first_update(optimizer))).all()


def test_a_large_model_goes_matrix_free_or_is_refused():
    w, x = jax.ShapeDtypeStruct((10**7,), np.float32), np.ones(10**6, np.float32)
    make = lambda **kw: inorm.natural_gradient(1.0, lambda w, x: x * w[0], x, damping=1.0, **kw)
    state = jax.eval_shape(make().init, w)
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) == w.size + 1
    with pytest.raises(MemoryError, match='GB.*solver="iterative"'):
        jax.eval_shape(make(solver="exact").init, w)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"damping": -1.0}, "damping must be zero or more"),
        ({"damping": 0.0, "solver": "iterative"}, "needs damping > 0"),
        ({"loss": "sofmax"}, "Did you mean 'softmax'"),
        ({"loss": "softmax"}, "two or more outputs"),
        ({"refresh": 0}, "refresh must be a whole number"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        inorm.natural_gradient(1.0, linear, X, **{"damping": 1.0, **arguments}).init(jnp.zeros(3))
