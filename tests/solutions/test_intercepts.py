import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import linprog, minimize
from sklearn.linear_model import Ridge
from sklearn.svm import SVC

import implicit_norms as inorm
from tests.oracles import assert_derivatives, definite, descend, gaussian, relative_error

WIDE, TALL = gaussian(0, 12, 20) + 3, gaussian(1, 40, 4) + 3


def labels(X, classes):
    scores = (X - 3) @ gaussian(2, X.shape[1], classes) + np.linspace(0, 1, classes)
    assert len(set(scores.argmax(1))) == classes
    return scores.argmax(1)


def constraints(X, y, classes):
    """Rows on the flattened weights, and then on the intercepts."""
    if classes == 2:
        return (2 * y - 1)[:, None] * X, (2 * y - 1)[:, None]
    pairs = [(i, c) for i in range(len(X)) for c in range(classes) if c != y[i]]
    contrasts = np.array([np.eye(classes)[y[i]] - np.eye(classes)[c] for i, c in pairs])
    return np.array(
        [np.kron(X[i], c) for (i, _), c in zip(pairs, contrasts, strict=True)]
    ), contrasts


def least_norm(Z, B, p):
    size, free = Z.shape[1], B.shape[1]
    if p == 1:
        bounds = [(0, None)] * 2 * size + [(None, None)] * free
        cost = np.r_[np.ones(2 * size), np.zeros(free)]
        return linprog(cost, -np.hstack([Z, -Z, B]), -np.ones(len(Z)), bounds=bounds).fun
    if p == np.inf:
        bounds = [(-1, 1)] * size + [(None, None)] * (free + 1)
        rows = np.column_stack([-Z, -B, np.ones(len(Z))])
        return -1 / linprog(-np.eye(size + free + 1)[-1], rows, np.zeros(len(Z)), bounds=bounds).fun
    A = np.hstack([Z, B])
    found = minimize(
        lambda v: np.linalg.norm(v[:size], p),
        np.ones(size + free),
        method="SLSQP",
        constraints={"type": "ineq", "fun": lambda v: A @ v - 1, "jac": lambda v: A},
        options={"ftol": 1e-13, "maxiter": 1000},
    )
    return found.fun


@pytest.mark.slow
@pytest.mark.parametrize("X", [WIDE, TALL], ids=["wide", "tall"])
def test_the_quadratic_margin_is_that_of_a_hard_svc_wherever_the_rows_lie(x64, X):
    y = labels(X, 2)
    svc = SVC(kernel="precomputed", C=1e9, tol=1e-10).fit(X @ X.T, y)
    w = svc.dual_coef_[0] @ X[svc.support_]
    for shift in (0, 1, 1e4):
        found = inorm.max_margin_solution(X + shift, y, intercept=True)
        assert len(found) == 6 and found.gap < 1e-9
        # libsvm keeps its kernel in float32.
        assert relative_error(found.weights, w) < 1e-3
        margins = (2 * y - 1) * ((X + shift) @ np.asarray(found.weights) + float(found.intercept))
        np.testing.assert_allclose([margins[y == 0].min(), margins[y == 1].min()], 1, 1e-8)
        assert 1 / found.margin == pytest.approx(least_norm(*constraints(X, y, 2), 2), 1e-7)
    assert not inorm.max_margin_solution(
        X[[0, *range(len(X) - 1)]], np.arange(len(X)) % 2, intercept=True
    ).separable


CASES = [(1, WIDE, 2), (np.inf, TALL, 2), (1, TALL, 3), (np.inf, WIDE, 3), (1.5, TALL, 2)]
CASES += [(3, WIDE, 2), (2, WIDE, 3), (2, TALL, 4), (3, TALL, 3)]


@pytest.mark.parametrize(
    "p, X, classes", [CASES[0], *(pytest.param(*c, marks=pytest.mark.slow) for c in CASES[1:])]
)
def test_any_norm_and_any_classes_against_scipy(x64, p, X, classes):
    y = labels(X, classes)
    Z, B = constraints(X, y, classes)
    found = inorm.max_margin_solution(X, y, norm=inorm.lp_norm(p), intercept=True)
    assert found.converged and found.gap < 1e-7
    assert 1 / found.margin == pytest.approx(least_norm(Z, B, p), 1e-6)
    assert np.min(Z @ np.ravel(found.weights) + B @ np.ravel(found.intercept)) == pytest.approx(1)
    clash = np.vstack([X[:-1], X[y != y[-1]][:1]])
    refuted = inorm.max_margin_solution(clash, y, norm=inorm.lp_norm(p), intercept=True)
    assert refuted.converged and not refuted.separable and np.isnan(refuted.intercept).all()


@pytest.mark.slow
@pytest.mark.parametrize("p, dual", [(np.inf, "nuc"), (1, 2)])
def test_matrix_norms_meet_a_bound_that_is_checked_here(x64, p, dual):
    y = labels(WIDE, 4)
    Z, B = constraints(WIDE, y, 4)
    found = inorm.max_margin_solution(WIDE, y, norm=inorm.schatten_norm(p), intercept=True)
    W, duals = np.asarray(found.weights), np.asarray(found.duals)[np.eye(4)[y] == 0]
    margin = np.min(Z @ W.ravel() + B @ found.intercept) / np.linalg.norm(
        W, {2: "nuc"}.get(dual, 2)
    )
    assert duals.min() >= 0 and np.abs(duals @ B).max() < 1e-10 * duals.sum()
    assert margin > 0.999 * np.linalg.norm((duals @ Z).reshape(W.shape), dual) / duals.sum()


@pytest.mark.slow
@pytest.mark.parametrize(
    "norm, X, classes",
    [(None, TALL, 2), (None, WIDE, 2), (inorm.lp_norm(1), WIDE, 2), (None, WIDE, 3)],
)
def test_derivatives_of_a_margin_with_an_intercept(x64, norm, X, classes):
    y = labels(X, classes)

    def solution(X):
        found = inorm.max_margin_solution(X, y, norm=norm, intercept=True)
        return jnp.hstack([found.weights.ravel(), found.intercept, found.margin])

    assert_derivatives(solution, X, step=1e-5, tolerance=1e-3)


@pytest.mark.slow
def test_an_intercept_needs_every_class():
    with pytest.raises(ValueError, match="every class"):
        inorm.max_margin_solution(WIDE, np.ones(12), intercept=True)


@pytest.mark.slow
@pytest.mark.parametrize("X", [WIDE, TALL], ids=["wide", "tall"])
def test_a_ridge_path_with_outputs_and_a_preconditioner(x64, X):
    (n, d), ridges = X.shape, np.array([0, 1e-3, 1.0])
    Y, P = gaussian(3, n, 2) + 5, definite(4, d)
    root = np.linalg.cholesky(P)
    for intercept in (False, True):
        found = inorm.ridge_solution(X, Y, ridges, P, intercept=intercept)
        W, b = found if intercept else (found, np.zeros((3, 2)))
        for index, ridge in enumerate(ridges):
            model = Ridge(n * ridge + 1e-11, fit_intercept=intercept, solver="svd").fit(X @ root, Y)
            tolerance = 1e-9 if ridge else 1e-3
            assert relative_error(W[index], root @ model.coef_.T) < tolerance
            np.testing.assert_allclose(b[index], model.intercept_, tolerance)


@pytest.mark.slow
@pytest.mark.parametrize("X", [np.eye(5, 8), TALL[:9, [0, 1, 2, 0]]], ids=["repeated", "singular"])
def test_derivatives_of_ridge(x64, X):
    def solution(X, y, ridge, logs):
        return jnp.hstack(inorm.ridge_solution(X, y, ridge, jnp.exp(logs), intercept=True))

    assert_derivatives(solution, X, gaussian(3, len(X)), 0.3, np.zeros(X.shape[1]))


@pytest.mark.slow
def test_least_squares_forms_centre_their_rows(x64):
    y = gaussian(3, 12) + 5
    A, b = WIDE - WIDE.mean(0), y - y.mean()
    w, intercept = inorm.min_norm_solution(WIDE + 1e4, y, intercept=True)
    assert relative_error(w, np.linalg.pinv(A, 1e-10) @ b) < 1e-9
    np.testing.assert_allclose((WIDE + 1e4) @ w + intercept, y, 1e-9)
    tree = {"a": WIDE[:, :5], "b": WIDE[:, 5:]}
    w, intercept = inorm.pgd_iterate(tree, y, 0.1, [3], intercept=True)
    expected = descend(A, b, 0.1, 3)[-1]
    assert relative_error(np.hstack([w["a"][0], w["b"][0]]), expected) < 1e-9
    assert intercept[0] == pytest.approx(y.mean() - WIDE.mean(0) @ expected)


@pytest.mark.slow
def test_the_l1_interpolant_leaves_its_intercept_free(x64):
    y = gaussian(3, 12) + 5
    w, intercept = inorm.min_norm_solution(WIDE, y, norm=inorm.lp_norm(1), intercept=True)
    rows, bounds = np.column_stack([WIDE, -WIDE, np.ones(12)]), [(0, None)] * 40 + [(None, None)]
    best = linprog(np.r_[np.ones(40), 0], A_eq=rows, b_eq=y, bounds=bounds)
    assert relative_error(w, best.x[:20] - best.x[20:40]) < 1e-6
    assert intercept == pytest.approx(best.x[-1], 1e-6)


@pytest.mark.slow
def test_the_gradient_of_a_batch_is_the_batch_of_gradients():
    def size(scales):
        return jnp.sum(inorm.ridge_solution(WIDE[:3, :4], WIDE[:3, 5], 0.1, scales) ** 2)

    scales = jnp.exp(gaussian(0, 2, 4))
    together = jax.jit(jax.grad(lambda scales: jnp.sum(jax.vmap(size)(scales))))(scales)
    assert relative_error(together[1], jax.jit(jax.grad(size))(scales[1])) < 1e-4
