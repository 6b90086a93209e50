"""A figure of optimizers against norms, with other final values beside it."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from implicit_norms.experiments.building.metrics import norm_in
from implicit_norms.experiments.schema.config import Config
from implicit_norms.experiments.schema.figures import Profile
from implicit_norms.experiments.summary import conditions
from implicit_norms.plots import style
from implicit_norms.sweeps.selection import select_best


def _finals(config: Config, result: xr.Dataset, settings: Profile) -> dict[str, np.ndarray]:
    """Each row's label, and the three quartiles over seeds of each of its metrics."""
    rows = {}
    for label, part in conditions(result, config.untuned, config.case_label):
        best = select_best(part, config.training.select_by, over=config.tuned)
        finals = best[list(settings.metric)].isel(step=-1).where(~best["diverged"])
        for name in config.optimizers:
            values = finals.sel(optimizer=name).to_dataarray().transpose("seed", "variable")
            lost = int(best["diverged"].sel(optimizer=name).sum())
            words = [name, label, f"{lost} diverged" if lost else ""]
            rows[", ".join(filter(None, words))] = np.array(style.quartiles(values.values))
    return rows


def _draw_shares(ax: Axes, shares: np.ndarray, norms: list[str]) -> None:
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), share in np.ndenumerate(shares):
        ax.text(
            column,
            row,
            f"{share:.2f}" if np.isfinite(share) else "-",
            ha="center",
            va="center",
            color="white" if share > 0.6 else "black",
            weight="bold" if share == shares[row].max() else "normal",
        )
    ax.set_xticks(range(len(norms)), map(style.words, norms))
    ax.set_xlabel("median share of the optimum; bold is a row's largest")


def draw_profile(config: Config, result: xr.Dataset, settings: Profile) -> Figure:
    rows = _finals(config, result, settings)
    lower, median, upper = np.stack(list(rows.values()), axis=1)
    norms = {i: norm for i, metric in enumerate(settings.metric) if (norm := norm_in(metric))}
    others = [index for index in range(len(settings.metric)) if index not in norms]
    size = (max(8.5, 2 + len(norms) + 2.4 * len(others)), 1.4 + 0.42 * len(rows))
    figure = Figure(figsize=size, layout="constrained")
    widths = [len(norms), *(2 for _ in others)]
    ((left, *beside),) = figure.subplots(
        1, len(widths), sharey=True, width_ratios=widths, squeeze=False
    )
    _draw_shares(left, median[:, list(norms)], list(norms.values()))
    left.set_yticks(range(len(rows)), map(style.literal, rows))
    for ax, index in zip(beside, others, strict=True):
        ax.hlines(range(len(rows)), lower[:, index], upper[:, index], color="0.5")
        ax.plot(median[:, index], range(len(rows)), "o", color="black")
        ax.set_xlabel(f"{style.words(settings.metric[index])}: median, quartiles")
        ax.grid(color="0.9")
    return figure
