"""A metric against the step."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from implicit_norms.plots import style
from implicit_norms.sweeps.selection import is_stopped, select_best


def scale_for_steps(ax: Axes, steps: np.ndarray) -> None:
    if len(steps) > 3 and np.median(steps) < steps[-1] / 4:
        # The steps were recorded on a log schedule; the linear part makes room for step 0.
        ax.set_xscale("symlog", linthresh=1, linscale=0.4)
    ax.set_xlim(steps[0], max(steps[-1], steps[0] + 1))
    ax.set_xlabel("step")


def curves(
    result: xr.Dataset,
    metric: str,
    *,
    by: str = "train_loss",
    direction: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws each optimizer's median over seeds against the step, in its interquartile band.

    Diverged runs are left out of the statistics and counted in the legend, which also says if a
    pruner stopped the runs. Each value of an axis of the problem gets a line of its own.

    Args:
      result: from `sweep` or `select_best`, or a selection from either.
      metric: the name of a recorded metric.
      by: how `select_best` tunes any grid axes that are left, for each optimizer and seed.
      direction: as in `select_best`, for a `by` whose name does not tell.
      ax: where to draw; by default, a new pyplot figure.

    Returns:
      The matplotlib axes that it drew on.

    Example:
      >>> import numpy as np, implicit_norms as inorm
      >>> from implicit_norms import plots
      >>> problem = inorm.LinearProblem(np.eye(2), np.ones(2))
      >>> result = inorm.sweep(
      ...     problem, {"gd": lambda problem: inorm.pgd(0.5)}, steps=10, metrics=["train_loss"]
      ... )
      >>> plots.curves(result, "train_loss").get_ylabel()
      'train loss'
    """
    result = style.prepare(result, metric)
    if style.grid_axes(result, metric):
        result = select_best(result, by=by, direction=direction)
    ax = style.new_axes() if ax is None else ax
    steps, seeds = result["step"].values, result.sizes["seed"]
    values = result[metric].where(~result["diverged"]).transpose("optimizer", "seed", "step").values
    handles, labels = [], []
    for index, name in enumerate(result["optimizer"].values):
        lost = int(result["diverged"].isel(optimizer=index).sum())
        # Joined results may have recorded different steps, and a gap would hide the line.
        own = np.isfinite(values[index]).any(axis=0)
        own |= not own.any()
        look = style.line_style(index, result)
        handles.append(style.draw_band(ax, steps[own], values[index][:, own], look))
        stopped = int(is_stopped(result).isel(optimizer=index).sum())
        counts = {"diverged": lost, "stopped early": stopped}
        notes = [f"{count} of {seeds} {what}" for what, count in counts.items() if count]
        labels.append(f"{name} ({', '.join(notes)})" if notes else str(name))
    scale_for_steps(ax, steps)
    style.scale_y(ax, result, metric, style.quartiles(values.swapaxes(0, 1)))
    return style.finish(ax, handles, labels, seeds)
