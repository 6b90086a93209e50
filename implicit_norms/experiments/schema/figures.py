"""The keys of a [[figures]] table."""

from collections.abc import Collection

from implicit_norms.experiments.building.metrics import norm_in
from implicit_norms.experiments.schema.errors import fail, require_among, show, shown_key, suggest
from implicit_norms.experiments.schema.keys import Keys, read_selector
from implicit_norms.experiments.schema.tables import MetricName
from implicit_norms.experiments.schema.values import (
    Boolean,
    CaseName,
    Number,
    OneOrSeveral,
    Several,
    Text,
    Toml,
)


class FigureKeys(Keys):
    """On its own, a figure of decision boundaries."""

    kind: Text
    title: Text | None = None


class Profile(FigureKeys):
    """Each optimizer's share of the optimum in several norms, and other metrics beside them."""

    metric: OneOrSeveral[MetricName]


class Panels(FigureKeys):
    """A figure of metrics."""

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
    predicted: Boolean = False


class Sensitivity(Panels):
    axis: Text


_KINDS: dict[str, type[FigureKeys]] = {
    "curves": Curves,
    "sensitivity": Sensitivity,
    "profile": Profile,
    "boundaries": FigureKeys,
}


def is_predicted(figure: FigureKeys) -> bool:
    return isinstance(figure, Curves) and figure.predicted


def usual_figures(metrics: Collection[str], axes: list[str]) -> list[Toml]:
    figures = [{"kind": "curves", "metric": metric} for metric in metrics]
    if axes:
        metric = "test_loss" if "test_loss" in metrics else next(iter(metrics))
        figures.append({"kind": "sensitivity", "metric": metric})
    return figures


def _check_names(
    figure: Panels, key: str, metrics: Collection[str], axes: list[str], optimizers: Collection[str]
) -> None:
    for name, chosen in (("optimizers", figure.drawn), ("tuned", figure.tuned)):
        for optimizer in chosen:
            require_among(optimizer, optimizers, f"{key}.{name}")
    for name, known in (("where", axes), ("each", axes), ("limits", metrics)):
        for word in getattr(figure, name).keys() - set(known):
            fail(f"{key}.{name}.{shown_key(word)}", f"unknown key; {suggest(word, known)}")
    if figure.against:
        require_among(figure.against, axes, f"{key}.axis")


def read_figure(
    given: Toml, key: str, metrics: Collection[str], axes: list[str], optimizers: Collection[str]
) -> FigureKeys:
    kind = read_selector(given, key, "kind", _KINDS, Panels.model_fields)
    if kind == "sensitivity":
        if not axes:
            fail(f"{key}.kind", "a sensitivity figure needs an axis; add one to [grid]")
        given = {"axis": "learning_rate" if "learning_rate" in axes else axes[0], **given}
    figure = _KINDS[kind].read(given, key)
    for name in ("metric", "overlay"):
        for metric in set(getattr(figure, name, ())) - set(metrics):
            fail(f"{key}.{name}", f"{show(metric)} is not recorded; add it to training.metrics")
    if isinstance(figure, Profile) and not any(map(norm_in, figure.metric)):
        fail(f"{key}.metric", 'a profile needs a share of an optimum, such as "l2_optimality"')
    if not isinstance(figure, Panels):
        return figure
    _check_names(figure, key, metrics, axes, optimizers)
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
