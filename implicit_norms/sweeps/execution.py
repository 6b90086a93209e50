"""Scheduling a sweep's runs on this process's devices.

The calling thread does all that touches the user's functions or JAX's settings: it makes eager
problems, traces and lowers. Other threads compile, and run what is compiled.
"""

import collections
import dataclasses
import functools
import importlib
import itertools
import threading
from collections.abc import Callable, Hashable
from concurrent import futures

import jax
import numpy as np

from implicit_norms.core.types import Device, Json
from implicit_norms.routes.choice import Attempt
from implicit_norms.sweeps.batching import Widths
from implicit_norms.sweeps.checkpoints import Checkpoint, Found
from implicit_norms.sweeps.outcomes import Outcome
from implicit_norms.sweeps.placement import MemoryGate, one_blas_thread, thread_pool
from implicit_norms.sweeps.plan import Block
from implicit_norms.sweeps.results import Results
from implicit_norms.sweeps.sources import Portion, Problems, make_source
from implicit_norms.sweeps.tasks import Result, Task
from implicit_norms.sweeps.traced_runs import Settings, trace_job
from implicit_norms.sweeps.variants import Variants

_POLL_SECONDS = 0.1
_Deliver = Callable[[np.ndarray, np.ndarray, Outcome], None]


@dataclasses.dataclass(frozen=True, eq=False)
class _Assignment:
    """One job on one portion. `counts` is false for runs that only check a stored result."""

    variants: Variants
    portion: Portion
    deliver: _Deliver
    counts: bool = True


class Execution:
    def __init__(
        self,
        problems: Problems,
        settings: Settings,
        results: Results,
        checkpoint: Checkpoint | None,
        report: Callable[[float], None],
    ) -> None:
        self._problems, self._settings, self._results = problems, settings, results
        self._checkpoint, self._report, self._placement = checkpoint, report, settings.placement
        self._pending: dict[futures.Future[Result], tuple[Task, _Assignment, Attempt]] = {}
        self._users: collections.Counter[Portion] = collections.Counter()
        self._gates = {
            device: MemoryGate(self._placement.budget) for device in self._placement.devices
        }
        self._stop, self._finished, self._lock = threading.Event(), 0, threading.Lock()
        self._x64 = bool(jax.config.read("jax_enable_x64"))

    def run(self, blocks: list[Block]) -> None:
        placement = self._placement
        calls = sum(block.instances.size * len(block.jobs) for block in blocks)
        with (
            thread_pool(placement.workers) as self._compilers,
            thread_pool(placement.workers) as self._runners,
            one_blas_thread(placement.is_filled_by(calls)),
        ):
            try:
                for block in blocks:
                    self._schedule_block(block)
                importlib.import_module("xarray")  # for the result, while the workers are busy
                self._wait_until(0)
            except BaseException:
                # Long runs end after their present stretch, and save their state.
                self._stop.set()
                futures.wait([future for future in self._pending if not future.cancel()])
                raise

    def _schedule_block(self, block: Block) -> None:
        settings, checkpoint = self._settings, self._checkpoint
        sizes = dict.fromkeys(job.batch_size(settings.batch_size) for job in block.jobs)
        source = make_source(self._problems, block, self._placement, sizes, settings.metrics or {})
        order = checkpoint.open_block(block) if checkpoint else None
        traced: dict[Hashable, list[Variants]] = {}
        for index, portion in enumerate(source.portions(order, self._compilers)):
            portions = -(-block.instances.size // portion.width)
            if portion.structure not in traced:
                traced[portion.structure] = self._traced_jobs(block, portion, portions)
            self._hold(portion, 1)
            # A portion's jobs stay with its data, if that leaves no device idle.
            together, turn = portions >= self._placement.all_devices, 0
            for variants in traced[portion.structure]:
                groups = variants.lane_groups(portion)
                each = sum(len(other.lane_groups(portion)) for other in traced[portion.structure])
                turns = [index if together else index * each + turn + i for i in range(len(groups))]
                turn += len(groups)
                self._schedule_job(variants, portion, list(zip(groups, turns, strict=True)))
            self._hold(portion, -1)
            self._wait_until(2 * self._placement.workers if source.holds_data else 10_000)

    def _traced_jobs(self, block: Block, portion: Portion, portions: int) -> list[Variants]:
        jobs = []
        for job in block.jobs:
            for run in trace_job(job, portion.shapes, block.instances, self._settings):
                self._results.reserve(run)
                if self._checkpoint is not None:
                    self._checkpoint.admit(run, portion)
                jobs.append(Variants(run, portion.shared, portions, self._compilers))
        return jobs

    def _schedule_job(
        self, variants: Variants, portion: Portion, groups: list[tuple[np.ndarray, int]]
    ) -> None:
        hosts, run = jax.process_count(), variants.first
        mine = [(g, self._placement.home(t)) for g, t in groups if t % hosts == jax.process_index()]
        missing = np.zeros((portion.instances.size, run.job.lane_count), bool)
        for lanes, _ in mine:
            missing[:, lanes] = True

        def deliver(rows: np.ndarray, lanes: np.ndarray, outcome: Outcome) -> None:
            if self._checkpoint is not None:
                self._checkpoint.save(run, portion, rows, lanes, outcome)
            self._results.store(run, portion.instances.take(rows), lanes, outcome)

        assignment = _Assignment(variants, portion, deliver)
        if self._checkpoint is not None and mine:
            self._restore(self._checkpoint, assignment, missing, mine[0][1])
        for group, device in mine:
            patterns = collections.defaultdict(list)
            for row, pattern in enumerate(missing[:, group]):
                patterns[pattern.tobytes()].append(row)
            for rows in patterns.values():
                if len(lanes := group[missing[rows[0], group]]):
                    whole = (len(rows) == portion.instances.size, len(lanes) == len(group))
                    self._submit(assignment, run.attempt, np.array(rows), lanes, device, whole)

    def _restore(
        self, checkpoint: Checkpoint, assignment: _Assignment, missing: np.ndarray, device: Device
    ) -> None:
        """Take what is stored out of `missing`, and let saved states go on."""
        run, portion = assignment.variants.first, assignment.portion
        for found in checkpoint.finished(run, portion):
            cells = np.ix_(found.rows, found.lanes)
            if runs := int(missing[cells].sum()):
                if found.unproven:
                    self._prove(checkpoint, assignment, found, device)
                instances = portion.instances.take(found.rows)
                self._results.store(run, instances, found.lanes, found.outcome)
                missing[cells] = False
                self._finished += runs
                self._report(self._finished)
        for found, how in checkpoint.unfinished(run, portion):
            cells = np.ix_(found.rows, found.lanes)
            if missing[cells].all():
                if found.unproven:
                    self._prove(checkpoint, assignment, found, device)
                missing[cells] = False
                attempt = Attempt((how["route"],), how["careful"], how.get("independent", False))
                widths, places = Widths(*how["widths"]), (found.rows, found.lanes)
                self._start(assignment, attempt, widths, *places, device, how["fell_back"], True)

    def _prove(
        self, checkpoint: Checkpoint, assignment: _Assignment, found: Found, device: Device
    ) -> None:
        """Recompute stored runs whose fingerprints other software has made, and compare."""
        run, portion = assignment.variants.first, assignment.portion
        # On the stored route, since an optimizer such as Adam amplifies another's rounding.
        routes = dict.fromkeys([found.outcome.route, "general"])
        attempt = Attempt(tuple(routes)) if len(run.attempt.allowed) > 1 else run.attempt

        def recomputed(portion: Portion) -> dict[tuple[int, int], Outcome]:
            each = {}

            def keep(rows: np.ndarray, lanes: np.ndarray, outcome: Outcome) -> None:
                for (i, row), (j, lane) in itertools.product(enumerate(rows), enumerate(lanes)):
                    each[row, lane] = outcome.take(np.array([i]), np.array([j]))

            check = _Assignment(assignment.variants, portion, keep, counts=False)
            self._submit(check, attempt, found.rows, found.lanes, device, (False, False))
            self._wait_until(0)
            return each

        fresh, nudged = recomputed(portion), functools.cache(lambda: recomputed(portion.nudged()))
        for (i, row), (j, lane) in itertools.product(enumerate(found.rows), enumerate(found.lanes)):
            old, new = found.outcome.take(np.array([i]), np.array([j])), fresh[row, lane]
            if not (old.agrees_with(new, new) or old.agrees_with(new, nudged()[row, lane])):
                checkpoint.folder.refuse(
                    f"the optimizer {run.job.label} does not reproduce it on these data "
                    f"({portion.instances.describe(row).lower()}). One of them has changed, or an "
                    "upgrade has changed what it computes"
                )
        checkpoint.proven |= found.unproven

    def _submit(
        self,
        assignment: _Assignment,
        attempt: Attempt,
        rows: np.ndarray,
        lanes: np.ndarray,
        device: Device,
        whole: tuple[bool, bool],
    ) -> None:
        """A `whole` set of rows or lanes is padded to the usual width, and a part runs narrower."""
        variants = assignment.variants
        attempt, usual = variants.fitted(attempt, assignment.portion)
        # Few distinct widths of rows, since each is compiled.
        needed = (1 << (len(rows) - 1).bit_length(), len(lanes))
        widths = Widths(
            *(u if w else min(u, n) for u, n, w in zip(usual, needed, whole, strict=True))
        )
        fell_back = variants.run(attempt).choice.route is not variants.first.choice.route
        for row in range(0, len(rows), widths.instances):
            for lane in range(0, len(lanes), widths.lanes):
                some = rows[row : row + widths.instances], lanes[lane : lane + widths.lanes]
                self._start(assignment, attempt, widths, *some, device, fell_back)

    def _start(
        self,
        assignment: _Assignment,
        attempt: Attempt,
        widths: Widths,
        rows: np.ndarray,
        lanes: np.ndarray,
        device: Device,
        fell_back: bool,
        resumes: bool = False,
    ) -> None:
        variants, portion, state_file = assignment.variants, assignment.portion, None
        kernel = variants.kernel(attempt, widths, device)
        if self._checkpoint is not None and assignment.counts:
            how: Json = {"route": kernel.run.choice.route.name, "careful": attempt.careful}
            how |= {"widths": list(widths), "fell_back": fell_back}
            how |= {"independent": attempt.independent}
            state_file = self._checkpoint.state_file(
                variants.first, portion, rows, lanes, how, resumes
            )
        task = Task(kernel, portion, rows, lanes, assignment.deliver, state_file, fell_back)
        self._hold(portion, 1)
        future = self._runners.submit(functools.partial(self._work, task))
        self._pending[future] = (task, assignment, attempt)

    def _hold(self, portion: Portion, users: int) -> None:
        """A portion's data are dropped after their last use."""
        with self._lock:
            self._users[portion] += users
            if not self._users[portion]:
                del self._users[portion]
                portion.release()

    def _work(self, task: Task) -> Result:
        gate = self._gates[task.kernel.device]
        try:
            with jax.enable_x64(self._x64), gate.holding(task.kernel.working_bytes):
                return task(self._stop)
        finally:
            self._hold(task.portion, -1)

    def _wait_until(self, most_pending: int) -> None:
        while len(self._pending) > most_pending:
            # Tasks start in order, so only the oldest can be running.
            oldest = list(self._pending)[: 4 * self._placement.workers]
            done, _ = futures.wait(oldest, _POLL_SECONDS, futures.FIRST_COMPLETED)
            for future in (future for future in oldest if future in done):
                self._collect(future.result(), *self._pending.pop(future))
                self._report_progress()
            if not done:
                self._report_progress()

    def _report_progress(self) -> None:
        running = list(self._pending.items())[: 4 * self._placement.workers]
        partial = sum(
            task.fraction * len(task.rows) * len(task.lanes)
            for future, (task, assignment, _) in running
            if assignment.counts and not future.done()
        )
        self._report(self._finished + partial)

    def _collect(
        self, result: Result, task: Task, assignment: _Assignment, attempt: Attempt
    ) -> None:
        """Count what is done, and run again what the data refused."""
        if assignment.counts:
            self._finished += int(result.done.sum()) * len(task.lanes)
        run = task.kernel.run
        for again, rows in (
            (attempt.more_careful(True), result.inaccurate & result.independent),
            (attempt.more_careful(False), result.inaccurate & ~result.independent),
            (None, ~result.done & ~result.inaccurate),
        ):
            if rows.any():
                subject = f"The optimizer {run.job.name!r}"
                following = again or attempt.without(run.choice.route.name, subject)
                whole = (bool(rows.all()), assignment.variants.is_usual(task.kernel))
                device = task.kernel.device
                self._submit(assignment, following, task.rows[rows], task.lanes, device, whole)
