"""The training loop: blocks of a static number of steps, with no conditional inside.

An accelerator can run a loop without waiting for the host only if its count is static. So a run is
cut into `Blocks` of one length, and every recorded step ends a block. `run_whole` takes all of them
in one program, and can be differentiated. `run_stretch` takes a few, for a sweep that must be able
to stop in between.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import any_lane
from implicit_norms.core.types import Key, PyTree
from implicit_norms.tracing.functions import Staged
from implicit_norms.tracing.staging import all_equations, summarise, type_of
from implicit_norms.tracing.tuning import tuned_for_cpu
from implicit_norms.training.schedule import epoch_orders
from implicit_norms.training.trajectory import Carry, Final, Record, Trajectory

# What a block costs beside its steps, and what masking adds to a step, both in steps.
_BLOCK_OVERHEAD, _MASK_OVERHEAD = 4, 0.1
# The batches of a whole block are laid out before it starts.
_LONGEST_WITH_BATCHES = 1024
# Reverse mode keeps a block's matrix products if they are smaller than its states, and have at most
# this many entries in all. So a long or large run stores none.
_MOST_PRODUCTS_KEPT = 2**17


class Stretch(NamedTuple):
    """Blocks in a row, which one call takes. One with a count of 0 takes no steps."""

    ends: np.ndarray
    counts: np.ndarray
    is_recorded: np.ndarray


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Every recorded step ends a block. One with fewer than `length` steps to take idles first.

    If `is_shifted`, the steps count from one that is known only when the program runs.
    """

    recorded: tuple[int, ...]
    length: int
    examples: int
    batch_size: int | None
    resumed_at: int = 0
    is_shifted: bool = False

    @classmethod
    def of(
        cls, recorded: tuple[int, ...], examples: int, batch_size: int | None, longest: float
    ) -> "Blocks":
        if batch_size is not None:
            longest = min(longest, _LONGEST_WITH_BATCHES)
        return cls(recorded, _best_length(recorded, max(1, int(longest))), examples, batch_size)

    @functools.cached_property
    def ends(self) -> np.ndarray:
        pairs = zip(self.recorded, self.recorded[1:], strict=False)
        inner = [
            np.arange(start + self.length, end, self.length)
            for start, end in pairs
            if end - start > self.length
        ]
        ends = np.unique(np.concatenate([self.recorded, [self.resumed_at], *inner]))
        return ends[1:].astype(np.int32)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return np.diff(self.ends, prepend=self.recorded[0]).astype(np.int32)

    @functools.cached_property
    def is_recorded(self) -> np.ndarray:
        return np.isin(self.ends, self.recorded)

    @functools.cached_property
    def has_idle_steps(self) -> bool:
        return bool(np.any(self.counts < self.length))

    @property
    def batches(self) -> int:
        """The number of batches in an epoch."""
        return self.examples // (self.batch_size or self.examples)

    @functools.cached_property
    def epochs(self) -> int:
        """The most epochs that one block touches."""
        if self.is_shifted:
            return (self.length + self.batches - 2) // self.batches + 1
        first, last = (self.ends - self.counts) // self.batches, (self.ends - 1) // self.batches
        return int(np.max(last - first, initial=0)) + 1

    def stretch(self, size: int, after: int, until: int) -> Stretch:
        """The next `size` blocks on the way from one step to another. After -1 comes step 0."""
        first, last = np.searchsorted(self.ends, [after, until], "right")
        chosen = slice(first, min(first + size - (after < 0), last))
        ends, counts, is_recorded = self.ends[chosen], self.counts[chosen], self.is_recorded[chosen]
        if after < 0:
            ends, counts = np.pad(ends, (1, 0)), np.pad(counts, (1, 0))
            is_recorded = np.append(True, is_recorded)
        filling = (0, size - len(ends))
        return Stretch(
            np.pad(ends, filling, "edge"), np.pad(counts, filling), np.pad(is_recorded, filling)
        )


@functools.lru_cache(64)
def _best_length(recorded: tuple[int, ...], longest: int) -> int:
    gaps, repeats = np.unique(np.diff(recorded), return_counts=True)
    if not len(gaps):
        return 1
    longest, common = min(longest, int(gaps[-1])), int(np.gcd.reduce(gaps))
    small = np.arange(1, math.isqrt(common) + 1)
    small = small[common % small == 0]
    parts = -(-gaps[-1] // -(-gaps[-1] // longest))
    tried = np.concatenate([small, common // small, np.geomspace(1, longest, 64), [parts]])
    lengths = np.unique(np.rint(tried[tried <= longest]).astype(np.int64))
    blocks = -(-gaps[None, :] // lengths[:, None]) @ repeats
    step_cost = np.where(common % lengths == 0, 1, 1 + _MASK_OVERHEAD)
    return int(lengths[np.argmin(blocks * (lengths * step_cost + _BLOCK_OVERHEAD))])


# The most bytes of one array that a closed form holds at once, per run, to evaluate metrics.
_CLOSED_FORM_WORKSPACE = 2**19


class Shuffles(NamedTuple):
    """The order of the examples in each epoch from `first` on, as far as one block needs."""

    first: jax.Array
    orders: jax.Array


Position: TypeAlias = tuple[Carry, Shuffles | None]


def no_shuffles(blocks: Blocks) -> Shuffles | None:
    if blocks.batch_size is None:
        return None
    shape = (blocks.epochs, blocks.batches, blocks.batch_size)
    return Shuffles(jnp.int32(-1), jnp.zeros(shape, jnp.int32))


def _shuffles_from(
    begin: jax.Array, old: Shuffles | None, key: Key, blocks: Blocks
) -> Shuffles | None:
    """Those of the block after step `begin`. A sort is slow, so a short block reuses some."""
    if old is None:
        return None
    first, size = begin // blocks.batches, old.orders[0].size

    def shuffled(epoch: jax.Array, count: int) -> jax.Array:
        orders = epoch_orders(key, epoch + jnp.arange(count, dtype=jnp.int32), blocks.examples)
        return orders[:, :size].reshape(count, *old.orders.shape[1:])

    def moved_on(dropped: jax.Array, orders: jax.Array) -> jax.Array:
        return jnp.concatenate([orders[1:], shuffled(dropped + blocks.epochs, 1)])

    if blocks.length >= blocks.batches:
        return Shuffles(first, shuffled(first, blocks.epochs))
    overlaps = (old.first >= 0) & (old.first <= first) & (first < old.first + blocks.epochs)
    oldest = jnp.where(overlaps, old.first, first - blocks.epochs)
    return Shuffles(first, jax.lax.fori_loop(oldest, first, moved_on, old.orders))


def run_block(
    step: Staged, key: Key, blocks: Blocks, position: Position, end: jax.Array, count: jax.Array
) -> Position:
    """Take the `count` steps that lead up to step `end`."""
    shuffles = _shuffles_from(end - count, position[1], key, blocks)
    return _take_steps(step, blocks, (position[0], shuffles), end, count, False), shuffles


def _take_steps(
    step: Staged,
    blocks: Blocks,
    position: Position,
    end: jax.Array,
    count: jax.Array,
    rematerialise: bool,
) -> Carry:
    (carry, shuffles), begin = position, end - count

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

    body = one_step
    if rematerialise:
        room = min(sum(leaf.size for leaf in carry), _MOST_PRODUCTS_KEPT // blocks.length)
        keeps = _product_entries(step) <= room
        policy = jax.checkpoint_policies.dots_saveable if keeps else None
        body = jax.checkpoint(one_step, prevent_cse=False, policy=policy)
    (carry, _), _ = jax.lax.scan(body, (carry, end - blocks.length), length=blocks.length)
    return carry


def _product_entries(step: Staged) -> float:
    """The size of the results of a step's products. Convolutions and loops count as endless."""
    eqns = [(eqn.primitive.name, eqn.outvars) for eqn in all_equations(step.recipe.jaxpr)]
    if any(name in ("scan", "conv_general_dilated") for name, _ in eqns):
        return math.inf
    return sum(type_of(results[0]).size for name, results in eqns if name == "dot_general")


def run_stretch(
    step: Staged,
    read: Staged,
    key: Key,
    blocks: Blocks,
    position: Position,
    stretch: Stretch,
) -> tuple[Position, Record]:
    """Take some blocks in a row. Each gives the record at its end, or zeros if that has none."""
    ends, counts, is_recorded = map(jnp.asarray, stretch)

    def block(index: jax.Array, before: tuple[Position, Record]) -> tuple[Position, Record]:
        (position, records), end, count = before, ends[index], counts[index]
        advance = functools.partial(run_block, step, key, blocks, position, end, count)
        after = jax.lax.cond(count > 0, advance, lambda: position)
        record = jax.lax.cond(is_recorded[index], lambda: read(after[0], end), read.zeros)
        return after, jax.tree.map(lambda whole, one: whole.at[index].set(one), records, record)

    blank = jax.tree.map(lambda like: jnp.zeros((len(ends), *like.shape), like.dtype), read.shapes)
    # The blocks that only fill the stretch come last, and even an empty one would copy the state.
    return jax.lax.fori_loop(0, jnp.sum((counts > 0) | is_recorded), block, (position, blank))


def run_whole(
    trajectory: Trajectory, blocks: Blocks, rematerialise: bool = False, begin: int | jax.Array = 0
) -> tuple[Record, Final]:
    """The records, stacked over the recorded steps, and the end of the run.

    With `rematerialise`, reverse mode stores one state for each block and for each step of one.
    `begin` is the number of steps that led to the trajectory's start, if the blocks are shifted.
    """
    steps = np.asarray(blocks.recorded, np.int32)
    if jax.default_backend() == "cpu":
        step = trajectory.step and trajectory.step.rewritten(tuned_for_cpu)
        trajectory = trajectory._replace(step=step, read=trajectory.read.rewritten(tuned_for_cpu))
    if trajectory.step is None:
        largest = summarise(trajectory.read.recipe.jaxpr).largest_array
        together = max(1, min(len(steps), _CLOSED_FORM_WORKSPACE // max(largest, 1)))
        records = _in_batches(trajectory.read, steps, together)
        return records, trajectory.finish([], steps[-1])
    if trajectory.refusal is None or rematerialise:
        return _loop(trajectory, blocks, rematerialise, begin)
    # A run that will be discarded need not take any steps.
    run = Staged(lambda: _loop(trajectory, blocks, rematerialise, begin))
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


def _loop(
    trajectory: Trajectory, blocks: Blocks, rematerialise: bool, begin: int | jax.Array
) -> tuple[Record, Final]:
    step, read, last = trajectory.step, trajectory.read, jnp.int32(begin + blocks.recorded[-1])
    assert step is not None
    first = jax.tree.map(lambda x: jnp.asarray(x)[None], read(trajectory.start, jnp.int32(begin)))
    if not len(blocks.ends):
        return first, trajectory.finish(trajectory.start, last)

    def advance(position: Position, bounds: PyTree) -> tuple[Carry, Record]:
        end, count, is_recorded = bounds
        carry = _take_steps(step, blocks, position, end, count, rematerialise)
        reading = functools.partial(read, carry, end)
        if blocks.is_recorded.all():
            return carry, reading()
        return carry, jax.lax.cond(is_recorded, reading, read.zeros)

    def block(position: Position, bounds: PyTree) -> tuple[Position, Record]:
        # Outside the checkpoint, so that reverse mode does not shuffle again.
        shuffles = _shuffles_from(bounds[0] - bounds[1], position[1], trajectory.key, blocks)
        steps = jax.checkpoint(advance, prevent_cse=False) if rematerialise else advance
        carry, record = steps((position[0], shuffles), bounds)
        return (carry, shuffles), record

    (carry, _), records = jax.lax.scan(
        block,
        (trajectory.start, no_shuffles(blocks)),
        (begin + blocks.ends, blocks.counts, blocks.is_recorded),
    )
    if not blocks.is_recorded.all():
        records = jax.tree.map(lambda x: x[np.flatnonzero(blocks.is_recorded)], records)
    records = jax.tree.map(lambda *parts: jnp.concatenate(parts), first, records)
    return records, trajectory.finish(carry, last)
