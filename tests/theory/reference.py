"""The risk formulas with dense NumPy matrices, and a small population to try them on."""

import numpy as np
from scipy.optimize import brentq

from tests.solutions.margin_oracle import definite

N, D = 6, 14
_rng = np.random.default_rng(0)
X, TEACHER = _rng.normal(size=(N, D)), _rng.normal(size=D)
P, COVARIANCE, PRIOR = (definite(seed, D) for seed in (1, 2, 3))
KNOWN = {"covariance": COVARIANCE, "prior": PRIOR, "noise_variance": 2.0}


def estimator(X, P, progress=np.ones_like):
    """The map from y to w, for a function that says how far each mode of X P X'/n has got."""
    eigenvalues, U = np.linalg.eigh(X @ P @ X.T / len(X))
    kept = eigenvalues > 1e-12 * eigenvalues[-1]
    eigenvalues, U = eigenvalues[kept], U[:, kept]
    return P @ X.T @ U * (progress(eigenvalues) / eigenvalues) @ U.T / len(X)


def risk(X, A, covariance, prior, noise_variance):
    B = np.eye(X.shape[1]) - A @ X
    return np.array(
        [np.trace(B.T @ covariance @ B @ prior), noise_variance * np.trace(A.T @ covariance @ A)]
    )


def limit(n, h, signal):
    """Bias, and variance over σ², from the eigenvalues of ΣP and the diagonal of ΣT."""
    m = np.exp(brentq(lambda x: np.sum(1 / (1 + np.exp(-x) / h)) - n, -80, 80, xtol=1e-14))
    q = 1 / (1 - np.sum((h * m / (1 + h * m)) ** 2) / n)
    return np.array([q * np.sum(signal / (1 + h * m) ** 2), q - 1])


def matrix_limit(n, P, covariance, prior):
    p, V = np.linalg.eigh(P)
    root, inverse_root = V * p**0.5 @ V.T, V * p**-0.5 @ V.T
    h, U = np.linalg.eigh(root @ covariance @ root)
    return limit(n, h, h * np.diag(U.T @ inverse_root @ prior @ inverse_root @ U))


def slope(function, step=1e-6):
    return (np.asarray(function(step)) - np.asarray(function(-step))) / (2 * step)


def assert_mean(samples, expected):
    """Within four standard errors."""
    samples = np.asarray(samples, np.float64)
    error = samples.std(axis=0, ddof=1) / np.sqrt(len(samples))
    assert np.all(np.abs(samples.mean(axis=0) - np.asarray(expected)) <= 4 * error)
