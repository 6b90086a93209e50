"""Which norm each optimizer reaches: shares of the largest margin, as medians over five seeds.

The reference shares come from a separate implementation, with optima by HiGHS, Clarabel and SCS.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms.solutions.profile import default_norms, share_of_optimum

pytestmark = pytest.mark.slow
SEEDS, INF = range(5), np.inf


def fading(scale):
    return lambda step: scale / jnp.sqrt(step + 1.0)


def steepest(norm, scale=1.0):
    return inorm.steepest_descent(fading(scale), norm)


def shampoo(rate):
    """With summed statistics, and the power -1/4 on each side."""

    def root(S):
        values, U = jnp.linalg.eigh(S)
        kept = values > 1e-12 * values[-1]
        return U * jnp.where(kept, jnp.where(kept, values, 1) ** -0.25, 0) @ U.T

    def update(G, state, params=None):
        left, right = state[0] + G @ G.T, state[1] + G.T @ G
        return -rate * root(left) @ G @ root(right), (left, right)

    return optax.GradientTransformation(lambda W: (0 * W @ W.T, 0 * W.T @ W), update)


lp, schatten = inorm.lp_norm, inorm.schatten_norm
# The optimizer, its loss, its steps, and its shares in ℓ1, ℓ1.5, ℓ2, ℓ3 and ℓ∞.
BINARY = {
    "l1": (steepest(lp(1)), "log", 10**4, [0.986, 0.801, 0.647, 0.477, 0.187]),
    "l1.5": (steepest(lp(1.5)), "log", 10**4, [0.840, 0.997, 0.962, 0.863, 0.391]),
    "l2": (steepest(lp(2)), "log", 10**4, [0.736, 0.969, 0.998, 0.963, 0.539]),
    "l3": (steepest(lp(3)), "log", 10**4, [0.646, 0.902, 0.972, 0.999, 0.675]),
    "linf": (steepest(lp(INF), 0.1), "log", 10**4, [0.503, 0.737, 0.819, 0.888, 0.995]),
    "sign": (optax.sign_sgd(fading(0.03)), "logistic", 10**4, [0.497, 0.729, 0.810, 0.879, 0.990]),
    "lion": (
        optax.lion(fading(0.03), weight_decay=0.0),
        "logistic",
        10**4,
        [0.511, 0.733, 0.813, 0.886, 0.977],
    ),
    "sgd": (optax.sgd(0.1), "logistic", 10**5, [0.692, 0.916, 0.945, 0.902, 0.523]),
    "adagrad": (optax.adagrad(0.1), "logistic", 10**5, [0.674, 0.892, 0.941, 0.934, 0.592]),
    "adam": (optax.adam(1e-3), "logistic", 10**5, [0.550, 0.794, 0.871, 0.921, 0.726]),
    "adam, eps 0": (
        optax.adam(fading(0.03), eps=0.0),
        "logistic",
        10**5,
        [0.524, 0.760, 0.843, 0.907, 0.800],
    ),
    "adam, b2 0.9": (
        optax.adam(fading(0.03), b2=0.9, eps=0.0),
        "logistic",
        10**5,
        [0.498, 0.731, 0.813, 0.882, 0.994],
    ),
    "adam, log": (optax.adam(fading(0.03)), "log", 10**5, [0.498, 0.732, 0.814, 0.884, 0.979]),
    "adam, batch 1": (
        optax.adam(fading(0.03), eps=1e-100),
        "one example",
        10**5,
        [0.715, 0.934, 0.965, 0.934, 0.502],
    ),
}
# In the nuclear, Frobenius, spectral and largest-entry norms.
MULTICLASS = {
    "nuclear": (steepest(schatten(1)), "log", 10**4, [0.994, 0.987, 0.870, 0.502]),
    "frobenius": (steepest(schatten(2)), "log", 10**4, [0.993, 0.997, 0.920, 0.519]),
    "spectral": (steepest(schatten(INF)), "log", 10**4, [0.919, 0.932, 0.997, 0.490]),
    "max_entry": (steepest(lp(INF), 0.1), "log", 10**4, [0.703, 0.798, 0.830, 0.993]),
    "muon": (optax.contrib.muon(fading(1.0)), "log", 10**4, [0.978, 0.990, 0.970, 0.521]),
    "cubic muon": (
        optax.contrib.muon(fading(1.0), ns_coeffs=(1.5, -0.5, 0), ns_steps=20),
        "log",
        10**4,
        [0.917, 0.950, 0.998, 0.496],
    ),
    "shampoo": (shampoo(0.1), "log", 3000, [0.916, 0.930, 0.962, 0.475]),
}


@functools.cache
def problem(seed, multiclass):
    """The pairwise rows, each shaped like the weights, and the share in each default norm."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, 50 if multiclass else 100))
    if multiclass:
        y, eye = np.argmax(X @ rng.normal(size=(50, 4)), axis=1), np.eye(4)
        Z = [np.outer(X[i], eye[y[i]] - eye[c]) for i in range(30) for c in range(4) if c != y[i]]
    else:
        y = np.sign(X @ rng.normal(size=100))
        Z = X * y[:, None]
    loss, y = ("softmax", eye[y]) if multiclass else ("logistic", y)
    return np.array(Z), [
        share_of_optimum(X, y, n, loss) for n in default_norms(multiclass).values()
    ]


def shares(optimizer, loss, steps, multiclass):
    def objective(w, Z, key):
        margins = jnp.tensordot(Z, w, w.ndim)
        if loss == "one example":
            margins = jax.random.choice(key, margins)
        return jax.nn.logsumexp(-margins) if loss == "log" else jnp.mean(jax.nn.softplus(-margins))

    @jax.jit
    def train(Z):
        def step(carry, key):
            updates, state = optimizer.update(jax.grad(objective)(carry[0], Z, key), *carry[::-1])
            return (carry[0] + updates, state), None

        w, keys = jnp.zeros(Z.shape[1:]), jax.random.split(jax.random.key(0), steps)
        return jax.lax.scan(step, (w, optimizer.init(w)), keys)[0][0]

    runs = [(train(Z), measures) for Z, measures in (problem(s, multiclass) for s in SEEDS)]
    return np.array([[share(w) for share in measures] for w, measures in runs])


@pytest.mark.parametrize("name", [*BINARY, *MULTICLASS])
def test_the_shares_of_each_optimizer(name, x64):
    *run, expected = (BINARY | MULTICLASS)[name]
    found = shares(*run, name in MULTICLASS)
    medians, own = np.median(found, axis=0), np.argmax(expected)
    np.testing.assert_allclose(medians, expected, atol=0.01)
    if name in default_norms(False):
        assert (found.argmax(axis=1) == own).all() and found[:, own].min() > (0.98 if own else 0.97)
    if name == "adam":  # stock Adam reads as ℓ3, not ℓ∞
        assert (found.argmax(axis=1) == 3).all()
    if name == "muon":  # stock Muon often reads as Frobenius, not spectral
        assert np.sum(found.argmax(axis=1) == 1) >= 2
