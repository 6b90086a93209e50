"""The keys of a config's top level, [features] and [training]."""

from typing import Annotated

from pydantic import PlainValidator

from implicit_norms.experiments.building.metrics import check_name
from implicit_norms.experiments.schema.keys import Keys
from implicit_norms.experiments.schema.values import (
    AboveOne,
    Boolean,
    Count,
    Number,
    Positive,
    Several,
    Subtable,
    Subtables,
    Text,
    Whole,
    at_least,
    at_most,
    by_type,
    choice,
)
from implicit_norms.losses.named import LOSSES

CASE = "case"
MetricName = Annotated[str, PlainValidator(check_name)]
_MOST_SEEDS = 10**6


class Top(Keys):
    title: Text | None = None
    description: Text = ""
    data: Subtable
    features: Subtable = {}
    network: Subtable | None = None
    training: Subtable
    grid: Subtable = {}
    optimizers: Subtables
    figures: Subtables | None = None
    claims: Subtables = []
    cases: Subtables = []
    case_label: Text = CASE
    quick: Subtable | None = None


class Features(Keys):
    kind: Text


class RawFeatures(Features):
    intercept: Boolean = False


class EmpiricalFeatures(Features):
    offset: Boolean = False


FEATURES: dict[str, type[Features]] = {
    "raw": RawFeatures,
    "empirical_ntk": EmpiricalFeatures,
    "analytic_ntk": Features,
    "network": Features,
}


class Training(Keys):
    loss: Annotated[str, choice(LOSSES)] = "squared"
    steps: Count
    start: Number = 0.0
    batch_size: Count | None = None
    seeds: Annotated[
        int | tuple[int, ...], by_type(list, Several[Whole], Annotated[Count, at_most(_MOST_SEEDS)])
    ] = 10
    metrics: Several[MetricName] = ()
    record: Annotated[
        int | tuple[int, ...], by_type(list, Several[Whole], Annotated[int, at_least(3)])
    ] = 50
    spacing: Annotated[str, choice(("log", "linear"))] = "log"
    select_by: MetricName = "train_loss"
    diverges_above: AboveOne | None = None
    stop_at_loss: Positive | None = None
    compare: Several[Text] = ()
    route: Annotated[str, choice(("auto", "general"))] = "auto"
    float64: Boolean = False
    keep_state: Boolean = False

    @property
    def signed(self) -> bool:
        """Whether the loss takes two classes as -1 and +1."""
        return LOSSES[self.loss].signed_labels

    @property
    def softmax(self) -> bool:
        """Whether the loss takes one-hot targets, as softmax does."""
        return LOSSES[self.loss].targets == "classes"
