"""Claims: statements with a check on the result, and the verdict that the check gives.

Seeds are few, so a check that happens to be true shows little. Each is evaluated again on bootstrap
samples of the seeds, and the share in which it is true decides:

  holds         it is true, and in nearly all the samples
  fails         it is false, and in nearly all the samples; `fails_if`, if given, holds too
  corrected     it fails, and the claim's own `corrected` statement holds
  inconclusive  anything between; also a failure beside a diverged run, or in a quick run
  skipped       its case has no data

A mistake in a claim must not come to light after hours of training. So `check_claims` judges all of
them on a dataset of ones, with the shape that the result will have, and discards the verdicts.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy import stats

from implicit_norms.experiments.claims.expressions import RESAMPLE, AbsentCase, Scope
from implicit_norms.experiments.schema.config import CASE, Config
from implicit_norms.experiments.schema.keys import (
    CaseName,
    ConfigError,
    Keys,
    Several,
    Text,
    fail,
    show,
    suggest,
)
from implicit_norms.experiments.sweeping import over_cases
from implicit_norms.reports.text import as_csv
from implicit_norms.sweeps.plan.grid import TRIAL, as_seeds
from implicit_norms.training.schedule import recorded_steps

VERDICTS = ("holds", "corrected", "fails", "inconclusive", "skipped")
# The tails are those of a 95% interval.
_RESAMPLES, _TAIL = 1000, 0.025
_LISTED_VALUES = 8


class _Statement(Keys):
    claim: Text
    check: Text


class Claim(_Statement):
    """A statement about the result, with a check that gives it a verdict.

    Keys:
        claim, paper: the statement; and where it is printed, with what figures.
        check: the claim as a comparison, which must be true for every seed, case and axis value
            that is left in it.
        values: named expressions, each of which may use the earlier ones. They are reported, unless
            the name starts with `_`.
        cases: gives a separate verdict for each of these.
        fails_if: a further comparison, without which the claim cannot fail.
        corrected: a table with the `claim` and `check` of what is true if the printed claim is not.
    """

    paper: Text = ""
    values: dict[str, Text]
    cases: Several[CaseName] | None = None
    fails_if: Text | None = None
    corrected: _Statement | None = None


class Verdict(NamedTuple):
    """One row of claims.csv. `paper` says where the claim stands, and `measured` what was found."""

    claim: str
    paper: str
    measured: str
    verdict: str


def _tail(seeds: int) -> float:
    """The share of resamples to leave out on each side, for an interval as wide as Student's.

    The bootstrap's own spread is too small by sqrt((n - 1) / n), and takes no account of being
    estimated. With five seeds its plain interval would hold the truth 84% of the time.
    """
    if seeds < 2:
        return _TAIL
    return float(stats.norm.cdf(stats.t.ppf(_TAIL, seeds - 1) * (seeds / (seeds - 1)) ** 0.5))


def _intervals(value: xr.DataArray, resampled: xr.DataArray, tail: float) -> list[str]:
    """The 95% interval of each entry of a statistic over seeds. Other values have none."""
    if RESAMPLE not in resampled.dims or "seed" in value.dims:
        return [""] * value.size
    draws = resampled.transpose(RESAMPLE, *value.dims).values.astype(float)
    ends = np.quantile(draws.reshape(len(draws), -1), [tail, 1 - tail], axis=0, method="nearest")
    return [f" [{low:.3g}, {high:.3g}]" if low < high else "" for low, high in ends.T]


def _described(name: str, value: xr.DataArray, resampled: Scope, tail: float) -> str:
    """Medians over seeds, or statistics with their intervals, and what they are listed along.

    As in "gap 0.12 [0.08, 0.17], 0.3 [0.21, 0.4] (by noise)". Many entries are shown as their
    range.
    """
    intervals = _intervals(value, resampled.values[name], tail)
    diverged = int(value.isnull().sum())
    cause = "diverged or stopped" if "stopped_at" in resampled.result else "diverged"
    lost = f" [{diverged} of {value.size} {cause}]" if diverged else ""
    value = value.median("seed", skipna=False) if "seed" in value.dims else value
    numbers = value.values.astype(float).ravel()
    shown = ", ".join(f"{x:.3g}{ends}" for x, ends in zip(numbers, intervals, strict=False))
    if len(numbers) > _LISTED_VALUES:
        shown = f"{numbers.min():.3g} to {numbers.max():.3g}"
    along = " and ".join(str(dim) for dim in value.dims if value.sizes[dim] > 1)
    along = f" (by {along})" if along else ""
    return f"{name} {shown}{along}{lost}".replace("_", " ")


def _judge(claim: Claim, key: str, scope: Scope, resamples: int) -> tuple[str, str]:
    """Returns the measured values as text, and the verdict."""

    def evaluate(expression: str, place: str) -> xr.DataArray:
        try:
            return scope.evaluate(expression)
        except (ValueError, TypeError, OverflowError) as error:
            fail(f"{key}.{place}", str(error).split("\n")[0])

    def is_true(check: str, place: str) -> bool:
        outcome = evaluate(check, place)
        if outcome.dtype != bool:
            fail(f"{key}.{place}", 'must be a comparison, such as "median(a) < median(b)"')
        return bool(outcome.all())

    def holds(check: str, place: str) -> bool:
        return is_true(check, place) and resampled.support(check) >= 1 - tail

    tail = _tail(scope.result.sizes.get("seed", 1))
    resampled = dataclasses.replace(scope, values={}, resamples=resamples)
    for name, expression in claim.values.items():
        value = scope.values[name] = evaluate(expression, f"values.{name}")
        resampled.values[name] = resampled.evaluate(expression) if resamples else value
    measured = "; ".join(
        _described(name, value, resampled, tail)
        for name, value in scope.values.items()
        if not name.startswith("_")
    )
    # Every check is evaluated before any verdict, so that a rehearsal finds a mistake in each.
    correction = claim.corrected
    correction_holds = correction is not None and holds(correction.check, "corrected.check")
    may_fail = claim.fails_if is None or holds(claim.fails_if, "fails_if")
    if holds(claim.check, "check"):
        return measured, "holds"
    contradicted = not is_true(claim.check, "check") and resampled.support(claim.check) <= tail
    # A run that diverged, or was stopped, refutes nothing.
    diverged = any(value.isnull().any() for value in (scope.values | scope.known).values())
    if diverged or not (contradicted and may_fail):
        return measured, "inconclusive"
    if correction and correction_holds:
        return f"{measured}. Corrected: {correction.claim}", "corrected"
    return measured, "fails"


def _rows(
    config: Config, claim: Claim, key: str, result: xr.Dataset, resamples: int
) -> Iterator[Verdict]:
    """Yields one claim's verdict for each of its cases, or a single one if it lists none."""
    for case in claim.cases or [None]:
        if case in config.dropped:
            continue
        known = [*config.cases, *config.absent]
        if case is not None and case not in known:
            fail(f"{key}.cases", f"{show(case)} is no case; {suggest(case, known)}")
        try:
            if case is not None and case in config.absent:
                raise AbsentCase(config.absent[case])
            part = result if case is None else result.sel({CASE: case}, drop=True)
            axes = {name: config.dimensions(name) for name in config.optimizers}
            missing = config.absent | dict.fromkeys(config.dropped, "")
            scope = Scope(part, axes, config.tuned, config.training.select_by, missing)
            outcome = _judge(claim, key, scope, resamples)
            if config.quick and outcome[1] != "holds":  # too small a run to refute anything
                outcome = outcome[0], "inconclusive"
        except AbsentCase as reason:
            if not str(reason):  # the case is not part of a quick run
                continue
            outcome = str(reason), "skipped"
        text = claim.claim if case is None else f"{claim.claim} ({case})"
        yield Verdict(text, claim.paper, *outcome)


def judge(config: Config, result: xr.Dataset, resamples: int = _RESAMPLES) -> list[Verdict]:
    """Returns one verdict for each claim, or for each of the cases that it lists.

    The bootstrap has a fixed seed, so one result always gets the same verdicts. With no
    `resamples`, a check is simply true or false.
    """
    verdicts: list[Verdict] = []
    # So that `diff` runs upwards, however the config lists an axis.
    result = result.sortby([axis for axis in config.grid if config.claims])
    for index, given in enumerate(config.claims, 1):
        key = f"claims[{index}]"
        verdicts += _rows(config, Claim.read(given, key), key, result, resamples)
    return verdicts


def _rehearsal(_: int, config: Config) -> xr.Dataset:
    """A dataset with the shape that the sweep will have.

    Its `ran` is right too, so that a claim is refused if it asks an optimizer for a value of an
    axis that only another one has.
    """
    training = config.training
    tables = (config.data, *config.optimizers.values())
    coords: dict[str, Collection[object]] = {
        "optimizer": list(config.optimizers),
        "seed": as_seeds(training.seeds),
        **{a: sorted({v for t in tables for v in t.axes.get(a, ())}) for a in config.grid},
    }
    if config.columns:
        coords[TRIAL] = range(len(config.trials[config.columns[0]]))
    ran = xr.DataArray(np.ones([len(values) for values in coords.values()], bool), coords)
    for axis in config.grid:
        for name, optimizer in config.optimizers.items():
            if axis in optimizer.axes:
                ran.loc[name] &= ran[axis].isin(optimizer.axes[axis])
    steps = recorded_steps(training.steps, training.record, training.spacing)
    if rule := training.halving:
        steps = np.union1d(steps, rule.rungs(training.steps)).astype(int)
    curves = ran * xr.DataArray(np.ones(len(steps), np.float32), {"step": steps})
    flags = {"ran": ran, "diverged": ran & False}
    return xr.Dataset(flags | dict.fromkeys(training.metrics, curves))


def check_claims(config: Config) -> None:
    """Raises ConfigError for a claim that could not be judged, before any work."""
    if config.claims:
        try:
            judge(config, over_cases(config, _rehearsal), resamples=0)
        except RecursionError:
            raise ConfigError("claims: an expression is nested too deeply") from None


def claims_csv(rows: Iterable[tuple[str, Verdict]]) -> str:
    """Returns the text of claims.csv, for pairs of an experiment's name and a verdict."""
    return as_csv([("experiment", *Verdict._fields), *((name, *row) for name, row in rows)])
