"""Who hears of a sweep's progress. All observers are called in the caller's thread.

To add one, subclass `Observer`, and put it in the list in `sweep`. The largest two have files of
their own: `results.py` and `store/checkpoint.py`.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from implicit_norms.sweeps.outcomes import Outcome
from implicit_norms.sweeps.plan import Task

ProgressLike: TypeAlias = bool | Callable[[int, int], None] | None


class Report(NamedTuple):
    """Some of a task's runs have come from step `since` to `step`. They begin at -1.

    The reports of a run cover each of its steps once, although `outcome` holds all its records so
    far. A short run is computed whole, so its outcome may go beyond `step`, and be `finished`
    although the pruner stops it.

    Attributes:
        is_new: it has just been computed, and was not in a checkpoint or an earlier report.
        is_stopped: the pruner ends these runs here. Such a report covers no steps.
    """

    task: Task
    outcome: Outcome
    since: int
    step: int
    is_new: bool = False
    is_stopped: bool = False


class Observer:
    # If the sweep ends early, such an observer still gets the reports that are under way. It may
    # then get one twice.
    keeps_runs = False

    def expect(self, task: Task) -> None:
        """Called before any run on the task's data starts. This is the time to refuse it."""

    def observe(self, report: Report) -> None:
        """Called with every report."""


class Progress(Observer):
    """Counts finished runs, with the shares of those that are under way."""

    def __init__(self, steps: int, show: Callable[[int], object]) -> None:
        self._steps, self._show, self._work = steps, show, 0

    def observe(self, report: Report) -> None:
        before = self._work // (self._steps + 1)
        end = self._steps if report.is_stopped else report.step
        self._work += len(report.outcome.rows) * len(report.outcome.lanes) * (end - report.since)
        if (done := self._work // (self._steps + 1)) > before:
            self._show(done)


@contextlib.contextmanager
def showing(
    progress: ProgressLike, total: int, name: str = "sweep", unit: str = "run"
) -> Iterator[Callable[[int], object]]:
    """A function of the finished runs: the user's own, or one that moves a bar."""
    if callable(progress):
        yield lambda done: progress(done, total)
        return
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if progress is False or not (progress or is_watched):
        yield lambda done: None
        return
    from tqdm.auto import tqdm

    # By default a bar appears only for a long sweep. A log gets it once for each quarter.
    pace = (
        {"delay": 0 if progress else 2}
        if is_watched
        else {"miniters": total / 4, "mininterval": 0, "maxinterval": float("inf")}
    )
    with tqdm(total=total, desc=name, unit=unit, **pace) as bar:
        yield lambda done: bar.update(done - bar.n)
