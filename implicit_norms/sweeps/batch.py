"""Runs that are under way together, as pure functions of their state.

    state = batch.start(portion, rows, lanes)        # or from where an earlier outcome ended
    while state.step < until:
        state = batch.advance(state, until)          # about a second's work at most
    outcome = batch.take(state)                      # on the host, and free of this batch's width

A batch knows nothing of threads, files or other batches. A short run is one compiled call, so its
first `advance` goes all the way to the last step.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from implicit_norms.core.types import Device, PyTree
from implicit_norms.routes.base import Speeds
from implicit_norms.routes.choice import Attempt
from implicit_norms.sweeps.outcomes import Layout, Leaves, Outcome, Values, Varies
from implicit_norms.sweeps.placement import off_mesh
from implicit_norms.sweeps.plan.jobs import padded
from implicit_norms.sweeps.plan.sources import Portion, raise_failures
from implicit_norms.sweeps.programs import Compiler, Stages, Widths, as_plain, from_plain
from implicit_norms.tracing.functions import Staged
from implicit_norms.tracing.staging import summarise
from implicit_norms.training.loop import Blocks
from implicit_norms.training.trajectory import Final, has_blown_up

# A call that would take longer goes in stretches, so that it can be stopped, saved and watched.
LONGEST_CALL_SECONDS = 1.0
_BLOCK_SECONDS = 0.1
# What one run's records may take in a stretch, unless a single one is larger.
_STRETCH_RECORD_BYTES = 2**12
# A product with vectors in fewer lanes than this is bound by memory, and no quicker.
_LANES_OF_ONE_PRODUCT = 4
# The path of the numbers that tell whether a state is in this batch's coordinates.
ANCHOR = "anchor"


class State(NamedTuple):
    """Where a batch stands.

    Attributes:
        step: the last step taken, or -1 before step 0 is recorded.
        refusals: the data's answer to the route for each row; 0 accepts it.
        records: each metric and then the loss, over rows, lanes and steps; filled as they come.
        scale: each run's loss at zero predictions.
        loop: on the device, the trajectory and its shuffles; before a whole run, its inputs.
    """

    portion: Portion
    rows: np.ndarray
    lanes: np.ndarray
    step: int
    refusals: np.ndarray
    records: Sequence[np.ndarray] = ()
    scale: np.ndarray = np.zeros((1, 1))
    loop: PyTree = None
    final: Final | None = None

    @property
    def is_refused(self) -> bool:
        return bool(self.refusals.all())


def seconds_of(function: Staged, widths: Widths, speeds: Speeds) -> float:
    """A rough time for one call on all of a batch's runs."""
    work, runs = summarise(function.recipe.jaxpr), widths.instances * widths.lanes
    lanes: float = widths.lanes
    if lanes < _LANES_OF_ONE_PRODUCT:
        lanes = max(lanes, _LANES_OF_ONE_PRODUCT / max(work.heaviest[1], 1))
    products = work.flops * widths.instances * lanes
    entries = work.entries * runs / speeds.entries
    return products / speeds.product_flops + entries + work.equations * speeds.operation_seconds


class Batch:
    """`begins_at` is the step from which it goes in stages, or None for one call."""

    def __init__(
        self, compiler: Compiler, device: Device, begins_at: int | None, fell_back: bool
    ) -> None:
        self.run, self.widths, self.device = compiler.run, compiler.widths, device
        self._fell_back, self._recorded = fell_back, np.array(self.run.settings.recorded)
        self._constants = jax.device_put(off_mesh(self.run.constants), device)
        self._programs = compiler.whole() if begins_at is None else _stages(compiler, begins_at)

    @property
    def working_bytes(self) -> int:
        return self._programs.working_bytes

    def start(
        self, portion: Portion, rows: np.ndarray, lanes: np.ndarray, begun: Outcome | None = None
    ) -> State:
        """From the beginning, or from `begun` if its state fits."""
        inputs = self._inputs(portion, rows, lanes)
        state = State(portion, rows, lanes, -1, np.zeros(len(rows), int), loop=inputs)
        if not isinstance(stages := self._programs, Stages):
            return state
        trajectory, shuffles, answers = stages.start(inputs)
        records = [
            np.zeros((len(rows), len(lanes), len(self._recorded), *like.shape), like.dtype)
            for like in jax.tree.leaves(self.run.trajectory.read.shapes)
        ]
        scale = self._mine(state, trajectory.scale, stages.varies.scale)
        state = state._replace(records=records, scale=scale, loop=(trajectory, shuffles))
        state = self._answered(state, answers)
        return self._resumed(state, begun) if begun and not state.is_refused else state

    def advance(self, state: State, until: int) -> State:
        """Some steps towards `until`, with their records. At the last step it finishes the runs."""
        mine, last = functools.partial(self._mine, state), int(self._recorded[-1])
        if not isinstance(stages := self._programs, Stages):
            answers, *outputs = stages(state.loop)
            scale, records, final = jax.tree.map(mine, outputs)
            state = state._replace(step=last, records=records, scale=scale, loop=None, final=final)
            return self._answered(state, answers)
        now, shuffles = state.loop
        if state.step < until:
            stretch = stages.blocks.stretch(stages.stretch_size, state.step, until)
            outputs = stages.stretch(now.step, now.read, now.key, now.start, shuffles, stretch)
            carried, kept = len(now.start), len(now.start) + len(shuffles)
            now, shuffles = now._replace(start=outputs[:carried]), outputs[carried:kept]
            places = self._recorded.searchsorted(stretch.ends[stretch.is_recorded])
            for records, output in zip(state.records, outputs[kept:], strict=True):
                records[:, :, places] = mine(output)[:, :, stretch.is_recorded]
            state = state._replace(step=int(stretch.ends[-1]), loop=(now, shuffles))
        if state.step == last:
            final = stages.finish(now.finish, now.start, np.int32(last))
            state = state._replace(final=jax.tree.map(mine, final))
        return state

    def take(self, state: State, resumable: bool) -> Outcome:
        """The runs that the data accepted. If `resumable`, a batch of any width can go on."""
        count, final = self._recorded.searchsorted(state.step, "right"), state.final
        *metrics, losses = (records[:, :, :count] for records in state.records)
        values = Values(metrics, has_blown_up(losses, state.scale), losses)
        if final is not None:
            values.diverged[:, :, -1] |= np.logical_not(final.finite)
            values = values._replace(params=final.params, model_state=final.state)
        leaves = self._leaves(state) if resumable and state.loop is not None else None
        outcome = Outcome(
            rows=state.rows,
            lanes=state.lanes,
            step=state.step,
            values=values,
            attempt=Attempt((self.run.choice.route.name,), self.run.attempt.answer),
            fell_back=self._fell_back,
            finished=final is not None,
            state=None if leaves is None else lambda layout: leaves,
        )
        accepted = state.rows[state.refusals == 0]
        return outcome.within(accepted, state.lanes) if state.refusals.any() else outcome

    def _inputs(self, portion: Portion, rows: np.ndarray, lanes: np.ndarray) -> list[PyTree]:
        width, lane_width = self.widths
        leaves, filled = portion.leaves(), padded(rows, width)
        whole = np.array_equal(filled, padded(np.arange(portion.instances.size), portion.width))
        if not (portion.shared or whole):
            leaves = [leaf[filled] for leaf in leaves]
        if any(getattr(leaf, "device", None) != self.device for leaf in leaves):
            leaves = jax.device_put(leaves, self.device)
        instances, of_lanes = portion.instances.take(rows).arrays(), self.run.job.lane_arrays
        return [
            *self._constants,
            *leaves,
            *(padded(instances[name], width) for name in sorted(instances)),
            *(padded(of_lanes[name][lanes], lane_width) for name in sorted(of_lanes)),
        ]

    def _mine(
        self, state: State, array: jax.Array, varies: Varies = Varies(True, True)
    ) -> np.ndarray:
        """On the host, without the runs that only fill the batch."""
        return self.widths.on_host(array, varies)[: len(state.rows), : len(state.lanes)]

    def _answered(self, state: State, answers: jax.Array) -> State:
        """Notes which rows refuse the route, and raises if another fails an input check."""
        run, host = self.run, self._mine(state, answers)
        refusals, passed = host[:, :, 0].max(axis=1), host[:, :, 1:].all(axis=1)

        def context(row: int) -> str:
            instance = state.portion.instances.describe(state.rows[row])
            return f"{instance}, optimizer {run.job.name!r}"

        # A route that is about to be dropped has nothing to complain of.
        raise_failures(run.verdicts, passed | (refusals > 0)[:, None], context, run.warned)
        return state._replace(refusals=refusals)

    def _by_path(self, trajectory: PyTree) -> dict[str, PyTree]:
        leaves = dict(zip(trajectory.paths, trajectory.start, strict=True))
        return leaves if trajectory.anchor is None else leaves | {ANCHOR: trajectory.anchor}

    @functools.cached_property
    def _layout(self) -> Layout:
        assert isinstance(self._programs, Stages)
        shapes, varies = map(self._by_path, (self.run.trajectory, self._programs.varies))
        plain = jax.eval_shape(as_plain, shapes)
        return {path: (plain[path], varies[path]) for path in shapes}

    def _leaves(self, state: State) -> Leaves:
        arrays = as_plain(self._by_path(state.loop[0]))
        return {path: self._mine(state, arrays[path], v) for path, (_, v) in self._layout.items()}

    def _resumed(self, state: State, begun: Outcome) -> State:
        (now, shuffles), leaves = state.loop, begun.state and begun.state(self._layout)
        if not leaves:
            return state
        if ANCHOR in leaves:  # the same basis, up to the last bits in which software may differ
            anchor = self._mine(state, now.anchor, self._layout[ANCHOR][1])
            tolerance = 32 * np.finfo(anchor.dtype).eps * np.max(np.abs(anchor))
            if not np.allclose(leaves[ANCHOR], anchor, 0, tolerance):
                return state
        carry = []
        for path, like in zip(now.paths, now.start, strict=True):
            array = jax.device_put(
                self.widths.from_host(leaves[path], self._layout[path][1]), self.device
            )
            carry.append(from_plain(array, like))
        past = [*begun.values.metrics, begun.values.losses]
        for records, values in zip(state.records, past, strict=True):
            records[:, :, : begun.records] = values
        return state._replace(step=begun.step, loop=(now._replace(start=carry), shuffles))


def _stages(compiler: Compiler, begins_at: int) -> Stages:
    """With blocks that take a tenth of a second, in stretches that take a second."""
    run, widths = compiler.run, compiler.widths
    step, read, speeds = run.trajectory.step, run.trajectory.read, run.settings.speeds
    assert step is not None
    stepping = seconds_of(step, widths, speeds)
    longest = _BLOCK_SECONDS / stepping
    blocks = Blocks.of(run.settings.recorded, run.examples, run.batch_size, longest)
    blocks = dataclasses.replace(blocks, resumed_at=begins_at)
    # Charging each block for a record would leave a heavy step alone in its call.
    gap = int(np.min(np.diff(blocks.recorded), initial=blocks.recorded[-1]))
    reading = seconds_of(read, widths, speeds) / max(1, gap // blocks.length)
    each = blocks.length * stepping + reading
    record_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(read.shapes))
    size = min(LONGEST_CALL_SECONDS / each, _STRETCH_RECORD_BYTES / record_bytes)
    return Stages(compiler, blocks, max(1, int(size)))
