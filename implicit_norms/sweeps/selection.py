"""Picking the best grid point for each optimizer."""

from collections.abc import Collection
from typing import TYPE_CHECKING

import numpy as np

from implicit_norms.core.checks import require, require_choice, warn

if TYPE_CHECKING:
    import xarray

_NOT_GRID = ("optimizer", "seed", "step", "parameter")
_LARGER_IS_BETTER = ("accuracy", "margin", "optimality")


def problem_axes(result: "xarray.Dataset") -> list[str]:
    """The grid axes along which the problem itself changes."""
    dims = result["diverged"].dims
    return [str(dim) for dim in dims if result[dim].attrs.get("owner") == "problem"]


def with_plain_flags(result: "xarray.Dataset") -> "xarray.Dataset":
    """Joining results with xarray turns flags into floats, with NaN for runs that neither holds."""
    joined = [name for name in ("ran", "diverged") if name in result and result[name].dtype != bool]
    return result.assign({name: result[name].fillna(False).astype(bool) for name in joined})


def _at_step(curves: "xarray.DataArray", share: float) -> "xarray.DataArray":
    """Each run's value at a share of its own length, or at the nearest step that it recorded."""
    steps = curves["step"].where(curves.notnull())
    distance = abs(steps - np.floor(share * steps.max("step"))).fillna(np.inf)
    index = distance.argmin(["step"])
    assert isinstance(index, dict)
    return curves.isel(index).drop_vars("step")


def final_value(result: "xarray.Dataset", metric: str) -> "xarray.DataArray":
    """Joined results may differ in their last step, so each run ends where its metrics do."""
    curves = result[metric]
    if "step" not in curves.dims:
        return curves
    last = curves.sel(step=curves["step"].max(), drop=True)
    return last.where(~_ends_early(result), _at_step(curves, 1))


def _ends_early(result: "xarray.Dataset") -> "xarray.DataArray":
    """Whether a run has no value of any metric at the last step, although it did not diverge."""
    last, early = result["step"].max(), ~result["diverged"]
    for values in result.data_vars.values():
        if {*values.dims} == {*early.dims, "step"}:
            early = early & values.sel(step=last, drop=True).isnull()
    return early


def select_best(
    result: "xarray.Dataset",
    by: str = "train_loss",
    *,
    over: str | Collection[str] | None = None,
    direction: str | None = None,
    mean_over_seeds: bool = False,
) -> "xarray.Dataset":
    """Picks the best grid point for each optimizer and seed, among runs that did not diverge.

    Args:
        result: from `sweep`, or several joined with xarray.
        by: any scalar metric, which scores a run by its final value. `train_loss` alone scores it
            by the mean of its halfway and final values, as in Vaswani et al. (2020), Appendix E.2.
        over: the axes to choose along; by default all of the grid. Leave out axes that change the
            problem, such as a noise level, or it picks the easiest problem, with a warning.
        direction: `min` or `max`. By default `max` if the metric's name ends in `accuracy`,
            `margin` or `optimality`, and otherwise `min`.
        mean_over_seeds: choose one point for all seeds, by their mean score. A point at which any
            seed diverged is ruled out.

    Returns:
        The dataset without those dimensions; the chosen values are coordinates. `at_edge` is true
        where the smallest or largest value of an axis beat all its others, so a wider grid might
        do better. Where every run diverged, metrics and numeric coordinates are NaN and `diverged`
        is true.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0, 0.0]], [4.0])
    >>> result = inorm.sweep(problem, {"gd": inorm.pgd}, {"learning_rate": [0.01, 0.5, 9]}, steps=9)
    >>> best = inorm.select_best(result)
    >>> best.learning_rate.item(), best.at_edge.item()
    (0.5, False)
    """
    require(by in result, f"The result has no {by}; add it to the sweep's metrics.")
    direction = direction or ("max" if by.endswith(_LARGER_IS_BETTER) else "min")
    require_choice(direction, ("min", "max"), "direction")
    result = with_plain_flags(result)
    grid = [str(dim) for dim in result["diverged"].dims if dim not in _NOT_GRID]
    axes = grid if over is None else [over] if isinstance(over, str) else list(over)
    for axis in axes:
        require_choice(axis, grid, "grid axis")
    if not axes:
        return result
    if over is None and (own := [a for a in problem_axes(result) if result.sizes[a] > 1]):
        warn(
            f"select_best is also choosing the problem's own {', '.join(own)}, and so picks the "
            f"easiest problem. Pass over={[axis for axis in axes if axis not in own]} to keep it."
        )
    score = _score(result, by) * (1 if direction == "min" else -1)
    score = score.where(result["ran"] & ~result["diverged"] & np.isfinite(score), np.inf)
    if mean_over_seeds and "seed" in score.dims:
        score = score.where(result["ran"]).mean("seed").fillna(np.inf)
    return _chosen(result, score, axes)


def _score(result: "xarray.Dataset", by: str) -> "xarray.DataArray":
    extra = [str(dim) for dim in result[by].dims if dim not in (*result["ran"].dims, "step")]
    require(not extra, f"{by} is an array over {extra}; reduce it to one number a run first.")
    score = final_value(result, by)
    if by == "train_loss" and "step" in result[by].dims:
        return (score + _at_step(result[by], 0.5)) / 2
    return score


def _chosen(
    result: "xarray.Dataset", score: "xarray.DataArray", axes: list[str]
) -> "xarray.Dataset":
    import xarray

    indexers = score.argmin(axes)
    assert isinstance(indexers, dict)
    best, found = result.isel(indexers), np.isfinite(score.min(axes))
    assert isinstance(found, xarray.DataArray)
    for name, variable in [*best.data_vars.items(), *((axis, best[axis]) for axis in axes)]:
        numeric = variable.dtype.kind in "fiu" and set(found.dims) <= set(variable.dims)
        if numeric and not found.all():
            masked = xarray.where(found, variable, np.nan).transpose(*variable.dims).variable
            best = (
                best.assign_coords({name: masked}) if name in axes else best.assign({name: masked})
            )
    ran = result["ran"].any(axes)
    flags = {"diverged": ~found, "at_edge": _at_edge(result, score, axes)}
    spread = {name: flag.broadcast_like(ran).transpose(*ran.dims) for name, flag in flags.items()}
    return best.assign(ran=ran, **spread)


def _at_edge(
    result: "xarray.Dataset", score: "xarray.DataArray", axes: list[str]
) -> "xarray.DataArray":
    lowest = score.min(axes)
    flagged = lowest < -np.inf
    for axis in (axis for axis in axes if result[axis].dtype.kind in "fiu"):
        ran = result["ran"].any([dim for dim in result["ran"].dims if dim not in score.dims])
        tried = result[axis].where(ran)
        low, high = tried.min(axes), tried.max(axes)
        # Zero is as far down as a decay, a momentum or a damping goes.
        for edge, open_ended in ((low, low != 0), (high, True)):
            elsewhere = score.where(result[axis] != edge, np.inf).min(axes)
            flagged = flagged | ((lowest < elsewhere) & (low < high) & open_ended)
    return flagged
