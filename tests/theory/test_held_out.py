import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms import theory
from tests.oracles import (
    assert_derivatives,
    definite,
    dense_power,
    gaussian,
    relative_error,
    with_spectrum,
)

WIDE, TALL = gaussian(0, 9, 14), gaussian(1, 14, 5)
# The last column singles out one row, so that the other rows do not span it.
LONE = np.column_stack([TALL[:, :4], np.eye(14)[3]])
ROWS = {
    "wide": WIDE,
    "repeated": WIDE[[0, 1, 2, 3, 4, 5, 6, 0, 1]],
    "graded": with_spectrum(0, 9, 14, np.geomspace(1, 1e-5, 9)),
    "tall": TALL,
    "lone": LONE,
    "collinear": TALL[:, [0, 1, 2, 3, 0]],
}
RIDGES, STEPS = np.array([0, 1e-6, 0.03, 10]), np.array([0, 1, 2, 7, 8, 15, 16, 17, 60, 1001])


def refitted(fit, X, Y, P, intercept):
    """Each row's residual, for weights that `fit` finds from the others in P's coordinates."""
    X, residuals = X @ dense_power(P, 0.5), []
    for i in range(len(X)):
        A, B = np.delete(X, i, 0), np.delete(Y, i, 0)
        centre, level = intercept * A.mean(0), intercept * B.mean(0)
        residuals.append(Y[i] - level - (X[i] - centre) @ fit(A - centre, B - level, len(X)))
    return np.array(residuals)


def ridge(penalty):
    def fit(A, B, n):
        stacked = np.vstack([A, np.sqrt(n * penalty) * np.eye(A.shape[1])])
        return np.linalg.pinv(stacked, 1e-11)[:, : len(A)] @ B

    return fit


def descent(rate, steps):
    def fit(A, B, n):
        W = np.zeros(A.shape[1:] + B.shape[1:])
        for _ in range(steps):
            W -= rate * A.T @ (A @ W - B) / n
        return W

    return fit


@pytest.mark.mostly_slow
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("name", ROWS)
def test_ridge_and_the_interpolant_equal_refitting(x64, name, intercept):
    X = ROWS[name]
    Y, scales = gaussian(2, len(X), 2) + 3, np.linspace(0.5, 2, X.shape[1])
    found = theory.leave_one_out(X, Y, scales, ridge=RIDGES, intercept=intercept)
    for index, penalty in enumerate(RIDGES):
        expected = refitted(ridge(penalty), X, Y, np.diag(scales), intercept)
        errors = np.sum(expected**2, axis=1)
        assert relative_error(found.residuals[index], expected) < 1e-8
        assert found.risk[index] == pytest.approx(errors.mean(), 1e-8)
        assert found.standard_error[index] == pytest.approx(errors.std(ddof=1) / len(X) ** 0.5)


@pytest.mark.parametrize("name, intercept", [("repeated", False), ("lone", True)])
def test_early_stopping_equals_refitting_at_any_stable_rate(x64, name, intercept):
    X = ROWS[name]
    y, P = gaussian(2, len(X)), definite(3, X.shape[1])
    centred = X - intercept * X.mean(0)
    rates = np.array([1e-3, 1, 1.99]) * len(X) / np.linalg.eigvalsh(centred @ P @ centred.T)[-1]
    found = theory.leave_one_out(
        X, y, P, learning_rate=rates[:, None], steps=STEPS, intercept=intercept
    )
    for i, j in np.ndindex(found.risk.shape):
        expected = refitted(descent(rates[i], STEPS[j]), X, y, P, intercept)
        assert relative_error(found.residuals[i, j], expected) < 1e-9


def test_float32_with_traced_steps_and_a_bad_lane():
    y, steps = gaussian(2, 9), np.array([*STEPS, 1e9, -1])

    def residuals(steps):
        return theory.leave_one_out(WIDE, y, learning_rate=0.1, steps=steps).residuals

    *found, limit, bad = jax.jit(jax.vmap(residuals))(steps)
    for count, actual in zip(STEPS, found, strict=True):
        assert relative_error(actual, refitted(descent(0.1, count), WIDE, y, np.eye(14), 0)) < 1e-4
    assert relative_error(limit, refitted(ridge(0), WIDE, y, np.eye(14), 0)) < 1e-4
    assert limit.dtype == np.float32 and np.isnan(bad).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "X, options",
    [
        (np.eye(9, 14), lambda size: {"ridge": jnp.array([0, 1]) * size, "intercept": True}),
        (TALL, lambda size: {"ridge": jnp.array([0, 1]) * size}),
        (LONE, lambda size: {"learning_rate": size, "steps": [3, 40], "intercept": True}),
        (ROWS["repeated"], lambda size: {"ridge": size}),
    ],
)
def test_derivatives_even_at_repeated_eigenvalues(x64, X, options):
    def residuals(X, y, logs, size):
        return theory.leave_one_out(X, y, jnp.exp(logs), **options(size)).residuals

    assert_derivatives(residuals, X, gaussian(2, len(X)), np.zeros(X.shape[1]), 0.2)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"ridge": -1}, "ridge must be"),
        ({"ridge": []}, "empty"),
        ({"steps": 3}, "both learning_rate and steps"),
        ({"steps": 1.5, "learning_rate": 1}, "whole"),
        ({"steps": 1, "learning_rate": 0}, "positive"),
        ({"steps": 1, "learning_rate": 1, "ridge": 1}, "not both"),
        ({"X": WIDE[:1], "y": [1.0]}, "two rows"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        theory.leave_one_out(**{"X": WIDE, "y": np.ones(9), **change})


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, helps", [({}, True), ({"form": "low_rank", "rank": 1, "ridge": 0.1}, False)]
)
def test_a_learned_preconditioner_is_chosen_on_held_out_rows(options, helps):
    X = gaussian(0, 540, 60)
    y = X[:, :3].sum(1) + 0.3 * gaussian(1, 540)
    arguments = dict(steps=60, objective="leave_one_out", y=y[:40], **options)
    learned = theory.learn_preconditioner(
        X[:40], optax.adam(0.1), validation=(X[40:], y[40:]), **arguments
    )
    P, history = learned
    penalty = options.get("ridge", 0)
    error = np.mean((X[40:] @ inorm.ridge_solution(X[:40], y[:40], penalty, P) - y[40:]) ** 2)
    assert error == pytest.approx(float(learned.held_out.min()), 1e-3)
    assert history[-1] < learned.held_out[-1] / 2  # the estimate has become optimistic
    if not helps:  # a free direction only fits the noise, so the start is kept
        assert learned.held_out.argmin() == 0 and history[-1] < history[0] / 10
        return
    assert error < learned.held_out[0] / 2
    alone = theory.learn_preconditioner(X[:40], optax.adam(0.1), **arguments)
    assert alone.held_out.min() < alone.held_out[0]
