"""Fits every method that `compare` knows on one set of training rows, tuned on those alone."""

import dataclasses
import functools
import itertools
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.model_selection import KFold

from implicit_norms.comparison.fitted import FittedModel, fit_inputs
from implicit_norms.diagnostics.families import NORMS, STEPS, Families, choose, pad
from implicit_norms.diagnostics.rank import factorise

BASELINE, MIN_NORM, SPAN = "no features", "minimum norm", " + span"
MARGINS = ("maximum margin", "relative margin")
ADAPTIVE_STEPS, INNER_FOLDS = 300, 3
# Where two rows agree, the ReLU kernel's arc cosine keeps only half of float64's digits.
_KERNEL_CUTOFF = 1e-7
# Each optimizer's direction, and its step sizes in units of 1 / sqrt(d).
_ADAPTIVE = {
    "Adam": (optax.scale_by_adam(), np.geomspace(1e-4, 1e-1, 4)),
    "Adagrad": (optax.scale_by_rss(0.0, 1e-20), np.geomspace(1e-3, 1, 4)),
}


@dataclasses.dataclass(frozen=True)
class Task:
    """X (n, d) may hold NaN. Y (n, k) holds numbers, or ±1 for one class against the rest."""

    X: np.ndarray
    Y: np.ndarray
    classify: bool
    unlabeled: np.ndarray | None = None
    features: str = "raw"
    standardize: bool = True


def lost_directions(task: Task) -> int:
    """How many directions that the rows do span are too small for any method to fit."""
    inputs = fit_inputs(task.X, task.features, task.standardize)
    features = inputs(task.X)
    if inputs.anchors is None:
        return factorise(features).lost
    values = np.linalg.eigvalsh(features)
    # The kernel is positive definite on distinct rows.
    return len(np.unique(inputs.anchors, axis=0)) - int(
        np.sum(values > _KERNEL_CUTOFF * values[-1])
    )


@functools.partial(jax.jit, static_argnums=0)
def _descend(name: str, X: jax.Array, Y: jax.Array, rates: jax.Array) -> jax.Array:
    """Least squares from zero, for one output and step size a row. Zero rows of X do nothing."""
    direction = _ADAPTIVE[name][0]

    def step(_: int, carry: tuple[jax.Array, optax.OptState]) -> tuple[jax.Array, optax.OptState]:
        W, state = carry
        residual = jnp.matmul(W, X.T, precision="highest") - Y
        update, state = direction.update(jnp.matmul(residual, X, precision="highest"), state)
        return W - rates[:, None] * jnp.asarray(update), state

    start = jnp.zeros((len(Y), X.shape[1]), X.dtype)
    return jax.lax.fori_loop(0, ADAPTIVE_STEPS, step, (start, direction.init(start)))[0]


class _Fold:
    """Scaling, features and the intercept, fitted on `rows`."""

    def __init__(self, task: Task, rows: np.ndarray) -> None:
        self.task, X, Y = task, task.X[rows], task.Y[rows]
        self.inputs = fit_inputs(X, task.features, task.standardize)
        raw, self.root = self.inputs(X), None
        if task.features == "ntk":
            values, vectors = np.linalg.eigh(raw)
            kept = values > _KERNEL_CUTOFF * values[-1]
            self.root = vectors[:, kept] / np.sqrt(values[kept]) @ vectors[:, kept].T
        # No fold's features are larger; padding to this spares compilations.
        self.shape = task.X.shape if self.root is None else (len(task.X),) * 2
        self.centre, self.offset = raw.mean(0), Y.mean(0)
        unlabeled = None if task.unlabeled is None else self.features(task.unlabeled)
        self.fits = Families(self.features(X), Y - self.offset, unlabeled)

    def features(self, X: np.ndarray) -> np.ndarray:
        centred = self.inputs(X) - self.centre
        return centred if self.root is None else centred @ self.root

    def model(self, W: np.ndarray, intercept: np.ndarray) -> FittedModel:
        W = W if self.root is None else self.root @ W
        return FittedModel(self.inputs, W, intercept - self.centre @ W)

    def _adaptive(self, name: str) -> np.ndarray:
        X, Y, rates = self.fits.X, self.fits.Y, _ADAPTIVE[name][1]
        (d, k), n = (X.shape[1], Y.shape[1]), len(self.task.X)
        x_size, y_size = (np.sqrt(np.mean(array**2)) or 1.0 for array in (X, Y))
        arrays = (
            pad(X / x_size, *self.shape),
            np.tile(pad(Y / y_size, n, k).T, (len(rates), 1)),
            np.repeat(rates, k) / np.sqrt(d),
        )
        W = np.asarray(_descend(name, *(array.astype(np.float32) for array in arrays)), float)
        return W[:, :d].reshape(len(rates), k, d).transpose(0, 2, 1) * y_size / x_size

    def families(self) -> dict[str, np.ndarray]:
        """Each tuned method's weights, of shape (settings, d, k)."""
        fits = self.fits
        families = {
            "ridge": fits.ridge(),
            "early stopping": fits.early_stopping(),
            "covariance norm": fits.covariance_norm(),
            "covariance norm + early stopping": fits.covariance_stopping(),
        }
        for name in _ADAPTIVE:
            families[name] = self._adaptive(name)
            # Neither reads its parameters, so projecting once equals projecting at every step.
            families[name + SPAN] = fits.project(families[name])
        return families

    def setting(self, name: str, index: int) -> str:
        steps = [f"steps={count:.0f}" for count in STEPS]
        norms = [f"power={power:g} damping={damping:g}" for power, damping in NORMS]
        if name == "ridge":
            return f"alpha={self.fits.penalties()[index]:.9g}"
        if name.removesuffix(SPAN) in _ADAPTIVE:
            return f"step_size={_ADAPTIVE[name.removesuffix(SPAN)][1][index]:g}"
        both = list(map(" ".join, itertools.product(norms, steps)))
        return {"early stopping": steps, "covariance norm": norms}.get(name, both)[index]


def fit_all(
    task: Task, rows: np.ndarray, margins: Collection[str]
) -> dict[str, tuple[FittedModel, str]]:
    """Each method's model and tuned setting. A margin is left out if the rows are inseparable."""
    held_out: dict[str, list[np.ndarray]] = {}
    # Dealing out the rows in the order of their targets balances the inner folds.
    ordered = rows[np.lexsort(task.Y[rows].T)]
    order = np.concatenate([ordered[start::INNER_FOLDS] for start in range(INNER_FOLDS)])
    for train, test in KFold(INNER_FOLDS).split(order):
        inner = _Fold(task, order[train])
        features = inner.features(task.X[order[test]])
        for name, W in inner.families().items():
            held_out.setdefault(name, []).append(features @ W + inner.offset)

    fold = _Fold(task, rows)
    plain = fold.fits.min_norm()[0]
    fitted = {BASELINE: (fold.model(0 * plain, fold.offset), "")}
    fitted[MIN_NORM] = fold.model(plain, fold.offset), ""
    for name, W in fold.families().items():
        best = choose(np.concatenate(held_out[name], 1), task.Y[order], task.classify)
        fitted[name] = fold.model(W[best], fold.offset), fold.setting(name, best)
    for name in margins:
        found = fold.fits.margin(
            task.Y[rows], fold.shape, relative=name == MARGINS[1], intercept=True
        )
        if found is None:
            break
        fitted[name] = fold.model(*found), ""
    return fitted
