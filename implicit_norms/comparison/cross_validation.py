"""Repeated cross-validation of all methods, and which of their differences are real.

All methods see the same splits, so they are compared by paired differences, which vary far less
than the errors themselves. The lowest mean error wins, and is refitted on all rows. But among a
dozen methods one is always lowest, so the findings say which others it does not clearly beat.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import stats
from sklearn.model_selection import RepeatedKFold, RepeatedStratifiedKFold
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from implicit_norms.comparison.fitted import FittedModel
from implicit_norms.comparison.methods import (
    BASELINE,
    L1_NORM,
    MARGINS,
    MIN_NORM,
    PROBE,
    SPAN,
    Fold,
    Task,
)
from implicit_norms.diagnostics.families import class_numbers, errors
from implicit_norms.diagnostics.findings import paired_interval


class Difference(NamedTuple):
    """A mean paired difference of errors, and its 95% interval."""

    mean: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        return "better" if self.high < 0 else "worse" if self.low > 0 else "no real difference"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The outcome of cross-validation, for n rows and k outputs.

    Attributes:
        scores: each method's mean error in every split, shape (repeats * folds,), best first.
        settings: what each method was tuned to in every split, as text.
        model: the best method, refitted on all rows.
        held_out: its (n, k) outputs for each row while that was held out, in the first repeat.
        row_errors: each method's error on every row while that was held out, shape (repeats, n).
        classify: an error is a wrong class, and not a squared difference.
    """

    scores: dict[str, np.ndarray]
    settings: dict[str, list[str]]
    folds: int
    best: str
    model: FittedModel
    held_out: np.ndarray
    # A pickle from an earlier release lacks these two, and reads their defaults from the class.
    row_errors: dict[str, np.ndarray] | None = None
    classify: bool = False

    def difference(self, method: str, reference: str) -> Difference:
        """Nadeau and Bengio's corrected t interval, which allows for overlapping training sets.

        A few folds can agree by chance, so it is never narrower than the rows themselves allow.
        """
        finest = self.row_errors or self.scores
        by_row = finest[method] - finest[reference]
        # Two methods can be the same map. Their rounding errors must not pass for a difference.
        rounding = 1e-6 * self.scores[reference].mean() + 1e-12 * self.scores[BASELINE].mean()
        if np.abs(by_row).mean() <= rounding:
            return Difference(0.0, 0.0, 0.0)
        paired = self.scores[method] - self.scores[reference]
        spread = np.sqrt((1 / len(paired) + 1 / (self.folds - 1)) * paired.var(ddof=1))
        mean, half = float(paired.mean()), float(stats.t.ppf(0.975, len(paired) - 1) * spread)
        low, high = paired_interval(by_row, self.classify) if self.row_errors else (mean, mean)
        return Difference(mean, min(mean - half, low), max(mean + half, high))

    def findings(self) -> list[str]:
        """Returns sentences on the winner, and on each pair of methods that differ in one idea."""
        others = [name for name in self.scores if name != self.best]
        tied = [name for name in others if self.difference(name, self.best).low <= 0]
        lines = [f"Lowest error: {self.best}, at {self.scores[self.best].mean():.4g}."]
        if BASELINE in (self.best, *tied):
            lines.append("No method clearly beats a prediction that ignores the features.")
        elif len(tied) == len(others) - 1:
            lines.append(
                "There is no real difference between it and any method that uses features."
            )
        elif tied:
            lines.append(f"No real difference between it and: {', '.join(tied)}.")
        else:
            lines.append("Every other method is clearly worse.")
        pairs = {
            "Ridge against the minimum norm": ("ridge", MIN_NORM),
            "Early stopping against the minimum norm": ("early stopping", MIN_NORM),
            "The covariance norm against the minimum norm": ("covariance norm", MIN_NORM),
            "The l1 norm against the minimum norm": (L1_NORM, MIN_NORM),
            "The maximum margin against logistic regression": (MARGINS[0], PROBE),
            "The relative margin against the maximum margin": (MARGINS[1], MARGINS[0]),
            "Adam with projection against Adam without": ("Adam" + SPAN, "Adam"),
            "Adagrad with projection against Adagrad without": ("Adagrad" + SPAN, "Adagrad"),
        }
        for text, pair in pairs.items():
            if self.scores.keys() >= set(pair):
                means = " against ".join(f"{self.scores[name].mean():.4g}" for name in pair)
                lines.append(f"{text}: {self.difference(*pair).verdict} ({means}).")
        return lines


def cross_validate(
    task: Task, folds: int, repeats: int, seed: int, progress: bool = False
) -> Comparison:
    """Scores every method. One that cannot be fitted in some split is left out altogether."""
    splitter = RepeatedStratifiedKFold if task.classify else RepeatedKFold
    strata = class_numbers(task.Y)
    splits = list(
        splitter(n_splits=folds, n_repeats=repeats, random_state=seed).split(task.X, strata)
    )
    methods = task.methods
    scores: dict[str, list[float]] = {name: [] for name in methods}
    settings: dict[str, list[str]] = {name: [] for name in methods}
    row_errors = {name: np.zeros((repeats, len(task.X))) for name in methods}
    outputs = {name: np.zeros_like(task.Y) for name in methods}
    # These matrices are small, and BLAS threads would only contend with XLA's.
    with threadpool_limits(1):
        bar = tqdm(splits, unit="fold", leave=False, disable=None if progress else True)
        for index, (train, test) in enumerate(bar):
            fold = Fold(task, train)
            for name in list(scores):
                if (fitted := fold.fit(name)) is None:
                    del scores[name]
                    continue
                output = fitted[0](task.X[test])
                each = errors(output, task.Y[test], task.classify)
                row_errors[name][index // folds, test] = each
                scores[name].append(each.mean())
                settings[name].append(fitted[1])
                if index < folds:
                    outputs[name][test] = output
        # Rounded, so that of two equal methods the plainer one, which is listed first, wins.
        floor = 1e-12 * np.mean(scores[BASELINE])
        names = sorted(scores, key=lambda name: float(f"{max(np.mean(scores[name]), floor):.6g}"))
        whole = Fold(task, np.arange(len(task.X)))
        while (final := whole.fit(names[0])) is None:
            del names[0]
    return Comparison(
        scores={name: np.array(scores[name]) for name in names},
        settings=settings,
        folds=folds,
        best=names[0],
        model=final[0],
        held_out=outputs[names[0]],
        row_errors=row_errors,
        classify=task.classify,
    )
