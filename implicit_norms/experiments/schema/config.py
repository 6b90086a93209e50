"""Reads the tables of one case into a `Config`.

The keys of the top level, [features] and [training] are declared here. The tables are read in the
order in which they depend on each other: [training] decides how [data] encodes its classes, the
data decide the default metrics, and the metrics and axes decide the default figures.

[grid] is no table of its own. Each of its axes is offered to every other table, which takes it if
it has a tunable key of that name and does not set it. `Config.grid` gathers the axes again.
"""

import dataclasses
import functools
from typing import Annotated

from implicit_norms.experiments.building.assembly import optimizer_axes, read_optimizer
from implicit_norms.experiments.building.metrics import MetricName, is_share
from implicit_norms.experiments.building.networks import BY_QUADRATURE, Architecture
from implicit_norms.experiments.building.optimizers import OptimizerKeys
from implicit_norms.experiments.building.sampling import DataSource
from implicit_norms.experiments.building.sources import SOURCES, data_axes, read_data
from implicit_norms.experiments.schema.figure_keys import (
    FigureKeys,
    is_predicted,
    read_figure,
    usual_figures,
)
from implicit_norms.experiments.schema.keys import (
    AboveOne,
    Boolean,
    CaseName,
    Count,
    Keys,
    Number,
    Positive,
    Several,
    Subtable,
    Subtables,
    Text,
    Toml,
    Whole,
    at_least,
    at_most,
    by_type,
    choice,
    fail,
    read_selector,
    require_among,
    show,
    shown_key,
    suggest,
)
from implicit_norms.experiments.schema.search import Prune, read_trials
from implicit_norms.losses.named import LOSSES
from implicit_norms.sweeps.plan.grid import TRIAL
from implicit_norms.sweeps.search import Halving

CASE = "case"
_count_or_list = functools.partial(by_type, list, Several[Whole])


class Top(Keys):
    """The top level of the file.

    Its tables stay unread here, since their keys depend on their `kind`.

    Keys:
        title, description: for the report.
        data, features, network, training, trials: the tables below.
        grid: shared axes. Each applies to every table that accepts that key and does not set it.
        optimizers, figures, claims: lists of the tables below. Without figures, you get the curves
            of each metric and one sensitivity figure.
        cases: variants of the config, each with a `name` and the keys that it replaces.
        case_label: what the cases' names are, if they are numbers.
        quick: the keys that `--quick` replaces, after a case's own. `quick.cases` lists the cases
            to keep.
    """

    title: Text | None = None
    description: Text = ""
    data: Subtable
    features: Subtable = {}
    network: Subtable | None = None
    training: Subtable
    grid: Subtable = {}
    trials: Subtable | None = None
    optimizers: Subtables
    figures: Subtables | None = None
    claims: Subtables = []
    cases: Subtables = []
    case_label: Text = CASE
    quick: Subtable | None = None


class Features(Keys):
    """The model: a linear one, a network, or a linear one on a network's NTK features.

    Keys:
        kind: `raw`, the default, or `empirical_ntk`, which are below. `analytic_ntk` is linear in
            features of the infinite-width NTK, where widths play no part. `network` trains the
            network itself. All but `raw` need `[network]`.
    """

    kind: Text


class RawFeatures(Features):
    """Linear in the inputs.

    Keys:
        intercept: adds a column of ones.
    """

    intercept: Boolean = False


class EmpiricalFeatures(Features):
    """Linear in the Jacobian of a network that each seed draws.

    Keys:
        offset: adds the network's initial outputs.
    """

    offset: Boolean = False


# Only the kinds with keys of their own need a subclass. `building.problem` goes by the name.
FEATURES: dict[str, type[Features]] = {
    "raw": RawFeatures,
    "empirical_ntk": EmpiricalFeatures,
    "analytic_ntk": Features,
    "network": Features,
}


class Training(Keys):
    """How the runs are trained, recorded and tuned. Most keys are arguments of `sweep`.

    Keys:
        loss: `squared`, `logistic`, `exponential` or `squared_hinge`, which merge any classes into
            two; or `softmax`, which keeps them all. A synthetic source has two, by the sign of its
            targets. Softmax rules out teachers, `features.offset`, `solution` and its metrics,
            `equivalent`, `"max_margin"` and figures of boundaries.
        steps: the number of updates.
        start: the starting value of every weight of a linear model.
        batch_size: by default, the full batch.
        seeds: a count of up to a million, or a list.
        metrics: by default `train_loss` and `test_loss`.
        record, spacing: when to record the metrics: a count, spaced `log` or `linear`; or a list of
            steps.
        select_by: the measured metric that tunes the axes, as in `select_best`. The largest
            accuracy, margin or optimality wins, and otherwise the smallest value. Choosing by a
            test metric makes that metric too good.
        diverges_above: a run whose recorded training loss exceeds this many times its first counts
            as diverged, even if it recovers.
        stop_at_loss: each run stays at the first point whose training loss is at most this, so that
            optimizers are compared at one loss. A run that does not get there counts as diverged.
            Full batches only.
        compare: axes of optimizers to report side by side, and not to tune.
        route: `general` turns the sweep's shortcuts off.
        float64: computes in float64. A TPU has none, so there the config runs on the CPU, with a
            warning.
        keep_state: stores the optimizer states, so that you can raise `steps` later.
        prune: a table that stops the worst grid points and trials early; `{}` takes its defaults.
            It cannot go with an optimizer's axis in `compare`.
    """

    loss: Annotated[str, choice(LOSSES)] = "squared"
    steps: Count
    start: Number = 0.0
    batch_size: Count | None = None
    seeds: Annotated[int | tuple[int, ...], _count_or_list(Annotated[Count, at_most(10**6)])] = 10
    metrics: Several[MetricName] = ()
    record: Annotated[int | tuple[int, ...], _count_or_list(Annotated[int, at_least(3)])] = 50
    spacing: Annotated[str, choice(("log", "linear"))] = "log"
    select_by: MetricName = "train_loss"
    diverges_above: AboveOne | None = None
    stop_at_loss: Positive | None = None
    compare: Several[Text] = ()
    route: Annotated[str, choice(("auto", "general"))] = "auto"
    float64: Boolean = False
    keep_state: Boolean = False
    prune: Prune | None = None

    @property
    def halving(self) -> Halving | None:
        """The `prune` of `sweep`."""
        return None if self.prune is None else self.prune.rule(self.select_by)

    @property
    def signed(self) -> bool:
        """Whether the loss takes two classes as -1 and +1."""
        return LOSSES[self.loss].signed_labels

    @property
    def softmax(self) -> bool:
        """Whether the loss takes one-hot targets, as softmax does."""
        return LOSSES[self.loss].targets == "classes"


@dataclasses.dataclass(frozen=True)
class Config:
    """A checked config, with every default filled in.

    With [[cases]], its own tables are those of the first case. They serve for all that the cases
    must share, such as the metrics and the optimizers' names.

    Attributes:
        name, text: the file's stem and its content, which the result and the report keep.
        claims: as they were written. `claims.verdicts` reads them.
        case_label: what figures and tables call the dimension `case`.
        columns: the axes of optimizers that come from [trials].
        cases: a whole `Config` for each case that runs.
        absent: the cases whose data are missing, each with the reason.
        dropped: the cases that [quick] leaves out.
    """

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
    columns: tuple[str, ...]
    cases: dict[CaseName, "Config"] = dataclasses.field(default_factory=dict)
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
        """Whether accuracy is defined. A teacher replaces a source's classes by numbers."""
        labelled = self.data.has_classes and not self.data.teacher
        return labelled or self.training.signed or self.training.softmax

    @property
    def has_margin(self) -> bool:
        """Whether a margin is defined: an offset would move the boundary off the origin."""
        return self.has_classes and not self.has_offset

    @property
    def has_teacher(self) -> bool:
        """Whether the source's true weights apply to the features."""
        raw = self.features.kind == "raw" and not self.has_intercept
        scaled = getattr(self.data, "standardize", False)
        return self.data.has_teacher and raw and not scaled and not self.training.softmax

    @property
    def has_population(self) -> bool:
        """Whether the population risk is known in closed form."""
        return self.has_teacher and not self.has_classes and self.training.loss == "squared"

    @property
    def draws_weights(self) -> bool:
        return any(figure.kind == "boundaries" for figure in self.figures)

    @property
    def profiled(self) -> list[str]:
        """The metrics that come from a network's profile, after its run."""
        is_network = self.features.kind == "network"
        return [name for name in self.training.metrics if is_network and is_share(name)]

    @property
    def draws_predictions(self) -> bool:
        return any(map(is_predicted, self.figures))

    @property
    def untuned(self) -> list[str]:
        """The axes whose values are reported side by side."""
        cases = [CASE] if self.cases else []
        return list(dict.fromkeys([*cases, *self.data.axes, *self.training.compare]))

    @property
    def tuned(self) -> list[str]:
        """The dimensions along which `select_best` chooses."""
        axes = [axis for axis in self.grid if axis not in self.untuned]
        return [*axes, TRIAL] if self.columns else axes

    def dimensions(self, optimizer: str) -> set[str]:
        """Those along which an optimizer changes. Along any other, its runs are only repeated."""
        return {TRIAL if axis in self.columns else axis for axis in self.optimizers[optimizer].axes}

    @property
    def trials(self) -> dict[str, list[float]]:
        """The `trials` of `sweep`: each column that one of the optimizers takes."""
        axes = {a: values for table in self.optimizers.values() for a, values in table.axes.items()}
        return {name: list(axes[name]) for name in self.columns if name in axes}

    @property
    def grid(self) -> dict[str, list[float] | dict[str, list[float]]]:
        """The `grid` of `sweep`: for each axis one list, or one for each table if they differ."""
        owners: dict[str, dict[str, list[float]]] = {}
        for name, table in (("", self.data), *self.optimizers.items()):
            for axis, values in table.axes.items():
                owners.setdefault(axis, {})[name] = list(values)
        return {
            axis: next(iter(lists.values())) if len(set(map(tuple, lists.values()))) == 1 else lists
            for axis, lists in owners.items()
            if axis not in self.columns
        }


def _read_features(given: Toml) -> Features:
    if given.keys() <= {"intercept"}:
        given = {"kind": "raw", **given}
    return FEATURES[read_selector(given, "features", "kind", FEATURES, ())].read(given, "features")


def _read_network(given: Toml | None, kind: str, data: DataSource) -> Architecture | None:
    """Returns the [network] table, which must be there exactly if the features need one."""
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


def _read_columns(top: Top) -> Toml:
    """Returns the columns of [trials]. No name may be both a column and an axis."""
    if top.trials is None:
        return {}
    # Keys of [data] are no columns: the best trial would only be the easiest problem.
    columns = read_trials(top.trials, optimizer_axes(top.optimizers))
    optimizers = {f"optimizers[{index}]": table for index, table in enumerate(top.optimizers, 1)}
    for key, table in {"grid": top.grid, **optimizers}.items():
        for name in columns:
            if isinstance(table.get(name), list | dict):
                fail(f"{key}.{name}", "is a column of [trials] too; keep one of them")
    return columns


def read_config(given: Toml, content: str, name: str) -> Config:
    """Returns the tables of one case. `name` is its title unless it has one.

    The metrics are completed with those that the config itself reads: the ones that tune and prune,
    and the training loss if it decides which runs diverged.
    """
    top = Top.read(given, "")
    # Only the names are checked here. Each table that takes an axis checks its values.
    tunable = dict.fromkeys([*optimizer_axes(top.optimizers), *data_axes()])
    for axis in top.grid:
        if axis not in tunable:
            fail(f"grid.{shown_key(axis)}", f"unknown axis; {suggest(axis, tunable)}")
    grid, training = top.grid, Training.read(top.training, "training")
    data, features = read_data(top.data, grid, training.softmax), _read_features(top.features)
    usual = ("train_loss", "test_loss") if data.test else ("train_loss",)
    watches_loss = training.diverges_above or training.stop_at_loss
    needed = [training.select_by, "train_loss"] if watches_loss else [training.select_by]
    needed += [training.prune.by] if training.prune and training.prune.by else []
    metrics = tuple(dict.fromkeys([*(training.metrics or usual), *needed]))
    columns = _read_columns(top)
    optimizers = _read_optimizers(top.optimizers, grid | columns, training.steps)
    axes = list(dict.fromkeys(a for part in (data, *optimizers.values()) for a in part.axes))
    for axis in grid | columns:
        if axis not in axes:
            key = f"trials.{axis}" if axis in columns else f"grid.{axis}"
            fail(key, "no table takes this axis: each lacks the key, or sets it itself")
    for axis in training.compare:
        require_among(axis, [axis for axis in axes if axis not in columns], "training.compare")
    figures = (
        usual_figures(metrics, axes, features.kind == "network")
        if top.figures is None
        else top.figures
    )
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
        columns=tuple(columns),
    )
