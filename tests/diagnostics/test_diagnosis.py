import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.optimize import nnls

import implicit_norms as inorm
from implicit_norms.diagnostics.families import Families


def degrees(u, v):
    return np.degrees(np.arccos(u @ v / np.linalg.norm(u) / np.linalg.norm(v)))


def test_an_interpolant_with_noise_outside_the_span():
    rng = np.random.default_rng(0)
    X, held, teacher = rng.normal(size=(12, 30)), rng.normal(size=(200, 30)), rng.normal(size=30)
    y, targets = X @ teacher, held @ teacher
    plain = np.linalg.pinv(X) @ y
    outside = (np.eye(30) - np.linalg.pinv(X) @ X) @ rng.normal(size=30) * 3
    w = plain + outside
    found = inorm.diagnose(w, X, y, validation=(held, targets))
    assert found.fits
    assert found.outside_span == pytest.approx(np.linalg.norm(outside) / np.linalg.norm(w), 1e-4)
    assert found.angle == pytest.approx(degrees(w, plain), 1e-4)
    P = np.asarray(found.preconditioner.apply(np.eye(30)), float)
    assert found.condition_number == pytest.approx(np.linalg.cond(P), 1e-3)
    np.testing.assert_allclose(P @ X.T @ np.linalg.solve(X @ P @ X.T, y), w, atol=1e-3)
    for name, weights in {"w": w, "w, projected": plain, "minimum norm": plain}.items():
        assert found.scores[name].error == pytest.approx(
            np.mean((held @ weights - targets) ** 2), 1e-4
        )
    assert "span helps" in found._repr_html_()

    perfect = inorm.diagnose(teacher, X, y, validation=(held, targets), unlabeled=held)
    assert "Nothing clearly beats w" in str(perfect) and "span hurts" in str(perfect)
    assert "covariance norm" in perfect.scores
    assert "no real difference" in str(
        inorm.diagnose(plain, X, y, validation=(held, targets))
    ).replace("\n", " ")

    tree = inorm.diagnose({"w": w[1:], "b": w[0]}, {"w": X[:, 1:], "b": X[:, 0]}, y)
    assert tree.condition_number == pytest.approx(found.condition_number, 1e-3)


def test_ridge_is_reported_as_better_when_interpolation_fits_noise():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(330, 30)), rng.normal(size=330)
    w = np.linalg.solve(X[:30], y[:30])
    scores = inorm.diagnose(w, X[:30], y[:30], validation=(X[30:], y[30:])).scores
    assert scores["ridge"].high < 0 and scores["early stopping"].high < 0


def test_float64_rows_keep_their_small_directions():
    rng = np.random.default_rng(0)
    U, V = (np.linalg.qr(rng.normal(size=(n, 12)))[0] for n in (12, 30))
    X, w = U * np.geomspace(1, 1e-8, 12) @ V.T, V @ np.geomspace(1, 1e8, 12)
    found = inorm.diagnose(w, X, U.sum(1))
    assert found.fits and found.outside_span < 1e-6 and found.angle < 1e-4
    assert found.condition_number == pytest.approx(1, abs=1e-5)


def test_a_large_mean_does_not_make_a_fit_exact():
    assert not inorm.diagnose([1000.0, 1000.0], np.eye(2), [1000.5, 999.5]).fits


def test_frames_and_sparse_matrices_are_read_as_arrays():
    frame = pd.DataFrame({"a": [2.0], "b": [False]})
    for X in (frame, sparse.csr_array([[2.0, 0.0]])):
        assert inorm.diagnose([1, 1], X, pd.Series([2])).angle == pytest.approx(45)


def test_a_separator_against_the_maximum_margin():
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(30, 5)), rng.normal(size=5)
    y = X @ w > 0
    words = np.where(y, "yes", "no")
    Z = X[:15] * np.where(y[:15], 1, -1)[:, None]
    # Lawson and Hanson's least-distance programming.
    best = Z.T @ nnls(np.vstack([Z.T, np.ones(15)]), np.eye(6)[5])[0]
    found = inorm.diagnose(w[None], X[:15], words[:15], "logistic", (X[15:], words[15:]))
    assert found.fits and found.angle == pytest.approx(degrees(w, best), 1e-3)
    assert found.scores["maximum margin"].error == np.mean((X[15:] @ best > 0) != y[15:])
    P = np.asarray(found.preconditioner.apply(np.eye(5)), float)
    assert found.condition_number == pytest.approx(np.linalg.cond(P), 1e-2)
    covariance = X[:15].T @ X[:15]
    root = np.linalg.cholesky(
        np.linalg.inv(covariance + 0.01 * np.trace(covariance) / 5 * np.eye(5))
    )
    duals = nnls(np.vstack([(Z @ root).T, np.ones(15)]), np.eye(6)[5])[0]
    signs = np.where(y[:15, None], 1.0, -1.0)
    relative = Families(X[:15], signs, None).margin(signs, (15, 5), relative=True)[0]
    expected = root @ root.T @ Z.T @ duals
    np.testing.assert_allclose(relative[:, 0], expected / np.min(Z @ expected), rtol=1e-6)
    itself = inorm.diagnose(best.astype(np.float32), X[:15], y[:15], "logistic")
    assert itself.angle < 1e-3 and itself.condition_number == pytest.approx(1, abs=1e-4)
    wrong = inorm.diagnose(-w, X[:15], y[:15], "logistic")
    assert not wrong.fits and wrong.residual == 1 and wrong.preconditioner is None


@pytest.mark.parametrize(
    "change, message",
    [
        ({"w": [np.nan, 1.0]}, "^w .*NaN"),
        ({"w": np.ones((3, 2))}, "3 outputs"),
        ({"w": np.ones((2, 2))}, "one output"),
        ({"loss": "hinge"}, "squared_hinge"),
        ({"validation": np.eye(2)}, "pair"),
        ({"validation": (np.eye(3), np.ones(3))}, "3 columns"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        inorm.diagnose(**{"w": [0.0, 1.0], "X": np.eye(2), "y": [1.0, 1.0], **change})


@pytest.mark.parametrize("dtype, size", [(np.float32, 1e7), (np.float64, 1e11)])
def test_one_huge_column_hides_no_other_direction(dtype, size):
    X = np.random.default_rng(0).normal(size=(20, 30))
    X[:, 1] = size * (1 + 0.3 * X[:, 1])
    X = np.float64(dtype(X))
    w = np.linalg.pinv(X, 1e-15) @ X[:, 2:7].sum(1)
    report = inorm.diagnose(w, dtype(X), X @ w)
    assert report.outside_span < 1e-3 and report.angle < 0.1


def test_rounding_adds_no_direction_to_the_span():
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(5, 300)) * np.geomspace(1, 1e3, 300)
    X, w = np.float32(rng.normal(size=(200, 5))) @ np.float32(basis), rng.normal(size=300)
    expected = np.linalg.norm(w - np.linalg.pinv(basis) @ basis @ w) / np.linalg.norm(w)
    np.testing.assert_allclose(inorm.diagnose(w, X, X @ w).outside_span, expected, rtol=1e-5)


def test_a_direction_that_float64_cannot_hold_is_reported():
    X = np.array([[1e12, 1, 1], [0, 1, 1], [0, 1, 1.0001]])
    with pytest.warns(inorm.PrecisionWarning, match="loses 1 of its directions"):
        inorm.diagnose(np.ones(3), X, X.sum(1))
