"""What the estimators share: checks of their input, prediction, and pickling.

scikit-learn requires that a constructor only stores its arguments. So each estimator is a
dataclass, which leaves printing and equality to scikit-learn, and all checking happens in `fit`,
through these helpers. X keeps float32 through the checks, since its type says how coarsely it was
rounded, and so which of its directions are real.
"""

import numbers
from collections.abc import Hashable
from typing import Literal, TypeAlias

import cloudpickle
import jax
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from implicit_norms.core.arrays import densify
from implicit_norms.core.checks import require_choice
from implicit_norms.core.types import ArrayLike
from implicit_norms.geometry.norm import Norm, Preconditioner
from implicit_norms.geometry.potentials import Potential
from implicit_norms.geometry.preconditioners import NormLike, as_norm, require_fits
from implicit_norms.linalg.host import float64_on_cpu, on_cpu, pad, shared_size
from implicit_norms.solutions.profile import default_norms

# The names are those of `norm_profile`.
NormChoice: TypeAlias = str | NormLike
ClassWeight: TypeAlias = dict[Hashable, float] | Literal["balanced"] | None
_FLOATS = (np.float64, np.float32)


class PicklesFunctions:
    """Optimizers and kernels are closures, which only cloudpickle can store.

    They are stored by value, and name the library's functions that they call. So renaming one of
    those breaks stored estimators: see `old_pickles.py`.
    """

    def __getstate__(self) -> dict[str, object]:
        state = dict(super().__getstate__())  # type: ignore[call-overload]
        return {"cloudpickled": cloudpickle.dumps(state)}

    def __setstate__(self, state: dict[str, bytes]) -> None:
        super().__setstate__(cloudpickle.loads(state["cloudpickled"]))  # type: ignore[misc]


def chosen_norm(norm: NormChoice, features: int) -> Norm | None:
    """The norm with its arrays on the CPU, or None for the Euclidean one.

    It takes an estimator's `norm` argument in any of its forms, and checks it against the number of
    features.
    """
    if isinstance(norm, numbers.Number):
        raise ValueError(
            f'norm takes a name such as "l1", an inorm.Norm or a preconditioner. For the number '
            f"{norm}, pass inorm.lp_norm({norm})."
        )
    if isinstance(norm, str):
        named = default_norms(False) | default_norms(True)
        require_choice(norm, named, "norm")
        norm = None if norm in ("l2", "frobenius") else named[norm]
    if norm is None:
        return None
    with float64_on_cpu():
        chosen = as_norm(norm)
    if isinstance(chosen, Preconditioner):
        require_fits(chosen, features)
    return on_cpu(chosen)


def times_root(P: Norm | Potential | None, matrix: np.ndarray) -> np.ndarray:
    """P^½ times a matrix of d rows, which takes Euclidean weights to those in P's norm."""
    if not isinstance(P, Preconditioner):
        return matrix
    d, count = matrix.shape
    with float64_on_cpu():
        padded = jax.device_put(pad(matrix.astype(float), d, shared_size(count)))
        return np.asarray(P.sqrt().matmul(padded))[:, :count]


def checked_weights(sample_weight: ArrayLike | None, X: np.ndarray) -> np.ndarray:
    """A weight for each row, shape (n,), from None, a number or an array."""
    if sample_weight is None or isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(len(X), 1.0 if sample_weight is None else sample_weight)
    weight = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    check_consistent_length(X, weight)
    if weight.ndim != 1 or weight.min() < 0:
        raise ValueError("sample_weight needs one number of zero or more for each row.")
    if not weight.any():
        raise ValueError("sample_weight is zero for every row, so there is nothing to fit.")
    return weight


class TakesSparse(BaseEstimator):
    """Fits a sparse X as the dense matrix that it stands for."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class LinearModel(TakesSparse):
    """Outputs X coef_' + intercept_."""

    coef_: np.ndarray
    intercept_: np.ndarray

    def _outputs(self, X: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "coef_")
        X = X if sparse.issparse(X) else densify(X)
        rows = validate_data(self, X, reset=False, dtype=float, accept_sparse="csr")
        return rows @ self.coef_.T + self.intercept_


class LinearRegressor(MultiOutputMixin, RegressorMixin, LinearModel):
    """Checks real targets, and stores weights (d, k) in scikit-learn's shapes."""

    def _training_data(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        rows, given = validate_data(
            self, densify(X), densify(y), dtype=_FLOATS, multi_output=True, y_numeric=True
        )
        return rows, np.asarray(given, float)

    def _keep(self, W: np.ndarray, intercept: np.ndarray, y: np.ndarray) -> None:
        self.coef_, self.intercept_ = (W[:, 0], intercept[0]) if y.ndim == 1 else (W.T, intercept)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Returns the predictions for X: shape (n,), or (n, outputs) if y had several."""
        return self._outputs(X)


class LinearClassifier(ClassifierMixin, LinearModel):
    """Numbers the labels, weighs the classes, and predicts the one with the highest score."""

    # An estimator that was pickled without this argument finds it here.
    class_weight: ClassWeight = None

    def _training_data(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """X, each row's number in `classes_`, and its weight times that of its class."""
        rows, given = validate_data(self, densify(X), y, dtype=_FLOATS)
        check_classification_targets(given)
        self.classes_, labels = np.unique(given, return_inverse=True)
        weight = checked_weights(sample_weight, rows)
        if self.class_weight == "balanced":
            # Before 1.7, scikit-learn's own function ignores the weights of the rows.
            totals = np.bincount(labels, weight)
            by_class = totals.mean() / np.where(totals > 0, totals, np.inf)
        else:
            by_class = compute_class_weight(self.class_weight, classes=self.classes_, y=given)
        if not np.all(np.isfinite(by_class) & (by_class >= 0)):
            raise ValueError("class_weight needs a number of zero or more for each class.")
        weight = weight * by_class[labels]
        if len(present := np.unique(given[weight > 0])) < 2:
            raise ValueError(
                f"The rows that have any weight hold one class at most, {present.tolist()}; a "
                "classifier needs two or more."
            )
        return rows, labels, weight

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Scores each row of X for each class.

        Returns:
            An array of shape (n, classes). For two classes it has shape (n,), and is positive for
            the second.
        """
        outputs = self._outputs(X)
        return outputs[:, 0] if outputs.shape[1] == 1 else outputs

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Returns the class of each row of X, as a label from `classes_`: shape (n,)."""
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(1) if scores.ndim == 2 else 1 * (scores > 0)]
