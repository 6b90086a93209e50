import jax
import jax.numpy as jnp
import numpy as np
import pytest

import implicit_norms as inorm
from implicit_norms import theory
from tests.solutions.margin_oracle import definite
from tests.theory.reference import (
    COVARIANCE,
    KNOWN,
    PRIOR,
    D,
    P,
    assert_mean,
    limit,
    matrix_limit,
    slope,
)

S = np.repeat([1.0, 20.0], 300) / 10.5


@pytest.mark.parametrize(
    ("power", "variance", "isotropic", "misaligned"),
    [(0, 2.34787, 0.212959, 1.173936), (0.5, 1.29381, 0.275528, 0.646903), (1, 1, 0.5, 0.5)],
)
def test_two_point_spectrum(power, variance, isotropic, misaligned):
    for t, bias in [(np.ones(600), isotropic), (1 / S, misaligned)]:
        found = theory.asymptotic_risk(
            300, S**-power, covariance=S, prior=t / 600, noise_variance=1
        )
        np.testing.assert_allclose(found[:2], [bias, variance], rtol=1e-5)


@pytest.mark.parametrize("n", [120, 600], ids=["wide", "tall"])
def test_matches_simulation_without_commuting_and_with_misspecification(n):
    d, rng = 300, np.random.default_rng(0)
    metric, covariance, prior = definite(1, d), definite(2, d), definite(3, d) / d
    rows, teachers = np.linalg.cholesky(covariance), np.linalg.cholesky(prior)
    lift, risks = np.linalg.cholesky(metric), []
    for _ in range(60):
        X, teacher = rng.normal(size=(n, d)) @ rows.T, teachers @ rng.normal(size=d)
        # A quadratic term of variance 1/2, which is uncorrelated with x.
        quadratic = (np.sum(X**2, 1) - np.trace(covariance)) / np.sqrt(4 * np.sum(covariance**2))
        y, F = X @ teacher + quadratic + rng.normal(size=n), X @ lift
        u = F.T @ np.linalg.solve(F @ F.T, y) if n < d else np.linalg.solve(F.T @ F, y @ F)
        error = lift @ u - teacher
        risks.append(error @ covariance @ error + 0.5)
    known = {"covariance": covariance, "prior": prior, "noise_variance": 1.0}
    assert_mean(risks, theory.asymptotic_risk(n, metric, misspecification=0.5, **known).total)


@pytest.mark.parametrize("spectrum", ["geometric", "two-point"])
def test_eight_decades_and_extreme_ratios_in_float32(spectrum):
    d = 2002
    s = np.logspace(-8, 0, d) if spectrum == "geometric" else np.repeat([1e-8, 1], d // 2)
    counts = d / np.array([1.001, 1.1, 2, 30, 1000])
    risk = lambda n: theory.asymptotic_risk(n, covariance=s, prior=1.0, noise_variance=1.0)[:2]
    found = np.transpose(jax.jit(jax.vmap(risk))(counts))
    np.testing.assert_allclose(found, [limit(n, s, s) for n in counts], rtol=2e-3)


def test_at_and_below_the_interpolation_threshold():
    def risk(n, noise_variance, **known):
        return theory.asymptotic_risk(n, noise_variance=noise_variance, prior=1 / 600, **known)

    np.testing.assert_allclose(risk(800, 2.0, covariance=S), [0, 6, 6], rtol=1e-6)
    np.testing.assert_array_equal(risk(600, 2.0, covariance=S), [0, np.inf, np.inf])
    np.testing.assert_array_equal(risk(600, 0.0, covariance=S), [0, 0, 0])
    # A P of rank 300 is least squares on those features, and the rest act as noise.
    found = risk(400, 2.0, covariance=S, preconditioner=1.0 * (S > 1))
    np.testing.assert_allclose(found[:2], [4 * S[0] / 2, 6], rtol=1e-5)
    slopes = jax.grad(lambda n: risk(n, 2.0, covariance=S).total)(800.0)
    assert float(slopes) == pytest.approx(-2 * 600 / 200**2)


def test_matrices_that_do_not_commute():
    expected = matrix_limit(6, P, COVARIANCE, PRIOR) * [1, 2]
    np.testing.assert_allclose(theory.asymptotic_risk(6, P, **KNOWN)[:2], expected, rtol=1e-4)


@pytest.mark.slow
def test_low_rank_forms_are_never_made_dense():
    d, rng = 400, np.random.default_rng(0)
    s, teacher, U = rng.uniform(0.1, 3, d), rng.normal(size=d), rng.normal(size=(d, 3))
    pool = rng.normal(size=(40, d))

    def risk(s, U, pool, teacher):
        known = {"covariance": inorm.LowRank(U, base=s), "teacher": teacher, "noise_variance": 1.0}
        return theory.asymptotic_risk(100, inorm.inverse_covariance(pool, damping=0.1), **known)

    metric = np.linalg.inv(pool.T @ pool / 40 + 0.1 * np.eye(d))
    expected = matrix_limit(100, metric, np.diag(s) + U @ U.T, np.outer(teacher, teacher))
    np.testing.assert_allclose(jax.jit(risk)(s, U, pool, teacher)[:2], expected, rtol=1e-3)
    assert "400,400]" not in str(jax.make_jaxpr(risk)(s, U, pool, teacher))
    with pytest.raises(ValueError, match="rank n or less"):
        metric = inorm.inverse_covariance(pool, pseudo=True)
        theory.asymptotic_risk(100, metric, covariance=s, prior=1.0, noise_variance=1.0)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["diagonal", "dense", "low rank"])
def test_implicit_derivatives_match_finite_differences(x64, form):
    d = 300 if form == "low rank" else D
    U = np.random.default_rng(0).normal(size=(2, d, 2))

    def moved(t):
        # At t = 0 every eigenvalue of ΣP is the same, or all but two.
        if form == "dense":
            return np.eye(d) + t * P, np.eye(d) + t * COVARIANCE, PRIOR + t * P
        return 1 + t * U[0, :, 0], 1 + t * U[0, :, 1], U[1, :, 0] ** 2 + t

    def ours(t):
        metric, covariance, prior = moved(t)
        if form == "low rank":
            metric = inorm.LowRank(U[0] + t * U[1], base=metric)
        known = {"covariance": covariance, "prior": prior, "noise_variance": 1.0}
        return theory.asymptotic_risk(d / 3 + t, metric, **known).total

    def reference(t):
        metric, *known = (x if x.ndim == 2 else np.diag(x) for x in moved(t))
        if form == "low rank":
            metric = metric + (U[0] + t * U[1]) @ (U[0] + t * U[1]).T
        return matrix_limit(d / 3 + t, metric, *known).sum()

    assert float(jax.jit(jax.grad(ours))(0.0)) == pytest.approx(slope(reference, 1e-5), rel=1e-5)


def test_bad_input_is_named_or_flagged():
    known = {"covariance": S, "prior": 1.0, "noise_variance": 1.0}
    with pytest.raises(ValueError, match="n must be positive"):
        theory.asymptotic_risk(0, **known)
    with pytest.raises(ValueError, match="what d is"):
        theory.asymptotic_risk(5, **(known | {"covariance": 1.0}))
    with pytest.raises(ValueError, match="size 3"):
        theory.asymptotic_risk(5, np.ones(3), **known)
    lanes = jax.vmap(lambda n, p: theory.asymptotic_risk(n, p, **known).total)
    found = lanes(jnp.array([300.0, -1.0, 300.0]), jnp.array([1.0, 1.0, -1.0]))
    assert np.isnan(found).tolist() == [False, True, True]
