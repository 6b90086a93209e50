"""Logistic or softmax regression, the usual baseline for classes, along a path of penalties."""

import warnings

import numpy as np
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from implicit_norms.diagnostics.families import Linear, class_numbers, errors

# scikit-learn's C, for rows whose mean squared length is 1.
STRENGTHS = np.geomspace(1, 1e4, 5)
_ABSENT, _TOLERANCE = -30.0, 1e-3


def probe_path(X: np.ndarray, Y: np.ndarray, scales: np.ndarray, count: int) -> Linear:
    """At the first `count` strengths, for centred rows X whose columns are scaled by `scales`."""
    d, k, labels = X.shape[1], Y.shape[1], class_numbers(Y)
    # A class that these rows lack is never predicted.
    present, classes = np.unique(labels), max(k, 2)
    W, intercepts = np.zeros((count, d, classes)), np.full((count, classes), _ABSENT)
    intercepts[:, present] = 0
    # L-BFGS converges far sooner on columns of unit size than on rows of unit length.
    scales = scales / (np.sqrt(np.mean((X * scales) ** 2)) or 1)
    model, rows = (
        LogisticRegression(warm_start=True, tol=_TOLERANCE),
        (X * scales).astype(np.float32),
    )
    fitted = present if len(present) > 2 else present[1:]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        for index, strength in enumerate(STRENGTHS[:count] if len(fitted) else ()):
            # scikit-learn 1.10 replaces C by its inverse.
            penalty = {"alpha": d / strength} if hasattr(model, "alpha") else {"C": strength / d}
            model.set_params(**penalty).fit(rows, labels)
            W[index][:, fitted] = (model.coef_ * scales).T
            intercepts[index, fitted] = model.intercept_
    return Linear(W, intercepts) if k > 1 else Linear(np.diff(W), np.diff(intercepts))


def choose_probe(logits: np.ndarray, Y: np.ndarray) -> int:
    """The setting with the fewest held-out errors; the log loss breaks ties."""
    wrong = errors(logits, Y, True).mean(-1)
    if logits.shape[-1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], -1)
    own = special.log_softmax(logits, -1)[:, np.arange(len(Y)), class_numbers(Y)]
    return int(np.lexsort([-own.mean(-1), wrong])[0])
