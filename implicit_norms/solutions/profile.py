"""How near given weights come to the optimum in each of several norms.

A norm's share is a ratio of at most 1: the least norm over the weights' own, or their margin over
the largest. It compares values, not weights, since an ℓ1 or ℓ∞ optimum need not be unique.

Finding the optimum is the costly part. A `Share` does that once and keeps only what scoring needs,
so a metric can call it at every recorded step of a run.
"""

import abc
import math
from collections.abc import Iterable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from implicit_norms.core.arrays import as_float, precise, safe_divide, safe_norm
from implicit_norms.core.checks import is_concrete, require, require_choice, require_finite
from implicit_norms.core.flatten import (
    Columns,
    as_arrays,
    gathered_data,
    gathered_rows,
    is_array_like,
    ravel,
    starting_point,
)
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import ArrayLike, Inputs, Params, PyTree
from implicit_norms.geometry.lp import lp_norm, schatten_norm
from implicit_norms.geometry.norm import Norm, Preconditioner
from implicit_norms.geometry.preconditioners import NormLike, as_norm
from implicit_norms.losses.base import Loss, LossLike
from implicit_norms.losses.named import LOSSES
from implicit_norms.models.network import settings_of, without_settings
from implicit_norms.solutions.equations import centred, orthonormal_equations
from implicit_norms.solutions.least_squares import min_norm_solution
from implicit_norms.solutions.margins import labelled_rows
from implicit_norms.solutions.max_margin import as_one_hot, max_margin_solution
from implicit_norms.solutions.solvers.least_norm import Flattened, warn_if_inaccurate

# A winner has at least this share, and leads the next norm by at least this much.
_WINNING_SHARE, _CLEAR_LEAD = 0.9, 0.02
_LARGEST_MISFIT = 0.01


class Share(Node, abc.ABC):
    """A function from weights to their share of an optimum. It is a pytree, and cheap to call."""

    _static = ("columns",)
    columns: Columns
    rows: Array

    @abc.abstractmethod
    def __call__(self, w: Params) -> Array: ...


class _MarginShare(Share):
    """For a classifier. `best` bounds the largest margin from above."""

    def __init__(
        self,
        X: Inputs,
        y: ArrayLike,
        norm: Norm,
        multiclass: bool,
        intercept: Array | None,
        like: Params | None,
    ) -> None:
        self.intercept = intercept
        self.rows, self.columns = gathered_rows(X)
        self.labels = as_one_hot(y, len(self.rows), None) if multiclass else labelled_rows(X, y)[1]
        shaped = norm
        vector = like is None or (is_array_like(like) and np.ndim(like) == 1)
        if is_array_like(X) and not (vector or multiclass or isinstance(norm, Preconditioner)):
            shaped = Flattened(norm, like)  # a flat X does not show the weights' shapes
        best = max_margin_solution(X, self.labels, norm=shaped, intercept=intercept is not None)
        require(
            best.separable,
            "No linear model separates this data, so it has no maximum margin to compare with.",
        )
        self.norm, self.best = norm, best.margin / (1 - best.gap)

    @precise
    def __call__(self, w: Params) -> Array:
        matrix, restore = self.columns.matrix(as_arrays(w, "w"), "X", self.rows.dtype)
        scores = self.rows @ matrix
        _require_outputs(scores, self.labels)
        if self.intercept is not None:
            scores += self.intercept.reshape(1, -1).astype(scores.dtype)
        # An example's margin is its signed score, or its own class's lead over the best rival.
        if self.labels.ndim == 1:
            margins = self.labels * scores[:, 0]
        else:
            rival = jnp.max(jnp.where(self.labels > 0, -jnp.inf, scores), axis=1)
            margins = jnp.sum(self.labels * scores, axis=1) - rival
        length = self.norm.norm(self.columns.without_frozen(restore(matrix)))
        return jnp.minimum(safe_divide(jnp.min(margins), length) / self.best, 1)


class _NormShare(Share):
    """For regression. `best` bounds the least norm from below."""

    def __init__(self, X: Inputs, y: ArrayLike, norm: Norm, w0: Params | None) -> None:
        self.rows, targets, self.columns = gathered_data(X, y)
        targets = targets.astype(self.rows.dtype)
        origin = starting_point(X, self.rows, targets, w0)
        self.start, _ = self.columns.matrix(origin, "X", self.rows.dtype)
        residual = targets.reshape(len(targets), -1) - self.rows @ self.start
        self.basis, self.coordinates, _, _ = orthonormal_equations(self.rows, residual)
        _, status = min_norm_solution(X, y, w0=w0, norm=norm, full_output=True)
        warn_if_inaccurate(status.ok)
        self.norm, self.best = norm, status.value * (1 - status.gap)

    def _parts(self, w: Params) -> tuple[Params, Array]:
        """The nearest solution's move from the start, and how much of the fit w lacks.

        A share compares norms among solutions, so w is first moved onto them by the shortest
        repair.
        """
        matrix, restore = self.columns.matrix(as_arrays(w, "w"), "X", self.rows.dtype)
        _require_outputs(matrix, self.start)
        move = matrix - self.start
        repair = self.basis.T @ (self.coordinates - self.basis @ move)
        misfit = safe_divide(safe_norm(self.rows @ repair), safe_norm(self.rows @ (move + repair)))
        return self.columns.without_frozen(restore(move + repair)), misfit

    @precise
    def misfit(self, w: Params) -> Array:
        return self._parts(w)[1]

    @precise
    def __call__(self, w: Params) -> Array:
        move, misfit = self._parts(w)
        length = self.norm.norm(move)
        share = jnp.where(length == 0, 1, jnp.minimum(safe_divide(self.best, length), 1))
        return share * jnp.maximum(1 - misfit, 0)


def _require_outputs(given: Array, like: Array) -> None:
    needed = like.shape[1] if like.ndim == 2 else 1
    if given.shape[1] != needed:
        raise ValueError(
            f"w has {given.shape[1]} columns, but y and the loss call for {needed}: one for each "
            "output, or for each class of the softmax loss."
        )


def _kind_of_target(loss: LossLike) -> str:
    """The loss's `Loss.targets`. A plain function counts as a loss for regression."""
    if isinstance(loss, str):
        require_choice(loss, LOSSES, "loss")
        return LOSSES[loss].targets
    return loss.targets if isinstance(loss, Loss) else "any"


@precise
def share_of_optimum(
    X: Inputs,
    y: ArrayLike,
    norm: NormLike,
    loss: LossLike = "squared",
    *,
    w0: Params | None = None,
    intercept: ArrayLike | None = None,
) -> Share:
    """Solve once, and return the function from weights to their `norm_profile` in this norm.

    `w0` also gives the weights' shapes, which a flat X lacks and a matrix norm needs.
    """
    kind, chosen = _kind_of_target(loss), as_norm(norm)
    if kind == "any":
        X, y, _ = centred(X, y, intercept is not None)
        return _NormShare(X, y, chosen, w0)
    shift = None if intercept is None else as_float(intercept, "intercept")
    return _MarginShare(X, y, chosen, kind == "classes", shift, w0)


class Profile(dict[str, float | Array], Node):
    """What `norm_profile` returns: a dictionary from each norm's name to a share of at most 1."""

    @property
    def winner(self) -> str | None:
        """The norm with a share of at least 0.9 that leads the next by 0.02, if there is one."""
        shares = {name: float(share) for name, share in self.items()}
        if not shares or any(map(math.isnan, shares.values())):
            return None
        first, *others = sorted(shares, key=shares.__getitem__, reverse=True)
        clear = all(shares[first] - shares[name] >= _CLEAR_LEAD for name in others)
        return first if clear and shares[first] >= _WINNING_SHARE else None

    def _flatten(self) -> tuple[list[tuple[PyTree, PyTree]], PyTree]:
        # A plain dict's keys would be sorted.
        return [(jax.tree_util.DictKey(name), share) for name, share in self.items()], tuple(self)

    @classmethod
    def _unflatten(cls, structure: PyTree, children: PyTree) -> Self:
        return cls(zip(structure, children, strict=True))


def default_norms(matrix: bool) -> dict[str, Norm]:
    """The named norms for a vector, or for a matrix. Estimators take the same names."""
    if not matrix:
        return {norm.name: norm for norm in map(lp_norm, (1, 1.5, 2, 3, math.inf))}
    norms = {norm.name: norm for norm in map(schatten_norm, (1, 2, math.inf))}
    return norms | {"max_entry": lp_norm(math.inf)}


def named_norms(norms: Mapping[str, NormLike] | Iterable[Norm] | Norm) -> dict[str, NormLike]:
    """The norms by name, from a dictionary, a list or a single one."""
    if isinstance(norms, Mapping):
        return dict(norms)
    listed = [norms] if isinstance(norms, Norm) else list(norms)
    named: dict[str, NormLike] = {norm.name: norm for norm in listed if isinstance(norm, Norm)}
    if len(named) < len(listed):
        raise ValueError(
            "norms must be inorm.Norm objects with different names. Otherwise name them yourself, "
            'as in {"mine": P, "l1": inorm.lp_norm(1)}.'
        )
    return named


def refuse_networks(w: Params, X: Inputs, caller: str) -> None:
    """Several arrays of weights on images or sequences are a network's."""
    if len(getattr(X, "shape", ())) > 2 and len(jax.tree.leaves(w)) > 1:
        raise ValueError(
            f"{caller} takes a linear model, whose X has shape (examples, features), not "
            f"{np.shape(X)}. For the norm that a network chose, call "
            "inorm.network_profile(problem, params)."
        )


def _count_outputs(w: Params, columns: Columns) -> int:
    """The number of columns of w as a (d, k) matrix, or an error that says what to pass."""
    try:
        return columns.matrix(w, "X")[0].shape[1]
    except ValueError as error:
        shapes = [np.shape(leaf) for leaf in jax.tree.leaves(w)]
        raise ValueError(
            "norm_profile judges a linear model, whose weights have an entry for each column of X, "
            f"or a row of outputs for each. X has {columns.size} columns, but w has the shapes "
            f"{shapes}. Pass a bias as intercept=. For a network, call "
            "inorm.network_profile(problem, params)."
        ) from error


def norm_profile(
    w: Params,
    X: Inputs,
    y: ArrayLike,
    loss: LossLike = "squared",
    norms: Mapping[str, NormLike] | Iterable[Norm] | None = None,
    *,
    w0: Params | None = None,
    intercept: ArrayLike | None = None,
) -> Profile:
    """Measures how near a linear model's weights come to the optimal weights in each norm.

    The measure is a share of at most 1, and 1 means that the weights are optimal in that norm.

    For a classification loss it is w's margin, min yᵢxᵢ'w / |w|, over the largest margin: negative
    if w misclassifies an example. For any other loss it is the least |v - w0| among the solutions v
    of X v = y, over |w - w0|. Weights that do not fit count as the nearest that do, times
    (1 - their relative misfit), with a warning if that misfit is over 1%. Each optimum is taken at
    the bound that its solver proves, so a share is never too high, and too low by at most the
    solver's duality gap.

    Args:
        w: shape (d,), (d, k) for k classes or outputs, or any pytree with d entries.
        X, y: the training data, as in `min_norm_solution` or `max_margin_solution`.
        loss: the loss that w was trained on, as a name, an `inorm.Loss` or a function.
        norms: a list of norms, or a dictionary that names norms or preconditioners. By default
            `l1`, `l1.5`, `l2`, `l3` and `linf`; for a matrix `nuclear`, `frobenius`, `spectral`
            and `max_entry`.
        w0: where training started, for regression.
        intercept: the value of the model's intercept, a number or one for each class. Each optimum
            then has an unpenalised intercept too. For regression only the weights are judged.

    Returns:
        A `Profile`, which is a dictionary from names to scalar shares. Its `.winner` is the name of
        a norm whose share is at least 0.9 and leads the others by 0.02, and otherwise None.

    >>> import implicit_norms as inorm
    >>> profile = inorm.norm_profile([0.0, 2.0], [[1.0, 2.0]], [4.0])
    >>> profile.winner, round(profile["l1"], 3), round(profile["linf"], 3)
    ('l1', 1.0, 0.667)
    """
    w, kind = as_arrays(without_settings(w, settings_of(w)), "w"), _kind_of_target(loss)
    require_finite(w, "w")
    if isinstance(intercept, bool):
        raise ValueError("intercept must be the model's own: a number, or one for each class.")
    refuse_networks(w, X, "norm_profile")
    rows, columns = gathered_rows(X)
    outputs = _count_outputs(w, columns)
    if kind != "any" and outputs > 1:  # w tells the number of classes, even if y is traced
        y, loss = as_one_hot(y, len(rows), outputs), "softmax"
    elif outputs == 1:  # the start gives the solver w's own shapes
        if kind == "any" and np.shape(y)[1:] == (1,):
            y = as_float(y, "y")[:, 0]
        if w0 is None or kind != "any":
            w0 = jax.tree.map(jnp.zeros_like, w)
        elif is_array_like(X) and (start := ravel(as_arrays(w0, "w0"))[0]).size == columns.size:
            w0 = ravel(w)[1](start)
    profile = Profile()
    for name, norm in (default_norms(outputs > 1) if norms is None else named_norms(norms)).items():
        share = share_of_optimum(X, y, norm, loss, w0=w0, intercept=intercept)
        if isinstance(share, _NormShare) and not profile:
            require(
                ~(share.misfit(w) > _LARGEST_MISFIT),
                "w misses the best fit to y by over 1%, which lowers all its shares. Train for "
                'longer or, for a classifier, name its loss, as in loss="logistic".',
                fatal=False,
                category=UserWarning,
            )
        value = share(w)
        profile[name] = float(value) if is_concrete(value) else value
    return profile
