"""Interpolants in ℓp and Schatten norms, and Bregman projections."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import fsolve

import implicit_norms as inorm
from implicit_norms import potentials
from tests.oracles import assert_derivatives, gaussian, relative_error, with_spectrum
from tests.solutions.norm_oracles import least_lp, least_schatten, schatten

N, D = 6, 15
X, Y = gaussian(0, N, D), gaussian(1, N)
slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


def solve(X, y, norm, **options):
    return inorm.min_norm_solution(X, y, norm=norm, full_output=True, **options)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("p", [1, 1.5, 3, np.inf, slow(1.05), slow(10), slow(50)])
def test_lp_interpolants_agree_with_scipy(p, x64):
    repeated = X[[0, 1, 2, 3, 0, 1]]
    for rows, y in (X, Y), (X * np.geomspace(1e-2, 1e2, D), Y), (repeated, repeated @ X[5]):
        w, status = solve(rows, y, inorm.lp_norm(p))
        expected = least_lp(rows[: status.rank], y[: status.rank], p)
        assert status.ok and status.consistent and status.gap < 1e-8
        np.testing.assert_allclose(rows @ w, y, atol=1e-9)
        np.testing.assert_allclose(status.value, np.linalg.norm(w, p), rtol=1e-10)
        np.testing.assert_allclose(status.value, np.linalg.norm(expected, p), rtol=1e-6)
    if p in (1, 1.5, 3, np.inf):
        assert relative_error(w, expected) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("p", [1, 3])
def test_float32_reports_the_gap_that_it_reached_in_any_units(p):
    best = np.linalg.norm(least_lp(X, Y, p), p)
    for x_units, y_units in (1, 1), (1e15, 1e-10), (1e-15, 1e10):
        w, status = solve(X * x_units, Y * y_units, inorm.lp_norm(p))
        excess = status.value * x_units / y_units / best - 1
        assert w.dtype == np.float32 and -2e-6 < excess < status.gap + 2e-6 < 1e-4


def test_inconsistent_data_are_told_and_fitted_by_least_squares(x64):
    rows, norm = X[[0, 1, 2, 3, 0, 1]] * np.arange(1, 7)[:, None], inorm.lp_norm(1)
    w, status = solve(rows, Y, norm)
    fitted = rows @ np.linalg.lstsq(rows, Y, rcond=1e-10)[0]
    assert not status.consistent and status.rank == 4
    assert relative_error(status.relative_residual, relative_error(fitted, Y)) < 1e-9
    assert relative_error(w, least_lp(rows[:4], fitted[:4], 1)) < 1e-6
    with pytest.warns(UserWarning, match="No weights meet"):
        inorm.min_norm_solution(rows, Y, norm=norm)
    assert not solve(rows, Y, None)[1].consistent


def test_ill_conditioned_rows_are_consistent(x64):
    rows = with_spectrum(0, N, D, np.geomspace(1, 1e-9, N))
    for norm in None, inorm.lp_norm(1):
        assert solve(rows, Y, norm)[1].consistent


def test_under_vmap_a_bad_lane_is_flagged_and_zero_targets_give_zero(x64):
    targets = np.array([Y, np.where(np.arange(N), Y, np.nan), 0 * Y])
    w, status = jax.jit(jax.vmap(lambda y: solve(X, y, inorm.lp_norm(1))))(targets)
    assert status.ok.tolist() == [True, False, True] and np.isnan(w[1]).all() and not w[2].any()
    assert relative_error(w[0], least_lp(X, Y, 1)) < 1e-6


@pytest.mark.slow
def test_a_start_several_outputs_and_a_pytree(x64):
    targets, w0, norm = gaussian(2, N, 2), gaussian(3, D, 2), inorm.lp_norm(np.inf)
    W, status = solve(X, targets, norm, w0=w0)
    moves = np.array([least_lp(X, r, np.inf) for r in (targets - X @ w0).T]).T
    assert relative_error(W, w0 + moves) < 1e-6
    assert relative_error(status.value, np.abs(moves).max()) < 1e-8
    w, _ = solve({"w": X[:, 1:], "b": X[:, 0]}, Y, norm)
    assert relative_error(np.append(w["b"], w["w"]), least_lp(X, Y, np.inf)) < 1e-6
    W, status = solve(X, targets, inorm.schatten_norm(1))
    assert (
        relative_error(
            status.value,
            least_schatten(np.kron(X[:, :], np.eye(2)), targets.ravel(), (D, 2), 1, False),
        )
        < 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("p", [1, 3, np.inf])
def test_matrix_sensing(p, x64):
    w, status = solve({"W": X.reshape(N, 5, 3)}, Y, inorm.schatten_norm(p))
    assert status.ok and status.gap <= 1e-4
    np.testing.assert_allclose(X @ w["W"].ravel(), Y, atol=1e-10)
    assert relative_error(schatten(w["W"], p), least_schatten(X, Y, (5, 3), p, False)) < 1e-3


MIRRORS = {
    "power 1.5": (potentials.power(1.5), np.sqrt, lambda z: z * np.abs(z)),
    "power 3": (potentials.power(3), np.square, lambda z: np.sign(z) * np.abs(z) ** 0.5),
    "hyperbolic": (
        potentials.hyperbolic(0.1),
        lambda w: np.arcsinh(10 * w),
        lambda z: np.sinh(z) / 10,
    ),
    "entropy": (potentials.entropy(), np.log, np.exp),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIRRORS)
def test_a_bregman_projection_meets_its_optimality_conditions(name, x64):
    potential, to_dual, to_primal = MIRRORS[name]
    w0, y = 0.5 + np.abs(gaussian(2, D)), X @ (0.5 + np.abs(gaussian(3, D)))
    image = lambda duals: to_primal(to_dual(w0) + duals @ X)
    expected = image(fsolve(lambda duals: X @ image(duals) - y, np.zeros(N), xtol=1e-12))
    w, status = solve(X, y, potential, w0=w0)
    assert relative_error(w, expected) < 1e-9 and status.ok and status.gap < 1e-12
    # The divergence is the integral of ∇ψ - ∇ψ(w0) along the way.
    path = w0 + np.linspace(0, 1, 20001)[:, None] * (expected - w0)
    slopes = (
        np.sign(path) * to_dual(np.abs(path)) if name != "entropy" else np.log(path)
    ) - to_dual(w0)
    assert relative_error(status.value, np.trapezoid(slopes @ (expected - w0), dx=1 / 20000)) < 1e-5


@pytest.mark.slow
def test_the_hyperbolic_potential_leads_from_l2_to_l1(x64):
    assert relative_error(solve(X, Y, potentials.hyperbolic(1e6))[0], np.linalg.pinv(X) @ Y) < 1e-9
    w, status = solve(X, Y, potentials.hyperbolic(1e-100))
    assert status.ok and relative_error(np.abs(w).sum(), np.abs(least_lp(X, Y, 1)).sum()) < 1e-3
    w, status = solve(X, Y, potentials.power(3))
    assert relative_error(status.value, np.sum(np.abs(least_lp(X, Y, 3)) ** 3) / 3) < 1e-6


def test_the_entropy_needs_a_positive_start_and_a_positive_solution(x64):
    with pytest.raises(ValueError, match="positive in every entry"):
        solve(X, Y, potentials.entropy(), w0=np.zeros(D))
    with pytest.raises(ValueError, match="without a negative entry"):
        solve(np.abs(X), -np.ones(N), potentials.entropy())
    sparse = np.eye(D)[3]  # the only solution without a negative entry, so on the domain's edge
    assert (
        relative_error(solve(np.abs(X), np.abs(X) @ sparse, potentials.entropy())[0], sparse) < 1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("norm", [*map(inorm.lp_norm, (1, 1.5, 3, np.inf)), "hyperbolic"], ids=str)
def test_derivatives_of_the_solution_and_its_value(norm, x64):
    def both(X, y, w0, beta):
        w, status = solve(
            X, y, potentials.hyperbolic(beta) if norm == "hyperbolic" else norm, w0=w0
        )
        return jnp.append(w, status.value)

    assert_derivatives(both, X, Y, gaussian(2, D) / 10, 0.3, step=1e-4, tolerance=1e-4)


@pytest.mark.slow
def test_derivatives_along_changes_that_keep_rows_dependent(x64):
    twice = np.array([0, 1, 2, 3, 0, 1])
    solution = lambda X, y: solve(X[twice], y[twice], inorm.lp_norm(1))[0]
    assert_derivatives(solution, X[:4], Y[:4], step=1e-4, tolerance=1e-4)


def test_the_status_is_still_a_tuple_of_three():
    _, status = jax.jit(lambda y: solve(X, y, None))(Y)
    rank, _, ok = pickle.loads(pickle.dumps(status))
    assert rank == N and ok and pickle.loads(pickle.dumps(status)).gap == 0
    assert (
        relative_error(status._replace(ok=False).value, np.linalg.norm(np.linalg.pinv(X) @ Y))
        < 1e-5
    )


def test_a_norm_that_no_solver_handles_is_refused():
    from tests.geometry.test_interfaces import Weighted

    for norm, message in (
        (inorm.lp_norm(500), "1.01 <= p <= 50"),
        (Weighted(np.ones(D)), "No solver"),
    ):
        with pytest.raises(ValueError, match=message):
            solve(X, Y, norm)
        with pytest.raises(ValueError, match=message):
            inorm.max_margin_solution(X, Y > 0, norm=norm)
    with pytest.raises(ValueError, match="not both"):
        inorm.min_norm_solution(X, Y, np.ones(D), norm=inorm.lp_norm(1))
    with pytest.raises(TypeError, match="not a potential"):
        inorm.max_margin_solution(X, Y > 0, norm=potentials.power(3))
