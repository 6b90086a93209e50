import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize_scalar

import implicit_norms as inorm
from implicit_norms import theory
from tests.theory.reference import (
    COVARIANCE,
    KNOWN,
    PRIOR,
    TEACHER,
    D,
    N,
    P,
    X,
    assert_mean,
    estimator,
    risk,
    slope,
)

ESTIMATORS = {
    "limit": ({}, np.ones_like),
    "steps": ({"learning_rate": 0.2, "steps": 7}, lambda x: 1 - (1 - 0.2 * x) ** 7),
    "time": ({"time": 0.8}, lambda x: 1 - np.exp(-0.8 * x)),
    "ridge": ({"ridge": 0.3}, lambda x: x / (x + 0.3)),
}


def test_curve_and_ridge_match_simulation():
    rng, draws = np.random.default_rng(1), 20_000
    teachers = np.linalg.cholesky(PRIOR) @ rng.normal(size=(D, draws))
    y = X @ teachers + np.sqrt(2) * rng.normal(size=(N, draws))
    measure = lambda w: np.sum((w - teachers) * (COVARIANCE @ (w - teachers)), axis=0)
    w, measured = np.zeros((D, draws)), []
    for _ in range(30):
        measured.append(measure(w))
        w = w - 0.2 * P @ X.T @ (X @ w - y) / N
    curve = theory.excess_risk(X, P, learning_rate=0.2, steps=np.arange(30), **KNOWN)
    assert_mean(np.transpose(measured), curve.total)
    ridge = np.linalg.solve(X.T @ X / N + 0.3 * np.linalg.inv(P), X.T @ y / N)
    assert_mean(measure(ridge), theory.excess_risk(X, P, ridge=0.3, **KNOWN).total)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_matches_the_dense_formula(name):
    settings, progress = ESTIMATORS[name]
    singular = P[:, :4] @ P[:4]
    for rows, metric in [(X, P), (np.r_[X[:3], X[:3]], P), (X, singular)]:
        found = theory.excess_risk(rows, metric, **settings, **KNOWN)
        expected = risk(rows, estimator(rows, metric, progress), **KNOWN)
        np.testing.assert_allclose(found, [*expected, expected.sum()], rtol=2e-4)
        assert found.total.dtype == np.float32


def test_a_teacher_is_a_prior_of_rank_one():
    found = theory.excess_risk(
        X, P, covariance=COVARIANCE, teacher=TEACHER, noise_variance=2.0, time=[[0, 0.8, np.inf]]
    )
    assert found.bias.shape == (1, 3)
    for index, progress in enumerate([np.zeros_like, ESTIMATORS["time"][1], np.ones_like]):
        expected = risk(X, estimator(X, P, progress), COVARIANCE, np.outer(TEACHER, TEACHER), 2.0)
        np.testing.assert_allclose(np.array(found)[:2, 0, index], expected, rtol=1e-4)


def test_least_squares_has_no_bias_and_large_steps_diverge():
    known = {"covariance": 1.0, "prior": 1.0, "noise_variance": 1.0}
    found = theory.excess_risk(X.T, learning_rate=[0.1, 9, 9], steps=[np.inf, np.inf, 500], **known)
    assert found.bias[0] == 0 and np.isposinf(found.total[1:]).all()
    assert float(found.variance[0]) == pytest.approx(np.trace(np.linalg.inv(X @ X.T)), rel=1e-5)


@pytest.mark.parametrize(
    "forms",
    [("diagonal", "low rank"), ("low rank", "low rank"), ("free", "free"), ("dense", "free")],
    ids=" and ".join,
)
def test_structured_covariance_and_prior(forms):
    base = np.diag(P)
    matrices = {"diagonal": np.diag(base), "low rank": np.diag(base) + X.T @ X}
    matrices |= {"free": PRIOR, "dense": COVARIANCE}
    operators = {
        "diagonal": base,
        "low rank": inorm.LowRank(X.T, base=base),
        "free": inorm.MatrixFree(lambda v: PRIOR.copy() @ v, D),
        "dense": COVARIANCE,
    }
    covariance, prior = (operators[form] for form in forms)
    found = theory.excess_risk(X, P, covariance=covariance, prior=prior, noise_variance=2.0)
    expected = risk(X, estimator(X, P), *(matrices[form] for form in forms), 2.0)
    np.testing.assert_allclose(found[:2], expected, rtol=1e-4)


def test_a_hundred_thousand_features_fit_in_two_gigabytes():
    def curve(X, s, U):
        known = {"covariance": s, "prior": inorm.LowRank(U, base=s), "noise_variance": 1.0}
        return theory.excess_risk(X, 1 / s, time=jnp.arange(1000.0), **known)

    shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in [(200, 10**5), (10**5,), (10**5, 5)]]
    memory = jax.jit(curve).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.argument_size_in_bytes < 1e9


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", ["limit", "steps"])
def test_derivatives_match_finite_differences_at_repeated_singular_values(x64, name):
    settings, progress = ESTIMATORS[name]
    rows = 2 * np.linalg.qr(X.T)[0].T

    def moved(t):
        known = {"covariance": COVARIANCE + t * P, "prior": PRIOR + t * P, "noise_variance": 2 + t}
        return rows + t * X[::-1], np.eye(D) + t * PRIOR, known

    def ours(t):
        rows, metric, known = moved(t)
        return theory.excess_risk(rows, metric, **settings, **known).total

    def reference(t):
        rows, metric, known = moved(t)
        return risk(rows, estimator(rows, metric, progress), **known).sum()

    assert float(jax.jit(jax.grad(ours))(0.0)) == pytest.approx(slope(reference), rel=1e-6)


def test_the_risk_of_early_stopping_is_smooth_where_dependent_rows_part(x64):
    settings, progress = ESTIMATORS["time"]
    moved = lambda t: X - X.mean(0) + t * X[::-1] ** 2
    ours = lambda t: theory.excess_risk(moved(t), P, **settings, **KNOWN).total
    reference = lambda t: risk(moved(t), estimator(moved(t), P, progress), **KNOWN).sum()
    assert float(jax.jit(jax.grad(ours))(0.0)) == pytest.approx(slope(reference), rel=1e-6)


def best_time(metric, noise_variance):
    def total(time):
        A = estimator(X, metric, lambda x: 1 - np.exp(-time * x))
        return risk(X, A, COVARIANCE, PRIOR, noise_variance).sum()

    return minimize_scalar(total, bounds=(0, 5), options={"xatol": 1e-12})


@pytest.mark.slow
def test_best_stopping_time_and_its_derivative(x64):
    def ours(t):
        known = {**KNOWN, "noise_variance": 9 + t}
        best = theory.best_stopping_time(X, P + t * PRIOR, **known)
        return jnp.stack([best.value, best.risk.total])

    def reference(t):
        best = best_time(P + t * PRIOR, 9 + t)
        return best.x, best.fun

    value, derivative = jax.jit(lambda t: jax.jvp(ours, (t,), (1.0,)))(0.0)
    np.testing.assert_allclose(value, reference(0), rtol=1e-6)
    np.testing.assert_allclose(derivative, slope(reference, 1e-3), rtol=1e-3)


def test_best_number_of_steps():
    for rate in (0.003, 0.1):
        totals = [
            risk(X, estimator(X, P, lambda x, k=k, r=rate: 1 - (1 - r * x) ** k), **KNOWN).sum()
            for k in range(1000)
        ]
        best = theory.best_stopping_time(X, P, learning_rate=rate, **KNOWN)
        assert 0 < np.argmin(totals) < 999 and best.value % 1 == 0
        assert totals[int(best.value)] == pytest.approx(min(totals), rel=1e-5)
        assert float(best.risk.total) == pytest.approx(min(totals), rel=1e-5)


def test_stopping_at_the_ends_and_a_bad_lane():
    def best(prior, noise):
        return theory.best_stopping_time(X, covariance=1.0, prior=prior, noise_variance=noise).value

    found = jax.jit(jax.vmap(best))(jnp.array([1.0, 0.0, 1.0]), jnp.array([0.0, 1.0, -1.0]))
    np.testing.assert_array_equal(found, [np.inf, 0, np.nan])


def test_a_negative_variance_or_preconditioner_marks_only_its_lane():
    def total(p, s):
        return theory.excess_risk(X, p, covariance=s, prior=1.0, noise_variance=1.0).total

    good, bad = np.ones(D), np.arange(D) - 0.5
    found = jax.jit(jax.vmap(total))(np.stack([good, bad, good]), np.stack([good, good, bad]))
    assert np.isnan(found).tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": TEACHER}, "exactly one of prior"),
        ({"covariance": np.ones(3)}, "covariance has size 3"),
        ({"prior": -PRIOR}, "prior must be a valid matrix"),
        ({"noise_variance": -1.0}, "noise_variance must be zero or more"),
        ({"steps": 3}, "go together"),
        ({"steps": 0.5, "learning_rate": 0.1}, "whole numbers"),
        ({"time": 1.0, "ridge": 1.0}, "at most one"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises(ValueError, match=message):
        theory.excess_risk(X, **(KNOWN | changes))
