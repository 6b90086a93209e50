"""One call's worth of runs, as a worker thread carries it out."""

import dataclasses
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from implicit_norms.core.types import PyTree
from implicit_norms.sweeps.batching import Arrays, padded, raise_failures
from implicit_norms.sweeps.kernels import BlockKernel, Checked, Ending, Kernel, WholeKernel
from implicit_norms.sweeps.outcomes import Outcome
from implicit_norms.sweeps.sources import Portion
from implicit_norms.sweeps.states import SavedRun, StateFile
from implicit_norms.training.trajectory import has_diverged

_SECONDS_BETWEEN_SAVES = 8.0


class Stopped(Exception):
    """The sweep is ending early."""


class Result(NamedTuple):
    """Which of a task's rows are done, and which need a careful decomposition. Others fall back.

    `independent` is as in `Plan`.
    """

    done: np.ndarray
    inaccurate: np.ndarray
    independent: np.ndarray


@dataclasses.dataclass(eq=False)
class Task:
    """Some rows of a portion, at some lanes of a job.

    Attributes:
        deliver: takes the rows that are done, the lanes and their outcome.
        state_file: where a long run is saved as it goes.
        fraction: how much of it is done.
    """

    kernel: Kernel
    portion: Portion
    rows: np.ndarray
    lanes: np.ndarray
    deliver: Callable[[np.ndarray, np.ndarray, Outcome], None]
    state_file: StateFile | None
    fell_back: bool
    fraction: float = 0.0

    def __call__(self, stop: threading.Event) -> Result:
        if stop.is_set():
            raise Stopped
        kernel, inputs = self.kernel, self._inputs()
        ending: Ending | None
        if isinstance(kernel, WholeKernel):
            checked, ending = kernel(inputs)
            result = self._judged(checked)
        else:
            assert isinstance(kernel, BlockKernel)
            result, ending = self._in_blocks(kernel, inputs, stop)
        if ending is not None and result.done.any():
            self.deliver(self.rows[result.done], self.lanes, self._outcome(ending, result.done))
        if self.state_file is not None and not kernel.run.settings.keep_state:
            self.state_file.delete()
        return result

    def _inputs(self) -> list[PyTree]:
        portion, (width, lane_width) = self.portion, self.kernel.widths
        leaves, rows = portion.leaves(), padded(self.rows, width)
        whole = np.array_equal(rows, padded(np.arange(portion.instances.size), portion.width))
        if not (portion.shared or whole):
            leaves = [leaf[rows] for leaf in leaves]
        instances = portion.instances.take(self.rows).arrays()
        lanes = {name: array[self.lanes] for name, array in self.kernel.run.lane_arrays.items()}
        return [
            *self.kernel.constants,
            *jax.device_put(leaves, self.kernel.device),
            *(padded(instances[name], width) for name in sorted(instances)),
            *(padded(lanes[name], lane_width) for name in sorted(lanes)),
        ]

    def _judged(self, checked: Checked) -> Result:
        run = self.kernel.run
        flags = (np.array(x[: len(self.rows)].all(axis=1)) for x in checked)
        accurate, valid, independent, passed = flags

        def context(row: int) -> str:
            return f"{self.portion.instances.describe(self.rows[row])}, optimizer {run.job.name!r}"

        # A route that is about to be dropped has nothing to complain of.
        passed |= ~(accurate & valid)[:, None]
        raise_failures(run.verdicts.complaints, passed, context, run.warned)
        return Result(accurate & valid, ~accurate, independent)

    def _outcome(self, ending: Ending, done: np.ndarray) -> Outcome:
        *metrics, losses = ending.records
        diverged = has_diverged(losses, ending.scale, ending.finite)
        route = self.kernel.run.choice.route.name
        outcome = Outcome(metrics, ending.params, diverged, route, self.fell_back)
        return outcome.take(np.flatnonzero(done), np.arange(len(self.lanes)))

    def _in_blocks(
        self, kernel: BlockKernel, inputs: Arrays, stop: threading.Event
    ) -> tuple[Result, Ending | None]:
        checked, now = kernel.start(inputs)
        if not (result := self._judged(checked)).done.any():
            return result, None
        blocks, file, steps = kernel.blocks, self.state_file, kernel.blocks.recorded[-1]
        progress = file.load(now, blocks.recorded) if file else None
        reached, records = None, {}
        if progress is not None and progress.step in blocks.ends:
            reached, records = progress.step, progress.records
            now = now._replace(start=jax.device_put(progress.carry, kernel.device))
        del progress
        shuffles: Sequence[PyTree] = kernel.first_shuffles()
        saved_at = time.monotonic()
        for stretch in blocks.stretches(kernel.stretch_size, reached):
            now, shuffles, new_records = kernel.advance(now, shuffles, stretch)
            records |= new_records
            step = int(stretch.ends[-1])
            self.fraction = step / max(steps, 1)
            due = stop.is_set() or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
            if file and (kernel.run.settings.keep_state if step == steps else due):
                file.save(now, SavedRun(step, records, now.start))
                saved_at = time.monotonic()
            if stop.is_set() and step < steps:
                raise Stopped
        columns = zip(*(records[step] for step in blocks.recorded), strict=True)
        return result, kernel.finish(now, [np.stack(column, axis=2) for column in columns], steps)
