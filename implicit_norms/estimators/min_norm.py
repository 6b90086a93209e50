"""Least squares in a chosen norm, with ridge or early stopping chosen by leave-one-out.

A quadratic norm becomes the Euclidean one once the rows are multiplied by P's root. One SVD of
those rows, in `Paths`, then gives every candidate and its leave-one-out error. For any other norm,
the Euclidean solution fixes the fit, and a solver finds the least weights with that fit.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, Self, TypeAlias

import numpy as np

from implicit_norms.core.checks import require
from implicit_norms.core.types import ArrayLike
from implicit_norms.estimators.base import (
    LinearRegressor,
    NormChoice,
    checked_weights,
    chosen_norm,
    times_root,
)
from implicit_norms.geometry.norm import Norm, Preconditioner
from implicit_norms.geometry.potentials import Potential
from implicit_norms.linalg.host import on_cpu
from implicit_norms.theory.on_host import STEPS, Paths, nearest_solution

# One value, or those among which leave-one-out chooses.
Setting: TypeAlias = float | Sequence[float] | np.ndarray | Literal["auto"]


def _candidates(setting: Setting, name: str, auto: np.ndarray) -> np.ndarray:
    """The values to choose among, as a checked vector."""
    if isinstance(setting, str) and setting == "auto":
        return auto
    values = np.array(setting, ndmin=1)
    numbers = values.dtype.kind in "iuf" and values.ndim == 1 and values.size
    if not numbers or not np.all(np.isfinite(values) & (values >= 0)):
        raise ValueError(
            f'{name} must be a number of zero or more, a list of them or "auto", not {setting!r}.'
        )
    return values.astype(float)


@dataclasses.dataclass(repr=False, eq=False)
class MinNormRegressor(LinearRegressor):
    """Linear regression by the fit of least norm, by ridge, or by descent that is stopped early.

    It wraps `min_norm_solution`, `ridge_solution` and `pgd_iterate`, which give the sources. Given
    a list or "auto" for `ridge` or `steps`, it takes the value with the lowest
    `theory.leave_one_out`, all from one SVD.

    The fit uses every direction of X that the rounding of its entries cannot explain, whatever the
    sizes of its rows and columns. A row or column below 2e-15 of the largest is taken for zero,
    with a `PrecisionWarning` if that loses a direction.

    Args:
        norm: "l2", "l1", "l1.5", "l3" or "linf", an `inorm.Norm`, a preconditioner in any form, or
            a potential. `ridge` and `steps` need a quadratic one.
        ridge: λ in |Xw - y|²/2n + λ w'P⁻¹w/2, which is scikit-learn's `alpha` over n, or over
            the sum of the sample weights. "auto" tries 28 values, from 1e-6 to 1e3 times the mean
            eigenvalue of the Hessian.
        steps: stop preconditioned gradient descent after this many steps. "auto" tries 1 to a
            million.
        learning_rate: the step size of that descent; by default half the inverse of the largest
            curvature.
        fit_intercept: whether to fit an intercept. It is never penalised.

    Attributes:
        coef_, intercept_: of shapes (d,) and (), or (outputs, d) and (outputs,).
        ridge_, steps_, learning_rate_: the values used. The last two are None without `steps`.
        rank_: the rank of the training rows, centred if there is an intercept.
        loo_results_: if a value was chosen by leave-one-out, the arrays "ridge" or "steps", "risk"
            and "standard_error".

    >>> from implicit_norms.estimators import MinNormRegressor
    >>> model = MinNormRegressor("l1").fit([[0.0, 0.0], [1.0, 2.0]], [1.0, 5.0])
    >>> abs(model.coef_).round(4).tolist(), round(float(model.intercept_), 4)
    ([0.0, 2.0], 1.0)
    """

    norm: NormChoice | Potential = "l2"
    _: dataclasses.KW_ONLY
    ridge: Setting = 0.0
    steps: Setting | None = None
    learning_rate: float | None = None
    fit_intercept: bool = True

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fits X of shape (n, d) to y of shape (n,) or (n, outputs), by the weighted mean loss.

        Returns:
            The estimator itself.
        """
        X, y = self._training_data(X, y)
        weight = checked_weights(sample_weight, X)
        given, d = self.norm, X.shape[1]
        norm = on_cpu(given) if isinstance(given, Potential) else chosen_norm(given, d)
        used = weight > 0
        paths = Paths(
            times_root(norm, X[used].T).T.astype(float),
            y[used].reshape(used.sum(), -1),
            intercept=self.fit_intercept,
            sample_weight=weight[used],
            eps=float(np.finfo(X.dtype).eps),
        )
        require(
            paths.lost == 0,
            f"The rows or columns of X differ so much in size that float64 loses {paths.lost} "
            "of its directions. Rescale them.",
            fatal=False,
        )
        ridges = _candidates(self.ridge, "ridge", paths.ridges())
        quadratic = norm is None or isinstance(norm, Preconditioner)
        if self.steps is not None and ridges.any():
            raise ValueError("Give ridge or steps, not both.")
        if not quadratic and (self.steps is not None or ridges.any()):
            raise ValueError(
                "ridge and steps need a quadratic norm. For an l1 penalty use scikit-learn's "
                "Lasso; to stop early in any norm, OptaxRegressor with inorm.steepest_descent."
            )
        self.loo_results_: dict[str, np.ndarray] = {}
        self.rank_, self.ridge_ = len(paths.s), 0.0
        self.steps_: int | None = None
        self.learning_rate_: float | None = None
        W = self._ridge(paths, ridges) if self.steps is None else self._descend(paths, self.steps)
        if norm is not None and not quadratic:
            least = nearest_solution(paths.basis, W, norm)
            # A small error in the weight of a large column is a large one in the fit.
            W = least + isinstance(norm, Norm) * paths.basis @ (paths.basis.T @ (W - least))
        self._keep(times_root(norm, W), paths.intercepts(W), y)
        return self

    def _ridge(self, paths: Paths, ridges: np.ndarray) -> np.ndarray:
        """The weights (d, k) at the best of these ridges. Sets `ridge_`."""
        if len(ridges) > 1:
            ridges = self._choose("ridge", ridges, paths.ridge_residuals(ridges), paths.shares)
        self.ridge_ = float(ridges[0])
        return paths.ridge(ridges)[0]

    def _descend(self, paths: Paths, setting: Setting) -> np.ndarray:
        """The weights (d, k) at the best of these stops. Sets `steps_` and `learning_rate_`."""
        steps = _candidates(setting, "steps", STEPS)
        if np.any(steps % 1):
            raise ValueError(f"steps must be whole numbers, not {setting!r}.")
        rate = paths.usual_rate if self.learning_rate is None else float(self.learning_rate)
        if not 0 < rate * paths.curvature <= 2:
            raise ValueError(
                f"learning_rate must be positive, and descent on these rows diverges above "
                f"{2 / paths.curvature:.3g}; it is {rate:g}. None chooses one."
            )
        if len(steps) > 1:
            steps = self._choose("steps", steps, paths.descent_residuals(rate, steps), paths.shares)
        self.steps_, self.learning_rate_ = int(steps[0]), rate
        return paths.descent(rate, steps)[0]

    def _choose(
        self, name: str, values: np.ndarray, residuals: np.ndarray, shares: np.ndarray
    ) -> np.ndarray:
        """The value with the least weighted error, as an array of one. Sets `loo_results_`."""
        if (n := len(shares)) < 2:
            raise ValueError(f"Choosing {name} by leave-one-out needs 2 rows, not 1 sample.")
        errors = np.sum(residuals**2, axis=-1)
        risk = errors @ shares
        spread = np.linalg.norm((errors - risk[:, None]) * shares, axis=1) * np.sqrt(n / (n - 1))
        self.loo_results_ = {name: values.copy(), "risk": risk, "standard_error": spread}
        return values[[np.argmin(risk)]]
