"""Every route against a plain loop."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_wine

import implicit_norms as inorm
from tests.oracles import (
    definite,
    descend,
    gaussian,
    mean_loss,
    optax_loop,
    projector,
    relative_error,
    sigmoid_features,
    with_spectrum,
)

N, D, STEPS = 6, 10, 40
SPECTRA = {
    "well-conditioned": np.linspace(1, 0.5, N),
    "ill-conditioned": np.geomspace(1, 1e-4, N),
    "rank-deficient": np.array([1, 0.5, 0.1]),
}
# name: (route on the full-batch squared loss, route otherwise, the NumPy loop's options)
CASES = {
    "gd": ("spectral", "reduced", {}),
    "heavy ball": ("spectral", "reduced", {"P": True, "momentum": 0.9}),
    "nesterov": ("spectral", "reduced", {"momentum": 0.5, "nesterov": True}),
    "projected pgd": ("spectral", "reduced", {"P": True, "project": True}),
    "adagrad + span": ("deferred", "deferred", {"adagrad": True, "project": True}),
    "adagrad": ("general", "general", {"adagrad": True}),
}


def factories(P):
    span = lambda problem: inorm.data_span(problem.X)
    return {
        "gd": lambda problem, rate: inorm.pgd(rate),
        "heavy ball": lambda problem, rate: inorm.pgd(rate, P, momentum=0.9),
        "nesterov": lambda problem, rate: inorm.pgd(rate, momentum=0.5, nesterov=True),
        "projected pgd": lambda problem, rate: inorm.projected_pgd(rate, P, span(problem)),
        "adagrad + span": lambda problem, rate: inorm.projected(optax.adagrad(rate), span(problem)),
        "adagrad": lambda problem, rate: optax.adagrad(rate),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss, batch_size, outputs",
    [
        ("squared", None, ()),
        pytest.param("squared", None, (2,), marks=pytest.mark.slow),
        pytest.param("squared", 2, (), marks=pytest.mark.slow),
        pytest.param("logistic", None, (2,), marks=pytest.mark.slow),
        pytest.param("exponential", 4, (), marks=pytest.mark.slow),
        pytest.param("squared_hinge", None, (), marks=pytest.mark.slow),
    ],
)
def test_routes_follow_the_numpy_loop(loss, batch_size, outputs, x64):
    @settings(max_examples=2)
    @given(st.integers(0, 10**6))
    def check(seed):
        for spectrum in SPECTRA.values():
            compare(seed, with_spectrum(seed, N, D, spectrum))

    def compare(seed, X):
        y, w0 = np.sign(gaussian(seed + 2, N, *outputs)), gaussian(seed + 3, D, *outputs) / 3
        test = gaussian(seed + 4, 5, D), np.sign(gaussian(seed + 5, 5, *outputs))
        P, rates = definite(seed + 6, D), [1e-3, 0.3] + ([1e3] if loss == "squared" else [])
        result = inorm.sweep(
            inorm.LinearProblem(X, y, loss, test=test, w0=w0),
            factories(P),
            {"rate": rates},
            steps=STEPS,
            seeds=[seed],
            batch_size=batch_size,
            record=[1, 7],
            keep_params=True,
        ).sel(seed=seed)
        batches = np.asarray(inorm.batch_indices(jax.random.key(seed), N, batch_size, STEPS))
        for name, (solved, iterated, options) in CASES.items():
            runs = result.sel(optimizer=name)
            assert runs.route == (solved if loss == "squared" and not batch_size else iterated)
            options = {**options, "P": P if "P" in options else None}
            if "project" in options:
                options["project"] = projector(X).__matmul__
            for rate in rates:
                if rate > 1 and "adagrad" in options:
                    continue  # chaotic, but not divergent
                run = runs.sel(rate=rate)
                path = descend(X, y, rate, STEPS, loss=loss, w0=w0, batches=batches, **options)
                assert run.diverged == (rate > 1)
                assert relative_error(run.params, path[-1].ravel()) < 1e-8
                for metric, data in (("train_loss", (X, y)), ("test_loss", test)):
                    expected = [mean_loss(loss, *data, path[k]) for k in run.step.values]
                    np.testing.assert_allclose(run[metric], expected, rtol=1e-7)

    check()


@pytest.mark.parametrize("steps", [5000, 200_000])
@pytest.mark.parametrize("route", ["spectral", "reduced"])
def test_float32_stays_accurate_on_ill_conditioned_features(route, steps):
    x, classes = load_wine(return_X_y=True)
    X = sigmoid_features(((x - x.mean(0)) / x.std(0))[::2, :4], width=50).astype(np.float32)
    y = np.where(classes[::2] == 0, 1.0, -1.0)
    U, s, Vt = np.linalg.svd(X.astype(np.float64), full_matrices=False)
    assert s[0] / s[-1] > 1e4
    rate = len(X) / s[0] ** 2
    expected = Vt.T @ ((1 - (1 - rate * s**2 / len(X)) ** steps) / s * (U.T @ y))
    result = inorm.sweep(
        inorm.LinearProblem(X, y),
        {"gd": inorm.pgd(rate)},
        steps=steps,
        route=route,
        keep_params=True,
    )
    assert relative_error(result.params.squeeze(), expected) < 1e-3


def test_momentum_is_accurate_in_float32_over_a_long_horizon():
    X, y = with_spectrum(0, 20, 30, np.geomspace(1, 1e-4, 20)), gaussian(2, 20)
    result = inorm.sweep(
        inorm.LinearProblem(X, y),
        {"gd": lambda problem, momentum: inorm.pgd(10.0, momentum=momentum)},
        {"momentum": [0.0, 0.9, 0.99]},
        steps=5000,
        keep_params=True,
    ).squeeze()
    for momentum in result.momentum.values:
        expected = descend(X, y, 10.0, 5000, momentum=momentum)[-1]
        assert relative_error(result.params.sel(momentum=momentum), expected) < 1e-3


X, Y, P, OTHER = gaussian(0, N, D), np.sign(gaussian(1, N)), definite(2, D), gaussian(3, 4, D)
ALIGNED = np.eye(D) + X.T @ X / N  # span(P X') is X's own
SPAN, BALL = inorm.data_span, inorm.norm_ball
CHOICES = {
    "schedule": ("reduced", lambda: inorm.pgd(optax.linear_schedule(0.2, 0.0, 20), P)),
    "newton": ("reduced", lambda: inorm.newton(0.5, damping=0.1)),
    "full adagrad": ("reduced", lambda: inorm.full_matrix_adagrad(0.1, eps=1e-3, span=SPAN(X))),
    "full adam": ("reduced", lambda: inorm.full_matrix_adam(0.1, eps=1e-3)),
    "armijo": ("reduced", lambda: inorm.armijo_pgd(8.0, P)),
    "normalized": ("reduced", lambda: inorm.normalized_pgd(0.1, P)),
    "matrix-free": ("reduced", lambda: inorm.pgd(0.1, inorm.MatrixFree(lambda v: P @ v, D))),
    "own ball": ("reduced", lambda: inorm.projected(inorm.pgd(0.3, P), SPAN(X, P), BALL(0.3, P))),
    "scalar ball": ("reduced", lambda: inorm.projected(inorm.pgd(0.3, 2.0), BALL(0.3, 0.5))),
    "newton in a ball": (
        "reduced",
        lambda: inorm.projected(inorm.newton(0.5, damping=0.1), BALL(0.3)),
    ),
    "accelerated": ("reduced", lambda: inorm.accelerated_pgd(0.1, None, SPAN(X), BALL(0.3))),
    "oblique span": (
        "reduced",
        lambda: inorm.projected(inorm.pgd(0.3), SPAN(X, P, origin=OTHER[0])),
    ),
    "another ball": ("general", lambda: inorm.projected(inorm.pgd(0.3, P), BALL(0.3))),
    "ball elsewhere": (
        "general",
        lambda: inorm.projected(inorm.pgd(0.3), BALL(0.3, origin=OTHER[0])),
    ),
    "ball and another span": (
        "general",
        lambda: inorm.projected(inorm.pgd(0.3, P), SPAN(X), BALL(0.3, P)),
    ),
    "ball and the same span in another norm": (
        "general",
        lambda: inorm.projected(inorm.pgd(0.3, ALIGNED, momentum=0.9), SPAN(X), BALL(0.3, ALIGNED)),
    ),
    "pgd, other rows": ("general", lambda: inorm.projected_pgd(0.3, P, SPAN(OTHER))),
    "newton, other rows": ("general", lambda: inorm.newton(0.5, damping=0.1, span=SPAN(OTHER))),
    "adam, other rows": ("general", lambda: inorm.projected(optax.adam(0.1), SPAN(OTHER))),
    "adam, more rows": (
        "deferred",
        lambda: inorm.projected(optax.adam(0.1), SPAN(np.vstack([X, OTHER[:2]]))),
    ),
    "lamb": ("general", lambda: inorm.projected(optax.lamb(0.1), SPAN(X))),
    "cocob": ("general", lambda: inorm.projected(optax.contrib.cocob(), SPAN(X))),
    "l2 term": (
        "general",
        lambda: inorm.projected(
            optax.chain(optax.add_decayed_weights(0.1), optax.adam(0.1)), SPAN(X)
        ),
    ),
    "switch": ("general", lambda: inorm.switch_to_gd(optax.adam(0.1), 0.1, 9, project=SPAN(X))),
    "opaque chain": ("general", lambda: optax.chain(optax.clip(0.01), inorm.pgd(0.1))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHOICES)
def test_the_route_depends_on_what_the_optimizer_is(name, x64):
    route, make = CHOICES[name]
    problem = inorm.LinearProblem(X, Y, "logistic")
    result = inorm.sweep(problem, {"gd": make()}, steps=20, keep_params=True)
    assert result.route.item() == route
    expected, _ = optax_loop(make(), problem.train_loss, np.zeros(D), 20)
    assert relative_error(result.params.squeeze(), expected) < 1e-8


def test_tall_data_and_pytree_parameters_take_the_spectral_route():
    rows, y = gaussian(0, 20, 4), gaussian(1, 20)
    problem = inorm.LinearProblem({"w": rows[:, 1:], "b": rows[:, 0]}, y)
    scale = inorm.Diagonal({"w": np.array([1.0, 2.0, 3.0]), "b": np.array(0.5)})
    result = inorm.sweep(problem, {"pgd": inorm.pgd(0.1, scale)}, steps=9, keep_params=True)
    assert result.route.item() == "spectral"
    assert result.leaf.values.tolist() == ["['b']"] + 3 * ["['w']"]
    expected = descend(rows, y, 0.1, 9, P=np.diag([0.5, 1, 2, 3]))[-1]
    assert relative_error(result.params.squeeze(), expected) < 1e-5


@pytest.mark.parametrize("form", ["dense", "matrix-free"])
def test_natural_gradient_on_badly_scaled_features_in_float32(form):
    rows, y = gaussian(0, 40, 8) * np.geomspace(1, 1e4, 8), gaussian(1, 40)
    inverse = np.linalg.inv(rows.T @ rows / 40)
    inverse = (inverse + inverse.T) / 2
    P = inverse if form == "dense" else inorm.MatrixFree(lambda v: inverse @ v, 8)
    problem = inorm.LinearProblem(rows, y)
    result = inorm.sweep(problem, {"pgd": inorm.pgd(0.5, P)}, steps=40, keep_params=True)
    assert result.route.item() == ("spectral" if form == "dense" else "compressed")
    best = rows @ np.linalg.lstsq(rows, y)[0]
    assert relative_error(rows @ result.params.values.ravel(), best) < 1e-4


@pytest.mark.filterwarnings("ignore::implicit_norms.PrecisionWarning")
def test_a_span_that_lost_small_columns_is_not_deferred():
    repeated = X[[0, 0, *range(2, len(X))]]  # at full rank, no column is lost
    problem = inorm.LinearProblem(repeated * np.append(1e8, np.ones(D - 1)), Y)
    optimizer = inorm.projected(optax.adam(0.1), SPAN(problem.X))
    assert inorm.sweep(problem, {"adam": optimizer}, steps=2).route.item() == "general"


def test_a_test_split_may_share_the_rows_but_not_the_offset():
    rows = jax.numpy.asarray(X)
    problem = inorm.LinearProblem(rows, Y, test=(rows, Y, np.ones(N)))
    run = inorm.train(problem, inorm.newton(1.0, damping=1e-3), steps=4)
    assert run.metrics["test_loss"][-1] == pytest.approx(0.5, rel=1e-4)


@pytest.mark.slow
def test_a_route_can_be_forced_or_is_refused():
    problem = inorm.LinearProblem(X, Y)
    for route in ("spectral", "reduced", "deferred", "general"):
        optimizer = inorm.projected(inorm.pgd(0.1), SPAN(X))
        result = inorm.sweep(problem, {"gd": optimizer}, steps=9, route=route, keep_params=True)
        assert result.route.item() == route
        assert relative_error(result.params.squeeze(), descend(X, Y, 0.1, 9)[-1]) < 1e-5
    for optimizer in (optax.adam(0.1), inorm.projected(optax.adam(0.1), SPAN(OTHER))):
        with pytest.raises(ValueError, match="'adam' cannot take the deferred route"):
            inorm.sweep(problem, {"adam": optimizer}, steps=9, route="deferred")


@pytest.mark.parametrize("momentum", [None, 0.1])
def test_an_unstable_mode_that_nothing_excites_does_not_diverge(momentum):
    problem = inorm.LinearProblem(np.diag([1.0, 10.0]), [1.0, 0.0])
    result = inorm.sweep(problem, {"sgd": optax.sgd(0.5, momentum)}, steps=200, keep_params=True)
    assert result.route.item() == "spectral" and not result.diverged.item()
    np.testing.assert_allclose(result.params[0, 0], [1, 0], atol=1e-5)
