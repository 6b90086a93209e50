"""The training loop."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from implicit_norms.core.flatten import cast_like
from implicit_norms.problems.base import BatchObjective, Problem
from implicit_norms.training.schedule import epoch_order
from implicit_norms.transforms.base import Transformation

# Maps parameters and the number of steps taken to what is recorded.
Measure = Callable[[Any, jax.Array], Any]


class _Carry(NamedTuple):
    params: Any
    state: Any
    order: jax.Array | None


def _stepper(
    problem: Problem, optimizer: Transformation, batch_size: int | None, key: Any
) -> tuple[_Carry, Callable[[jax.Array, _Carry], _Carry]]:
    examples = len(problem.y)
    problem = problem.for_full_batches() if batch_size is None else problem

    def step(index: jax.Array, carry: _Carry) -> _Carry:
        params, state, order = carry
        batch = problem.full_batch
        if batch_size is not None:
            epoch, position = jnp.divmod(index, examples // batch_size)
            order = jax.lax.cond(
                position == 0, lambda: epoch_order(key, epoch, examples), lambda: carry.order
            )
            rows = jax.lax.dynamic_slice_in_dim(order, position * batch_size, batch_size)
            batch = problem.batch(rows)
        value, grad, _ = problem.value_and_grad(params, batch, None, key)
        updates, new_state = optimizer.update(
            grad,
            state,
            params,
            value=value,
            grad=grad,
            value_fn=BatchObjective(problem, batch, None, key),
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
