"""A linear problem in the coordinates of a basis of its data span."""

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import precise, safe_divide, safe_norm
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import Columns, cast_like
from implicit_norms.core.types import Inputs, Key, ModelState, Params, Updates
from implicit_norms.problems.base import Batch, Problem, Split
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.routes.views import Reading, Snapshot, View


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
    def params(self, at: Snapshot) -> Params:
        moved = self._combined(self._basis, self._outside, at.variables)
        _, restore = self.problem.columns.matrix(self.problem.w0, "X")
        weights = moved + self._origin if self._outside is None else moved
        return cast_like(restore(weights), self.problem.w0)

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

    def value(self, params: Params, batch: Batch, state: ModelState, key: Key) -> jax.Array:
        return self.loss_at(params)

    def value_and_grad(
        self, params: Params, batch: Batch, state: ModelState, key: Key
    ) -> tuple[jax.Array, Updates, ModelState]:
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
