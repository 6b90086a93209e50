"""The keys of [[figures]], and the figures of a config that lists none.

A figure is checked against the metrics, axes and optimizers when the config is read, so that a
misspelt name is refused before any run. `experiments/figures.py` draws it.
"""

from collections.abc import Collection

from implicit_norms.experiments.building.metrics import MetricName, is_by_layer, is_share, norm_in
from implicit_norms.experiments.schema.keys import (
    Boolean,
    CaseName,
    Keys,
    Number,
    OneOrSeveral,
    Several,
    Text,
    Toml,
    fail,
    read_selector,
    require_among,
    show,
    shown_key,
    suggest,
)


class FigureKeys(Keys):
    """The first seed's classifiers, for data in the plane.

    Keys:
        kind: one of those below.
        title: a heading.
    """

    kind: Text
    title: Text | None = None


class Profile(FigureKeys):
    """Each optimizer's share of the optimum in several norms, and other metrics beside them.

    Keys:
        metric: a recorded metric, or a list of them.
    """

    metric: OneOrSeveral[MetricName]


class Layers(FigureKeys):
    """Metrics of each layer against the step, with a panel for each optimizer.

    Keys:
        metric: a recorded metric, or a list of them.
    """

    metric: OneOrSeveral[MetricName]


class Panels(FigureKeys):
    """A figure with a panel for each metric, and for each point of the axes that are not tuned.

    Keys:
        metric: a recorded metric, or a list of them.
        overlay: for each metric, another to draw as circles.
        optimizers: those to draw. An inner list shares a colour: `[["adam", "adam + span"],
            "sgd"]`.
        where: for an axis, the values to keep.
        each, tuned: for an axis, values that each get a line in place of the best one; and the
            optimizers for which that axis is still tuned.
        log, linear: the metrics to draw on that scale.
        limits: for a metric, the range to show, as `[lowest, highest]`.
    """

    metric: OneOrSeveral[MetricName]
    overlay: OneOrSeveral[MetricName] = ()
    optimizers: Several[OneOrSeveral[Text]] = ()
    where: dict[str, OneOrSeveral[CaseName]] = {}
    each: dict[str, Several[Number]] = {}
    tuned: Several[Text] = ()
    log: OneOrSeveral[MetricName] = ()
    linear: OneOrSeveral[MetricName] = ()
    limits: dict[str, Several[Number]] = {}

    @property
    def drawn(self) -> list[str]:
        return [name for group in self.optimizers for name in group]

    @property
    def against(self) -> str | None:
        """The grid axis along the bottom, or None for the steps."""
        return self.axis if isinstance(self, Sensitivity) else None


class Curves(Panels):
    """Metrics against the step: medians over seeds, in their interquartile bands.

    Keys:
        predicted: marks the `population_risk` that `theory` expects of each full-batch `sgd` or
            `pgd` without momentum, schedule, weight decay, projection or switch. It averages over
            the label noise, and takes misspecification for more noise.
    """

    predicted: Boolean = False


class Sensitivity(Panels):
    """The final values of metrics against one axis, with the other axes tuned.

    Keys:
        axis: a grid axis, a column of the trials, or `case`. If left out, it is `learning_rate` or
            else the first axis. For the metric `select_by`, the line is the score that tunes.
    """

    axis: Text


FIGURES: dict[str, type[FigureKeys]] = {
    "curves": Curves,
    "sensitivity": Sensitivity,
    "profile": Profile,
    "layers": Layers,
    "boundaries": FigureKeys,
}


def is_predicted(figure: FigureKeys) -> bool:
    return isinstance(figure, Curves) and figure.predicted


def usual_figures(metrics: Collection[str], axes: list[str], is_network: bool) -> list[Toml]:
    """The figures of a config that lists none, as the tables that a user would write."""
    final = [metric for metric in metrics if is_network and is_share(metric)]
    figures: list[Toml] = [
        {"kind": "layers" if is_by_layer(m) else "curves", "metric": m}
        for m in metrics
        if m not in final
    ]
    if any(map(norm_in, final)):
        figures.append({"kind": "profile", "metric": final})
    if axes:
        metric = "test_loss" if "test_loss" in metrics else min(metrics, key=is_by_layer)
        figures.append({"kind": "sensitivity", "metric": metric})
    return figures


def read_figure(
    given: Toml, key: str, metrics: Collection[str], axes: list[str], optimizers: Collection[str]
) -> FigureKeys:
    """Returns one [[figures]] table, checked against the names that the config defines."""
    kind = read_selector(given, key, "kind", FIGURES, Panels.model_fields)
    if kind == "sensitivity":
        if not axes:
            fail(f"{key}.kind", "a sensitivity figure needs an axis; add one to [grid]")
        given = {"axis": "learning_rate" if "learning_rate" in axes else axes[0], **given}
    figure = FIGURES[kind].read(given, key)
    for name in ("metric", "overlay"):
        for metric in set(getattr(figure, name, ())) - set(metrics):
            fail(f"{key}.{name}", f"{show(metric)} is not recorded; add it to training.metrics")
        for metric in getattr(figure, name, ()):
            if is_by_layer(metric) and not isinstance(figure, Layers):
                fail(f"{key}.{name}", f'{metric} has a value for each layer; use kind = "layers"')
            if isinstance(figure, Layers) and not is_by_layer(metric):
                fail(f"{key}.{name}", f'{metric} has no layers, as "spectral_by_layer" has')
    if isinstance(figure, Profile) and not any(map(norm_in, figure.metric)):
        fail(f"{key}.metric", 'a profile needs a share of an optimum, such as "l2_optimality"')
    if not isinstance(figure, Panels):
        return figure
    for name, chosen in (("optimizers", figure.drawn), ("tuned", figure.tuned)):
        for optimizer in chosen:
            require_among(optimizer, optimizers, f"{key}.{name}")
    for name, known in (("where", axes), ("each", axes), ("limits", metrics)):
        for word in getattr(figure, name).keys() - set(known):
            fail(f"{key}.{name}.{shown_key(word)}", f"unknown key; {suggest(word, known)}")
    if figure.against:
        require_among(figure.against, axes, f"{key}.axis")
    for metric, ends in figure.limits.items():
        if len(ends) != 2 or ends[0] > ends[1]:
            fail(f"{key}.limits.{metric}", f"expected [lowest, highest], got {show(ends)}")
    if len(figure.overlay) not in (0, len(figure.metric)):
        fail(f"{key}.overlay", "needs one entry for each metric of the figure")
    if len(figure.each) > 1 or set(figure.each) & {figure.against, *figure.where}:
        fail(f"{key}.each", "takes one axis, which neither axis nor where may name")
    if len(set(figure.drawn)) < len(figure.drawn):
        fail(f"{key}.optimizers", "lists an optimizer twice")
    return figure
