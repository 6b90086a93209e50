"""How a route's own variables give the model's parameters, predictions and loss.

A metric never sees a route. It asks a `View` for a reading, such as the outputs on a split, and
gets a function of one step's `Snapshot`. The view of a shortcut computes that from its coordinates,
usually without forming the parameters.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import precise, safe_divide, safe_norm
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import Columns, cast_like
from implicit_norms.core.types import GridValue, Inputs, Key, Params, PyTree
from implicit_norms.geometry.sets import Span
from implicit_norms.losses.base import mean_value
from implicit_norms.problems.base import Batch, Problem, Split, TrainingSplit
from implicit_norms.problems.linear import LinearProblem


class Snapshot(NamedTuple):
    """A run after `step` steps. `opt_state` is the user's own only if the request asked for it."""

    variables: PyTree
    step: jax.Array
    state: PyTree
    opt_state: PyTree
    grid: Mapping[str, GridValue]
    batch_loss: jax.Array | None = None


Reading: TypeAlias = Callable[[Snapshot], PyTree]


def classes_of(outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The largest entry's index along the last axis, and whether that row is finite."""
    return jnp.argmax(outputs, axis=-1), jnp.all(jnp.isfinite(outputs), axis=-1)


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

    def classes(self, split: Split) -> Reading:
        outputs = self.outputs(split)
        return lambda at: classes_of(outputs(at))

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

    def gradient(self, at: Snapshot) -> Callable[[Params], Params]:
        """The objective's gradient at any parameters, with the model's present state."""
        return jax.grad(self.problem_at(at).train_loss)

    def training_outputs(self, at: Snapshot) -> Callable[[Params], jax.Array]:
        """The outputs on the training split, likewise."""
        problem = self.problem_at(at)
        return lambda params: problem.outputs(params, problem.training_split)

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


class ReducedView(View):
    """w = w0 + basis c, for coordinates c of shape (r,) or (r, k). `features` is X basis.

    With `holds_start`, the basis is orthonormal and w = basis c + s u instead, where u is the unit
    direction of w0's part outside the span. s is the first entry of one more row of c. Lengths and
    inner products of parameters are then those of their coordinates.
    """

    problem: LinearProblem

    @precise
    def __init__(
        self, problem: LinearProblem, basis: jax.Array, features: jax.Array, holds_start: bool
    ) -> None:
        super().__init__(problem)
        self._basis, self._features, self._outside = basis, features, None
        self._origin = problem.weight_matrix(problem.w0)
        start = jnp.zeros((basis.shape[1], self._origin.shape[1]), basis.dtype)
        if holds_start:
            start, self._outside = _split_start(basis, self._origin)
        self.start = start[:, 0] if start.shape[1] == 1 else start

    def padded(self, array: jax.Array, axis: int = 0) -> jax.Array:
        """With zeros for the row that holds the start, if there is one."""
        widths = [(0, int(i == axis and self._outside is not None)) for i in range(array.ndim)]
        return array if self._outside is None else jnp.pad(array, widths)

    @precise
    def offset(self, split: Split) -> jax.Array | None:
        """The predictions at c = 0."""
        if self._outside is not None:
            return split.offset
        return self.problem.outputs(self.problem.w0, split)

    def reduced_problem(self) -> LinearProblem:
        X = self.padded(self._features, axis=1)
        offset = self.offset(self.problem.training_split)
        parts = {"w0": self.start, "columns": Columns(X.shape[1]), "penalty_fn": None}
        return self.problem._replace(X=X, offset=offset, **parts)

    def _combined(self, basis: jax.Array, outside: jax.Array | None, c: jax.Array) -> jax.Array:
        c = c.reshape(len(c), -1)
        inside = jnp.inner(c[: basis.shape[1]].T, basis).T  # a vmap's lanes need no transposing
        return inside if outside is None else inside + c[-1, 0] * outside

    @precise
    def vector(self, c: jax.Array, origin: jax.Array | None = None) -> Params:
        """The vector with these coordinates, such as a momentum, shaped like the parameters."""
        moved = self._combined(self._basis, self._outside, c)
        _, restore = self.problem.columns.matrix(self.problem.w0, "X")
        return cast_like(restore(moved if origin is None else moved + origin), self.problem.w0)

    def params(self, at: Snapshot) -> Params:
        return self.vector(at.variables, self._origin if self._outside is None else None)

    @precise
    def outputs(self, split: Split) -> Reading:
        features, outside, offset = self._features, None, self.offset(split)
        if not self.is_training(split):
            features = split.X @ self._basis
            outside = None if self._outside is None else split.X @ self._outside

        def read(at: Snapshot) -> jax.Array:
            outputs = self._combined(features, outside, at.variables)
            outputs = outputs.reshape(-1, *self.problem.output_shape)
            return outputs if offset is None else outputs + offset

        return read


@jit
@precise
def _split_start(basis: jax.Array, w0: jax.Array) -> tuple[jax.Array, jax.Array]:
    inside = basis.T @ w0
    # A second pass, since a basis from a Gram matrix is only nearly orthonormal.
    inside += basis.T @ (w0 - basis @ inside)
    outside = w0 - basis @ inside
    length = safe_norm(outside)
    last_row = jnp.zeros_like(w0[:1]).at[0, 0].set(length)
    return jnp.vstack([inside, last_row]), safe_divide(outside, length)


class DiagonalProblem(Problem):
    """The squared loss on orthogonal features: (|X c - y|² + rest) / 2, for a diagonal X."""

    def __init__(self, lengths: jax.Array, y: jax.Array, rest: jax.Array, w0: jax.Array) -> None:
        self._set_loss("squared", weighted=False)
        self.X = lengths.reshape(-1, *[1] * (w0.ndim - 1))
        self.y, self.w0, self._rest = y.reshape(w0.shape), w0, rest

    def predict(self, params: Params, X: Inputs) -> jax.Array:
        return X * params

    @jit  # as one cached call, it costs a sweep less to trace
    def loss_at(self, params: jax.Array) -> jax.Array:
        return (jnp.sum((self.X * params - self.y) ** 2) + self._rest) / 2

    def gradient_at(self, params: jax.Array) -> jax.Array:
        return self.X * (self.X * params - self.y)

    def value(self, params: Params, batch: Batch, state: PyTree, key: Key) -> jax.Array:
        return self.loss_at(params)

    def value_and_grad(
        self, params: Params, batch: Batch, state: PyTree, key: Key
    ) -> tuple[jax.Array, Params, PyTree]:
        return self.loss_at(params), self.gradient_at(params), state


class ModeView(ReducedView):
    """A `ReducedView` for the squared loss on full batches, where a step costs O(r).

    `modes` and `singular` decompose the rows, each scaled by the root of its weight.
    """

    @precise
    def __init__(
        self,
        problem: LinearProblem,
        basis: jax.Array,
        modes: jax.Array,
        singular: jax.Array,
        holds_start: bool,
    ) -> None:
        plain = problem.sample_weight is None
        features = modes * singular[None, :] if plain else problem.X @ basis
        super().__init__(problem, basis, features, holds_start)
        offset = self.offset(problem.training_split)
        residual = weighted_rows(problem, problem.y if offset is None else problem.y - offset)
        lengths, targets, rest = _along_modes(modes, singular, residual)
        self.modes = DiagonalProblem(self.padded(lengths), self.padded(targets), rest, self.start)

    def loss(self, split: Split) -> Reading:
        if not self.is_training(split):
            return super().loss(split)
        return lambda at: self.penalised(self.modes.loss_at(at.variables), at)


@jit
@precise
def _along_modes(modes: jax.Array, singular: jax.Array, y: jax.Array) -> tuple[jax.Array, ...]:
    y, root = y.reshape(len(y), -1), len(y) ** 0.5
    targets, rest = modes.T @ y, jnp.zeros((), y.dtype)
    if modes.shape[0] > modes.shape[1]:
        rest = jnp.sum((y - modes @ targets) ** 2) / len(y)
    return singular / root, targets / root, rest


def weighted_rows(problem: Problem, array: jax.Array) -> jax.Array:
    """Each example's row, scaled so that the plain squared loss is the weighted one."""
    weight = problem.full_batch.weight
    if weight is None:
        return array
    return jnp.sqrt(weight).astype(array.dtype).reshape(-1, *[1] * (array.ndim - 1)) * array
