"""Reads the tables of a config."""

import dataclasses

from implicit_norms.experiments.building.networks import BY_QUADRATURE, Architecture
from implicit_norms.experiments.building.optimizers.assembly import optimizer_axes, read_optimizer
from implicit_norms.experiments.building.optimizers.base import (
    OptimizerKeys,
)
from implicit_norms.experiments.building.sampling import DataSource
from implicit_norms.experiments.building.sources import SOURCES, data_axes, read_data
from implicit_norms.experiments.schema.errors import (
    fail,
    require_among,
    show,
    shown_key,
    suggest,
)
from implicit_norms.experiments.schema.figures import (
    FigureKeys,
    read_figure,
    usual_figures,
)
from implicit_norms.experiments.schema.keys import (
    read_selector,
)
from implicit_norms.experiments.schema.tables import (
    CASE,
    FEATURES,
    EmpiricalFeatures,
    Features,
    RawFeatures,
    Top,
    Training,
)
from implicit_norms.experiments.schema.values import (
    CaseName,
    Toml,
)


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked config, with every default filled in. With `cases`, its tables are the first's."""

    name: str
    text: str
    title: str
    description: str
    data: DataSource
    features: Features
    network: Architecture | None
    training: Training
    optimizers: dict[str, OptimizerKeys]
    figures: list[FigureKeys]
    claims: list[Toml]
    case_label: str
    cases: dict[CaseName, "Config"] = dataclasses.field(default_factory=dict)
    # Cases that do not run: those whose data is absent, with the reason, and those [quick] drops.
    absent: dict[CaseName, str] = dataclasses.field(default_factory=dict)
    dropped: list[CaseName] = dataclasses.field(default_factory=list)
    quick: bool = False

    @property
    def has_intercept(self) -> bool:
        return isinstance(self.features, RawFeatures) and self.features.intercept

    @property
    def has_offset(self) -> bool:
        return isinstance(self.features, EmpiricalFeatures) and self.features.offset

    @property
    def has_classes(self) -> bool:
        labelled = self.data.has_classes and not self.data.teacher
        return labelled or self.training.signed or self.training.softmax

    @property
    def has_margin(self) -> bool:
        return self.has_classes and not self.has_offset

    @property
    def has_teacher(self) -> bool:
        """Whether the source's true weights apply to the features."""
        raw = self.features.kind == "raw" and not self.has_intercept
        scaled = getattr(self.data, "standardize", False)
        return self.data.has_teacher and raw and not scaled and not self.training.softmax

    @property
    def has_population(self) -> bool:
        return self.has_teacher and not self.has_classes and self.training.loss == "squared"

    @property
    def untuned(self) -> list[str]:
        """The axes whose values are reported side by side."""
        cases = [CASE] if self.cases else []
        return list(dict.fromkeys([*cases, *self.data.axes, *self.training.compare]))

    @property
    def tuned(self) -> list[str]:
        return [axis for axis in self.grid if axis not in self.untuned]

    @property
    def grid(self) -> dict[str, list[float] | dict[str, list[float]]]:
        """The `grid` argument of `sweep`."""
        owners: dict[str, dict[str, list[float]]] = {}
        for name, table in (("", self.data), *self.optimizers.items()):
            for axis, values in table.axes.items():
                owners.setdefault(axis, {})[name] = list(values)
        return {
            axis: next(iter(lists.values())) if len(set(map(tuple, lists.values()))) == 1 else lists
            for axis, lists in owners.items()
        }


def _check_grid(top: Top) -> None:
    """Checks the names of the axes. Each table that takes one checks its values."""
    names = dict.fromkeys([*optimizer_axes(top.optimizers), *data_axes()])
    for name in top.grid:
        if name not in names:
            fail(f"grid.{shown_key(name)}", f"unknown axis; {suggest(name, names)}")


def _read_features(given: Toml) -> Features:
    if given.keys() <= {"intercept"}:
        given = {"kind": "raw", **given}
    return FEATURES[read_selector(given, "features", "kind", FEATURES, ())].read(given, "features")


def _read_network(given: Toml | None, kind: str, data: DataSource) -> Architecture | None:
    if kind == "raw":
        if data.teacher:
            fail("data.teacher", 'needs a student network; set features.kind = "network"')
        if given is not None:
            fail("network", 'has no effect on raw features; set features.kind = "empirical_ntk"')
        return None
    if given is None:
        fail("network", f"missing; features.kind = {show(kind)} needs a [network] table")
    network = Architecture.read(given, "network")
    for name in ("kernel_size", "pooling"):
        if name in given and not network.channels:
            fail(f"network.{name}", "has no effect unless channels is set too")
    convolutions = {
        "network.channels": network.channels,
        **{f"data.{n}": getattr(data, n, None) for n in ("teacher_channels", "teacher_resnet")},
    }
    for key, wanted in convolutions.items():
        if wanted and not data.has_images:
            images = ", ".join(name for name, source in SOURCES.items() if source.has_images)
            fail(key, f"convolutions need images ({images}), not {data.source}")
    by_quadrature = network.activation in BY_QUADRATURE
    if kind == "analytic_ntk" and by_quadrature and network.pooling == "average":
        fail(
            "network.activation",
            f"the analytic kernel of {network.activation} is too large to integrate under "
            'pooling; the nearest with a closed form is "erf"',
        )
    return network


def _read_optimizers(given: list[Toml], grid: Toml, steps: int) -> dict[str, OptimizerKeys]:
    if not given:
        fail("optimizers", "the list is empty; add an [[optimizers]] table")
    optimizers: dict[str, OptimizerKeys] = {}
    for index, entry in enumerate(given, 1):
        optimizer = read_optimizer(entry, f"optimizers[{index}]", grid, steps)
        name = optimizer.name
        if name in optimizers:
            fail(f"optimizers[{index}].name", f"{show(name)} is taken; give each its own name")
        optimizers[name] = optimizer
    return optimizers


def read_config(given: Toml, content: str, name: str) -> Config:
    """Returns the tables of one case. `name` is its title unless it has one."""
    top = Top.read(given, "")
    _check_grid(top)
    grid, training = top.grid, Training.read(top.training, "training")
    data, features = read_data(top.data, grid, training.softmax), _read_features(top.features)
    usual = ("train_loss", "test_loss") if data.test else ("train_loss",)
    watches_loss = training.diverges_above or training.stop_at_loss
    needed = [training.select_by, "train_loss"] if watches_loss else [training.select_by]
    metrics = tuple(dict.fromkeys([*(training.metrics or usual), *needed]))
    optimizers = _read_optimizers(top.optimizers, grid, training.steps)
    axes = list(dict.fromkeys(a for part in (data, *optimizers.values()) for a in part.axes))
    for axis in grid:
        if axis not in axes:
            fail(f"grid.{axis}", "no table takes this axis: each lacks the key, or sets it itself")
    for axis in training.compare:
        require_among(axis, axes, "training.compare")
    figures = usual_figures(metrics, axes) if top.figures is None else top.figures
    if top.cases:
        axes.append(CASE)
    return Config(
        name=name,
        text=content,
        title=top.title or name,
        description=top.description,
        data=data,
        features=features,
        network=_read_network(top.network, features.kind, data),
        training=training.at(metrics=metrics),
        optimizers=optimizers,
        figures=[
            read_figure(figure, f"figures[{index}]", metrics, axes, optimizers)
            for index, figure in enumerate(figures, 1)
        ],
        claims=top.claims,
        case_label=top.case_label,
    )
