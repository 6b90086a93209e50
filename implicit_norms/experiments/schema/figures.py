"""The keys of a [[figures]] table."""

from collections.abc import Collection
from typing import Any

from implicit_norms.experiments.building import metrics as _metrics
from implicit_norms.experiments.schema.keys import (
    Field,
    Reader,
    Settings,
    boolean,
    case_name,
    choice,
    fail,
    number,
    read_selector,
    read_table,
    several,
    show,
    table,
    text,
)


def _listed(item: Reader) -> Reader:
    return lambda value, key: several(item)(value if isinstance(value, list) else [value], key)


def _mapping(names: Collection[str], item: Reader) -> Reader:
    def read(value: Any, key: str) -> Settings:
        found = read_table(table(value, key), key, dict.fromkeys(names, Field(item, None)))
        return {name: entry for name, entry in found.items() if entry is not None}

    return read


def _limits(value: Any, key: str) -> tuple[float, ...]:
    ends = several(number())(value, key)
    if len(ends) != 2 or ends[0] > ends[1]:
        fail(key, f"expected [lowest, highest], got {show(value)}")
    return ends


def usual_figures(metrics: Collection[str], axes: list[str]) -> list[Settings]:
    figures = [{"kind": "curves", "metric": metric} for metric in metrics]
    if axes:
        metric = "test_loss" if "test_loss" in metrics else next(iter(metrics))
        figures.append({"kind": "sensitivity", "metric": metric})
    return figures


def read_figure(
    given: Settings,
    key: str,
    metrics: Collection[str],
    axes: list[str],
    optimizers: Collection[str],
) -> Settings:
    named = _listed(choice(_metrics.NAMES))
    fields = {
        "kind": Field(text),
        "title": Field(text, None),
        "metric": Field(named),
        "overlay": Field(named, ()),
        "optimizers": Field(several(_listed(choice(optimizers))), ()),
        "where": Field(_mapping(axes, _listed(case_name)), {}),
        "each": Field(_mapping(axes, several(number())), {}),
        "tuned": Field(several(choice(optimizers)), ()),
        "log": Field(named, ()),
        "linear": Field(named, ()),
        "limits": Field(_mapping(metrics, _limits), {}),
    }
    kind = read_selector(given, key, "kind", ("curves", "sensitivity", "boundaries"), fields)
    if kind == "boundaries":
        return read_table(given, key, {name: fields[name] for name in ("kind", "title")})
    if kind == "sensitivity":
        if not axes:
            fail(f"{key}.kind", "a sensitivity figure needs an axis; add one to [grid]")
        usual = "learning_rate" if "learning_rate" in axes else axes[0]
        fields["axis"] = Field(choice(axes), usual)
    else:
        fields["predicted"] = Field(boolean, False)
    figure = read_table(given, key, fields)
    for name in ("metric", "overlay"):
        for metric in set(figure[name]) - set(metrics):
            fail(f"{key}.{name}", f"{show(metric)} is not recorded; add it to training.metrics")
    if len(figure["overlay"]) not in (0, len(figure["metric"])):
        fail(f"{key}.overlay", "needs one entry for each metric of the figure")
    if len(figure["each"]) > 1 or set(figure["each"]) & {figure.get("axis"), *figure["where"]}:
        fail(f"{key}.each", "takes one axis, which neither axis nor where may name")
    drawn = [name for group in figure["optimizers"] for name in group]
    if len(set(drawn)) < len(drawn):
        fail(f"{key}.optimizers", "lists an optimizer twice")
    return figure
