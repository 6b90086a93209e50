"""Each layer of a network against the step.

Every pair of an optimizer and a layer is one line. The layers take their colours in order from one
colour map, since a network has more of them than a palette has colours. A run of `train` is first
given the shape of a sweep's result.
"""

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from implicit_norms.core.checks import require, require_choice
from implicit_norms.core.types import PyTree
from implicit_norms.plots import style
from implicit_norms.plots.training_curves import scale_for_steps
from implicit_norms.sweeps.selection import select_best
from implicit_norms.training.run import Run

_MOST_NAMED_LAYERS = 14


def _as_array(records: PyTree) -> xr.DataArray:
    """A metric of `train`. Its innermost dictionary is the layers, and one around it the norms."""
    if not isinstance(records, dict):
        return xr.DataArray(np.asarray(records, float)).rename(dim_0="step")
    parts = [_as_array(part) for part in records.values()]
    dim = "measure" if "layer" in parts[0].dims else "layer"
    return xr.concat(parts, dim).assign_coords({dim: list(records)})


def _as_result(run: Run, metric: str) -> xr.Dataset:
    require_choice(metric, run.metrics, "metric")
    variables = {metric: _as_array(run.metrics[metric]), "diverged": bool(run.diverged)}
    return xr.Dataset(variables, {"step": np.asarray(run.steps)}).expand_dims(optimizer=["the run"])


def layers(
    result: xr.Dataset | Run,
    metric: str,
    measure: str | None = None,
    *,
    by: str = "train_loss",
    direction: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws each layer's median over seeds against the step, in its interquartile band.

    A layer has a colour, and an optimizer its dashes. Diverged runs are left out, and counted in
    the legend. Of very many layers, the legend names some that are evenly spaced.

    Args:
      result: from `sweep`, `select_best` or `train`, or a selection from a sweep.
      metric: the name under which `metrics.layer_norms` was recorded, or a metric that returns a
        pytree of scalars.
      measure: which of its norms to draw; by default the first.
      by, direction: how `select_best` tunes any grid axes that are left, as in `curves`.
      ax: where to draw; by default, a new pyplot figure.

    Returns:
      The matplotlib axes that it drew on.

    Example:
      >>> import numpy as np, implicit_norms as inorm
      >>> problem = inorm.LinearProblem(np.eye(2), np.eye(2))
      >>> metrics = {"layers": inorm.metrics.layer_norms()}
      >>> run = inorm.train(problem, inorm.pgd(0.5), steps=10, metrics=metrics)
      >>> inorm.plots.layers(run, "layers", "stable_rank").get_ylabel()
      'stable rank'
    """
    result = _as_result(result, metric) if isinstance(result, Run) else result
    require_choice(metric, [str(name) for name in result.data_vars], "metric")
    if "measure" in result[metric].dims:
        # Metrics share this dimension, so one may lack the norms of another.
        own = result[metric].dropna("measure", how="all")["measure"].values.tolist()
        own = own or result["measure"].values.tolist()
        measure = own[0] if measure is None else measure
        require_choice(measure, own, "measure")
        result = result.sel(measure=measure)
    else:
        require(measure is None, f"{metric!r} holds one value a layer, so leave out measure.")
    along = [str(dim) for dim in result[metric].dims if dim in ("layer", f"{metric}_leaf")]
    require(
        bool(along),
        f"{metric!r} has no layers. Record inorm.metrics.layer_norms(), or a function that "
        "returns a pytree.",
    )
    result = style.prepare(result, metric, shown=along)
    if set(style.grid_axes(result, metric)) - set(along):
        result = select_best(result, by=by, direction=direction)
    values = result[metric].where(~result["diverged"]).transpose("optimizer", *along, "seed", ...)
    ax = style.new_axes() if ax is None else ax
    steps, names, seeds = result["step"].values, result[along[0]].values, result.sizes["seed"]
    colours = colormaps["viridis"](np.linspace(0, 0.85, len(names)))
    named = np.linspace(0, len(names) - 1, min(len(names), _MOST_NAMED_LAYERS)).round().astype(int)
    handles = [Line2D([], [], color=colours[index]) for index in named]
    labels = [str(names[index]) for index in named]
    for index, optimizer in enumerate(result["optimizer"].values):
        dashes = style.line_style(index)["dashes"]
        for curves, colour in zip(values.values[index], colours, strict=True):
            own = np.isfinite(curves).any(axis=0)
            if own.any():
                style.draw_band(ax, steps[own], curves[:, own], {"color": colour, "dashes": dashes})
        lost = int(result["diverged"].isel(optimizer=index).sum())
        if lost or result.sizes["optimizer"] > 1:
            handles.append(Line2D([], [], color="black", dashes=dashes))
            labels.append(f"{optimizer} ({lost} of {seeds} diverged)" if lost else str(optimizer))
    scale_for_steps(ax, steps)
    ax.set_ylabel(style.words(measure or metric))
    return style.finish(ax, handles, labels, seeds)
