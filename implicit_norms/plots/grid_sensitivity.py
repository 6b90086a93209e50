"""A metric's final value against one axis, or two."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm
from matplotlib.lines import Line2D
from matplotlib.transforms import ScaledTranslation

from implicit_norms.plots import style
from implicit_norms.sweeps.selection import (
    final_value,
    is_stopped,
    score_name,
    score_of,
    select_best,
    trial_columns,
)

_MARKERS = "osD^vP<>"
# The runs that have no final value, each kind with its marker and its words.
LOST = {"diverged": ("x", "one seed or more diverged"), "stopped": ("|", "stopped early")}


def final_name(metric: str, by: str) -> str:
    """The words for what `final_values` takes of a curve."""
    return score_name(metric) if metric == by else "final"


def final_values(
    result: xr.Dataset, metric: str, shown: list[str], by: str, direction: str | None
) -> xr.Dataset:
    """Returns `final`, `diverged`, `stopped` and `ran` over optimizer, seed and the axes `shown`.

    The metric that tunes is taken as `select_best` ranks it, so that both show the same winner.
    """
    others = [name for name in style.grid_axes(result, metric) if name not in shown]
    best = select_best(result, by=by, over=others, direction=direction) if others else result
    ran = result["ran"].broadcast_like(result["diverged"]).any(others)
    final = (score_of if metric == by else final_value)(best, metric).where(~best["diverged"])
    found = {"final": final, "diverged": best["diverged"] & ran, "ran": ran}
    found["stopped"] = is_stopped(best) & ~best["diverged"]
    finals = xr.Dataset({name: values.reset_coords(drop=True) for name, values in found.items()})
    return finals.transpose("optimizer", "seed", ...)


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
    which an optimizer diverged on one seed or more, and a stroke each at which a pruner stopped
    it. Each value of another axis of the problem gets a line of its own. Against a column of the
    trials, each trial is a point with its quartiles, since its other columns differ too.
    If `metric` is `by`, the line is the score by which
    `select_best` ranks the runs: for `train_loss`, the mean of its halfway and final values.

    Args:
      result: from `sweep`, or a selection from it.
      metric: the name of a recorded metric.
      axis: the grid axis, or the column of the trials, to put on the horizontal.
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
    columns = trial_columns(result)
    if axis not in (axes := [*style.grid_axes(result, metric), *columns]):
        raise ValueError(f"The result has no grid axis {axis!r}; it has {axes}.")
    along = "trial" if axis in columns else axis
    x, names = style.positions(result[axis].values)
    order = np.argsort(x, kind="stable")
    x, finals = x[order], final_values(result.isel({along: order}), metric, [along], by, direction)
    ax = style.new_axes() if ax is None else ax
    handles, labels, rows = [], [], 0
    for index, name in enumerate(result["optimizer"].values):
        own = finals.isel(optimizer=index)
        ran = own["ran"].any("seed").values
        marker = {"marker": _MARKERS[index % len(_MARKERS)], "markersize": 4}
        draw = style.draw_points if along == "trial" else style.draw_band
        look = style.line_style(index, result) | marker
        handles.append(draw(ax, x[ran], own["final"].values[:, ran], look))
        labels.append(str(name))
        lost = {sign: x[own[kind].any("seed").values] for kind, (sign, _) in LOST.items()}
        # One row of marks an optimizer, stacked down from the top edge.
        shift = ScaledTranslation(0, -(0.07 + 0.11 * rows), ax.figure.dpi_scale_trans)
        place = ax.get_xaxis_transform() + shift
        for sign, at in lost.items():
            if len(at):
                ax.plot(at, np.ones(len(at)), sign, color=look["color"], mew=1.8, transform=place)
        rows += any(map(len, lost.values()))
    if rows:
        # A value at which no run finished has no point on a line, and must still be in view.
        ax.update_datalim(np.column_stack([x, np.ones(len(x))]), updatey=False)
        ax.autoscale(axis="x")
    for kind, (sign, words) in LOST.items():
        if finals[kind].any():
            handles.append(Line2D([], [], color="0.3", marker=sign, mew=1.8, linestyle=""))
            labels.append(words)
    style.scale_for_axis(ax, "x", axis, x, names)
    style.scale_y(ax, result, metric, style.quartiles(finals["final"].values.swapaxes(0, 1)))
    ax.set_ylabel(f"{final_name(metric, by)} {ax.get_ylabel()}")
    return style.finish(ax, handles, labels, result.sizes["seed"])


def heatmap(
    result: xr.Dataset,
    metric: str,
    *,
    x: str,
    y: str,
    by: str = "train_loss",
    direction: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Colours each cell of two axes by the median over seeds of a metric's final value.

    Diverged runs are left out, and a cross marks each cell that has one. A cell with no finished
    run is blank, and a dot says that a pruner stopped it. Over two columns of the trials, each
    trial is a point instead. If `metric` is `by`, the value is the score by which `select_best`
    ranks the runs.

    Args:
      result: from `sweep`, or a selection from it; of one optimizer, unless `y` is "optimizer".
      metric: the name of a recorded metric.
      x: a grid axis, or a column of the trials.
      y: another of the same kind, or "optimizer".
      by: how `select_best` tunes the other grid axes, in each cell.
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
      >>> plots.heatmap(result, "train_loss", x="learning_rate", y="optimizer").get_xlabel()
      'learning rate'
    """
    result = style.prepare(result, metric, shown=[x, y])
    axes, columns = style.grid_axes(result, metric), trial_columns(result)
    if x == y or not any(x in kind and y in (*kind, "optimizer") for kind in (axes, columns)):
        raise ValueError(
            f"x and y must be two of the grid axes {axes}, or of the trials' columns {columns}; y "
            "may also be 'optimizer'."
        )
    if y != "optimizer" and result.sizes["optimizer"] > 1:
        raise ValueError(
            "A heat map shows one optimizer, at one value of each other axis of the problem. Pass "
            "result.sel(optimizer=NAME), and select those values too."
        )
    ax = style.new_axes() if ax is None else ax
    image: ScalarMappable
    if x in columns:
        finals = final_values(result, metric, ["trial"], by, direction)
        spread = [result[name].broadcast_like(finals["ran"].any("seed")) for name in (x, y)]
        places = [style.positions(each.values.ravel()) for each in spread]
        (across, _), (up, _) = places
        finals = finals.stack(cell=["optimizer", "trial"])
        values = style.quartiles(finals["final"].values)[1]
        image = ax.scatter(across, up, 70, values, norm=_colour_scale(values), zorder=3)
        for side, name, place in zip("xy", (x, y), places, strict=True):
            style.scale_for_axis(ax, side, name, *place)
    else:
        for name in (x, y):
            result = result.sortby(name) if np.issubdtype(result[name].dtype, np.number) else result
        finals = final_values(result, metric, [x, y], by, direction)
        finals = (finals if y == "optimizer" else finals.isel(optimizer=0)).transpose("seed", y, x)
        values = style.quartiles(finals["final"].values)[1]
        up, across = np.indices(values.shape)
        image = ax.imshow(values, norm=_colour_scale(values), origin="lower", aspect="auto")
        for axis, name in ((ax.xaxis, x), (ax.yaxis, y)):
            texts = [
                f"{v:.3g}" if isinstance(v, float) else v for v in result[name].values.tolist()
            ]
            ticks = range(0, len(texts), 1 if name == "optimizer" else 1 + (len(texts) - 1) // 12)
            axis.set_ticks(ticks, [style.literal(texts[tick]) for tick in ticks])
            axis.set_label_text(style.words(name))
    image.set_cmap("viridis")
    ax.figure.colorbar(image, ax=ax, label=f"median {final_name(metric, by)} {style.words(metric)}")
    for (kind, (_, words)), sign in zip(LOST.items(), "X.", strict=True):
        if (lost := finals[kind].any("seed").values).any():
            ax.plot(across[lost], up[lost], sign, mfc="white", mec="black", ms=9, label=words)
            ax.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    return ax


def _colour_scale(values: np.ndarray) -> LogNorm | None:
    finite = values[np.isfinite(values)]
    is_wide = len(finite) and finite.min() > 0 and finite.max() > 30 * finite.min()
    return LogNorm() if is_wide else None
