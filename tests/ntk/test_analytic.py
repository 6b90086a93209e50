import json
from pathlib import Path

import jax
import numpy as np
import pytest

from implicit_norms import ntk
from implicit_norms.ntk.loader import load

# Computed by neural-tangents 0.6.5 on jax 0.4.23, which needs no loader.
REFERENCE = json.loads(Path(__file__).with_name("reference.json").read_text())
X = np.random.default_rng(1).normal(size=(12, 4))


def erf_network(width=1):
    stax = ntk.stax
    return stax.serial(stax.Dense(width, 1.5, 0.1), stax.Erf(), stax.Dense(1, 1.5, 0.1))


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def check_against_reference(name, tolerance):
    case = REFERENCE["architectures"][name]
    layers = [
        getattr(ntk.stax, layer["layer"])(
            **{k: tuple(v) if isinstance(v, list) else v for k, v in layer["kwargs"].items()}
        )
        for layer in case["layers"]
    ]
    kernel_fn = ntk.stax.serial(*layers)[2]
    x = np.reshape(REFERENCE["x"], case["input_shape"])
    nngp = jax.jit(lambda x: kernel_fn(x, None, "nngp"))(x)
    assert relative_error(nngp, np.array(case["nngp"])) < tolerance
    features = ntk.analytic_features(kernel_fn, x)(x)
    assert relative_error(features @ features.T, np.array(case["ntk"])) < tolerance


@pytest.mark.parametrize("name", REFERENCE["architectures"])
def test_reference_kernels_in_float32(name):
    check_against_reference(name, 1e-4)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("name", REFERENCE["architectures"])
def test_reference_kernels_in_float64(name, x64):
    check_against_reference(name, 1e-7)


@pytest.mark.parametrize("kind", ["duplicates", "low rank", "zero"])
def test_singular_kernels(kind):
    kernel_fn = erf_network()[2] if kind == "duplicates" else ntk.stax.Dense(1)[2]
    train = {"duplicates": np.tile(X[:4], (3, 1)), "low rank": X, "zero": 0 * X}[kind]
    features = ntk.analytic_features(kernel_fn, train, batch_size=5)
    rows, new = features(train), jax.jit(lambda f, x: f(x))(features, X + 1)
    np.testing.assert_allclose(new @ rows.T, kernel_fn(X + 1, train, "ntk"), atol=2e-5)
    assert np.linalg.matrix_rank(rows, tol=1e-4) == (0 if kind == "zero" else 4)


@pytest.mark.slow
def test_gradient_flow_on_the_features_is_that_of_neural_tangents(x64):
    kernel_fn = erf_network()[2]
    train, test, y = X[:8], X[8:], np.sin(X[:8, :1])
    predict = load().predict.gradient_descent_mse(kernel_fn(train, None, "ntk"), y)
    _, expected = predict(5.0, 0.0, 0.0, kernel_fn(test, train, "ntk"))
    features = ntk.analytic_features(kernel_fn, train)
    U, s, Vt = np.linalg.svd(features(train))
    w = Vt.T @ (((1 - np.exp(-5.0 * s**2 / 8)) / s)[:, None] * (U.T @ y))
    np.testing.assert_allclose(features(test) @ w, expected, atol=1e-9)


@pytest.mark.slow
def test_the_empirical_kernel_approaches_the_analytic_one():
    limit = erf_network()[2](X, None, "ntk")

    def error(width):
        init, apply, _ = erf_network(width)
        kernel = lambda key: ntk.empirical_kernel(apply, init(key, X.shape)[1], X)
        kernels = jax.lax.map(kernel, jax.random.split(jax.random.key(0), 8))
        return np.mean([relative_error(kernel, limit) for kernel in kernels])

    # The error falls as width^(-1/2), so by 16 here.
    assert 8 < error(16) / error(4096) < 32


def test_bad_arguments():
    with pytest.raises(ValueError, match="Flatten"):
        ntk.analytic_features(ntk.stax.Conv(1, (2,))[2], X[:, :, None])
    with pytest.raises(ValueError, match="leading example axis"):
        ntk.analytic_features(erf_network()[2], X)(X[0])
    with pytest.raises(MemoryError, match="subset"):
        ntk.analytic_features(erf_network()[2], np.zeros((10**6, 1)))
