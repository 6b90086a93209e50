"""Linear models, and a network's first-order expansion as one.

X is always stored as an (n, d) matrix, and `columns` remembers the layout that it came in. The
parameters keep the user's own structure, which matters to optimizers that treat leaves apart.

A step is two matrix products, and a sweep runs millions of them. So both are written by hand, in
the order that needs no transposes once `vmap` has stacked the weights of many runs.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from implicit_norms.core.arrays import as_float, densify, precise_by_default, working_dtype
from implicit_norms.core.checks import require_finite, require_nonnegative
from implicit_norms.core.flatten import (
    Columns,
    as_rows,
    as_targets,
    cast_like,
    column_names,
    in_order_of,
    is_array_like,
    is_sharded,
    ravel,
    starting_point,
)
from implicit_norms.core.types import ArrayLike, DType, Inputs, Key, Params, PyTree, ScalarLike
from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.geometry.preconditioners import as_preconditioner, require_fits
from implicit_norms.losses.base import LossLike
from implicit_norms.losses.targets import (
    checked_targets,
    count_classes,
    encoded,
    leaves_targets_alone,
)
from implicit_norms.models.network import settings_of, without_settings
from implicit_norms.problems.base import Batch, Penalty, Problem, Split

# Up to this size, X is also kept transposed, which makes X w quicker on a CPU.
_LARGEST_TRANSPOSED_BYTES = 2**24


class LinearProblem(Problem):
    """A linear model with its data, loss and starting point, for `train` and `sweep`.

    The predictions are X w + offset, and the objective is sum(weight * loss) / sum(weight) +
    penalty(w).

    Every argument but the penalty becomes an attribute. X is stored as a matrix, two-class labels
    as ±1, and class numbers as one-hot rows.

    A mini-batch keeps each example's weight relative to the whole training set, so its gradient is
    unbiased. Sample weights need each example's own loss, so a loss that returns a mean over a
    batch's unmasked labels is refused with them.

    A built-in classification loss refuses labels such as 0.1 and 0.9, which may be smoothed or may
    name two classes. To train on them as they are, pass `loss=optax.sigmoid_binary_cross_entropy`.
    A subclass may override `predict` or `train_loss`. It then gets no shortcut, and an overridden
    `train_loss` needs full batches.

    Args:
        X: shape (n, d), or a pytree shaped like the parameters with a leading example axis. A
            sparse matrix is made dense. Later data frames are matched to X by column name.
        y: shape (n,) or (n, k). For two classes, any two values; the larger is positive. For
            `softmax`, class numbers from 0, or rows that sum to 1.
        loss: `squared` (f - y)²/2, `logistic` log(1 + exp(-yf)), `exponential` exp(-yf),
            `squared_hinge` max(0, 1 - yf)² or `softmax`, whose weights are (d, classes). Or a
            `Loss`, or a function of (predictions, targets) such as `optax.huber_loss`, which gets
            y as given and returns a value for each example or the batch's mean.
        validation, test: pairs (X, y), or triples (X, y, offset).
        w0: the start, shape (d,) or (d, k), or a pytree of d entries. Zero by default. Under your
            own loss its shape sets that of the predictions, as class numbers need.
        sample_weight: shape (n,), for the training examples.
        penalty: a function from the parameters to a scalar.
        unlabeled: more rows, shape (m, d), for the functions that make optimizers to build
            preconditioners from.
        offset: shaped like the predictions.
        teacher, covariance, noise_variance: the true weights, E[xx'] (in any form that a
            preconditioner takes; the identity by default) and σ², for the population risk.

    >>> import optax, implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0], [-1.0]], [1, 0], loss="squared_hinge")
    >>> problem.y.tolist(), float(problem.train_loss(problem.w0))
    ([1.0, -1.0], 1.0)
    >>> robust = inorm.LinearProblem([[1.0]], [3.0], loss=optax.huber_loss)
    >>> float(robust.train_loss(robust.w0))
    2.5
    """

    _static = ("_loss_name", "columns", "_output_shape", "_column_names")
    _transposed: jax.Array | None = None

    def __init__(
        self,
        X: Inputs,
        y: ArrayLike,
        loss: LossLike = "squared",
        validation: Sequence[Inputs] | None = None,
        test: Sequence[Inputs] | None = None,
        w0: Params | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        penalty: Penalty | None = None,
        unlabeled: Inputs | None = None,
        offset: ArrayLike | None = None,
        teacher: Params | None = None,
        covariance: Preconditioner | ArrayLike | None = None,
        noise_variance: ScalarLike = 0.0,
    ) -> None:
        self._set_loss(loss, weighted=sample_weight is not None)
        rows, self.columns = as_rows(X)
        self._column_names = column_names(X)
        dtype = working_dtype(rows, w0)
        self.X = _in_type(rows, dtype)
        given = {"": (self.X, y, offset), "validation ": validation, "test ": test}
        splits = self._splits({name: s for name, s in given.items() if s is not None}, w0)
        _, self.y, self.offset = splits[""]
        self.validation, self.test = splits.get("validation "), splits.get("test ")
        self.w0 = jax.tree.map(
            lambda leaf: leaf if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf.astype(dtype),
            starting_point(X, self.X, self.output_shape, w0),
        )
        if working_dtype(self.w0) != dtype:
            self.w0 = jax.tree.map(lambda leaf: _in_type(leaf, dtype), self.w0)
        if w0 is not None:
            self.columns.matrix(self.w0, "X")
        self.unlabeled = None if unlabeled is None else self._rows(unlabeled, "unlabeled")
        self._set_population(X, teacher, covariance, noise_variance)
        self._set_weights_and_penalty(sample_weight, penalty)
        self._check_own_loss("For several outputs an example, pass w0 of shape (d, outputs).")

    def _rows(self, X: Inputs, name: str) -> jax.Array:
        """Another split's inputs as a matrix with the training X's columns and type."""
        if X is self.X:
            return X
        rows, columns = as_rows(in_order_of(self._column_names, X, name), name)
        if columns.size != self.columns.size or (
            columns.leaves and columns.leaves != self.columns.leaves
        ):
            raise ValueError(
                f"{name} has {_shown(columns)}, but the training X has {_shown(self.columns)}."
            )
        return _in_type(rows, self.X.dtype)

    def _splits(self, given: dict[str, Sequence[Inputs]], w0: Params | None) -> dict[str, Split]:
        """The keys are prefixes for messages."""
        loss, rows, targets = self.criterion, {}, {}
        for prefix, split in given.items():
            if not isinstance(split, tuple | list) or len(split) not in (2, 3):
                raise ValueError(f"{prefix}must be a pair (X, y) or a triple (X, y, offset).")
            rows[prefix] = self._rows(split[0], f"{prefix}X")
            y = in_order_of(column_names(given[""][1]), split[1], f"{prefix}y")
            y = checked_targets(loss, y, len(rows[prefix]), f"{prefix}y")
            targets[f"{prefix}y"] = y if leaves_targets_alone(loss) else _in_type(y, self.X.dtype)
        self._output_shape = shape = self._shape_of_outputs(targets, w0)
        targets = encoded(loss, targets, int(np.prod(shape)))
        splits = {}
        for prefix, split in given.items():
            y, offset = targets[f"{prefix}y"], Split(*split).offset
            _require_outputs(y, targets["y"].shape[1:], f"{prefix}y")
            if offset is not None:
                offset = _in_type(as_targets(offset, len(y), f"{prefix}offset"), self.X.dtype)
                _require_outputs(offset, shape, f"{prefix}offset")
            splits[prefix] = Split(rows[prefix], y, offset)
        return splits

    def _shape_of_outputs(
        self, targets: dict[str, jax.Array], w0: Params | None
    ) -> tuple[int, ...]:
        """The shape of one example's predictions: the targets' or, if they are free, w0's."""
        loss, y, features = self.criterion, targets["y"], self.X.shape[1]
        leaves: list[Params] = [w0] if is_array_like(w0) else jax.tree.leaves(w0)
        shapes = [np.shape(leaf) for leaf in leaves]
        from_start = None
        if len(shapes) == 1 and len(shapes[0]) == 2 and shapes[0][0] == features:
            from_start = shapes[0][1:]
        if loss.targets == "classes":
            return from_start if from_start and y.ndim == 1 else (count_classes(targets),)
        # One column beside a vector would broadcast to (n, n), so there the targets decide.
        would_broadcast = {from_start or (), y.shape[1:]} == {(), (1,)}
        if leaves_targets_alone(loss) and w0 is not None and not would_broadcast:
            return from_start or ()
        return y.shape[1:2]

    def _set_population(
        self,
        X: Inputs,
        teacher: Params | None,
        covariance: Preconditioner | ArrayLike | None,
        noise_variance: ScalarLike,
    ) -> None:
        """Keeps what is known of the distribution, for the metrics of population risk."""
        self.teacher = self.covariance = None
        if teacher is not None:
            self.teacher = starting_point(X, self.X, self.output_shape, teacher, "teacher")
        if teacher is not None or covariance is not None:
            self.covariance = as_preconditioner(covariance)
            require_fits(self.covariance, self.columns)
        self.noise_variance = as_float(noise_variance, "noise_variance")
        require_finite(self.noise_variance, "noise_variance")
        require_nonnegative(self.noise_variance, "noise_variance")

    @property
    def has_own_predictions(self) -> bool:
        """Whether a subclass has replaced `predict`, so that it may not be X w."""
        return type(self).predict is not LinearProblem.predict

    def weight_matrix(self, params: Params) -> jax.Array:
        """The parameters as a (d, k) matrix."""
        arrays = without_settings(params, settings_of(params))
        return self.columns.matrix(arrays, "X", self.X.dtype)[0]

    @precise_by_default
    def predict(self, params: Params, X: Inputs) -> jax.Array:
        """Returns X w for an (m, d) matrix X: shape (m,), or (m, k) for k outputs."""
        weights = self.weight_matrix(params)
        X = jnp.asarray(densify(in_order_of(self._column_names, X, "X")))
        if weights.shape[1] > 1:
            return X @ weights
        outputs = jnp.inner(weights[:, 0], X)  # w on the left: a vmap's lanes need no transposing
        return outputs.reshape(-1, *self.output_shape) if self.output_shape else outputs

    def rows_of(self, batch: Batch, rows: jax.Array) -> Batch:
        # A linearised network has several rows of X for each example.
        chosen = super().rows_of(batch._replace(X=batch.X.reshape(len(batch.y), -1)), rows)
        return chosen._replace(X=chosen.X.reshape(-1, batch.X.shape[1]))

    def for_full_batches(self) -> Self:
        if self.X.size * self.X.dtype.itemsize > _LARGEST_TRANSPOSED_BYTES or is_sharded(self):
            return self
        return self._replace(_transposed=jax.lax.optimization_barrier(self.X.T))

    def _linearised(
        self, params: Params, batch: Batch, state: PyTree, key: Key
    ) -> tuple[jax.Array, Callable[[jax.Array], tuple[Params]], PyTree]:
        if self.has_own_predictions or is_sharded(batch):
            return super()._linearised(params, batch, state, key)
        # The weights go on the left of both products: under vmap the lanes then stay the leading
        # axis, and the loop holds no transposes.
        weights, examples = self.weight_matrix(params).T, len(batch.y)
        if self._transposed is None:
            outputs = jnp.inner(weights, batch.X)
        else:
            outputs = weights @ self._transposed
        outputs = outputs.T.reshape(examples, *self.output_shape)

        def pull_back(slopes: jax.Array) -> tuple[Params]:
            _, restore = self.columns.matrix(optax.tree.zeros_like(params), "X")
            return (cast_like(restore((slopes.reshape(len(batch.X), -1).T @ batch.X).T), params),)

        return outputs if batch.offset is None else outputs + batch.offset, pull_back, state


def _require_outputs(array: jax.Array, shape: tuple[int, ...], name: str) -> None:
    if array.shape[1:] != shape:
        raise ValueError(
            f"{name} has shape {array.shape}, but a training example has outputs of shape {shape}: "
            "they need the same outputs."
        )


def _in_type(array: jax.Array, dtype: DType) -> jax.Array:
    with jax.ensure_compile_time_eval():
        return array if array.dtype == dtype else array.astype(dtype)


def _shown(columns: Columns) -> str:
    return f"leaves {dict(columns.leaves)}" if columns.leaves else f"{columns.size} columns"


class JointOutputs(LinearProblem):
    """Each example has k rows of X, whose predictions the loss reads together.

    y and the offsets keep one row an example.
    """

    def __init__(
        self,
        model: Problem,
        splits: Mapping[str, Split],
        unlabeled: jax.Array | None,
        penalty: Penalty | None,
    ) -> None:
        X, y, offset = splits["train"]
        super().__init__(X, jnp.zeros(len(X)), unlabeled=unlabeled, penalty=penalty)
        self._set_loss(model.loss, weighted=model.sample_weight is not None)
        self.token_loss = model.token_loss
        self.y, self.offset, self.sample_weight = y, offset, model.sample_weight
        self.validation, self.test = splits.get("validation"), splits.get("test")
        self._output_shape = jnp.asarray(offset).shape[1:]


def linear_problem(
    model: Problem, splits: Mapping[str, Split], features: Mapping[str, jax.Array]
) -> LinearProblem:
    """`features` has a matrix for each of `splits`, and may have one for `unlabeled`.

    The model's own outputs at its start become the offsets, so the weights start at zero. A loss
    that sums over outputs takes each as an example of its own. Any other needs `JointOutputs`.
    """
    expanded = {
        name: Split(features[name], split.y, model.predict(model.w0, split.X))
        for name, split in splits.items()
    }
    unlabeled, loss = features.get("unlabeled"), model.criterion
    if loss.targets == "classes" or leaves_targets_alone(loss):
        return JointOutputs(model, expanded, unlabeled, _penalty_of_step(model, 1))
    flat = {
        name: (X, y.ravel(), jnp.asarray(start).ravel()) for name, (X, y, start) in expanded.items()
    }
    X, y, offset = flat.pop("train")
    outputs, weights = len(y) // len(model.y), model.sample_weight
    return LinearProblem(
        X,
        y,
        loss=model.loss,
        validation=flat.get("validation"),
        test=flat.get("test"),
        offset=offset,
        unlabeled=unlabeled,
        sample_weight=None if weights is None else jnp.repeat(weights, outputs),
        penalty=_penalty_of_step(model, outputs),
    )


def _penalty_of_step(model: Problem, divisor: int) -> Penalty | None:
    """The model's penalty as a function of the flat step θ - θ0, over `divisor`."""
    if (penalty := model.penalty_fn) is None:
        return None
    start, restore = ravel(model.w0)
    return lambda step: penalty(restore(start + step)) / divisor
