"""An independent maximum-margin solver in NumPy and SciPy float64, and data to try it on."""

import numpy as np
from scipy.optimize import nnls


def oracle(X, y, P=None):
    """The least-distance problem by non-negative least squares (Lawson and Hanson, chapter 23)."""
    Z = np.asarray(X, np.float64) * np.asarray(y, np.float64)[:, None]
    L = np.eye(Z.shape[1]) if P is None else np.linalg.cholesky(np.asarray(P, np.float64))
    A = Z @ L
    bounds = 1 / np.linalg.norm(A, axis=1)
    A = A * bounds[:, None]
    system = np.vstack([A.T, bounds / bounds.max()])
    support = nnls(system, np.eye(len(system))[-1], maxiter=10**5)[0] > 0
    point = np.linalg.lstsq(A[support], bounds[support], rcond=None)[0]
    assert np.min(A @ point - bounds) > -1e-10 * np.linalg.norm(point)
    return L @ point


def separable(seed, n, d, scales=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d)) * scales
    return X, np.sign(X @ rng.normal(size=d))


def definite(seed, d):
    root = np.random.default_rng(seed).normal(size=(d, d))
    return root @ root.T / d + 0.1 * np.eye(d)


def distance(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)


def degrees(u, v):
    u, v = (np.asarray(x, np.float64) / np.linalg.norm(np.asarray(x, np.float64)) for x in (u, v))
    return np.degrees(2 * np.arctan2(np.linalg.norm(u - v), np.linalg.norm(u + v)))
