"""Evaluating a network on a split, in memory that does not grow with the split.

A large split goes through the model in chunks, if `ModelProblem.chunks` has proved that this
changes nothing. Where even the outputs are large, as a language model's are, each chunk is reduced
at once to what the losses and accuracies need. All metrics of a split share one pass.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

from implicit_norms.core.types import Params, PyTree
from implicit_norms.losses.base import mean_of
from implicit_norms.models.network import map_blocks
from implicit_norms.problems.base import Split
from implicit_norms.problems.model import ModelProblem
from implicit_norms.routes.views import Reading, Snapshot, View, classes_of


class _Reduced(NamedTuple):
    losses: jax.Array
    classes: tuple[jax.Array, jax.Array] | None


class NetworkView(View):
    """Its products have the precision of the place where it was made, as those of a step do."""

    problem: ModelProblem

    def __init__(self, problem: ModelProblem) -> None:
        super().__init__(problem)
        self._precision = jax.default_matmul_precision.value
        self._chunks = functools.cache(problem.chunks)
        self._passes: dict[tuple[int, int, bool], tuple[Snapshot, PyTree]] = {}

    def _over(self, split: Split, reduce: Callable[..., PyTree] | None) -> Reading:
        """The outputs, or what `reduce` makes of each chunk's outputs and targets."""
        size = self._chunks(len(split.y)).size

        def part(at: Snapshot, rows: Split) -> PyTree:
            with jax.default_matmul_precision(self._precision):
                outputs = self.problem_at(at).outputs(self.params(at), rows)
            return reduce(outputs, rows.y) if reduce else outputs

        def read(at: Snapshot) -> PyTree:
            key = id(split.X), id(split.y), reduce is None
            if self._passes.get(key, [None])[0] is not at:
                function: Callable[[Split], PyTree] = functools.partial(part, at)
                # A derivative then keeps one chunk's activations at a time.
                function = jax.checkpoint(function) if size < len(split.y) else function
                self._passes[key] = at, map_blocks(function, split, size)
            return self._passes[key][1]

        return read

    def _reduced(self, outputs: jax.Array, y: jax.Array) -> _Reduced:
        losses = self.problem.criterion.value(outputs, y).reshape(len(y), -1).sum(axis=1)
        return _Reduced(losses, classes_of(outputs) if outputs.ndim > 1 else None)

    def outputs(self, split: Split) -> Reading:
        return self._over(split, None)

    def classes(self, split: Split) -> Reading:
        if not self._chunks(len(split.y)).reduces:
            return super().classes(split)
        reduced = self._over(split, self._reduced)
        return lambda at: reduced(at).classes

    def loss(self, split: Split) -> Reading:
        problem, is_training = self.problem, self.is_training(split)
        if not self._chunks(len(split.y)).reduces or (is_training and problem.has_own_objective):
            return super().loss(split)
        reduced = self._over(split, self._reduced)
        weight = problem.full_batch.weight if is_training else None

        def read(at: Snapshot) -> jax.Array:
            value = mean_of(problem.criterion, reduced(at).losses, split.y, weight)
            return self.penalised(value, at) if is_training else value

        return read

    def gradient(self, at: Snapshot) -> Callable[[Params], Params]:
        examples, loss = len(self.problem.y), self.loss(self.problem.training_split)
        if self._chunks(examples).size == examples:
            return super().gradient(at)
        # Products with the Hessian would otherwise keep the activations of every chunk.
        return jax.checkpoint(jax.grad(lambda params: loss(at._replace(variables=params))))

    def training_outputs(self, at: Snapshot) -> Callable[[Params], jax.Array]:
        outputs = self.outputs(self.problem.training_split)
        return lambda params: outputs(at._replace(variables=params))
