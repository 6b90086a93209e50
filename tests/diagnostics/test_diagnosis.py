import numpy as np
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO
from scipy import sparse, stats
from scipy.optimize import nnls
from sklearn.cross_decomposition import PLSRegression
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC

import implicit_norms as inorm
from implicit_norms.diagnostics.families import Families
from implicit_norms.diagnostics.findings import paired_interval


def degrees(u, v):
    return np.degrees(np.arccos(u @ v / np.linalg.norm(u) / np.linalg.norm(v)))


@pytest.mark.slow
def test_an_interpolant_with_noise_outside_the_span():
    rng = np.random.default_rng(0)
    X, held, teacher = rng.normal(size=(12, 30)), rng.normal(size=(200, 30)), rng.normal(size=30)
    y, targets = X @ teacher, held @ teacher
    plain = np.linalg.pinv(X) @ y
    outside = (np.eye(30) - np.linalg.pinv(X) @ X) @ rng.normal(size=30) * 3
    w = plain + outside
    found = inorm.diagnose(w, X, y, validation=(held, targets), norms=())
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

    perfect = inorm.diagnose(teacher, X, y, validation=(held, targets), unlabeled=held, norms=())
    assert "Nothing clearly beats w" in str(perfect) and "span hurts" in str(perfect)
    assert "covariance norm" in perfect.scores
    assert "no real difference" in str(
        inorm.diagnose(plain, X, y, validation=(held, targets), norms=())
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


@pytest.mark.slow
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
    relative = Families(X[:15], signs, None, False).margin(relative=True).weights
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


@pytest.mark.slow
def test_rounding_adds_no_direction_to_the_span():
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(5, 300)) * np.geomspace(1, 1e3, 300)
    X, w = np.float32(rng.normal(size=(200, 5))) @ np.float32(basis), rng.normal(size=300)
    expected = np.linalg.norm(w - np.linalg.pinv(basis) @ basis @ w) / np.linalg.norm(w)
    np.testing.assert_allclose(inorm.diagnose(w, X, X @ w).outside_span, expected, rtol=1e-5)


def test_a_column_below_the_rounding_of_the_others_is_reported():
    X = np.array([[1e17, 1, 0], [0, 1, 0], [0, 1, 1000]])
    with pytest.warns(inorm.PrecisionWarning, match="loses 1 of its directions"):
        inorm.diagnose(np.zeros(3), X, X.sum(1))


ROWS = np.random.default_rng(0).normal(size=(60, 30))
WORDS = np.array(["low", "mid", "top"])[np.digitize(ROWS[:, 0] + ROWS[:, 1], [0, 1])]


@pytest.mark.parametrize("shift", [0, 1, 100])
def test_a_hard_svc_reads_zero_degrees_wherever_the_rows_lie(shift):
    y = np.where(WORDS == "low", "no", "yes")
    # libsvm keeps its kernel in float32, so it gets the rows near the origin.
    svc = SVC(kernel="linear", C=1e9, tol=1e-9).fit(ROWS[:20], y[:20])
    w, b, X = svc.coef_, svc.intercept_ - shift * svc.coef_.sum(), ROWS + shift
    found = inorm.diagnose(w, X[:20], y[:20], "logistic", (X[20:], y[20:]), intercept=b)
    assert found.fits and found.angle < 1e-3 and found.outside_span < 1e-9
    assert found.scores["w"].error == pytest.approx(1 - svc.score(ROWS[20:], y[20:]))
    assert found.scores["maximum margin"].error == found.scores["w"].error
    assert inorm.diagnose(svc, ROWS[:20], y[:20]).angle < 1e-3


def test_a_fitted_regression_brings_its_intercept():
    frame, y = pd.DataFrame(ROWS[:20] + 5).add_prefix("x"), ROWS[20:40, 0] + 9
    model = LinearRegression().fit(frame, y)
    found = inorm.diagnose(model, frame, y)
    assert found.fits and found.angle < 1e-6 and found.condition_number == pytest.approx(1)
    for other, X, message in (
        (model, frame.rename(columns={"x0": "z"}), "lacks .'x0'"),
        (make_pipeline(model), frame, "last step"),
        (SVC(kernel="linear").fit(frame, WORDS[:20]), frame, "pair of classes"),
    ):
        with pytest.raises(ValueError, match=message):
            inorm.diagnose(other, X, y)


@pytest.mark.slow
def test_the_profile_is_shown_and_names_a_sparse_interpolant():
    w = np.eye(30)[3] - np.eye(30)[7]
    found = inorm.diagnose(w, ROWS[:20] + 5, ROWS[:20] @ w + 2, intercept=2.0)
    shortest = LinearRegression().fit(ROWS[:20], ROWS[:20] @ w).coef_
    assert found.profile["l1"] == pytest.approx(1)
    assert found.profile["l2"] == pytest.approx(np.linalg.norm(shortest) / 2**0.5)
    assert "l1 1.000" in str(found) and "it is l1" in found._repr_html_()


@pytest.mark.slow
def test_three_classes_against_crammer_and_singer():
    X, y = ROWS[:20], WORDS[:20]
    hard = LinearSVC(multi_class="crammer_singer", C=1e6, fit_intercept=False, tol=1e-9).fit(X, y)
    norms = [inorm.schatten_norm(2)]
    found = inorm.diagnose(hard, X, y, validation=(ROWS[20:], WORDS[20:]), norms=norms)
    assert found.fits and found.angle < 1e-3 and found.profile["frobenius"] == pytest.approx(1)
    assert found.scores["w"].error == pytest.approx(1 - hard.score(ROWS[20:], WORDS[20:]))
    assert inorm.diagnose(hard.coef_.T + X[0, :, None], X, y, "softmax").angle < 1e-3
    soft = inorm.diagnose(LogisticRegression().fit(X, y), X, y, norms=norms)
    assert soft.fits and soft.angle > 1 and 0 < soft.profile["frobenius"] < 0.99


def test_columns_are_matched_by_name_in_every_table():
    frame, w = pd.DataFrame(ROWS).add_prefix("x"), ROWS[-1]
    X, held, y = frame[:20], frame.iloc[20:, ::-1], ROWS @ w
    expected = inorm.diagnose(w, ROWS[:20], y[:20], None, (ROWS[20:], y[20:]), unlabeled=ROWS[20:])
    for given in (w, pd.Series(w, frame.columns)[::-1]):
        found = inorm.diagnose(given, X, y[:20], None, (held, y[20:]), unlabeled=held)
        assert found.scores["w"].error < 1e-20
        for name, score in expected.scores.items():
            assert found.scores[name].error == pytest.approx(score.error)
    assert inorm.diagnose(LinearRegression().fit(X, y[:20]), X.iloc[:, ::-1], y[:20]).fits
    with pytest.raises(ValueError, match="leaves"):
        inorm.diagnose({"a": w}, {"a": ROWS}, y, validation=({"b": ROWS}, y))


def test_a_foreign_model_is_held_to_its_own_predictions():
    X, y = ROWS + 3, np.exp(ROWS[:, 0])
    model = PLSRegression(5).fit(X[:20], y[:20])
    found = inorm.diagnose(model, X[:20], y[:20], validation=(X[20:], y[20:]))
    assert found.scores["w"].error == pytest.approx(np.mean((model.predict(X[20:]) - y[20:]) ** 2))
    with pytest.raises(ValueError, match="link function"):
        inorm.diagnose(PoissonRegressor().fit(ROWS, y), ROWS, y)


def test_a_sparse_matrix_of_jax_is_its_dense_one():
    X = BCOO((np.ones((3, 1), np.float32), np.arange(3).reshape(3, 1, 1)), shape=(3, 3))
    assert inorm.diagnose([1.0, 2, 3], X, [1.0, 2, 0]).residual == pytest.approx(3 / 2**0.5)


def test_a_networks_weights_are_told_what_to_call():
    layers = [{"kernel": np.ones((30, 4)), "bias": np.ones(4)}, {"kernel": np.ones((4, 1))}]
    with pytest.raises(ValueError, match="ntk.empirical_features"):
        inorm.diagnose(layers, ROWS, ROWS[:, 0])


@pytest.mark.parametrize("rows", [5, 12, 344])
def test_no_verdict_on_classes_goes_beyond_an_exact_paired_test(rows):
    for losses, wins in [(5, 0), (4, 1), (6, 0), (9, 2), (10, 2), (40, 20)]:
        if losses + wins <= rows:
            differences = np.repeat([1.0, -1, 0], [losses, wins, rows - losses - wins])
            low, high = paired_interval(np.tile(differences, (3, 1)), True)
            assert (low > 0) == (stats.binomtest(losses, losses + wins).pvalue < 0.05)
            assert low < differences.mean() < high


@pytest.mark.slow
def test_the_layout_decides_which_way_a_square_matrix_is_read():
    W = np.roll(np.eye(3), 1, axis=1)  # row i has the class i + 1
    X, y = np.eye(3), [1, 2, 0]
    for w, layout in ((W, "jax"), (W.T, "torch"), ({"weight": W.T}, "torch")):
        assert inorm.diagnose(w, X, y, "softmax", norms=(), layout=layout).fits
    assert not inorm.diagnose(W.T, X, y, "softmax", norms=()).fits
