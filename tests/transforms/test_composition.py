"""Projections and switches, and the ways in which composing them by hand goes wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from sklearn.datasets import load_wine

import implicit_norms as inorm
from tests.frameworks import framework
from tests.oracles import definite, descend, gaussian, optax_loop, projector, relative_error

X, Y, W0 = gaussian(0, 5, 9), gaussian(1, 5), gaussian(2, 9)
PI = projector(X)


def loss(w):
    return jnp.mean((X @ w - Y) ** 2) / 2


def degrees(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return np.degrees(np.arccos(min(1, a @ b / np.linalg.norm(a) / np.linalg.norm(b))))


def test_the_parameters_are_projected_not_the_update():
    expected = descend(X, Y, 0.3, 10, w0=W0, adagrad=True, project=lambda w: PI @ w)[-1]
    span = inorm.data_span(X)
    chain = optax.chain(optax.adagrad(0.3), inorm.project_to_span(span))
    for optimizer in (chain, inorm.projected(optax.adagrad(0.3), span)):
        assert relative_error(optax_loop(optimizer, loss, W0, 10)[0], expected) < 1e-5


def test_projected_wraps_a_whole_chain_so_it_cannot_be_misordered():
    inner = optax.chain(optax.scale_by_rss(), optax.scale(-1.0))
    w, _ = optax_loop(inorm.projected(inner, inorm.data_span(X)), loss, W0, 600)
    assert relative_error(w, np.linalg.pinv(X) @ Y) < 1e-4


def max_margin(Z):
    """The least-distance problem, by non-negative least squares."""
    E = np.vstack([Z.T, np.ones(len(Z))])
    target = np.eye(len(E))[-1]
    residual = E @ scipy.optimize.nnls(E, target, maxiter=100_000)[0] - target
    return -residual[:-1] / residual[-1]


def margin_data(name):
    if name == "one point":
        return np.array([[2.0, 1.0]])
    if name == "gaussians":
        return gaussian(0, 40, 120) * np.sign(gaussian(1, 40, 1))
    x, classes = load_wine(return_X_y=True)
    rows = np.column_stack([(x - x.mean(0)) / x.std(0), np.ones(len(x))])
    return rows * np.where(classes == int(name[-1]), 1, -1)[:, None]


@pytest.mark.parametrize("name", ["one point", "wine 0", "wine 1", "wine 2", "gaussians"])
@pytest.mark.slow
def test_adam_in_a_ball_ends_near_the_maximum_margin(name):
    Z = margin_data(name)
    best = max_margin(Z)
    sets = inorm.data_span(Z), inorm.norm_ball(np.linalg.norm(best))
    problem = inorm.LinearProblem(Z, np.ones(len(Z)), "squared_hinge")
    for used in (sets, sets[1:]):
        run = inorm.train(problem, inorm.projected(optax.adam(1e-3), *used), steps=20_000)
        assert degrees(run.params, best) < 3


def test_the_mend_reaches_the_optimum_in_another_norm(x64):
    P, Z = definite(0, 4), gaussian(1, 3, 4)
    root = np.linalg.cholesky(P)
    best = max_margin(Z @ root)
    ball = inorm.norm_ball(np.linalg.norm(best), P)
    problem = inorm.LinearProblem(Z, np.ones(3), "squared_hinge")
    run = inorm.train(problem, inorm.projected(optax.adam(1e-3), ball), steps=20_000)
    assert degrees(run.params, root @ best) < 3


def test_pgd_in_its_own_ball_is_scaled_plainly():
    P = definite(0, 9)
    scale = lambda w: w * min(1, 0.2 / np.sqrt(w @ np.linalg.solve(P, w)))
    expected = descend(X, Y, 0.3, 4, P=P, w0=W0, project=scale)[-1]

    def run(step_norm, ball_norm):
        optimizer = inorm.projected(inorm.pgd(0.3, step_norm), inorm.norm_ball(0.2, ball_norm))
        return optax_loop(optimizer, loss, W0, 4)[0]

    assert relative_error(run(P, P), expected) < 1e-5
    assert relative_error(jax.jit(run)(P, P), expected) < 1e-5


def test_sets_must_agree():
    span, adam = inorm.data_span(X), optax.adam(0.1)
    with pytest.raises(ValueError, match="different origins"):
        inorm.projected(adam, span, inorm.norm_ball(1.0, origin=W0))
    with pytest.raises(ValueError, match="at most one span"):
        inorm.projected(adam, span, span)
    with pytest.raises(TypeError, match="inorm.data_span"):
        inorm.projected(adam, X)
    with pytest.raises(TypeError, match="Call it first"):
        inorm.projected(optax.adam, span)
    with pytest.raises(ValueError, match="needs the parameters"):
        inorm.project_to_span(span).update(W0, optax.EmptyState())


def test_frozen_leaves_stay_or_the_error_says_how():
    params = {"b": jnp.asarray(W0[:2]), "w": jnp.asarray(W0[2:])}
    tree_loss = lambda p: loss(jnp.append(p["b"], p["w"]))
    parts = {"b": optax.set_to_zero(), "w": optax.adam(0.05)}
    frozen = optax.partition(parts, {"b": "b", "w": "w"})
    with pytest.raises(ValueError, match=r"freezes \['b'\]"):
        inorm.projected(frozen, inorm.data_span(X)).init(params)
    whole = inorm.projected(optax.adam(0.05), inorm.data_span(X))
    with pytest.raises(ValueError, match="optax.masked"):
        optax.masked(whole, {"b": False, "w": True}).init(params)
    span = inorm.data_span({"b": None, "w": X[:, 2:]})
    inside = optax.partition(
        {**parts, "w": inorm.projected(parts["w"], span)}, {"b": "b", "w": "w"}
    )
    for optimizer in (inorm.projected(frozen, span), inside):
        final, _ = optax_loop(optimizer, tree_loss, params, 2000)
        np.testing.assert_array_equal(final["b"], params["b"])
        assert relative_error(final["w"], np.linalg.pinv(X[:, 2:]) @ (Y - X[:, :2] @ W0[:2])) < 1e-2


def test_inject_hyperparams_factorises_nothing_in_a_step():
    P = inorm.inverse_covariance(X, damping=1.0)
    optimizer = optax.inject_hyperparams(inorm.projected_pgd)(0.1, P, inorm.data_span(X))
    w = jnp.asarray(W0)
    state = optimizer.init(w)
    assert list(state.hyperparams) == ["learning_rate"]
    program = str(jax.make_jaxpr(optimizer.update)(w, state, w))
    assert "dot_general" in program and "svd" not in program and "eigh" not in program


@pytest.mark.parametrize("wrap", ["projected", "switch"])
def test_lbfgs_gets_its_extra_arguments(wrap):
    span = inorm.data_span(X)
    optimizer = inorm.projected(optax.lbfgs(), span)
    if wrap == "switch":
        optimizer = inorm.switch(optax.adam(0.1), optax.lbfgs(), 3, project=span)
    assert relative_error(optax_loop(optimizer, loss, W0, 30)[0], np.linalg.pinv(X) @ Y) < 1e-4


def test_a_line_search_does_not_cache_the_loss_from_before_the_ball():
    w, state = optax_loop(inorm.projected(optax.lbfgs(), inorm.norm_ball(0.1)), loss, W0, 1)
    value, grad = optax.value_and_grad_from_state(loss)(w, state=state)
    np.testing.assert_allclose(value, loss(w), rtol=1e-6)
    np.testing.assert_allclose(grad, jax.grad(loss)(w), rtol=1e-5)


def test_cocob_starts_from_the_projected_point():
    optimizer = inorm.switch(optax.adam(0.1), optax.contrib.cocob(), 5, project=inorm.data_span(X))
    before, _ = optax_loop(optax.adam(0.1), loss, W0, 5)
    expected, _ = optax_loop(optax.contrib.cocob(), loss, PI @ before, 6)
    assert relative_error(optax_loop(optimizer, loss, W0, 11)[0], expected) < 1e-4


def test_schedule_free_evaluation_parameters_stay_in_the_ball():
    optimizer = inorm.projected(optax.contrib.schedule_free_sgd(0.3), inorm.norm_ball(0.2))
    w, state = optax_loop(optimizer, loss, np.zeros(9), 300)
    average = optax.contrib.schedule_free_eval_params(state, w)
    best = descend(X, Y, 0.1, 500, project=lambda w: w * min(1, 0.2 / np.linalg.norm(w)))[-1]
    assert np.linalg.norm(average) <= 0.2 * (1 + 1e-5)
    assert relative_error(average, best) < 0.02


@pytest.mark.parametrize("project", [False, True])
def test_a_switch_makes_exactly_at_updates_then_restarts_the_schedule(project):
    P, times = definite(0, 9), [0, 3, 7, 8, 20]

    def run(at):
        optimizer = inorm.switch_to_gd(
            optax.adagrad(0.3),
            lambda count: 0.1 / (1 + count),
            at,
            preconditioner=P,
            project=inorm.data_span(X) if project else None,
        )
        return optax_loop(optimizer, loss, W0, 8)[0]

    for at, actual in zip(times, jax.vmap(run)(jnp.array(times)), strict=True):
        w = descend(X, Y, 0.3, min(at, 8), w0=W0, adagrad=True)[-1]
        w = PI @ w if project and at < 8 else w
        for count in range(8 - at):
            w = descend(X, Y, 0.1 / (1 + count), 1, P=P, w0=w)[-1]
        assert relative_error(actual, w) < 1e-5
    with pytest.raises(ValueError, match="not a fraction"):
        run(0.75)


def test_under_vmap_the_projection_runs_only_at_a_switch(monkeypatch):
    calls, span = [], inorm.data_span(X)
    original = type(span).project_displacement

    def counted(self, displacement):
        jax.debug.callback(lambda: calls.append(1))
        return original(self, displacement)

    monkeypatch.setattr(type(span), "project_displacement", counted)
    poisoned = optax.scale(np.nan)  # idle in every lane, so it must do no harm

    def run(at):
        second = inorm.switch(optax.sgd(0.1), poisoned, 100 + at)
        return optax_loop(inorm.switch(optax.sgd(0.1), second, at, project=span), loss, W0, 50)[0]

    assert np.isfinite(jax.vmap(run)(jnp.array([3, 9]))).all()
    jax.effects_barrier()
    assert len(calls) == 2


def test_state_that_holds_the_parameters_can_be_donated_beside_them():
    optimizer = inorm.projected(optax.contrib.cocob(), inorm.data_span(X, origin=W0))
    expected, _ = optax_loop(optimizer, loss, W0, 1)

    def step(w, state):
        updates, state = optimizer.update(jax.grad(loss)(w), state, w)
        return w + updates, state

    w = jnp.asarray(W0)
    w, _ = jax.jit(step, donate_argnums=(0, 1))(w, optimizer.init(w))
    assert relative_error(w, expected) < 1e-6


def test_an_origin_does_not_follow_a_live_model():
    nnx = framework("flax.nnx")
    model = nnx.Linear(9, 1, use_bias=False, rngs=nnx.Rngs(0))
    origin = np.asarray(model.kernel[...])[:, 0]
    span = inorm.data_span(X, origin=nnx.state(model))
    model.kernel[...] = jnp.asarray(W0[:, None])
    projected = span.project(nnx.state(model))["kernel"][...][:, 0]
    assert relative_error(projected, origin + PI @ (W0 - origin)) < 1e-5


def test_equinox_trees_with_none_and_bfloat16_leaves():
    eqx = framework("equinox")
    model = eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0), dtype=jnp.bfloat16)
    params = eqx.filter(model, eqx.is_array)
    rows = jax.tree.map(lambda p: gaussian(p.size, 3, *p.shape).astype(p.dtype), params)
    projected = inorm.data_span(rows).project(params)
    assert projected.activation is None and projected.layers[0].bias.dtype == jnp.bfloat16
    flat = lambda tree, n: np.hstack([np.float64(x).reshape(n, -1) for x in jax.tree.leaves(tree)])
    assert relative_error(flat(projected, 1), flat(params, 1) @ projector(flat(rows, 3))) < 1e-2


def test_the_textbook_adagrad_recipe():
    optimizer, g = optax.adagrad(0.5, 0.0, 1e-20), jnp.array([0.01, -0.01])
    np.testing.assert_allclose(optimizer.update(g, optimizer.init(g))[0], [-0.5, 0.5], rtol=1e-6)
