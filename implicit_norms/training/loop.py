"""The training loop: blocks of a static number of steps, with no conditional inside."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import any_lane
from implicit_norms.core.types import Key, PyTree
from implicit_norms.tracing.functions import Staged
from implicit_norms.tracing.summaries import summarise
from implicit_norms.training.blocks import Blocks, Stretch
from implicit_norms.training.schedule import epoch_orders
from implicit_norms.training.trajectory import Carry, Final, Record, Trajectory

# The most bytes of one array that a closed form holds at once, per run, to evaluate metrics.
_CLOSED_FORM_WORKSPACE = 2**19


class Shuffles(NamedTuple):
    """The order of the examples in each epoch from `first` on, as far as one block needs."""

    first: jax.Array
    orders: jax.Array


def no_shuffles(blocks: Blocks) -> Shuffles | None:
    if blocks.batch_size is None:
        return None
    shape = (blocks.epochs, blocks.batches, blocks.batch_size)
    return Shuffles(jnp.int32(-1), jnp.zeros(shape, jnp.int32))


def _shuffles_from(first: jax.Array, old: Shuffles, key: Key, blocks: Blocks) -> Shuffles:
    def shuffled() -> Shuffles:
        epochs = first + jnp.arange(blocks.epochs, dtype=jnp.int32)
        orders = epoch_orders(key, epochs, blocks.examples)
        return Shuffles(first, orders[:, : old.orders[0].size].reshape(old.orders.shape))

    if blocks.length >= blocks.batches:
        return shuffled()
    return jax.lax.cond(first == old.first, lambda: old, shuffled)


def run_block(
    step: Staged,
    key: Key,
    blocks: Blocks,
    position: tuple[Carry, Shuffles | None],
    end: jax.Array,
    count: jax.Array,
    rematerialise: bool = False,
) -> tuple[Carry, Shuffles | None]:
    """Take the `count` steps that lead up to step `end`."""
    (carry, shuffles), begin = position, end - count
    if shuffles is not None:
        shuffles = _shuffles_from(begin // blocks.batches, shuffles, key, blocks)

    def one_step(state: tuple[Carry, jax.Array], _: None) -> tuple[tuple[Carry, jax.Array], None]:
        carry, clock = state
        # An idle step is the block's first real one, thrown away. So it meets no NaN, in a value or
        # a derivative, that the run itself would not.
        index = jnp.maximum(clock, begin) if blocks.has_idle_steps else clock
        rows = None
        if shuffles is not None:
            batches = shuffles.orders.reshape(-1, shuffles.orders.shape[-1])
            batch = index - shuffles.first * blocks.batches
            rows = jax.lax.dynamic_index_in_dim(batches, batch, keepdims=False)
        following = step(carry, index, rows)
        if blocks.has_idle_steps:
            pairs = zip(following, carry, strict=True)
            following = [a if a is b else jax.lax.select(clock >= begin, a, b) for a, b in pairs]
        return (following, clock + 1), None

    body = jax.checkpoint(one_step) if rematerialise else one_step
    (carry, _), _ = jax.lax.scan(body, (carry, end - blocks.length), length=blocks.length)
    return carry, shuffles


def run_stretch(
    step: Staged,
    read: Staged,
    key: Key,
    blocks: Blocks,
    position: tuple[Carry, Shuffles | None],
    stretch: Stretch,
) -> tuple[tuple[Carry, Shuffles | None], Record]:
    """Take some blocks in a row. Each gives the record at its end, or zeros if that has none."""

    def block(
        position: tuple[Carry, Shuffles | None], bounds: PyTree
    ) -> tuple[tuple[Carry, Shuffles | None], Record]:
        end, count, is_recorded = bounds
        advance = functools.partial(run_block, step, key, blocks, position, end, count)
        after = jax.lax.cond(count > 0, advance, lambda: position)
        return after, jax.lax.cond(is_recorded, lambda: read(after[0], end), read.zeros)

    return jax.lax.scan(block, position, stretch)


def run_whole(
    trajectory: Trajectory, blocks: Blocks, rematerialise: bool = False
) -> tuple[Record, Final]:
    """The records, stacked over the recorded steps, and the end of the run.

    With `rematerialise`, reverse mode stores one state for each block and for each step of one.
    """
    steps = np.asarray(blocks.recorded, np.int32)
    if trajectory.step is None:
        largest = summarise(trajectory.read.recipe.jaxpr).largest_array
        together = max(1, min(len(steps), _CLOSED_FORM_WORKSPACE // max(largest, 1)))
        records = _in_batches(trajectory.read, steps, together)
        return records, trajectory.finish([], steps[-1])
    if trajectory.refusal is None or rematerialise:
        return _loop(trajectory, blocks, rematerialise)
    # A run that will be discarded need not take any steps.
    run = Staged(lambda: _loop(trajectory, blocks, rematerialise))
    return jax.lax.cond(any_lane(trajectory.refusal == 0), run, run.zeros)


def _in_batches(read: Staged, steps: np.ndarray, together: int) -> Record:
    """Equal batches, with the last step repeated to fill them, so that one is compiled."""
    batches = -(-len(steps) // together)
    padded = np.pad(steps, (0, -len(steps) % batches), mode="edge").reshape(batches, -1)
    read_batch = jax.vmap(lambda step: read([], step))
    if batches == 1:
        return read_batch(padded[0])
    records = jax.lax.map(read_batch, padded)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(steps)], records)


def _loop(trajectory: Trajectory, blocks: Blocks, rematerialise: bool) -> tuple[Record, Final]:
    step, read, last = trajectory.step, trajectory.read, jnp.int32(blocks.recorded[-1])
    assert step is not None
    first = jax.tree.map(lambda x: jnp.asarray(x)[None], read(trajectory.start, jnp.int32(0)))
    if not len(blocks.ends):
        return first, trajectory.finish(trajectory.start, last)

    def block(
        position: tuple[Carry, Shuffles | None], bounds: PyTree
    ) -> tuple[tuple[Carry, Shuffles | None], Record]:
        end, count, is_recorded = bounds
        after = run_block(step, trajectory.key, blocks, position, end, count, rematerialise)
        reading = functools.partial(read, after[0], end)
        if blocks.is_recorded.all():
            return after, reading()
        return after, jax.lax.cond(is_recorded, reading, read.zeros)

    (carry, _), records = jax.lax.scan(
        jax.checkpoint(block) if rematerialise else block,
        (trajectory.start, no_shuffles(blocks)),
        (blocks.ends, blocks.counts, blocks.is_recorded),
    )
    if not blocks.is_recorded.all():
        records = jax.tree.map(lambda x: x[np.flatnonzero(blocks.is_recorded)], records)
    records = jax.tree.map(lambda *parts: jnp.concatenate(parts), first, records)
    return records, trajectory.finish(carry, last)
