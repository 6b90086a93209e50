"""The `sweep` function."""

from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import jax

from implicit_norms.operators.checks import require, require_choice, require_count
from implicit_norms.problems.base import Problem
from implicit_norms.sweeps.execution import plan_blocks, run_blocks
from implicit_norms.sweeps.grid import Factory, as_seeds, make_axes
from implicit_norms.sweeps.jobs import Settings
from implicit_norms.sweeps.progress import reporting
from implicit_norms.sweeps.results import Results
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
    static: str | Collection[str] = (),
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
        static: numeric axes that change shapes or structure. The others are traced.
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
    settings = Settings(
        recorded_steps(steps, record, spacing), batch_size, metrics, keep_params, _default_device()
    )
    # With fixed data and full batches nothing is random, so one seed stands for all.
    same_seeds = isinstance(source, Problem) and batch_size in (None, len(source.y))
    blocks = plan_blocks(
        [axes[name] for name in problem_axes],
        axes,
        factories,
        seeds[:1] if same_seeds else seeds,
        ROUTES if route == "auto" else (route,),
        settings.device,
    )
    results = Results(list(factories), seeds, axes, same_seeds)
    with reporting(progress, sum(block.runs for block in blocks)) as advance:
        run_blocks(source, blocks, settings, results, advance)
    return results.dataset(settings)


def _default_device() -> Any:
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    if chosen is None or isinstance(chosen, str):
        return jax.local_devices(backend=chosen)[0]
    return chosen
