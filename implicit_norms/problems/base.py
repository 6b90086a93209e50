"""What the training loop needs from a problem.

A subclass supplies the data and `predict`. From those, `Problem` builds the objective in two modes.
`train_loss` is for users: all examples, in evaluation mode. `value_and_grad` is for a step: one
`Batch`, in training mode, with the model's state and a random key.

The gradient is not taken of the mean loss as a whole. The `Loss` gives its own derivative in the
predictions, which stays accurate at large margins, and only the model is differentiated.

A subclass may override `train_loss` or `predict`. That is detected, and the shortcuts that assume
the usual form are then not taken.
"""

import abc
import types
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import as_float, precise_by_default, safe_divide, working_dtype
from implicit_norms.core.checks import namespace, require, require_choice, require_finite
from implicit_norms.core.flatten import Names, is_sharded
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import ArrayLike, Inputs, Key, Params, PyTree
from implicit_norms.losses.base import (
    Loss,
    LossLike,
    OwnLoss,
    TokenSoftmax,
    log_mean_value,
    mean_gradient,
    mean_value,
)
from implicit_norms.losses.named import LOSSES
from implicit_norms.models.network import Settings, count_examples, without_settings
from implicit_norms.tracing.functions import Live, UserFunction

Penalty: TypeAlias = Callable[[Params], jax.Array]


class Split(NamedTuple):
    """What a problem's `validation` and `test` hold.

    Attributes:
        X: the inputs, with a leading example axis.
        y: their targets.
        offset: None, or an array that is added to the predictions.
    """

    X: Inputs
    y: jax.Array
    offset: jax.Array | None = None


class TrainingSplit(Split):
    """The training examples, as against another split that happens to share their arrays."""


class Batch(NamedTuple):
    """Training examples. `weight` has mean 1 over the whole training set.

    So the mean over a random batch estimates the whole objective without bias, which it would not
    if each batch's weights were normalised apart.
    """

    X: Inputs
    y: jax.Array
    offset: jax.Array | None
    weight: jax.Array | None


class Problem(Node, abc.ABC):
    """Data, a loss and a starting point. A pytree, so it passes through jit, vmap and grad.

    The objective is sum(weight * loss) / sum(weight) + penalty(params).
    """

    _static: ClassVar[tuple[str, ...]] = ("_loss_name",)
    _column_names: Names = None
    settings: Settings = ()
    X: Inputs
    y: jax.Array
    w0: Params
    offset: jax.Array | None = None
    validation: Split | None = None
    test: Split | None = None
    sample_weight: jax.Array | None = None
    penalty_fn: UserFunction | None = None
    augment_fn: UserFunction | None = None
    state: PyTree = None
    # Whatever else the maker of a problem hands to optimizer factories and metrics.
    extras: Mapping[str, PyTree] = types.MappingProxyType({})
    _loss_name: str | None = None
    _output_shape: tuple[int, ...] | None = None
    _own_loss: OwnLoss | None = None
    # What "softmax" means, if the labels are kept as class numbers.
    token_loss: TokenSoftmax | None = None

    def __setstate__(self, state: dict[str, object]) -> None:
        # Pickles from release 0.1 hold the name as `loss`.
        super().__setstate__({"_loss_name" if k == "loss" else k: v for k, v in state.items()})

    def _set_loss(self, loss: LossLike, weighted: bool) -> None:
        if isinstance(loss, str):
            require_choice(loss, LOSSES, "loss")
            self._loss_name, self._own_loss = loss, None
        else:
            self._loss_name = None
            self._own_loss = loss if isinstance(loss, OwnLoss) else OwnLoss(loss, weighted)

    def _set_weights_and_penalty(self, weights: ArrayLike | None, penalty: Penalty | None) -> None:
        if weights is not None:
            self.sample_weight = as_float(weights, "sample_weight")
            if self.sample_weight.shape != self.y.shape[:1]:
                raise ValueError(
                    f"sample_weight must have shape {self.y.shape[:1]}, one entry for each "
                    f"training example, not {self.sample_weight.shape}."
                )
            require_finite(self.sample_weight, "sample_weight")
            values = namespace(self.sample_weight).asarray(self.sample_weight)
            require(values >= 0, "sample_weight has a negative entry.")
            require(values.sum() > 0, "sample_weight is zero for every example.")
        if penalty is not None:
            if not callable(penalty):
                raise TypeError(
                    "penalty must be a function of the parameters, such as "
                    f"lambda w: 0.01 * jnp.sum(w**2), not {penalty!r}."
                )
            value = jax.eval_shape(lambda w: jnp.asarray(penalty(w)), self.w0)
            if value.shape:
                raise ValueError(f"penalty must return a scalar, not shape {value.shape}.")
            self.penalty_fn = penalty if isinstance(penalty, UserFunction) else Live(penalty)

    @abc.abstractmethod
    def predict(self, params: Params, X: Inputs) -> jax.Array:
        """The model's outputs on X, in evaluation mode and without any offset."""

    @property
    def loss(self) -> LossLike:
        """The loss as it was given."""
        own = self._own_loss
        if own is None:
            return str(self._loss_name)
        return own if own.given is None else own.given.function

    @loss.setter
    def loss(self, loss: LossLike) -> None:
        self._set_loss(loss, weighted=self.sample_weight is not None)

    @property
    def criterion(self) -> Loss:
        """The loss as a `Loss`, however it was given."""
        if self.token_loss is not None and self._loss_name == "softmax":
            return self.token_loss
        return self._own_loss or LOSSES[str(self._loss_name)]

    @property
    def training_split(self) -> TrainingSplit:
        return TrainingSplit(self.X, self.y, self.offset)

    @property
    def full_batch(self) -> Batch:
        weight = self.sample_weight
        if weight is not None and isinstance(loss := self.criterion, TokenSoftmax):
            labels = loss.counts(self.y).reshape(len(weight), -1).sum(axis=1)
            return Batch(
                *self.training_split, safe_divide(weight, jnp.average(weight, weights=labels))
            )
        return Batch(*self.training_split, None if weight is None else weight / jnp.mean(weight))

    def rows_of(self, batch: Batch, rows: jax.Array) -> Batch:
        whole = jax.sharding.PartitionSpec() if is_sharded(batch) else None
        return jax.tree.map(lambda array: array.at[rows].get(out_sharding=whole), batch)

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one example's predictions."""
        return self.y.shape[1:] if self._output_shape is None else self._output_shape

    @property
    def dtype(self) -> jnp.dtype:
        """The type of the predictions: that of the parameters, and at least float32."""
        return working_dtype(self.w0)

    @property
    def has_own_objective(self) -> bool:
        """Whether a subclass has replaced `train_loss`, so that nothing is known of its form."""
        return type(self).train_loss is not Problem.train_loss

    @property
    def draws_randomness(self) -> bool:
        """Whether a run on full batches depends on its key."""
        return False

    def starting_state(self, key: Key) -> PyTree:
        return self.state

    def with_state(self, state: PyTree) -> Self:
        """The same problem, for parameters that go with this state of the model."""
        return self

    def outputs(self, params: Params, split: Split | Batch) -> jax.Array:
        outputs = self.predict(params, split.X)
        return outputs if split.offset is None else outputs + split.offset

    def training_outputs(
        self, params: Params, batch: Batch, state: PyTree, key: Key
    ) -> tuple[jax.Array, PyTree]:
        return self.outputs(params, batch), state

    def penalised(self, value: jax.Array, params: Params) -> jax.Array:
        if self.penalty_fn is None:
            return value
        return value + self.penalty_fn(without_settings(params, self.settings))

    def train_loss(self, params: Params) -> jax.Array:
        """Returns the objective on the training examples, a scalar, in evaluation mode.

        Differentiate it in your own training loop.
        """
        batch = self.full_batch
        value = mean_value(self.criterion, self.outputs(params, batch), batch.y, batch.weight)
        return self.penalised(value, params)

    def validation_loss(self, params: Params) -> jax.Array:
        """Returns the mean loss on the validation examples, with no weights or penalty.

        >>> import implicit_norms as inorm
        >>> problem = inorm.LinearProblem([[1.0]], [1.0], validation=([[2.0]], [4.0]))
        >>> float(problem.validation_loss(problem.w0))
        8.0
        """
        return self._mean_loss(params, self.split("validation"))

    def test_loss(self, params: Params) -> jax.Array:
        """Returns the same as `validation_loss`, on the test examples."""
        return self._mean_loss(params, self.split("test"))

    def _mean_loss(self, params: Params, split: Split) -> jax.Array:
        return mean_value(self.criterion, self.outputs(params, split), split.y, None)

    def split(self, name: str) -> Split:
        split = self.training_split if name == "train" else getattr(self, name)
        if split is None:
            raise ValueError(
                f"The {name} metrics need {name} data: give the problem {name}=(X, y)."
            )
        return split

    def augmented(self, batch: Batch, key: Key) -> Batch:
        """The batch as `augment_fn` changes it."""
        assert self.augment_fn is not None
        pair = self.augment_fn(key, batch.X, batch.y)
        require(isinstance(pair, tuple | list) and len(pair) == 2, "augment must return (x, y).")
        x, y = pair[0], jnp.asarray(pair[1])
        require(
            y.shape == batch.y.shape and count_examples(x, "augment's x") == len(y),
            f"augment got y of shape {batch.y.shape}, and returned one of shape {y.shape}. It must "
            "keep that shape, and the number of examples.",
        )
        require(
            jnp.issubdtype(batch.y.dtype, jnp.floating)
            or not jnp.issubdtype(y.dtype, jnp.floating),
            "augment must keep whole-number labels whole. To mix them, give y as one-hot rows.",
        )
        return batch._replace(X=x, y=y.astype(batch.y.dtype))

    def value(self, params: Params, batch: Batch, state: PyTree, key: Key) -> jax.Array:
        """The objective on a batch, in training mode."""
        if self.has_own_objective:
            return self.with_state(state).train_loss(params)
        outputs, _ = self.training_outputs(params, batch, state, key)
        return self.penalised(mean_value(self.criterion, outputs, batch.y, batch.weight), params)

    def log_value(self, params: Params, batch: Batch, state: PyTree, key: Key) -> jax.Array:
        """The logarithm of `value`, for an objective that is the mean loss alone."""
        outputs, _ = self.training_outputs(params, batch, state, key)
        return log_mean_value(self.criterion, outputs, batch.y, batch.weight)

    @precise_by_default
    def value_and_grad(
        self, params: Params, batch: Batch, state: PyTree, key: Key
    ) -> tuple[jax.Array, Params, PyTree]:
        """`value`, its gradient, and the model's next state."""
        return self._value_and_grad(params, batch, state, key)

    def _value_and_grad(
        self, params: Params, batch: Batch, state: PyTree, key: Key
    ) -> tuple[jax.Array, Params, PyTree]:
        if self.has_own_objective:
            return *jax.value_and_grad(self.with_state(state).train_loss)(params), state
        outputs, pull_back, state = self._linearised(params, batch, state, key)
        value = mean_value(self.criterion, outputs, batch.y, batch.weight)
        (gradient,) = pull_back(mean_gradient(self.criterion, outputs, batch.y, batch.weight))
        if self.penalty_fn is not None:
            gradient = jax.tree.map(jnp.add, gradient, jax.grad(self.penalty_fn)(params))
        return self.penalised(value, params), gradient, state

    def _linearised(
        self, params: Params, batch: Batch, state: PyTree, key: Key
    ) -> tuple[jax.Array, Callable[[jax.Array], tuple[Params]], PyTree]:
        """The predictions, the map from their slopes to the gradient, and the next state."""
        return jax.vjp(lambda w: self.training_outputs(w, batch, state, key), params, has_aux=True)

    def for_full_batches(self) -> Self:
        """The same problem, with what makes repeated steps on all its examples quicker."""
        return self

    def detached(self, batch_sizes: Sequence[int]) -> Self:
        """The same problem, with snapshots of the user's functions for the shapes of a run.

        What they close over then moves with the problem, out of a trace or into a stack of seeds.
        """
        problem = self
        if self.penalty_fn is not None:
            problem = problem._replace(penalty_fn=self.penalty_fn.detached([(self.w0,)]))
        if self._own_loss is not None:
            outputs = jax.eval_shape(lambda: self.outputs(self.w0, self.training_split))
            splits = [s for s in (self.training_split, self.validation, self.test) if s]
            targets = [(len(split.y), split.y) for split in splits]
            batches = [
                (_with_rows(outputs, rows), _with_rows(y, rows))
                for rows, y in [*targets, *((size, self.y) for size in batch_sizes)]
            ]
            problem = problem._replace(_own_loss=self._own_loss.detached(batches))
        return problem

    def _check_own_loss(self, advice: str) -> None:
        """Traces a user's loss once, so that a mistake in its shapes raises here, with `advice`."""
        if self._own_loss is not None:
            outputs = jax.eval_shape(lambda: self.outputs(self.w0, self.training_split))
            try:
                jax.eval_shape(lambda f: self.criterion.value(f, self.y), outputs)
            except (AssertionError, IndexError, TypeError, ValueError) as error:
                error.add_note(
                    f"The loss got predictions of shape {outputs.shape} and {self.y.dtype} "
                    f"targets of shape {self.y.shape}. {advice}"
                )
                raise
            if self.sample_weight is not None:
                self._own_loss.require_mean_of_examples(outputs, self.y)


def _with_rows(array: jax.Array | jax.ShapeDtypeStruct, rows: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((rows, *array.shape[1:]), array.dtype)


class BatchObjective:
    """The objective on one batch, as optimizers get it in `value_fn=`.

    Attributes:
        params: all the parameters in this step, of which `optax.partition` may hide some.
    """

    def __init__(
        self, problem: Problem, params: Params, batch: Batch, state: PyTree, key: Key
    ) -> None:
        self._problem, self._context = problem, (batch, state, key)
        self.params = params
        plain = problem.penalty_fn is None and not problem.has_own_objective
        self.has_exponential_tail = plain and problem.criterion.has_exponential_tail

    def __call__(self, params: Params) -> jax.Array:
        return self._problem.value(params, *self._context)

    def log_value(self, params: Params) -> jax.Array:
        if not self.has_exponential_tail:
            return jnp.log(self(params))
        return self._problem.log_value(params, *self._context)

    def gradient_of_each_example(self) -> Params:
        """Leaves with a leading example axis, whose mean is the gradient."""
        problem, (batch, state, key) = self._problem, self._context
        require(
            not problem.has_own_objective,
            f"The optimizer needs a gradient for each example, but {type(problem).__name__} "
            "overrides train_loss. State the objective with loss=, sample_weight= and penalty=.",
        )

        def gradient(row: jax.Array) -> Params:
            example = problem.rows_of(batch, row[None])
            return jax.grad(problem.value)(
                self.params, example, state, jax.random.fold_in(key, row)
            )

        return jax.vmap(gradient)(jnp.arange(len(batch.y)))


def require_problem(problem: object) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(
            f"Expected a problem like inorm.LinearProblem(X, y), not a {type(problem).__name__}."
        )
