"""The built-in losses against NumPy and SciPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from implicit_norms.losses.named import LOSSES
from tests import oracles
from tests.oracles import gaussian

F, SIGNS = 3 * gaussian(0, 6, 3), np.sign(gaussian(1, 6, 3))
SOFT = scipy.special.softmax(gaussian(2, 6, 3), axis=1)


@pytest.mark.parametrize("name", oracles.LOSSES)
def test_values_gradients_and_logarithms(name, x64):
    loss, (value, slope) = LOSSES[name], oracles.LOSSES[name]
    np.testing.assert_allclose(loss.value(jnp.array(F), SIGNS), value(F, SIGNS))
    np.testing.assert_allclose(loss.gradient(jnp.array(F), SIGNS), slope(F, SIGNS))
    np.testing.assert_allclose(np.exp(loss.log_value(jnp.array(F), SIGNS)), value(F, SIGNS))


@pytest.mark.parametrize("y", [SOFT, np.eye(3)[[0, 1, 2, 0, 1, 2]]])
@pytest.mark.parametrize("f", [F, np.zeros((6, 3))], ids=["random", "tied"])
def test_softmax(f, y, x64):
    loss, p, f = LOSSES["softmax"], scipy.special.softmax(f, axis=1), jnp.array(f)
    total = lambda f: loss.value(f, y).sum()
    np.testing.assert_allclose(loss.value(f, y), -np.sum(y * np.log(p), axis=1))
    np.testing.assert_allclose(loss.gradient(f, y), p - y, atol=1e-14)
    np.testing.assert_allclose(jax.grad(total)(f), p - y, atol=1e-14)
    hessian = np.diag(p[0]) - np.outer(p[0], p[0])
    np.testing.assert_allclose(jax.hessian(total)(f)[0, :, 0], hessian, atol=1e-14)
    root = loss.hessian_root(jnp.tile(f[0], (3, 1)), jnp.eye(3))
    np.testing.assert_allclose(root @ root.T, hessian, atol=1e-14)


@pytest.mark.parametrize("margin", [20.0, 60.0])
def test_softmax_does_not_cancel_in_float32(margin):
    loss, f, y = LOSSES["softmax"], jnp.array([[5 + margin, 5.0, 4.0]]), jnp.array([[1.0, 0, 0]])
    wrong = np.exp([-margin, -margin - 1])
    np.testing.assert_allclose(loss.value(f, y), [wrong.sum()], rtol=1e-5)
    for gradient in (loss.gradient(f, y), jax.grad(lambda f: loss.value(f, y).sum())(f)):
        np.testing.assert_allclose(gradient[0], [-wrong.sum(), *wrong], rtol=1e-5)


def test_the_logarithm_of_softmax_outlives_its_value():
    f, y = jnp.array([[500.0, 0.0, 0.0]]), jnp.array([[1.0, 0, 0]])
    value, slope = jax.value_and_grad(lambda f: LOSSES["softmax"].log_value(f, y).sum())(f)
    np.testing.assert_allclose(value, np.log(2) - 500)
    np.testing.assert_allclose(slope[0], [-1, 0.5, 0.5], rtol=1e-4)
