"""What all figures share: colours, labels, scales and the quartile band."""

import textwrap
import warnings
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

import numpy as np
import xarray as xr
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from implicit_norms.sweeps.selection import problem_axes, with_plain_flags

# Keyword arguments for matplotlib.
LineStyle: TypeAlias = dict[str, Any]

# Okabe and Ito's palette for colour-blind readers, less its yellow, which is faint on white.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
# Optimizers often share a curve exactly; only the first is solid, so that both show.
_DASHES = ((), (4, 2), (5, 2, 1, 2), (1, 1), (3, 4), (7, 3), (1, 3), (3, 2, 1, 2, 1, 2))
_LOGARITHMIC = ("loss", "risk", "distance", "variance")
# How far above its starting value a loss may stretch the axis.
_HEADROOM = 1000


def literal(text: object) -> str:
    """Stops matplotlib from reading text between dollar signs as a formula."""
    return str(text).replace("$", r"\$")


def words(name: str) -> str:
    return literal(name.replace("_", " "))


def line_style(index: int, result: xr.Dataset | None = None) -> LineStyle:
    colour = dashes = index
    if result is not None and "_colour" in result.coords:
        colour, dashes = int(result["_colour"][index]), int(result["_dashes"][index])
    return {"color": _COLOURS[colour % len(_COLOURS)], "dashes": _DASHES[dashes % len(_DASHES)]}


def with_styles(result: xr.Dataset, styles: list[tuple[int, int]]) -> xr.Dataset:
    """Gives each optimizer the number of its colour and of its dashes, so that pairs can match."""
    colours, dashes = np.transpose(styles)
    return result.assign_coords(_colour=("optimizer", colours), _dashes=("optimizer", dashes))


def new_axes() -> Axes:
    # pyplot picks a window system, which callers who bring their own axes should not pay for.
    from matplotlib import pyplot

    return pyplot.subplots(figsize=(8.5, 4.5), layout="constrained")[1]


def prepare(result: xr.Dataset, metric: str, shown: Collection[str] = ()) -> xr.Dataset:
    """Checks `metric`, and restores the dimensions that selecting one value has dropped.

    Each value of a problem's own axis becomes a line of its own, unless the axis is `shown`.
    """
    metrics = [str(name) for name in result.data_vars if "step" in result[name].dims]
    if metric not in metrics:
        raise ValueError(f"The result has no curves of {metric!r}; it has {metrics}.")
    missing = [name for name in ("optimizer", "seed") if name not in result.dims]
    result = with_plain_flags(result).expand_dims(missing)
    known = (*result["diverged"].dims, "step", *shown)
    if extra := [dim for dim in result[metric].dims if dim not in known]:
        raise ValueError(f"{metric!r} is an array over {extra}. Select one entry, or reduce it.")
    for axis in problem_axes(result):
        if axis not in shown:
            result = _as_lines(result, axis)
    return result


def _as_lines(result: xr.Dataset, axis: str) -> xr.Dataset:
    """The axis's values side by side with the optimizers, in their colours and with own dashes."""
    count, values = result.sizes["optimizer"], result[axis].values.tolist()
    if len(values) == 1:
        return result.isel({axis: 0}, drop=True)
    optimizer, place = np.divmod(np.arange(count * len(values)), len(values))
    colours = result["_colour"].values if "_colour" in result.coords else np.arange(count)
    earlier = result["_dashes"].values if "_dashes" in result.coords else np.zeros(count, int)
    styles = list(zip(colours[optimizer], earlier[optimizer] * len(values) + place, strict=True))
    texts = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
    names = result["optimizer"].values
    labels = [f"{names[o]}, {axis}={texts[p]}" for o, p in zip(optimizer, place, strict=True)]
    pointers = {"optimizer": xr.Variable("_line", optimizer), axis: xr.Variable("_line", place)}
    lines = result.isel(pointers).drop_vars(["optimizer", axis]).rename(_line="optimizer")
    return with_styles(lines.assign_coords(optimizer=labels), styles)


def grid_axes(result: xr.Dataset, metric: str) -> list[str]:
    return [str(dim) for dim in result[metric].dims if dim not in ("optimizer", "seed", "step")]


def quartiles(values: np.ndarray) -> np.ndarray:
    """Returns the lower quartile, median and upper quartile of the finite values along axis 0."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN slice")
        finite = np.where(np.isfinite(values), values, np.nan).astype(float)
        return np.nanquantile(finite, [0.25, 0.5, 0.75], axis=0)


def draw_band(ax: Axes, x: np.ndarray, values: np.ndarray, style: LineStyle) -> Line2D:
    """Draws the median over seeds, which are axis 0 of `values`, in its interquartile band."""
    lower, median, upper = quartiles(values)
    ax.fill_between(x, lower, upper, color=style["color"], alpha=0.15, linewidth=0)
    return ax.plot(x, median, linewidth=1.8, **style)[0]


def draw_points(ax: Axes, x: np.ndarray, values: np.ndarray, style: LineStyle) -> Line2D:
    """The same as `draw_band`, for points that no line should join."""
    lower, median, upper = quartiles(values)
    ax.vlines(x, lower, upper, color=style["color"], alpha=0.4)
    return ax.plot(x, median, style["marker"], color=style["color"], markersize=5)[0]


def positions(values: np.ndarray) -> tuple[np.ndarray, list[object]]:
    """Numbers as they are. Other values are numbered, and then their names come too."""
    if np.issubdtype(values.dtype, np.number):
        return values, []
    names = list(dict.fromkeys(values.tolist()))
    return np.array([names.index(value) for value in values.tolist()]), names


def scale_for_axis(ax: Axes, side: str, axis: str, at: np.ndarray, names: list[object]) -> None:
    """Sets up the side `x` or `y` for what `positions` gave."""
    values, set_scale = np.unique(at), getattr(ax, f"set_{side}scale")
    is_even = len(values) > 8 and np.median(values) > values[-1] / 3  # as uniform draws are
    if names:
        getattr(ax, f"set_{side}ticks")(values, [literal(name) for name in names])
    elif values[0] > 0 and values[-1] >= 10 * values[0] and not is_even:
        set_scale("log")
    elif values[0] == 0 and len(values) > 2 and np.median(values) < values[-1] / 10:
        set_scale("symlog", linthresh=values[1], linscale=0.5)
    ax.set(**{f"{side}label": words(axis)})


def scale_y(ax: Axes, result: xr.Dataset, metric: str, drawn: np.ndarray) -> None:
    """Uses a log scale for losses, and keeps runs that blow up from flattening the others."""
    ax.set_ylabel(f"{words(metric)} (degrees)" if metric.endswith("_angle") else words(metric))
    drawn = drawn[np.isfinite(drawn)]
    if not metric.endswith(_LOGARITHMIC) or (drawn < 0).any() or not (drawn > 0).any():
        return
    positive = drawn[drawn > 0]
    start = quartiles(result[metric].isel(step=0).values.ravel())[2]
    low, high = positive.min(), positive.max()
    if low <= start:
        high = min(high, _HEADROOM * start)
    margin = max((high / low) ** 0.05, 1.05)
    ax.set_ylim(low / margin, high * margin)
    ax.set_yscale("log")


def finish(ax: Axes, handles: Sequence[Artist], labels: list[str], seeds: int | None) -> Axes:
    """Adds the grid, and a legend whose title counts the seeds, unless they are None."""
    titles = {None: "", 1: "one seed"}
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    # Labels are passed by hand, since matplotlib would hide one that starts with an underscore.
    ax.legend(
        handles,
        [literal(textwrap.fill(label, 32)) for label in labels],
        title=titles.get(seeds, f"median and quartiles, {seeds} seeds"),
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        alignment="left",
        fontsize="small",
        title_fontsize="small",
        handlelength=3,
    )
    return ax
