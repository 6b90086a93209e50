"""Curves along training: of a metric, of each layer, of a prediction, and of the parts of a risk.

In `layers`, every pair of an optimizer and a layer is one line. The layers take their colours in
order from one colour map, since a network has more of them than a palette has colours. A run of
`train` is first given the shape of a sweep's result.
"""

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from implicit_norms.core.checks import require, require_choice
from implicit_norms.core.types import ArrayLike, PyTree
from implicit_norms.plots import style
from implicit_norms.plots.grid_sensitivity import final_values
from implicit_norms.sweeps.selection import is_stopped, select_best, trial_columns
from implicit_norms.theory import Risk
from implicit_norms.training.run import Run

_MOST_NAMED_LAYERS = 14


def _scale_for_steps(ax: Axes, steps: np.ndarray) -> None:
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
    _scale_for_steps(ax, steps)
    style.scale_y(ax, result, metric, style.quartiles(values.swapaxes(0, 1)))
    return style.finish(ax, handles, labels, seeds)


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
        if style.grid_axes(result, variable):
            result = select_best(result, by=by, direction=direction)
        finished = result[variable].where(~result["diverged"])
        values = finished.transpose("optimizer", "seed", "step")
    else:
        along = "trial" if axis in trial_columns(result) else axis
        values = final_values(result, variable, [along], by, direction)["final"]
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
    _scale_for_steps(ax, steps)
    ax.set_ylabel(style.words(measure or metric))
    return style.finish(ax, handles, labels, seeds)


def bias_variance(
    x: ArrayLike, risk: Risk, *, xlabel: str = "time", ax: Axes | None = None
) -> Axes:
    """Draws total = bias + variance, and both parts, against `x`.

    A cross at the top marks each value of `x` at which the risk is not finite.

    Args:
      x: shape (m,): times, powers, noise levels or the like.
      risk: from `theory.excess_risk` or `theory.asymptotic_risk`: anything with `.bias` and
        `.variance` of shape (m,). For (seeds, m), medians are drawn in interquartile bands.
      xlabel: what `x` is.
      ax: where to draw; by default, a new pyplot figure.

    Returns:
      The matplotlib axes that it drew on.

    Example:
      >>> import numpy as np
      >>> from implicit_norms import plots, theory
      >>> known = dict(teacher=np.ones(2), covariance=1.0, noise_variance=0.5)
      >>> steps = np.arange(11)
      >>> risk = theory.excess_risk(np.eye(2), learning_rate=0.5, steps=steps, **known)
      >>> [line.get_label() for line in plots.bias_variance(steps, risk, xlabel="step").lines]
      ['total', 'bias', 'variance']
    """
    x = np.asarray(x, float)
    bias, variance = np.broadcast_arrays(*np.atleast_2d(risk.bias, risk.variance))
    if x.ndim != 1 or not len(x) or bias.shape[1:] != x.shape:
        raise ValueError(
            f"x has shape {x.shape} and the risk {bias.shape}: give one risk for each x."
        )
    order = np.argsort(x)
    x, parts = x[order], {"total": bias + variance, "bias": bias, "variance": variance}
    ax = style.new_axes() if ax is None else ax
    handles = [
        style.draw_band(ax, x, values[:, order], style.line_style(index) | {"label": name})
        for index, (name, values) in enumerate(parts.items())
    ]
    if len(lost := x[~np.isfinite(parts["total"]).all(0)[order]]):
        place = ax.get_xaxis_transform()
        handles += ax.plot(lost, np.full(len(lost), 0.97), "kx", transform=place, label="diverged")
    if x[0] > 0 and x[-1] >= 30 * x[0]:
        ax.set_xscale("log")
    ax.set(xlabel=style.literal(xlabel), ylabel="excess risk")
    labels = [str(line.get_label()) for line in handles]
    return style.finish(ax, handles, labels, len(bias) if len(bias) > 1 else None)
