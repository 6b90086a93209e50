"""Claims: statements with a check on the result, and the verdict that the check gives."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from implicit_norms.experiments.claims.expressions import AbsentCase, Scope, all_hold
from implicit_norms.experiments.schema.config import Config
from implicit_norms.experiments.schema.errors import (
    ConfigError,
    fail,
    show,
    suggest,
)
from implicit_norms.experiments.schema.keys import (
    Keys,
)
from implicit_norms.experiments.schema.tables import (
    CASE,
)
from implicit_norms.experiments.schema.values import (
    CaseName,
    Several,
    Text,
)
from implicit_norms.experiments.sweeping import over_cases
from implicit_norms.reports.text import as_csv
from implicit_norms.sweeps.grid import as_seeds
from implicit_norms.training.schedule import recorded_steps

VERDICTS = ("holds", "corrected", "fails", "inconclusive", "skipped")
# The tails are those of a 95% interval.
_RESAMPLES, _TAIL = 1000, 0.025
_LISTED_VALUES = 8


class _Statement(Keys):
    claim: Text
    check: Text


class _Claim(_Statement):
    paper: Text = ""
    values: dict[str, Text]
    cases: Several[CaseName] | None = None
    corrected: _Statement | None = None


class Verdict(NamedTuple):
    claim: str
    paper: str
    measured: str
    verdict: str


def _described(name: str, value: xr.DataArray) -> str:
    """Medians over seeds, with what they are listed along."""
    diverged = int(value.isnull().sum())
    lost = f" [{diverged} of {value.size} diverged]" if diverged else ""
    value = value.median("seed", skipna=False) if "seed" in value.dims else value
    numbers = value.values.astype(float).ravel()
    shown = ", ".join(f"{number:.3g}" for number in numbers)
    if len(numbers) > _LISTED_VALUES:
        shown = f"{numbers.min():.3g} to {numbers.max():.3g}"
    along = " and ".join(str(dim) for dim in value.dims if value.sizes[dim] > 1)
    along = f" (by {along})" if along else ""
    return f"{name} {shown}{along}{lost}".replace("_", " ")


def _support(claim: _Claim, scope: Scope, resamples: int) -> float:
    """The share of bootstrap samples of the seeds in which the claim is true."""
    scope = dataclasses.replace(scope, values={}, resamples=resamples)
    for name, expression in claim.values.items():
        scope.values[name] = scope.evaluate(expression)
    return float(all_hold([scope.evaluate(claim.check)]).mean())


def _judge(claim: _Claim, key: str, scope: Scope, resamples: int) -> tuple[str, str]:
    def evaluate(expression: str, place: str) -> xr.DataArray:
        try:
            return scope.evaluate(expression)
        except (ValueError, TypeError, OverflowError) as error:
            fail(f"{key}.{place}", str(error).split("\n")[0])

    def holds(check: str, place: str) -> bool:
        outcome = evaluate(check, place)
        if outcome.dtype != bool:
            fail(f"{key}.{place}", 'must be a comparison, such as "median(a) < median(b)"')
        return bool(outcome.all())

    for name, expression in claim.values.items():
        scope.values[name] = evaluate(expression, f"values.{name}")
    shown = {name: value for name, value in scope.values.items() if not name.startswith("_")}
    measured = "; ".join(_described(name, value) for name, value in shown.items())
    correction = claim.corrected
    mended = correction is not None and holds(correction.check, "corrected.check")
    passed = holds(claim.check, "check")
    support = _support(claim, scope, resamples) if resamples else float(passed)
    if passed and support >= 1 - _TAIL:
        return measured, "holds"
    if passed or support > _TAIL:
        return measured, "inconclusive"
    # A diverged run refutes nothing, so it cannot support a correction.
    if correction and mended and all(np.isfinite(value).all() for value in scope.values.values()):
        return f"{measured}. Corrected: {correction.claim}", "corrected"
    return measured, "fails"


def _rows(
    config: Config, claim: _Claim, key: str, result: xr.Dataset, resamples: int
) -> Iterator[Verdict]:
    for case in claim.cases or [None]:
        if case in config.dropped:
            continue
        known = [*config.cases, *config.absent]
        if case is not None and case not in known:
            fail(f"{key}.cases", f"{show(case)} is no case; {suggest(case, [*map(str, known)])}")
        try:
            if case is not None and case in config.absent:
                raise AbsentCase(config.absent[case])
            part = result if case is None else result.sel({CASE: case}, drop=True)
            axes = {name: optimizer.axes for name, optimizer in config.optimizers.items()}
            missing = config.absent | dict.fromkeys(config.dropped, "")
            scope = Scope(part, axes, config.tuned, config.training.select_by, missing)
            outcome = _judge(claim, key, scope, resamples)
            if config.quick and outcome[1] != "holds":  # too small a run to refute anything
                outcome = outcome[0], "inconclusive"
        except AbsentCase as reason:
            if not str(reason):  # the case is not part of a quick run
                continue
            outcome = str(reason), "skipped"
        yield Verdict(
            claim.claim if case is None else f"{claim.claim} ({case})", claim.paper, *outcome
        )


def judge(config: Config, result: xr.Dataset, resamples: int = _RESAMPLES) -> list[Verdict]:
    """One verdict for each claim, or for each of the cases that it lists."""
    verdicts: list[Verdict] = []
    # So that `diff` runs upwards, however the config lists an axis.
    result = result.sortby([axis for axis in config.grid if config.claims])
    for index, given in enumerate(config.claims, 1):
        key = f"claims[{index}]"
        verdicts += _rows(config, _Claim.read(given, key), key, result, resamples)
    return verdicts


def _rehearsal(_: int, config: Config) -> xr.Dataset:
    """A dataset with the shape that the sweep will have."""
    training = config.training
    tables = (config.data, *config.optimizers.values())
    coords: dict[str, Collection[object]] = {
        "optimizer": list(config.optimizers),
        "seed": as_seeds(training.seeds),
        **{a: sorted({v for t in tables for v in t.axes.get(a, ())}) for a in config.grid},
    }
    ran = xr.DataArray(np.ones([len(values) for values in coords.values()], bool), coords)
    for axis in config.grid:
        for name, optimizer in config.optimizers.items():
            if axis in optimizer.axes:
                ran.loc[name] &= ran[axis].isin(optimizer.axes[axis])
    steps = recorded_steps(training.steps, training.record, training.spacing)
    curves = ran * xr.DataArray(np.ones(len(steps), np.float32), {"step": steps})
    return xr.Dataset(
        {"ran": ran, "diverged": ran & False} | dict.fromkeys(training.metrics, curves)
    )


def check_claims(config: Config) -> None:
    """Raises ConfigError for a claim that could not be judged, before any work."""
    if config.claims:
        try:
            judge(config, over_cases(config, _rehearsal), resamples=0)
        except RecursionError:
            raise ConfigError("claims: an expression is nested too deeply") from None


def claims_csv(rows: Iterable[tuple[str, Verdict]]) -> str:
    return as_csv([("experiment", *Verdict._fields), *((name, *row) for name, row in rows)])
