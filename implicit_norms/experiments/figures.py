"""Renders the figures of a config as PNG images.

The curves themselves are drawn by `plots`, which knows one panel with a line for each optimizer.
This module reduces a [[figures]] table to that: `_lines` reshapes the result so that each line
wanted is an "optimizer", and `_draw_panels` cuts it into a panel for each metric and each point of
the axes that are not tuned. Only the profile, a table of optimizers against norms, is drawn here.

Figures are made without pyplot, so they need no display and leave no global state.
"""

import collections
import io
import itertools
import os
import textwrap

import jax
import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from implicit_norms import plots
from implicit_norms.experiments.building.geometry import as_linear
from implicit_norms.experiments.building.metrics import norm_in
from implicit_norms.experiments.building.predictions import PREDICTED
from implicit_norms.experiments.building.problem import precision, problem_factory
from implicit_norms.experiments.output import SIGNATURE
from implicit_norms.experiments.report import conditions
from implicit_norms.experiments.schema.config import CASE, Config
from implicit_norms.experiments.schema.figure_keys import (
    FigureKeys,
    Layers,
    Panels,
    Profile,
    is_predicted,
)
from implicit_norms.plots import style
from implicit_norms.plots.grid_sensitivity import final_name
from implicit_norms.reports.pages import Image
from implicit_norms.sweeps.plan.grid import TRIAL
from implicit_norms.sweeps.selection import is_stopped, select_best


def _finals(config: Config, result: xr.Dataset, settings: Profile) -> dict[str, np.ndarray]:
    """Each row's label, and the three quartiles over seeds of each of its metrics."""
    rows = {}
    for label, part in conditions(result, config.untuned, config.case_label):
        best = select_best(part, config.training.select_by, over=config.tuned)
        finals = best[list(settings.metric)].isel(step=-1).where(~best["diverged"])
        for name in config.optimizers:
            values = finals.sel(optimizer=name).to_dataarray().transpose("seed", "variable")
            # If the best run of a seed is a stopped one, all that went on have diverged.
            lost = int((best["diverged"] | is_stopped(best)).sel(optimizer=name).sum())
            words = [name, label, f"{lost} diverged" if lost else ""]
            rows[", ".join(filter(None, words))] = np.array(style.quartiles(values.values))
    return rows


def _draw_shares(ax: Axes, shares: np.ndarray, norms: list[str]) -> None:
    """Draws an (optimizers, norms) table of shares as shaded cells."""
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), share in np.ndenumerate(shares):
        text = f"{share:.2f}" if np.isfinite(share) else "-"
        colour = "white" if share > 0.6 else "black"
        weight = "bold" if share == shares[row].max() else "normal"
        ax.text(column, row, text, ha="center", va="center", color=colour, weight=weight)
    ax.set_xticks(range(len(norms)), map(style.words, norms))
    ax.set_xlabel("median share of the optimum; bold is a row's largest")


def _draw_profile(config: Config, result: xr.Dataset, settings: Profile) -> Figure:
    """The shares of the optima on the left, and each other metric in a narrow panel beside them."""
    rows = _finals(config, result, settings)
    lower, median, upper = np.stack(list(rows.values()), axis=1)
    norms = {i: norm for i, metric in enumerate(settings.metric) if (norm := norm_in(metric))}
    others = [index for index in range(len(settings.metric)) if index not in norms]
    size = (max(8.5, 2 + len(norms) + 2.4 * len(others)), 1.4 + 0.42 * len(rows))
    figure = Figure(figsize=size, layout="constrained")
    widths = [len(norms), *(2 for _ in others)]
    figure.subplots(1, len(widths), sharey=True, width_ratios=widths)
    left, *beside = figure.axes
    _draw_shares(left, median[:, list(norms)], list(norms.values()))
    left.set_yticks(range(len(rows)), map(style.literal, rows))
    for ax, index in zip(beside, others, strict=True):
        ax.hlines(range(len(rows)), lower[:, index], upper[:, index], color="0.5")
        ax.plot(median[:, index], range(len(rows)), "o", color="black")
        ax.set_xlabel(f"{style.words(settings.metric[index])}: median, quartiles")
        ax.grid(color="0.9")
    return figure


_MOST_COLUMNS = 3
_MOST_NAMED_TICKS = 3


def figure_names(config: Config) -> list[str]:
    """Returns a file name for each figure, made only of checked words.

    A title never enters a name, so a config cannot write outside its folder. The names are known
    before any work, which lets `check_output` look for a user's files in their way.
    """
    names: list[str] = []
    counts: collections.Counter[str] = collections.Counter()
    for figure in config.figures:
        stem = figure.kind
        if isinstance(figure, Panels):
            stem = f"{figure.metric[0]}-{figure.against or 'step'}"
        counts[stem] += 1
        names.append(f"{stem}-{counts[stem]}.png" if counts[stem] > 1 else f"{stem}.png")
    return names


def _lines(config: Config, result: xr.Dataset, settings: Panels) -> xr.Dataset:
    """The result with one `optimizer` for each line of the figure, and that line's style.

    A style is the number of a colour and of a dash pattern. Without `each`, a colour is a group of
    optimizers, and the dashes tell its members apart. With it, a colour is a value of the axis and
    the dashes are the optimizer; one that is tuned along that axis, or lacks it, is a single black
    line.
    """
    groups = settings.optimizers or [(name,) for name in config.optimizers]
    grouped = any(len(group) > 1 for group in groups)
    if not settings.each:
        styles = [(c, d if grouped else c) for c, g in enumerate(groups) for d in range(len(g))]
        chosen = result.sel(optimizer=[name for group in groups for name in group])
        return style.with_styles(chosen, styles)
    ((axis, values),) = settings.each.items()
    lines, styles, split, whole = {}, [], 0, 0
    for name in (name for group in groups for name in group):
        own = result.sel(optimizer=name, drop=True)
        if name in settings.tuned or axis not in config.optimizers[name].axes:
            best = select_best(own, config.training.select_by, over=axis)
            lines[name] = best.drop_vars([axis, "at_edge"])
            styles.append((-1, whole))
            whole += 1
            continue
        for colour, value in enumerate(values):
            label = f"{name}, {axis.replace('_', ' ')} {value:g}"
            lines[label] = own.sel({axis: value}, drop=True)
            styles.append((colour, split))
        split += 1
    joined = xr.concat(list(lines.values()), "optimizer", data_vars="all")
    return style.with_styles(joined.assign_coords(optimizer=list(lines)), styles)


def _draw_boundaries(config: Config, result: xr.Dataset) -> Figure:
    """Draws the first seed's classifiers. A result holds no data, so its rows are drawn again."""
    figure = Figure(figsize=(8.5, 5.2), layout="constrained")
    ax = figure.add_subplot()
    weights = select_best(result, config.training.select_by)["params"].isel(seed=0)
    lines = dict(zip(result["optimizer"].values, weights.values, strict=True))
    with precision(config):
        problem = as_linear(problem_factory(config)(jax.random.key(int(result["seed"][0]))))
        if problem.teacher is not None:
            lines["teacher"] = problem.teacher
        plots.decision_boundaries(problem.X[:, :2], problem.y, lines, ax=ax)
    if problem.test is not None:
        ax.plot(*np.asarray(problem.test.X)[:, :2].T, ".", color="0.8", markersize=2, zorder=0)
    return figure


def _panel(config: Config, part: xr.Dataset, settings: Panels, index: int, ax: Axes) -> None:
    """Draws the figure's metric number `index`, for one point of the axes that are not tuned."""
    metric, axis, by = settings.metric[index], settings.against, config.training.select_by
    if axis is None:
        plots.curves(part, metric, by=by, ax=ax)
    else:
        plots.sensitivity(part, metric, axis=axis, by=by, ax=ax)
    if settings.overlay or is_predicted(settings):
        overlay = settings.overlay[index] if settings.overlay else PREDICTED
        # The panels share one entry of the legend.
        label = os.path.commonprefix(settings.overlay).rpartition("_")[0] or "overlay"
        label = overlay if len(settings.metric) == 1 else label
        plots.predicted(part.assign({label: part[overlay]}), label, axis=axis, by=by, ax=ax)
    if axis is not None and ax.get_xscale() == "log" and part[axis].size <= _MOST_NAMED_TICKS:
        # Over about one decade, matplotlib labels the minor ticks too, and those labels collide.
        ax.set_xticks(part[axis].values, [f"{value:g}" for value in part[axis].values])
        ax.set_xticks([], minor=True)
    if axis == CASE:
        ax.set_xlabel(style.literal(config.case_label))
    if metric in settings.log or metric in settings.linear:
        ax.set_yscale("log" if metric in settings.log else "linear")
        ax.autoscale(axis="y")
    if metric in settings.limits:
        ax.set_ylim(settings.limits[metric][0], settings.limits[metric][1])
    if config.training.steps == 1:  # closed forms have no course that could be "final"
        ax.set_ylabel(ax.get_ylabel().removeprefix(f"{final_name(metric, by)} "))


def _share_legend(figure: Figure, names: list[str]) -> None:
    """One legend below all the panels. What a panel's own said of lost runs goes above it."""
    entries: dict[str, Artist | None] = {}
    for ax in figure.axes:
        legend = ax.get_legend()
        assert legend is not None
        labels = [" ".join(text.get_text().split()) for text in legend.get_texts()]
        notes = [label for label in labels if label.endswith(("diverged)", "stopped early)"))]
        if lost := [word for word in ("diverged", "stopped") if word in "".join(notes)]:
            text = f"{' and '.join(lost)} runs left out"
            ax.set_title(text, loc="right", fontsize="x-small", color="0.3")
        shown = [*map(style.literal, names), *labels[len(names) :]]
        entries = entries | dict(zip(shown, legend.legend_handles, strict=True))
        title = legend.get_title().get_text()
        legend.remove()
    # An entry takes about 0.9 inches for its line, and 0.075 for each letter.
    fitting = int(figure.get_figwidth() / (0.9 + 0.075 * max(map(len, entries))))
    figure.legend(
        list(filter(None, entries.values())),
        entries,
        title=title,
        loc="outside lower center",
        ncols=max(1, min(fitting, len(entries))),
        frameon=False,
        fontsize="small",
        title_fontsize="small",
        handlelength=3,
    )


def _panels_title(config: Config, settings: Panels) -> str:
    """Says what is drawn, and by which metric the axes that are not shown were tuned."""
    axis = settings.against or "step"
    title = f"{', '.join(settings.metric)} against {config.case_label if axis == CASE else axis}"
    if set(config.tuned) - {TRIAL if axis in config.columns else axis, *settings.each}:
        title += f", tuned by {config.training.select_by}"
    return title[0].upper() + title[1:].replace("_", " ")


def _draw_panels(config: Config, result: xr.Dataset, settings: Panels) -> Figure:
    """Several metrics make the columns; one metric's panels wrap into rows."""
    for axis, values in settings.where.items():
        result = result.sel({axis: [value for value in values if value in result[axis]]})
    result = _lines(config, result, settings)
    apart = [name for name in config.untuned if name in result.dims and name != settings.against]
    parts, metrics = list(conditions(result, apart, config.case_label)), len(settings.metric)
    count = len(parts) * metrics
    columns = metrics if metrics > 1 else 2 if count == 4 else min(count, _MOST_COLUMNS)
    rows, lines = -(-count // columns), result.sizes["optimizer"]
    # In inches. A single panel has its legend beside it, and several share one below.
    size = (8.5, 0.4 + max(3.9, 0.3 * lines))
    if count > 1:
        size = (max(8.5, 3.7 * columns), 1.0 + 3.0 * rows + 0.2 * -(-lines // columns))
    figure = Figure(figsize=size, layout="constrained")
    for number in range(count):
        (label, part), ax = parts[number // metrics], figure.add_subplot(rows, columns, number + 1)
        ax.set_title(style.words(label), loc="left", fontsize="medium")
        _panel(config, part, settings, number % metrics, ax)
    if count > 1:
        _share_legend(figure, result["optimizer"].values.tolist())
    return figure


def _draw_layers(config: Config, result: xr.Dataset, settings: Layers) -> Figure:
    """A column for each optimizer. A row is a metric, at one point of the axes that are left."""
    parts = list(conditions(result, config.untuned, config.case_label))
    rows, names = list(itertools.product(parts, settings.metric)), list(config.optimizers)
    size = (max(8.5, 2.5 + 3.2 * len(names)), 0.8 + 3.0 * len(rows))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(len(rows), len(names), sharey="row", squeeze=False)
    for ((label, part), metric), row in zip(rows, panels, strict=True):
        best = select_best(part, config.training.select_by, over=config.tuned)
        for name, ax in zip(names, row, strict=True):
            own = best.sel(optimizer=[name])
            plots.layers(own, metric, ax=ax)
            lost = int(own["diverged"].sum())
            words = [name, label, f"{lost} diverged" if lost else ""]
            title = ", ".join(filter(None, words))
            ax.set_title(style.literal(title), loc="left", fontsize="medium")
            if ax is not row[-1] and (legend := ax.get_legend()):
                legend.remove()
    return figure


def _render(config: Config, result: xr.Dataset, settings: FigureKeys) -> Image:
    """Draws one figure. The PNG's metadata bear the signature by which `RunFolder` knows it."""
    if isinstance(settings, Panels):
        figure, usual = _draw_panels(config, result, settings), _panels_title(config, settings)
    elif isinstance(settings, Profile):
        figure, usual = _draw_profile(config, result, settings), "Which norm each optimizer chose"
    elif isinstance(settings, Layers):
        figure, usual = _draw_layers(config, result, settings), "Each layer along training"
    else:
        figure, usual = _draw_boundaries(config, result), "Decision boundaries for the first seed"
    title = settings.title or usual
    figure.suptitle(style.literal(textwrap.fill(title, int(9.5 * figure.get_figwidth()))))
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": SIGNATURE})
    return Image(title, buffer.getvalue())


def _has_cases(config: Config, settings: FigureKeys) -> bool:
    """Whether any case that the figure selects has run."""
    wanted = settings.where.get(CASE) if isinstance(settings, Panels) else None
    return not wanted or not set(wanted).isdisjoint(config.cases)


def render_figures(config: Config, result: xr.Dataset) -> dict[str, Image]:
    """Returns the images by file name. A figure whose cases did not run is left out."""
    return {
        name: _render(config, result, settings)
        for name, settings in zip(figure_names(config), config.figures, strict=True)
        if _has_cases(config, settings)
    }
