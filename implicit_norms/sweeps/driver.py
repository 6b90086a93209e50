"""The one loop that runs a sweep. Only it knows of threads, devices, the budget and Ctrl-C.

The caller's thread does all that touches the user's code: it makes problems, traces, and tells the
observers. Other threads compile, and run what is compiled. They send their reports back through
one queue, and never call an observer.

A sweep goes in *legs*: one to each of the pruner's rungs, and one to the last step. In a leg each
run takes the first of these that is open to it:

1. its records are known already, from a checkpoint or an earlier leg, and are only reported;
2. it goes on from a state, which an earlier leg or a checkpoint has kept;
3. it starts from the beginning.

If its data refuse the route, it starts again with the next `Attempt`.
"""

import dataclasses
import functools
import importlib
import itertools
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from implicit_norms.core.types import Device
from implicit_norms.routes.choice import Attempt
from implicit_norms.sweeps.batch import Batch
from implicit_norms.sweeps.observers import Observer, Report
from implicit_norms.sweeps.outcomes import Outcome, Values, joined
from implicit_norms.sweeps.placement import MemoryGate, one_blas_thread
from implicit_norms.sweeps.plan import Plan, Task
from implicit_norms.sweeps.plan.jobs import equal_rows, even_chunks
from implicit_norms.sweeps.plan.traces import Settings, TracedRun
from implicit_norms.sweeps.programs import Widths
from implicit_norms.sweeps.search import Pruner
from implicit_norms.sweeps.sizing import Batches
from implicit_norms.sweeps.store.checkpoint import Checkpoint

_SECONDS_BETWEEN_SAVES = 8.0
_MOST_WAITING = 10_000


@dataclasses.dataclass(eq=False)
class _Runs:
    """A task from leg to leg: which of its runs this host still owes, and what is known of them."""

    task: Task
    batches: Batches
    owed: np.ndarray
    known: list[Outcome]


class _Leg(NamedTuple):
    """Some runs of a task, on their way from one step to another."""

    runs: _Runs
    rows: np.ndarray
    lanes: np.ndarray
    since: int
    until: int
    device: Device
    observers: Sequence[Observer]


class Driver:
    def __init__(
        self,
        settings: Settings,
        observers: Sequence[Observer],
        checkpoint: Checkpoint | None,
        pruner: Pruner | None,
    ) -> None:
        self._settings, self._placement = settings, settings.placement
        self._last = settings.recorded[-1]
        self._observers, self._checkpoint, self._pruner = observers, checkpoint, pruner
        self._compilers = ThreadPoolExecutor(self._placement.workers)
        self._workers = ThreadPoolExecutor(self._placement.workers)
        self._gates = {d: MemoryGate(self._placement.budget) for d in self._placement.devices}
        self._batches: dict[TracedRun, Batches] = {}
        self._news: queue.SimpleQueue[tuple[_Leg, Batch, Report | Future[np.ndarray]]]
        self._news = queue.SimpleQueue()
        self._stop, self._waiting, self._turns = threading.Event(), 0, itertools.count()
        self._x64 = bool(jax.config.read("jax_enable_x64"))

    def run(self, plan: Plan) -> None:
        with one_blas_thread(self._placement.is_filled_by(plan.least_tasks)):
            try:
                self._run_legs(plan)
            finally:
                self._shut_down()

    def _run_legs(self, plan: Plan) -> None:
        since, going_on = -1, self._planned(plan)
        for until in (*self._settings.rungs, self._last):
            paused = []
            for runs in going_on:
                self._schedule(runs, since, until)
                if until < self._last:
                    paused.append(runs)
                is_made = runs.task.portion.is_made
                self._listen(2 * self._placement.workers if is_made else _MOST_WAITING)
            importlib.import_module("xarray")  # for the result, while the workers are busy
            self._listen(0)
            since, going_on = until, iter(paused)
            if until < self._last:
                self._prune(paused, until)

    def _planned(self, plan: Plan) -> Iterator[_Runs]:
        checkpoint = self._checkpoint
        for tasks in plan.tasks(self._compilers, checkpoint.order_of if checkpoint else None):
            for task, observer in itertools.product(tasks, self._observers):
                observer.expect(task)
            for task in tasks:
                job = task.run.job
                if task.run not in self._batches:
                    self._batches[task.run] = Batches(task, self._compilers)
                owed = np.outer(job.applies_to(task.portion.instances), [True] * job.lanes.size)
                known = checkpoint.stored(task) if checkpoint else []
                yield _Runs(task, self._batches[task.run], owed, known)

    def _prune(self, paused: list[_Runs], step: int) -> None:
        assert self._pruner is not None
        self._pruner.decide(step)
        for runs in paused:
            stopped = runs.owed & self._pruner.is_stopped(runs.task)
            runs.owed &= ~stopped
            runs.known = [outcome for outcome in runs.known if outcome.step >= step]
            for outcome in _covering(runs.known, stopped):
                report = Report(runs.task, outcome, step, step, is_stopped=True)
                self._tell(self._observers, report)

    def _schedule(self, runs: _Runs, since: int, until: int) -> None:
        """Cuts the runs into tiles: the batches that they would form if nothing were stored.

        So a resumed sweep has the same widths, and rounds alike.
        """
        task, placement = runs.task, self._placement
        for rows, lanes in _rectangles(runs.owed):
            _, widest = runs.batches.fitted(task.run.attempt, task.portion.width)
            chunks = even_chunks(len(lanes), widest.lanes)
            # Each width is compiled, so the usual one serves unless half of it would be idle.
            width = widest.lanes if 2 * len(chunks[0]) > widest.lanes else len(chunks[0])
            for chunk in chunks:
                # A portion's runs stay with its data, if that leaves no device idle.
                turn = task.index if task.portions >= placement.all_devices else next(self._turns)
                if since < 0 and turn % jax.process_count() != jax.process_index():
                    runs.owed[np.ix_(rows, lanes[chunk])] = False
                    continue
                leg = _Leg(
                    runs, rows, lanes[chunk], since, until, placement.home(turn), self._observers
                )
                self._schedule_tile(leg, width)

    def _schedule_tile(self, tile: _Leg, lane_width: int) -> None:
        """Sends each of its runs the first of the three ways, and strikes it out of `missing`."""
        task, known = tile.runs.task, sorted(tile.runs.known, key=lambda outcome: outcome.step)
        missing = np.zeros_like(tile.runs.owed)
        missing[np.ix_(tile.rows, tile.lanes)] = True

        def submit(cells: np.ndarray, attempt: Attempt, begun: Sequence[Outcome]) -> None:
            for rows, lanes in _rectangles(cells):
                # The whole tile is padded to the usual width, and a part of it runs narrower.
                width = lane_width if len(lanes) == len(tile.lanes) else len(lanes)
                self._submit(tile._replace(rows=rows, lanes=lanes), attempt, width, begun)

        # At a rung its records suffice. At the end, a run must also have given its parameters.
        at_rung = tile.until < self._last
        enough = [o for o in known if (o.step >= tile.until if at_rung else o.finished)]
        for outcome in _covering(enough, missing):
            self._vouch_for(outcome, tile)
            self._tell(tile.observers, Report(task, outcome, tile.since, tile.until))
        resumable = [outcome for outcome in reversed(known) if outcome.state]
        for (_, attempt), group in itertools.groupby(resumable, lambda o: (o.step, o.attempt)):
            before = missing.copy()
            begun = list(_covering(list(group), missing))
            for outcome in begun:
                self._vouch_for(outcome, tile)
            submit(before & ~missing, attempt, begun)
        submit(missing, task.run.attempt, ())

    def _submit(
        self, leg: _Leg, attempt: Attempt, lane_width: int, begun: Sequence[Outcome] = ()
    ) -> None:
        """Hands runs to the workers, in as many batches as this attempt's memory needs."""
        batches, portion = leg.runs.batches, leg.runs.task.portion
        attempt, widest = batches.fitted(attempt, portion.width)
        # Few distinct widths of rows, since each is compiled.
        is_whole = len(leg.rows) == portion.instances.size
        row_width = portion.width if is_whole else 1 << (len(leg.rows) - 1).bit_length()
        widths = Widths(min(widest.instances, row_width), min(widest.lanes, lane_width))
        batch = batches.batch(attempt, widths, leg.device, begun[0].step if begun else None)
        for row in range(0, len(leg.rows), widths.instances):
            for lane in range(0, len(leg.lanes), widths.lanes):
                rows = leg.rows[row : row + widths.instances]
                lanes = leg.lanes[lane : lane + widths.lanes]
                part = leg._replace(rows=rows, lanes=lanes)
                self._waiting += 1
                future = self._workers.submit(self._compute, part, batch, begun)
                future.add_done_callback(functools.partial(self._send, part, batch))

    def _send(self, leg: _Leg, batch: Batch, news: Report | Future[np.ndarray]) -> None:
        self._news.put((leg, batch, news))

    def _compute(self, leg: _Leg, batch: Batch, begun: Sequence[Outcome]) -> np.ndarray:
        """In a worker: advances a batch to the end of its leg. Returns each row's refusal."""
        task, since, saved_at = leg.runs.task, leg.since, time.monotonic()
        with jax.enable_x64(self._x64), self._gates[batch.device].holding(batch.working_bytes):
            if self._stop.is_set():
                return np.zeros(len(leg.rows), int)
            earlier = joined(begun, leg.rows, leg.lanes) if begun else None
            state, is_over = batch.start(task.portion, leg.rows, leg.lanes, earlier), False
            while not (is_over or state.is_refused):
                state = batch.advance(state, leg.until)
                is_over = state.step >= leg.until or self._stop.is_set()
                is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                keeps = self._settings.keep_state if state.final else is_over or is_due
                saved_at = time.monotonic() if keeps else saved_at
                if (step := min(state.step, leg.until)) > since and not state.is_refused:
                    report = Report(task, batch.take(state, keeps), since, step, is_new=True)
                    self._send(leg, batch, report)
                    since = step
        return state.refusals

    def _listen(self, most_waiting: int) -> None:
        """Passes the workers' news on, and waits until no more than so many batches are left."""
        while self._waiting > most_waiting or not self._news.empty():
            leg, batch, news = self._news.get()
            if isinstance(news, Future):
                self._waiting -= 1
                self._retry(leg, batch, news.result())
                continue
            try:
                self._tell(leg.observers, news)
            except BaseException:
                self._send(leg, batch, news)  # so that it is kept, wherever this was interrupted
                raise
            if news.step == leg.until < self._last:
                leg.runs.known.append(news.outcome)

    def _tell(self, observers: Iterable[Observer], report: Report) -> None:
        for observer in observers:
            observer.observe(report)

    def _retry(self, leg: _Leg, batch: Batch, refusals: np.ndarray) -> None:
        run = batch.run
        for refusal in set(refusals.tolist()) - {0}:
            attempt = run.attempt.after(run.choice.route.name, run.subject, refusal)
            rows = leg.rows[refusals == refusal]
            self._submit(leg._replace(rows=rows), attempt, batch.widths.lanes)

    def _shut_down(self) -> None:
        """After an error or Ctrl-C, runs end with their present stretch, and are kept."""
        self._stop.set()
        self._compilers.shutdown(wait=False, cancel_futures=True)
        self._workers.shutdown(cancel_futures=True)
        left = [self._news.get() for _ in range(self._news.qsize())]
        reports = [(news, leg) for leg, _, news in left if isinstance(news, Report)]
        for report, leg in sorted(reports, key=lambda pair: pair[0].step):
            self._tell((observer for observer in leg.observers if observer.keeps_runs), report)

    def _vouch_for(self, stored: Outcome, tile: _Leg) -> None:
        """Recomputes stored runs whose fingerprints other software made, and has them compared."""
        checkpoint, runs = self._checkpoint, tile.runs
        if checkpoint is None or stored.doubts <= checkpoint.proven:
            return
        # On the stored route, since an optimizer such as Adam amplifies another's rounding.
        attempt = runs.task.run.attempt
        if len(attempt.allowed) > 1:
            attempt = Attempt(tuple(dict.fromkeys([stored.route, "general"])))
        until = self._settings.recorded[stored.records - 1]

        def recomputed(task: Task) -> Outcome:
            collector = _Collector(until, stored)
            private = _Runs(task, runs.batches, runs.owed, [])
            leg = _Leg(private, stored.rows, stored.lanes, -1, until, tile.device, [collector])
            self._submit(leg, attempt, len(stored.lanes))
            self._listen(0)
            return joined(collector.outcomes, stored.rows, stored.lanes)

        checkpoint.require_agreement(runs.task, stored, recomputed)


class _Collector(Observer):
    """Keeps the outcomes that reach a step, with no more records than a stored one has."""

    def __init__(self, until: int, stored: Outcome) -> None:
        self._until, self._stored = until, stored
        self.outcomes: list[Outcome] = []

    def observe(self, report: Report) -> None:
        if report.step == self._until:
            values, count = report.outcome.values, self._stored.records
            if not self._stored.finished:
                values = Values(*jax.tree.map(lambda x: x[:, :, :count], values[:2]))
            self.outcomes.append(dataclasses.replace(report.outcome, values=values))


def _rectangles(cells: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The true cells of a matrix, as pairs of rows and lanes."""
    for rows in equal_rows(cells):
        if len(lanes := np.flatnonzero(cells[rows[0]])):
            yield rows, lanes


def _covering(outcomes: Sequence[Outcome], missing: np.ndarray) -> Iterator[Outcome]:
    """The parts of these outcomes that fill missing cells, which it then strikes out."""
    for outcome in outcomes:
        cells = np.ix_(outcome.rows, outcome.lanes)
        for rows, lanes in _rectangles(missing[cells]):
            yield outcome.picking(rows, lanes)
        missing[cells] = False
