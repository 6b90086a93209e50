import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer

import implicit_norms as inorm
from tests.geometry.test_preconditioners import FORMS, D
from tests.oracles import (
    assert_derivatives,
    definite,
    gaussian,
    projector,
    relative_error,
    sigmoid_features,
    with_spectrum,
)

ROWS = gaussian(0, 200, 500)
HARD_ROWS = {
    "duplicates": (np.vstack([ROWS[:100], ROWS[:100]]), ROWS[:100], 100),
    "centred": (ROWS - ROWS.mean(0), ROWS - ROWS.mean(0), 199),
    "rank 30": (gaussian(1, 200, 30) @ ROWS[:30], ROWS[:30], 30),
    "ten decades": (ROWS * np.geomspace(1e-5, 1e5, 200)[:, None], ROWS, 200),
    "near overflow": (ROWS * np.geomspace(1e-30, 1e30, 200)[:, None], ROWS, 200),
    "a zero row": (np.vstack([ROWS[:199], np.zeros(500)]), ROWS[:199], 199),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", HARD_ROWS)
def test_the_true_rank_is_found_in_float32(case):
    X, same_span, rank = HARD_ROWS[case]
    span, w = inorm.data_span(X), gaussian(2, 500)
    assert span.rank == rank
    assert relative_error(span.project(w), projector(same_span) @ w) < 1e-4


@pytest.mark.slow
def test_ill_conditioned_ntk_features_are_projected_accurately_in_float32():
    x = load_breast_cancer().data[:300]
    X = sigmoid_features((x - x.mean(0)) / x.std(0), width=50).astype(np.float32)
    assert np.linalg.cond(X) > 5e3
    w, Q = gaussian(0, X.shape[1]), np.linalg.qr(X.astype(np.float64).T)[0]
    assert relative_error(inorm.data_span(X).project(w), Q @ (Q.T @ w)) < 1e-4


def test_a_condition_number_near_one_over_eps_warns():
    with pytest.warns(inorm.PrecisionWarning, match="float64") as caught:
        inorm.data_span(with_spectrum(0, 30, 60, np.geomspace(1, 1e-7, 30)))
    assert caught[0].filename == __file__


def test_one_huge_column_hides_no_other_unless_the_rank_falls_short():
    X = gaussian(0, 40, 8) * np.append(1e8, np.ones(7))
    assert inorm.data_span(X).rank == 8
    with pytest.warns(inorm.PrecisionWarning, match="Standardise the columns"):
        inorm.data_span(X[:, [0, 0, 2, 3, 4, 5, 6, 7]])


def test_a_pytree_preconditioner_must_have_the_leaves_of_the_rows():
    P = inorm.Diagonal({"a": np.ones(5), "z": np.ones(())})
    with pytest.raises(ValueError, match="same names"):
        inorm.data_span({"w": gaussian(0, 3, 5), "b": np.ones(3)}, P)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("form", FORMS)
def test_a_preconditioner_makes_it_oblique_and_an_origin_affine(form):
    make, P = FORMS[form]
    X, w, origin = gaussian(0, 3, D)[[0, 1, 2, 0]], gaussian(1, D, 2), gaussian(2, D, 2)
    span = inorm.data_span(X, make(), origin=origin)
    assert span.rank == 3
    assert relative_error(span.project(w), origin + projector(X, P) @ (w - origin)) < 1e-5


def test_a_singular_preconditioner_keeps_the_predictions():
    X, w, p = gaussian(0, 3, D), gaussian(1, D), np.array([0, 0, 1, 2, 3, 4, 5, 6.0])
    expected = (X * p).T @ np.linalg.solve((X * p) @ X.T, X @ w)
    assert relative_error(inorm.data_span(X, p).project(w), expected) < 1e-5


@given(st.integers(0, 10**6), st.integers(1, 6), st.floats(-12, 12), st.booleans())
def test_projections_are_idempotent_keep_predictions_and_ignore_units(seed, rank, units, oblique):
    X = with_spectrum(seed, 6, 10, np.linspace(1, 0.2, rank))
    P, w = definite(seed, 10) if oblique else None, gaussian(seed + 2, 10)
    span = inorm.data_span(X * 10**units, P)
    once, size = np.asarray(span.project(w)), np.linalg.norm(w)
    assert span.rank == rank
    np.testing.assert_allclose(span.project(once), once, atol=1e-5 * size)
    np.testing.assert_allclose(X @ once, X @ w, atol=1e-5 * size)
    np.testing.assert_allclose(once, projector(X, P) @ w, atol=1e-5 * size)


@given(st.integers(0, 10**6), st.floats(0, 6))
def test_a_ball_gives_the_nearest_point_in_its_norm(seed, radius):
    P, w, origin = definite(seed, 5), gaussian(seed + 1, 5), gaussian(seed + 2, 5)
    length = np.sqrt((w - origin) @ np.linalg.solve(P, w - origin))
    ball = inorm.norm_ball(radius, P, origin=origin)
    expected = origin + min(1, radius / length) * (w - origin)
    np.testing.assert_allclose(ball.project(w), expected, atol=1e-5)
    np.testing.assert_allclose(ball.project(expected), expected, atol=1e-5)


def test_pytree_rows_line_up_with_dictionary_parameters():
    X, w, b = gaussian(0, 3, 6), gaussian(1, 5), 0.5
    span = inorm.data_span({"w": X[:, :5], "b": X[:, 5]})
    projected = span.project({"w": jnp.asarray(w), "b": jnp.asarray(b)})
    expected = projector(X) @ np.append(w, b)
    assert relative_error(np.append(projected["w"], projected["b"]), expected) < 1e-5
    with pytest.raises(ValueError, match="was built for leaves"):
        span.project({"weights": jnp.asarray(w), "b": jnp.asarray(b)})


@pytest.mark.parametrize(
    "X, message",
    [
        (np.ones(3), r"shape \(examples, features\)"),
        (np.ones((0, 3)), "empty"),
        ([[1.0, np.inf]], r"NaN or infinite.*\[0, 1\]"),
        ([["a", "b"]], "numbers"),
        ({"w": np.ones((3, 2)), "b": np.ones(4)}, "same leading example axis"),
    ],
)
def test_bad_rows_are_named(X, message):
    with pytest.raises(ValueError, match=message):
        inorm.data_span(X)


def test_a_bad_lane_is_nan_and_leaves_its_neighbour_alone():
    X, w = gaussian(0, 2, 3, 6), gaussian(1, 6)
    X[1, 0, 0] = np.nan
    good, bad = jax.vmap(lambda X: inorm.data_span(X).project(w))(X)
    assert np.isnan(bad).all()
    assert relative_error(good, projector(X[0]) @ w) < 1e-5


@pytest.mark.parametrize("oblique", [False, True])
def test_span_derivatives_hold_at_repeated_singular_values(oblique, x64):
    def project(rows, A, w):
        P = A @ A.T + jnp.eye(6) if oblique else None
        return inorm.data_span(jnp.vstack([rows, rows[:1] - rows[1:2]]), P).project(w)

    assert_derivatives(project, np.eye(6)[:3], np.eye(6), gaussian(0, 6))


def test_span_second_derivatives_are_right(x64):
    slope = jax.grad(lambda X: inorm.data_span(X).project(gaussian(0, 5))[0])
    assert_derivatives(slope, np.eye(5)[:2])


def test_ball_derivatives(x64):
    def project(radius, p, w):
        return inorm.norm_ball(radius, p).project(w)

    assert_derivatives(project, 0.5, np.ones(4), gaussian(0, 4))
    np.testing.assert_array_equal(jax.jacrev(project, 2)(1.0, None, jnp.zeros(3)), np.eye(3))
    np.testing.assert_array_equal(jax.jacrev(project, 2)(np.inf, None, jnp.ones(3)), np.eye(3))


def test_a_negative_radius_is_an_error():
    with pytest.raises(ValueError, match="radius must be zero or more"):
        inorm.norm_ball(-1.0)
    assert np.isnan(jax.jit(lambda r: inorm.norm_ball(r).project(jnp.ones(2)))(-1.0)).all()
