"""Shortcuts under jit, vmap and grad, against the derivatives of a hand-written scan."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import implicit_norms as inorm
from implicit_norms.routes.base import Plan
from implicit_norms.routes.choice import GeneralRoute
from implicit_norms.routes.views import View
from tests.oracles import gaussian, optax_loop, relative_error, with_spectrum

pytestmark = pytest.mark.usefixtures("x64")
STEPS = 21
X, Y, W0 = gaussian(0, 4, 9) / 2, gaussian(1, 4), gaussian(2, 9)
PROBE = gaussian(3, 9)
DATA = {
    "generic": X,
    "repeated": with_spectrum(4, 4, 9, [2.0, 2.0, 2.0, 1.0]),
    "zero": with_spectrum(5, 4, 9, [2.0, 2.0, 0.0, 0.0]),
}
# Each takes (rate, momentum, decay).
LINKS = {
    "decay": lambda h: optax.add_decayed_weights(h[2]),
    "momentum": lambda h: optax.trace(h[1]),
    "nesterov": lambda h: optax.trace(h[1], nesterov=True),
    "average": lambda h: optax.ema(h[1], debias=False),
    "schedule": lambda h: optax.scale_by_schedule(lambda t: 1 / (1 + h[0] * t)),
    "clip": lambda h: optax.clip_by_global_norm(h[0]),
}
# With an eigenvalue of 1, the heavy ball is critically damped at momentum (1 - sqrt(rate))².
NUMBERS = {"generic": (0.3, 0.6, 0.1), "zeros": (0.3, 0.0, 0.0), "critical": (0.25, 0.25, 0.0)}


def chain(names, h):
    return optax.chain(*(LINKS[name](h) for name in names), optax.scale(-h[0]))


def by_hand(optimizer, X=X, y=Y, w0=W0, weight=None, loss="squared", steps=STEPS):
    def objective(w):
        each = (X @ w - y) ** 2 / 2 if loss == "squared" else jax.nn.softplus(-y * (X @ w))
        return jnp.average(each, weights=weight)

    return optax_loop(optimizer, objective, w0, steps)[0]


def by_library(optimizer, route, X=X, y=Y, w0=W0, weight=None, loss="squared", steps=STEPS):
    problem = inorm.LinearProblem(X, y, loss, w0=w0, sample_weight=weight)
    return inorm.train(problem, optimizer, steps=steps, record=1, route=route).params


def assert_same(actual, expected, tolerance=1e-9):
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * max(np.abs(b).max(), 1e-3))


@pytest.fixture
def no_loop(monkeypatch):
    """The plain loop gives NaN, so a right answer is a shortcut's."""

    def plan(self, request):
        problem = request.problem._replace(y=request.problem.y * jnp.nan)
        return Plan(problem, request.optimizer, View(problem))

    monkeypatch.setattr(GeneralRoute, "plan", plan)


@pytest.mark.slow
def test_random_chains_have_the_derivatives_of_the_plain_loop(no_loop):
    @settings(max_examples=4)
    @given(st.lists(st.sampled_from(list(LINKS)), min_size=2, max_size=3, unique=True))
    @example(["decay", "momentum"])
    @example(["decay"])
    def check(names):
        route = "reduced" if {"schedule", "clip"} & set(names) else "spectral"

        def derivatives(final):
            def score(point, X):
                h, y, w0 = jnp.split(point, [3, 7])
                return jnp.sin(final(chain(names, h), X=X, y=y, w0=w0)) @ PROBE

            def both(point, X):
                along = jnp.cos(jnp.arange(16.0))
                return jax.jvp(lambda p: jax.value_and_grad(score)(p, X), (point,), (along,))

            return jax.jit(both)

        ours = derivatives(lambda optimizer, **data: by_library(optimizer, route, **data))
        theirs = derivatives(by_hand)
        for rows in DATA.values():
            for h in NUMBERS.values():
                point = np.concatenate([h, Y, W0])
                assert_same(ours(point, rows), theirs(point, rows))

    check()


def test_a_long_run_takes_its_shortcut_unasked_even_from_a_standstill(no_loop):
    rows, y = gaussian(0, 30, 3000) / 50, gaussian(1, 30)

    def derivative(final):
        def score(rate, y):
            return final(optax.sgd(rate), X=rows, y=y, w0=np.zeros(3000), steps=2000).sum()

        return jax.jit(jax.value_and_grad(score, (0, 1)))

    ours = derivative(lambda optimizer, **data: by_library(optimizer, "auto", **data))
    theirs = derivative(by_hand)
    for point in [(0.01, y), (0.0, y), (0.01, 0 * y)]:
        assert_same(ours(*point), theirs(*point))


def scores(route, optimizer):
    """Of (h, X, weight, P, w0), by the library and by hand."""

    def score(final):
        def at(h, X, weight, P, w0):
            return jnp.sin(final(optimizer(h, P), X=X, weight=weight, w0=w0)) @ PROBE

        return at

    return score(lambda method, **data: by_library(method, route, **data)), score(by_hand)


POINT = (np.array(NUMBERS["generic"]), X, np.array([1.0, 0.0, 2.0, 0.5]), np.linspace(1, 2, 9), W0)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("argument", [1, 2, 3], ids=["X", "weights", "preconditioner"])
def test_a_derivative_that_passes_through_the_decomposition_is_right(argument):
    ours, theirs = scores("spectral", lambda h, P: inorm.pgd(h[0], P, momentum=h[1]))
    # The jitted function is traced before anything is known of the derivative.
    assert_same(jax.grad(jax.jit(ours), argument)(*POINT), jax.grad(theirs, argument)(*POINT))


@pytest.mark.slow
def test_so_is_one_in_the_data_of_one_in_the_step_size_across_a_scan():
    def mixed(score):
        def total(h, tasks):
            return jax.lax.map(lambda rows: score(h, rows, *POINT[2:]), tasks).sum()

        inner = lambda tasks: jax.grad(total)(POINT[0], tasks)[0]
        return jax.jit(jax.grad(inner))(np.stack([X, DATA["repeated"]]))

    assert_same(*map(mixed, scores("spectral", lambda h, P: optax.sgd(h[0]))))


@pytest.mark.slow
def test_so_is_one_in_a_start_of_zero_under_weight_decay():
    ours, theirs = scores("spectral", lambda h, P: chain(["decay"], h))
    point = (*POINT[:4], np.zeros(9))
    assert_same(jax.jit(jax.grad(ours, 4))(*point), jax.grad(theirs, 4)(*point))


@pytest.mark.slow
def test_a_logistic_run_keeps_its_shortcut_for_the_sample_weights(no_loop):
    data = {"y": np.sign(Y), "loss": "logistic"}
    ours = jax.jacrev(lambda weight: by_library(optax.sgd(0.3), "reduced", weight=weight, **data))
    theirs = jax.jacfwd(lambda weight: by_hand(optax.sgd(0.3), weight=weight, **data))
    assert_same(jax.jit(ours)(POINT[2]), theirs(POINT[2]))


@pytest.mark.slow
def test_a_lane_whose_span_lacks_the_rows_is_right_beside_one_that_has_them():
    def derivatives(final):
        def score(rate, rows, spanned):
            optimizer = inorm.projected(optax.sgd(rate), inorm.data_span(spanned))
            return final(optimizer, X=rows) @ PROBE

        rows = np.stack([DATA["zero"], X])
        lanes = jax.vmap(jax.value_and_grad(score), (None, 0, 0))
        return jax.jit(lanes)(0.3, rows, np.stack([rows[0], DATA["repeated"]]))

    ours = derivatives(lambda optimizer, **data: by_library(optimizer, "spectral", **data))
    assert_same(ours, derivatives(by_hand))


@pytest.mark.slow
def test_tall_data_are_compressed_unless_they_are_differentiated(request):
    data = {"X": gaussian(0, 30, 9), "y": gaussian(1, 30)}

    def derivative(final, argument):
        score = lambda rate, y: final(optax.adam(rate), X=data["X"], y=y) @ PROBE
        return jax.jit(jax.grad(score, argument))(0.05, data["y"])

    ours = lambda optimizer, **data: by_library(optimizer, "compressed", **data)
    assert_same(derivative(ours, 1), derivative(by_hand, 1))
    request.getfixturevalue("no_loop")
    assert_same(derivative(ours, 0), derivative(by_hand, 0))


def test_an_optimizer_that_sets_its_own_derivatives_is_not_replaced_by_its_proof():
    first_order = optax.stateless(lambda g, _: jax.lax.stop_gradient(g))
    final = lambda rate: by_library(optax.chain(first_order, optax.sgd(rate)), "reduced")
    with pytest.raises(ValueError, match="sets derivatives of its own"):
        jax.eval_shape(jax.jacfwd(final), 0.3)


@pytest.mark.slow
def test_float32_derivatives_on_data_that_need_the_careful_decomposition(no_loop):
    rows = with_spectrum(0, 4, 9, [2.0, 1.0, 1e-2, 1e-3])
    single = {"y": np.float32(Y), "w0": np.float32(W0), "steps": 500}
    ours = lambda h, X: by_library(chain(["decay", "momentum"], h), "spectral", X=X, **single)
    theirs = lambda h: by_hand(chain(["decay", "momentum"], h), X=rows, steps=500)
    h = np.array([0.1, 0.5, 1e-3])
    actual = jax.jit(jax.jacfwd(ours))(np.float32(h), np.float32(rows))
    assert actual.dtype == np.float32 and relative_error(actual, jax.jacfwd(theirs)(h)) < 1e-3


@pytest.mark.slow
def test_a_ball_keeps_its_shortcut_for_the_radius_but_not_for_the_start(request):
    def derivative(final, argument):
        def score(radius, w0):
            ball = inorm.norm_ball(radius, origin=W0)
            return final(inorm.projected(inorm.pgd(0.3), ball), w0=w0) @ PROBE

        return jax.grad(score, argument)(0.5, W0)  # without jit

    ours = lambda optimizer, **data: by_library(optimizer, "reduced", **data)
    assert_same(derivative(ours, 1), derivative(by_hand, 1))
    request.getfixturevalue("no_loop")
    assert_same(derivative(ours, 0), derivative(by_hand, 0))
