"""Nonlinear models."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp

from implicit_norms.core.checks import require_finite
from implicit_norms.core.flatten import cast_like
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import ArrayLike, Inputs, Key, ModelState, Params
from implicit_norms.losses.own import LossLike
from implicit_norms.models.detached import DetachedModel, batch_shaped
from implicit_norms.models.jacobian import Jacobian
from implicit_norms.models.modes import require_evaluation_mode, split_nnx
from implicit_norms.models.network import (
    ApplyFn,
    Model,
    StatefulApplyFn,
    StatefulModel,
    Trainable,
    as_inputs,
    count_examples,
    trainable_part,
)
from implicit_norms.problems.base import Batch, Penalty, Problem, Split
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.problems.linearized import linear_problem
from implicit_norms.problems.targets import checked_targets, encoded, leaves_targets_alone

if TYPE_CHECKING:
    from flax import nnx


class ModelProblem(Problem):
    """Any model `apply_fn(params, x)` with its data and loss, for `train` and `sweep`.

    For a fresh initialisation per seed, give `sweep` a function from a key to a problem. For
    dropout or batch normalisation, use `stateful` or `from_nnx`.

    Args:
        apply_fn, params, x, trainable: as in `ntk.empirical_features`.
        y: shape (n,) or (n, outputs). For `softmax`, class numbers from 0, or rows that sum to 1.
            For your own loss, any array with n rows.
        loss, sample_weight, penalty: as in `LinearProblem`. The penalty gets a pytree like `w0`.
        validation, test: pairs (x, y).
        unlabeled: more inputs, for the functions that make optimizers to build a Fisher matrix
            from.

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

    _static = ("_loss_name", "_output_shape", "_is_stateful")
    _is_stateful = False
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
    ) -> None:
        self._set_loss(loss, weighted=sample_weight is not None)
        self.w0 = jax.tree.map(jnp.array, trainable_part(params, trainable))
        require_finite(self.w0, "params")
        self.X = as_inputs(x)
        self._model = (StatefulModel if self._is_stateful else Model)(apply_fn, params, trainable)
        given = {"": (self.X, y), "validation ": validation, "test ": test}
        splits = self._splits({name: pair for name, pair in given.items() if pair is not None})
        if not self._is_stateful:
            require_evaluation_mode(apply_fn, params, self.X)
        self.y = splits[""].y
        self.validation, self.test = splits.get("validation "), splits.get("test ")
        self.unlabeled = None if unlabeled is None else self._inputs(unlabeled, "unlabeled")
        self._set_weights_and_penalty(sample_weight, penalty)
        self._check_own_loss("Make apply_fn return the shape that the loss needs.")

    @classmethod
    def stateful(
        cls,
        apply_fn: StatefulApplyFn,
        params: Params,
        state: ModelState,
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
            *(params, x, y, loss, validation, test),
            sample_weight=sample_weight,
            penalty=penalty,
            unlabeled=unlabeled,
            trainable=trainable,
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
    ) -> Self:
        """Makes a problem from a Flax NNX module.

        As with `stateful`, the module is in `train()` mode for steps, and in `eval()` mode
        otherwise.

        The `nnx.Param` variables are the parameters, and all others the state. The module is
        copied; `nnx.update(model, run.params, run.state)` writes a run back into it. `call(module,
        x)` replaces `module(x)`.

        Returns:
            A `ModelProblem`. The other arguments are those of its constructor.
        """
        apply_fn, params, state = split_nnx(model, call)
        return cls.stateful(
            *(apply_fn, params, state, x, y, loss, validation, test),
            sample_weight=sample_weight,
            penalty=penalty,
            unlabeled=unlabeled,
            trainable=trainable,
        )

    def _inputs(self, x: Inputs, name: str) -> Inputs:
        x = as_inputs(x, name)
        mine, theirs = ([leaf.shape[1:] for leaf in jax.tree.leaves(t)] for t in (x, self.X))
        if mine != theirs:
            raise ValueError(f"Examples of {name} have shapes {mine}, but those of x {theirs}.")
        return x

    def _splits(self, given: dict[str, Sequence[Inputs]]) -> dict[str, Split]:
        """The keys are prefixes for messages."""
        loss, inputs, targets = self.criterion, {}, {}
        for prefix, pair in given.items():
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise ValueError(f"{prefix}must be a pair (x, y).")
            inputs[prefix] = self._inputs(pair[0], f"{prefix}x")
            examples = count_examples(inputs[prefix])
            targets[f"{prefix}y"] = checked_targets(loss, pair[1], examples, f"{prefix}y")
        leaves = jax.tree.leaves(self.w0)
        shape = jax.eval_shape(lambda: self._model.outputs(leaves, self.state, self.X)).shape[1:]
        outputs = math.prod(shape)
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
        self._output_shape = like if math.prod(like) == outputs else shape
        splits = {}
        for prefix, x in inputs.items():
            y = targets[f"{prefix}y"]
            y = y if leaves_targets_alone(loss) else y.astype(self.dtype)
            splits[prefix] = Split(x, y.reshape(len(y), *like))
        return splits

    def _shaped(self, outputs: jax.Array) -> jax.Array:
        return outputs.reshape(len(outputs), *self.output_shape).astype(self.dtype)

    def predict(self, params: Params, X: Inputs, state: ModelState = None) -> jax.Array:
        """Applies the model in evaluation mode, with `params` laid out like `w0`.

        `state` is the problem's own unless it is given, as in `predict(run.params, x, run.state)`.

        Returns:
            The outputs, with a leading axis for the examples of X.
        """
        state = self.state if state is None else state
        return self._shaped(self._model.outputs(jax.tree.leaves(params), state, X))

    def training_outputs(
        self, params: Params, batch: Batch, state: ModelState, key: Key
    ) -> tuple[jax.Array, ModelState]:
        if not self._is_stateful:
            return super().training_outputs(params, batch, state, key)
        outputs, new = self._model.training_outputs(jax.tree.leaves(params), state, batch.X, key)
        return self._shaped(outputs), cast_like(new, state)

    @property
    def draws_randomness(self) -> bool:
        return self._is_stateful

    def starting_state(self, key: Key) -> ModelState:
        """The state, with the run's key mixed into the keys that it holds. Key 0 changes none."""

        def mixed(leaf: jax.Array) -> jax.Array:
            if not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return leaf
            words = jax.random.key_data(leaf)
            words ^= jnp.resize(jax.random.key_data(key), words.shape)
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))

        return jax.tree.map(mixed, self.state)

    def detached(self, batch_size: int | None) -> Self:
        inputs = [split.X for split in (self.training_split, self.validation, self.test) if split]
        batch = [batch_shaped(self.X, batch_size or len(self.y))]
        evaluated, trained = (inputs, batch) if self._is_stateful else (inputs + batch, [])
        leaves = jax.tree.leaves(self.w0)
        model = DetachedModel(self._model, leaves, self.state, self.X, evaluated, trained)
        return super().detached(batch_size)._replace(_model=model)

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
        splits = {"train": self.training_split, "validation": self.validation, "test": self.test}
        present = {name: split for name, split in splits.items() if split is not None}
        inputs = {name: split.X for name, split in present.items()}
        inputs |= {} if self.unlabeled is None else {"unlabeled": self.unlabeled}
        model = Model(self.predict, self.w0)
        jacobians = {name: Jacobian(model, x, None) for name, x in inputs.items()}
        rows, columns = sum(J.shape[0] for J in jacobians.values()), jacobians["train"].shape[1]
        require_memory(
            rows * columns * self.dtype.itemsize,
            f"The {rows:,} x {columns:,} NTK features of all the splits",
            "Train the ModelProblem itself; jacobian_span projects without storing them.",
        )
        features = {name: J.dense() for name, J in jacobians.items()}
        return linear_problem(self, present, features)
