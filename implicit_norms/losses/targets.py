"""The targets of every split, in the form that a loss takes them.

All splits are encoded together, since a small validation set may lack a class. Read alone, its
labels could get other signs or fewer columns than the training set's.

Concrete labels stay concrete, even inside a trace, so that a bad one raises at once.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import as_float, densify
from implicit_norms.core.checks import is_concrete, namespace, require, require_finite
from implicit_norms.core.flatten import as_targets
from implicit_norms.core.types import ArrayLike, PyTree
from implicit_norms.losses.base import Loss


def as_signs(y: ArrayLike, name: str = "y", *, among: PyTree = None) -> jax.Array:
    """-1 for the smaller label and +1 for the larger; NaN under a trace if there are more.

    `among` holds the labels of every split, since one split may lack a class.

    Labels of 0 and 1, or of -1 and +1, keep their usual meaning even if only one of them occurs.
    """
    y = as_float(y, name)
    xp = namespace(y, among)
    values = xp.asarray(y)
    parts = [xp.ravel(xp.asarray(part)) for part in jax.tree.leaves((y, among))]
    pool = xp.concatenate(parts)
    low, high = pool.min(), pool.max()
    # Each split may follow either convention. Beside -1 alone, 0 is the larger label instead.
    conventional = (low != -1) | (high != 0)
    for part in parts:
        conventional &= xp.all((part == 0) | (part == 1)) | xp.all(xp.abs(part) == 1)
    ok = conventional | ((low < high) & xp.all((pool == low) | (pool == high)))
    found = ""
    if is_concrete(ok) and not ok:
        distinct = np.unique(pool)
        found = f", but there are {len(distinct)}: {distinct[:5].tolist()}"
    require(
        ok,
        f"Classification needs two-valued labels in {name}, such as -1/+1 or 0/1{found}. "
        "Encode one class against the rest, or use the squared loss.",
    )
    positive = xp.where(conventional, values > 0, values == high)
    with jax.ensure_compile_time_eval():
        return jnp.asarray(xp.where(ok, xp.where(positive, 1.0, -1.0), np.nan), y.dtype)


_MOST_CLASSES = 10**6


def leaves_targets_alone(loss: Loss) -> bool:
    """True for a user's own loss that asks for nothing: its targets keep their type and shape."""
    return loss.targets == "any" and not loss.quadratic


def checked_targets(loss: Loss, y: ArrayLike, examples: int, name: str) -> jax.Array:
    """Floats of shape (n,) or (n, k); for a user's own loss, any numbers with n rows.

    Integers keep their type there, since a loss may index by them.
    """
    y = densify(y)
    if not leaves_targets_alone(loss):
        return as_targets(y, examples, name)
    given = namespace(y).asarray(y)
    if given.dtype.kind in "OSUMm" or given.shape[:1] != (examples,) or given.size == 0:
        raise ValueError(
            f"{name} must hold numbers, with one row for each of the {examples} examples; it has "
            f"shape {given.shape} and type {given.dtype}."
        )
    require_finite(given, name)
    with jax.ensure_compile_time_eval():
        targets = jnp.asarray(given)
    if given.dtype.kind in "iu" and is_concrete(given):
        require(np.asarray(targets) == given, f"{name} has integers too large for {targets.dtype}.")
    return targets


def token_labels(y: ArrayLike, shape: tuple[int, ...], ignored: int | None, name: str) -> jax.Array:
    """Class numbers as int32, for logits of this shape, which has the classes last."""
    xp, classes = namespace(y), shape[-1]
    given = xp.asarray(y)
    if given.shape != shape[:-1] or classes < 2 or given.dtype.kind not in "biuf":
        raise ValueError(
            f"{name} has shape {given.shape} and type {given.dtype}, but the logits have shape "
            f"{shape}. The softmax loss needs a class number for each row of two or more logits."
        )
    counts = xp.ones_like(given, bool) if ignored is None else given.astype(float) != ignored
    require(
        ~counts | ((given >= 0) & (given.astype(float) < classes) & (given % 1 == 0)),
        f"{name} must hold class numbers from 0 to {classes - 1}. Name any label that marks "
        "padding, as in ignore_label=-100.",
    )
    require(xp.any(counts), f"Every label in {name} is ignore_label.")
    with jax.ensure_compile_time_eval():
        return jnp.asarray(y if isinstance(y, jax.Array) else given, jnp.int32)


def count_classes(targets: Mapping[str, jax.Array]) -> int:
    """The width of rows of probabilities, or else one more than the largest class number."""
    for y in targets.values():
        if y.ndim == 2:
            return y.shape[1]
    if not is_concrete(targets):
        raise TypeError(
            "The number of classes cannot be read from traced labels. Pass one-hot rows for y, or "
            "w0 of shape (features, classes)."
        )
    classes = int(max(np.max(np.asarray(y)) for y in targets.values())) + 1
    require(classes <= _MOST_CLASSES, f"y must hold class numbers from 0, but has {classes - 1}.")
    return max(classes, 2)


def encoded(loss: Loss, targets: Mapping[str, jax.Array], outputs: int) -> dict[str, jax.Array]:
    """Signs or rows of probabilities, if the loss asks for them. The keys name the splits."""
    if loss.targets == "classes":
        return {name: _probabilities(y, outputs, name) for name, y in targets.items()}
    if loss.targets == "signs":
        labels = list(targets.values())
        signs = {name: as_signs(y, among=labels) for name, y in targets.items()}
        _refuse_smoothed(labels[0])
        return signs
    return dict(targets)


def _refuse_smoothed(y: jax.Array) -> None:
    """Two values such as 0.1 and 0.9 would otherwise pass silently for two hard classes."""
    xp = namespace(y)
    values = xp.asarray(y)
    require(
        xp.any(xp.abs(values) > 1) | xp.all(values % 1 == 0),
        "These labels look smoothed, but a built-in classification loss takes two hard classes. "
        "To train on them as they are, pass your own loss, such as "
        "loss=optax.sigmoid_binary_cross_entropy. If they are two classes, pass y == y.max().",
    )


def _probabilities(y: jax.Array, classes: int, name: str) -> jax.Array:
    """Class numbers (n,) as one-hot rows, or checked rows (n, classes) as they are."""
    if classes < 2:
        raise ValueError('loss="softmax" needs two or more outputs; for one, use "logistic".')
    require_finite(y, name)
    xp = namespace(y)
    values = xp.asarray(y)
    if y.ndim == 2:
        valid = (values >= 0) & (abs(values.sum(axis=1, keepdims=True) - 1) < 1e-2)
        require(valid, f"Each row of {name} must hold probabilities that sum to 1.")
        return y
    valid = (values >= 0) & (values < classes) & (values % 1 == 0)
    require(valid, f"{name} must hold class numbers from 0 to {classes - 1}, one for each output.")
    with jax.ensure_compile_time_eval():
        return jnp.asarray(values[:, None] == xp.arange(classes)[None, :], y.dtype)
