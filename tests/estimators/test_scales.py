"""Every estimator on rows and columns whose sizes span ten orders of magnitude."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from implicit_norms import PrecisionWarning
from implicit_norms.estimators import (
    MaxMarginClassifier,
    MinNormRegressor,
    NTKFeatures,
    OptaxClassifier,
    OptaxRegressor,
)
from tests.oracles import descend, gaussian, relative_error

# The estimators compute in float64, so a table in single precision needs no other compiler flags.
pytestmark = pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=["single", "double"])
SCALED = pytest.mark.parametrize("scaled", ["rows", "columns", "rows and columns"])
WIDE, TALL = (6, 10), (10, 4)


def table(shape, scaled, dtype):
    """X, and the same numbers in float64."""
    rng = np.random.default_rng(0)
    rows, columns = (
        rng.permutation(np.geomspace(1e-5, 1e5, size)) if side in scaled else np.ones(size)
        for side, size in zip(("rows", "columns"), shape, strict=True)
    )
    X = (rows[:, None] * gaussian(0, *shape) * columns).astype(dtype)
    return X, X.astype(float)


def solve(A, b):
    """Gauss-Jordan in rational numbers."""
    system = np.vectorize(Fraction, [object])(np.column_stack([A, np.array(b, object)]))
    for i in range(len(system)):
        rest = i + np.flatnonzero(system[i:, i])[0]
        system[[i, rest]] = system[[rest, i]]
        pivot = system[i] / system[i, i]
        system -= np.outer(system[:, i], pivot)
        system[i] = pivot
    return system[:, -1]


def exact_ridge(X, y, ridge, intercept):
    """In rational numbers, where a ridge of 1e-100 stands for none."""
    X, y = (np.vectorize(Fraction, [object])(each) for each in (X, y))
    A, b = (X - X.sum(0) / len(X), y - y.sum() / len(y)) if intercept else (X, y)
    penalty = len(X) * Fraction(ridge or "1e-100") * np.eye(X.shape[1], dtype=object)
    w = solve(A.T @ A + penalty, A.T @ b)
    return w.astype(float), (A @ w + y - b).astype(float)


def assert_fits(model, X, expected):
    """To the rounding of the sum that gives each prediction."""
    sizes = np.abs(X) @ np.abs(model.coef_) + abs(model.intercept_) + np.abs(expected).max()
    assert np.max(np.abs(model.predict(X) - expected) / sizes) < 1e-5


@SCALED
@pytest.mark.parametrize("shape", [WIDE, TALL])
def test_least_norm_and_ridge(shape, scaled, dtype):
    (given, X), y = table(shape, scaled, dtype), gaussian(1, shape[0])
    for ridge, intercept in [(0, False), (0, True), (1e-6, True)]:
        w, fitted = exact_ridge(X, y, ridge, intercept)
        model = MinNormRegressor(ridge=ridge, fit_intercept=intercept).fit(given, y)
        assert model.rank_ == min(shape[0] - intercept, shape[1])
        assert relative_error(model.coef_, w) < 1e-5
        assert_fits(model, X, fitted)


@SCALED
def test_a_repeated_row_and_column_add_no_direction(scaled, dtype):
    (given, _), y = table((6, 7), scaled, dtype), gaussian(1, 6)
    again = [*range(6), np.abs(given).max(1).argmax()]
    given = np.column_stack([given, given[:, np.abs(given).max(0).argmax()]])[again]
    model = MinNormRegressor(fit_intercept=False).fit(given, y[again])
    assert model.rank_ == 6
    assert_fits(model, given, y[again])


def test_rounding_is_no_direction_and_a_small_one_is_no_rounding(dtype):
    y, (a, b) = gaussian(1, 16), gaussian(2, 2, 16)
    # The third column is the first in other units, and the second is far below their rounding.
    X = np.column_stack([1e5 * a, 1e-5 * b, 1e5 * (1.8 * a + 32)]).astype(dtype)
    model = MinNormRegressor().fit(X, y)
    known = np.column_stack([a, b, np.ones(16)])
    assert model.rank_ == 2
    np.testing.assert_allclose(model.predict(X), known @ np.linalg.lstsq(known, y)[0], atol=1e-4)
    if dtype == np.float64:
        X = np.vander(np.linspace(0, 1, 16), 24)
        assert np.abs(MinNormRegressor(fit_intercept=False).fit(X, y).predict(X) - y).max() < 1e-5


@pytest.mark.slow
@SCALED
def test_the_least_l1_norm(scaled, dtype):
    (given, X), y = table(WIDE, scaled, dtype), gaussian(1, 6)
    model = MinNormRegressor("l1", fit_intercept=False).fit(given, y)
    # The optimum is at a vertex, where as many weights as there are rows are not zero.
    vertices = (
        np.linalg.solve(X[:, list(used)], y) for used in itertools.combinations(range(10), 6)
    )
    assert np.abs(model.coef_).sum() == pytest.approx(min(np.abs(w).sum() for w in vertices), 1e-4)
    assert_fits(model, X, y)


@SCALED
def test_descent(scaled, dtype):
    (given, X), y = table(WIDE, scaled, dtype), np.array([1.0, -1, 1, -1, -1, 1])
    rate = 6 / np.linalg.norm(X, 2) ** 2
    for model, step, loss in [
        (MinNormRegressor(steps=20, fit_intercept=False), rate / 2, "squared"),
        (OptaxRegressor(steps=20, fit_intercept=False), rate, "squared"),
        (OptaxClassifier(steps=20, fit_intercept=False), 4 * rate, "logistic"),
    ]:
        expected = descend(X, y, step, 20, loss=loss)[-1]
        np.testing.assert_allclose(model.fit(given, y).coef_.ravel(), expected, 1e-6)


@SCALED
@pytest.mark.parametrize("shape", [WIDE, TALL])
@pytest.mark.parametrize("intercept", [False, True])
def test_the_maximum_margin(intercept, shape, scaled, dtype):
    given, X = table(shape, scaled, dtype)
    y = np.sign(gaussian(0, *shape) @ gaussian(1, shape[1]))
    model = MaxMarginClassifier(fit_intercept=intercept)
    if intercept and shape == TALL and scaled == "rows and columns":
        # The margin is 7e-16 of the longest row, which centring in float64 cannot resolve.
        with pytest.warns(UserWarning) as caught:
            model.fit(given, y)
        assert PrecisionWarning in [warning.category for warning in caught]
        return
    model.fit(given, y)
    assert model.separable_ and np.min(y * model.decision_function(X)) > 1 - 1e-3
    assert model.margin_ == pytest.approx(exact_margin(X, y, intercept, model), 1e-3)


def exact_margin(X, y, intercept, model):
    """From the support vectors that meet the optimality conditions; the model's are tried first."""
    rows = np.vectorize(Fraction, [object])(X) * y.astype(int)[:, None]
    order = np.argsort(y * model.decision_function(X))
    sizes = range(min(len(X), X.shape[1] + intercept), intercept, -1)
    subsets = (list(c) for size in sizes for c in itertools.combinations(range(len(X)), size))
    for subset in sorted(subsets, key=max):
        used, border = order[subset], y[order[subset], None].astype(int)[:, : int(intercept)]
        A = np.block(
            [[rows[used] @ rows[used].T, border], [border.T, np.zeros((1 * intercept,) * 2, int)]]
        )
        solution = solve(A, [1] * len(used) + [0] * intercept)
        duals, b = solution[: len(used)], solution[len(used) :].sum()
        w = duals @ rows[used]
        if min(duals) >= 0 and min(rows @ w + b * y.astype(int)) >= 1:
            return float(w @ w) ** -0.5
    return 0


@SCALED
def test_features_reproduce_their_kernel(scaled, dtype):
    given, X = table(TALL, scaled, dtype)
    inner = X @ X.T / 4 + 1
    lengths = np.sqrt(np.outer(*[np.diag(inner)] * 2))
    angle = np.arccos(np.clip(inner / lengths, -1, 1))
    expected = 1 + (lengths * np.sin(angle) + 2 * (np.pi - angle) * inner) / (2 * np.pi)
    features = NTKFeatures().fit_transform(given)
    assert np.max(np.abs(features @ features.T - expected) / lengths) < 1e-5
