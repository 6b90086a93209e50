"""How a route's own variables give the model's parameters and predictions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import precise, safe_divide, safe_norm
from implicit_norms.core.flatten import Columns, cast_like
from implicit_norms.geometry.sets import Span
from implicit_norms.losses.base import mean_value
from implicit_norms.problems.base import Problem, Split
from implicit_norms.problems.linear import LinearProblem

# A function of the route's variables and the number of steps taken.
Reading = Callable[[Any, jax.Array], Any]


class View:
    """The plain case, in which the variables are the parameters."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def _is_training(self, split: Split) -> bool:
        return split.X is self.problem.X and split.offset is self.problem.offset

    def params(self, variables: Any, step: jax.Array) -> Any:
        return variables

    def outputs(self, split: Split) -> Reading:
        """Work that all steps share is done here, outside the loop."""
        return lambda variables, step: self.problem.outputs(self.params(variables, step), split)

    def loss(self, split: Split) -> Reading:
        outputs = self.outputs(split)
        return lambda *at: mean_value(self.problem.criterion, outputs(*at), split.y, None)


class ReducedView(View):
    """w = w0 + basis c, where `features` is X basis. `reduced` is the same problem in c."""

    problem: LinearProblem

    def __init__(self, problem: LinearProblem, basis: jax.Array, features: jax.Array) -> None:
        super().__init__(problem)
        self.basis = basis
        self.reduced = problem._replace(
            X=features,
            offset=problem.outputs(problem.w0, problem.training_split),
            w0=jnp.zeros(features.shape[1:] + problem.y.shape[1:], features.dtype),
            columns=Columns(features.shape[1]),
        )

    @precise
    def params(self, variables: jax.Array, step: jax.Array) -> Any:
        start, restore = self.problem.columns.matrix(self.problem.w0, "X", variables.dtype)
        moved = start + self.basis @ variables.reshape(len(variables), -1)
        return cast_like(restore(moved), self.problem.w0)

    @precise
    def outputs(self, split: Split) -> Reading:
        if self._is_training(split):
            small = self.reduced.training_split
        else:
            small = Split(
                split.X @ self.basis, split.y, self.problem.outputs(self.problem.w0, split)
            )
        return lambda variables, step: self.reduced.outputs(variables, small)


class EigenView(ReducedView):
    """A squared loss on orthogonal features, so that the training loss is a sum over modes."""

    @precise
    def loss(self, split: Split) -> Reading:
        if not self._is_training(split):
            return super().loss(split)
        features, y = self.reduced.X, split.y
        residual = (y - self.problem.outputs(self.problem.w0, split)).reshape(len(y), -1)
        lengths = safe_norm(features, axis=0)
        modes = safe_divide(features, lengths[None, :])
        targets = modes.T @ residual
        unreachable = jnp.sum((residual - modes @ targets) ** 2)
        ones = jnp.ones(targets.size, targets.dtype)

        def read(variables: jax.Array, step: jax.Array) -> jax.Array:
            errors = lengths[:, None] * variables.reshape(targets.shape) - targets
            # On a CPU this product is several times quicker than a sum.
            return (errors.ravel() ** 2 @ ones + unreachable) / (2 * len(y))

        return read


class ProjectedView(View):
    """Another view, projected from step 1 on onto a span that keeps the training predictions."""

    def __init__(self, inner: View, span: Span) -> None:
        super().__init__(inner.problem)
        self.inner, self.span = inner, span

    def params(self, variables: Any, step: jax.Array) -> Any:
        params = self.inner.params(variables, step)
        return optax.tree.where(step > 0, self.span.project(params), params)

    def outputs(self, split: Split) -> Reading:
        return self.inner.outputs(split) if self._is_training(split) else super().outputs(split)

    def loss(self, split: Split) -> Reading:
        return self.inner.loss(split) if self._is_training(split) else super().loss(split)
