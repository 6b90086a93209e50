import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import implicit_norms as inorm
from tests.oracles import assert_derivatives, gaussian, relative_error, with_spectrum

EXPONENTS = [1, 1.5, 2, 3, np.inf]


def conjugate(p):
    return np.inf if p == 1 else 1 / (1 - 1 / p)


@jax.jit
def operations(norm, w, radius):
    return (
        norm.norm(w),
        norm.dual_norm(w),
        norm.steepest_direction(w),
        norm.project_to_ball(w, radius),
    )


def assert_norm_operations(length, p, w, results, radius):
    """Hölder's inequality is tight at the steepest direction, and at a ball's nearest point."""
    value, dual, steepest, nearest = (np.float64(x) for x in results)
    np.testing.assert_allclose([value, dual], [length(w, p), length(w, conjugate(p))], rtol=1e-5)
    np.testing.assert_allclose([length(steepest, p), np.vdot(w, steepest)], [1, dual], rtol=1e-5)
    np.testing.assert_allclose(length(nearest, p), min(radius, value), rtol=2e-5)
    support = radius * length(w - nearest, conjugate(p))
    np.testing.assert_allclose(np.vdot(w - nearest, nearest), support, atol=2e-5 * radius * dual)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("p", [*EXPONENTS, 1.05, 20])
@given(seed=st.integers(0, 10**6), units=st.floats(-25, 25), share=st.floats(0.001, 1.5))
def test_lp_norms_on_a_pytree_in_any_units(p, seed, units, share):
    w = gaussian(seed, 9) * 10**units * (np.arange(9) != 4)
    radius = share * np.linalg.norm(w / 10**units, p) * 10**units
    results = operations(inorm.lp_norm(p), {"a": w[:3], "b": w[3:].reshape(2, 3)}, radius)
    value, dual, steepest, nearest = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(r)]).squeeze() for r in results
    )
    results = value / 10**units, dual / 10**units, steepest, nearest / 10**units
    assert_norm_operations(np.linalg.norm, p, w / 10**units, results, radius / 10**units)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("p", EXPONENTS)
def test_schatten_norms_of_full_and_deficient_rank(p):
    length = lambda W, p: np.linalg.norm(scipy.linalg.svdvals(W), p)
    for W in gaussian(0, 6, 4), with_spectrum(0, 6, 4, [2, 2]):
        results = operations(inorm.schatten_norm(p), W, 1.0)
        assert_norm_operations(length, p, W, results, 1.0)
    # No step goes where W is zero. In the nuclear norm, either of the tied directions will do.
    assert np.linalg.matrix_rank(np.hstack([W, results[2]]), tol=1e-5) == 2
    assert p == 1 or np.linalg.matrix_rank(results[2], tol=1e-5) == 2


def test_a_pytree_is_a_block_diagonal_matrix():
    tree = {"bias": gaussian(0, 4), "kernel": gaussian(1, 2, 3, 4)}
    whole = scipy.linalg.block_diag(tree["bias"][:, None], tree["kernel"].reshape(6, 4))
    assert relative_error(inorm.schatten_norm(1).norm(tree), np.linalg.norm(whole, "nuc")) < 1e-6
    step = inorm.schatten_norm(np.inf).steepest_direction(tree)
    assert relative_error(step["kernel"].reshape(6, 4), scipy.linalg.polar(whole[4:, 1:])[0]) < 1e-5


@pytest.mark.parametrize(
    "norm", [*map(inorm.lp_norm, (1, 3, np.inf)), inorm.schatten_norm(1)], ids=str
)
def test_zero_and_the_extreme_radii(norm):
    W = np.float32(gaussian(0, 6, 4))
    assert not any(np.any(result) for result in operations(norm, 0 * W, 1.0))
    np.testing.assert_array_equal(operations(norm, W, np.inf)[3], W)
    np.testing.assert_array_equal(operations(norm, W, 0.0)[3], 0)
    assert np.isnan(operations(norm, W, -1.0)[3]).all()
    far = operations(norm, 1e9 * W, 1.0)[3]
    np.testing.assert_allclose(norm.norm(far), 1, rtol=1e-5)


@pytest.mark.parametrize(
    "norm", [*map(inorm.lp_norm, (1, 1.5)), *map(inorm.schatten_norm, (3, np.inf))], ids=str
)
@pytest.mark.slow
def test_derivatives_hold_at_equal_singular_values(norm, x64):
    def moves(W, radius):
        return jnp.stack([norm.steepest_direction(W), norm.project_to_ball(W, radius)])

    assert_derivatives(moves, with_spectrum(0, 5, 3, [2, 2, 0.3]), 1.0)


def test_a_ball_around_an_origin_and_bad_exponents():
    ball = inorm.norm_ball(1.0, norm=inorm.lp_norm(np.inf), origin=[5.0, 5.0])
    assert ball.preconditioner is None and ball.project([0.0, 5.5]).tolist() == [4, 5.5]
    assert inorm.norm_ball(1.0, norm=inorm.lp_norm(2)).preconditioner is not None
    for bad in 0.5, np.nan, "2", [1, 2]:
        with pytest.raises(ValueError, match="p must be a number"):
            inorm.lp_norm(bad)
    with pytest.raises(ValueError, match="1 < p < inf"):
        inorm.potentials.power(1)
    with pytest.raises(ValueError, match="beta must be positive"):
        inorm.potentials.hyperbolic(0.0)
