import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from implicit_norms.solutions.equivalent import equivalent_preconditioner, margin_preconditioner
from implicit_norms.solutions.max_margin import max_margin_solution
from tests.solutions.margin_oracle import definite, degrees, distance, oracle, separable

N, D = 8, 20


def interpolant(seed):
    rng = np.random.default_rng(seed)
    X, w = rng.normal(size=(N, D)), rng.normal(size=D)
    return w, X, X @ w


def separator(seed, n=N):
    rng = np.random.default_rng(seed)
    X, w = rng.normal(size=(n, D)), rng.normal(size=D)
    X += np.outer(np.sign(X @ w), w) / D
    return w, X, np.sign(X @ w)


def dense(P):
    return np.asarray(P.to_dense(), np.float64)


def lemma_matrix(w, normal):
    return np.linalg.inv(
        np.eye(len(w)) - np.outer(w, w) / (w @ w) + np.outer(normal, normal) / (normal @ normal)
    )


@pytest.mark.slow
@given(seed=st.integers(0, 10**6), x_power=st.integers(-10, 10), y_power=st.integers(-10, 10))
def test_w_is_the_smallest_interpolant_whatever_the_units(seed, x_power, y_power):
    w, X, y = interpolant(seed)
    a, b = 10.0**x_power, 10.0**y_power
    P = dense(equivalent_preconditioner(w * b / a, X * a, y * b))
    assert distance(P @ X.T @ np.linalg.solve(X @ P @ X.T, y), w) < 1e-4
    assert distance(P, lemma_matrix(w, np.linalg.pinv(X) @ y)) < 1e-4


def test_conditioning_meets_the_kantorovich_lower_bound():
    w, X, y = interpolant(0)
    sine = np.sin(np.radians(degrees(w, np.linalg.pinv(X) @ y)))
    condition = np.linalg.cond(dense(equivalent_preconditioner(w, X, y)))
    assert condition == pytest.approx((1 + sine) / (1 - sine), rel=1e-4)


def test_the_euclidean_optima_get_the_identity():
    _, X, y = interpolant(1)
    for P in (
        equivalent_preconditioner(np.linalg.pinv(X) @ y, X, y),
        equivalent_preconditioner(np.zeros(D), X, np.zeros(N)),
        margin_preconditioner(oracle(X, np.sign(y)), X, np.sign(y)),
    ):
        assert distance(dense(P), np.eye(D)) < 1e-5


@given(seed=st.integers(0, 10**6), n=st.sampled_from([N, 50]), power=st.integers(-10, 10))
def test_w_has_the_largest_margin_whatever_the_units(seed, n, power):
    w, X, y = separator(seed, n)
    P = dense(margin_preconditioner(w, X * 10.0**power, y))
    assert degrees(oracle(X, y, P), w) < 0.1


@pytest.mark.slow
def test_tied_support_vectors_get_non_negative_weights(x64):
    X, y = separable(2, 50, D)
    w = oracle(X, y, definite(3, D))
    assert degrees(oracle(X, y, dense(margin_preconditioner(w, X, y))), w) < 1e-6


@pytest.mark.slow
def test_a_million_dimensions():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((4, 10**6), np.float32)
    w = rng.standard_normal(10**6, np.float32) + X.sum(axis=0) / 10
    y = X @ w
    P, Q = equivalent_preconditioner(w, X, y), margin_preconditioner(w, X, np.ones(4))
    assert sum(leaf.size for leaf in jax.tree.leaves((P, Q))) < 5 * 10**6
    PX = np.asarray(P.apply(X.T), np.float64)
    assert distance(PX @ np.linalg.solve(X @ PX, y), w) < 1e-3
    assert degrees(max_margin_solution(X, np.ones(4), Q).weights, w) < 0.1


def test_pytrees_keep_their_leaves():
    w, X, y = interpolant(0)
    P = equivalent_preconditioner({"w": w[1:], "b": w[0]}, {"w": X[:, 1:], "b": X[:, 0]}, y)
    assert distance(dense(P), lemma_matrix(w, np.linalg.pinv(X) @ y)) < 1e-4
    with pytest.raises(ValueError, match="leaves"):
        P.apply({"a": w[1:], "b": w[0]})


def test_errors_say_by_how_much():
    w, X, y = interpolant(0)
    with pytest.raises(ValueError, match=r"does not interpolate.* 0\.25 times"):
        equivalent_preconditioner(1.25 * w, X, y)
    with pytest.raises(ValueError, match=r"1 of 2 examples.* is -0\.8"):
        margin_preconditioner([3.0, -4.0], np.eye(2), [1, 1])
    with pytest.raises(ValueError, match="orthogonal"):
        equivalent_preconditioner([0.0, 1.0], [[1.0, 0.0]], [0.0])
    with pytest.raises(ValueError, match="one output"):
        equivalent_preconditioner(np.c_[w, w], X, np.c_[y, y])
    with pytest.raises(ValueError, match="20 columns"):
        margin_preconditioner(w[1:], X, np.sign(y))


@pytest.mark.mostly_slow
@pytest.mark.parametrize("margin", [False, True])
def test_a_bad_lane_is_flagged(margin):
    w, X, y = separator(0) if margin else interpolant(0)
    build = margin_preconditioner if margin else equivalent_preconditioner

    def lane(w):
        P, ok = build(w, X, y, full_output=True)
        return P.to_dense(), ok

    matrices, ok = jax.jit(lambda ws: jax.lax.map(lane, ws))(np.stack([w, -w]))
    assert ok.tolist() == [True, False] and np.all(np.isnan(matrices[1]))
    assert distance(matrices[0], dense(build(w, X, y))) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("case", ["interpolant", "separator"])
def test_derivatives_match_finite_differences(x64, case):
    w, X, y = separator(0) if case == "separator" else interpolant(0)
    dw, dX, _ = interpolant(1)

    def reference(t):
        v, A = w + t * dw, X + t * dX
        worst = A[np.argmin(np.abs(A @ v))]
        return lemma_matrix(v, worst if case == "separator" else np.linalg.pinv(A) @ A @ v)

    def ours(t):
        v, A = w + t * dw, X + t * dX
        if case == "separator":
            return margin_preconditioner(v, A, y).to_dense()
        return equivalent_preconditioner(v, A, A @ v).to_dense()

    expected = (reference(1e-6) - reference(-1e-6)) / 2e-6
    assert distance(jax.jit(jax.jacfwd(ours))(jnp.zeros(())), expected) < 1e-6


@pytest.mark.slow
def test_a_solution_far_outside_the_span_keeps_its_norm():
    w, X, _ = interpolant(0)
    inside = np.linalg.pinv(X) @ X @ w
    w = inside + 1e3 * (w - inside)
    solved = equivalent_preconditioner(w, X, X @ w).solve(inside)
    # P⁻¹ = I - ŵŵ' + ν̂ν̂', on ν itself.
    assert distance(solved, 2 * inside - w * (w @ inside) / (w @ w)) < 1e-3
