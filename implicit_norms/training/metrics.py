"""The metrics that `train` and `sweep` record.

`metrics=` takes names from `NAMES`, functions `(problem, params) -> scalar or array`, or a mapping
from names of your own to either, or to what a function of this module returns. After those two
arguments, a function may name `opt_state`, `step`, `batch_loss` or an axis of a sweep's grid.

A function may also return a pytree whose leaves have one shape. `train` then gives a dictionary by
leaf path, and a sweep gives the metric `m` a dimension `m_leaf` of those paths. A list or tuple
that NumPy would read as an array counts as that array. A run that lacks a leaf has NaN there.

The names are:

- `train_loss`: the objective. `validation_loss`, `test_loss`: means, with no weights or penalty.
- `train_accuracy`, `validation_accuracy`, `test_accuracy`: the share of correct labels. With
  several classes the largest output decides, and a label that is no class, such as -100, is
  padding.
- `batch_loss`: the mean objective of the steps since the last record, on their own batches and in
  training mode. It is NaN at step 0.
- `population_risk`: the expected squared error on new data, (w - w*)'Σ(w - w*) + σ², for a problem
  with a `teacher`.
- `norm`: |w|.
- `outside_span`: the length of the part of w outside the span of the training rows, over |w|.
- `min_norm_distance`: the distance to the least-squares solution nearest w0.
- `margin`: min y x'w / |w|; for several classes, the true class's lead over the next.
- `max_margin_angle`: degrees from the ℓ2 maximum margin; NaN for inseparable data.
- `gradient_norm`: the length of the objective's gradient on all training examples.
- `sharpness`: the largest eigenvalue of the objective's Hessian, by 50 Lanczos steps.
- `ntk_drift`: the relative change |K - K0| / |K0| in the empirical NTK. It is exact up to 64 rows,
  and beyond that is estimated from 64 random vectors.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from implicit_norms.core.checks import require, require_choice
from implicit_norms.core.types import PyTree
from implicit_norms.problems.base import Problem
from implicit_norms.routes.views import Reading, View
from implicit_norms.training import curvature_metrics, fit_metrics, weight_metrics
from implicit_norms.training.curvature_metrics import sharpness
from implicit_norms.training.fit_metrics import SPLITS
from implicit_norms.training.layer_metrics import alignment, layer_norms
from implicit_norms.training.measuring import Metric, from_function
from implicit_norms.training.weight_metrics import angle, margin, optimality

__all__ = ["NAMES", "alignment", "angle", "layer_norms", "margin", "optimality", "sharpness"]

_One: TypeAlias = str | Callable[..., PyTree]
_Entry: TypeAlias = _One | Mapping[str, _One | Metric]
MetricsLike: TypeAlias = _Entry | Iterable[_Entry] | None

_BUILT_IN: dict[str, Callable[[View], Reading]] = {
    **{f"{name}_loss": functools.partial(fit_metrics.loss, name) for name in SPLITS},
    **{f"{name}_accuracy": functools.partial(fit_metrics.accuracy, name) for name in SPLITS},
    "batch_loss": lambda view: lambda at: at.batch_loss,
    "population_risk": fit_metrics.population_risk,
    "norm": weight_metrics.norm,
    "outside_span": weight_metrics.outside_span,
    "min_norm_distance": weight_metrics.min_norm_distance,
    "margin": margin().prepare,
    "max_margin_angle": weight_metrics.max_margin_angle,
    "gradient_norm": curvature_metrics.gradient_norm,
    "sharpness": sharpness().prepare,
    "ntk_drift": curvature_metrics.ntk_drift,
}
NAMES = tuple(_BUILT_IN)


def resolve(metrics: MetricsLike, problem: Problem | None) -> dict[str, Metric]:
    """`metrics=` by name. None means the loss on each split that the problem has."""
    if metrics is None:
        metrics = [f"{s}_loss" for s in SPLITS if s == "train" or getattr(problem, s) is not None]
    single = isinstance(metrics, str | Mapping | Metric) or callable(metrics)
    resolved: dict[str, Metric] = {}
    for entry in [metrics] if single else metrics:  # type: ignore[union-attr]
        if not isinstance(entry, Mapping):
            entry = {entry if isinstance(entry, str) else getattr(entry, "__name__", "<"): entry}
        for name, metric in entry.items():
            require(
                isinstance(name, str) and not name.startswith("<"),
                "This metric needs a name: pass a mapping, as in metrics={'name': metric}.",
            )
            require(name not in resolved, f"The metric {name!r} is listed twice.")
            if callable(metric):
                metric = from_function(name, metric)
            elif not isinstance(metric, Metric):
                require_choice(metric, NAMES, "metric")
                arguments = ("batch_loss",) if metric == "batch_loss" else ()
                metric = Metric(_BUILT_IN[str(metric)], arguments)
            resolved[name] = metric
    return resolved
