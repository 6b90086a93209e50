"""Renders the figures of a config as PNG images."""

import io
import textwrap
from typing import NamedTuple

import xarray as xr
from matplotlib.figure import Figure

from implicit_norms import plots
from implicit_norms.experiments._config import Config
from implicit_norms.experiments._fields import Settings
from implicit_norms.experiments._output import SIGNATURE
from implicit_norms.experiments._predictions import predicted_risk
from implicit_norms.experiments._problem import problem_factory
from implicit_norms.experiments._summary import conditions
from implicit_norms.plots._style import literal


class Image(NamedTuple):
    title: str
    png: bytes


def figure_names(config: Config) -> list[str]:
    """Returns a file name for each figure, made only of checked words."""
    names: list[str] = []
    stems = [f"{figure['metric']}-{figure.get('axis', 'step')}" for figure in config.figures]
    for index, stem in enumerate(stems):
        repeats = stems[:index].count(stem)
        names.append(f"{stem}-{repeats + 1}.png" if repeats else f"{stem}.png")
    return names


def _render(config: Config, result: xr.Dataset, settings: Settings) -> Image:
    metric, axis, by = settings["metric"], settings.get("axis"), config.training["select_by"]
    usual = f"{metric} against {axis or 'step'}"
    if set(config.grid) - {axis, *config.data.axes}:
        usual += f", tuned by {by}"
    title = settings["title"] or usual.replace("_", " ").capitalize()
    panels = list(conditions(result, [name for name in config.data.axes if name != axis]))
    height = max(3.9, 0.3 * len(config.optimizers))
    figure = Figure(figsize=(8.5, 0.4 + height * len(panels)), layout="constrained")
    figure.suptitle(literal(textwrap.fill(title, 80)))
    for index, (label, part) in enumerate(panels, 1):
        ax = figure.add_subplot(len(panels), 1, index)
        ax.set_title(label.replace("_", " "), loc="left", fontsize="medium")
        if axis is None:
            plots.curves(part, metric, by=by, ax=ax)
            if settings["predicted"]:
                plots.predicted(part, "predicted", by=by, ax=ax)
        else:
            plots.sensitivity(part, metric, axis=axis, by=by, ax=ax)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": SIGNATURE})
    return Image(title, buffer.getvalue())


def render_figures(config: Config, result: xr.Dataset) -> dict[str, Image]:
    """Maps each figure's file name to its image."""
    if any(figure.get("predicted") for figure in config.figures):
        risk = predicted_risk(problem_factory(config), config.data, config.optimizers, result)
        result = result.assign(predicted=risk)
    pairs = zip(figure_names(config), config.figures, strict=True)
    return {name: _render(config, result, settings) for name, settings in pairs}
