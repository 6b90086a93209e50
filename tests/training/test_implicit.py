import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import implicit_norms as inorm
from tests.oracles import gaussian, relative_error

pytestmark = pytest.mark.usefixtures("x64")
X, Y, PROBE = gaussian(0, 5, 8), gaussian(1, 5), gaussian(2, 8)
HEAVY_BALL = optax.sgd(0.2, 0.8)


def converged(problem, optimizer=HEAVY_BALL, steps=400, **options):
    return inorm.train(problem, optimizer, steps=steps, differentiate="implicit", **options)


def ridge(decay, X=X, y=Y, weight=None, **options):
    penalty = lambda w: decay * w @ w / 2
    return inorm.LinearProblem(X, y, sample_weight=weight, penalty=penalty, **options)


def solved(decay, X=X, y=Y, weight=np.ones(5)):  # noqa: B008
    rows = X.T * weight / weight.sum()
    return jnp.linalg.solve(rows @ X + decay * jnp.eye(8), rows @ y)


def test_it_covers_the_penalty_the_data_and_the_weights():
    def ours(*point):
        run = converged(ridge(*point, validation=(PROBE[None], np.zeros(1))))
        assert run.steps.shape == (1,)
        return run.metrics["validation_loss"][-1]

    point, arguments = (0.3, X, Y, np.array([1.0, 0.0, 2.0, 0.5, 1.0])), (0, 1, 2, 3)
    actual = jax.jit(jax.grad(ours, arguments))(*point)
    expected = jax.jit(jax.grad(lambda *p: (solved(*p) @ PROBE) ** 2 / 2, arguments))(*point)
    assert max(map(relative_error, actual, expected)) < 1e-8


@pytest.mark.slow
def test_second_derivatives_under_vmap_with_a_bad_lane():
    second = lambda final: jax.jit(jax.vmap(jax.hessian(lambda decay: final(decay) @ PROBE)))
    decays = jnp.array([0.3, 0.0])
    actual = second(lambda decay: converged(ridge(decay)).params)(decays)
    assert actual[0] == pytest.approx(float(second(solved)(decays)[0]), rel=1e-8)
    assert np.isnan(actual[1])


@pytest.mark.slow
def test_second_derivatives_across_a_scan():
    def second(final):
        total = lambda s: jax.lax.map(
            lambda decay: final(decay) @ PROBE, s * jnp.array([1, 2])
        ).sum()
        return jax.jit(jax.grad(jax.grad(total)))(0.3)

    assert relative_error(second(lambda d: converged(ridge(d)).params), second(solved)) < 1e-8


@pytest.mark.slow
def test_a_network_and_a_constant_of_its_loss():
    x, y = gaussian(3, 20, 2), gaussian(4, 20)
    network = lambda p, x: jnp.tanh(x @ p["in"]) * p["out"]

    def ours(delta):
        loss = lambda f, y: jnp.sqrt(delta + (f - y) ** 2)
        penalty = lambda p: 1e-2 * optax.tree.norm(p, squared=True)
        start = {"in": jnp.ones(2), "out": jnp.ones(())}
        problem = inorm.ModelProblem(network, start, x, y, loss, penalty=penalty)
        params = converged(problem, steps=2000).params
        return jnp.append(params["in"], params["out"])

    def minimum(delta, near):
        def gradient(v):
            hidden = np.tanh(x @ v[:2])
            slope = (hidden * v[2] - y) / np.sqrt(delta + (hidden * v[2] - y) ** 2) / 20
            return np.append(x.T @ (slope * v[2] * (1 - hidden**2)), slope @ hidden) + 2e-2 * v

        return scipy.optimize.root(gradient, near, tol=1e-13).x

    point, slope = jax.jit(lambda delta: jax.jvp(ours, (delta,), (1.0,)))(0.5)
    assert relative_error(slope, (minimum(0.50001, point) - minimum(0.49999, point)) / 2e-5) < 1e-6


SADDLE = lambda: inorm.ModelProblem(
    lambda w, x: x * w[0] * w[1], jnp.zeros(2), np.ones(1), np.ones(1)
)
SEPARABLE = lambda: inorm.LinearProblem(
    np.array([[1.0], [-2.0]]), np.array([1.0, -1.0]), "logistic"
)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "problem, options, reason",
    [
        (lambda: inorm.LinearProblem(X, Y), {}, "strict minimum"),
        (SADDLE, {}, "strict minimum"),
        (lambda: ridge(0.3), {"steps": 20}, "has converged"),
        (SEPARABLE, {"steps": 20_000}, "has converged"),
        (lambda: ridge(0.3), {"optimizer": optax.adamw(0.01, weight_decay=0.1)}, "has converged"),
    ],
    ids=["many fit", "saddle", "too short", "no minimum", "another objective"],
)
def test_without_a_minimum_it_raises(problem, options, reason):
    with pytest.raises(ValueError, match=reason):
        converged(problem(), **options)


@pytest.mark.slow
def test_under_jit_it_gives_nan_instead_even_in_the_start():
    final = lambda y, w0: converged(inorm.LinearProblem(X, y, w0=w0)).params @ X[0]
    results = jax.jit(jax.value_and_grad(final, (0, 1)))(Y, PROBE)
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(results))


def test_what_the_objective_does_not_show_is_refused():
    def final(decay):
        optimizer = optax.chain(optax.add_decayed_weights(decay), HEAVY_BALL)
        return converged(ridge(0.3), optimizer).params

    with pytest.raises(ValueError, match="knows only the objective"):
        jax.eval_shape(jax.jacrev(jax.jit(final)), 0.0)
    stateful = inorm.ModelProblem.stateful(lambda w, s, x, *_: (x @ w, s), PROBE, 0, X, Y)
    with pytest.raises(ValueError, match="needs a fixed objective"):
        converged(stateful)
    with pytest.raises(ValueError, match="Did you mean 'implicit'"):
        inorm.train(stateful, HEAVY_BALL, steps=1, differentiate="implicitly")


@pytest.mark.slow
def test_its_memory_does_not_grow_with_the_steps():
    def memory(steps):
        final = lambda decay: converged(ridge(decay), optax.adam(0.1), steps).params @ PROBE
        return jax.jit(jax.grad(final)).lower(0.3).compile().memory_analysis().temp_size_in_bytes

    assert memory(1_000_000) < 1.1 * memory(100)


@pytest.mark.slow
def test_float32_without_jit_and_from_an_earlier_run():
    single = {"X": np.float32(X), "y": np.float32(Y)}
    earlier = converged(ridge(0.5, **single))
    final = lambda decay: converged(ridge(decay, **single), resume=earlier).params
    actual = jax.jacrev(final)(np.float32(0.3))
    assert actual.dtype == np.float32 and relative_error(actual, jax.jacfwd(solved)(0.3)) < 1e-4
