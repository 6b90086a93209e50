import math

import jax
import numpy as np
import pytest

import implicit_norms as inorm
from tests.oracles import gaussian, relative_error

X, Y = gaussian(0, 4, 7) * (np.arange(7) > 0), gaussian(1, 4)  # one gradient entry is always 0


def steepest(p):
    w = np.zeros(7)
    for _ in range(8):
        g = X.T @ (X @ w - Y) / 4
        u = np.sign(g) * np.abs(g) ** (1 / (p - 1))
        w = w - 0.05 * u / np.linalg.norm(u, p)
    return w


def mirror(p):
    w = z = np.zeros(7)
    for _ in range(8):
        z = z - 0.05 * X.T @ (X @ w - Y) / 4
        w = np.sign(z) * np.abs(z) ** (1 / (p - 1))
    return w


@pytest.mark.parametrize(
    "optimizer, oracle",
    [
        (lambda p: inorm.steepest_descent(0.05, inorm.lp_norm(p)), steepest),
        (lambda p: inorm.mirror_descent(0.05, inorm.potentials.power(p)), mirror),
    ],
    ids=["steepest", "mirror"],
)
def test_descent_has_derivatives_in_p(optimizer, oracle, x64):
    final = lambda p: inorm.train(inorm.LinearProblem(X, Y), optimizer(p), steps=8, record=1).params
    both = jax.jit(jax.vmap(lambda p: (final(p), jax.jacrev(final)(p))))
    exponents = np.array([1.5, 2.0, 3.0, 1.0, math.inf])
    values, slopes = both(exponents)
    for p, value, slope in zip(exponents[:3], values, slopes, strict=False):
        assert relative_error(value, oracle(p)) < 1e-12
        assert relative_error(slope, (oracle(p + 1e-6) - oracle(p - 1e-6)) / 2e-6) < 1e-6
    assert np.isnan(values[3:, 1:]).all() and np.isnan(slopes[3:, 1:]).all()


def test_a_ball_needs_a_number():
    with pytest.raises(ValueError, match="as a number"):
        jax.grad(lambda p: inorm.lp_norm(p).project_to_ball(Y)[0])(1.5)


@pytest.mark.slow
def test_a_sweep_over_p_still_takes_the_ends():
    descent = lambda p: inorm.steepest_descent(0.05, inorm.lp_norm(p))
    grid = {"p": [1.0, 3.0, math.inf]}
    result = inorm.sweep(
        inorm.LinearProblem(X, Y), {"steepest": descent}, grid, steps=8, keep_params=True
    )
    assert not result.diverged.any()
    assert relative_error(result.params.sel(p=3.0).squeeze(), steepest(3.0)) < 1e-5
