"""Checks the tables of a config against each other.

Each table is valid on its own by now. What is refused here would otherwise fail deep inside a
trace, or worse, run and mean something else. The code in `building/` relies on these checks, and
only asserts what they have shown, such as that a problem is linear.

An error blames the key that is most likely to be changed, and names the nearest thing that would
work. The first error ends the reading, so the order of the checks is the order of the advice.
"""

from implicit_norms.experiments.building import metrics, predictions
from implicit_norms.experiments.building.assembly import BallKeys
from implicit_norms.experiments.building.geometry import (
    PRECONDITIONERS,
    Equivalent,
    FromPopulation,
    PotentialKeys,
    PreconditionerKeys,
)
from implicit_norms.experiments.building.optimizers import NaturalGradient, OptimizerKeys, Solution
from implicit_norms.experiments.building.predictions import is_predictable
from implicit_norms.experiments.schema.config import CASE, Config
from implicit_norms.experiments.schema.figure_keys import Panels, is_predicted
from implicit_norms.experiments.schema.keys import Keys, fail, require_among, show
from implicit_norms.experiments.schema.search import Prune

_MARGINS = ("margin", "max_margin_angle")
_LINEAR_METRICS = (*_MARGINS, "outside_span", "min_norm_distance", *metrics.OWN)
_NONLINEAR = 'needs a linear problem, which features.kind = "network" is not'
_POPULATION_METRICS = ("population_risk", "excess_risk", *predictions.NAMES)
_NO_POPULATION = "is known only for the squared loss on raw synthetic data with no intercept"
_PLAIN = "an sgd or pgd optimizer without momentum, schedule, weight decay, projection or switch"


def _check_training(config: Config) -> None:
    """Checks [training], and above all that each metric is defined for this problem."""
    training, data = config.training, config.data
    if training.softmax and config.has_offset:
        fail("features.offset", "has one output, and softmax needs several")
    if (training.batch_size or 0) > data.train:
        fail("training.batch_size", f"exceeds data.train, which is {data.train}")
    if training.stop_at_loss and (training.batch_size or data.train) < data.train:
        fail("training.stop_at_loss", "needs full batches, since a step sees only its batch's loss")
    if getattr(data, "teacher_damping", None) and config.network and config.network.channels:
        fail("data.teacher_damping", "needs a network without convolutions")
    if isinstance(training.record, tuple) and max(training.record) > training.steps:
        fail("training.record", f"lists a step beyond training.steps, {training.steps}")
    if training.select_by in predictions.NAMES:
        fail("training.select_by", 'is predicted, not recorded; the nearest is "excess_risk"')
    for metric in training.metrics:
        key = "training.select_by" if metric == training.select_by else "training.metrics"
        if training.prune and metric == training.prune.by:
            key = "training.prune.by"
        split = "test" if metric == "function_distance" else metric.partition("_")[0]
        if split in ("validation", "test") and not data.sizes[split]:
            fail(key, f"{metric} needs {split} rows; set data.{split} above 0")
        if metric.endswith("_accuracy") and not config.has_classes:
            fail(key, f"{metric} needs two classes; use a classification loss or source")
        if metric in _LINEAR_METRICS and config.features.kind == "network":
            fail(key, f"{metric} {_NONLINEAR}")
        if metric in config.profiled and key != "training.metrics":
            fail(key, f"a network's {metric} is found after the runs, so it cannot choose them")
        if metric.endswith(metrics.UPPER) and metric not in config.profiled:
            fail(key, f'{metric} needs features.kind = "network"; a linear model\'s share is exact')
        if metrics.is_by_layer(metric) and key != "training.metrics":
            fail(key, f"{metric} has a value for each layer, and this needs one for each run")
        if metrics.is_by_layer(metric) and config.features.kind != "network":
            fail(key, f'{metric} needs features.kind = "network"')
        if metrics.norm_in(metric) and training.signed and config.has_offset:
            fail(key, f"{metric} compares margins, which needs no features.offset")
        if metric in _MARGINS and not config.has_margin:
            fail(key, f"{metric} needs two classes, and no features.offset")
        if metric in _POPULATION_METRICS and not config.has_population:
            fail(key, f'{metric} {_NO_POPULATION}; the nearest is "test_loss"')
        if metric.startswith("exact_") and training.stop_at_loss:
            fail(key, f"{metric} follows the whole path, so it needs no training.stop_at_loss")
        if metric in predictions.NAMES and not any(map(is_predictable, config.optimizers.values())):
            fail(key, f'{metric} needs kind = "solution", or {_PLAIN}')
        if metric.startswith("exact_") and training.batch_size:
            nearest = metric.replace("exact", "limit")
            fail(key, f"{metric} needs full batches; the nearest is {nearest}")
        if metric in metrics.OWN:
            _require_limit(config, key, metric)
        if metric == "teacher_angle" and not config.has_teacher:
            fail(key, "teacher_angle needs raw synthetic data with no intercept")
        if metric == "misspecification" and config.features.kind != "network":
            fail(key, 'misspecification needs features.kind = "network"')


def _check_prune(config: Config, prune: Prune) -> None:
    """Checks that there is a contest, and that it stops no run which the report must show.

    An axis of [data] is safe, since `halving` holds a contest for each of its values. It knows
    nothing of `training.compare`, and would let those values compete.
    """
    training = config.training
    if prune.by in predictions.NAMES:
        fail("training.prune.by", 'is predicted, not recorded; the nearest is "excess_risk"')
    if (prune.first_step or 0) >= training.steps:
        fail("training.prune.first_step", f"must be below training.steps, {training.steps}")
    if set(training.compare) - set(config.data.axes):
        fail("training.prune", "would stop the values that training.compare shows side by side")
    if not config.tuned:
        fail("training.prune", "has nothing to choose between; add [trials], or an axis to [grid]")


def _check_start(config: Config) -> None:
    """Refuses a start other than zero for all that is derived from a start at zero."""
    if config.features.kind == "network":
        fail("training.start", _NONLINEAR)
    tables = config.optimizers.values()
    if set(predictions.NAMES) & set(config.training.metrics) or config.draws_predictions:
        fail("training.start", "must be 0 for predicted risks")
    if any(isinstance(table, Equivalent) for table in tables):
        fail("training.start", 'must be 0 for "equivalent"')
    if any(getattr(table, "radius", None) == "max_margin" for table in tables):
        fail("training.start", 'must be 0 for "max_margin"')


def _check_standard_network(config: Config) -> None:
    """Refuses all that works out a kernel from the NTK parameterisation's scales."""
    if config.features.kind == "analytic_ntk":
        fail("network.parameterization", 'must be "ntk" for "analytic_ntk"')
    if any(getattr(table, "by_kernel", False) for table in config.optimizers.values()):
        fail("network.parameterization", 'must be "ntk" for by_kernel')
    if getattr(config.data, "teacher_damping", None):
        fail("network.parameterization", 'must be "ntk" for data.teacher_damping')


def _check_potential(config: Config, optimizer: PotentialKeys, key: str) -> None:
    """Checks an optimizer that has a potential, and the metrics that compare with its solution."""
    training = config.training
    if getattr(optimizer, "potential", None) == "entropy" and training.start <= 0:
        fail(f"{key}.potential", '"entropy" needs positive weights; set training.start above 0')
    distances = [metric for metric in training.metrics if metric in metrics.OWN]
    if (distances or isinstance(optimizer, Solution)) and training.loss != "squared":
        fail(key, f"the solution for a potential needs the squared loss, not {training.loss}")
    for metric in distances:
        for axis in {"beta", "initial_scale"} & set(optimizer.axes):
            fail(f"{key}.{axis}", f"{metric} needs one potential; give one value")


def _require_limit(config: Config, key: str, what: str) -> None:
    """For what needs the point at which PGD ends."""
    training = config.training
    if training.loss != "squared" and not training.signed:
        fail(key, f"{what} needs the squared loss or one of two classes, not {training.loss}")


def _check_optimizer(config: Config, optimizer: OptimizerKeys, key: str) -> None:
    """Checks that the problem has the rows and the structure which an optimizer needs."""
    data, steps = config.data, config.training.steps
    for name in ("preconditioner", "fisher"):
        if getattr(optimizer, name, None) == "unlabeled" and not data.unlabeled:
            fail(f"{key}.{name}", 'needs unlabeled rows; set data.unlabeled, or use "training"')
    if isinstance(optimizer, NaturalGradient):
        available = data.train if optimizer.fisher == "training" else data.unlabeled
        if (optimizer.fisher_rows or 0) > available:
            fail(f"{key}.fisher_rows", f"exceeds the {available} {optimizer.fisher} rows")
        dense = config.features.kind == "network" and config.network and not config.network.channels
        if optimizer.by_kernel and not (dense and config.training.loss == "squared"):
            fail(
                f"{key}.by_kernel",
                'needs the squared loss, and features.kind = "network" without convolutions',
            )
    to_margin = isinstance(optimizer, BallKeys) and optimizer.radius == "max_margin"
    if config.features.kind == "network":
        if isinstance(optimizer, PreconditionerKeys) or optimizer.needs_linear_problem:
            name = "preconditioner" if isinstance(optimizer, PreconditionerKeys) else "kind"
            fail(f"{key}.{name}", f'{_NONLINEAR}; the nearest is kind = "natural_gradient"')
        if to_margin:
            fail(f"{key}.radius", f'"max_margin" {_NONLINEAR}; give a number')
    if to_margin and (not config.has_margin or config.training.softmax):
        fail(
            f"{key}.radius",
            '"max_margin" needs two classes and no offset or softmax; give a number',
        )
    if isinstance(optimizer, Solution):
        _require_limit(config, f"{key}.kind", '"solution"')
        if config.training.signed and not config.has_margin:
            fail(f"{key}.kind", "the maximum margin needs no features.offset")
    if max(optimizer.axes.get("switch_at", [optimizer.switch_at or 0])) >= steps:
        fail(f"{key}.switch_at", f"never comes; it must be below training.steps, {steps}")
    for axis in set(optimizer.axes) & set(data.axes):
        fail(f"{key}.{axis}", "is an axis of [data] too; give one of them a single value")


def _check_preconditioner(config: Config, optimizer: OptimizerKeys, name: str, key: str) -> None:
    """Checks that the data can supply the preconditioner called `name`."""
    kind, source = PRECONDITIONERS[name], config.data.source
    if isinstance(optimizer, FromPopulation) and not config.has_population:
        fail(f"{key}.preconditioner", f'{show(name)} {_NO_POPULATION}; the nearest is "unlabeled"')
    if name == "prior" and source != "aligned":
        fail(f"{key}.preconditioner", '"prior" needs data.source = "aligned"')
    if getattr(optimizer, "damping", None) == "rkhs" and source != "rkhs":
        fail(f"{key}.damping", '"rkhs" needs data.source = "rkhs"; give a number')
    for metric in set(metrics.OWN) & set(config.training.metrics):
        for axis in set(kind.model_fields) & set(optimizer.axes):
            fail(f"{key}.{axis}", f"{metric} needs one preconditioner; give one value")
    if isinstance(optimizer, Equivalent):
        _require_limit(config, f"{key}.preconditioner", '"equivalent"')
        leaders = [n for n, table in config.optimizers.items() if not isinstance(table, Equivalent)]
        require_among(optimizer.equivalent_to, leaders, f"{key}.equivalent_to")
        if config.data.axes or config.training.compare or config.has_offset:
            fail(
                f"{key}.equivalent_to",
                "needs one solution a seed: no axes in [data] or training.compare, and no offset",
            )


def check_config(config: Config) -> None:
    """Checks one case."""
    _check_training(config)
    if config.network and config.network.parameterization == "standard":
        _check_standard_network(config)
    if config.training.start:
        _check_start(config)
    if config.training.prune is not None:
        _check_prune(config, config.training.prune)
    for index, optimizer in enumerate(config.optimizers.values(), 1):
        key = f"optimizers[{index}]"
        _check_optimizer(config, optimizer, key)
        if isinstance(optimizer, PotentialKeys):
            _check_potential(config, optimizer, key)
        if name := getattr(optimizer, "preconditioner", None):
            _check_preconditioner(config, optimizer, name, key)
    for index, figure in enumerate(config.figures, 1):
        drawn = figure.metric if isinstance(figure, Panels) else ()
        if figure.kind == "curves" and set(drawn) & set(config.profiled):
            fail(
                f"figures[{index}].kind", 'a network has its shares only at the end; use "profile"'
            )
        if is_predicted(figure) and not (drawn == ("population_risk",) and _follows_theory(config)):
            fail(
                f"figures[{index}].predicted",
                f'needs metric = "population_risk", full batches, no stop_at_loss, and {_PLAIN}',
            )


def _follows_theory(config: Config) -> bool:
    """Whether some optimizer's whole path is the one that `theory.excess_risk` predicts."""
    plain = any(map(is_predictable, config.optimizers.values()))
    return plain and not config.training.batch_size and not config.training.stop_at_loss


def _check_selections(config: Config, figure: Panels, key: str) -> None:
    """Checks that each value which a figure selects occurs in some case."""
    tables: list[Keys] = []
    for case in config.cases.values() or [config]:
        tables += [case.data, *(case.optimizers[name] for name in figure.drawn or case.optimizers)]
    for name in ("where", "each"):
        for axis, wanted in getattr(figure, name).items():
            if axis in config.columns:
                fail(f"{key}.{name}.{axis}", "is a column of [trials]; select along a grid axis")
            if name == "each" and axis in (CASE, *config.data.axes):
                fail(f"{key}.each.{axis}", "only an axis of optimizers can be drawn as lines")
            known: set[str | float] = {v for table in tables for v in table.axes.get(axis, ())}
            if axis == CASE:
                known = {*config.cases, *config.absent, *config.dropped}
            for value in set(wanted) - known:
                fail(f"{key}.{name}.{axis}", f"{show(value)} is not among {show(sorted(known))}")


def check_figures(config: Config) -> None:
    """Checks the figures against all the cases together."""
    for index, figure in enumerate(config.figures, 1):
        if isinstance(figure, Panels):
            _check_selections(config, figure, f"figures[{index}]")
        if figure.kind != "boundaries":
            continue
        plane = getattr(config.data, "dimension", None) == 2 and config.features.kind == "raw"
        if not (plane and config.has_classes) or config.untuned or config.training.softmax:
            fail(
                f"figures[{index}].kind",
                "boundaries need two classes, two raw features, and no softmax, cases or data axes",
            )
