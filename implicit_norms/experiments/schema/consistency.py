"""Checks the tables of a config against each other."""

from implicit_norms.experiments.building import metrics as _metrics
from implicit_norms.experiments.building import preconditioners as _preconditioners
from implicit_norms.experiments.building import predictions as _predictions
from implicit_norms.experiments.building.optimizers import IN_SPAN_COORDINATES
from implicit_norms.experiments.building.predictions import is_predictable
from implicit_norms.experiments.schema.axes import Tunable
from implicit_norms.experiments.schema.config import CASE, Config
from implicit_norms.experiments.schema.keys import Settings, choice, fail, show

_MARGINS = ("margin", "max_margin_angle")
_LINEAR_METRICS = (*_MARGINS, "outside_span", "min_norm_distance", *_metrics.OWN)
_NONLINEAR = 'needs a linear problem, which features.kind = "network" is not'
_POPULATION_METRICS = ("population_risk", "excess_risk", *_predictions.NAMES)
_NO_POPULATION = "is known only for the squared loss on raw synthetic data with no intercept"
_PLAIN = "an sgd or pgd optimizer without momentum, projection or switch"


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
        if metric in _POPULATION_METRICS and not config.has_population:
            fail(key, f'{metric} {_NO_POPULATION}; the nearest is "test_loss"')
        if metric in _predictions.NAMES and not any(
            map(is_predictable, config.optimizers.values())
        ):
            fail(key, f'{metric} needs kind = "solution", or {_PLAIN}')
        if metric.startswith("exact_") and training["batch_size"]:
            fail(
                key,
                f"{metric} needs full batches; the nearest is {metric.replace('exact', 'limit')}",
            )
        if metric == "teacher_angle" and not config.has_teacher:
            fail(key, "teacher_angle needs raw synthetic data with no intercept")
        if metric == "misspecification" and config.features["kind"] != "network":
            fail(key, 'misspecification needs features.kind = "network"')


def _check_optimizer(config: Config, optimizer: Tunable, key: str) -> None:
    settings, steps = optimizer.fixed, config.training["steps"]
    for name in ("preconditioner", "fisher"):
        if settings.get(name) == "unlabeled" and not config.data.fixed["unlabeled"]:
            fail(f"{key}.{name}", 'needs unlabeled rows; set data.unlabeled, or use "training"')
    available = config.data.fixed["train" if settings.get("fisher") == "training" else "unlabeled"]
    if (settings.get("fisher_rows") or 0) > available:
        fail(f"{key}.fisher_rows", f"exceeds the {available} {settings['fisher']} rows")
    if config.features["kind"] == "network":
        if settings.get("preconditioner") or settings["kind"] in (*IN_SPAN_COORDINATES, "solution"):
            name = "preconditioner" if settings.get("preconditioner") else "kind"
            fail(f"{key}.{name}", f'{_NONLINEAR}; the nearest is kind = "natural_gradient"')
        if settings.get("radius") == "max_margin":
            fail(f"{key}.radius", f'"max_margin" {_NONLINEAR}; give a number')
    if settings.get("radius") == "max_margin" and not config.has_margin:
        fail(f"{key}.radius", '"max_margin" needs two classes and no offset; give a number')
    if (
        settings["kind"] == "solution"
        and config.training["loss"] != "squared"
        and not config.has_margin
    ):
        fail(f"{key}.kind", "the maximum margin needs no features.offset")
    if max(optimizer.axes.get("switch_at", [settings.get("switch_at") or 0])) >= steps:
        fail(f"{key}.switch_at", f"never comes; it must be below training.steps, {steps}")


def _check_preconditioner(config: Config, optimizer: Tunable, key: str) -> None:
    settings, source = optimizer.fixed, config.data.fixed["source"]
    name = settings["preconditioner"]
    kind = _preconditioners.KINDS[name]
    if kind.needs_population and not config.has_population:
        fail(f"{key}.preconditioner", f'{show(name)} {_NO_POPULATION}; the nearest is "unlabeled"')
    if name == "prior" and source != "aligned":
        fail(f"{key}.preconditioner", '"prior" needs data.source = "aligned"')
    if settings.get("damping") == "rkhs" and source != "rkhs":
        fail(f"{key}.damping", '"rkhs" needs data.source = "rkhs"; give a number')
    for metric in set(_metrics.OWN) & set(config.training["metrics"]):
        for axis in set(kind.fields) & set(optimizer.axes):
            fail(f"{key}.{axis}", f"{metric} needs one preconditioner; give one value")
    if name == "equivalent":
        leaders = [
            n for n, table in config.optimizers.items() if "equivalent_to" not in table.fixed
        ]
        choice(leaders)(settings["equivalent_to"], f"{key}.equivalent_to")
        if config.data.axes or config.training["compare"] or config.features.get("offset"):
            fail(
                f"{key}.equivalent_to",
                "needs one solution a seed: no axes in [data] or training.compare, and no offset",
            )


def check_config(config: Config) -> None:
    """Checks one case."""
    _check_training(config)
    for index, optimizer in enumerate(config.optimizers.values(), 1):
        _check_optimizer(config, optimizer, f"optimizers[{index}]")
        if optimizer.fixed.get("preconditioner"):
            _check_preconditioner(config, optimizer, f"optimizers[{index}]")
    for index, figure in enumerate(config.figures, 1):
        risk = figure.get("metric") == ("population_risk",)
        if figure.get("predicted") and not (risk and _follows_theory(config)):
            fail(
                f"figures[{index}].predicted",
                f'needs metric = "population_risk", full batches, and {_PLAIN}',
            )


def _follows_theory(config: Config) -> bool:
    plain = any(map(is_predictable, config.optimizers.values()))
    return plain and not config.training["batch_size"]


def _check_selections(config: Config, figure: Settings, key: str) -> None:
    cases = config.cases.values() or [config]
    drawn = [name for group in figure["optimizers"] for name in group] or config.optimizers
    tables = [
        table for case in cases for table in (case.data, *map(case.optimizers.__getitem__, drawn))
    ]
    for name in ("where", "each"):
        for axis, wanted in figure[name].items():
            if name == "each" and axis in (CASE, *config.data.axes):
                fail(f"{key}.each.{axis}", "only an axis of optimizers can be drawn as lines")
            known = {value for table in tables for value in table.axes.get(axis, ())}
            if axis == CASE:
                known = {*config.cases, *config.absent, *config.dropped}
            for value in set(wanted) - known:
                fail(f"{key}.{name}.{axis}", f"{show(value)} is not among {show(sorted(known))}")


def check_figures(config: Config) -> None:
    """Checks the figures against all the cases together."""
    for index, figure in enumerate(config.figures, 1):
        if figure["kind"] != "boundaries":
            _check_selections(config, figure, f"figures[{index}]")
            continue
        data = config.data.fixed
        plane = data["source"] == "relative_margin" or data.get("dimension") == 2
        if (
            not (plane and config.has_classes and config.features["kind"] == "raw")
            or config.untuned
        ):
            fail(
                f"figures[{index}].kind",
                "boundaries need two classes, two raw features, and no cases or axes of data",
            )
