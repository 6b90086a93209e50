"""Curvature methods on rows and columns in very different units."""

import jax
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer

import implicit_norms as inorm
from tests.oracles import gaussian, optax_loop, relative_error
from tests.solutions.test_units import DTYPES, exact_solution, in_type, scaled_problem


def loss(X, y, w):
    return np.mean((X @ np.float64(w) - y) ** 2) / 2


def trained(build, steps):
    return jax.jit(
        lambda X, y, *rates: (
            inorm.train(inorm.LinearProblem(X, y), build(X, *rates), steps=steps, record=1).params
        )
    )


def test_newton_fits_raw_breast_cancer_in_float32():
    X, labels = load_breast_cancer(return_X_y=True)
    y, repeated = 2.0 * labels - 1, X[:, [3, *range(1, 30)]]
    fit = trained(lambda X, rate, damping: inorm.newton(rate, damping=damping), 20)
    for rows, rate, damping in (X, 1.0, 0.0), (X, 1.0, 1e-6), (X, 0.3, 0.0), (repeated, 1.0, 0.0):
        least = loss(rows, y, np.linalg.lstsq(rows, y)[0])
        assert loss(rows, y, fit(rows, y, rate, damping)) < (1 + 1e-4) * least


def test_newton_keeps_small_features_beside_flat_and_concave_directions():
    units, X, y = np.array([1e5, 1e5, 1, 1e-5, 1]), gaussian(0, 20, 5), gaussian(1, 20)
    X = X[:, [0, 0, 2, 3, 4]] * [1, 1, 1, 1, 0]

    @jax.jit
    def step(bend):
        objective = lambda w: ((X * units @ w - y) ** 2).mean() / 2 + bend * w[4] ** 2
        return optax_loop(inorm.newton(1.0, damping=0.0), objective, np.zeros(5), 1)[0]

    for bend in 0.0, -1.0:
        assert relative_error(step(bend) * units, np.linalg.lstsq(X, y)[0]) < 1e-4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["newton", "natural_gradient", "inverse_covariance"])
def test_exact_curvature_reaches_least_squares_over_ten_decades(name, dtype):
    build = {
        "newton": lambda X: inorm.newton(1.0, damping=0.0),
        "natural_gradient": lambda X: inorm.natural_gradient(1.0, lambda w, x: x @ w, X, damping=0),
        "inverse_covariance": lambda X: inorm.pgd(1.0, inorm.inverse_covariance(X)),
    }[name]
    with in_type(dtype) as eps:
        fit = trained(build, 8)
        X, y = scaled_problem((12, 5), "columns")
        units = np.linalg.norm(X, axis=0)
        assert relative_error(fit(X, y) * units, exact_solution(X, y) * units) < 100 * eps
        # The loss itself does not see rows below the rounding of the longest.
        X, y = scaled_problem((12, 5), "rows")
        assert loss(X, y, fit(X, y)) < loss(X, y, exact_solution(X, y)) + 100 * eps * np.mean(y**2)


@pytest.mark.parametrize("shape", [(6, 5), pytest.param((5, 12), marks=pytest.mark.slow)])
def test_natural_gradient_fits_when_only_short_rows_span_some_directions(shape):
    build = lambda X: inorm.natural_gradient(1.0, lambda w, x: x @ w, X, damping=0, pseudo=True)
    fit = trained(build, 30)
    for seed in range(5):
        for decades in 6, 8, 10:
            units = np.logspace(-decades / 2, decades / 2, shape[0])
            X = np.float32(gaussian(seed, *shape) * units[:, None])
            y = np.float32(gaussian(9, shape[0]) * units)
            assert loss(X, y, fit(X, y)) < np.finfo("float32").eps * np.mean(y**2)
    with pytest.warns(inorm.PrecisionWarning, match="condition number"):
        inorm.inverse_covariance(X, pseudo=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("adam", [False, True])
def test_full_matrix_methods_keep_their_formula_over_ten_decades(adam, dtype):
    """Whitened gradients do not depend on the units, but for a rotation, and so keep a length."""
    optimizer = (
        inorm.full_matrix_adam(1.0, b1=0, eps=0) if adam else inorm.full_matrix_adagrad(1.0, eps=0)
    )
    step = lambda state, g: optimizer.update(g, state)[::-1]
    run = jax.jit(lambda stream: jax.lax.scan(step, optimizer.init(stream[0]), stream)[1][-1])
    fading = 0.999 ** np.arange(40)[::-1]
    weights = fading / fading.sum() if adam else np.ones(40)
    with in_type(dtype) as eps:
        for axis in "columns", "rows":
            stream = scaled_problem((40, 5), axis)[0]
            stream[-1] = stream[np.abs(stream).max(axis=1).argmax()] / 2
            Q = np.linalg.qr(stream * weights[:, None] ** 0.5)[0]
            expected = np.linalg.norm(Q[-1]) / weights[-1] ** 0.5
            np.testing.assert_allclose(np.linalg.norm(run(stream)), expected, rtol=1000 * eps)


def test_full_matrix_adagrad_fits_beside_a_large_column_in_float32():
    X, fit = gaussian(0, 50, 3), trained(lambda X: inorm.full_matrix_adagrad(0.3), 500)
    for units in [1e4, 1, 1], [1e5, 1e-5, 1]:
        assert loss(X * units, X[:, 2], fit(X * units, X[:, 2])) < 1e-8
