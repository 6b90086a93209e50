"""The `sweep` function: it checks the call, and wires the plan, the driver and the observers."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import jax
import numpy as np
import optax

from implicit_norms.core.arrays import PRECISE_NETWORKS, promoting_as_usual
from implicit_norms.core.checks import require, require_choice, require_count
from implicit_norms.core.types import Json, PyTree
from implicit_norms.problems.base import Problem, require_problem
from implicit_norms.routes.choice import Attempt
from implicit_norms.sweeps.driver import Driver
from implicit_norms.sweeps.observers import Progress, ProgressLike, showing
from implicit_norms.sweeps.placement import DevicesLike, Placement
from implicit_norms.sweeps.plan import Plan
from implicit_norms.sweeps.plan.grid import (
    TRIAL,
    Axis,
    AxisLike,
    Factory,
    as_seeds,
    make_axes,
    read_trials,
)
from implicit_norms.sweeps.plan.sources import Problems
from implicit_norms.sweeps.plan.traces import Settings
from implicit_norms.sweeps.results import OnRecord, Results
from implicit_norms.sweeps.search import Halving, Pruner
from implicit_norms.sweeps.store.checkpoint import Checkpoint
from implicit_norms.sweeps.store.folder import Folder
from implicit_norms.training.metrics import Metric, MetricsLike, resolve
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
    trials: PyTree = None,
    prune: Halving | None = None,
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
    progress: ProgressLike = None,
    on_record: Callable[["xarray.Dataset"], object] | None = None,
) -> "xarray.Dataset":
    """Trains every optimizer at every grid point and seed, in one call.

    Each run is `train(problem, optimizer, key=jax.random.key(seed), ...)`, up to rounding, so all
    optimizers see the same data and batches for a seed. Where a shortcut provably gives the same
    result as the plain training loop, the sweep takes it. The way that it computes a run is called
    its route.

    A problem function is compiled if all its randomness comes from its key. If it passes the key to
    NumPy, ignores it, or draws from a generator or an iterator outside it, it runs in Python
    instead: once for each seed and each value of its axes, in the order of the seeds. To find that
    out, the sweep may call it a few more times. There may be up to ten million seeds.

    An axis that no function takes is an error, and so is one named `steps`, `seed`, `seeds` or
    `record`. An optimizer that does not take an axis runs once, and its result is repeated along
    it. An argument that `functools.partial` has fixed stays fixed, unless nothing else could take
    the axis. Where optimizers have lists of their own, the coordinate is their union, and cells
    that did not run hold NaN. A column of the trials named `trial`, or else a data frame's index,
    labels them.

    If a function branches on an axis's value, tests its type or turns it into text, or if float32
    would change its arithmetic by more than 0.1%, it gets each Python number in turn. That is still
    one program if only constants differ. Types and text are checked at the axis's largest value.

    Args:
        problem: a problem; a function of `jax.random.key(seed)` and any grid axes; or a sequence of
            problems, one for each seed, such as the folds of a cross-validation.
        optimizers: names, each with a function `(problem, *axes by name) -> transformation`. An
            Optax factory such as `optax.adam`, or a finished transformation, also serves.
        grid: a list of values for each axis, or a list for each optimizer. An axis goes only to
            the functions that name it. One named `batch_size` also sets the size of the batches.
        trials: a table, such as `sample_trials` gives: a data frame, a mapping of equal columns, or
            a list of mappings. Each column goes to the functions that name it, as an axis does. The
            rows are one dimension, `trial`, which is crossed with the grid.
        prune: `halving(...)`, to stop the worst runs early.
        seeds: a count, or the seeds themselves.
        steps, batch_size, record, spacing, metrics, evaluate: as in `train`.
        keep_params: also return the final parameters and model state, flat, for `restore`.
        route: `auto` takes the fastest that applies. `general` is the plain loop, and `spectral`,
            `reduced`, `compressed` or `deferred` forces that shortcut.
        checkpoint: a folder for finished runs, and for long ones as they go. A later call computes
            only what is missing, also with more seeds, grid values, trials or optimizers.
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
        on_record: called in your thread with each new slice of the result: a dataset with the same
            dimensions, for some runs and steps. The slices hold each record once. If it raises, the
            sweep ends, and the error's `result` attribute holds the runs so far.

    Returns:
        An `xarray.Dataset` with the dimensions optimizer, seed, each grid axis and step. It has a
        variable for each metric, `diverged` and `ran` for each run, and `route` and `route_reason`
        for each optimizer. Each axis has the attribute `owner`: `problem` or `optimizer`.

        With `keep_params`, `params` and `model_state` are flat vectors, whose coordinates `leaf`
        and `state_leaf` hold each entry's path. Shorter ones are padded with NaN.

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
    columns, trial_labels = ({}, []) if trials is None else read_trials(trials)
    for name in sorted(columns.keys() & grid.keys()):
        raise ValueError(f"{name!r} is both a grid axis and a column of the trials. Keep one.")
    require(checkpoint is not None or not keep_state, "keep_state needs a checkpoint folder.")
    require(on_record is None or callable(on_record), "on_record must be a function.")
    attempt, placement = Attempt.of(route), Placement.of(devices, memory_budget)
    named = None if metrics is None else resolve(metrics, None)
    problems, factories = _factories(problem, optimizers, {**grid, **columns})
    taken = _axes_of_each(factories, named or {}, {*grid, *columns})
    static = (static,) if isinstance(static, str) else tuple(static)
    problem_axes = problems.axes if isinstance(problems, Factory) else ()
    axes = make_axes(grid, columns, static, problem_axes, taken)
    chosen = _seeds_for(problems, seeds)
    same_seeds = _nothing_is_random(problems, _batch_sizes(batch_size, axes))

    listed = list(record) if isinstance(record, Iterable) else None
    recorded = recorded_steps(steps, record if listed is None else listed, spacing).tolist()
    rungs = _rungs(prune, steps, named)
    description: Json = {
        "optimizers": list(factories),
        "grid": {name: axes[name].describe() for name in grid},
        "seeds": chosen.tolist(),
        "steps": int(steps),
        "record": recorded,
        "batch_size": batch_size and int(batch_size),
        "metrics": None if named is None else list(named),
        "keep_params": bool(keep_params),
        "route": route,
        "evaluate": evaluate if isinstance(evaluate, str | None) else "function",
        **({"trials": {name: axes[name].describe() for name in columns}} if columns else {}),
        **({"prune": vars(prune)} if prune else {}),
    }
    store, recorded = None, sorted({*recorded, *rungs})
    if checkpoint is not None:
        stored = {**description, "keep_state": bool(keep_state)}
        folder = Folder(
            checkpoint, stored, list(map(int, listed or ())), rungs, placement.devices[0]
        )
        store, recorded = Checkpoint(folder, same_seeds), folder.recorded
    description["record"] = recorded
    settings = Settings(
        recorded=tuple(recorded),
        batch_size=batch_size,
        metrics=named,
        evaluate=as_evaluate(evaluate),
        keep_params=keep_params,
        keep_state=keep_state,
        attempt=attempt,
        placement=placement,
        rungs=tuple(rungs),
    )

    labels = {"optimizer": list(factories), "seed": description["seeds"]}
    labels |= {name: axes[name].values for name in grid}
    labels |= {TRIAL: trial_labels} if columns else {}
    results = Results(labels, axes, settings, same_seeds, prunes=prune is not None)
    plan = Plan(problems, factories, taken, axes, chosen[:1] if same_seeds else chosen, settings)
    pruner = Pruner(prune, results, settings.recorded, plan.contests) if prune else None
    watcher = None if on_record is None else OnRecord(on_record, results)
    # Each run is on one device, so a mesh of the caller's does not apply.
    with jax.set_mesh(None), showing(progress, plan.runs) as show:
        observers = [store, results, pruner, Progress(steps, show), watcher]
        token = PRECISE_NETWORKS.set(store is not None and placement.on_cpu)
        try:
            Driver(settings, [each for each in observers if each], store, pruner).run(plan)
        except BaseException as error:
            if watcher and watcher.has_failed:
                error.result = results.dataset(description)  # type: ignore[attr-defined]
                error.add_note(
                    "This error's `result` holds the runs so far; `ran` marks the finished ones."
                )
            raise
        finally:
            PRECISE_NETWORKS.reset(token)
    results.gather()
    dataset = results.dataset(description)
    if store is not None:
        store.folder.finish(dataset)
    return dataset


def _factories(
    problem: PyTree, optimizers: Mapping[str, OptimizerLike], grid: Mapping[str, AxisLike]
) -> tuple[Problems, dict[str, Factory]]:
    require(
        isinstance(optimizers, Mapping)
        and len(optimizers) > 0
        and all(isinstance(name, str) for name in optimizers),
        "optimizers must map at least one name to a function that makes an optimizer.",
    )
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


def _axes_of_each(
    factories: Mapping[str, Factory], metrics: Mapping[str, Metric], names: Collection[str]
) -> dict[str, list[str]]:
    """The axes on which each optimizer's runs depend: its own, the metrics' and the batch size."""
    common = [axis for metric in metrics.values() for axis in metric.axes]
    for name in common:
        require(name in names, f"A metric takes {name!r}, but the grid has no such axis.")
    common += ["batch_size"] if "batch_size" in names else []
    return {name: list(dict.fromkeys([*f.axes, *common])) for name, f in factories.items()}


def _batch_sizes(batch_size: int | None, axes: Mapping[str, Axis]) -> set[PyTree]:
    require(
        batch_size is None or "batch_size" not in axes,
        "batch_size is both an argument and a grid axis or a column of the trials. Give only one.",
    )
    sizes = axes["batch_size"].values if "batch_size" in axes else (batch_size,)
    return {size if size is None else require_count(size, "batch_size", 1) for size in sizes}


def _nothing_is_random(problems: Problems, batch_sizes: set[int | None]) -> bool:
    """With fixed data, full batches and no dropout, one seed stands for all."""
    if not isinstance(problems, Problem) or problems.draws_randomness:
        return False
    return batch_sizes <= {None, len(problems.y)}


def _rungs(prune: Halving | None, steps: int, metrics: Mapping[str, Metric] | None) -> list[int]:
    if prune is None:
        return []
    if not isinstance(prune, Halving):
        raise TypeError(f"prune must be like inorm.halving('validation_loss'), not {prune!r}.")
    if metrics is not None:  # the default ones depend on the problem, and are checked with it
        require_choice(prune.by, metrics, "metric to prune by")
    return prune.rungs(steps)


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
