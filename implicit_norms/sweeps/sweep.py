"""The `sweep` function."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

from implicit_norms.core.checks import require, require_choice, require_count
from implicit_norms.problems.base import Problem
from implicit_norms.sweeps.checkpoints import Checkpoint
from implicit_norms.sweeps.execution import Execution
from implicit_norms.sweeps.grid import Factory, as_seeds, make_axes
from implicit_norms.sweeps.jobs import Settings
from implicit_norms.sweeps.placement import Placement
from implicit_norms.sweeps.plan import plan_blocks
from implicit_norms.sweeps.progress import reporting
from implicit_norms.sweeps.results import Results
from implicit_norms.training.metrics import resolve
from implicit_norms.training.routes import ROUTES
from implicit_norms.training.schedule import recorded_steps
from implicit_norms.training.single import require_problem

if TYPE_CHECKING:
    import xarray


def sweep(
    problem: Problem | Callable[..., Problem],
    optimizers: Mapping[str, Any],
    grid: Mapping[str, Any] | None = None,
    *,
    steps: int,
    seeds: Any = 1,
    batch_size: int | None = None,
    record: Any = 50,
    spacing: str = "linear",
    metrics: Any = None,
    keep_params: bool = False,
    route: str = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    static: str | Collection[str] = (),
    devices: Any = None,
    memory_budget: float | None = None,
    progress: bool | Callable[[int, int], None] | None = None,
) -> "xarray.Dataset":
    """Train every optimizer at every grid point and seed, by the cheapest exact route.

    Each run is `train(problem, optimizer, key=jax.random.key(seed), ...)`, up to rounding, so all
    optimizers see the same data and batches for a seed.

    Args:
        problem: a problem, or a function of `jax.random.key(seed)` and any grid axes.
        optimizers: names, each with a function `(problem, *axes by name) -> transformation`. An
            Optax factory such as `optax.adam`, or a finished transformation, also serves.
        grid: a list of values for each axis, or a list for each optimizer. An axis goes only to
            the functions that name it.
        seeds: a count, or the seeds themselves.
        steps, batch_size, record, spacing, metrics: as in `train`.
        keep_params: also return the final parameters, flat, with a `leaf` coordinate.
        route: `auto`, or one of `spectral`, `reduced`, `deferred` and `general` (no shortcut).
        checkpoint: a folder for finished chunks. The same call then redoes only what is missing.
        static: numeric axes that change shapes or structure. The others are traced.
        devices: `cpu`, `gpu`, `tpu`, or a list of local devices. By default, all of JAX's default
            kind. Under `jax.distributed`, every process makes the same call and gets the result.
        memory_budget: the bytes of working memory on each device, which sets the size of chunks.
            By default 2 GiB on a CPU, and half of an accelerator's memory.
        progress: True, False, or a function of (finished runs, all runs). By default a long sweep
            shows a bar on a terminal or in a notebook.

    Returns:
        A dataset over optimizer, seed, each axis and step, with a variable for each metric,
        `diverged` and `ran` for each run, and `route` for each optimizer.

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
    require_choice(route, ("auto", *ROUTES), "route")
    if batch_size is not None:
        require_count(batch_size, "batch_size", 1)
    if not callable(problem):
        require_problem(problem)
    source = Factory.of(problem, grid, "The problem function") if callable(problem) else problem
    problem_axes = source.axes if isinstance(source, Factory) else ()
    factories = {
        name: Factory.of(factory, grid, f"The optimizer {name!r}")
        for name, factory in optimizers.items()
    }
    static = (static,) if isinstance(static, str) else static
    axes = make_axes(grid, static, problem_axes, factories)
    seeds = as_seeds(seeds)
    placement = Placement.of(devices, memory_budget)
    recorded = recorded_steps(steps, record, spacing)
    settings = Settings(recorded, batch_size, metrics, keep_params, placement)
    # With fixed data and full batches nothing is random, so one seed stands for all.
    same_seeds = isinstance(source, Problem) and batch_size in (None, len(source.y))
    results = Results(list(factories), seeds, axes, same_seeds, 4 * len(recorded))
    allowed = ROUTES if route == "auto" else (route,)
    blocks = plan_blocks(problem_axes, axes, factories, seeds[:1] if same_seeds else seeds, allowed)
    description = {
        "optimizers": list(factories),
        "grid": {name: axis.describe() for name, axis in axes.items()},
        "seeds": seeds.tolist(),
        "steps": int(steps),
        "record": recorded.tolist(),
        "batch_size": batch_size and int(batch_size),
        "metrics": None if metrics is None else list(resolve(metrics, None)),
        "keep_params": bool(keep_params),
        "route": route,
    }
    store = (
        None if checkpoint is None else Checkpoint(checkpoint, description, placement.devices[0])
    )
    with reporting(progress, sum(block.runs for block in blocks)) as advance:
        Execution(source, settings, results, store, advance).run(blocks)
    results.gather()
    dataset = results.dataset(settings, description)
    if store is not None:
        store.finish(dataset)
    return dataset
