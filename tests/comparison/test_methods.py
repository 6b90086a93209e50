import numpy as np
import pytest
from scipy import stats
from scipy.optimize import linprog
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeCV
from sklearn.model_selection import RepeatedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KernelCenterer, StandardScaler

from implicit_norms.comparison import methods
from implicit_norms.comparison.cross_validation import Comparison, cross_validate
from implicit_norms.comparison.methods import ADAPTIVE_STEPS, Fold, Task
from implicit_norms.diagnostics import families
from implicit_norms.estimators.ntk_features import kernel
from implicit_norms.theory.on_host import RIDGES, STEPS

RNG = np.random.default_rng(0)
X, UNLABELED = RNG.normal(size=(2, 24, 30)) * np.geomspace(0.1, 10, 30) + 5
Y = X[:, -3:].sum(1, keepdims=True) + RNG.normal(size=(24, 1))


def test_scores_equal_scikit_learns_fold_by_fold():
    gappy = np.where(np.random.default_rng(1).random(X.shape) < 0.05, np.nan, X)
    result = cross_validate(Task(gappy, Y, False), 3, 2, 0)
    for split, (train, test) in enumerate(
        RepeatedKFold(n_splits=3, n_repeats=2, random_state=0).split(X)
    ):
        alpha = float(result.settings["ridge"][split].removeprefix("alpha="))
        for name, model in {"ridge": Ridge(alpha), "minimum norm": LinearRegression()}.items():
            fitted = make_pipeline(SimpleImputer(), StandardScaler(), model).fit(
                gappy[train], Y[train, 0]
            )
            expected = np.mean((fitted.predict(gappy[test]) - Y[test, 0]) ** 2)
            assert result.scores[name][split] == pytest.approx(expected, 1e-6)
    assert result.difference("covariance norm", "minimum norm").verdict == "no real difference"
    paired = result.scores["Adam"] - result.scores["ridge"]
    interval = stats.t.interval(
        0.95, 5, paired.mean(), np.sqrt((1 / 6 + 8 / 16) * paired.var(ddof=1))
    )
    np.testing.assert_allclose(result.difference("Adam", "ridge")[1:], interval, atol=1e-3)


@pytest.mark.parametrize("in_each_fold", [1, 2])
def test_folds_that_tie_give_no_more_certainty_than_their_rows(in_each_fold):
    wrong = 1.0 * (np.arange(345)[None] % 69 < in_each_fold)
    rows = {"a": wrong, "b": 0 * wrong, "c": np.roll(wrong, 9), "no features": 1 - wrong}
    scores = {name: errors.reshape(5, 69).mean(1) for name, errors in rows.items()}
    result = Comparison(scores, {}, 5, "b", None, None, rows, True)
    is_real = stats.binomtest(0, 5 * in_each_fold).pvalue < 0.05
    assert result.difference("a", "b").verdict == ("worse" if is_real else "no real difference")
    assert result.difference("a", "c").low < -0.01 and result.difference("a", "c").high > 0.01


def test_findings_say_when_ridge_wins_and_projection_does_not_help():
    levels = {"ridge": 1, "Adam": 2, "Adam + span": 3, "minimum norm": 4, "no features": 9}
    scores = {name: level + np.roll([-0.1, 0, 0.1] * 2, level) for name, level in levels.items()}
    rows = {name: errors.reshape(2, 3).repeat(10, 1) for name, errors in scores.items()}
    assert Comparison(scores, {}, 3, "ridge", None, None, rows, False).findings() == [
        "Lowest error: ridge, at 1.",
        "Every other method is clearly worse.",
        "Ridge against the minimum norm: better (1 against 4).",
        "Adam with projection against Adam without: worse (3 against 2).",
    ]


def test_ridge_is_tuned_as_by_ridge_cv():
    noisy = Y + 15 * np.random.default_rng(1).normal(size=Y.shape)
    model, _ = Fold(Task(X, noisy, False), np.arange(18)).fit("ridge")
    # The penalty is a multiple of the mean of the n - 1 eigenvalues, whose sum is n d.
    pipeline = make_pipeline(StandardScaler(), RidgeCV(RIDGES * 18 * 30 / 17))
    np.testing.assert_allclose(model(X), pipeline.fit(X[:18], noisy[:18]).predict(X).reshape(-1, 1))


def test_the_l1_norm_is_that_of_a_linear_program():
    model, _ = Fold(Task(X, Y, False), np.arange(16)).fit("minimum l1 norm")
    A = StandardScaler().fit_transform(X[:16])
    best = linprog(np.ones(60), A_eq=np.hstack([A, -A]), b_eq=Y[:16, 0] - Y[:16].mean())
    np.testing.assert_allclose(model.weights[:, 0], best.x[:30] - best.x[30:], atol=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
def test_the_probe_leaves_columns_unscaled_where_that_is_better(classes):
    rng = np.random.default_rng(0)
    labels = np.arange(330) % classes
    rows = 0.01 * rng.normal(size=(330, 200))
    rows[:, :classes] += rng.normal(size=(330, classes)) + 4 * np.eye(classes)[labels]
    signs = 2 * np.eye(classes)[labels][:, classes == 2 :] - 1
    model, setting = Fold(Task(rows, signs, True), np.arange(30)).fit("logistic regression")
    baseline = LogisticRegression().fit(rows[:30], labels[:30]).score(rows[30:], labels[30:])
    assert setting.endswith("unscaled")
    assert np.mean(families.class_numbers(model(rows[30:])) == labels[30:]) > baseline - 0.02


def test_ntk_ridge_is_kernel_ridge():
    model, setting = Fold(Task(X, Y, False, features="ntk"), np.arange(16)).fit("ridge")
    A = StandardScaler().fit(X[:16]).transform(X)
    K = kernel(A, A[:16])
    K, mean = KernelCenterer().fit(K[:16]).transform(K), Y[:16].mean()
    ridge = KernelRidge(float(setting.removeprefix("alpha=")), kernel="precomputed")
    np.testing.assert_allclose(model(X), ridge.fit(K[:16], Y[:16] - mean).predict(K) + mean, 1e-6)


@pytest.mark.parametrize("features", ["raw", "ntk"])
def test_held_out_rows_change_nothing_that_is_fitted(features):
    other, rows = np.vstack([X[:16], 100 * X[16:]]), np.arange(16)
    task = Task(X, Y, False, UNLABELED, features)
    first = Fold(task, rows)
    second = Fold(Task(other, np.vstack([Y[:16], -Y[16:]]), False, UNLABELED, features), rows)
    for name in task.methods:
        np.testing.assert_array_equal(first.fit(name)[0](X), second.fit(name)[0](X))


def test_norms_and_stopping_against_their_definitions():
    estimators = families.Families(X[:8], Y[:8], UNLABELED, intercept=False)
    values, vectors = np.linalg.eigh(X[:8].T @ X[:8] + UNLABELED.T @ UNLABELED)
    for (power, damping), W in zip(
        families.NORMS, estimators.family("covariance norm").weights, strict=True
    ):
        P = vectors * (values + damping * values.mean()) ** -power @ vectors.T
        np.testing.assert_allclose(
            W, P @ X[:8].T @ np.linalg.solve(X[:8] @ P @ X[:8].T, Y[:8]), atol=1e-9
        )
    w = np.zeros((30, 1))
    for _ in range(int(STEPS[8])):
        w -= 0.5 / np.linalg.norm(X[:8], 2) ** 2 * X[:8].T @ (X[:8] @ w - Y[:8])
    np.testing.assert_allclose(estimators.family("early stopping").weights[8], w, atol=1e-9)


def test_an_svd_that_does_not_converge_is_taken_another_way(monkeypatch):
    def fail(*_, **__):
        raise np.linalg.LinAlgError("SVD did not converge")

    expected = np.linalg.pinv(X) @ Y
    monkeypatch.setattr(np.linalg, "svd", fail)
    np.testing.assert_allclose(
        families.Families(X, Y, None, False).min_norm().weights, expected, 1e-8
    )


def test_adagrad_and_its_projection_equal_the_plain_loop():
    fold = Fold(Task(X, Y, False), np.arange(16))
    A, b = StandardScaler().fit_transform(X[:16]), StandardScaler().fit_transform(Y[:16])
    for name, after in (("Adagrad", np.eye(30)), ("Adagrad + span", np.linalg.pinv(A, 1e-10) @ A)):
        w = squares = np.zeros((30, 1))
        for _ in range(ADAPTIVE_STEPS):
            gradient = A.T @ (A @ w - b)
            squares = squares + gradient**2
            w = after @ (w - 0.1 / np.sqrt(30) * gradient / np.sqrt(squares))
        np.testing.assert_allclose(fold.family(name).weights[2] / Y[:16].std(), w, atol=1e-4)


def test_the_kernel_of_saved_models_is_the_arc_cosine_ntk():
    a, b = X[:3], X[3:7]
    inner = a @ b.T / 30 + 1
    lengths = np.sqrt(np.outer(np.mean(a**2, 1) + 1, np.mean(b**2, 1) + 1))
    angle = np.arccos(inner / lengths)
    slope = (np.pi - angle) / (2 * np.pi)
    expected = lengths * np.sin(angle) / (2 * np.pi) + 2 * slope * inner + 1
    np.testing.assert_allclose(kernel(a, b), expected, rtol=1e-9)


def test_a_kernel_too_smooth_to_interpolate_is_noticed():
    close = np.r_[np.linspace(0, 1e-6, 10), 1, 2][:, None]
    assert methods.lost_directions(Task(close, close, False, features="ntk")) > 0
    twice = np.repeat(np.arange(6.0), 2)[:, None]
    assert methods.lost_directions(Task(twice, twice, False, features="ntk")) == 0
