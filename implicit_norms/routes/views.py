"""How a route's own variables give the model's parameters, predictions and loss."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import optax

from implicit_norms.core.types import GridValue, ModelState, OptState, Params, PyTree
from implicit_norms.geometry.sets import Span
from implicit_norms.losses.base import mean_value
from implicit_norms.problems.base import Problem, Split, TrainingSplit


class Snapshot(NamedTuple):
    """A run after `step` steps. `opt_state` is the user's own only if the request asked for it."""

    variables: PyTree
    step: jax.Array
    state: ModelState
    opt_state: OptState
    grid: Mapping[str, GridValue]


Reading: TypeAlias = Callable[[Snapshot], PyTree]


class View:
    """The plain case, in which the variables are the parameters."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def is_training(self, split: Split) -> bool:
        return isinstance(split, TrainingSplit)

    def problem_at(self, at: Snapshot) -> Problem:
        """The problem with the model's present state."""
        return self.problem.with_state(at.state)

    def params(self, at: Snapshot) -> Params:
        return at.variables

    def outputs(self, split: Split) -> Reading:
        """Work that all steps share is done here, outside the loop."""
        return lambda at: self.problem_at(at).outputs(self.params(at), split)

    def loss(self, split: Split) -> Reading:
        """The objective on the training split, and the plain mean loss on any other."""
        problem, outputs = self.problem, self.outputs(split)
        if not self.is_training(split):
            return lambda at: mean_value(problem.criterion, outputs(at), split.y, None)
        if problem.has_own_objective:
            return lambda at: self.problem_at(at).train_loss(self.params(at))
        weight = problem.full_batch.weight
        return lambda at: self.penalised(
            mean_value(problem.criterion, outputs(at), split.y, weight), at
        )

    def penalised(self, value: jax.Array, at: Snapshot) -> jax.Array:
        penalty = self.problem.penalty_fn
        return value if penalty is None else value + penalty(self.params(at))


class ProjectedView(View):
    """Another view, projected from step 1 on onto a span that keeps the training predictions."""

    def __init__(self, inner: View, span: Span) -> None:
        super().__init__(inner.problem)
        self._inner, self._span = inner, span

    def params(self, at: Snapshot) -> Params:
        params = self._inner.params(at)
        return optax.tree.where(at.step > 0, self._span.project(params), params)

    def outputs(self, split: Split) -> Reading:
        return self._inner.outputs(split) if self.is_training(split) else super().outputs(split)

    def loss(self, split: Split) -> Reading:
        return self._inner.loss(split) if self.is_training(split) else super().loss(split)
