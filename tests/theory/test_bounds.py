"""That the Rademacher bound and the two margin rates hold for real runs is in test_lemmas.py."""

import itertools

import jax
import numpy as np
import pytest
from scipy.stats import norm

import implicit_norms as inorm
from implicit_norms import theory
from tests.solutions.margin_oracle import oracle
from tests.theory.reference import N, P, X, slope

Z, METRIC = np.array([[1.0, 0.3], [1.0, -0.2], [1.1, 0.1]]), np.array([[2.0, 0.5], [0.5, 1.0]])
START, ONES = np.array([0.5, 0.3]), np.ones(3)


def test_vc_bound_allows_a_set_that_is_shattered_and_is_tight_on_orthonormal_rows():
    solutions = [oracle(X, y, P) for y in itertools.product([-1, 1], repeat=N)]
    radius = max(np.sqrt(w @ np.linalg.solve(P, w)) for w in solutions)
    assert N <= theory.vc_bound(X, radius, P) < 3 * N
    assert float(theory.vc_bound(np.eye(9), 3.0)) == pytest.approx(9)


def test_margin_bound_holds_for_a_trained_classifier_and_is_not_vacuous():
    rng, n, mean = np.random.default_rng(0), 4000, np.array([1.5, 0.5])
    y = rng.choice([-1.0, 1.0], n)
    rows, gammas = np.outer(y, mean) + rng.normal(size=(n, 2)), np.array([0.5, 1.0, 2.0])
    problem = inorm.LinearProblem(rows, y, "logistic")
    w = np.asarray(inorm.train(problem, inorm.pgd(0.5, METRIC), steps=200).params, np.float64)
    bounds = np.asarray(theory.margin_bound(w, rows, y, gammas, METRIC, delta=0.1))
    assert norm.cdf(-w @ mean / np.linalg.norm(w)) < bounds.min() < 0.35
    margins = y * (rows @ w) / np.sqrt(w @ np.linalg.solve(METRIC, w))
    slack = np.maximum(0, gammas[:, None] - margins).sum(axis=1) / (n * gammas)
    complexity = 2 / n * np.sqrt(np.trace(METRIC @ rows.T @ rows)) / gammas
    np.testing.assert_allclose(bounds, slack + complexity + 3 * np.sqrt(np.log(20) / (2 * n)), 1e-4)


def reference_rates(metric, k=500, rate=0.2):
    length = lambda w: np.sqrt(w @ np.linalg.solve(metric, w))
    best, R = oracle(Z, ONES, metric), np.sqrt(np.max(np.diag(Z @ metric @ Z.T)))
    gamma, f0, w0 = 1 / length(best), np.mean(np.exp(-Z @ START)), length(START)
    L, distance = 2 * np.linalg.eigvalsh(Z @ metric @ Z.T)[-1] / 3, length(START - best)
    lag = gamma * w0 + rate * R**2 * f0 + np.log(3 * f0)
    return [
        gamma - lag / (w0 + np.log(1 + rate * f0 * gamma**2 * k / 2) / R),
        gamma * (1 - distance * np.sqrt(3 * L / (2 * k))),
        gamma * (1 - distance * np.sqrt(2 * 3 * L) / (k + 1)),
    ]


@pytest.mark.slow
def test_margin_rates_and_their_derivatives(x64):
    def rates(t):
        metric = METRIC + t * np.eye(2)
        return [
            theory.exponential_margin_rate(Z, ONES, 0.2, 500, metric, w0=START),
            theory.squared_hinge_margin_rate(Z, ONES, 500, metric, w0=START),
            theory.squared_hinge_margin_rate(Z, ONES, 500, metric, w0=START, accelerated=True),
        ]

    values, derivatives = jax.jit(lambda t: jax.jvp(rates, (t,), (1.0,)))(0.0)
    np.testing.assert_allclose(values, reference_rates(METRIC), rtol=1e-9)
    expected = slope(lambda t: reference_rates(METRIC + t * np.eye(2)))
    np.testing.assert_allclose(derivatives, expected, rtol=1e-6)


@pytest.mark.slow
def test_conditions_are_enforced():
    with pytest.raises(ValueError, match=r"at most 1 / \(R² f0\) = 0\.8197"):
        theory.exponential_margin_rate(Z, ONES, 1.0, 10)
    with pytest.raises(ValueError, match="not separable"):
        theory.squared_hinge_margin_rate(Z, [1, 1, -1], 10)
    with pytest.raises(ValueError, match="margin must be positive"):
        theory.margin_bound(START, Z, ONES, 0.0)
    lanes = jax.vmap(lambda rate: theory.exponential_margin_rate(Z, ONES, rate, 1000))
    found = lanes(np.array([0.5, 1e-6, 1.0]))
    assert found[0] > 0 and found[1] == -np.inf and np.isnan(found[2])
