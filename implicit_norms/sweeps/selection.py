"""Picking the best grid point for each optimizer and seed."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from implicit_norms.core.checks import require, require_choice

if TYPE_CHECKING:
    import xarray

_NOT_GRID = ("optimizer", "seed", "step", "parameter")


def select_best(
    result: "xarray.Dataset", by: str = "train_loss", *, over: str | Collection[str] | None = None
) -> "xarray.Dataset":
    """For each optimizer and seed, the run with the lowest loss among those that did not diverge.

    Args:
        result: from `sweep`.
        by: `train_loss` scores a run by the mean of its halfway and final values, as Vaswani et
            al. do; `validation_loss` by its final value.
        over: the axes to choose along; by default all of the grid. Leave out the problem's own.

    Returns:
        The dataset without those dimensions; the chosen values are coordinates. Where every run
        diverged, the metrics and numeric coordinates are NaN and `diverged` is true.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0, 0.0]], [4.0])
    >>> result = inorm.sweep(problem, {"gd": inorm.pgd}, {"learning_rate": [0.01, 0.5, 9]}, steps=9)
    >>> inorm.select_best(result).learning_rate.item()
    0.5
    """
    import xarray

    require_choice(by, ("train_loss", "validation_loss"), "selection rule")
    require(by in result, f"The result has no {by}; add it to the sweep's metrics.")
    grid = [str(dim) for dim in result["diverged"].dims if dim not in _NOT_GRID]
    axes = grid if over is None else [over] if isinstance(over, str) else list(over)
    for axis in axes:
        require_choice(axis, grid, "grid axis")
    if not axes:
        return result
    last = int(result["step"].max())
    score = result[by].sel(step=last, drop=True)
    if by == "train_loss":
        score = (score + result[by].sel(step=last // 2, drop=True)) / 2
    usable = result["ran"] & ~result["diverged"] & np.isfinite(score)
    indexers = score.where(usable, np.inf).argmin(axes)
    assert isinstance(indexers, dict)
    best, found = result.isel(indexers), usable.any(axes)
    for name, variable in [*best.data_vars.items(), *((axis, best[axis]) for axis in axes)]:
        numeric = variable.dtype.kind in "fiu" and set(found.dims) <= set(variable.dims)
        if numeric and not found.all():
            masked = xarray.where(found, variable, np.nan).transpose(*variable.dims).variable
            best = (
                best.assign_coords({name: masked}) if name in axes else best.assign({name: masked})
            )
    return best.assign(diverged=~found, ran=result["ran"].any(axes))
