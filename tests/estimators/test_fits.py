import functools

import jax
import numpy as np
import optax
import pytest
from scipy.optimize import linprog
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import implicit_norms as inorm
from implicit_norms.estimators import (
    MaxMarginClassifier,
    MinNormRegressor,
    NTKFeatures,
    OptaxClassifier,
    OptaxRegressor,
)
from implicit_norms.transforms.conventions import optax_factories
from tests.oracles import descend, gaussian, relative_error

X = gaussian(0, 20, 30) + 2
Y = X[:, :2] @ gaussian(1, 2, 2) + gaussian(2, 20, 2) + 7
TALL = gaussian(3, 90, 4) + 2


def assert_same(model, expected, tolerance=1e-8):
    assert relative_error(model.coef_, expected.coef_) < tolerance
    assert relative_error(model.intercept_, expected.intercept_) < 10 * tolerance


def test_ridge_is_given_or_chosen_as_scikit_learn_does():
    weight, ridges = np.linspace(0.5, 3, 20), np.geomspace(1e-2, 1e2, 28)
    assert_same(MinNormRegressor().fit(X, Y), LinearRegression().fit(X, Y))
    expected = Ridge(0.3 * weight.sum()).fit(X, Y, weight)
    assert_same(MinNormRegressor(ridge=0.3).fit(X, Y, weight), expected)
    model = MinNormRegressor(ridge=ridges).fit(X, Y[:, 0], weight)
    expected = RidgeCV(weight.sum() * ridges, store_cv_results=True).fit(X, Y[:, 0], weight)
    assert_same(model, expected)
    risks = expected.cv_results_.sum(0) / weight.sum()
    np.testing.assert_allclose(model.loo_results_["risk"], risks)


def test_stopping_is_chosen_as_by_refitting_in_any_preconditioner():
    P, y, steps, errors = np.linspace(2, 0.5, 30), Y[:, 1], [1, 5, 30, 200], []

    def path(A, b, rate):
        return descend(A - A.mean(0), b - b.mean(), rate, 200, P=np.diag(P))[steps]

    for i in range(20):
        A, b = np.delete(X, i, 0), np.delete(y, i)
        errors.append((path(A, b, 0.1 * 19 / 20) @ (X[i] - A.mean(0)) + b.mean() - y[i]) ** 2)
    model = MinNormRegressor(P, steps=steps, learning_rate=0.1).fit(X, y)
    np.testing.assert_allclose(model.loo_results_["risk"], np.mean(errors, 0))
    assert relative_error(model.coef_, path(X, y, 0.1)[np.argmin(np.mean(errors, 0))]) < 1e-9


@pytest.mark.parametrize("rows", [X, np.column_stack([TALL, TALL @ [2, 5, 0, 0]])[:20]])
def test_the_l1_norm_of_wide_and_of_collinear_rows(rows):
    fitted = LinearRegression().fit(rows, Y[:, 0]).predict(rows)
    A, d = rows - rows.mean(0), rows.shape[1]
    best = linprog(np.ones(2 * d), A_eq=np.hstack([A, -A]), b_eq=fitted - fitted.mean())
    model = MinNormRegressor("l1").fit(rows, Y[:, 0])
    np.testing.assert_allclose(model.coef_, best.x[:d] - best.x[d:], atol=1e-6)
    np.testing.assert_allclose(model.predict(rows), fitted)


@pytest.mark.parametrize("shape", [(40, 4), pytest.param((560, 200), marks=pytest.mark.slow)])
def test_the_margin_is_that_of_a_hard_svc(shape):
    rows = gaussian(4, *shape)
    y = np.where(rows[:, :3].sum(1) > 0.5, "b", "a")
    model = MaxMarginClassifier().fit(rows, y)
    assert_same(model, SVC(kernel="linear", C=1e9, tol=1e-8).fit(rows, y), 1e-3)
    assert model.separable_ and model.margin_ == pytest.approx(1 / np.linalg.norm(model.coef_))


@pytest.mark.parametrize(
    "norm, classes", [("l2", 2), pytest.param("l1", 3, marks=pytest.mark.slow)]
)
def test_inseparable_rows_get_a_warning_and_a_usable_model(norm, classes):
    y = np.arange(1090) % classes
    rows = gaussian(5, 1090, 4) + 1.5 * np.eye(4)[y]
    with pytest.warns(UserWarning, match="outliers_"):
        model = MaxMarginClassifier(norm).fit(rows[:90], y[:90])
    assert not model.separable_ and model.margin_ == 0
    wrong = np.flatnonzero(model.predict(rows[:90]) != y[:90])
    assert set() < set(wrong) <= set(model.outliers_) and len(model.outliers_) < 30
    baseline = LogisticRegression().fit(rows[:90], y[:90]).score(rows[90:], y[90:])
    assert model.score(rows[90:], y[90:]) > baseline - 0.05
    with pytest.warns(UserWarning, match="logistic regression instead"):
        assert MaxMarginClassifier().fit(np.ones((3, 2)), [0, 1, 1]).predict([[1, 1]]) == [1]


def test_projection_takes_adam_to_the_minimum_norm():
    rate = optax.cosine_decay_schedule(0.05, 3000)
    adam = functools.partial(OptaxRegressor, "adam", learning_rate=rate, steps=3000)
    expected = LinearRegression().fit(X, Y)
    assert_same(adam(project=True).fit(X, Y), expected, 1e-4)
    assert relative_error(adam().fit(X, Y).coef_, expected.coef_) > 0.1


@pytest.mark.parametrize(
    "classes, batch_size, tolerance", [(2, None, 1e-4), (3, None, 1e-4), (2, 30, 0.1)]
)
def test_weight_decay_spares_the_intercept(classes, batch_size, tolerance):
    y = np.digitize(TALL[:, 0] + gaussian(6, 90), [3, 3.7][: classes - 1])

    def decayed(rate):
        return optax.chain(optax.add_decayed_weights(0.1), optax.sgd(rate))

    model = OptaxClassifier(decayed, learning_rate=0.1, batch_size=batch_size, random_state=0)
    expected = LogisticRegression(tol=1e-10).fit(TALL, y, np.full(90, 1 / 9))
    model.fit(TALL, y)
    assert relative_error(model.predict_proba(TALL), expected.predict_proba(TALL)) < tolerance


@pytest.mark.slow
def test_sign_descent_reaches_the_linf_margin_with_a_free_intercept():
    y = 1 * (Y[:, 0] > np.quantile(Y[:, 0], 0.75))
    norm = inorm.lp_norm(np.inf)
    optimizer = inorm.steepest_descent(lambda step: 0.1 / (step + 1) ** 0.5, norm)
    model = OptaxClassifier(optimizer, steps=10000).fit(X, y)
    rows = np.column_stack([-(2 * y - 1)[:, None] * X, 1 - 2 * y, np.ones(20)])
    best = linprog(-np.eye(32)[-1], rows, np.zeros(20), bounds=[(-1, 1)] * 30 + [(None, None)] * 2)
    margin = np.min((2 * y - 1) * model.decision_function(X)) / np.abs(model.coef_).max()
    assert margin > 0.98 * -best.fun


def test_features_reproduce_a_users_kernel():
    stax = inorm.ntk.stax
    kernel_fn = stax.serial(stax.Dense(1), stax.Erf(), stax.Dense(1))[2]
    model = NTKFeatures(kernel_fn=kernel_fn, n_components=8, random_state=0).fit(TALL - 2)
    rows, anchors = gaussian(7, 130, 4), model.components_
    inner, sizes = (
        rows @ anchors.T / 4,
        np.outer(*(1 + np.sum(a**2, 1) / 2 for a in (rows, anchors))),
    )
    expected = np.arcsin(2 * inner / sizes**0.5) + 2 * inner / np.sqrt(sizes - 4 * inner**2)
    assert (
        relative_error(model.transform(rows) @ model.transform(anchors).T, 2 / np.pi * expected)
        < 1e-9
    )


@pytest.mark.parametrize(
    "model, message",
    [
        (MinNormRegressor(1), r"lp_norm\(1\)"),
        (MinNormRegressor("L1"), "Unknown norm"),
        (MinNormRegressor("l1", ridge=1), "quadratic"),
        (MinNormRegressor(np.ones(3)), "size 3"),
        (MinNormRegressor(ridge="best"), "auto"),
        (MinNormRegressor(ridge=1, steps=3), "not both"),
        (MinNormRegressor(steps=3, learning_rate=9), "diverges above"),
        (OptaxRegressor("adamm"), "Did you mean"),
        (OptaxRegressor(optax.adam(0.1), learning_rate=1), "already"),
        (OptaxRegressor(learning_rate=9, steps=20), "diverged"),
    ],
)
def test_bad_arguments(model, message):
    with pytest.raises(ValueError, match=message):
        model.fit(X, Y[:, 0])


def test_a_function_of_the_learning_rate_gets_a_number():
    P, y = np.linspace(2, 0.5, 30), Y[:, 0]
    build = functools.partial(inorm.pgd, preconditioner=P)
    model = OptaxRegressor(build, learning_rate=0.1, steps=5).fit(X, y)
    expected = descend(X - X.mean(0), y - y.mean(), 0.1, 5, P=np.diag(P))[-1]
    assert relative_error(model.coef_, expected) < 1e-9


def test_a_constant_column_gets_no_weight_from_a_sign_step():
    # The second is 0.1 too, but for the last bit in some rows.
    rows = np.column_stack([np.full(20, 0.1), np.where(Y[:, 0] > 7, 0.1, np.nextafter(0.1, 1)), X])
    model = OptaxClassifier("sign_sgd", steps=20).fit(rows, np.arange(20) < 7)
    assert not model.coef_[0, :2].any() and model.coef_[0, 2:].any()
    assert not OptaxRegressor("sign_sgd", steps=21).fit(X, np.full(20, 0.1)).coef_.any()


def test_a_schedule_free_optimizer_gives_its_evaluation_weights(x64):
    optimizer, A, y = optax.contrib.schedule_free_adamw(0.05), X - X.mean(0), Y[:, 0]
    w, update = np.zeros(30), jax.jit(optimizer.update)
    state = optimizer.init(w)
    for _ in range(10):
        step, state = update(A.T @ (A @ w - y) / 20, state, w)
        w = w + np.asarray(step)
    expected = optax.contrib.schedule_free_eval_params(state, w)
    assert relative_error(OptaxRegressor(optimizer, steps=10).fit(X, y).coef_, expected) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.contrib.schedule_free_sgd(0.1),
        optax.lookahead(optax.sgd(0.1), 3, 0.5),
        optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.05), opaque_mode=True),
        optax.contrib.dpsgd(0.1, 1e3, 0.0, 0),
        "sophia",
    ],
    ids=["schedule_free", "lookahead", "sam", "dpsgd", "sophia"],
)
def test_an_intercept_stays_out_of_every_loop_that_optax_asks_for(optimizer):
    def loss(outputs, y):  # as a function, it has its intercept trained
        return (outputs - y) ** 2 / 2

    # On centred rows, the gradient in the weights does not depend on the intercept.
    model = OptaxRegressor(optimizer, steps=10, loss=loss).fit(X, Y[:, 0])
    expected = OptaxRegressor(optimizer, steps=10).fit(X, Y[:, 0])
    assert relative_error(model.coef_, expected.coef_) < 1e-6


@pytest.mark.slow
def test_dpsgd_clips_the_gradient_of_each_row_and_of_no_padding():
    gradients = -Y[:, :1] * X
    lengths = np.linalg.norm(gradients, axis=1, keepdims=True)
    model = OptaxRegressor(optax.contrib.dpsgd(1.0, 80.0, 0.0, 0), steps=1, fit_intercept=False)
    expected = -np.mean(gradients * np.minimum(1, 80 / lengths), 0)
    assert relative_error(model.fit(X, Y[:, 0]).coef_, expected) < 1e-6


def test_an_optimizer_has_the_names_that_configs_take():
    expected = OptaxRegressor(optax.contrib.muon(0.01), steps=5).fit(X, Y)
    assert_same(OptaxRegressor("muon", steps=5).fit(X, Y), expected, 1e-6)
    for name in optax_factories():
        optimizer = OptaxRegressor(name)._optimizer(lambda: 1.0)
        jax.eval_shape(optimizer.init, np.zeros((3, 2)))


def test_text_features_give_the_dense_result():
    texts = ["a good film", "good and fine", "a poor film", "poor and dull", "fine film", "dull"]
    y, dense = [1, 1, 0, 0, 1, 0], TfidfVectorizer().fit_transform(texts).toarray()
    pipeline = make_pipeline(TfidfVectorizer(), MaxMarginClassifier()).fit(texts, y)
    expected = SVC(kernel="linear", C=1e9, tol=1e-8).fit(dense, y).decision_function(dense)
    np.testing.assert_allclose(pipeline.decision_function(texts), expected, 1e-4)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 0.2, 1: 3}])
def test_class_weights_and_a_scalar_weight_are_scikit_learns(class_weight):
    y = 1 * (TALL[:, 0] + gaussian(6, 90) > 3)
    model = OptaxClassifier(class_weight=class_weight).fit(TALL, y, sample_weight=2.0)
    # Huge sample weights leave no penalty, in versions with and without the parameter C.
    expected = LogisticRegression(tol=1e-10, class_weight=class_weight).fit(TALL, y, 1e12)
    assert_same(model, expected, 1e-4)
    with pytest.warns(UserWarning, match="outliers_"):
        hard = MaxMarginClassifier(class_weight=class_weight).fit(TALL, y, sample_weight=2.0)
    rows = (TALL - TALL.mean(0)) / TALL.std(0)
    probe = LogisticRegression(class_weight=class_weight).fit(rows, y, 2.0)
    assert hard.outliers_.tolist() == np.flatnonzero(probe.predict(rows) != y).tolist()
