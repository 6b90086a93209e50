import jax
import numpy as np
import optax
import pytest

from implicit_norms import theory
from tests.theory.reference import COVARIANCE, KNOWN, PRIOR, TEACHER, D, N, X, estimator, risk

ADAM = optax.adam(0.03)


def learned_matrix(learned):
    matrix = np.asarray(learned.preconditioner.to_dense(), np.float64)
    assert np.linalg.eigvalsh(matrix)[0] > 0
    return matrix


def optimum():
    G = X @ np.linalg.solve(COVARIANCE, X.T)
    H = np.linalg.inv(X @ PRIOR @ X.T + 2 * np.eye(N))
    bayes = np.trace(COVARIANCE @ (PRIOR - PRIOR @ X.T @ H @ X @ PRIOR))
    return bayes + 4 * np.trace(np.linalg.solve(G, H))


@pytest.mark.parametrize("optimizer", [ADAM, optax.lbfgs()], ids=["adam", "lbfgs"])
def test_the_full_matrix_learner_reaches_the_closed_form(optimizer):
    learned = theory.learn_preconditioner(X, optimizer, steps=500, form="full", **KNOWN)
    total = risk(X, estimator(X, learned_matrix(learned)), **KNOWN).sum()
    assert total == pytest.approx(optimum(), rel=1e-5)
    assert learned.history.shape == (501,)
    start = risk(X, np.linalg.pinv(X), **KNOWN).sum()
    assert float(learned.history[0]) == pytest.approx(start, rel=1e-5)


def test_richer_forms_do_better():
    totals = [risk(X, np.linalg.pinv(X), **KNOWN).sum()]
    for settings in ({"form": "diagonal"}, {"form": "low_rank", "rank": 2}):
        learned = theory.learn_preconditioner(X, ADAM, steps=500, **settings, **KNOWN)
        totals.append(risk(X, estimator(X, learned_matrix(learned)), **KNOWN).sum())
        assert float(learned.history.min()) == pytest.approx(totals[-1], rel=1e-4)
    assert np.all(np.diff([*totals, optimum()]) < 0)


@pytest.mark.parametrize(("objective", "order"), [("operator", 2), ("frobenius", "fro")])
def test_norm_bounds_fall_under_noise_and_are_lowest_at_the_identity_without(objective, order):
    def bound(metric, noise_variance):
        A = estimator(X, metric)
        B = np.eye(D) - A @ X
        norm = np.linalg.norm(B.T @ COVARIANCE @ B, order)
        return TEACHER @ TEACHER * norm + noise_variance * np.trace(A.T @ COVARIANCE @ A)

    for noise in (0.0, 50.0):
        known = {"covariance": COVARIANCE, "teacher": TEACHER, "noise_variance": noise}
        learned = theory.learn_preconditioner(X, ADAM, steps=200, objective=objective, **known)
        start, end = bound(np.eye(D), noise), bound(learned_matrix(learned), noise)
        np.testing.assert_allclose([learned.history[0], learned.history.min()], [start, end], 1e-4)
        assert end < 0.99 * start if noise else end == pytest.approx(start, rel=1e-4)


def test_validation_loss_finds_the_relevant_features():
    rows = np.random.default_rng(1).normal(size=(50, D))
    teacher = TEACHER * (np.arange(D) < 3)
    data = {"y": X @ teacher, "validation": (rows, rows @ teacher)}
    learned = theory.learn_preconditioner(X, ADAM, steps=500, objective="validation", **data)
    loss = lambda metric: np.mean((rows @ (estimator(X, metric) @ X @ teacher - teacher)) ** 2) / 2
    assert float(learned.history[0]) == pytest.approx(loss(np.eye(D)), rel=1e-4)
    assert loss(learned_matrix(learned)) < 0.01 * loss(np.eye(D))


def test_duplicate_rows_and_a_wild_step_size_under_vmap():
    rows = np.r_[X[:3], X[:3]]

    def learn(rate):
        return theory.learn_preconditioner(rows, optax.sgd(rate), steps=20, **KNOWN).preconditioner

    gentle, wild = np.asarray(jax.jit(jax.vmap(learn))(np.array([0.1, 1e9])).values, np.float64)
    total = lambda p: risk(rows, estimator(rows, np.diag(p)), **KNOWN).sum()
    assert np.all(wild > 0) and max(total(gentle), total(wild)) <= total(np.ones(D)) + 1e-9
    assert total(gentle) < 0.99 * total(np.ones(D))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"form": "low_rank", **KNOWN}, "rank goes with"),
        ({"form": "dense", **KNOWN}, "Unknown form"),
        ({"objective": "validation", **KNOWN}, "takes y and validation"),
        ({"y": np.ones(N), "validation": (X, np.ones(N))}, "takes covariance"),
        ({"objective": "validation", "y": np.ones(N), "validation": (X.T, np.ones(D))}, "match"),
    ],
)
def test_bad_input_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        theory.learn_preconditioner(X, ADAM, steps=1, **settings)
