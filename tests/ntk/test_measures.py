import jax
import jax.numpy as jnp
import numpy as np
import pytest

from implicit_norms import ntk

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 15)), RNG.normal(size=(6, 2))


def test_misspecification_is_the_norm_of_the_smallest_interpolant():
    K = X @ X.T
    for kernel, y in [(K, Y[:, 0]), (K, Y), (np.kron(K, np.eye(2)), Y)]:
        expected = np.linalg.norm(np.linalg.lstsq(X, y)[0]) / np.sqrt(6)
        np.testing.assert_allclose(ntk.misspecification(kernel, y), expected, rtol=1e-5)


def test_a_singular_kernel_needs_damping():
    K, y = np.ones((2, 2)), np.array([1.0, -1.0])
    with pytest.raises(ValueError, match="singular.*damping"):
        ntk.misspecification(K, y)
    assert np.isnan(jax.jit(ntk.misspecification)(K, y))
    np.testing.assert_allclose(ntk.misspecification(K, y, damping=0.25), 2, rtol=1e-5)


def test_distances_of_a_linear_model():
    start, end = RNG.normal(size=(2, 15, 2))
    before, after = ({"w": jnp.asarray(w), "activation": jnp.tanh} for w in (start, end))
    distance = ntk.parameter_distance(after, before)
    np.testing.assert_allclose(distance, np.linalg.norm(end - start), rtol=1e-5)
    squared = np.trace((end - start).T @ (X.T @ X / 6) @ (end - start))
    distance = ntk.function_distance(lambda p, x: x @ p["w"], after, before, X)
    np.testing.assert_allclose(distance, np.sqrt(squared), rtol=1e-5)


def test_mismatched_shapes():
    with pytest.raises(ValueError, match="a row for each example"):
        ntk.misspecification(np.eye(5), Y)
    with pytest.raises(ValueError, match="same shapes"):
        ntk.parameter_distance(X, X.T)
