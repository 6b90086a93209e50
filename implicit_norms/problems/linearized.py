"""A model's first-order expansion, as a linear problem in its NTK features."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from implicit_norms.core.flatten import ravel
from implicit_norms.problems.base import Penalty, Problem, Split
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.problems.targets import leaves_targets_alone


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
        self.y, self.offset, self.sample_weight = y, offset, model.sample_weight
        self.validation, self.test = splits.get("validation"), splits.get("test")
        self._output_shape = jnp.asarray(offset).shape[1:]


def linear_problem(
    model: Problem, splits: Mapping[str, Split], features: Mapping[str, jax.Array]
) -> LinearProblem:
    """`features` has a matrix for each of `splits`, and may have one for `unlabeled`."""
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
        *(X, y, model.loss, flat.get("validation"), flat.get("test")),
        offset=offset,
        unlabeled=unlabeled,
        sample_weight=None if weights is None else jnp.repeat(weights, outputs),
        penalty=_penalty_of_step(model, outputs),
    )


def _penalty_of_step(model: Problem, divisor: int) -> Penalty | None:
    if (penalty := model.penalty_fn) is None:
        return None
    start, restore = ravel(model.w0)
    return lambda step: penalty(restore(start + step)) / divisor
