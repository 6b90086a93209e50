import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_breast_cancer

import implicit_norms as inorm
from implicit_norms.solutions.max_margin import max_margin_solution
from implicit_norms.solutions.solvers import active_set, least_distance
from tests.solutions.margin_oracle import definite, distance, oracle, separable

WIDE, TALL = (24, 40), (40, 12)
shapes = pytest.mark.parametrize("shape", [WIDE, TALL], ids=["wide", "tall"])


def hard_case(kind, seed, n, d):
    rng = np.random.default_rng(seed)
    X, y = separable(seed, n, d)
    if kind in ("duplicates", "near duplicates"):
        X[n // 2 :] = X[: n // 2] + (kind != "duplicates") * 1e-5 * rng.normal(size=(n // 2, d))
        y[n // 2 :] = y[: n // 2]
    elif kind == "low rank":
        X, y = separable(seed, n, 5)
        X = X @ rng.normal(size=(5, d))
    elif kind == "ill-conditioned":
        X, y = separable(seed, n, d, np.logspace(0, -5, d))
    elif kind == "ties":
        X = np.c_[np.ones(n), rng.integers(-1, 2, (n, d - 1))] * y[:, None]
    elif kind == "row lengths":
        X *= 10 ** rng.uniform(-5, 5, (n, 1))
    return X, y


KINDS = ["plain", "duplicates", "near duplicates", "low rank", "ill-conditioned", "ties"]


@pytest.mark.mostly_slow
@shapes
@pytest.mark.parametrize("kind", [*KINDS, "row lengths"])
def test_agrees_with_the_oracle_in_float64(x64, shape, kind):
    for seed in range(10):
        X, y = hard_case(kind, seed, *shape)
        solution, expected = max_margin_solution(X, y), oracle(X, y)
        assert solution.separable and solution.converged
        assert distance(solution.weights, expected) < 1e-6
        assert float(solution.margin) == pytest.approx(1 / np.linalg.norm(expected), rel=1e-6)
        assert 0 <= solution.gap < (1e-4 if kind == "row lengths" else 1e-9)


@shapes
@pytest.mark.parametrize("kind", [*KINDS, "row lengths"])
def test_agrees_with_the_oracle_in_float32(shape, kind):
    for seed in range(10):
        X, y = hard_case(kind, seed, *shape)
        X = X.astype(np.float32)
        solution = max_margin_solution(X, y)
        assert solution.weights.dtype == solution.margin.dtype == np.float32
        assert distance(solution.weights, oracle(X, y)) < 1e-4
        assert np.min(y * (X @ np.asarray(solution.weights, np.float64))) > 0.5


def breast_cancer():
    X, y = load_breast_cancer(return_X_y=True)
    return np.c_[(X - X.mean(0)) / X.std(0), np.ones(len(X))], y


def test_thin_margin_in_float64(x64):
    X, y = breast_cancer()
    solution = max_margin_solution(X, y)
    assert solution.margin < 2e-3
    assert distance(solution.weights, oracle(X, 2 * y - 1)) < 1e-6


@pytest.mark.slow
def test_thin_margin_in_float32():
    X, y = breast_cancer()
    assert distance(max_margin_solution(X, y).weights, oracle(X, 2 * y - 1)) < 1e-3


@pytest.mark.slow
@shapes
@pytest.mark.parametrize("form", ["scalar", "diagonal", "dense", "low rank", "matrix-free"])
def test_every_form_of_preconditioner(x64, shape, form):
    X, y = separable(0, *shape)
    d, rng = shape[1], np.random.default_rng(1)
    base, U, dense = rng.uniform(0.1, 3, d), rng.normal(size=(d, 3)), definite(2, d)
    P, matrix = {
        "scalar": lambda: (9.0, 9 * np.eye(d)),
        "diagonal": lambda: (base, np.diag(base)),
        "dense": lambda: (dense, dense),
        "low rank": lambda: (inorm.LowRank(U, base=base), np.diag(base) + U @ U.T),
        "matrix-free": lambda: (inorm.MatrixFree(lambda v: dense @ v, d), dense),
    }[form]()
    solution, w = max_margin_solution(X, y, P), oracle(X, y, matrix)
    assert distance(solution.weights, w) < 1e-6
    assert distance(matrix @ X.T @ (y * np.asarray(solution.duals)), w) < 1e-6
    assert float(solution.margin) == pytest.approx((w @ np.linalg.solve(matrix, w)) ** -0.5)


@pytest.mark.slow
def test_relative_margin_ignores_the_units_of_each_feature():
    X, y = separable(3, *TALL)
    units = np.logspace(-3, 3, TALL[1])
    P = np.linalg.inv(X.T @ X)
    scaled = max_margin_solution(X * units, y, P / np.outer(units, units))
    assert distance(np.asarray(scaled.weights) * units, oracle(X, y, P)) < 1e-4
    structured = max_margin_solution(X, y, inorm.inverse_covariance(X))
    assert distance(structured.weights, oracle(X, y, P)) < 1e-4


def test_singular_preconditioner_keeps_the_weights_in_its_range():
    X, y = separable(4, *TALL)
    R = np.c_[oracle(X, y), np.random.default_rng(0).normal(size=(TALL[1], 4))]
    assert distance(max_margin_solution(X, y, R @ R.T).weights, R @ oracle(X @ R, y)) < 1e-4


@given(seed=st.integers(0, 10**6), shape=st.sampled_from([WIDE, TALL]), kind=st.sampled_from(KINDS))
def test_solution_meets_the_optimality_conditions(seed, shape, kind):
    X, y = hard_case(kind, seed, *shape)
    p = np.random.default_rng(seed).uniform(0.2, 5, shape[1])
    solution = max_margin_solution(X, y, p)
    w, duals = np.asarray(solution.weights, np.float64), np.asarray(solution.duals, np.float64)
    margins = y * (X @ w)
    tolerance = 1e-5 * np.linalg.norm(X, axis=1).max() * np.linalg.norm(w)
    assert abs(margins.min() - 1) < tolerance
    assert np.all(duals >= 0) and np.all(np.abs(margins[duals > 0] - 1) < tolerance)
    assert distance(p * (X.T @ (y * duals)), w) < tolerance


@pytest.mark.slow
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([WIDE, TALL]),
    x_power=st.integers(-25, 25),
    p_power=st.integers(-10, 10),
)
def test_solution_does_not_depend_on_units(seed, shape, x_power, p_power):
    X, y = separable(seed, *shape)
    solution = max_margin_solution(X * 10.0**x_power, 7 * y + 3, 10.0**p_power)
    w = oracle(X, y)
    assert distance(np.asarray(solution.weights, np.float64) * 10.0**x_power, w) < 1e-4
    margin = 10.0 ** (x_power + p_power / 2) / np.linalg.norm(w)
    assert float(solution.margin) / margin == pytest.approx(1, rel=1e-4)


@shapes
@pytest.mark.parametrize("kind", ["contradiction", "random labels", "zero row"])
def test_inseparable_data_comes_with_a_proof(shape, kind):
    for seed in range(5):
        X, y = separable(seed, *shape)
        if kind == "contradiction":
            X[0], y[0] = 2 * X[1], -y[1]
        elif kind == "zero row":
            X[3] = 0
        else:
            X = X[:, :2] @ np.random.default_rng(seed).normal(size=(2, shape[1]))
            y = np.random.default_rng(seed).permutation(y)
        solution = max_margin_solution(X, y)
        assert not solution.separable and solution.converged and solution.margin == 0
        assert np.all(np.isnan(solution.weights))
        proof = np.asarray(solution.duals, np.float64)
        assert proof.min() >= 0 and proof.sum() == pytest.approx(1, rel=1e-5)
        assert np.linalg.norm(X.T @ (y * proof)) < 1e-5 * np.abs(X).max()


def unit_problem(X, y):
    lengths = np.linalg.norm(X, axis=1)
    return jnp.asarray(X * (y / lengths)[:, None]), jnp.asarray(lengths.min() / lengths)


@pytest.mark.slow
def test_solvers_finish_in_few_steps():
    X, y = separable(0, 520, 900)  # enough rows for the Gram matrix to be built in blocks
    pivot = jax.jit(least_distance.by_pivoting)
    X[1], y[1] = X[0], y[0]
    outcome = pivot(*unit_problem(X, y))
    assert outcome.status == active_set.SOLVED and outcome.steps <= 4
    assert distance(outcome.point / np.linalg.norm(X, axis=1).min(), oracle(X, y)) < 1e-5
    y[1] = -y[0]
    outcome = pivot(*unit_problem(X, y))
    assert outcome.status == active_set.INFEASIBLE and outcome.steps <= 4
    outcome = jax.jit(active_set.solve)(*unit_problem(X[2:, :50], y[2:]))
    assert outcome.status == active_set.INFEASIBLE and outcome.steps <= 150


@pytest.mark.mostly_slow
@shapes
def test_bad_lanes_leave_their_neighbours_alone(shape):
    X, y = separable(0, *shape)
    Xs, ys, Ps = np.stack([X] * 5), np.stack([y] * 5), np.ones((5, shape[1]))
    Xs[1, 0], ys[1, 0] = X[1], -y[1]
    Xs[2, 0, 0], ys[3, 0], Ps[4, 0] = np.nan, 5, -1
    solution = jax.jit(jax.vmap(max_margin_solution))(Xs, ys, Ps)
    assert solution.separable.tolist() == [True, False, False, False, False]
    assert solution.converged.tolist() == [True, True, False, False, False]
    assert distance(solution.weights[0], oracle(X, y)) < 1e-4


@pytest.mark.slow
def test_an_inseparable_lane_adds_nothing_to_a_gradient():
    X, y = separable(0, *TALL)
    bad = np.r_[X[1:2] * -y[0] * y[1], X[1:]]

    def total(p):
        return jnp.sum(jax.vmap(lambda X: max_margin_solution(X, y, p).margin)(np.stack([X, bad])))

    w = oracle(X, y)  # the envelope theorem gives d margin / d p
    assert distance(jax.grad(total)(jnp.ones(TALL[1])), w**2 / (2 * (w @ w) ** 1.5)) < 1e-4


@pytest.mark.mostly_slow
@pytest.mark.parametrize("kind", ["wide", "tall", "orthonormal", "duplicates"])
def test_derivatives_match_finite_differences(x64, kind):
    X, y = separable(1, *(TALL if kind == "tall" else WIDE))
    rng, d = np.random.default_rng(2), X.shape[1]
    P, dP, dX = definite(3, d), definite(4, d) - np.eye(d), rng.normal(size=X.shape)
    if kind == "orthonormal":
        X, P = np.linalg.qr(X.T)[0].T, np.eye(d)
    if kind == "duplicates":
        X[12:], y[12:], dX[12:] = X[:12], y[:12], dX[:12]

    def reference(t):
        w = oracle(X + t * dX, y, P + t * dP)
        return np.append(w, (w @ np.linalg.solve(P + t * dP, w)) ** -0.5)

    expected = (reference(1e-6) - reference(-1e-6)) / 2e-6
    cotangent = rng.normal(size=d + 1)
    forward, (gX, gP) = both_modes(X, y, P, dX, dP, cotangent)
    assert distance(forward, expected) < 1e-6
    assert float(np.vdot(gX, dX) + np.vdot(gP, dP)) == pytest.approx(cotangent @ expected, rel=1e-5)


@jax.jit
def both_modes(X, y, P, dX, dP, cotangent):
    def outputs(X, P):
        solution = max_margin_solution(X, y, P)
        return jnp.append(solution.weights, solution.margin)

    return jax.jvp(outputs, (X, P), (dX, dP))[1], jax.vjp(outputs, X, P)[1](cotangent)


def test_duals_have_first_and_second_derivatives(x64):
    X, y = separable(5, *TALL)
    dX = np.random.default_rng(6).normal(size=TALL)

    def reference(t):
        Z, w = y[:, None] * (X + t * dX), oracle(X + t * dX, y)
        return np.linalg.lstsq((Z * (Z @ w < 1 + 1e-9)[:, None]).T, w, rcond=None)[0]

    duals = lambda t: max_margin_solution(X + t * dX, y).duals
    first, second = jax.jit(lambda t: jax.jvp(jax.jacfwd(duals), (t,), (1.0,)))(0.0)
    h = 1e-5
    assert distance(first, (reference(h) - reference(-h)) / (2 * h)) < 1e-5
    assert distance(second, (reference(h) - 2 * reference(0) + reference(-h)) / h**2) < 1e-3


def test_pytree_rows_give_pytree_weights_under_strict_promotion():
    X, y = separable(0, *TALL)
    tree = {"w": X[:, 1:].astype(np.float32), "b": X[:, 0].astype(np.float32)}
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        weights = max_margin_solution(tree, y > 0).weights
    assert distance(np.append(weights["b"], weights["w"]), oracle(X, y)) < 1e-4


@pytest.mark.slow
def test_float32_input_stays_float32_when_float64_is_on(x64):
    X, y = separable(0, *WIDE)
    solution = max_margin_solution(X.astype(np.float32), y, np.ones(WIDE[1]))
    assert {leaf.dtype for leaf in solution[:4]} == {np.dtype(np.float32)}


def test_a_single_example():
    assert distance(max_margin_solution([[3.0, 4.0]], [-1]).weights, [-0.12, -0.16]) < 1e-6


@pytest.mark.parametrize(
    ("X", "y", "P", "message"),
    [
        (np.eye(3), [1, 2.5, 3], None, "two-valued"),
        (np.eye(3), [1, -1], None, r"shape \(3,\)"),
        (np.eye(2), [1, -1], np.ones(3), "size 3"),
        (np.eye(2), [1, -1], [[1.0, 2.0], [2.0, 1.0]], "indefinite"),
        ([[np.nan]], [1], None, "NaN"),
    ],
)
def test_bad_input_is_named(X, y, P, message):
    with pytest.raises(ValueError, match=message):
        max_margin_solution(X, y, P)
