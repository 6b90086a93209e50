"""A metric's final value over two grid axes."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from implicit_norms.plots import style
from implicit_norms.plots.grid_sensitivity import final_name, final_values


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
    run is blank. If `metric` is `by`, the value is the score by which `select_best` ranks the runs.

    Args:
      result: from `sweep`, or a selection from it; of one optimizer, unless `y` is "optimizer".
      metric: the name of a recorded metric.
      x: a grid axis.
      y: another grid axis, or "optimizer".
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
    axes = style.grid_axes(result, metric)
    if x not in axes or y not in (*axes, "optimizer") or x == y:
        raise ValueError(f"x and y must be two of the grid axes {axes}; y may also be 'optimizer'.")
    if y != "optimizer" and result.sizes["optimizer"] > 1:
        raise ValueError(
            "A heat map shows one optimizer, at one value of each other axis of the problem. Pass "
            "result.sel(optimizer=NAME), and select those values too."
        )
    for name in (x, y):
        result = result.sortby(name) if np.issubdtype(result[name].dtype, np.number) else result
    parts = (
        result.isel({y: [index]}) if y == "optimizer" else result.isel({y: index}, drop=True)
        for index in range(result.sizes[y])
    )
    rows = [final_values(part, metric, x, by, direction).isel(optimizer=0) for part in parts]
    values = np.array([style.quartiles(row["final"].values)[1] for row in rows])
    lost = np.array([(row["diverged"] & row["ran"]).any("seed").values for row in rows])

    ax = style.new_axes() if ax is None else ax
    finite = values[np.isfinite(values)]
    wide = len(finite) and finite.min() > 0 and finite.max() > 30 * finite.min()
    norm = LogNorm() if wide else None
    image = ax.imshow(values, cmap="viridis", norm=norm, origin="lower", aspect="auto")
    ax.figure.colorbar(image, ax=ax, label=f"median {final_name(metric, by)} {style.words(metric)}")
    if lost.any():
        rows_at, columns_at = np.nonzero(lost)
        label = "one seed or more diverged"
        ax.plot(columns_at, rows_at, "X", mfc="white", mec="black", ms=9, label=label)
        ax.legend(loc="lower right", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    for axis, name in ((ax.xaxis, x), (ax.yaxis, y)):
        labels = [f"{v:.3g}" if isinstance(v, float) else v for v in result[name].values.tolist()]
        ticks = range(0, len(labels), 1 if name == "optimizer" else 1 + (len(labels) - 1) // 12)
        axis.set_ticks(ticks, [style.literal(labels[tick]) for tick in ticks])
        axis.set_label_text(style.words(name))
    return ax
