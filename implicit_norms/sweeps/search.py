"""Searching: drawing trials, and stopping the hopeless ones early."""

import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from implicit_norms.core.checks import require, require_choice, require_count
from implicit_norms.core.types import PyTree
from implicit_norms.sweeps.observers import Observer
from implicit_norms.sweeps.plan import Task
from implicit_norms.sweeps.results import Results
from implicit_norms.sweeps.selection import direction_of

if TYPE_CHECKING:
    import pandas

_MOST_TRIALS = 10**7
_SOBOL_BITS = 30
_DEFAULT_RUNGS = 3


def sample_trials(count: int, *, seed: int = 0, **spaces: PyTree) -> "pandas.DataFrame":
    """Draws a table of hyperparameters for `sweep(trials=...)`.

    The rows are a scrambled Sobol sequence, which covers the space more evenly than independent
    draws. A larger `count` keeps the earlier rows, so a search can grow in its checkpoint.

    Args:
        count: the number of trials.
        seed: for the scrambling.
        spaces: for each name, a list of equally likely values, or a `scipy.stats` distribution such
            as `loguniform(1e-4, 1e-1)`.

    Returns:
        A data frame with a row for each trial, and a column for each space.

    >>> import implicit_norms as inorm
    >>> from scipy.stats import loguniform
    >>> trials = inorm.sample_trials(8, learning_rate=loguniform(1e-4, 1), batch_size=[16, 64])
    >>> trials.shape, sorted(trials.batch_size).count(16), int(sum(trials.learning_rate < 0.01))
    ((8, 2), 4, 4)
    """
    import pandas
    from scipy.stats import qmc

    count = require_count(count, "count", 1)
    require(count <= _MOST_TRIALS, f"count must be at most {_MOST_TRIALS:,}.")
    require(bool(spaces), "Give at least one space, as in learning_rate=[0.01, 0.1].")
    sobol = qmc.Sobol(len(spaces), bits=_SOBOL_BITS, seed=require_count(seed, "seed"))
    # Half a cell more, so that no quantile is 0, where a distribution may be infinite.
    shares = sobol.random_base2((count - 1).bit_length())[:count] + 0.5 ** (_SOBOL_BITS + 1)
    of_name = dict(zip(sorted(spaces), shares.T, strict=True))
    columns = {name: _quantiles(name, space, of_name[name]) for name, space in spaces.items()}
    return pandas.DataFrame(columns).rename_axis("trial")


def _quantiles(name: str, space: PyTree, shares: np.ndarray) -> "np.ndarray | pandas.Series":
    import pandas

    if (inverse := getattr(space, "ppf", None) or getattr(space, "icdf", None)) is not None:
        values = np.asarray(inverse(shares))
        require(
            values.shape == shares.shape and np.isfinite(values).all(),
            f"The distribution of {name!r} gives no finite numbers. Check its arguments.",
        )
        is_whole = hasattr(space, "ppf") and hasattr(space, "pmf") and np.all(values % 1 == 0)
        return values.astype(int) if is_whole else values
    # A pair in round brackets may mean a range or two values.
    require(
        (isinstance(space, list | range) or np.ndim(space) == 1 and hasattr(space, "dtype"))
        and len(space) > 0,
        f"The space of {name!r} must be a list of values, such as [16, 64], or a distribution, "
        f"such as scipy.stats.loguniform(1e-4, 1e-1), not {space!r}.",
    )
    choices = space.tolist() if hasattr(space, "tolist") else space
    chosen = [choices[index] for index in (shares * len(choices)).astype(int)]
    # Otherwise pandas would turn None into NaN, and 1 beside 0.5 into 1.0.
    kinds = {type(value) for value in chosen}
    return pandas.Series(chosen, dtype=None if kinds in ({int}, {float}, {bool}) else object)


@dataclasses.dataclass(frozen=True)
class Halving:
    """What `halving` returns. Pass it to `sweep` as `prune=`."""

    by: str
    factor: float
    first_step: int | None
    direction: str

    def rungs(self, steps: int) -> list[int]:
        """The steps at which runs are compared. They do not depend on how many runs there are."""
        first = self.first_step or steps / self.factor**_DEFAULT_RUNGS
        require(
            self.first_step is None or first < steps,
            f"halving's first_step is {first}, so it would stop nothing in {steps} steps.",
        )
        count = math.ceil(math.log(steps / first, self.factor)) if steps else 0
        rungs = {round(first * self.factor**rung) for rung in range(count)}
        return sorted(step for step in rungs if 0 < step < steps)


def halving(
    by: str, *, factor: float = 3, first_step: int | None = None, direction: str | None = None
) -> Halving:
    """Successive halving, for `sweep(prune=...)`: stops the worst runs early.

    At the rungs, which are the steps first_step x factor^k, all runs wait. Of each optimizer's m
    remaining grid points and trials, the best ceil(m / factor) go on. They are ranked by their
    metric at that step, as a mean over the seeds. One that diverged ranks last, and of two equals
    the earlier wins. Each value of a grid axis of the problem has a contest of its own.

    The rungs are added to the recorded steps. The result gets `stopped_at`, which is NaN for a run
    that finished. A stopped run's later records, and its parameters, are NaN.

    A survivor's records are those of its unpruned run, up to rounding. The memory budget and the
    devices change only that rounding, so they can change a decision only between scores as close as
    that. At a rung, the states and data of all remaining runs wait in the host's memory, which
    `memory_budget` does not count.

    A checkpoint keeps every run's records and state at its last rung, so a resumed search makes the
    same decisions. One with more trials decides as a fresh one would, and may let a stopped run go
    on. The same call without `prune` finishes them all. The default rungs move with `steps`, so set
    `first_step` if you may go on for more steps later.

    Args:
        by: a scalar metric that the sweep records.
        factor: at least 2.
        first_step: the first rung; by default steps / factor³. Put it after any warm-up.
        direction: `min` or `max`, as in `select_best`.

    Returns:
        The rule, to pass as `prune=`.

    >>> import implicit_norms as inorm
    >>> result = inorm.sweep(
    ...     inorm.LinearProblem([[1.0]], [4.0]), {"gd": inorm.pgd},
    ...     {"learning_rate": [0.01, 0.02, 0.03, 0.04]}, steps=40,
    ...     prune=inorm.halving("train_loss", factor=2, first_step=10))
    >>> result.stopped_at.values.ravel().tolist()
    [10.0, 10.0, 20.0, nan]
    """
    require(isinstance(by, str), f"by must be the name of a metric, not {by!r}.")
    is_number = isinstance(factor, numbers.Real) and 2 <= float(factor) < math.inf
    require(is_number, f"factor must be a number of at least 2, not {factor!r}.")
    first = None if first_step is None else require_count(first_step, "first_step", 1)
    return Halving(by, float(factor), first, direction_of(by, direction))


class Pruner(Observer):
    """Applies `Halving` to the results of all hosts.

    Its decisions depend only on the records at the rungs. A checkpoint keeps those, so a resumed
    sweep decides the same, and one with more trials decides as a fresh one would.

    `contests` has, for each optimizer, the dimensions along which its runs compete.
    """

    def __init__(
        self,
        rule: Halving,
        results: Results,
        recorded: Sequence[int],
        contests: Mapping[str, set[str]],
    ) -> None:
        self._rule, self._results = rule, results
        self._recorded, self._contests = recorded, contests
        self._stopped = np.zeros(results.shape, bool)

    def expect(self, task: Task) -> None:
        names, by = task.run.metric_names, self._rule.by
        require_choice(by, names, "metric to prune by")
        shape = jax.tree.leaves(task.run.trajectory.read.shapes.metrics)[names.index(by)].shape
        require(not shape, f"{by} has shape {shape}, but pruning needs one number a run.")

    def is_stopped(self, task: Task) -> np.ndarray:
        """For each of the task's rows and lanes."""
        stopped = self._stopped[self._results.cells(task, slice(None), slice(None))]
        return stopped.reshape(-1, *stopped.shape[-2:])[0]

    def decide(self, step: int) -> None:
        results, sign = self._results, 1 if self._rule.direction == "min" else -1
        results.gather()
        at_rung = results.metrics[self._rule.by][..., self._recorded.index(step)]
        scores = sign * at_rung.astype(float)
        scores[results.flags["diverged"] | ~np.isfinite(scores)] = np.inf
        running = ((results.routes >= 0) & ~self._stopped).any(axis=1)
        # Runs that are out rank behind even those that diverged, since NaN sorts last.
        means = np.where(running, scores.mean(axis=1), np.nan)
        dimensions = list(results.labels)[2:]
        for index, contest in enumerate(self._contests.values()):
            along = [axis for axis, name in enumerate(dimensions) if name in contest]
            front = list(range(len(along)))
            moved = np.moveaxis(means[index], along, front)
            table = moved.reshape(math.prod(moved.shape[: len(along)]), -1)
            ranks = table.argsort(axis=0, kind="stable").argsort(axis=0)
            kept = np.ceil(np.sum(~np.isnan(table), axis=0) / self._rule.factor)
            self._stopped[index] |= np.moveaxis((ranks >= kept).reshape(moved.shape), front, along)
