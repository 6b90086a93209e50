"""What `diagnose` found, how sure each comparison is, and how it prints.

The text and the HTML are made from the same tables. A method is called better than w only if the
whole interval of their paired difference lies below zero.
"""

import dataclasses
import functools
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.reports.text import text_table
from implicit_norms.solutions.profile import Profile


def interval(low: float, high: float) -> str:
    return "0" if low == high == 0 else f"{(low + high) / 2:+.3g} [{low:+.3g}, {high:+.3g}]"


class Score(NamedTuple):
    """How one method in `Diagnosis.scores` does on the validation data.

    Attributes:
        error: its mean squared error, or its error rate.
        low: the lower end of the 95% interval of its error minus that of w, paired by row.
        high: the upper end. Below 0, the method is clearly better than w.
    """

    error: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `diagnose` returns. It prints as text, and as HTML in a notebook.

    Attributes:
        loss: the name of the loss.
        fits: whether w interpolates (squared loss) or separates (the others).
        residual: |Xw - y| / |y - ȳ| (over |y| if y is constant), or
            the share of training rows whose own class does not lead.
        outside_span: |w - πw| / |w|, for the projection π onto the span of the rows.
        angle: degrees from the ℓ2 minimum-norm or maximum-margin solution; NaN if there is none.
        preconditioner: a P in whose norm w is that solution; None unless w fits with one output.
        condition_number: that of P; NaN without one. Past 4e10 it is inf, and P is None.
        scores: a `Score` for each method's name; empty without validation data.
    """

    loss: str
    fits: bool
    residual: float
    outside_span: float
    angle: float
    preconditioner: Preconditioner | None
    condition_number: float
    scores: dict[str, Score]
    find_profile: Callable[[], Profile] = dataclasses.field(default=Profile, compare=False)

    @functools.cached_property
    def profile(self) -> Profile:
        """w's `norm_profile`, or empty unless w fits. It is solved when first read or printed."""
        return self.find_profile()

    def _facts(self) -> list[tuple[str, ...]]:
        """The rows of the first table, each a label and a text."""
        answer = "yes" if self.fits else "no"
        if self.loss == "squared":
            fit = ("Interpolates", f"{answer}; the relative residual is {self.residual:.2g}")
        else:
            fit = ("Separates", f"{answer}; {self.residual:.1%} of the training rows are wrong")
        solution = "minimum-norm solution" if self.loss == "squared" else "maximum margin"
        angle = f"{self.angle:.2f} degrees" if self.angle >= 0 else "none is defined"
        norm = f"condition number {self.condition_number:.4g} (1 is the l2 norm)"
        facts: list[tuple[str, ...]] = [
            fit,
            ("Outside the data span", f"{self.outside_span:.1%} of |w|"),
            (f"Angle to the {solution}", angle),
            ("Equivalent norm", norm if self.condition_number > 0 else "none"),
        ]
        if self.profile:
            listed = ", ".join(f"{name} {share:.3f}" for name, share in self.profile.items())
            winner = f"it is {self.profile.winner}" if self.profile.winner else "no clear winner"
            facts.append(("Share of each norm's optimum", f"{listed}; {winner}"))
        return facts

    def _verdict(self) -> str:
        """The closing sentences: what clearly beats w, and whether projecting helps."""
        if not self.scores:
            return "Pass validation=(X, y) to see whether another norm would do better."
        better = [name for name, score in self.scores.items() if score.high < 0]
        better.sort(key=lambda name: self.scores[name].error)
        projection = self.scores["w, projected"]
        effect = "makes no real difference"
        effect = "helps" if projection.high < 0 else "hurts" if projection.low > 0 else effect
        first = f"Better than w: {'; '.join(better)}." if better else "Nothing clearly beats w."
        lowest = min(self.scores, key=lambda name: self.scores[name].error)
        if not better and self.scores[lowest].low < 0:
            first += f" The lowest error is that of {lowest}, but the gain may be chance."
        return f"{first} Projecting onto the data span {effect}."

    def _tables(self) -> list[tuple[tuple[str, ...], list[tuple[str, ...]]]]:
        """Each table's header, if it has one, and its rows."""
        if not self.scores:
            return [((), self._facts())]
        metric = "mean squared error" if self.loss == "squared" else "error rate"
        header = ("On validation data", metric, "minus that of w (95%)")
        rows: list[tuple[str, ...]] = [
            (name, f"{s.error:.4g}", "" if name == "w" else interval(s.low, s.high))
            for name, s in self.scores.items()
        ]
        return [((), self._facts()), (header, rows)]

    def __repr__(self) -> str:
        blocks = [text_table(rows, header) for header, rows in self._tables()]
        return "\n\n".join([*blocks, textwrap.fill(self._verdict(), 88)])

    def _repr_html_(self) -> str:
        from implicit_norms.reports.pages import render_page

        return render_page("diagnosis.html", tables=self._tables(), verdict=self._verdict())


def paired_interval(differences: np.ndarray, classify: bool) -> tuple[float, float]:
    """The 95% interval of the mean, from differences of shape (repeats, rows).

    A repeat scores the same rows again, so it adds no evidence of its own.
    """
    from scipy import stats

    each, n = differences.mean(0), differences.shape[1]
    # Errors come in whole rows; a continuity correction keeps a few from passing for a gain.
    half = stats.t.ppf(0.975, n - 1) * stats.sem(each) + classify / n
    low, high = each.mean() - half, each.mean() + half
    if classify:
        # Clopper and Pearson's interval for the share of losses among the rows on which the two
        # disagree. It excludes a half just when McNemar's exact test finds a difference.
        losses, wins = (np.sum(sign * differences > 0) / len(differences) for sign in (1, -1))
        least = stats.beta.ppf(0.025, losses, wins + 1) if losses else 0
        most = stats.beta.ppf(0.975, losses + 1, wins) if wins else 1
        low = min(low, (2 * least - 1) * (losses + wins) / n)
        high = max(high, (2 * most - 1) * (losses + wins) / n)
    return float(low), float(high)
