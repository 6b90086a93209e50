"""Fits the methods that `compare` knows on one set of training rows, tuned on those alone.

A `Fold` does all that depends on its rows, from the means of the columns on, so nothing leaks from
the rows that are held out. A tuned method is a *family*: its weights at every setting, in one array
of shape (settings, d, k). To choose a setting, a fold makes inner folds of its own rows, and scores
their families; ridge has an exact leave-one-out formula in place of that.

The closed forms are those of `diagnose`. This module adds the methods that need iterations: Adam,
Adagrad and logistic regression.
"""

import dataclasses
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits

from implicit_norms.comparison.fitted import FittedModel, fit_inputs
from implicit_norms.core.arrays import precise
from implicit_norms.core.compiler import jit
from implicit_norms.diagnostics.families import (
    COVARIANCE,
    COVARIANCE_STOPPING,
    RIDGE,
    STOPPING,
    Families,
    Linear,
    choose,
    class_numbers,
    errors,
)
from implicit_norms.estimators.ntk_features import KERNEL_ROUNDING
from implicit_norms.linalg.host import factorise, float64_on_cpu, inverse_root, pad
from implicit_norms.problems.model import ModelProblem
from implicit_norms.training.single import train

ADAPTIVE_STEPS = 300
# Each optimizer's direction, and its step sizes in units of 1 / sqrt(d).
ADAPTIVE = {
    "Adam": (optax.scale_by_adam(), np.geomspace(1e-4, 1e-1, 4)),
    "Adagrad": (optax.scale_by_rss(0.0, 1e-20), np.geomspace(1e-3, 1, 4)),
}


@jit(static_argnums=0)
@precise
def _descend(name: str, X: jax.Array, Y: jax.Array, rates: jax.Array) -> jax.Array:
    """Least squares from zero, for one output and step size a row. Zero rows of X do nothing.

    Both optimizers act on each weight alone, so all rows of W can be trained as one model. Its
    "loss" is <W, G> for the known gradient G, held fixed. With X'X that takes one d x d product a
    step, where differentiating the real loss takes two of n x d, and is up to 25 times slower.
    """
    n, d = X.shape
    gram, pull = X.T @ X if d <= n else None, Y @ X

    def surrogate(W: jax.Array, _: jax.Array) -> jax.Array:
        gradient = (W @ X.T - Y) @ X if gram is None else W @ gram - pull
        return jnp.vdot(W, jax.lax.stop_gradient(gradient))[None]

    unused = jnp.zeros(1, X.dtype)
    problem = ModelProblem(surrogate, jnp.zeros_like(pull), unused, unused, lambda value, _: value)
    optimizer = optax.chain(ADAPTIVE[name][0], optax.scale(-rates[:, None]))
    return train(problem, optimizer, steps=ADAPTIVE_STEPS, record=[], metrics=[]).params


def _adaptive_weights(
    name: str, X: np.ndarray, Y: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Returns weights of shape (step sizes, d, k), for rows X (n, d) and targets Y (n, k).

    X is padded to `shape`, so that all folds share one program. Both are scaled to unit size first:
    these optimizers' steps do not grow with the gradient, so only then does one list of step sizes
    suit every table.
    """
    rates, d, k = ADAPTIVE[name][1], X.shape[1], Y.shape[1]
    x_size, y_size = (np.sqrt(np.mean(array**2)) or 1.0 for array in (X, Y))
    arrays = (
        pad(X / x_size, *shape),
        np.tile(pad(Y / y_size, shape[0], k).T, (len(rates), 1)),
        np.repeat(rates, k) / np.sqrt(d),
    )
    with float64_on_cpu():
        W = np.asarray(_descend(name, *(array.astype(np.float32) for array in arrays)), float)
    return W[:, :d].reshape(len(rates), k, d).transpose(0, 2, 1) * y_size / x_size


# scikit-learn's C, for rows whose mean squared length is 1.
STRENGTHS = np.geomspace(1, 1e4, 5)
_ABSENT, _TOLERANCE = -30.0, 1e-3


def _probe_path(X: np.ndarray, Y: np.ndarray, scales: np.ndarray, count: int) -> Linear:
    """Logistic or softmax regression, the usual baseline for classes, along a path of penalties.

    It fits the first `count` of `STRENGTHS`, each from the solution before it, on centred rows X
    whose columns are scaled by `scales`. The weights that it returns act on X itself.
    """
    d, k, labels = X.shape[1], Y.shape[1], class_numbers(Y)
    # A class that these rows lack is never predicted.
    present, classes = np.unique(labels), max(k, 2)
    W, intercepts = np.zeros((count, d, classes)), np.full((count, classes), _ABSENT)
    intercepts[:, present] = 0
    # L-BFGS converges far sooner on columns of unit size than on rows of unit length.
    scales = scales / (np.sqrt(np.mean((X * scales) ** 2)) or 1)
    model = LogisticRegression(warm_start=True, tol=_TOLERANCE)
    rows = (X * scales).astype(np.float32)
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


def _choose_probe(logits: np.ndarray, Y: np.ndarray) -> int:
    """The setting with the fewest held-out errors; the log loss breaks ties."""
    wrong = errors(logits, Y, True).mean(-1)
    if logits.shape[-1] == 1:
        logits = np.concatenate([np.zeros_like(logits), logits], -1)
    own = special.log_softmax(logits, -1)[:, np.arange(len(Y)), class_numbers(Y)]
    return int(np.lexsort([-own.mean(-1), wrong])[0])


BASELINE, MIN_NORM, L1_NORM, SPAN = "no features", "minimum norm", "minimum l1 norm", " + span"
MARGINS, PROBE = ("maximum margin", "relative margin"), "logistic regression"
INNER_FOLDS = 3
# A spreadsheet keeps 15 digits, and centring a column or taking a kernel's root costs a few.
_ROUNDING = 1e-11


@dataclasses.dataclass(frozen=True)
class Task:
    """What is to be predicted, and from which features.

    Attributes:
        X: shape (n, d). It may hold NaN.
        Y: shape (n, k): numbers, or ±1 for one class against the rest.
        unlabeled: more rows like X, for the covariance.
        features: "raw", or "ntk" for those of a wide ReLU network.
        standardize: each column is scaled on its own.
    """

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
    """How many directions that the rows do span are too small for any method to fit.

    The minimum norm then fails to interpolate where a user would expect it to, which gets a note.
    """
    inputs = fit_inputs(task.X, task.features, task.standardize)
    with threadpool_limits(1):
        if inputs.anchors is None:
            return factorise(inputs(task.X), _ROUNDING).lost
        # The kernel is positive definite on distinct rows.
        distinct = len(np.unique(inputs.anchors, axis=0))
        return distinct - inverse_root(inputs(task.X), KERNEL_ROUNDING)[1]


class Fold:
    """Scaling, features and every method, fitted on `rows`.

    All methods work on centred features, so the intercept is never part of a norm. For the NTK, the
    features are the kernel against these rows times its inverse root: their inner products are the
    kernel, and so the same linear methods apply.
    """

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
        """Returns any rows as this fold's centred features: its varying columns, or the NTK's."""
        centred = self._inputs(X) - self._centre
        return centred[:, self._columns] if self._root is None else centred @ self._root

    def _model(self, linear: Linear) -> FittedModel:
        """Folds the centring and the features into the weights, which then act on the inputs."""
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
            paths = [
                _probe_path(fits.X, fits.Y, s, len(STRENGTHS)) for s in self._scalings.values()
            ]
            return Linear(*map(np.concatenate, zip(*paths, strict=True)))
        if (optimizer := name.removesuffix(SPAN)) not in ADAPTIVE:
            return fits.family(name)
        if optimizer not in self._adaptive:
            W = _adaptive_weights(optimizer, fits.X, fits.Y - fits.paths.level, self._task.shape)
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
        """A method at its best setting, and that setting as text."""
        fits = self._fits
        if name == PROBE:
            scaling, best = divmod(_choose_probe(*self._held_out(name)), len(STRENGTHS))
            note, scales = list(self._scalings.items())[scaling]
            path = _probe_path(fits.X, fits.Y, scales, best + 1)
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
