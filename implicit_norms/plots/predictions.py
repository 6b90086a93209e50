"""Predicted curves, drawn over measured ones."""

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from implicit_norms.plots import style
from implicit_norms.plots.grid_sensitivity import final_values
from implicit_norms.sweeps.selection import select_best, trial_columns


def predicted(
    result: xr.Dataset,
    variable: str,
    *,
    ax: Axes,
    axis: str | None = None,
    by: str = "train_loss",
    direction: str | None = None,
) -> Axes:
    """Marks each optimizer's predicted curve, in its colour, on axes that `curves` has drawn.

    Args:
      result: what `curves` was given, with the prediction assigned as one more variable.
      variable: its name. It may have any of the result's dimensions. One without `step`, such
        as the risk at convergence, is drawn as a level line. The median over seeds is drawn;
        an optimizer whose values are NaN is left out.
      ax: the axes that `curves` returned.
      axis: for axes that `sensitivity` has drawn instead, the axis that it was given.
      by, direction: as in `curves`, so that both show the same runs.

    Returns:
      The same axes.

    Example:
      >>> import numpy as np, implicit_norms as inorm
      >>> from implicit_norms import plots, theory
      >>> known = dict(teacher=np.ones(2), covariance=1.0, noise_variance=0.0)
      >>> problem = inorm.LinearProblem(np.eye(2), np.ones(2), **known)
      >>> result = inorm.sweep(
      ...     problem, {"gd": lambda problem: inorm.pgd(0.5)}, steps=10, metrics=["population_risk"]
      ... )
      >>> risk = theory.excess_risk(problem.X, learning_rate=0.5, steps=result.step.values, **known)
      >>> result["theory"] = "step", np.asarray(risk.total)
      >>> ax = plots.predicted(result, "theory", ax=plots.curves(result, "population_risk"))
      >>> [text.get_text() for text in ax.get_legend().get_texts()]
      ['gd', 'theory']
    """
    if variable not in result:
        raise ValueError(f"The result has no variable {variable!r}; assign the prediction first.")
    level = "step" not in result[variable].dims
    spread = result[variable].broadcast_like(result["diverged"]).broadcast_like(result["step"])
    result = style.prepare(result.assign({variable: spread}), variable, [axis] if axis else [])
    if axis is None:
        best = (
            select_best(result, by=by, direction=direction)
            if style.grid_axes(result, variable)
            else result
        )
        values = best[variable].where(~best["diverged"]).transpose("optimizer", "seed", "step")
    else:
        along = "trial" if axis in trial_columns(result) else axis
        values = final_values(result, variable, along, by, direction)["final"]
    marks: style.LineStyle = {
        "linestyle": "none",
        "marker": "o",
        "markersize": 4 if axis is None else 9,
        "markerfacecolor": "none",
    }
    if level and axis is None:
        marks = {"linestyle": ":", "linewidth": 1.2}
    x, _ = style.positions(result[axis or "step"].values)
    for index, curves in enumerate(values.values):
        median = style.quartiles(curves)[1]
        if np.isfinite(median).any():
            colour = style.line_style(index, result)["color"]
            ax.plot(x, median, color=colour, **marks)
    handles: list[Artist] = [Line2D([], [], color="grey", **marks)]
    labels = [variable.replace("_", " ")]
    if legend := ax.get_legend():
        handles = [*filter(None, legend.legend_handles), *handles]
        # `finish` escapes the labels again.
        labels = [text.get_text().replace(r"\$", "$") for text in legend.get_texts()] + labels
    return style.finish(ax, handles, labels, result.sizes["seed"])
