import jax
import numpy as np
import pytest

import implicit_norms as inorm
from tests.oracles import assert_derivatives, dense_power, gaussian, relative_error


@pytest.mark.mostly_slow
@pytest.mark.parametrize("n, d", [(6, 15), (40, 7)])
@pytest.mark.parametrize("power", [1.0, 0.5, 0.0, -1.0])
def test_it_is_the_power_of_the_damped_covariance(n, d, power):
    X = gaussian(0, n, d)
    expected = dense_power(X.T @ X / n + 0.1 * np.eye(d), -power)
    P = inorm.inverse_covariance(X, power=power, damping=0.1)
    assert relative_error(P.to_dense(), expected) < 1e-5


def test_rank_deficient_rows_need_damping_or_pseudo():
    X = gaussian(0, 20, 3) @ gaussian(1, 3, 7)
    with pytest.raises(ValueError, match="rank 3 less than 7.*damping"):
        inorm.inverse_covariance(X)
    with pytest.raises(ValueError, match="singular.*pseudo=True"):
        inorm.inverse_covariance(X[:4])
    assert np.isnan(jax.jit(lambda X: inorm.inverse_covariance(X).apply(np.ones(7)))(X)).all()
    P = inorm.inverse_covariance(X, pseudo=True)
    assert relative_error(P.to_dense(), np.linalg.pinv(X.T @ X / 20, rcond=1e-10)) < 1e-5
    with pytest.raises(ValueError, match="damping must be zero or more"):
        inorm.inverse_covariance(X, damping=-1.0)


def test_wide_rows_never_become_d_by_d():
    X, v = gaussian(0, 5, 200_000), gaussian(1, 200_000)
    P = inorm.inverse_covariance(X, damping=10.0)
    assert sum(leaf.size for leaf in jax.tree.leaves(P)) < 1.1 * X.size
    expected = (v - X.T @ np.linalg.solve(X @ X.T + 50 * np.eye(5), X @ v)) / 10
    assert relative_error(P.apply(v), expected) < 1e-5


@pytest.mark.parametrize("damping", [1e-4, 1e-6])
def test_little_damping_warns_and_does_not_cancel_inside_the_span(damping):
    X = gaussian(0, 20, 400).astype(np.float32).astype(np.float64)
    with pytest.warns(inorm.PrecisionWarning, match="little damping.*float64"):
        P = inorm.inverse_covariance(X, damping=damping)
    v = X.T @ gaussian(1, 20)
    expected = X @ X.T @ np.linalg.solve(X @ X.T / 20 + damping * np.eye(20), gaussian(1, 20))
    # The cancelling form is 1% and 110% off here. What is left comes from rounding v itself.
    assert relative_error(X @ np.asarray(P.apply(v)), expected) < 1e-5 + 1e-11 / damping


@pytest.mark.slow
def test_derivatives_in_rows_damping_and_power(x64):
    def apply(X, damping, power):
        return inorm.inverse_covariance(X, damping=damping, power=power).apply(gaussian(1, 4))

    # At power 0 only the derivative in the power is not zero.
    assert_derivatives(jax.vmap(apply, (None, None, 0)), gaussian(0, 9, 4), 0.3, [0.8, 0.0])


def test_derivatives_hold_at_dependent_rows(x64):
    X, v = gaussian(0, 3, 6), gaussian(1, 6)
    assert_derivatives(lambda X: inorm.inverse_covariance(X, damping=0.3).apply(v), X - X.mean(0))
