import pickle

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import implicit_norms as inorm
from implicit_norms import estimators
from tests.oracles import gaussian

FRAME = pd.DataFrame(gaussian(0, 40, 4), columns=list("abcd"))
LABELS = 1 * (FRAME.a + FRAME.b > 0)
MODELS = [
    estimators.MinNormRegressor(inorm.Diagonal(np.arange(1.0, 5)), ridge="auto"),
    estimators.MaxMarginClassifier(),
    estimators.OptaxRegressor(steps=20),
    estimators.OptaxClassifier(optax.adam(0.1), steps=20, project=True),
    estimators.NTKFeatures(),
]


# Leaving out a row of weight 2 is not leaving out one of two copies, and batches draw rows.
NO_COPIES = "check_sample_weight_equivalence"
# This check hashes each argument by the standard pickle, which cannot store Optax's closures.
NO_PICKLE = "check_estimators_overwrite_params"
SETTINGS = {
    "least l2": (estimators.MinNormRegressor(), ()),
    "least l1": (estimators.MinNormRegressor("l1"), ()),
    "ridge": (estimators.MinNormRegressor(ridge=0.1, fit_intercept=False), ()),
    "ridge auto": (estimators.MinNormRegressor(ridge="auto"), NO_COPIES),
    "ridge list": (estimators.MinNormRegressor(ridge=[0.01, 1.0]), NO_COPIES),
    "steps": (estimators.MinNormRegressor(steps=30), ()),
    "steps auto": (estimators.MinNormRegressor(steps="auto"), NO_COPIES),
    "l2 margin": (estimators.MaxMarginClassifier(), ()),
    "l1 margin": (estimators.MaxMarginClassifier("l1", class_weight="balanced"), ()),
    "sgd": (estimators.OptaxRegressor(), ()),
    "batches": (estimators.OptaxRegressor(batch_size=8, random_state=0), NO_COPIES),
    "logistic": (estimators.OptaxClassifier(class_weight="balanced"), ()),
    "built": (
        estimators.OptaxClassifier(optax.adam(0.01), loss="squared_hinge", project=True),
        NO_PICKLE,
    ),
    "features": (estimators.NTKFeatures(), ()),
    "some features": (estimators.NTKFeatures(2, n_components=5, random_state=0), ()),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("setting", SETTINGS)
def test_scikit_learns_checks(setting):
    model, excused = SETTINGS[setting]
    results = check_estimator(model, on_fail=None)
    failed = {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}
    assert {name: error for name, error in failed.items() if not name.startswith(excused)} == {}


@pytest.mark.mostly_slow
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
def test_names_pickles_and_folds_that_compile_nothing(model):
    def outputs(model):
        return getattr(model, "predict", None) or model.transform

    fitted = clone(model).fit(FRAME[:30], LABELS[:30])
    restored = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_array_equal(outputs(restored)(FRAME), outputs(fitted)(FRAME))
    assert list(restored.feature_names_in_) == list("abcd")
    with pytest.raises(ValueError, match="feature names"):
        outputs(restored)(FRAME[list("dcba")])

    compiled = []

    def listen(event, seconds, **_):
        compiled.extend([event] if event.endswith("backend_compile_duration") else [])

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        clone(model).fit(FRAME[10:], LABELS[10:])
        clone(model).fit(FRAME[9:], LABELS[9:])
        assert not compiled
        jax.jit(lambda x: x + 1)(1)
        assert compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not jax.config.values["jax_enable_x64"]


def test_a_search_over_a_pipeline_finds_that_a_kernel_needs_little_ridge():
    steps = StandardScaler(), estimators.NTKFeatures(), estimators.MinNormRegressor()
    pipeline = make_pipeline(*steps).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"minnormregressor__ridge": [100.0, 1e-4]}, cv=3)
    search.fit(FRAME, FRAME.a.abs() + FRAME.b)
    assert search.best_index_ == 1 and search.best_score_ > 0.7
    assert search.best_estimator_[-1].feature_names_in_[1] == "ntkfeatures1"
