import functools

import jax
import numpy as np
import pytest

from implicit_norms.problems import synthetic
from tests.solutions.margin_oracle import degrees, oracle

KEY, ROWS = jax.random.key(0), 40_000


def draw(generator, **settings):
    return jax.jit(functools.partial(generator, **settings))(KEY)


def assert_mean(samples, expected):
    """Within five standard errors, entry by entry."""
    samples = np.asarray(samples, np.float64)
    error = samples.std(axis=0) / np.sqrt(len(samples))
    assert np.all(np.abs(samples.mean(axis=0) - np.asarray(expected)) <= 5 * error)


@pytest.mark.mostly_slow
@pytest.mark.parametrize(
    ("generator", "settings"),
    [
        (synthetic.ill_conditioned, {"d": 4, "noise": 0.5}),
        (synthetic.aligned, {"d": 4, "noise": 0.5, "misspecification": 0.7}),
        (synthetic.aligned, {"d": 4, "noise": 2.0, "spectrum": "power_law"}),
        (synthetic.rkhs, {"d": 4}),
        (synthetic.separable_mixture, {"d": 4, "separation": 1.0, "gap": 0.5}),
        (synthetic.relative_margin, {}),
    ],
)
def test_rows_follow_the_stated_population(generator, settings):
    problem = draw(generator, n=ROWS, **settings)
    X = np.asarray(problem.X)
    assert_mean(X[:, :, None] * X[:, None, :], problem.covariance.to_dense())
    if problem.loss == "squared":
        residual = np.asarray(problem.y) - X @ np.asarray(problem.teacher)
        assert_mean(residual**2, problem.noise_variance)
        assert_mean(X * residual[:, None], 0)


def test_spectra():
    np.testing.assert_allclose(synthetic.eigenvalues(6), np.repeat([20, 1], 3) / 10.5, rtol=1e-6)
    law = np.arange(1, 11) ** -2.0
    found = synthetic.eigenvalues(10, "power_law", 100.0)
    np.testing.assert_allclose(found, law / law.mean(), rtol=1e-5)


def test_teacher_follows_the_prior():
    problem = draw(synthetic.aligned, n=1, test=0, d=ROWS, alignment=-1.0)
    assert_mean(ROWS * problem.teacher**2 * problem.covariance.values, 1)


def test_ill_conditioned_population():
    problem = draw(synthetic.ill_conditioned, n=1, test=0, d=ROWS)
    assert_mean(problem.covariance.values, 101)
    assert np.linalg.norm(problem.teacher) == pytest.approx(1, rel=1e-5)


@pytest.mark.slow
def test_splits_are_disjoint_and_a_population_can_be_kept():
    make = functools.partial(
        synthetic.ill_conditioned, n=3, d=4, validation=4, unlabeled=5, test=6, noise=1.0
    )
    both = jax.jit(jax.vmap(lambda key: make(key, population_key=KEY)))(jax.random.split(KEY))
    rows = [both.X, both.validation.X, both.unlabeled, both.test.X]
    assert [x.shape[1] for x in rows] == [3, 4, 5, 6]
    assert len(np.unique(np.concatenate(rows, axis=1).reshape(-1, 4), axis=0)) == 36
    np.testing.assert_array_equal(both.teacher[0], both.teacher[1])
    np.testing.assert_allclose(both.test.y[0], both.test.X[0] @ both.teacher[0], atol=1e-4)
    signs = draw(make, loss="logistic", population_key=KEY)
    np.testing.assert_array_equal(signs.test.y, np.sign(signs.test.X @ both.teacher[0]))


def test_relative_margin_finds_the_bayes_direction_where_the_euclidean_does_not():
    problems = jax.jit(jax.vmap(synthetic.relative_margin))(jax.random.split(KEY, 100))
    angles = [
        [degrees(oracle(X, y, P), problems.teacher[0]) for P in (None, np.linalg.inv(X.T @ X))]
        for X, y in zip(np.asarray(problems.X, float), np.asarray(problems.y), strict=True)
    ]
    euclidean, relative = np.median(angles, axis=0)
    assert euclidean > 30 and relative < 2


def test_bad_settings():
    for settings, message in [
        ({"noise": -1.0}, "noise must be finite and at least 0"),
        ({"condition_number": 0.5}, "condition_number"),
        ({"spectrum": "powerlaw"}, "power_law"),
        ({"test": -1}, "test must be a whole number"),
    ]:
        with pytest.raises(ValueError, match=message):
            synthetic.aligned(KEY, n=5, d=8, **settings)
    lanes = jax.jit(jax.vmap(lambda noise: synthetic.aligned(KEY, n=5, d=8, noise=noise).y))
    assert np.isnan(lanes(np.array([1.0, -1.0]))).all(axis=1).tolist() == [False, True]
