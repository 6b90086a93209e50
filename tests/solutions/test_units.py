"""The solvers on rows and columns over ten decades. Margins are in the contract of the norms."""

import contextlib
import itertools
from fractions import Fraction

import jax
import numpy as np
import pytest
import scipy.optimize
from sklearn.datasets import load_breast_cancer

import implicit_norms as inorm
from implicit_norms.core.checks import with_verdicts
from tests.oracles import gaussian, relative_error
from tests.solutions.norm_oracles import least_lp

DTYPES = ["float32", pytest.param("float64", marks=pytest.mark.slow)]
WIDE, TALL = (6, 10), (40, 30)  # from 26 columns on, LAPACK's SVD rounds small values


@contextlib.contextmanager
def in_type(dtype):
    with jax.enable_x64(dtype == "float64"):
        yield np.finfo(dtype).eps


def scaled_problem(shape, axis):
    """X, whose entries float32 holds exactly, and targets that it fits to float64's rounding."""
    X, rng = gaussian(0, *shape), np.random.default_rng(1)
    units = rng.permutation(np.geomspace(1e-5, 1e5, shape[axis == "columns"]))
    X = np.float64(np.float32(X * (units if axis == "columns" else units[:, None])))
    return X, X @ (gaussian(2, shape[1]) / (units if axis == "columns" else 1))


def exact_solution(X, y):
    """The least ℓ2 norm among the fits: in fractions if X is wide, else once X is equilibrated."""
    if len(X) > X.shape[1]:
        rows = np.abs(X).max(axis=1)
        columns = np.abs(X / rows[:, None]).max(axis=0)
        return np.linalg.lstsq(X / rows[:, None] / columns, y / rows)[0] / columns
    A, b = map(np.vectorize(Fraction), (X, y))
    system = np.column_stack([A @ A.T, b])
    for i in range(len(A)):
        pivot = system[i] / system[i, i]
        system -= np.outer(system[:, i], pivot)
        system[i] = pivot
    return np.float64(A.T @ system[:, -1])


def unwarned(function):
    """Compiled as one program, and with every check passed."""
    compiled = jax.jit(with_verdicts(function))

    def call(*args):
        result, verdicts = compiled(*args)
        assert all(verdicts.passed), verdicts
        return result

    return call


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [WIDE, TALL], ids=["wide", "tall"])
def test_the_closed_forms(shape, dtype):
    @unwarned
    def solve(X, y):
        path = inorm.ridge_solution(X, y, 0.0), inorm.pgd_flow(X, y, np.inf)
        return inorm.min_norm_solution(X, y), *path

    with in_type(dtype) as eps:
        for axis in "rows", "columns":
            X, y = scaled_problem(shape, axis)
            units = np.linalg.norm(X, axis=0)
            for w in solve(X, y):
                assert relative_error(w * units, exact_solution(X, y) * units) < 1000 * eps


@pytest.mark.slow
def test_raw_breast_cancer_is_separable_in_float32():
    X, labels = load_breast_cancer(return_X_y=True)
    X, y = np.float32(np.column_stack([X, np.ones(len(X))])), 2.0 * labels - 1
    found, Z = inorm.max_margin_solution(X, y), np.float64(X) * y[:, None]
    # The least distance to Z w >= 1, as non-negative least squares (Lawson and Hanson).
    system, target = np.vstack([Z.T, np.ones(len(Z))]), np.eye(32)[-1]
    best = scipy.optimize.nnls(system, target, maxiter=10**5)[1]
    w = np.float64(found.weights)
    assert found.weights.dtype == np.float32 and found.gap < 1e-2
    assert np.min(Z @ w) / np.linalg.norm(w) >= (1 - found.gap) * best


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("p", [1, 3])
def test_least_norms(p, dtype):
    solve = unwarned(
        lambda X, y: inorm.min_norm_solution(X, y, norm=inorm.lp_norm(p), full_output=True)
    )
    with in_type(dtype) as eps:
        for axis in "rows", "columns":
            X, y = scaled_problem(WIDE, axis)
            w, status = solve(X, y)
            w = np.float64(w)
            assert status.ok and np.all(np.abs(X @ w - y) < eps**0.6 * np.abs(X) @ np.abs(w))
            # In an orthonormal basis of the rows, SciPy's solvers see no units.
            order = np.argsort(-np.abs(X).max(axis=0))
            Q = np.linalg.qr(X.T[order])[0][np.argsort(order)].T
            best = np.linalg.norm(least_lp(Q, Q @ w / np.linalg.norm(w), p), p) * np.linalg.norm(w)
            assert np.linalg.norm(w, p) < (1 + 1e-4) * best


@pytest.mark.slow
@pytest.mark.parametrize("norm", [None, "l1"])
def test_under_jit_a_margin_below_rounding_is_not_called_inseparable(norm):
    norm = norm and inorm.lp_norm(1)
    solve = jax.jit(lambda X, y: inorm.max_margin_solution(X, y, norm=norm))
    for seed in range(5):
        X = np.random.default_rng(seed).normal(size=(40, 5))
        y = np.sign(X[:, 0])
        X[:, 0] += y  # so the smallest column alone separates the classes
        X = (X * np.logspace(-5, 5, 5)).astype(np.float32)
        found = solve(X, y.astype(np.float32))
        assert found.separable or (not found.converged and np.isnan(found.margin))
    opposed = solve(np.tile(X[:20] / np.abs(X).max(0), (2, 1)), np.repeat(np.float32([1, -1]), 20))
    assert opposed.converged and opposed.margin == 0


@pytest.mark.slow
@pytest.mark.parametrize(("one_hot", "intercept"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("form", ["dense", "low rank", "singular"])
def test_under_jit_a_preconditioner_hides_no_small_column(form, one_hot, intercept):
    solve = jax.jit(lambda X, y, P: inorm.max_margin_solution(X, y, P, intercept=intercept))
    for seed, decades in itertools.product(range(5), (0, 3, 6, 10)):
        X, A = gaussian(seed, 40, 5), gaussian(9, 5, 3)
        y = np.sign(X[:, 0])
        X[:, 0] += y
        X = np.float32(X * np.logspace(-decades / 2, decades / 2, 5))
        P, directions = {
            "dense": (inorm.Dense(A @ A.T + np.eye(5)), np.eye(5)),
            "low rank": (inorm.LowRank(A), np.eye(5)),
            "singular": (inorm.LowRank(A, base=0.0), A),
        }[form]
        for signs in y, np.sign(gaussian(8, 40)):
            features = np.column_stack([X @ directions, np.ones(40)][: 1 + intercept])
            Z = np.linalg.qr(features)[0] * signs[:, None]
            program = scipy.optimize.linprog(0 * Z[0], -Z, -np.ones(40), bounds=(None, None))
            found = solve(X, np.float32(signs[:, None] == [1, -1] if one_hot else signs), P)
            if found.converged or decades == 0:
                assert found.converged and found.separable == program.success
            else:
                assert found.separable or np.isnan(found.margin)


@pytest.mark.parametrize("constant", [1.0, 0.3])
def test_a_constant_column_beside_an_intercept_leaves_classes_provably_inseparable(constant):
    X = np.column_stack([gaussian(0, 40, 4), np.full(40, constant)])
    found = inorm.max_margin_solution(X, np.arange(40) % 3, intercept=True)
    assert found.converged and not found.separable and found.margin == 0
