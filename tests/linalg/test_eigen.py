import contextlib
import math

import jax
import jax.numpy as jnp
import pytest

from implicit_norms.linalg.eigen import first_tangent_only, tangent_only


def sine(carrier):
    return lambda x: jax.lax.stop_gradient(jnp.sin(x)) + carrier(jnp.sin(x))


def scanned(function, x, scale=1.0):
    return jax.lax.map(lambda k: scale * function(k * x) ** 2, jnp.array([1.0, 2.0])).sum()


def test_second_derivatives_hold_across_a_scan():
    ours = sine(tangent_only)  # the derivative of sin² kx is k sin 2kx
    second = jax.grad(jax.grad(scanned, 1), 1)(ours, 0.7)
    assert float(second) == pytest.approx(2 * math.cos(1.4) + 8 * math.cos(2.8), rel=1e-5)
    mixed = jax.grad(jax.grad(scanned, 2), 1)(ours, 0.7, 1.0)
    assert float(mixed) == pytest.approx(math.sin(1.4) + 2 * math.sin(2.8), rel=1e-5)


def test_a_formula_of_the_first_order_gives_no_number_there():
    with contextlib.suppress(NotImplementedError):
        assert math.isnan(jax.grad(jax.grad(scanned, 1), 1)(sine(first_tangent_only), 0.7))
