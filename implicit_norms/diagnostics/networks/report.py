"""What `network_profile` returns, and how it prints and plots."""

import math
import textwrap
from collections.abc import Mapping
from typing import TYPE_CHECKING

from implicit_norms.reports.text import text_table

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MEASURES = {
    "tangent": "the model is smooth, and scales with its weights",
    "sampled": "the model has kinks, and scales with its weights",
    "offset": "the model is smooth, and does not scale with its weights",
    "sampled offset": "the model has kinks, and does not scale with its weights",
    "regression": "the outputs are held fixed",
}
_LAYERS_SHOWN, _LINE_WIDTH = 8, 88


class NetworkProfile(dict[str, float]):
    """What `network_profile` returns: a dictionary from norms' names to shares' lower bounds.

    It is empty if the network does not fit its training data.

    Attributes:
        upper: the upper bounds, by the same names.
        measure: "tangent", "sampled", "offset", "sampled offset" or "regression"; None if the
            network does not fit.
        misfit: a sentence that says how the network fails to fit, or None if it fits.
        layers: a `DataFrame` of each norm (columns) of each leaf (rows), as trained.
        unbalanced: with `balance=True`, the profile of the weights as trained; otherwise None.
        from_start: for a regression, the profile of the move from `problem.w0`; otherwise None.
    """

    unbalanced: "NetworkProfile | None" = None
    from_start: "NetworkProfile | None" = None

    def __init__(
        self,
        bounds: Mapping[str, tuple[float, float]],
        measure: str | None,
        layers: "pd.DataFrame",
        misfit: str | None = None,
    ) -> None:
        super().__init__({name: lower for name, (lower, _) in bounds.items()})
        self.upper = {name: upper for name, (_, upper) in bounds.items()}
        self.measure, self.layers, self.misfit = measure, layers, misfit

    def __missing__(self, name: str) -> float:
        raise KeyError(self.misfit or name)

    @property
    def winner(self) -> str | None:
        """The norm whose lower bound is above the upper bounds of all others, if there is one."""
        if len(self) < 2:
            return None
        first = max(self, key=self.__getitem__)
        rivals = [upper for name, upper in self.upper.items() if name != first]
        return first if self[first] > max(rivals) else None

    def _variants(self) -> dict[str, "NetworkProfile"]:
        variants = {"as trained": self}
        if self.unbalanced is not None:
            variants = {"as trained": self.unbalanced, "balanced": self}
        return variants | ({} if self.from_start is None else {"from the start": self.from_start})

    def _interval(self, name: str) -> str:
        """Rounded outwards, so that what is printed is proven too."""
        lower, upper = math.floor(1000 * self[name]), math.ceil(1000 * self.upper[name])
        return f"{lower / 1000:.3f} to {upper / 1000:.3f}"

    def __repr__(self) -> str:
        if self.misfit is not None:
            return textwrap.fill(self.misfit, _LINE_WIDTH)
        variants = self._variants()
        shares = [[name, *(each._interval(name) for each in variants.values())] for name in self]  # noqa: SLF001
        if len(self) > 1:
            shares.append(["winner", *(each.winner or "too close" for each in variants.values())])
        meaning = (
            f"This is the {self.measure} measure: {_MEASURES[str(self.measure)]}. A share of 1 "
            "means that the weights are stationary for that norm, not that they are globally best."
        )
        shown = self.layers.head(_LAYERS_SHOWN)
        layers = [[str(path), *(f"{size:.4g}" for size in row)] for path, row in shown.iterrows()]
        hidden = len(self.layers) - len(shown)
        parts = [
            text_table(shares, ["share", *variants], rule=True),
            textwrap.fill(meaning, _LINE_WIDTH),
            text_table(layers, ["layer", *map(str, shown.columns)], rule=True)
            + (f"\nand {hidden} more in .layers" if hidden else ""),
        ]
        return "\n\n".join(parts)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws each norm's share as a bar from its lower bound to its upper bound.

        Args:
            ax: where to draw; by default, a new pyplot figure.

        Returns:
            The matplotlib axes that it drew on.
        """
        from implicit_norms.plots import style

        if self.misfit is not None:
            raise ValueError(self.misfit)
        ax, variants = style.new_axes() if ax is None else ax, self._variants()
        for index, (label, each) in enumerate(variants.items()):
            places = [k + 0.2 * (index - (len(variants) - 1) / 2) for k in range(len(self))]
            widths = [each.upper[name] - each[name] for name in self]
            colour = style.line_style(index)["color"]
            look = {"color": colour, "linewidth": 4, "capsize": 6, "label": label}
            ax.errorbar(
                list(each.values()), places, xerr=[[0.0] * len(self), widths], fmt="none", **look
            )
        ax.set_yticks(range(len(self)), list(map(style.literal, self)))
        ax.set(xlim=(0, 1.02), ylim=(len(self) - 0.5, -0.5), xlabel="share, between its bounds")
        ax.grid(axis="x", alpha=0.25)
        ax.spines[["top", "right"]].set_visible(False)
        if len(variants) > 1:
            ax.legend(frameon=False, loc="lower left", bbox_to_anchor=(0, 1), ncols=len(variants))
        return ax
