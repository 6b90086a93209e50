"""The training loop."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from implicit_norms.core.arrays import precise
from implicit_norms.core.flatten import cast_like
from implicit_norms.problems.base import Problem, Split
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.training.schedule import epoch_order
from implicit_norms.transforms.base import Transformation

# Maps parameters and the number of steps taken to what is recorded.
Measure = Callable[[Any, jax.Array], Any]


class Objective:
    """The loss on one batch, as passed to optimizers in `value_fn=`."""

    def __init__(self, problem: Problem, batch: Split) -> None:
        self._problem, self._batch = problem, batch
        # Optax's line searches refuse unknown arguments, so this travels as an attribute.
        self.logarithm = self._logarithm if problem._loss.logarithm else None

    def _logarithm(self, params: Any) -> jax.Array:
        log_loss: Any = self._problem._loss.logarithm
        return log_loss(self._problem._outputs(params, self._batch), self._batch.y)

    def __call__(self, params: Any) -> jax.Array:
        return self._problem._loss.value(self._problem._outputs(params, self._batch), self._batch.y)


class _Carry(NamedTuple):
    params: Any
    state: Any
    order: jax.Array | None


@precise
def _value_and_grad(problem: Problem, params: Any, batch: Split, X_T: Any) -> tuple[Any, Any]:
    loss = problem._loss
    if not isinstance(problem, LinearProblem):
        outputs, pull_back = jax.vjp(lambda w: problem._outputs(w, batch), params)
        return loss.value(outputs, batch.y), pull_back(loss.gradient(outputs, batch.y))[0]
    # The weights go on the left of both products: under vmap the lanes then stay the leading axis,
    # and the loop holds no transposes.
    weights = problem.weight_matrix(params).T
    outputs = (weights @ (batch.X.T if X_T is None else X_T)).T.reshape(batch.y.shape)
    outputs = outputs if batch.offset is None else outputs + batch.offset
    slopes = loss.gradient(outputs, batch.y).reshape(len(batch.y), -1)
    _, restore = problem.columns.matrix(optax.tree.zeros_like(params), "X")
    return loss.value(outputs, batch.y), cast_like(restore((slopes.T @ batch.X).T), params)


def _stepper(
    problem: Problem, optimizer: Transformation, batch_size: int | None, key: Any
) -> tuple[_Carry, Callable[[jax.Array, _Carry], _Carry]]:
    examples = len(problem.y)
    X_T = None
    if batch_size is None and isinstance(problem, LinearProblem):
        X_T = jax.lax.optimization_barrier(problem.X.T)

    def step(index: jax.Array, carry: _Carry) -> _Carry:
        params, state, order = carry
        batch = problem.training_split
        if batch_size is not None:
            epoch, position = jnp.divmod(index, examples // batch_size)
            order = jax.lax.cond(
                position == 0, lambda: epoch_order(key, epoch, examples), lambda: carry.order
            )
            rows = jax.lax.dynamic_slice_in_dim(order, position * batch_size, batch_size)
            batch = jax.tree.map(lambda array: array[rows], batch)
        value, grad = _value_and_grad(problem, params, batch, X_T)
        updates, new_state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=Objective(problem, batch)
        )
        return _Carry(optax.apply_updates(params, updates), cast_like(new_state, state), order)

    order = None if batch_size is None else jnp.zeros(examples, jnp.int32)
    start = _Carry(problem.w0, optimizer.init(problem.w0), order)
    return jax.tree.map(_strongly_typed, start), step


def _strongly_typed(leaf: Any) -> jax.Array:
    return jnp.asarray(leaf, jnp.result_type(leaf))


def run_loop(
    problem: Problem,
    optimizer: Transformation,
    measure: Measure,
    recorded: Any,
    batch_size: int | None,
    key: Any,
) -> tuple[Any, Any]:
    """The final parameters, and `measure` stacked over the recorded steps, which may be traced."""
    start, step = _stepper(problem, optimizer, batch_size, key)

    def advance(carry: _Carry, bounds: tuple[jax.Array, jax.Array]) -> tuple[_Carry, Any]:
        carry = jax.lax.fori_loop(*bounds, step, carry)
        return carry, measure(carry.params, bounds[1])

    ends = jnp.asarray(recorded)
    final, records = jax.lax.scan(advance, start, (jnp.concatenate([ends[:1], ends[:-1]]), ends))
    return final.params, records


def run_differentiable_loop(
    problem: Problem,
    optimizer: Transformation,
    measure: Measure,
    recorded: np.ndarray,
    batch_size: int | None,
    key: Any,
) -> tuple[Any, Any]:
    """`run_loop` in rematerialised blocks, so reverse mode stores O(sqrt(steps)) states."""
    start, step = _stepper(problem, optimizer, batch_size, key)
    steps = int(recorded[-1])
    length = max(1, min(math.isqrt(steps), int(np.diff(recorded).max(initial=1))))
    ends = np.unique(
        np.concatenate(
            [recorded, *map(np.arange, recorded, recorded[1:], itertools.repeat(length))]
        )
    ).astype(np.int32)

    @jax.checkpoint
    def block(carry: _Carry, bounds: tuple[jax.Array, jax.Array]) -> tuple[_Carry, Any]:
        @jax.checkpoint
        def step_if_due(carry: _Carry, index: jax.Array) -> tuple[_Carry, None]:
            return jax.lax.cond(index < bounds[1], step, lambda _, same: same, index, carry), None

        carry, _ = jax.lax.scan(step_if_due, carry, bounds[0] + jnp.arange(length, dtype=jnp.int32))
        return carry, measure(carry.params, bounds[1])

    final, records = jax.lax.scan(block, start, (np.append(ends[:1], ends[:-1]), ends))
    return final.params, jax.tree.map(lambda x: x[np.searchsorted(ends, recorded)], records)
