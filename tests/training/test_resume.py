import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from tests.oracles import gaussian, optax_loop, relative_error

pytestmark = pytest.mark.usefixtures("x64")
X, Y, W0 = gaussian(0, 7, 12) / 2, gaussian(1, 7), gaussian(2, 12)
DECAYED = optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.8, nesterov=True))
SCHEDULE = optax.linear_schedule(0.2, 0.0, 20)
HALVING = optax.piecewise_constant_schedule(0.25, {3: 0.5, 9: 0.5})  # exact in float32


def loss(w):
    return jnp.mean((X @ w - Y) ** 2) / 2


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-12)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "route, optimizer",
    [
        ("spectral", DECAYED),
        ("spectral", inorm.pgd(0.1, np.linspace(1, 2, 12), momentum=0.5)),
        ("reduced", optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(SCHEDULE, 0.9))),
        ("reduced", inorm.normalized_pgd(SCHEDULE)),
        ("spectral", optax.inject_hyperparams(optax.sgd)(0.1, 0.8)),
        ("reduced", optax.inject_hyperparams(optax.sgd)(HALVING)),
        ("reduced", inorm.pgd(HALVING, np.linspace(1, 2, 12), momentum=0.5)),
    ],
)
def test_two_parts_are_one_run_after_a_shortcut(route, optimizer):
    problem = inorm.LinearProblem(X, Y, w0=W0)
    first = inorm.train(problem, optimizer, steps=7, record=1, route=route)
    assert_same((first.params, first.opt_state), optax_loop(optimizer, loss, W0, 7))
    second = inorm.train(problem, optimizer, steps=6, record=[1], resume=first)
    assert_same((second.params, second.opt_state), optax_loop(optimizer, loss, W0, 13))
    assert second.steps.tolist() == [7, 8, 10, 13]
    assert second.metrics["train_loss"][0] == pytest.approx(float(loss(first.params)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "route, make",
    [
        ("spectral", lambda span: inorm.projected(optax.sgd(0.1, 0.8), span)),
        ("deferred", lambda span: inorm.projected(optax.adam(0.1), span)),
        ("reduced", lambda span: inorm.newton(SCHEDULE, damping=0.1)),
        ("reduced", lambda _: inorm.projected(inorm.pgd(0.1, momentum=0.5), inorm.norm_ball(0.2))),
    ],
    ids=["span", "deferred span", "newton", "ball"],
)
def test_a_shortcut_keeps_the_state_beside_a_set_or_curvature(route, make):
    optimizer, w = make(inorm.data_span(X)), jnp.zeros(12)
    run = inorm.train(inorm.LinearProblem(X, Y), optimizer, steps=5, record=1, route=route)
    update = jax.jit(lambda w, state: optimizer.update(jax.grad(loss)(w), state, w, value_fn=loss))
    state = optimizer.init(w)
    for _ in range(5):
        change, state = update(w, state)
        w += change
    assert_same((run.params, run.opt_state), (w, state))


@pytest.mark.slow
def test_a_shortcut_gives_each_leaf_its_own_state():
    split = lambda v: {"b": v[..., 0], "w": v[..., 1:]}
    problem = inorm.LinearProblem(split(X), Y, w0=split(W0))
    run = inorm.train(problem, DECAYED, steps=7, record=1, route="spectral")
    joined = lambda w: loss(jnp.append(w["b"], w["w"]))
    assert_same(run.opt_state, optax_loop(DECAYED, joined, split(W0), 7)[1])


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adam(SCHEDULE),
        optax.lookahead(optax.sgd(0.1), 3, 0.5),
        optax.contrib.schedule_free_sgd(0.1),
    ],
    ids=["adam", "lookahead", "schedule-free"],
)
def test_parts_have_the_batches_keys_and_model_state_of_one_run(optimizer):
    def noisy(w, mean, x, key, training):
        if not training:
            return x @ w - mean, mean
        outputs = (x * jax.random.bernoulli(key, 0.8, x.shape)) @ w
        return outputs - mean, 0.9 * mean + 0.1 * outputs.mean()

    problem = inorm.ModelProblem.stateful(noisy, W0, 0.0, X, Y)
    options = {"batch_size": 2, "key": jax.random.key(3), "record": 1}
    run = inorm.train(problem, optimizer, steps=2, **options)
    more = jax.jit(lambda run: inorm.train(problem, optimizer, steps=11, resume=run, **options))
    for _ in range(3):  # they begin at each place in an epoch
        run = more(run)
    whole = inorm.train(problem, optimizer, steps=35, **options)
    assert_same(*((r.params, r.state, r.opt_state, r.steps[-1]) for r in (run, whole)))


@pytest.mark.slow
def test_a_truncated_hypergradient_and_a_whole_one():
    def ours(rate, cut):
        problem, optimizer = inorm.LinearProblem(X, Y), optax.sgd(rate, 0.8)
        first = inorm.train(problem, optimizer, steps=7, record=1, route="spectral")
        return inorm.train(problem, optimizer, steps=4, record=1, resume=cut(first)).params

    def by_hand(rate, cut):
        w = velocity = jnp.zeros(12)
        for step in range(11):
            w, velocity = cut((w, velocity)) if step == 7 else (w, velocity)
            velocity = 0.8 * velocity + X.T @ (X @ w - Y) / 7
            w = w - rate * velocity
        return w

    for cut in (jax.lax.stop_gradient, lambda run: run):
        actual, expected = (
            jax.jit(jax.jacrev(f), static_argnums=1)(0.1, cut) for f in (ours, by_hand)
        )
        assert relative_error(actual, expected) < 1e-9


@pytest.mark.slow
def test_a_run_goes_on_after_orbax_has_stored_it(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    problem, adam = inorm.LinearProblem(X, Y, w0=W0), optax.adam(0.1)
    first = inorm.train(problem, adam, steps=5, record=1)
    with orbax.StandardCheckpointer() as store:
        store.save(tmp_path / "run", first)
        store.wait_until_finished()
        like = jax.eval_shape(lambda: inorm.train(problem, adam, steps=5, record=1))
        restored = store.restore(tmp_path / "run", like)
    second = inorm.train(problem, adam, steps=5, record=1, resume=restored)
    assert_same(second.params, optax_loop(adam, loss, W0, 10)[0])


def test_a_run_that_does_not_suit_is_refused():
    problem, adam = inorm.LinearProblem(X, Y), optax.adam(0.1)
    run = inorm.train(problem, adam, steps=0)
    with pytest.raises(ValueError, match="has optimizer state of"):
        inorm.train(problem, optax.adamw(0.1), steps=1, resume=run)
    with pytest.raises(ValueError, match="has parameters of"):
        inorm.train(inorm.LinearProblem(X[:, 1:], Y), adam, steps=1, resume=run)
    with pytest.raises(ValueError, match="starts at w0"):
        inorm.train(problem, adam, steps=1, resume=run, route="reduced")
    with pytest.raises(TypeError, match="a run that train returned"):
        inorm.train(problem, adam, steps=1, resume=run.params)
    accelerated = inorm.accelerated_pgd(0.1)
    run = inorm.train(problem, accelerated, steps=0, route="reduced")
    with pytest.raises(ValueError, match="route='general'"):
        inorm.train(problem, accelerated, steps=1, resume=run)
