"""Any network as a problem.

The optimizer sees only `w0`: the user's pytree with None for all that is not trained. The rest
stays inside a `models.network.Model`, which joins the two for each call.

A stateful model also has a state, such as running statistics, which the loop carries beside the
optimizer's. The problem holds only the first one. Scoring trained parameters with that would be
quietly wrong, so `predict` refuses to, if the outputs depend on it.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import densify, in_network_precision, is_sparse
from implicit_norms.core.checks import require, require_finite, trees_equal
from implicit_norms.core.flatten import cast_like, column_names, in_order_of, is_sharded
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import ArrayLike, Inputs, Key, Params, PyTree
from implicit_norms.losses.base import LossLike, TokenSoftmax
from implicit_norms.losses.targets import (
    checked_targets,
    encoded,
    leaves_targets_alone,
    token_labels,
)
from implicit_norms.models import modes, network
from implicit_norms.models.jacobian import DetachedModel, Jacobian, batch_shaped
from implicit_norms.models.network import ApplyFn, Model, StatefulApplyFn, StatefulModel, Trainable
from implicit_norms.problems.base import Batch, Penalty, Problem, Split
from implicit_norms.problems.linear import LinearProblem, linear_problem
from implicit_norms.tracing.functions import Live
from implicit_norms.tracing.rows import treats_rows_apart
from implicit_norms.tracing.staging import shapes_of, summarise, trace

if TYPE_CHECKING:
    from flax import nnx

Augment: TypeAlias = Callable[[Key, Inputs, jax.Array], tuple[Inputs, jax.Array]]
# The largest array of a chunk. A CPU's cache likes it small, and an accelerator needs work.
_CHUNK_BYTES = {"cpu": 2**21, "accelerator": 2**26}
# A split that would make fewer chunks than this is evaluated whole.
_LEAST_CHUNKS = 8


class Chunks(NamedTuple):
    """How many rows to evaluate at once, and whether the loss too may be taken chunk by chunk."""

    size: int
    reduces: bool = False


def _long_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


class ModelProblem(Problem):
    """Any model `apply_fn(params, x)` with its data and loss, for `train` and `sweep`.

    For a fresh initialisation per seed, give `sweep` a function from a key to a problem. For
    dropout or batch normalisation, use `stateful` or `from_nnx`.

    This constructor freezes running statistics, and refuses a model that is in training mode.

    A batch in which no label counts has a loss and a gradient of 0. With `sample_weight`, each
    label has its example's weight, in the training loss and the training accuracy.

    `augment` gets one-hot rows for one class an example, so that mixup works; class numbers for
    tokens or with `ignore_label`; and -1 or +1 for two classes. It may change the shape of an
    example of x. Its key in step t, counted from 0, is `fold_in(fold_in(key, 0x6175676D), t)` for
    the run's key, so a resumed run draws the same.

    Args:
        apply_fn, params, x, trainable: as in `ntk.empirical_features`.
        y: shape (n,) or (n, outputs). For `softmax`, class numbers from 0, or rows that sum to 1;
            logits (n, ..., classes) take class numbers (n, ...). For your own loss, any array with
            n rows.
        loss, sample_weight, penalty: as in `LinearProblem`. The penalty gets a pytree like `w0`.
        validation, test: pairs (x, y).
        unlabeled: more inputs, for the functions that make optimizers to build a Fisher matrix
            from.
        ignore_label: for `softmax`, a label that marks padding. The loss and the accuracy are
            means over the other labels.
        augment: a function `(key, x, y) -> (x, y)` that changes each training batch, with a fresh
            key. It gets y as the loss does, and must keep its shape. No metric sees its work.

    Attributes:
        w0: `params`, with None for frozen leaves. Optimizers and metrics see pytrees like it, and
            `predict` is the `apply_fn` that takes them.
        state: the model's first state, or None.
        X, y, validation, test, unlabeled, loss: as given.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> x, y = jnp.eye(2), jnp.array([0.5, -0.5])
    >>> problem = inorm.ModelProblem(lambda w, x: jnp.tanh(x @ w), jnp.zeros(2), x, y)
    >>> run = inorm.train(problem, inorm.pgd(1.0), steps=100)
    >>> problem.predict(run.params, x).round(4).tolist()
    [0.5, -0.5]
    """

    _static = (
        "_loss_name",
        "_output_shape",
        "_column_names",
        "_is_stateful",
        "_state_is_of_w0",
        "settings",
        "_chunks",
    )
    # For each split's length, once the model is a snapshot and so can no longer be analysed.
    _chunks: tuple[tuple[int, Chunks], ...] = ()
    _is_stateful = False
    # Whether predictions read running statistics, of which only those that go with w0 are known.
    _state_is_of_w0 = False
    _model: Model | DetachedModel

    def __init__(
        self,
        apply_fn: ApplyFn,
        params: Params,
        x: Inputs,
        y: ArrayLike,
        loss: LossLike = "squared",
        validation: Sequence[Inputs] | None = None,
        test: Sequence[Inputs] | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        penalty: Penalty | None = None,
        unlabeled: Inputs | None = None,
        trainable: Trainable = None,
        ignore_label: int | None = None,
        augment: Augment | None = None,
    ) -> None:
        self._set_loss(loss, weighted=sample_weight is not None)
        self.w0 = jax.tree.map(jnp.array, network.trainable_part(params, trainable))
        require_finite(self.w0, "params")
        self.X, self._column_names = network.as_inputs(x), column_names(x)
        self._model = (StatefulModel if self._is_stateful else Model)(apply_fn, params, trainable)
        given = {"": (self.X, y), "validation ": validation, "test ": test}
        splits = self._splits(
            {name: pair for name, pair in given.items() if pair is not None}, ignore_label
        )
        if self._is_stateful:
            self._state_is_of_w0 = modes.reads_running_state(self._model, self.state, self.X)
        else:
            modes.require_evaluation_mode(
                apply_fn, self._model.parameters(self._model.leaves), self.X
            )
        self.settings = network.settings_of(params)
        self.y = splits[""].y
        self.validation, self.test = splits.get("validation "), splits.get("test ")
        self.unlabeled = None if unlabeled is None else self._inputs(unlabeled, "unlabeled")
        self._set_weights_and_penalty(sample_weight, penalty)
        self._check_own_loss("Make apply_fn return the shape that the loss needs.")
        if augment is not None:
            require(callable(augment), "augment must be a function of (key, x, y).")
            require(not self.has_own_objective, "An overridden train_loss cannot be augmented.")
            self.augment_fn = Live(augment)

    @classmethod
    def stateful(
        cls,
        apply_fn: StatefulApplyFn,
        params: Params,
        state: PyTree,
        x: Inputs,
        y: ArrayLike,
        loss: LossLike = "squared",
        validation: Sequence[Inputs] | None = None,
        test: Sequence[Inputs] | None = None,
        *,
        sample_weight: ArrayLike | None = None,
        penalty: Penalty | None = None,
        unlabeled: Inputs | None = None,
        trainable: Trainable = None,
        ignore_label: int | None = None,
        augment: Augment | None = None,
    ) -> Self:
        """Makes a problem from a model with state or randomness, such as BatchNorm or dropout.

        `apply_fn(params, state, x, key, training)` returns (outputs, state). Each step calls it
        with `training=True` and a fresh key, and keeps the state that it returns, which no
        optimizer sees. Metrics, `predict` and `linearize` use `training=False`. `train(...).state`
        is the last state.

        Returns:
            A `ModelProblem`. The other arguments are those of its constructor.

        >>> import jax.numpy as jnp, implicit_norms as inorm
        >>> def counting(w, calls, x, key, training):
        ...     return x @ w, calls + training
        >>> problem = inorm.ModelProblem.stateful(counting, jnp.zeros(2), 0, jnp.eye(2), [1, 2])
        >>> int(inorm.train(problem, inorm.pgd(1.0), steps=7).state)
        7
        """
        problem = cls.__new__(cls)._replace(_is_stateful=True, state=jax.tree.map(jnp.array, state))
        ModelProblem.__init__(
            problem,
            apply_fn,  # type: ignore[arg-type]  # the flag above selects the stateful signature
            params,
            x,
            y,
            loss=loss,
            validation=validation,
            test=test,
            sample_weight=sample_weight,
            penalty=penalty,
            unlabeled=unlabeled,
            trainable=trainable,
            ignore_label=ignore_label,
            augment=augment,
        )
        return problem

    @classmethod
    def from_nnx(
        cls,
        model: "nnx.Module",
        x: Inputs,
        y: ArrayLike,
        loss: LossLike = "squared",
        validation: Sequence[Inputs] | None = None,
        test: Sequence[Inputs] | None = None,
        *,
        call: Callable[["nnx.Module", Inputs], jax.Array] | None = None,
        sample_weight: ArrayLike | None = None,
        penalty: Penalty | None = None,
        unlabeled: Inputs | None = None,
        trainable: Trainable = None,
        ignore_label: int | None = None,
        augment: Augment | None = None,
    ) -> Self:
        """Makes a problem from a Flax NNX module.

        As with `stateful`, the module is in `train()` mode for steps, and in `eval()` mode
        otherwise.

        The `nnx.Param` variables are the parameters, and all others the state. The module is
        copied; `nnx.update(model, run.params, run.state)` writes a run back into it. `call(module,
        x)` replaces `module(x)`.

        The module keeps its own random streams, mixed with the run's key. Without a key, a run
        equals the module's own training loop.

        Returns:
            A `ModelProblem`. The other arguments are those of its constructor.
        """
        apply_fn, params, state = modes.split_nnx(model, call)
        return cls.stateful(
            apply_fn,
            params,
            state,
            x,
            y,
            loss=loss,
            validation=validation,
            test=test,
            sample_weight=sample_weight,
            penalty=penalty,
            unlabeled=unlabeled,
            trainable=trainable,
            ignore_label=ignore_label,
            augment=augment,
        )

    def _inputs(self, x: Inputs, name: str) -> Inputs:
        """Another split's inputs, whose examples must be shaped like the training ones."""
        x = network.as_inputs(in_order_of(self._column_names, x, name), name)
        mine, theirs = ([leaf.shape[1:] for leaf in jax.tree.leaves(t)] for t in (x, self.X))
        if mine != theirs:
            raise ValueError(f"Examples of {name} have shapes {mine}, but those of x {theirs}.")
        return x

    def _splits(self, given: dict[str, Sequence[Inputs]], ignored: int | None) -> dict[str, Split]:
        """The keys are prefixes for messages."""
        loss, inputs, targets = self.criterion, {}, {}
        for prefix, pair in given.items():
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ValueError(f"{prefix}must be a pair (x, y).")
            inputs[prefix] = self._inputs(pair[0], f"{prefix}x")
            targets[f"{prefix}y"] = in_order_of(column_names(given[""][1]), pair[1], f"{prefix}y")
        leaves = jax.tree.leaves(self.w0)
        shape = jax.eval_shape(lambda: self._model.outputs(leaves, self.state, self.X)).shape[1:]
        outputs = math.prod(shape)
        if ignored is not None:
            is_label = isinstance(ignored, numbers.Integral) and not isinstance(ignored, bool)
            require(is_label, f"ignore_label must be a whole number, not {ignored!r}.")
            require(self.loss == "softmax", 'ignore_label needs loss="softmax".')
        if self.loss == "softmax" and (ignored is not None or len(_long_axes(shape)) > 1):
            return self._token_splits(inputs, targets, shape, ignored)
        require(
            loss.targets != "classes" or len(_long_axes(shape)) <= 1,
            f"This loss takes one row of logits an example, but the model's have shape {shape}. "
            'For a label at each position, as with tokens, use loss="softmax".',
        )
        for prefix, x in inputs.items():
            name = f"{prefix}y"
            targets[name] = checked_targets(loss, targets[name], network.count_examples(x), name)
        for name, y in targets.items():
            free = leaves_targets_alone(loss) or (loss.targets == "classes" and y.ndim == 1)
            if not free and y.size != len(y) * outputs:
                raise ValueError(
                    f"{name} has shape {y.shape}, but the model has {outputs} outputs an example. "
                    'For class numbers, use loss="softmax".'
                )
        targets = encoded(loss, targets, outputs)
        like = targets["y"].shape[1:]
        # Outputs (n, 1) beside targets (n,) would broadcast to (n, n).
        # Two shapes of several axes are never forced to fit, since that would scramble them.
        mine, theirs = _long_axes(shape), _long_axes(like)
        fits = math.prod(like) == outputs and (mine == theirs or 1 in (len(mine), len(theirs)))
        self._output_shape = like if fits else shape
        splits = {}
        for prefix, x in inputs.items():
            y = targets[f"{prefix}y"]
            y = y if leaves_targets_alone(loss) else y.astype(self.dtype)
            require(
                _long_axes(y.shape[1:]) == theirs,
                f"{prefix}y has shape {y.shape}, but a training example's target has shape {like}.",
            )
            splits[prefix] = Split(x, y.reshape(len(y), *like))
        return splits

    def _token_splits(
        self,
        inputs: dict[str, Inputs],
        targets: dict[str, ArrayLike],
        shape: tuple[int, ...],
        ignored: int | None,
    ) -> dict[str, Split]:
        self.token_loss = TokenSoftmax(None if ignored is None else int(ignored))
        self._output_shape, splits = shape, {}
        for prefix, x in inputs.items():
            logits, name = (network.count_examples(x), *(shape or [1])), f"{prefix}y"
            splits[prefix] = Split(x, token_labels(targets[name], logits, ignored, name))
        return splits

    def _shaped(self, outputs: jax.Array) -> jax.Array:
        return outputs.reshape(len(outputs), *self.output_shape).astype(self.dtype)

    def predict(self, params: Params, X: Inputs, state: PyTree = None) -> jax.Array:
        """Applies the model in evaluation mode, with `params` laid out like `w0`.

        Running statistics go with the parameters that they were gathered under. So if the model
        has some, any parameters but `w0` need their `state`, as in `predict(run.params, x,
        run.state)`. Without it they raise an error, or give NaN under a trace.

        Returns:
            The outputs, with a leading axis for the examples of X.
        """
        leaves = jax.tree.leaves(network.without_settings(params, self.settings))
        X = in_order_of(self._column_names, X, "X")
        X = jax.tree.map(lambda x: jnp.asarray(densify(x)), X, is_leaf=is_sparse)
        outputs = self._shaped(
            self._model.outputs(leaves, self.state if state is None else state, X)
        )
        if state is not None or not self._state_is_of_w0:
            return outputs
        require(
            not modes.NEEDS_TRAINING_STATISTICS.get(),
            "The model has running statistics, and the problem holds only those of its start. Give "
            "natural_gradient problem.predict itself, so that it can find those of training, or "
            "pass a state to predict.",
        )
        at_start = trees_equal(leaves, jax.tree.leaves(self.w0))
        require(
            at_start,
            "The model has running statistics, and the problem holds only those that go with w0. "
            "Pass the state of these parameters, as in predict(run.params, x, run.state), or use "
            "problem.with_state(run.state). For the first statistics, pass problem.state.",
        )
        # A product, so that derivatives are NaN too.
        return outputs * jnp.where(at_start, 1, jnp.nan)

    def with_state(self, state: PyTree) -> Self:
        """Returns the same problem with another `state`, for `predict` and `train_loss`.

        Use it to score trained parameters: `problem.with_state(run.state).train_loss(run.params)`.

        Returns:
            A `ModelProblem` that takes any parameters to go with that state.
        """
        return self if state is None else self._replace(state=state, _state_is_of_w0=False)

    def with_statistics_of(self, params: Params, x: Inputs) -> Self:
        """The same problem, with the running statistics that training on x would settle on."""
        if not self._state_is_of_w0:
            return self
        leaves = jax.tree.leaves(network.without_settings(params, self.settings))
        model = self._model
        if isinstance(model, DetachedModel):
            x = model.as_training_batch(x)
        key = jax.random.key(0)
        state = modes.settled_state(
            lambda state: cast_like(model.training_outputs(leaves, state, x, key)[1], state),
            self.state,
        )
        return self.with_state(state)

    def training_outputs(
        self, params: Params, batch: Batch, state: PyTree, key: Key
    ) -> tuple[jax.Array, PyTree]:
        if not self._is_stateful:
            return super().training_outputs(params, batch, state, key)
        outputs, new = self._model.training_outputs(jax.tree.leaves(params), state, batch.X, key)
        return self._shaped(outputs), cast_like(new, state)

    @in_network_precision
    def value_and_grad(
        self, params: Params, batch: Batch, state: PyTree, key: Key
    ) -> tuple[jax.Array, Params, PyTree]:
        return self._value_and_grad(params, batch, state, key)

    def chunks(self, examples: int) -> Chunks:
        """How to evaluate a split of this length: whole, unless chunks provably give the same."""
        if isinstance(self._model, DetachedModel) or is_sharded(self):
            return dict(self._chunks).get(examples, Chunks(examples))

        def outputs(params: Params, state: PyTree, x: Inputs, y: jax.Array) -> jax.Array:
            return self.with_state(state).outputs(params, Split(x, y))

        def losses(*arguments: PyTree) -> jax.Array:
            return self.criterion.value(outputs(*arguments), arguments[-1])

        def shapes(rows: int) -> PyTree:
            return *shapes_of((self.w0, self.state)), *batch_shaped((self.X, self.y), rows)

        target = _CHUNK_BYTES["cpu" if jax.default_backend() == "cpu" else "accelerator"]
        whole = trace(outputs, *shapes(examples))
        # Not 1, since JAX and many models treat an axis of that length specially.
        size = max(2, examples * target // max(summarise(whole.jaxpr).largest_array, 1))
        if size * _LEAST_CHUNKS > examples:
            return Chunks(examples)
        is_large = whole.shapes.size * whole.shapes.dtype.itemsize > target
        if is_large and treats_rows_apart(losses, shapes, size, examples):
            return Chunks(size, reduces=True)
        return Chunks(size if treats_rows_apart(outputs, shapes, size, examples) else examples)

    @property
    def draws_randomness(self) -> bool:
        return self._is_stateful or self.augment_fn is not None

    def starting_state(self, key: Key) -> PyTree:
        """The state, with the run's key mixed into the keys that it holds. Key 0 changes none."""

        def mixed(leaf: jax.Array) -> jax.Array:
            if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return leaf
            words = jax.random.key_data(leaf)
            words ^= jnp.resize(jax.random.key_data(key), words.shape)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))

        return jax.tree.map(mixed, self.state)

    def detached(self, batch_sizes: Sequence[int]) -> Self:
        splits = [split for split in (self.training_split, self.validation, self.test) if split]
        chunks = {len(split.y): self.chunks(len(split.y)) for split in splits}
        inputs = [split.X for split in splits]
        inputs += [batch_shaped(self.X, each.size) for each in chunks.values()]
        problem = super().detached([*batch_sizes, *(each.size for each in chunks.values())])
        batches = [batch_shaped(self.X, size) for size in batch_sizes]
        if self.augment_fn is not None:
            key = jax.eval_shape(jax.random.key, 0)
            given = [(key, *batch_shaped((self.X, self.y), size)) for size in batch_sizes]
            problem = problem._replace(augment_fn=self.augment_fn.detached(given))
            batches += [jax.eval_shape(self.augment_fn.__call__, *each)[0] for each in given]
        evaluated, trained = (inputs, batches) if self._is_stateful else (inputs + batches, [])
        leaves = jax.tree.leaves(self.w0)
        model = DetachedModel(self._model, leaves, self.state, self.X, evaluated, trained)
        return problem._replace(_model=model, settings=(), _chunks=tuple(chunks.items()))

    def linearize(self) -> LinearProblem:
        """Replaces the model by its first-order expansion at the starting parameters θ0.

        That is f(θ0) + J w, with the Jacobian J as features and the flat vector w = θ - θ0 as
        weights.

        With k outputs each example becomes k rows, in the order of `ntk.empirical_features`. Under
        a built-in loss of one output the mean is over those rows, so it is that of the linearised
        model divided by k. Softmax and your own loss see each example's outputs together, and give
        the linearised model's own loss.

        Returns:
            A `LinearProblem` whose X has shape (examples * outputs, trainable parameters).

        Reference: Jacot et al. (2018), Neural Tangent Kernel: Convergence and Generalization in
        Neural Networks.
        """
        require(self.augment_fn is None, "A linearised model has fixed features, so no augment.")
        splits = {"train": self.training_split, "validation": self.validation, "test": self.test}
        present = {name: split for name, split in splits.items() if split is not None}
        inputs = {name: split.X for name, split in present.items()}
        inputs |= {} if self.unlabeled is None else {"unlabeled": self.unlabeled}
        model = Model(self.with_state(self.state).predict, self.w0)
        jacobians = {name: Jacobian(model, x, None) for name, x in inputs.items()}
        rows, columns = sum(J.shape[0] for J in jacobians.values()), jacobians["train"].shape[1]
        require_memory(
            rows * columns * self.dtype.itemsize,
            f"The {rows:,} x {columns:,} NTK features of all the splits",
            "Train the ModelProblem itself; jacobian_span projects without storing them.",
        )
        features = {name: J.dense() for name, J in jacobians.items()}
        return linear_problem(self, present, features)
