"""How wide a job's batches are, so that the memory budget holds and few programs are compiled.

The width has two limits. Speed sets the first: lanes share a light step's overhead, but only crowd
a heavy one out of the cache. Memory sets the second, which is guessed from the trace, and checked
against the compiler's own count when it is close.
"""

import functools
from concurrent.futures import Executor

import jax

from implicit_norms.core.types import Device
from implicit_norms.routes.choice import Attempt
from implicit_norms.sweeps import batch
from implicit_norms.sweeps.batch import Batch, seconds_of
from implicit_norms.sweeps.plan import Task
from implicit_norms.sweeps.plan.jobs import even_chunks
from implicit_norms.sweeps.plan.traces import TracedRun
from implicit_norms.sweeps.programs import Compiler, Widths
from implicit_norms.tracing.convolutions import has_convolutions
from implicit_norms.tracing.staging import summarise

# A decomposition that takes less than this is made whatever the budget.
_NEGLIGIBLE_BYTES = 2**25
# A CPU gains nothing from more lanes once a step computes this many entries, and loses its cache.
_ENTRIES_OF_A_STEP = 8e5
_FLOPS_AN_ENTRY = 8
# What a batch costs in Python, and how many times that and its set-up its steps should take.
_BATCH_SECONDS, _REPAID = 2e-3, 10


def _even(count: int, most: float) -> int:
    return len(even_chunks(count, most)[0])


def _runs_alone(run: TracedRun) -> bool:
    """`vmap` over kernels makes grouped convolutions, which take a CPU three times as long."""
    step = run.trajectory.step
    return (
        run.settings.placement.on_cpu and step is not None and has_convolutions(step.recipe.jaxpr)
    )


def _useful_lanes(run: TracedRun) -> int:
    """On a CPU, light steps share a call widely, and heavy ones run narrow on all cores."""
    if (step := run.trajectory.step) is None:
        return run.job.lanes.size
    if _runs_alone(run):
        return 1
    work, speeds = summarise(step.recipe.jaxpr), run.settings.speeds
    # A product that only streams through the data costs hardly more for more lanes.
    data = 0 if run.batch_size else max((x.size for x in step.constants), default=0)
    entries = work.entries + max(work.flops / _FLOPS_AN_ENTRY - data, 0)
    set_up = summarise(run.jaxpr)
    overhead = _BATCH_SECONDS + set_up.flops / speeds.product_flops
    each = max(run.settings.recorded[-1], 1) * max(entries, 1) / speeds.entries
    return max(1, int(_ENTRIES_OF_A_STEP / max(entries, 1)), int(_REPAID * overhead / each))


class Batches:
    """One job's traces and batches: one for each route that it tries, and each width."""

    def __init__(self, task: Task, compilers: Executor) -> None:
        self._first, self._shared, self._compilers = task.run, task.portion.shared, compilers
        self._settings = task.run.settings
        self._placement = self._settings.placement
        self._most_lanes = self._placement.lanes_per_call(task.run.job.lanes.size, task.portions)
        if self._placement.on_cpu:
            self._most_lanes = min(self._most_lanes, _useful_lanes(task.run))
        self._runs = {task.run.attempt: task.run}
        self._batches: dict[tuple[TracedRun, Widths, Device, int | None], Batch] = {}
        self._fitted: dict[tuple[Attempt, int], tuple[Attempt, Widths]] = {}

    def _run(self, attempt: Attempt) -> TracedRun:
        if attempt not in self._runs:
            same = attempt == Attempt((self._first.choice.route.name,))
            self._runs[attempt] = self._first if same else self._first.with_attempt(attempt)
            self._runs[attempt].warned = self._first.warned
        return self._runs[attempt]

    def batch(
        self, attempt: Attempt, widths: Widths, device: Device, begins_at: int | None = None
    ) -> Batch:
        """`begins_at` is the step that its runs have reached, if they are begun."""
        run = self._run(attempt)
        if begins_at is None and self._needs_stages(run, widths):
            begins_at = 0
        if (key := (run, widths, device, begins_at)) not in self._batches:
            compiler = Compiler(run, widths, self._shared, device, self._compilers)
            fell_back = run.choice.route is not self._first.choice.route
            self._batches[key] = Batch(compiler, device, begins_at, fell_back)
        return self._batches[key]

    def _needs_stages(self, run: TracedRun, widths: Widths) -> bool:
        settings, (step, read) = self._settings, (run.trajectory.step, run.trajectory.read)
        if step is None:
            return False
        if settings.rungs:  # stopping runs pays if all of them together take long
            widths = Widths(run.instances.size, run.job.lanes.size)
        seconds = functools.partial(seconds_of, widths=widths, speeds=settings.speeds)
        whole = settings.recorded[-1] * seconds(step) + len(settings.recorded) * seconds(read)
        return settings.keep_state or whole > batch.LONGEST_CALL_SECONDS

    def fitted(self, attempt: Attempt, instances: int) -> tuple[Attempt, Widths]:
        """The attempt, or a later one if its decomposition cannot fit, and its greatest widths."""
        if (key := (attempt, instances)) not in self._fitted:
            run, room = self._run(attempt), max(self._placement.budget, _NEGLIGIBLE_BYTES)
            widths, route = self._widths(attempt, instances), run.choice.route.name
            self._fitted[key] = attempt, widths
            optional = route != "general" and len(attempt.allowed) > 1 and self._most_lanes > 1
            if optional and widths == (1, 1) and self._bytes(attempt, widths) > room:
                self._fitted[key] = self.fitted(attempt.after(route, run.subject), instances)
        return self._fitted[key]

    def _bytes(self, attempt: Attempt, widths: Widths) -> int:
        return max(self.batch(attempt, widths, self._placement.devices[0]).working_bytes, 1)

    def _widths(self, attempt: Attempt, most_instances: int) -> Widths:
        """A guess from the trace, which the compiler's own count then corrects where it matters."""
        run, placement = self._run(attempt), self._placement
        trajectory, lanes = run.trajectory, run.job.lanes.size
        functions = [part for part in (trajectory.step, trajectory.read) if part is not None]
        largest = max(summarise(function.recipe.jaxpr).largest_array for function in functions)
        kept = (trajectory.start, trajectory.finish.shapes)
        per_run = 2 * largest + 3 * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))
        at_most = per_run + 3 * summarise(run.jaxpr).largest_array
        instances = 1 if _runs_alone(run) else _even(most_instances, placement.share / at_most)
        most_lanes = min(self._most_lanes, placement.share / instances / per_run)
        widths = Widths(instances, _even(lanes, most_lanes))
        while widths.instances * widths.lanes * at_most > placement.budget / 8:
            room = placement.budget / self._bytes(attempt, widths)
            if room >= 1 or widths == (1, 1):
                break
            if widths.lanes > 1:
                widths = widths._replace(lanes=_even(lanes, 0.8 * room * widths.lanes))
            else:
                widths = Widths(_even(most_instances, 0.8 * room * widths.instances), 1)
        return widths
