"""Each of the decompositions, on rows whose condition number calls for it."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.geometry.preconditioners import Diagonal, Scalar
from implicit_norms.routes import eigenbasis as decompositions
from implicit_norms.routes.eigenbasis import Refusal, eigenbasis
from tests.oracles import gaussian, relative_error

pytestmark = pytest.mark.accuracy
EPS = np.finfo(np.float32).eps


def rows(seed, condition, n=20, d=60):
    U, _, Vt = np.linalg.svd(gaussian(seed, n, d), full_matrices=False)
    return np.float64(np.float32((U * np.geomspace(1, 1 / condition, n)) @ Vt))


def decomposed(X, answer=Refusal.NONE, scale=1.0):
    return eigenbasis(jnp.asarray(X, jnp.float32), Scalar(scale), answer, False)


@pytest.mark.parametrize("condition, cheap", [(100, True), (500, True), (1e4, False), (1e9, False)])
def test_the_quick_try_says_whether_the_cheap_retry_will_do(condition, cheap):
    for seed in range(5):
        X = rows(seed, condition)
        quick = decomposed(X)
        assert quick.refusal == (Refusal.NEEDS_TRIANGLE if cheap else Refusal.NEEDS_ROWS)
        retry = decomposed(X, Refusal.NEEDS_TRIANGLE)
        assert retry.refusal == (Refusal.NONE if cheap else Refusal.NEEDS_ROWS)


def test_tall_data_never_take_the_cheap_retry():
    quick = decomposed(rows(0, 100).T)
    assert quick.refusal == Refusal.NEEDS_ROWS


def test_a_preconditioner_rules_out_the_cheap_retry():
    P = Diagonal(np.linspace(1, 2, 60, dtype=np.float32))
    quick = eigenbasis(jnp.asarray(rows(0, 100), jnp.float32), P, Refusal.NONE, False)
    assert quick.refusal == Refusal.NEEDS_ROWS


@pytest.mark.parametrize("condition", [50, 1000])
def test_the_cheap_retry_loses_no_more_than_the_condition_number(condition):
    for seed in range(5):
        X = rows(seed, condition)
        X[:, 3] *= 1e-9
        y = X @ X.T @ gaussian(seed + 10, len(X))
        found = decomposed(X, Refusal.NEEDS_TRIANGLE, scale=4.0)
        basis, modes, singular = map(np.float64, found[:3])
        tolerance = 10 * EPS * np.linalg.cond(X)
        np.testing.assert_allclose(singular, 2 * np.linalg.svd(X, compute_uv=False), tolerance)
        exact = np.linalg.lstsq(X, y, rcond=None)[0]
        assert relative_error(basis @ (modes.T @ y / singular), exact) < tolerance
        assert relative_error(basis[3] * singular @ modes.T, 4 * X[:, 3]) < 100 * EPS


def descended(X, y, rate, steps):
    U, singular, Vt = np.linalg.svd(X, full_matrices=False)
    fitted = -np.expm1(steps * np.log1p(-rate * singular**2 / len(X)))
    return Vt.T @ (fitted / singular * (U.T @ y))


@pytest.mark.parametrize("how", ["sweep", "train"])
def test_every_seed_gets_the_decomposition_that_it_needs(how, monkeypatch):
    traced = set()
    for name in ("_from_gram", "_from_triangle", "_from_rows"):

        def noted(*args, name=name, function=getattr(decompositions, name)):
            traced.add(name)
            return function(*args)

        monkeypatch.setattr(decompositions, name, noted)
    steps, y = 10**6, np.float64(np.float32(gaussian(9, 20)))
    data = [rows(seed, condition) for seed, condition in enumerate([10, 300, 3000, 500])]
    problems = [inorm.LinearProblem(X, y) for X in data]
    options = {"steps": steps, "record": 1, "route": "spectral"}
    if how == "sweep":
        result = inorm.sweep(problems, {"sgd": optax.sgd(10.0)}, keep_params=True, **options)
        found = result.params[0].values
    else:
        found = [inorm.train(problem, optax.sgd(10.0), **options).params for problem in problems]
    assert len(traced) == 3
    for X, params in zip(data, found, strict=True):
        assert relative_error(params, descended(X, y, 10.0, steps)) < 1e-3


def test_a_saved_run_goes_on_in_the_basis_of_its_retry(tmp_path, stepped):
    X, y = rows(0, 300), np.float64(np.float32(gaussian(9, 20)))
    options = {"record": [100], "route": "reduced", "keep_params": True, "keep_state": True}

    def swept(steps):
        problem, optimizers = inorm.LinearProblem(X, y), {"sgd": optax.sgd(10.0)}
        return inorm.sweep(problem, optimizers, steps=steps, checkpoint=tmp_path, **options)

    swept(200)
    stepped.clear()
    longer = swept(400)
    assert sum(stepped) == 200
    assert relative_error(longer.params[0, 0], descended(X, y, 10.0, 400)) < 1e-3
