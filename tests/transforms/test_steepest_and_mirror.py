import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
import scipy.special
from scipy.optimize import lsq_linear

import implicit_norms as inorm
from implicit_norms import potentials
from tests.oracles import definite, gaussian, gradient, optax_loop, relative_error

X, Y, W0 = gaussian(0, 5, 12), gaussian(1, 5), 0.2 + np.abs(gaussian(2, 12)) / 5
P = definite(3, 12)
loss = lambda w: jnp.mean((X @ w.ravel() - Y) ** 2) / 2
DIRECTIONS = {
    "l1": (inorm.lp_norm(1), lambda g: np.sign(g) * (np.abs(g) == np.abs(g).max())),
    "l3": (
        inorm.lp_norm(3),
        lambda g: np.sign(g) * np.abs(g) ** 0.5 / np.sum(np.abs(g) ** 1.5) ** (1 / 3),
    ),
    "linf": (inorm.lp_norm(np.inf), np.sign),
    "spectral": (
        inorm.schatten_norm(np.inf),
        lambda g: scipy.linalg.polar(g.reshape(4, 3))[0].ravel(),
    ),
    "matrix": (P, lambda g: P @ g / np.sqrt(g @ P @ g)),
}


@pytest.mark.parametrize("momentum", [None, 0.7])
@pytest.mark.parametrize("name", DIRECTIONS)
def test_steepest_descent_takes_its_formulas_steps(name, momentum):
    (norm, direction), w, m = DIRECTIONS[name], W0, 0
    for _ in range(6):
        m = (momentum or 0) * m + gradient("squared", X, Y, w)
        w = w - 0.05 * direction(m)
    optimizer = inorm.steepest_descent(0.05, norm, momentum=momentum)
    assert relative_error(optax_loop(optimizer, loss, W0.reshape(4, 3), 6)[0].ravel(), w) < 1e-5


@pytest.mark.parametrize("name", ["sign", "momentum", "mirror"])
def test_they_follow_the_exact_path_far_past_underflow(name):
    Z, steps = X * np.sign(Y)[:, None], 40
    w = start = 400 * np.linalg.pinv(Z) @ np.linspace(1, 1.01, 5)
    m = 0
    for _ in range(steps):  # exp(-400) is far within float64's range
        g = -scipy.special.expit(-Z @ w) @ Z * np.exp(400)
        m = g + (0.5 * m if name == "momentum" else 0)
        unit = np.sign(m) * np.abs(m) ** 0.5 / np.sum(np.abs(m) ** 1.5) ** (1 / 3)
        w = w - 0.1 * {"sign": np.sign(g), "momentum": unit, "mirror": g / np.linalg.norm(g)}[name]
    optimizer = {
        "sign": inorm.steepest_descent(0.1, inorm.lp_norm(np.inf)),
        "momentum": inorm.steepest_descent(0.1, inorm.lp_norm(3), momentum=0.5),
        "mirror": inorm.mirror_descent(0.1, potentials.power(2), normalize=True),
    }[name]
    problem = inorm.LinearProblem(X, np.sign(Y), loss="logistic", w0=start)
    found = inorm.train(problem, optimizer, steps=steps).params
    assert relative_error(found - start, w - start) < 1e-2 and np.min(Z @ w) > 402


@pytest.mark.slow
@pytest.mark.parametrize(
    "potential",
    [potentials.power(1.5), potentials.hyperbolic(0.1), potentials.entropy()],
    ids=["power", "hyperbolic", "entropy"],
)
def test_mirror_descent_ends_at_the_bregman_projection_with_batches_too(potential, x64):
    y = X @ np.abs(gaussian(4, 12))
    expected = inorm.min_norm_solution(X, y, norm=potential, w0=W0)
    problem, optimizer = inorm.LinearProblem(X, y, w0=W0), inorm.mirror_descent(0.01, potential)
    found = inorm.train(
        problem, optimizer, steps=50_000, batch_size=1, key=jax.random.key(0)
    ).params
    assert relative_error(found, expected) < 1e-9


def test_a_weight_that_underflows_comes_back():
    optimizer, w = inorm.mirror_descent(1.0, potentials.entropy()), jnp.ones(1)
    state = optimizer.init(w)
    for g in 30.0, 170.0, -200.0:
        updates, state = optimizer.update(jnp.full(1, g), state, w)
        w += updates
    np.testing.assert_allclose(w, 1, rtol=1e-6)


@pytest.mark.parametrize("name", ["mirror", "sign", "accelerated"])
def test_under_a_projection_onto_a_box_they_reach_the_constrained_optimum(name):
    box = inorm.norm_ball(0.1, norm=inorm.lp_norm(np.inf))
    fading = optax.cosine_decay_schedule(0.01, 3000)
    optimizer = {
        "mirror": inorm.projected(inorm.mirror_descent(0.2, potentials.hyperbolic(0.5)), box),
        "sign": inorm.projected(inorm.steepest_descent(fading, inorm.lp_norm(np.inf)), box),
        "accelerated": inorm.accelerated_pgd(0.1, None, box),
    }[name]
    w, _ = optax_loop(optimizer, loss, np.zeros(12), 3000)
    assert relative_error(w, lsq_linear(X, Y, (-0.1, 0.1), method="bvls").x) < 1e-4


def test_a_switch_starts_mirror_descent_where_the_first_optimizer_ended():
    mirror = inorm.mirror_descent(0.05, potentials.hyperbolic(0.1))
    optimizer = inorm.switch(inorm.steepest_descent(0.1, inorm.lp_norm(np.inf)), mirror, 1)
    w = W0 - 0.1 * np.sign(gradient("squared", X, Y, W0))
    w = 0.1 * np.sinh(np.arcsinh(10 * w) - 0.05 * gradient("squared", X, Y, w))
    assert relative_error(optax_loop(optimizer, loss, W0, 2)[0], w) < 1e-5


@pytest.mark.slow
def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="steepest_descent"):
        inorm.mirror_descent(0.1, inorm.lp_norm(1))
    with pytest.raises(TypeError, match="lp_norm"):
        inorm.steepest_descent(0.1, "l1")
    with pytest.raises(ValueError, match="momentum must"):
        inorm.steepest_descent(0.1, None, momentum=1.0)
    with pytest.raises(ValueError, match="positive in every entry"):
        inorm.mirror_descent(0.1, potentials.entropy()).init(jnp.zeros(2))


def test_mirror_descent_that_blows_up_is_flagged_though_it_lands_on_a_separator():
    rows = gaussian(0, 30, 100)
    problem = inorm.LinearProblem(rows, np.sign(rows[:, 0]), "exponential")
    mirror = inorm.mirror_descent(10.0, potentials.power(3))
    assert inorm.train(problem, mirror, steps=5000, record=1).diverged  # as in float64
    # From an overflow, clipped gradients are as good as any.
    far = inorm.LinearProblem(rows, problem.y, "exponential", w0=-50 * np.eye(100)[0])
    clipped = inorm.train(far, optax.chain(optax.clip(1.0), mirror), steps=100, record=1)
    assert np.isfinite(clipped.params).all()
