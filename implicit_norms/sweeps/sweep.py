"""The `sweep` function."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np
import optax

from implicit_norms.core.arrays import promoting_as_usual
from implicit_norms.core.checks import require, require_count
from implicit_norms.core.types import PyTree
from implicit_norms.problems.base import Problem, require_problem
from implicit_norms.routes.choice import Attempt
from implicit_norms.sweeps.checkpoints import Checkpoint
from implicit_norms.sweeps.execution import Execution
from implicit_norms.sweeps.folders import Folder
from implicit_norms.sweeps.grid import AxisLike, Factory, as_seeds, count_points, make_axes
from implicit_norms.sweeps.placement import DevicesLike, Placement
from implicit_norms.sweeps.plan import plan_blocks
from implicit_norms.sweeps.progress import Progress, reporting
from implicit_norms.sweeps.results import Results, require_room
from implicit_norms.sweeps.sources import Problems
from implicit_norms.sweeps.traced_runs import NeedsStatic, Settings
from implicit_norms.training.metrics import MetricsLike, resolve
from implicit_norms.training.schedule import RecordLike, recorded_steps
from implicit_norms.training.trajectory import Evaluate, as_evaluate

if TYPE_CHECKING:
    import xarray

OptimizerLike: TypeAlias = (
    optax.GradientTransformation | Callable[..., optax.GradientTransformation]
)


@promoting_as_usual
def sweep(
    problem: Problem | Sequence[Problem] | Callable[..., Problem],
    optimizers: Mapping[str, OptimizerLike],
    grid: Mapping[str, AxisLike] | None = None,
    *,
    steps: int,
    seeds: int | Iterable[int] = 1,
    batch_size: int | None = None,
    record: RecordLike = 50,
    spacing: str = "linear",
    metrics: MetricsLike = None,
    evaluate: Evaluate | str | None = None,
    keep_params: bool = False,
    route: str = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    keep_state: bool = False,
    static: str | Collection[str] = (),
    devices: DevicesLike = None,
    memory_budget: float | None = None,
    progress: Progress = None,
) -> "xarray.Dataset":
    """Trains every optimizer at every grid point and seed, in one call.

    Each run is `train(problem, optimizer, key=jax.random.key(seed), ...)`, up to rounding, so all
    optimizers see the same data and batches for a seed. Where a shortcut provably gives the same
    result as the plain training loop, the sweep takes it. The way that it computes a run is called
    its route.

    Args:
        problem: a problem; a function of `jax.random.key(seed)` and any grid axes; or a sequence of
            problems, one for each seed, such as the folds of a cross-validation.
        optimizers: names, each with a function `(problem, *axes by name) -> transformation`. An
            Optax factory such as `optax.adam`, or a finished transformation, also serves.
        grid: a list of values for each axis, or a list for each optimizer. An axis goes only to
            the functions that name it. One named `batch_size` also sets the size of the batches.
        seeds: a count, or the seeds themselves.
        steps, batch_size, record, spacing, metrics, evaluate: as in `train`.
        keep_params: also return the final parameters, flat, with a `leaf` coordinate.
        route: `auto` takes the fastest that applies. `general` is the plain loop, and `spectral`,
            `reduced`, `compressed` or `deferred` forces that shortcut.
        checkpoint: a folder for finished runs, and for long ones as they go. A later call computes
            only what is missing, also with more seeds, grid values or optimizers.
        keep_state: keep each run's last optimizer state there too, so that a call with more
            `steps` goes on from it.
        static: the numeric axes whose values must reach your functions as Python numbers, such as
            those that change the problem's shapes. Other numbers arrive as JAX tracers, so that one
            compiled program serves them all, unless that would change the result.
        devices: `cpu`, `gpu`, `tpu`, or a list of local devices. By default, all of JAX's default
            kind. Under `jax.distributed`, every process makes the same call and gets the result.
        memory_budget: the bytes of working memory on each device, which sets how many runs are
            computed together. By default 2 GiB on a CPU, and half of an accelerator's memory.
        progress: True, False, or a function of (finished runs, all runs). By default a long sweep
            shows a bar on a terminal or in a notebook.

    Returns:
        An `xarray.Dataset` with the dimensions optimizer, seed, each grid axis and step. It has a
        variable for each metric, `diverged` and `ran` for each run, and `route` and `route_reason`
        for each optimizer.

    >>> import implicit_norms as inorm
    >>> result = inorm.sweep(
    ...     inorm.LinearProblem([[1.0, 0.0]], [4.0]),
    ...     {"gd": lambda problem, learning_rate: inorm.pgd(learning_rate)},
    ...     grid={"learning_rate": [0.5, 3.0]}, steps=100)
    >>> result.diverged.values.ravel().tolist(), result.route.item()
    ([False, True], 'spectral')
    """
    grid = {} if grid is None else grid
    require(isinstance(grid, Mapping), "grid must map the name of each axis to its values.")
    require(
        isinstance(optimizers, Mapping)
        and len(optimizers) > 0
        and all(isinstance(name, str) for name in optimizers),
        "optimizers must map at least one name to a function that makes an optimizer.",
    )
    attempt = Attempt.of(route)
    require(
        batch_size is None or "batch_size" not in grid,
        "batch_size is both an argument and a grid axis. Give only one of them.",
    )
    require(checkpoint is not None or not keep_state, "keep_state needs a checkpoint folder.")
    named = None if metrics is None else resolve(metrics, None)
    metric_axes = [axis for metric in (named or {}).values() for axis in metric.axes]
    if "batch_size" in grid:  # like a metric's axis, it changes the runs of every optimizer
        metric_axes.append("batch_size")
    problems, factories = _factories(problem, optimizers, grid)
    problem_axes = problems.axes if isinstance(problems, Factory) else ()
    static = (static,) if isinstance(static, str) else tuple(static)
    axes = make_axes(grid, static, problem_axes, factories, metric_axes)
    batch_sizes = axes["batch_size"].values if "batch_size" in axes else (batch_size,)
    for size in set(batch_sizes) - {None}:
        require_count(size, "batch_size", 1)
    chosen = _seeds_for(problems, seeds)
    placement = Placement.of(devices, memory_budget)
    listed = list(record) if isinstance(record, Iterable) else None
    recorded = recorded_steps(steps, record if listed is None else listed, spacing).tolist()
    require_room(len(factories) * len(chosen) * count_points(axes), 4 * len(recorded))
    description = {
        "optimizers": list(factories),
        "grid": {name: axis.describe() for name, axis in axes.items()},
        "seeds": chosen.tolist(),
        "steps": int(steps),
        "record": recorded,
        "batch_size": batch_size and int(batch_size),
        "metrics": None if named is None else list(named),
        "keep_params": bool(keep_params),
        "route": route,
        "evaluate": evaluate if isinstance(evaluate, str | None) else "function",
    }
    folder = None
    if checkpoint is not None:
        stored = {**description, "keep_state": bool(keep_state)}
        folder = Folder(checkpoint, stored, list(map(int, listed or ())), placement.devices[0])
        description["record"] = recorded = folder.recorded
    settings = Settings(
        recorded=tuple(recorded),
        batch_size=batch_size,
        metrics=named,
        evaluate=as_evaluate(evaluate),
        keep_params=keep_params,
        keep_state=keep_state,
        attempt=attempt,
        placement=placement,
        resumed_at=folder.resumed_at if folder else 0,
    )
    # With fixed data, full batches and no dropout, nothing is random: one seed stands for all.
    same_seeds = isinstance(problems, Problem) and not problems.draws_randomness
    same_seeds = same_seeds and set(batch_sizes) <= {None, len(problems.y)}  # type: ignore[union-attr]
    while True:
        results = Results(list(factories), chosen, axes, same_seeds)
        blocks = plan_blocks(axes, factories, metric_axes, chosen[:1] if same_seeds else chosen)
        store = Checkpoint(folder, placement.devices[0], same_seeds) if folder else None
        try:
            # Each run is on one device, so a mesh of the caller's does not apply.
            with jax.set_mesh(None), reporting(progress, sum(b.runs for b in blocks)) as report:
                Execution(problems, settings, results, store, report).run(blocks)
            break
        except NeedsStatic as needed:
            axes |= {name: dataclasses.replace(axes[name], static=True) for name in needed.axes}
    results.gather()
    dataset = results.dataset(settings, description)
    if folder is not None:
        folder.finish(dataset)
    return dataset


def _factories(
    problem: PyTree, optimizers: Mapping[str, OptimizerLike], grid: Mapping[str, AxisLike]
) -> tuple[Problems, dict[str, Factory]]:
    factories = {
        name: Factory.of(factory, grid, f"The optimizer {name!r}")
        for name, factory in optimizers.items()
    }
    takers = list(factories.values())
    if callable(problem):
        takers.append(problem := Factory.of(problem, grid, "The problem function"))
    elif isinstance(problem, Sequence) and len(problem) > 0:
        for each in problem:
            require_problem(each)
    else:
        require_problem(problem)
    # A value that functools.partial has fixed yields only to an axis that can be for nothing else.
    unclaimed = set(grid) - {axis for taker in takers for axis in taker.axes}
    for name, factory in factories.items():
        listed = {
            axis for axis, given in grid.items() if isinstance(given, Mapping) and name in given
        }
        factories[name] = factory.also_taking(unclaimed | listed)
    return problem.also_taking(unclaimed) if isinstance(problem, Factory) else problem, factories


def _seeds_for(problems: Problems, seeds: int | Iterable[int]) -> np.ndarray:
    chosen = as_seeds(seeds)
    if not isinstance(problems, Sequence):
        return chosen
    if isinstance(seeds, int) and seeds == 1:
        return np.arange(len(problems))
    require(
        len(chosen) == len(problems),
        f"There are {len(problems)} problems but {len(chosen)} seeds. Give one seed for each, or "
        "leave seeds out.",
    )
    return chosen
