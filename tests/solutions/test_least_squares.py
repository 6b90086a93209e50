import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import implicit_norms as inorm
from tests.geometry.test_preconditioners import FORMS, D
from tests.oracles import (
    assert_derivatives,
    definite,
    dense_power,
    descend,
    gaussian,
    relative_error,
    with_spectrum,
)


def nearest_solution(X, y, P, w0):
    root = dense_power(P, 0.5)
    return w0 + root @ np.linalg.lstsq(X @ root, y - X @ w0, rcond=1e-12)[0]


@pytest.mark.mostly_slow
@pytest.mark.parametrize("form", FORMS)
def test_the_solution_for_every_preconditioner_with_inconsistent_rows(form):
    make, P = FORMS[form]
    X = gaussian(0, 3, D)[[0, 1, 2, 0]] * np.array([1, 2, 3, 5])[:, None]
    y, w0 = gaussian(1, 4, 2), gaussian(2, D, 2)
    w, status = inorm.min_norm_solution(X, y, make(), w0=w0, full_output=True)
    assert relative_error(w, nearest_solution(X, y, P, w0)) < 1e-5
    assert status.rank == 3 and status.ok and status.relative_residual > 0.01


def test_tall_data_give_least_squares():
    X, y = gaussian(0, 30, 5), gaussian(1, 30)
    assert relative_error(inorm.min_norm_solution(X, y), np.linalg.lstsq(X, y)[0]) < 1e-5


def test_rows_that_span_ten_decades_all_count():
    X, y = gaussian(0, 20, 50)[[*range(20), 19]], gaussian(1, 20)[[*range(20), 19]]
    scale = np.geomspace(1e-5, 1e5, 21)
    w = inorm.min_norm_solution(X * scale[:, None], y * scale)
    assert relative_error(w, np.linalg.pinv(X, rcond=1e-12) @ y) < 1e-5


@given(st.integers(0, 10**6), st.integers(1, 6), st.floats(-8, 8), st.floats(-8, 8))
def test_optimality_conditions_hold_in_any_units(seed, rank, x_units, y_units):
    X = with_spectrum(seed, 6, 10, np.linspace(1, 0.2, rank))
    y, P = gaussian(seed + 5, 6), definite(seed + 6, 10)
    w = inorm.min_norm_solution(X * 10**x_units, y * 10**y_units, P)
    w = np.asarray(w, np.float64) * 10 ** (x_units - y_units)
    size = np.linalg.norm(w) + np.linalg.norm(y)
    np.testing.assert_allclose(X.T @ (X @ w - y), 0, atol=1e-5 * size)
    null_space = scipy.linalg.null_space(X, rcond=1e-10)
    np.testing.assert_allclose(null_space.T @ np.linalg.solve(P, w), 0, atol=1e-5 * size)


def test_pytree_rows_give_a_pytree():
    X, y = gaussian(0, 3, 6), gaussian(1, 3)
    w = inorm.min_norm_solution({"w": X[:, :5], "b": X[:, 5]}, y)
    assert relative_error(np.append(w["w"], w["b"]), np.linalg.pinv(X) @ y) < 1e-5


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_the_exact_iterate_equals_iteration(outputs, x64):
    X, P = with_spectrum(0, 6, 9, [3, 2, 1, 1e-3]), definite(1, 9)
    y, w0 = gaussian(2, 6, *outputs), gaussian(3, 9, *outputs)
    limit = 2 * 6 / np.linalg.eigvalsh(X @ P @ X.T)[-1]
    rates, steps = limit * np.array([1e-9, 0.1, 0.5, 0.9, 1.1]), np.array([0, 1, 2, 7, 60])
    exact = inorm.pgd_iterate(X, y, rates[:, None], steps, P, w0=w0)
    for rate, path in zip(rates, exact, strict=True):
        assert relative_error(path, descend(X, y, rate, 60, P=P, w0=w0)[steps]) < 1e-10


@pytest.mark.slow
def test_slow_modes_are_not_rounded_away_in_float32():
    X, y = np.diag([1.0, 1e-4]), np.ones(2)
    expected = (1 - (1 - np.array([1, 1e-8]) / 2) ** 1e6) / [1, 1e-4]
    np.testing.assert_allclose(inorm.pgd_iterate(X, y, 1.0, 10**6), expected, rtol=1e-5)


@pytest.mark.slow
def test_the_flow_equals_the_matrix_exponential(x64):
    X, P, y, w0 = gaussian(0, 4, 9), definite(1, 9), gaussian(2, 4, 2), gaussian(3, 9, 2)
    K, times = X @ P @ X.T, [1e-12, 0.3, 5.0]
    *flow, limit = inorm.pgd_flow(X, y, [*times, np.inf], P, w0=w0)
    for time, w in zip(times, flow, strict=True):
        progress = np.eye(4) - scipy.linalg.expm(-time * K / 4)
        assert relative_error(w, w0 + P @ X.T @ np.linalg.solve(K, progress @ (y - X @ w0))) < 1e-10
    assert relative_error(limit, nearest_solution(X, y, P, w0)) < 1e-10


@pytest.mark.parametrize(
    "solve",
    [
        lambda X, y, t, P: inorm.min_norm_solution(X, y, P),
        lambda X, y, t, P: inorm.pgd_iterate(X, y, t, 5, P),
        lambda X, y, t, P: inorm.pgd_flow(X, y, t, P),
    ],
    ids=["solution", "iterate", "flow"],
)
@pytest.mark.slow
def test_derivatives_hold_at_repeated_singular_values(solve, x64):
    def weights(X, y, t, A):
        return solve(X, y, t, A @ A.T)

    for X in (np.eye(6)[:3], gaussian(0, 3, 6)):
        assert_derivatives(weights, X, gaussian(1, 3), 0.4, np.eye(6))
    assert_derivatives(lambda y: weights(np.eye(6)[[0, 1, 1]], y, 0.4, np.eye(6)), np.zeros(3))


@pytest.mark.parametrize("n, d", [(3, 6), (6, 3)])
def test_the_iterate_is_smooth_where_dependent_rows_part(n, d, x64):
    X = gaussian(0, 2, d)[np.arange(n) % 2] * np.arange(1, n + 1)[:, None]
    y, P = gaussian(1, n), definite(2, d)
    expected = [descend(X + t * gaussian(3, n, d), y, 0.01, 5, P=P)[-1] for t in (1e-6, -1e-6)]
    iterate = lambda t: inorm.pgd_iterate(X + t * gaussian(3, n, d), y, 0.01, 5, P)
    slope = jax.jit(jax.jacrev(iterate))(0.0)
    assert relative_error(slope, (expected[0] - expected[1]) / 2e-6) < 1e-6


@pytest.mark.slow
def test_bad_input_is_named_or_flagged():
    X = gaussian(0, 3, 5)
    with pytest.raises(ValueError, match=r"y must have shape \(3,\)"):
        inorm.min_norm_solution(X, np.ones(4))
    with pytest.raises(ValueError, match="size 4, but X has 5 columns"):
        inorm.min_norm_solution(X, np.ones(3), np.ones(4))
    with pytest.raises(ValueError, match="w0 must have 5 entries"):
        inorm.min_norm_solution(X, np.ones(3), w0=np.ones(3))
    with pytest.raises(ValueError, match="whole numbers"):
        inorm.pgd_iterate(X, np.ones(3), 0.1, 2.5)
    with pytest.raises(ValueError, match="time must be zero or more"):
        inorm.pgd_flow(X, np.ones(3), -1.0)
    targets = jnp.array([[1.0, 2, 3], [1, np.nan, 3]])
    _, status = jax.vmap(lambda y: inorm.min_norm_solution(X, y, full_output=True))(targets)
    assert status.ok.tolist() == [True, False]
