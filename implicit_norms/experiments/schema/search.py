"""The keys of a search: the table [trials], and `training.prune`.

A column of the trials reaches an optimizer as an axis of [grid] does: it is offered to every table,
and checked by the type of the key that takes it. So nothing that builds an optimizer knows the
difference. Only `Config` does, which hands columns to `sweep` as `trials=`, where they share the
one dimension `trial`, and the other axes as `grid=`.

Trials are sampled when the config is read. Each value is then checked before any work, and a stored
run is known by the values themselves.
"""

from collections.abc import Collection
from typing import Annotated, Any

from pydantic import Field
from scipy import stats

from implicit_norms.experiments.building.metrics import MetricName
from implicit_norms.experiments.schema.keys import (
    Count,
    Keys,
    Number,
    Positive,
    Several,
    Toml,
    TrialColumn,
    Whole,
    at_most,
    expecting,
    fail,
    show,
    shown_key,
    suggest,
)
from implicit_norms.sweeps.search import Halving, halving, sample_trials

_MOST_TRIALS = 10_000


class Prune(Keys):
    """The arguments of `halving`.

    The class's name is part of a stored run's identity.

    Keys:
        by: the metric that ranks the runs; by default `select_by`.
        factor, first_step: at `first_step` and each `factor` times later, the best 1 / `factor` of
            each optimizer's runs go on. The first is at `steps` / `factor`³ by default.
    """

    by: MetricName | None = None
    factor: Annotated[Number, Field(ge=2), expecting("a number at least 2")] = 3.0
    first_step: Count | None = None

    def rule(self, select_by: str) -> Halving:
        return halving(self.by or select_by, factor=self.factor, first_step=self.first_step)


class Sampling(Keys):
    """Combinations to try. Any other key is a column, which optimizers share as they do an axis.

    Keys:
        count: samples this many trials, up to 10,000. A column is then a list to draw from, `{
            uniform = [low, high] }` or `{ log_uniform = [low, high] }`. Without it, the columns are
            lists of one length, and trial i takes entry i of each.
        seed: for the sampling.
    """

    count: Annotated[Count, at_most(_MOST_TRIALS)] | None = None
    seed: Whole = 0


class _Interval(Keys):
    """The ends of a range to sample from. A table gives exactly one of the two keys."""

    uniform: Several[Number] = ()
    log_uniform: Several[Positive] = ()


def _space(given: object, key: str) -> Any:
    """A list as it is, or an interval as a distribution of SciPy's."""
    if isinstance(given, list) and given:
        return given
    interval = _Interval.read(given if isinstance(given, dict) else {}, key)
    ends = interval.uniform + interval.log_uniform
    if len(ends) != 2 or len(interval.model_fields_set) > 1 or ends[0] > ends[1]:
        forms = "a list of values, { uniform = [low, high] } or { log_uniform = [low, high] }"
        fail(key, f"expected {forms}, got {show(given)}")
    low, high = ends
    return stats.uniform(low, high - low) if interval.uniform else stats.loguniform(low, high)


def read_trials(given: Toml, tunable: Collection[str]) -> dict[str, TrialColumn]:
    """Returns columns of equal length, each named after one of the `tunable` keys of optimizers.

    With `count`, a list is a set of values to draw from. Without it, a list is the column itself:

      learning_rate = [0.1, 0.01]   # two trials: (0.1, 0) and (0.01, 0.9)
      momentum = [0, 0.9]

    The values are not checked here, since their type is that of the key which takes them.
    """
    options = {name: value for name, value in given.items() if name in Sampling.model_fields}
    sampling = Sampling.read(options, "trials")
    spaces = {}
    for name in [name for name in given if name not in options]:
        if name not in tunable:
            advice = suggest(name, dict.fromkeys([*Sampling.model_fields, *tunable]))
            fail(f"trials.{shown_key(name)}", f"no optimizer can tune this key; {advice}")
        spaces[name] = _space(given[name], f"trials.{name}")
    if not spaces:
        fail("trials", "has no column; add one, such as learning_rate = [0.01, 0.1]")
    if sampling.count:
        table = sample_trials(sampling.count, seed=sampling.seed, **spaces)
        return {name: TrialColumn(table[name].tolist()) for name in spaces}
    if "seed" in given or not all(isinstance(space, list) for space in spaces.values()):
        fail("trials.count", "missing; set it to the number of trials to sample")
    lengths = {name: len(values) for name, values in spaces.items()}
    if len(set(lengths.values())) > 1:
        fail("trials", f"the columns differ in length, {show(lengths)}; to sample, set count")
    return {name: TrialColumn(values) for name, values in spaces.items()}
