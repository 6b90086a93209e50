"""Linear models."""

from typing import Any

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import as_float, precise, working_dtype
from implicit_norms.core.checks import require_choice, require_finite, require_nonnegative
from implicit_norms.core.flatten import (
    Columns,
    as_rows,
    as_targets,
    starting_point,
)
from implicit_norms.core.labels import as_signs
from implicit_norms.geometry.preconditioners import as_preconditioner, require_fits
from implicit_norms.losses.base import LOSSES
from implicit_norms.problems.base import Problem, Split


class LinearProblem(Problem):
    """Predictions X w + offset under a loss that is a mean over examples and a sum over outputs.

    Every argument becomes an attribute. X is stored as a matrix, and classification labels as ±1.

    Args:
        X: shape (n, d), or a pytree shaped like the parameters with a leading example axis.
        y: shape (n,) or (n, k). For classification, any two values; the larger is positive.
        loss: `squared` (f - y)²/2, `logistic` log(1 + exp(-yf)), `exponential` exp(-yf) or
            `squared_hinge` max(0, 1 - yf)².
        validation, test: pairs (X, y), or triples (X, y, offset).
        w0: the start, shape (d,) or (d, k), or a pytree of d entries. Zero by default.
        unlabeled: more rows, shape (m, d), for optimizer factories to build preconditioners from.
        offset: shaped like y.
        teacher, covariance, noise_variance: the true weights, E[xx'] (in any form that a
            preconditioner takes; the identity by default) and σ², for the population risk.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0], [-1.0]], [1, 0], loss="squared_hinge")
    >>> problem.y.tolist(), float(problem.train_loss(problem.w0))
    ([1.0, -1.0], 1.0)
    """

    _static = ("loss", "columns")

    def __init__(
        self,
        X: Any,
        y: Any,
        loss: str = "squared",
        validation: Any = None,
        test: Any = None,
        w0: Any = None,
        *,
        unlabeled: Any = None,
        offset: Any = None,
        teacher: Any = None,
        covariance: Any = None,
        noise_variance: Any = 0.0,
    ) -> None:
        require_choice(loss, LOSSES, "loss")
        self.loss = loss
        rows, self.columns = as_rows(X)
        targets = as_targets(y, len(rows))
        dtype = working_dtype(rows, w0)
        self.X = _in_type(rows, dtype)
        splits = {"y": self._split((self.X, targets, offset), "", targets)}
        for name, given in (("validation", validation), ("test", test)):
            if given is not None:
                splits[name] = self._split(given, f"{name} ", targets)
        if LOSSES[loss].signed_labels:
            labels = [split.y for split in splits.values()]
            for name, split in splits.items():
                splits[name] = split._replace(y=as_signs(split.y, among=labels))
        _, self.y, self.offset = splits["y"]
        self.validation, self.test = splits.get("validation"), splits.get("test")
        self.w0 = jax.tree.map(
            lambda leaf: leaf if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf.astype(dtype),
            starting_point(X, self.X, targets, w0),
        )
        if working_dtype(self.w0) != dtype:
            self.w0 = jax.tree.map(lambda leaf: _in_type(leaf, dtype), self.w0)
        if w0 is not None:
            self.columns.matrix(self.w0, "X")
        self.unlabeled = None if unlabeled is None else self._rows(unlabeled, "unlabeled")
        self._set_population(X, teacher, covariance, noise_variance)

    def _rows(self, X: Any, name: str) -> jax.Array:
        if X is self.X:
            return X
        rows, columns = as_rows(X, name)
        if columns.size != self.columns.size or (
            columns.leaves and columns.leaves != self.columns.leaves
        ):
            raise ValueError(
                f"{name} has {_shown(columns)}, but the training X has {_shown(self.columns)}."
            )
        return _in_type(rows, self.X.dtype)

    def _split(self, given: Any, prefix: str, like: jax.Array) -> Split:
        if not isinstance(given, tuple | list) or len(given) not in (2, 3):
            raise ValueError(f"{prefix}must be a pair (X, y) or a triple (X, y, offset).")
        X, y, offset = Split(*given)
        rows = self._rows(X, f"{prefix}X")
        y = as_targets(y, len(rows), f"{prefix}y")
        if offset is not None:
            offset = _in_type(as_targets(offset, len(rows), f"{prefix}offset"), rows.dtype)
        for name, array in (("y", y), ("offset", offset)):
            if array is not None and array.shape[1:] != like.shape[1:]:
                raise ValueError(
                    f"{prefix}{name} has shape {array.shape}, but the training y has {like.shape}: "
                    "they need the same outputs."
                )
        return Split(rows, _in_type(y, rows.dtype), offset)

    def _set_population(self, X: Any, teacher: Any, covariance: Any, noise_variance: Any) -> None:
        self.teacher = self.covariance = None
        if teacher is not None:
            try:
                self.teacher = starting_point(X, self.X, self.y, teacher)
            except ValueError as error:
                raise ValueError(str(error).replace("w0", "teacher")) from None
        if teacher is not None or covariance is not None:
            self.covariance = as_preconditioner(covariance)
            require_fits(self.covariance, self.columns)
        self.noise_variance = as_float(noise_variance, "noise_variance")
        require_finite(self.noise_variance, "noise_variance")
        require_nonnegative(self.noise_variance, "noise_variance")

    def weight_matrix(self, params: Any) -> jax.Array:
        """The parameters as a (d, k) matrix."""
        return self.columns.matrix(params, "X", self.X.dtype)[0]

    @precise
    def predict(self, params: Any, X: Any) -> jax.Array:
        """X w for a matrix X: shape (m,) or (m, k)."""
        if self.y.ndim == 1:  # with w on the left, the lanes of a vmap need no transposing
            return jnp.inner(self.weight_matrix(params)[:, 0], jnp.asarray(X))
        return jnp.matmul(X, self.weight_matrix(params))


def _in_type(array: jax.Array, dtype: Any) -> jax.Array:
    with jax.ensure_compile_time_eval():
        return array if array.dtype == dtype else array.astype(dtype)


def _shown(columns: Columns) -> str:
    return f"leaves {dict(columns.leaves)}" if columns.leaves else f"{columns.size} columns"
