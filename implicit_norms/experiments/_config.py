"""Reads a whole config, and checks its tables against each other before any work starts."""

import dataclasses
import os
from collections.abc import Collection
from typing import Any

from implicit_norms.experiments import _metrics, _networks, _teachers
from implicit_norms.experiments._axes import Tunable, split_axes
from implicit_norms.experiments._fields import (
    ConfigError,
    Field,
    Settings,
    boolean,
    choice,
    fail,
    integer,
    one_or_several,
    read_selector,
    read_table,
    several,
    show,
    suggest,
    table,
    tables,
    text,
)
from implicit_norms.experiments._files import find_config, parse_toml, read_text
from implicit_norms.experiments._optimizers import ALL_FIELDS, IN_SPAN_COORDINATES, read_optimizer
from implicit_norms.experiments._predictions import is_predictable
from implicit_norms.experiments._sources import SOURCES, Source

_TOP = {
    "title": Field(text, None),
    "description": Field(text, ""),
    "data": Field(table),
    "features": Field(table, {"kind": "raw"}),
    "network": Field(table, None),
    "training": Field(table),
    "grid": Field(table, {}),
    "optimizers": Field(tables),
    "figures": Field(tables, None),
}
_DATA = {
    "source": Field(text),
    "train": Field(integer(1)),
    "validation": Field(integer(0), 0),
    "unlabeled": Field(integer(0), 0),
    "test": Field(integer(0), None),
    "teacher": Field(choice(_teachers.FIELDS), None),
}
_FEATURES: dict[str, dict[str, Field]] = {
    "raw": {"intercept": Field(boolean, False)},
    "empirical_ntk": {"offset": Field(boolean, False)},
    "analytic_ntk": {},
    "network": {},
}
_TRAINING = {
    "loss": Field(choice(("squared", "logistic", "exponential", "squared_hinge")), "squared"),
    "steps": Field(integer(1)),
    "batch_size": Field(integer(1), None),
    "seeds": Field(one_or_several(integer(1), integer(0)), 10),
    "metrics": Field(several(choice(_metrics.NAMES)), None),
    "record": Field(one_or_several(integer(3), integer(0)), 50),
    "spacing": Field(choice(("log", "linear")), "log"),
    "select_by": Field(choice(("train_loss", "validation_loss")), "train_loss"),
}
_MARGINS = ("margin", "max_margin_angle")
_LINEAR_METRICS = (*_MARGINS, "outside_span", "min_norm_distance")
_NONLINEAR = 'needs a linear problem, which features.kind = "network" is not'


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked config, with every default filled in."""

    text: str
    title: str
    description: str
    data: Tunable
    features: Settings
    network: Settings
    training: Settings
    optimizers: dict[str, Tunable]
    figures: list[Settings]

    @property
    def source(self) -> Source:
        return SOURCES[self.data.fixed["source"]]

    @property
    def has_classes(self) -> bool:
        labelled = self.source.has_classes and not self.data.fixed["teacher"]
        return labelled or self.training["loss"] != "squared"

    @property
    def has_margin(self) -> bool:
        return self.has_classes and not self.features.get("offset")

    @property
    def has_population(self) -> bool:
        raw = self.features == {"kind": "raw", "intercept": False}
        return self.source.has_population and raw and not self.has_classes

    @property
    def grid(self) -> dict[str, Any]:
        """The `grid` argument of `sweep`."""
        grid: dict[str, Any] = {axis: list(values) for axis, values in self.data.axes.items()}
        for name, optimizer in self.optimizers.items():
            for axis, values in optimizer.axes.items():
                grid.setdefault(axis, {})[name] = list(values)
        for axis, owners in grid.items():
            if isinstance(owners, dict) and len(set(map(tuple, owners.values()))) == 1:
                grid[axis] = next(iter(owners.values()))
        return grid


def _read_grid(given: Settings) -> Settings:
    """Checks the names of the axes. Each table that takes one checks its values."""
    groups = (*(source.fields for source in SOURCES.values()), *_teachers.FIELDS.values())
    fields = [pair for group in groups for pair in group.items()]
    names = dict.fromkeys(name for name, field in (*ALL_FIELDS.items(), *fields) if field.tunable)
    for name in given:
        if name not in names:
            fail(f"grid.{name}", f"unknown axis; {suggest(name, names)}")
    return given


def _usual_figures(metrics: Collection[str], axes: list[str]) -> list[Settings]:
    figures = [{"kind": "curves", "metric": metric} for metric in metrics]
    if axes:
        metric = "test_loss" if "test_loss" in metrics else next(iter(metrics))
        figures.append({"kind": "sensitivity", "metric": metric})
    return figures


def _read_data(given: Settings, grid: Settings) -> Tunable:
    source = SOURCES[read_selector(given, "data", "source", SOURCES, _DATA)]
    fields = {**_DATA, **source.fields}
    if "teacher" in given:
        fields |= _teachers.FIELDS[_DATA["teacher"].read(given["teacher"], "data.teacher")]
        if "label_noise" in given:
            fail("data.label_noise", 'has no effect under a teacher; the nearest is "noise"')
        grid = {axis: values for axis, values in grid.items() if axis != "label_noise"}
    return split_axes(source.resolve(read_table(given, "data", fields, grid)), fields, grid)


def _read_features(given: Settings) -> Settings:
    kind = read_selector(given, "features", "kind", _FEATURES, ())
    return read_table(given, "features", {"kind": Field(text), **_FEATURES[kind]})


def _read_network(given: Settings | None, kind: str, data: Settings) -> Settings:
    if kind == "raw":
        if data["teacher"]:
            fail("data.teacher", 'needs a student network; set features.kind = "network"')
        if given is not None:
            fail("network", 'has no effect on raw features; set features.kind = "empirical_ntk"')
        return {}
    if given is None:
        fail(
            "network",
            f"missing; features.kind = {show(kind)} needs a [network] table",
        )
    network = read_table(given, "network", _networks.FIELDS)
    for name in ("kernel_size", "pooling"):
        if name in given and not network["channels"]:
            fail(f"network.{name}", "has no effect unless channels is set too")
    if network["channels"] and not SOURCES[data["source"]].has_images:
        images = ", ".join(name for name, source in SOURCES.items() if source.has_images)
        fail("network.channels", f"convolutions need images ({images}), not {data['source']}")
    by_quadrature = network["activation"] in _networks.BY_QUADRATURE
    if kind == "analytic_ntk" and by_quadrature and network["pooling"] == "average":
        fail(
            "network.activation",
            f"the analytic kernel of {network['activation']} is too large to integrate under "
            'pooling; the nearest with a closed form is "erf"',
        )
    return network


def _read_optimizers(given: list[Settings], grid: Settings) -> dict[str, Tunable]:
    if not given:
        fail("optimizers", "the list is empty; add an [[optimizers]] table")
    optimizers: dict[str, Tunable] = {}
    for index, entry in enumerate(given, 1):
        optimizer = read_optimizer(entry, f"optimizers[{index}]", grid)
        name = optimizer.fixed["name"]
        if name in optimizers:
            fail(f"optimizers[{index}].name", f"{show(name)} is taken; give each its own name")
        optimizers[name] = optimizer
    return optimizers


def _read_figure(given: Settings, key: str, metrics: Collection[str], axes: list[str]) -> Settings:
    fields = {
        "kind": Field(text),
        "metric": Field(choice(_metrics.NAMES)),
        "title": Field(text, None),
    }
    if read_selector(given, key, "kind", ("curves", "sensitivity"), fields) == "sensitivity":
        if not axes:
            fail(f"{key}.kind", "a sensitivity figure needs an axis; add one to [grid]")
        fields["axis"] = Field(
            choice(axes), "learning_rate" if "learning_rate" in axes else axes[0]
        )
    else:
        fields["predicted"] = Field(boolean, False)
    figure = read_table(given, key, fields)
    if figure["metric"] not in metrics:
        fail(
            f"{key}.metric", f"{show(figure['metric'])} is not recorded; add it to training.metrics"
        )
    return figure


def _check_training(config: Config) -> None:
    training, data = config.training, config.data.fixed
    if (training["batch_size"] or 0) > data["train"]:
        fail("training.batch_size", f"exceeds data.train, which is {data['train']}")
    if isinstance(training["record"], tuple) and max(training["record"]) > training["steps"]:
        fail("training.record", f"lists a step beyond training.steps, {training['steps']}")
    for metric in training["metrics"]:
        key = "training.select_by" if metric == training["select_by"] else "training.metrics"
        split = "test" if metric == "function_distance" else metric.partition("_")[0]
        if split in ("validation", "test") and not data[split]:
            fail(key, f"{metric} needs {split} rows; set data.{split} above 0")
        if metric.endswith("_accuracy") and not config.has_classes:
            fail(key, f"{metric} needs two classes; use a classification loss or source")
        if metric in _LINEAR_METRICS and config.features["kind"] == "network":
            fail(key, f"{metric} {_NONLINEAR}")
        if metric in _MARGINS and not config.has_margin:
            fail(key, f"{metric} needs two classes, and no features.offset")
        if metric == "population_risk" and not config.has_population:
            fail(
                key,
                "population_risk is known only for the squared loss on raw gaussian data with "
                'no intercept; the nearest is "test_loss"',
            )


def _check_optimizer(config: Config, optimizer: Tunable, key: str) -> None:
    settings, steps = optimizer.fixed, config.training["steps"]
    for name in ("preconditioner", "fisher"):
        if settings.get(name) == "unlabeled" and not config.data.fixed["unlabeled"]:
            fail(f"{key}.{name}", 'needs unlabeled rows; set data.unlabeled, or use "training"')
    if config.features["kind"] == "network":
        if settings.get("preconditioner") or settings["kind"] in IN_SPAN_COORDINATES:
            name = "preconditioner" if settings.get("preconditioner") else "kind"
            fail(f"{key}.{name}", f'{_NONLINEAR}; the nearest is kind = "natural_gradient"')
        if settings.get("radius") == "max_margin":
            fail(f"{key}.radius", f'"max_margin" {_NONLINEAR}; give a number')
    if settings.get("radius") == "max_margin" and not config.has_margin:
        fail(f"{key}.radius", '"max_margin" needs two classes and no offset; give a number')
    if max(optimizer.axes.get("switch_at", [settings.get("switch_at") or 0])) >= steps:
        fail(f"{key}.switch_at", f"never comes; it must be below training.steps, {steps}")


def parse_config(content: str, name: str) -> Config:
    """Checks the text of a config. `name` is its title unless it has one."""
    top = read_table(parse_toml(content), "", _TOP)
    grid = _read_grid(top["grid"])
    data, features = _read_data(top["data"], grid), _read_features(top["features"])
    training = read_table(top["training"], "training", _TRAINING)
    usual = ("train_loss", "test_loss") if data.fixed["test"] else ("train_loss",)
    metrics = tuple(dict.fromkeys([*(training["metrics"] or usual), training["select_by"]]))
    optimizers = _read_optimizers(top["optimizers"], grid)
    axes = list(dict.fromkeys(a for part in (data, *optimizers.values()) for a in part.axes))
    for axis in grid:
        if axis not in axes:
            fail(f"grid.{axis}", "no table takes this axis: each lacks the key, or sets it itself")
    figures = _usual_figures(metrics, axes) if top["figures"] is None else top["figures"]
    config = Config(
        text=content,
        title=top["title"] or name,
        description=top["description"],
        data=data,
        features=features,
        network=_read_network(top["network"], features["kind"], data.fixed),
        training={**training, "metrics": metrics},
        optimizers=optimizers,
        figures=[
            _read_figure(figure, f"figures[{index}]", metrics, axes)
            for index, figure in enumerate(figures, 1)
        ],
    )
    _check_training(config)
    predictable = not training["batch_size"] and any(map(is_predictable, optimizers.values()))
    for index, figure in enumerate(config.figures, 1):
        if figure.get("predicted") and not (predictable and figure["metric"] == "population_risk"):
            fail(
                f"figures[{index}].predicted",
                'needs metric = "population_risk", full batches, and an sgd or pgd optimizer '
                "without momentum, projection or switch",
            )
    for index, optimizer in enumerate(optimizers.values(), 1):
        _check_optimizer(config, optimizer, f"optimizers[{index}]")
    return config


def load_config(name: str | os.PathLike[str]) -> Config:
    """Reads and checks the config at a path, or the bundled one of that name."""
    path = find_config(name)
    try:
        return parse_config(read_text(path), path.stem)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
