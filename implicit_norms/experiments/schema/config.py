"""Reads the tables of a config."""

import dataclasses
from typing import Any

from implicit_norms.experiments.building import metrics as _metrics
from implicit_norms.experiments.building import networks as _networks
from implicit_norms.experiments.building import teachers as _teachers
from implicit_norms.experiments.building.optimizers import ALL_FIELDS, read_optimizer
from implicit_norms.experiments.building.sources import SOURCES, Source
from implicit_norms.experiments.schema.axes import Tunable, split_axes
from implicit_norms.experiments.schema.figures import read_figure, usual_figures
from implicit_norms.experiments.schema.keys import (
    Field,
    Settings,
    boolean,
    choice,
    fail,
    integer,
    number,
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

CASE = "case"
_TOP = {
    "title": Field(text, None),
    "description": Field(text, ""),
    "data": Field(table),
    "features": Field(table, {}),
    "network": Field(table, None),
    "training": Field(table),
    "grid": Field(table, {}),
    "optimizers": Field(tables),
    "figures": Field(tables, None),
    "claims": Field(tables, ()),
    "cases": Field(tables, ()),
    "case_label": Field(text, CASE),
    "quick": Field(table, None),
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
    "diverges_above": Field(number(above=1), None),
    "compare": Field(several(text), ()),
    "route": Field(choice(("auto", "general")), "auto"),
    "float64": Field(boolean, False),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked config, with every default filled in. With `cases`, its tables are the first's."""

    name: str
    text: str
    title: str
    description: str
    data: Tunable
    features: Settings
    network: Settings
    training: Settings
    optimizers: dict[str, Tunable]
    figures: list[Settings]
    claims: list[Settings]
    case_label: str
    cases: dict[Any, "Config"] = dataclasses.field(default_factory=dict)
    # Cases that do not run: those whose data is absent, with the reason, and those [quick] drops.
    absent: dict[Any, str] = dataclasses.field(default_factory=dict)
    dropped: list[Any] = dataclasses.field(default_factory=list)
    quick: bool = False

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
    def has_teacher(self) -> bool:
        """Whether the source's true weights apply to the features."""
        raw = self.features == {"kind": "raw", "intercept": False}
        return self.source.has_teacher and raw and not self.data.fixed.get("standardize")

    @property
    def has_population(self) -> bool:
        return self.has_teacher and not self.has_classes

    @property
    def untuned(self) -> list[str]:
        """The axes whose values are reported side by side."""
        return list(
            dict.fromkeys([*[CASE] * bool(self.cases), *self.data.axes, *self.training["compare"]])
        )

    @property
    def tuned(self) -> list[str]:
        return [axis for axis in self.grid if axis not in self.untuned]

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
    if given.keys() <= _FEATURES["raw"].keys():
        given = {"kind": "raw", **given}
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
    convolutions = {
        "network.channels": network["channels"],
        **{f"data.{name}": data.get(name) for name in ("teacher_channels", "teacher_resnet")},
    }
    for key, wanted in convolutions.items():
        if wanted and not SOURCES[data["source"]].has_images:
            images = ", ".join(name for name, source in SOURCES.items() if source.has_images)
            fail(key, f"convolutions need images ({images}), not {data['source']}")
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


def read_config(given: Settings, content: str, name: str) -> Config:
    """Reads the tables of one case. `name` is its title unless it has one."""
    top = read_table(given, "", _TOP)
    grid = _read_grid(top["grid"])
    data, features = _read_data(top["data"], grid), _read_features(top["features"])
    training = read_table(top["training"], "training", _TRAINING)
    usual = ("train_loss", "test_loss") if data.fixed["test"] else ("train_loss",)
    needed = [training["select_by"], *["train_loss"] * bool(training["diverges_above"])]
    metrics = tuple(dict.fromkeys([*(training["metrics"] or usual), *needed]))
    optimizers = _read_optimizers(top["optimizers"], grid)
    axes = list(dict.fromkeys(a for part in (data, *optimizers.values()) for a in part.axes))
    for axis in grid:
        if axis not in axes:
            fail(f"grid.{axis}", "no table takes this axis: each lacks the key, or sets it itself")
    for axis in training["compare"]:
        choice(axes)(axis, "training.compare")
    figures = usual_figures(metrics, axes) if top["figures"] is None else top["figures"]
    axes += [CASE] * bool(top["cases"])
    return Config(
        name=name,
        text=content,
        title=top["title"] or name,
        description=top["description"],
        data=data,
        features=features,
        network=_read_network(top["network"], features["kind"], data.fixed),
        training={**training, "metrics": metrics},
        optimizers=optimizers,
        figures=[
            read_figure(figure, f"figures[{index}]", metrics, axes, optimizers)
            for index, figure in enumerate(figures, 1)
        ],
        claims=top["claims"],
        case_label=top["case_label"],
    )
