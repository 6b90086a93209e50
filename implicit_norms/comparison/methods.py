"""Fits the methods that `compare` knows on one set of training rows, tuned on those alone."""

import dataclasses
import functools

import numpy as np
from threadpoolctl import threadpool_limits

from implicit_norms.comparison.adaptive import ADAPTIVE, adaptive_weights
from implicit_norms.comparison.fitted import FittedModel, fit_inputs
from implicit_norms.comparison.probe import STRENGTHS, choose_probe, probe_path
from implicit_norms.diagnostics.families import (
    COVARIANCE,
    COVARIANCE_STOPPING,
    RIDGE,
    STOPPING,
    Families,
    Linear,
    choose,
)
from implicit_norms.estimators.ntk_features import KERNEL_ROUNDING
from implicit_norms.linalg.host import factorise, inverse_root

BASELINE, MIN_NORM, L1_NORM, SPAN = "no features", "minimum norm", "minimum l1 norm", " + span"
MARGINS, PROBE = ("maximum margin", "relative margin"), "logistic regression"
INNER_FOLDS = 3
# A spreadsheet keeps 15 digits, and centring a column or taking a kernel's root costs a few.
_ROUNDING = 1e-11


@dataclasses.dataclass(frozen=True)
class Task:
    """X (n, d) may hold NaN. Y (n, k) holds numbers, or ±1 for one class against the rest."""

    X: np.ndarray
    Y: np.ndarray
    classify: bool
    unlabeled: np.ndarray | None = None
    features: str = "raw"
    standardize: bool = True

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        """No fold's features are larger."""
        varying = np.sum(np.fmax.reduce(self.X) > np.fmin.reduce(self.X))
        return len(self.X), len(self.X) if self.features == "ntk" else max(int(varying), 1)

    @property
    def methods(self) -> list[str]:
        """The plainer ones first. A kernel's features have no axes for the l1 norm to prefer."""
        names = [BASELINE, MIN_NORM, RIDGE, STOPPING, COVARIANCE, COVARIANCE_STOPPING]
        names += [L1_NORM] if self.features == "raw" else []
        names += [name + suffix for name in ADAPTIVE for suffix in ("", SPAN)]
        return [*names, *MARGINS, PROBE] if self.classify else names


def lost_directions(task: Task) -> int:
    """How many directions that the rows do span are too small for any method to fit."""
    inputs = fit_inputs(task.X, task.features, task.standardize)
    with threadpool_limits(1):
        if inputs.anchors is None:
            return factorise(inputs(task.X), _ROUNDING).lost
        # The kernel is positive definite on distinct rows.
        return (
            len(np.unique(inputs.anchors, axis=0))
            - inverse_root(inputs(task.X), KERNEL_ROUNDING)[1]
        )


class Fold:
    """Scaling, features and every method, fitted on `rows`."""

    def __init__(self, task: Task, rows: np.ndarray) -> None:
        self._task, self._rows, X = task, rows, task.X[rows]
        self._inputs = fit_inputs(X, task.features, task.standardize)
        raw = self._inputs(X)
        self._centre = raw.mean(0)
        self._root = inverse_root(raw, KERNEL_ROUNDING)[0] if task.features == "ntk" else None
        self._columns = np.flatnonzero(self._inputs.scale) if self._inputs.scale.any() else [0]
        unlabeled = None if task.unlabeled is None else self.features(task.unlabeled)
        self._fits = Families(
            self.features(X), task.Y[rows], unlabeled, intercept=True, eps=_ROUNDING
        )
        self._adaptive: dict[str, Linear] = {}

    def features(self, X: np.ndarray) -> np.ndarray:
        centred = self._inputs(X) - self._centre
        return centred[:, self._columns] if self._root is None else centred @ self._root

    def _model(self, linear: Linear) -> FittedModel:
        if self._root is None:
            W = np.zeros((len(self._centre), linear.weights.shape[1]))
            W[self._columns] = linear.weights
        else:
            W = self._root @ linear.weights
        return FittedModel(self._inputs, W, linear.intercept - self._centre @ W)

    @property
    def _scalings(self) -> dict[str, np.ndarray]:
        """Standardising blows up rare features, such as pixels near an edge, so try without."""
        scalings = {"": np.ones(self._fits.X.shape[1])}
        if self._root is None and self._task.standardize:
            scale = self._inputs.scale[self._columns]
            scalings[" unscaled"] = 1 / np.where(scale > 0, scale, 1)
        return scalings

    def family(self, name: str) -> Linear:
        """A tuned method at each of its settings, on this fold's features."""
        fits = self._fits
        if name == PROBE:
            paths = [probe_path(fits.X, fits.Y, s, len(STRENGTHS)) for s in self._scalings.values()]
            return Linear(*map(np.concatenate, zip(*paths, strict=True)))
        if (optimizer := name.removesuffix(SPAN)) not in ADAPTIVE:
            return fits.family(name)
        if optimizer not in self._adaptive:
            W = adaptive_weights(optimizer, fits.X, fits.Y - fits.paths.level, self._task.shape)
            self._adaptive[optimizer] = fits.fitted(W)
        # Neither reads its parameters, so projecting once equals projecting at every step.
        model = self._adaptive[optimizer]
        return fits.project(model) if name.endswith(SPAN) else model

    @functools.cached_property
    def _inner(self) -> list[tuple["Fold", np.ndarray, np.ndarray]]:
        """Each inner fold, with the numbers and the features of the rows that it holds out."""
        # Dealing out the rows in the order of their targets balances the folds.
        ordered, inner = self._rows[np.lexsort(self._task.Y[self._rows].T)], []
        for start in range(INNER_FOLDS):
            held = ordered[start::INNER_FOLDS]
            fold = Fold(self._task, np.delete(ordered, np.s_[start::INNER_FOLDS]))
            inner.append((fold, held, fold.features(self._task.X[held])))
        return inner

    def _held_out(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The outputs (settings, n, k) on rows that were left out, and those rows' targets."""
        if name == RIDGE:
            return self._fits.left_out(), self._fits.Y
        outputs = [fold.family(name)(features) for fold, _, features in self._inner]
        rows = np.concatenate([held for _, held, _ in self._inner])
        return np.concatenate(outputs, 1), self._task.Y[rows]

    def _tuned(self, name: str) -> tuple[Linear, str]:
        fits = self._fits
        if name == PROBE:
            scaling, best = divmod(choose_probe(*self._held_out(name)), len(STRENGTHS))
            note, scales = list(self._scalings.items())[scaling]
            path = probe_path(fits.X, fits.Y, scales, best + 1)
            return path.at(best), f"C={STRENGTHS[best]:g}{note}"
        best = choose(*self._held_out(name), self._task.classify)
        if (optimizer := name.removesuffix(SPAN)) in ADAPTIVE:
            return self.family(name).at(best), f"step_size={ADAPTIVE[optimizer][1][best]:g}"
        return self.family(name).at(best), fits.settings(name)[best]

    def fit(self, name: str) -> tuple[FittedModel, str] | None:
        """A method's model and tuned setting. A margin has none if the rows are inseparable."""
        fits, setting = self._fits, ""
        linear: Linear | None
        if name == BASELINE:
            linear = fits.fitted(np.zeros((fits.X.shape[1], fits.Y.shape[1])))
        elif name in (MIN_NORM, L1_NORM):
            linear = fits.min_norm() if name == MIN_NORM else fits.min_l1_norm()
        elif name in MARGINS:
            linear = fits.margin(relative=name == MARGINS[1])
        else:
            linear, setting = self._tuned(name)
        return None if linear is None else (self._model(linear), setting)
