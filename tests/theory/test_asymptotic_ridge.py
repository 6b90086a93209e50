import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq

import implicit_norms as inorm
from implicit_norms import theory
from tests.oracles import assert_derivatives, definite, gaussian

RIDGES = np.array([0.01, 0.5])


@pytest.mark.parametrize("n", [120, 300, 700])
def test_ridge_meets_the_exact_risk_of_random_rows(n):
    s, p = np.geomspace(0.2, 5, 300), np.linspace(2, 0.5, 300)
    found = theory.asymptotic_risk(
        n, p, covariance=s, prior=1 / 300, noise_variance=0.5, ridge=RIDGES
    )
    for index, ridge in enumerate(RIDGES):
        parts = []
        for seed in range(4):
            X = gaussian(seed, n, 300) * s**0.5
            A = np.linalg.solve(X.T @ X + n * ridge * np.diag(1 / p), X.T)
            parts.append([s @ np.sum((np.eye(300) - A @ X) ** 2, 1) / 300, s @ np.sum(A**2, 1) / 2])
        actual = found.bias[index], found.variance[index]
        np.testing.assert_allclose(actual, np.mean(parts, 0), rtol=0.04)


@pytest.mark.parametrize("d, n", [(6, 3), (6, 9), pytest.param(300, 100, marks=pytest.mark.slow)])
def test_dense_and_low_rank_forms_solve_the_same_equation(x64, d, n):
    factors, s = gaussian(0, d, 2), np.geomspace(0.2, 5, d)
    P = inorm.LowRank(factors, base=0.5) if d > 6 else definite(0, d)
    product = s[:, None] * np.asarray(inorm.as_preconditioner(P).to_dense())
    h, known = (
        np.linalg.eigvals(product).real,
        {"covariance": s, "prior": 1.0, "noise_variance": 1.0},
    )
    found = theory.asymptotic_risk(n, P, **known, ridge=[0, 1e-10, *RIDGES])
    for index, ridge in enumerate(RIDGES, 2):
        m = brentq(lambda m, r=ridge: r * m + np.sum(h * m / (1 + h * m)) / n - 1, 0, 1 / ridge)
        q, R = (
            1 / (1 - np.sum((h * m / (1 + h * m)) ** 2) / n),
            np.linalg.inv(np.eye(d) + m * product),
        )
        assert found.variance[index] == pytest.approx(q - 1)
        assert found.bias[index] == pytest.approx(q * np.trace(R @ R * s))
    assert found.total[1] == pytest.approx(float(found.total[0]))


def test_the_derivative_in_ridge_and_bad_ridges(x64):
    def risk(ridge, logs):
        known = {"covariance": jnp.exp(logs), "prior": 1.0, "noise_variance": 1.0}
        return theory.asymptotic_risk(6, **known, ridge=ridge).total

    assert_derivatives(risk, RIDGES, gaussian(0, 6))
    with pytest.raises(ValueError, match="ridge must be"):
        risk(-1.0, np.zeros(6))
