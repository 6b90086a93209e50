import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import brentq, minimize_scalar

import implicit_norms as inorm
from implicit_norms import theory
from tests.solutions.margin_oracle import distance
from tests.theory.reference import (
    COVARIANCE,
    PRIOR,
    TEACHER,
    D,
    N,
    P,
    X,
    estimator,
    limit,
    matrix_limit,
    risk,
    slope,
)

S = np.repeat([1.0, 20.0], 300) / 10.5


def matrix(operator):
    dense = np.asarray(operator.to_dense(D), np.float64)
    return (dense + dense.T) / 2


def test_no_preconditioner_has_less_variance_or_bias():
    parts = lambda metric: risk(X, estimator(X, metric), COVARIANCE, PRIOR, 1.0)
    best = theory.bias_optimal_preconditioner(PRIOR)
    best = [matrix(best), matrix(theory.variance_optimal_preconditioner(COVARIANCE))]
    nudges = [np.outer(v, v) for v in np.random.default_rng(9).normal(size=(20, D))]
    for index, metric in enumerate(best):
        rivals = [parts(metric + 0.05 * rival)[index] for rival in nudges]
        assert parts(metric)[index] < min(rivals)


def test_least_bias_among_preconditioners_that_commute_with_the_covariance():
    best = matrix(theory.bias_optimal_preconditioner(PRIOR, covariance=COVARIANCE))
    assert distance(best @ COVARIANCE, COVARIANCE @ best) < 1e-5
    U, rng = np.linalg.eigh(COVARIANCE)[1], np.random.default_rng(0)
    rivals = [best + U * rng.uniform(0, 0.2, D) @ U.T for _ in range(20)]
    biases = [matrix_limit(N, metric, COVARIANCE, PRIOR)[0] for metric in [best, *rivals]]
    assert np.argmin(biases) == 0


FORMS = {
    "scalar": lambda: (3.0, 3 * np.eye(D)),
    "diagonal": lambda: (np.diag(P), np.diag(np.diag(P))),
    "dense": lambda: (PRIOR, PRIOR),
    "low rank": lambda: (
        inorm.LowRank(P[:, :2], base=np.diag(P)),
        np.diag(np.diag(P)) + P[:, :2] @ P[:2],
    ),
    "matrix-free": lambda: (inorm.MatrixFree(lambda v: PRIOR.copy() @ v, D), PRIOR),
}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("form", FORMS)
def test_interpolated_preconditioners(form):
    covariance, dense = FORMS[form]()
    s, U = np.linalg.eigh(dense)
    for kind, p in [("additive", 1 / (0.3 * s + 0.7)), ("geometric", s**-0.3)]:
        found = theory.interpolated_preconditioner(covariance, 0.3, kind=kind)
        assert distance(matrix(found), U * p @ U.T) < 1e-4


def best_alpha(kind, n, s, t, noise_variance):
    def total(alpha):
        h = s / (alpha * s + 1 - alpha) if kind == "additive" else s ** (1 - alpha)
        return limit(n, h, s * t) @ [1, noise_variance]

    best = minimize_scalar(total, bounds=(0, 1), options={"xatol": 1e-12})
    return best.x, best.fun


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["additive", "geometric"])
def test_best_interpolation_for_each_noise_level(kind):
    def best(prior, noise_variance):
        known = {"covariance": S, "prior": prior / 600, "noise_variance": noise_variance}
        return theory.best_interpolation(300, kind=kind, **known)

    found = jax.jit(jax.vmap(best))(np.stack([S**0, S**0, 1 / S]), jnp.array([0.2, 0.0, 0.2]))
    alpha, total = best_alpha(kind, 300, S, 1 / 600, 0.2)
    np.testing.assert_allclose(found.value, [alpha, 0, 1], atol=1e-4)
    np.testing.assert_allclose(found.risk.total, [total, 0.212959, 0.7], rtol=1e-5)


@pytest.mark.slow
def test_best_interpolation_with_a_dense_covariance_and_its_derivative(x64):
    def ours(t):
        known = {"covariance": COVARIANCE + t * P, "prior": PRIOR, "noise_variance": 4 + t}
        best = theory.best_interpolation(N, **known)
        return jnp.stack([best.value, best.risk.total])

    def reference(t):
        s, U = np.linalg.eigh(COVARIANCE + t * P)
        return best_alpha("additive", N, s, np.diag(U.T @ PRIOR @ U), 4 + t)

    value, derivative = jax.jit(lambda t: jax.jvp(ours, (t,), (1.0,)))(0.0)
    np.testing.assert_allclose(value, reference(0), rtol=1e-6)
    np.testing.assert_allclose(derivative, slope(reference, 1e-3), rtol=1e-3)


def test_transition_exponent():
    def reference(n):
        gap = lambda r: limit(n, S, S ** (1 + r))[0] - limit(n, S**0, S ** (1 + r))[0]
        return brentq(gap, -1, 0, xtol=1e-13)

    ours = jax.jit(jax.value_and_grad(lambda n: theory.transition_exponent(n, covariance=S)))
    value, derivative = ours(500.0)
    assert (
        float(value) == pytest.approx(reference(500), abs=1e-5) and round(float(value), 3) == -0.615
    )
    assert float(derivative) == pytest.approx(slope(lambda t: reference(500 + t), 1e-3), rel=1e-3)
    assert np.isnan(ours(700.0)[0])
    with pytest.raises(ValueError, match="tie"):
        theory.transition_exponent(300, covariance=np.ones(600))


def lowest_risk(rows, prior, noise_variance):
    """Over every linear map A with X A = I: a least-squares problem in the null space of X."""
    base, null = np.linalg.pinv(rows), np.linalg.svd(rows)[2][len(rows) :].T
    moment = rows @ prior @ rows.T + noise_variance * np.eye(len(rows))
    target = null.T @ COVARIANCE @ (prior @ rows.T - base @ moment) @ np.linalg.pinv(moment, 1e-10)
    A = base + null @ np.linalg.solve(null.T @ COVARIANCE @ null, target)
    return risk(rows, A, COVARIANCE, prior, noise_variance).sum()


@pytest.mark.mostly_slow
@pytest.mark.parametrize("form", FORMS)
def test_optimal_preconditioner_has_the_lowest_possible_risk(form):
    prior, dense = FORMS[form]()
    best = theory.optimal_preconditioner(X, covariance=COVARIANCE, prior=prior, noise_variance=5.0)
    assert isinstance(best, inorm.LowRank) == (form not in ("dense", "matrix-free"))
    total = risk(X, estimator(X, matrix(best)), COVARIANCE, dense, 5.0).sum()
    assert total == pytest.approx(lowest_risk(X, dense, 5.0), rel=1e-8)


@pytest.mark.parametrize("noise_variance", [0.0, 5.0])
def test_optimal_preconditioner_for_a_teacher_is_definite(noise_variance):
    known = {"covariance": COVARIANCE, "noise_variance": noise_variance}
    best = matrix(theory.optimal_preconditioner(X, teacher=TEACHER, **known))
    prior = np.outer(TEACHER, TEACHER)
    assert np.linalg.eigvalsh(best)[0] > 1e-3 and distance(X @ best @ X.T, X @ X.T) < 1e-5
    total = risk(X, estimator(X, best), prior=prior, **known).sum()
    assert total == pytest.approx(lowest_risk(X, prior, noise_variance), abs=1e-8)


@pytest.mark.slow
def test_derivative_of_the_optimal_preconditioner(x64):
    def ours(t):
        known = {"covariance": COVARIANCE + t * P, "prior": 1 + t, "noise_variance": 2 + t}
        return theory.optimal_preconditioner(X + t * X[::-1] ** 2, **known).to_dense()

    def reference(t):
        lift = estimator(X + t * X[::-1] ** 2, np.linalg.inv(COVARIANCE + t * P))
        return (1 + t) * np.eye(D) + (2 + t) * lift @ lift.T

    assert distance(jax.jit(jax.jacfwd(ours))(0.0), slope(reference)) < 1e-6


@pytest.mark.slow
def test_derivative_with_a_low_rank_prior_inside_the_span_of_the_rows(x64):
    factor = lambda t: X[:1].T + t * TEACHER[:, None]

    def ours(t):
        known = {"covariance": 1.0, "prior": inorm.LowRank(factor(t)), "noise_variance": 2.0}
        return theory.optimal_preconditioner(X, **known).to_dense()

    assert distance(jax.jit(jax.jacfwd(ours))(0.0), slope(lambda t: factor(t) @ factor(t).T)) < 1e-6


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="between 0 and 1"):
        theory.interpolated_preconditioner(S, 1.5)
    with pytest.raises(ValueError, match="geometric"):
        theory.interpolated_preconditioner(S, 0.5, kind="geometrik")
    with pytest.raises(ValueError, match="singular"):
        theory.optimal_preconditioner(X, covariance=np.arange(D), prior=1.0, noise_variance=1.0)


@pytest.mark.parametrize("form", ["dense", "low rank"])
def test_one_huge_variance_does_not_hide_the_others(form):
    units, factors = np.where(np.arange(D) == 3, 1e4, 1), X[:2].T * [1e4, 1]
    matrix = COVARIANCE * np.outer(units, units)
    if form == "low rank":
        matrix = np.eye(D) + factors @ factors.T
    s = np.linalg.eigvalsh(matrix)
    expected = brentq(
        lambda r: limit(N, s, s ** (1 + r))[0] - limit(N, s**0, s ** (1 + r))[0], -1, 0
    )
    covariance = matrix if form == "dense" else inorm.LowRank(factors)
    assert theory.transition_exponent(N, covariance=covariance) == pytest.approx(expected, rel=1e-3)
