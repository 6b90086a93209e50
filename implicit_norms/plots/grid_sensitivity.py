"""A metric's final value against a grid axis."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from implicit_norms.plots import style
from implicit_norms.sweeps.selection import final_value, score_name, score_of, select_best

_MARKERS = "osD^vP<>"


def final_name(metric: str, by: str) -> str:
    """The words for what `final_values` takes of a curve."""
    return score_name(metric) if metric == by else "final"


def final_values(
    result: xr.Dataset, metric: str, axis: str, by: str, direction: str | None
) -> xr.Dataset:
    """Returns `final`, `diverged` and `ran` over optimizer, seed and `axis`.

    The metric that tunes is taken as `select_best` ranks it, so that both show the same winner.
    """
    others = [name for name in style.grid_axes(result, metric) if name != axis]
    columns = []
    for index in range(result.sizes[axis]):
        part = result.isel({axis: index}, drop=True)
        best = select_best(part, by=by, over=others, direction=direction) if others else part
        ran = part["ran"].broadcast_like(part["diverged"]).any(others)
        final = (score_of if metric == by else final_value)(best, metric).where(~best["diverged"])
        column = {"final": final, "diverged": best["diverged"], "ran": ran}
        columns.append(xr.Dataset({k: v.reset_coords(drop=True) for k, v in column.items()}))
    return xr.concat(columns, axis).transpose("optimizer", "seed", axis)


def sensitivity(
    result: xr.Dataset,
    metric: str,
    *,
    axis: str = "learning_rate",
    by: str = "train_loss",
    direction: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws the median final value of a metric against a grid axis, in its interquartile band.

    Diverged runs are left out of the statistics. A cross at the top marks each value at
    which an optimizer diverged on one seed or more. Each value of another axis of the
    problem gets a line of its own. If `metric` is `by`, the line is the score by which
    `select_best` ranks the runs: for `train_loss`, the mean of its halfway and final values.

    Args:
      result: from `sweep`, or a selection from it.
      metric: the name of a recorded metric.
      axis: the grid axis to put on the horizontal.
      by: how `select_best` tunes the other grid axes, at each value of `axis`.
      direction: as in `select_best`, for a `by` whose name does not tell.
      ax: where to draw; by default, a new pyplot figure.

    Returns:
      The matplotlib axes that it drew on.

    Example:
      >>> import numpy as np, implicit_norms as inorm
      >>> from implicit_norms import plots
      >>> result = inorm.sweep(
      ...     inorm.LinearProblem(np.eye(2), np.ones(2)),
      ...     {"gd": lambda problem, learning_rate: inorm.pgd(learning_rate)},
      ...     grid={"learning_rate": [0.01, 0.1, 1.0]}, steps=10, metrics=["train_loss"],
      ... )
      >>> plots.sensitivity(result, "train_loss").get_xlabel()
      'learning rate'
    """
    result = style.prepare(result, metric, shown=[axis])
    if axis not in (axes := style.grid_axes(result, metric)):
        raise ValueError(f"The result has no grid axis {axis!r}; it has {axes}.")
    numeric = np.issubdtype(result[axis].dtype, np.number)
    result = result.sortby(axis) if numeric else result
    x = result[axis].values if numeric else np.arange(result.sizes[axis])
    finals = final_values(result, metric, axis, by, direction)
    ax = style.new_axes() if ax is None else ax
    handles, labels, rows = [], [], 0
    for index, name in enumerate(result["optimizer"].values):
        own = finals.isel(optimizer=index)
        ran = own["ran"].any("seed").values
        marker = {"marker": _MARKERS[index % len(_MARKERS)], "markersize": 4}
        line = style.draw_band(
            ax, x[ran], own["final"].values[:, ran], style.line_style(index, result) | marker
        )
        handles.append(line)
        labels.append(str(name))
        lost = x[ran & own["diverged"].any("seed").values]
        if len(lost):
            # One row of crosses an optimizer, stacked down from the top edge.
            shift = ScaledTranslation(0, -(0.07 + 0.11 * rows), ax.figure.dpi_scale_trans)
            place = ax.get_xaxis_transform() + shift
            ax.plot(lost, np.ones(len(lost)), "x", color=line.get_color(), mew=1.8, transform=place)
            rows += 1
    if rows:
        # A value at which every run diverged has no point on a line, and must still be in view.
        ax.update_datalim(np.column_stack([x, np.ones(len(x))]), updatey=False)
        ax.autoscale(axis="x")
        handles.append(Line2D([], [], color="0.3", marker="x", mew=1.8, linestyle=""))
        labels.append("one seed or more diverged")
    if not numeric:
        ax.set_xticks(x, [style.literal(value) for value in result[axis].values])
    elif x[0] > 0 and x[-1] >= 10 * x[0]:
        ax.set_xscale("log")
    elif x[0] == 0 and len(x) > 2 and np.median(x) < x[-1] / 10:
        ax.set_xscale("symlog", linthresh=x[1], linscale=0.5)
    ax.set_xlabel(style.words(axis))
    style.scale_y(ax, result, metric, style.quartiles(finals["final"].values.swapaxes(0, 1)))
    ax.set_ylabel(f"{final_name(metric, by)} {ax.get_ylabel()}")
    return style.finish(ax, handles, labels, result.sizes["seed"])
