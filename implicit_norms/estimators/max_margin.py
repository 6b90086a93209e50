"""The hard-margin classifier in a chosen norm.

Inseparable data has no hard margin, but an estimator inside a search or a pipeline must still
return a model. The rows that any linear classifier gets right are separable by definition. So a
logistic regression chooses such rows, and the margin is maximised on them, with a warning.
"""

import dataclasses
import warnings
from typing import Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from implicit_norms.core.checks import warn
from implicit_norms.core.types import ArrayLike
from implicit_norms.estimators.base import (
    ClassWeight,
    LinearClassifier,
    NormChoice,
    chosen_norm,
    times_root,
)
from implicit_norms.geometry.norm import Norm, Preconditioner
from implicit_norms.linalg.host import factorise, mean_row
from implicit_norms.theory.on_host import Separator, widest_separator


@dataclasses.dataclass(repr=False, eq=False)
class MaxMarginClassifier(LinearClassifier):
    """A hard-margin linear classifier, in a norm of your choice.

    It finds the weights of least norm with which each row's own class scores at least 1 more than
    every other.

    It wraps `max_margin_solution`, which gives the sources. If no weights separate the classes, it
    warns, and leaves out the rows that a logistic regression on standardised columns gets wrong:
    the rest are separable. If that would leave out a whole class, it takes the logistic regression
    itself.

    If your classes overlap much, a soft margin such as scikit-learn's `LinearSVC` is the better
    tool. For k classes the cost grows as the cube of n (k - 1), or of d k if that is smaller.
    Wrapping it in `OneVsRestClassifier` is far cheaper.

    Args:
        norm: a name such as "l2", "l1", "linf" or "spectral"; an `inorm.Norm`; or a preconditioner
            in any form.
        fit_intercept: whether to fit an intercept. It is never penalised.
        class_weight: "balanced" or a dict, as in scikit-learn. A hard margin holds for every row of
            positive weight, so weights count only in the logistic regression.

    Attributes:
        coef_, intercept_: of shapes (1, d) and (1,), or (classes, d) and (classes,) for three
            classes or more.
        classes_: the labels, in order.
        separable_: whether all the training rows could be separated.
        margin_: 1 over the norm of the weights, or 0 if the rows are inseparable.
        outliers_: the indices of the training rows that were left out.

    >>> from implicit_norms.estimators import MaxMarginClassifier
    >>> model = MaxMarginClassifier().fit([[3.0], [5.0], [9.0]], ["low", "high", "high"])
    >>> model.predict([[3.9], [4.1]]).tolist(), round(model.margin_, 4)
    (['low', 'high'], 1.0)
    """

    norm: NormChoice = "l2"
    _: dataclasses.KW_ONLY
    fit_intercept: bool = True
    class_weight: ClassWeight = None

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fits X of shape (n, d) to n labels y of any kind. Rows of no weight are ignored.

        Returns:
            The estimator itself.
        """
        X, labels, weight = self._training_data(X, y, sample_weight)
        used, norm = np.flatnonzero(weight), chosen_norm(self.norm, X.shape[1])
        present, labels = np.unique(labels[used], return_inverse=True)
        X, self.classes_ = X[used].astype(float), self.classes_[present]
        found = self._separate(X, labels, norm)
        self.separable_, self.outliers_ = found is not None, np.empty(0, int)
        if found is None:
            found = self._without_outliers(X, labels, weight[used], norm)
            self.outliers_ = used[self.outliers_]
        self.coef_, self.intercept_ = found.weights.T.copy(), found.intercept
        self.margin_ = found.margin if self.separable_ else 0.0
        return self

    def _separate(self, X: np.ndarray, labels: np.ndarray, norm: Norm | None) -> Separator | None:
        """The maximum margin of these rows, or None if they are inseparable."""
        # Copies of a row are one constraint, and in sorted order the result is the same to the bit.
        distinct = np.unique(np.column_stack([X, labels]), axis=0)
        X, labels, classes = distinct[:, :-1], distinct[:, -1].astype(int), len(self.classes_)
        if norm is not None and not isinstance(norm, Preconditioner):
            return widest_separator(X, labels, classes, norm, self.fit_intercept)
        rows = times_root(norm, X.T).T
        # Euclidean weights lie in the span of the rows, which may be far narrower.
        basis = factorise(rows).V if X.shape[1] > len(X) else None
        rows = rows if basis is None else rows @ basis
        found = widest_separator(rows, labels, classes, None, self.fit_intercept)
        if found is None:
            return None
        weights = found.weights if basis is None else basis @ found.weights
        return found._replace(weights=times_root(norm, weights))

    def _without_outliers(
        self, X: np.ndarray, labels: np.ndarray, weight: np.ndarray, norm: Norm | None
    ) -> Separator:
        """The fallback for inseparable rows. It warns, and sets `outliers_`."""
        centre = mean_row(X, weight) * self.fit_intercept
        sizes = np.sqrt(np.average((X - centre) ** 2, 0, weight))
        sizes = np.where(sizes > 1e-12 * np.abs(centre), sizes, np.inf)
        probe = LogisticRegression(fit_intercept=bool(self.fit_intercept), max_iter=1000)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            probe.fit((X - centre) / sizes, labels, weight)
        right = probe.predict((X - centre) / sizes) == labels
        whole = len(np.unique(labels[right])) == len(self.classes_)
        found = self._separate(X[right], labels[right], norm) if whole else None
        if found is None:
            warn("No linear model separates the classes, so this is a logistic regression instead.")
            weights = (probe.coef_ / sizes).T
            return Separator(weights, probe.intercept_ - centre @ weights, 0.0)
        self.outliers_ = np.flatnonzero(~right)
        warn(
            f"No linear model separates the classes. This is the maximum margin without the "
            f"{len(self.outliers_)} of {len(X)} rows that a logistic regression gets wrong; "
            "outliers_ lists them."
        )
        return found
