"""Each optimizer against its formula, iterated in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from tests.oracles import (
    definite,
    dense_power,
    descend,
    gaussian,
    gradient,
    mean_loss,
    optax_loop,
    projector,
    relative_error,
)

X, Y, P, W0 = gaussian(0, 5, 9), np.sign(gaussian(1, 5)), definite(2, 9), gaussian(3, 9) / 3


def final(optimizer, steps, loss="squared", X=X, y=Y, w0=W0):
    return optax_loop(optimizer, inorm.LinearProblem(X, y, loss).train_loss, w0, steps)[0]


@pytest.mark.parametrize("momentum, nesterov", [(None, False), (0.8, False), (0.8, True)])
def test_pgd_acts_on_each_output_alike(momentum, nesterov):
    y, w0 = gaussian(4, 5, 2), gaussian(5, 9, 2)
    expected = descend(X, y, 0.1, 20, P=P, w0=w0, momentum=momentum or 0, nesterov=nesterov)
    optimizer = inorm.pgd(0.1, P, momentum=momentum, nesterov=nesterov)
    assert relative_error(final(optimizer, 20, y=y, w0=w0), expected[-1]) < 1e-5


def test_projected_pgd_is_pgd_with_the_projected_preconditioner():
    rows = gaussian(6, 4, 9)
    pi = projector(rows)
    expected = descend(X, Y, 0.1, 9, P=pi @ P @ pi, w0=W0, project=lambda w: pi @ w)[-1]
    optimizer = inorm.projected_pgd(0.1, P, inorm.data_span(rows))
    assert relative_error(final(optimizer, 9), expected) < 1e-5
    with pytest.raises(ValueError, match="oblique"):
        inorm.projected_pgd(0.1, P, inorm.data_span(X, P))


@pytest.mark.parametrize("span", [False, True])
def test_newton(span, x64):
    w = W0
    for _ in range(5):
        p = 1 / (1 + np.exp(-X @ w))
        hessian = X.T * (p * (1 - p)) @ X / 5
        w = w - 0.7 * np.linalg.solve(hessian + 0.1 * np.eye(9), gradient("logistic", X, Y, w))
    optimizer = inorm.newton(0.7, damping=0.1, span=inorm.data_span(X) if span else None)
    assert relative_error(final(optimizer, 5, "logistic"), w) < 1e-10


def test_newton_keeps_the_curvature_of_features_in_small_units():
    rows, y = gaussian(0, 20, 5) * [1, 1, 1e4, 1, 1], gaussian(1, 20)
    zero, repeated = rows * [1, 0, 1, 1, 1], rows[:, [0, 0, 2, 3, 4]]
    step = jax.jit(
        lambda X, damping: final(inorm.newton(1.0, damping=damping), 1, X=X, y=y, w0=np.zeros(5))
    )
    for features, damping in ((rows, 0.1), (rows, 0.0), (zero, 0.0), (repeated, 0.0)):
        stacked = np.vstack([features, np.sqrt(20 * damping) * np.eye(5)])
        expected = np.linalg.lstsq(stacked, np.append(y, np.zeros(5)), rcond=1e-10)[0]
        assert relative_error(step(features, damping), expected) < 1e-5


def test_newton_leaves_out_flat_and_concave_directions_lane_by_lane():
    turn = np.linalg.qr(gaussian(0, 3, 3))[0]

    def step(curvatures):
        loss = lambda w: (w @ turn) ** 2 @ curvatures / 2 - w @ turn.sum(axis=1)
        return optax_loop(inorm.newton(1.0, damping=0.0), loss, np.zeros(3), 1)[0]

    steps = jax.jit(jax.vmap(step))(np.array([[1, 2, 4], [1, 0, 4], [1, -2, 4], [1, np.nan, 4]]))
    assert relative_error(steps[:3] @ turn, [[1, 0.5, 0.25], [1, 0, 0.25], [1, 0, 0.25]]) < 1e-5
    assert np.isnan(steps[3]).all()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("span", [False, True])
@pytest.mark.parametrize("adam", [False, True])
def test_full_matrix_methods(adam, span, x64):
    w, mean, outer = W0, 0, 0
    for t in range(1, 13):
        g = gradient("squared", X, Y, w)
        if adam:
            mean, outer = 0.9 * mean + 0.1 * g, 0.999 * outer + 0.001 * np.outer(g, g)
            g, G = mean / (1 - 0.9**t), outer / (1 - 0.999**t)
        else:
            G = outer = outer + np.outer(g, g)
        w = w - 0.1 * dense_power(G + 1e-4 * np.eye(9), -0.5) @ g
    make = inorm.full_matrix_adam if adam else inorm.full_matrix_adagrad
    optimizer = make(0.1, eps=1e-4, span=inorm.data_span(X) if span else None)
    assert relative_error(final(optimizer, 12), w) < 1e-9


@pytest.mark.parametrize("eps", [1e-2, 1e-6, 1e-12])
def test_full_matrix_adagrad_ends_at_the_minimum_norm_solution_in_float32(eps):
    rows, y = gaussian(0, 20, 60), gaussian(1, 20)
    optimizer = inorm.full_matrix_adagrad(0.5, eps=eps, span=inorm.data_span(rows))
    in_own_loop = final(optimizer, 400, X=rows, y=y, w0=np.zeros(60))
    bare = inorm.full_matrix_adagrad(0.5, eps=eps)
    in_train = inorm.train(inorm.LinearProblem(rows, y), bare, steps=400).params
    for w in (in_own_loop, in_train):
        assert relative_error(w, np.linalg.pinv(rows) @ y) < 1e-4


def test_full_matrix_adagrad_keeps_small_directions_over_many_float32_steps():
    optimizer = inorm.full_matrix_adagrad(1.0, eps=0.0)
    step = lambda state, g: optimizer.update(g, state)[::-1]
    run = jax.jit(lambda stream: jax.lax.scan(step, optimizer.init(jnp.zeros(8)), stream)[1][-1])
    for seed in range(0, 12, 2):
        turn = np.linalg.qr(gaussian(seed, 8, 8))[0]
        stream = gaussian(seed + 1, 20_000, 8) * np.geomspace(1, 1e-4, 8) @ turn
        _, singular, Vt = np.linalg.svd(stream, full_matrices=False)
        # The gradients themselves are rounded to about 1e-3 of their smallest component.
        assert relative_error(run(stream), -(Vt @ stream[-1] / singular) @ Vt) < 5e-3


def test_a_huge_dense_method_is_refused_before_it_allocates():
    with pytest.raises(ValueError, match="40.0 GB.*span="):
        inorm.full_matrix_adagrad(0.1).init(jnp.zeros(100_000))


def test_armijo_takes_the_first_step_that_decreases_enough(x64):
    w, rate = W0, 50.0
    for _ in range(15):
        g, rate = gradient("logistic", X, Y, w), min(2 * rate, 50.0)
        before = mean_loss("logistic", X, Y, w)
        while mean_loss("logistic", X, Y, w - rate * P @ g) > before - rate * g @ P @ g / 2:
            rate /= 2
        w = w - rate * P @ g
    assert relative_error(final(inorm.armijo_pgd(50.0, P), 15, "logistic"), w) < 1e-10


def test_armijo_recovers_from_overflow_and_grows_its_step():
    rows, y = 30 * gaussian(0, 20, 40), np.sign(gaussian(1, 20))
    loss = inorm.LinearProblem(
        np.vstack([rows, -0.1 * rows[:1] + rows[1:2]]), [*y, y[0]], "exponential"
    )
    w, state = optax_loop(inorm.armijo_pgd(1e6), loss.train_loss, np.zeros(40), 3000)
    assert loss.train_loss(w) < 1e-9
    assert 1e3 < state.step_size <= 1e6


def test_normalized_pgd(x64):
    w = W0
    for _ in range(10):
        g = gradient("exponential", X, Y, w)
        w = w - 0.3 * P @ g / np.sqrt(g @ P @ g)
    assert relative_error(final(inorm.normalized_pgd(0.3, P), 10, "exponential"), w) < 1e-10


def test_accelerated_pgd_is_fista(x64):
    w = v = np.zeros(9)
    t = 1
    for _ in range(25):
        new = v - 0.05 * P @ gradient("squared_hinge", X, Y, v)
        new *= min(1, 0.5 / np.sqrt(new @ np.linalg.solve(P, new)))
        t, old = (1 + np.sqrt(1 + 4 * t * t)) / 2, t
        w, v = new, new + (old - 1) / t * (new - w)
    optimizer = inorm.accelerated_pgd(0.05, P, inorm.norm_ball(0.5, P))
    assert relative_error(final(optimizer, 25, "squared_hinge", w0=np.zeros(9)), w) < 1e-10
    with pytest.raises(ValueError, match="share its norm"):
        inorm.accelerated_pgd(0.05, P, inorm.norm_ball(0.5))


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    "make",
    [
        inorm.full_matrix_adagrad,
        inorm.full_matrix_adam,
        inorm.normalized_pgd,
        lambda rate: optax.adam(rate, eps_root=1e-12),
    ],
)
def test_hypergradients_are_finite_with_an_all_zero_feature(make):
    rows = np.hstack([X[:, :3], np.zeros((5, 1))])
    slope = jax.grad(lambda rate: final(make(rate), 3, X=rows, w0=np.zeros(4)).sum())(0.1)
    assert np.isfinite(slope) and slope != 0


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: inorm.pgd(-0.1), "learning_rate must be zero or more"),
        (lambda: inorm.pgd([0.1, 0.2]), "scalar or a schedule"),
        (lambda: inorm.pgd(0.1, nesterov=True), "needs a momentum"),
        (lambda: inorm.full_matrix_adam(0.1, b1=1.0), "b1 must be"),
        (lambda: inorm.armijo_pgd(1.0).update(W0, None, W0), "needs the loss"),
        (lambda: inorm.newton(1.0, damping=0.1).update(W0, None), "needs the parameters"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
