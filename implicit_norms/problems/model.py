"""Nonlinear models."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.checks import namespace, require, require_choice, require_finite
from implicit_norms.core.flatten import as_targets
from implicit_norms.core.labels import as_signs
from implicit_norms.core.memory import require_memory
from implicit_norms.losses.base import LOSSES, Loss
from implicit_norms.models.jacobian import Jacobian
from implicit_norms.models.network import (
    ApplyFn,
    Model,
    as_inputs,
    count_examples,
    count_outputs,
    trainable_part,
)
from implicit_norms.problems.base import Problem, Split
from implicit_norms.problems.linear import LinearProblem

_LOSSES = {
    **LOSSES,
    "softmax": Loss(
        lambda f, y: jnp.mean(optax.softmax_cross_entropy(f, y)),
        lambda f, y: (jax.nn.softmax(f) - y) / len(y),
        signed_labels=False,
    ),
}


class ModelProblem(Problem):
    """Any model `apply_fn(params, x)` under a loss, for `train` and `sweep`.

    For a fresh initialisation per seed, give `sweep` a function from a key to a problem.

    Args:
        apply_fn, params, x, trainable: as in `ntk.empirical_features`.
        y: shape (n,) or (n, outputs). For `softmax`, class numbers from 0, or rows that sum to 1.
        loss: one of `LinearProblem`'s, or `softmax`, the cross-entropy of logits.
        validation, test: pairs (x, y).
        unlabeled: more inputs, for optimizer factories to build a Fisher matrix from.

    Attributes:
        w0: `params`, with None for frozen leaves. Optimizers and metrics see pytrees like it, and
            `predict` is the `apply_fn` that takes them.
        X, y, validation, test, unlabeled, loss: as given.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> x, y = jnp.eye(2), jnp.array([0.5, -0.5])
    >>> problem = inorm.ModelProblem(lambda w, x: jnp.tanh(x @ w), jnp.zeros(2), x, y)
    >>> run = inorm.train(problem, inorm.pgd(1.0), steps=100)
    >>> problem.predict(run.params, x).round(4).tolist()
    [0.5, -0.5]
    """

    def __init__(
        self,
        apply_fn: ApplyFn,
        params: Any,
        x: Any,
        y: Any,
        loss: str = "squared",
        validation: Any = None,
        test: Any = None,
        *,
        unlabeled: Any = None,
        trainable: Any = None,
    ) -> None:
        require_choice(loss, _LOSSES, "loss")
        self.loss, self.w0 = loss, jax.tree.map(jnp.array, trainable_part(params, trainable))
        require_finite(self.w0, "params")
        self._model, self.X = Model(apply_fn, params, trainable), as_inputs(x)
        given = {"": (self.X, y), "validation ": validation, "test ": test}
        splits = {name: self._split(pair, name) for name, pair in given.items() if pair is not None}
        shape, labels = splits[""].y.shape[1:], [split.y for split in splits.values()]
        for name, (inputs, targets, _) in splits.items():
            targets = as_signs(targets, among=labels) if self._loss.signed_labels else targets
            splits[name] = Split(inputs, targets.reshape(len(targets), *shape))
        self.y = splits[""].y
        self.validation, self.test = splits.get("validation "), splits.get("test ")
        self.unlabeled = None if unlabeled is None else self._inputs(unlabeled, "unlabeled")

    @property
    def _loss(self) -> Loss:
        return _LOSSES[self.loss]

    def _inputs(self, x: Any, name: str) -> Any:
        x = as_inputs(x, name)
        mine, theirs = ([leaf.shape[1:] for leaf in jax.tree.leaves(t)] for t in (x, self.X))
        if mine != theirs:
            raise ValueError(f"Examples of {name} have shapes {mine}, but those of x {theirs}.")
        return x

    def _split(self, pair: Any, prefix: str) -> Split:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise ValueError(f"{prefix}must be a pair (x, y).")
        model, x = self._model, self._inputs(pair[0], f"{prefix}x")
        y = as_targets(pair[1], count_examples(x), f"{prefix}y")
        outputs = count_outputs(model, model.leaves, x)
        if self.loss == "softmax":
            y = _probabilities(y, outputs, f"{prefix}y")
        if y.size != len(y) * outputs:
            raise ValueError(
                f"{prefix}y has shape {y.shape}, but the model has {outputs} outputs an example. "
                'For class numbers, use loss="softmax".'
            )
        return Split(x, y.astype(jnp.result_type(*model.leaves)))

    def predict(self, params: Any, X: Any) -> jax.Array:
        """The model's outputs, shaped like the targets, for `params` laid out like `w0`."""
        outputs = self._model(jax.tree.leaves(params), X)
        return outputs.reshape(len(outputs), *self.y.shape[1:]).astype(self.y.dtype)

    def linearize(self) -> LinearProblem:
        """The problem for f(θ0) + J w, with NTK features J and the flat step w = θ - θ0.

        With k outputs each example becomes k rows, in the order of `ntk.empirical_features`, so
        the mean loss is that of the linearised model divided by k.
        """
        if self.loss == "softmax":
            raise ValueError("A LinearProblem has no softmax loss; use one-hot y and `squared`.")
        splits = {"train": self.training_split, "validation": self.validation, "test": self.test}
        inputs = {name: split.X for name, split in splits.items() if split is not None}
        inputs |= {} if self.unlabeled is None else {"unlabeled": self.unlabeled}
        jacobians = {name: Jacobian(self._model, x, None) for name, x in inputs.items()}
        rows, columns = sum(J.shape[0] for J in jacobians.values()), jacobians["train"].shape[1]
        require_memory(
            rows * columns * self.y.dtype.itemsize,
            f"The {rows:,} x {columns:,} NTK features of all the splits",
            "Train the ModelProblem itself; jacobian_span projects without storing them.",
        )
        features = {name: J.dense() for name, J in jacobians.items()}
        linear = {
            name: (features[name], split.y.ravel(), self.predict(self.w0, split.X).ravel())
            for name, split in splits.items()
            if split is not None
        }
        X, y, offset = linear.pop("train")
        return LinearProblem(
            X, y, self.loss, **linear, offset=offset, unlabeled=features.get("unlabeled")
        )


def _probabilities(y: jax.Array, classes: int, name: str) -> jax.Array:
    if classes < 2:
        raise ValueError('loss="softmax" needs two or more outputs; for one, use "logistic".')
    values = namespace(y).asarray(y)
    if y.ndim == 2:
        valid = (values >= 0) & (abs(values.sum(axis=1, keepdims=True) - 1) < 1e-2)
        require(valid, f"Each row of {name} must hold probabilities that sum to 1.")
        return y
    valid = (values >= 0) & (values < classes) & (values % 1 == 0)
    require(valid, f"{name} must hold class numbers from 0 to {classes - 1}, one for each output.")
    return jax.nn.one_hot(y.astype(jnp.int32), classes, dtype=y.dtype)
