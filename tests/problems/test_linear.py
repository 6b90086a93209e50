import jax
import numpy as np
import pandas as pd
import pytest

import implicit_norms as inorm
from tests.oracles import gaussian

X, Y = gaussian(0, 4, 3), np.array([1, -1, -1, 1])


@pytest.mark.parametrize("labels", [Y, (Y + 1) // 2, Y > 0, Y + 5, pd.Series(Y > 0), Y.tolist()])
def test_any_two_labels_mean_minus_and_plus_one(labels):
    only_negatives = (X[1:3], np.asarray(labels)[1:3])
    problem = inorm.LinearProblem(pd.DataFrame(X), labels, "logistic", test=only_negatives)
    assert problem.y.tolist() == Y.tolist()
    assert problem.test.y.tolist() == [-1, -1]


def test_labels_are_mapped_under_jit_and_bad_ones_become_nan():
    signs = jax.jit(lambda y: inorm.LinearProblem(X, y, "logistic").y)
    assert signs((Y + 1) / 2).tolist() == Y.tolist()
    assert np.isnan(signs(np.arange(4.0))).all()


def test_the_type_follows_the_data(x64):
    problem = inorm.LinearProblem(X.astype(np.float32), Y, test=(X, Y))
    assert {problem.X.dtype, problem.y.dtype, problem.w0.dtype, problem.test.X.dtype} == {
        np.dtype("float32")
    }
    assert inorm.LinearProblem(X, Y).w0.dtype == np.float64


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"y": Y[:3]}, r"y must have shape \(4,\)"),
        ({"y": [1, 2, np.nan, 4]}, "y has NaN"),
        ({"X": X * np.inf}, "X has NaN or infinite"),
        ({"y": [0, 1, 2, 1], "loss": "logistic"}, "two-valued.*there are 3"),
        ({"y": [0, 1, -1, 1], "loss": "logistic"}, "two-valued"),
        ({"y": list("abab"), "loss": "logistic"}, "array of numbers"),
        ({"loss": "hinge"}, "Unknown loss 'hinge'"),
        ({"test": (X[:, :2], Y)}, "test X has 2 columns, but the training X has 3"),
        ({"test": (X, Y[:, None])}, "same outputs"),
        ({"validation": X}, "validation must be a pair"),
        ({"w0": np.zeros(4)}, "w0 must have 3 entries"),
        ({"teacher": np.zeros(4)}, "teacher must have 3 entries"),
        ({"unlabeled": X[:, :2]}, "unlabeled has 2 columns"),
    ],
)
def test_bad_data_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        inorm.LinearProblem(**{"X": X, "y": Y, **arguments})
