"""The metrics that `train` and `sweep` record.

`metrics=` takes names from `NAMES`, functions `(problem, params) -> scalar`, or a mapping from
names of your own to either, or to the result of `margin` or `angle`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import precise, safe_divide, safe_norm, safe_power
from implicit_norms.core.checks import require, require_choice
from implicit_norms.core.flatten import is_array_like, ravel
from implicit_norms.core.labels import as_signs
from implicit_norms.geometry.preconditioners import as_preconditioner, require_fits
from implicit_norms.geometry.sets import data_span
from implicit_norms.losses.base import mean_value
from implicit_norms.problems.base import Problem, Split
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.solutions.least_squares import min_norm_solution
from implicit_norms.solutions.max_margin import max_margin_solution
from implicit_norms.training.views import Reading, View

__all__ = ["NAMES", "angle", "margin"]


@dataclasses.dataclass(frozen=True)
class Metric:
    """`prepare` does the work that all steps share, and returns the reading for one step."""

    prepare: Callable[[View], Reading]


def _split(problem: Problem, name: str) -> Split:
    split = problem.training_split if name == "train" else getattr(problem, name)
    if split is None:
        raise ValueError(f"The {name} metrics need {name} data: give the problem {name}=(X, y).")
    return split


def _loss(name: str, view: View) -> Reading:
    return view.loss(_split(view.problem, name))


def _accuracy(name: str, view: View) -> Reading:
    problem, split = view.problem, _split(view.problem, name)
    labels = [part.y for part in (problem.training_split, problem.validation, problem.test) if part]
    positive = as_signs(split.y, f"y, for {name}_accuracy", among=labels) > 0
    threshold: Any = 0
    if not problem.criterion.signed_labels:
        pool = jnp.concatenate(labels)
        threshold = (pool.min() + pool.max()) / 2
    outputs = view.outputs(split)

    def read(*at: Any) -> jax.Array:
        scores = outputs(*at)
        accuracy = jnp.mean((scores > threshold) == positive, dtype=scores.dtype)
        if scores.ndim == 2 and scores.shape[1] > 1:
            hits = jnp.argmax(scores, axis=1) == jnp.argmax(positive, axis=1)
            one_hot = jnp.all(jnp.sum(positive, axis=1) == 1)
            accuracy = jnp.where(one_hot, jnp.mean(hits, dtype=scores.dtype), accuracy)
        return jnp.where(jnp.all(jnp.isfinite(scores)), accuracy, jnp.nan)

    return read


def _linear(view: View, name: str) -> tuple[LinearProblem, Reading]:
    """The problem, and a reading of its weights as a (d, k) matrix."""
    problem = view.problem
    if not isinstance(problem, LinearProblem):
        raise ValueError(f"The metric {name} needs a LinearProblem.")
    return problem, lambda *at: problem.weight_matrix(view.params(*at))


def _population_risk(view: View) -> Reading:
    problem, weights = _linear(view, "population_risk")
    covariance = problem.covariance
    if problem.teacher is None or covariance is None:
        raise ValueError("population_risk needs a problem with teacher= (and covariance=).")
    teacher = problem.weight_matrix(problem.teacher)
    noise = teacher.shape[1] * problem.noise_variance.astype(teacher.dtype)

    def read(*at: Any) -> jax.Array:
        error = weights(*at) - teacher
        return jnp.sum(error * covariance.matmul(error)) + noise

    return read


def _norm(view: View) -> Reading:
    return lambda *at: safe_norm(ravel(view.params(*at))[0])


def _outside_span(view: View) -> Reading:
    problem, weights = _linear(view, "outside_span")
    span = data_span(problem.X)

    def read(*at: Any) -> jax.Array:
        w = weights(*at)
        return safe_divide(safe_norm(w - span.project_displacement(w)), safe_norm(w))

    return read


def _min_norm_distance(view: View) -> Reading:
    problem, weights = _linear(view, "min_norm_distance")
    targets = problem.y if problem.offset is None else problem.y - problem.offset
    solution = min_norm_solution(
        problem.X, targets.reshape(len(targets), -1), w0=problem.weight_matrix(problem.w0)
    )
    return lambda *at: safe_norm(weights(*at) - solution)


def _for_problem(value: Any, problem: Problem) -> Any:
    return value(problem) if callable(value) else value


def _binary_labels(problem: LinearProblem, name: str) -> jax.Array:
    if problem.y.size != len(problem.y) or problem.offset is not None:
        raise ValueError(f"The metric {name} needs a problem with one output and no offset.")
    return as_signs(problem.y.ravel(), f"y, for {name}")


def margin(preconditioner: Any = None) -> Metric:
    """The training margin min y x'w / sqrt(w'P⁻¹w); 0 at w = 0.

    Args:
        preconditioner: P, or a function from the problem to P.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[3.0, 4.0]], [1], loss="logistic")
    >>> metrics = {"m": inorm.metrics.margin(4.0)}
    >>> run = inorm.train(problem, inorm.pgd(1.0), steps=1, metrics=metrics)
    >>> round(float(run.metrics["m"][-1]), 4)
    10.0
    """

    def prepare(view: View) -> Reading:
        problem, weights = _linear(view, "margin")
        signs, outputs = _binary_labels(problem, "margin"), view.outputs(problem.training_split)
        P = as_preconditioner(_for_problem(preconditioner, problem))
        require_fits(P, problem.columns)
        inverse = P.inverse()

        def read(*at: Any) -> jax.Array:
            w = weights(*at)
            length = safe_power(jnp.sum(w * inverse.matmul(w)), 0.5)
            return safe_divide(jnp.min(signs * outputs(*at).ravel()), length)

        return read

    return Metric(prepare)


def angle(direction: Any) -> Metric:
    """The Euclidean angle in degrees between w and a direction; NaN where either is zero.

    Args:
        direction: shaped like the parameters, or a function from the problem to that, such as
            `lambda problem: inorm.max_margin_solution(problem.X, problem.y, P).weights`.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0, 1.0]], [1.0])
    >>> to_axis = {"angle": inorm.metrics.angle([1.0, 0.0])}
    >>> run = inorm.train(problem, inorm.pgd(0.1), steps=1, metrics=to_axis)
    >>> round(float(run.metrics["angle"][-1]))
    45
    """

    def prepare(view: View) -> Reading:
        given = _for_problem(direction, view.problem)
        target, _ = ravel(jnp.asarray(given) if is_array_like(given) else given)
        size = ravel(view.problem.w0)[0].size
        if target.size != size:
            raise ValueError(f"The direction has {target.size} entries, but w has {size}.")

        def read(*at: Any) -> jax.Array:
            w, _ = ravel(view.params(*at))
            lengths = safe_norm(w), safe_norm(target)
            a, b = safe_divide(w, lengths[0]), safe_divide(target, lengths[1]).astype(w.dtype)
            # Unlike the arc cosine, this resolves small angles.
            radians = 2 * jnp.arctan2(safe_norm(a - b), safe_norm(a + b))
            return jnp.where((lengths[0] > 0) & (lengths[1] > 0), jnp.degrees(radians), jnp.nan)

        return read

    return Metric(prepare)


def _max_margin_angle(view: View) -> Reading:
    problem, _ = _linear(view, "max_margin_angle")
    solution = max_margin_solution(problem.X, _binary_labels(problem, "max_margin_angle"))
    return angle(jnp.where(solution.separable, solution.weights, 0)).prepare(view)


_SPLITS = ("train", "validation", "test")
_BUILT_IN: dict[str, Callable[[View], Reading]] = {
    **{f"{name}_loss": functools.partial(_loss, name) for name in _SPLITS},
    **{f"{name}_accuracy": functools.partial(_accuracy, name) for name in _SPLITS},
    "population_risk": _population_risk,
    "norm": _norm,
    "outside_span": _outside_span,
    "min_norm_distance": _min_norm_distance,
    "margin": margin().prepare,
    "max_margin_angle": _max_margin_angle,
}
NAMES = tuple(_BUILT_IN)


def is_built_in(metric: Metric) -> bool:
    return metric.prepare in _BUILT_IN.values()


def _from_function(name: str, function: Callable[[Problem, Any], Any], view: View) -> Reading:
    def read(*at: Any) -> jax.Array:
        value = jnp.asarray(function(view.problem, view.params(*at)))
        if value.ndim:
            raise ValueError(f"The metric {name!r} must return a scalar, not shape {value.shape}.")
        return value

    return read


def resolve(metrics: Any, problem: Problem | None) -> dict[str, Metric]:
    """`metrics=` by name. None means the loss on each split that the problem has."""
    if metrics is None:
        metrics = [f"{s}_loss" for s in _SPLITS if s == "train" or getattr(problem, s) is not None]
    if isinstance(metrics, str | Mapping) or callable(metrics):
        metrics = [metrics]
    resolved: dict[str, Metric] = {}
    for entry in metrics:
        if not isinstance(entry, Mapping):
            entry = {entry if isinstance(entry, str) else getattr(entry, "__name__", "<"): entry}
        for name, metric in entry.items():
            require(
                isinstance(name, str) and not name.startswith("<"),
                "This metric needs a name: pass a mapping, as in metrics={'name': metric}.",
            )
            require(name not in resolved, f"The metric {name!r} is listed twice.")
            if callable(metric):
                metric = Metric(functools.partial(_from_function, name, metric))
            elif not isinstance(metric, Metric):
                require_choice(metric, NAMES, "metric")
                metric = Metric(_BUILT_IN[metric])
            resolved[name] = metric
    return resolved


@precise
def measurer(metrics: Mapping[str, Metric], view: View) -> Reading:
    """One reading of all the metrics, and of the training loss, which decides divergence."""
    readings = {name: metric.prepare(view) for name, metric in metrics.items()}
    loss = _loss("train", view)
    return precise(lambda *at: ({name: read(*at) for name, read in readings.items()}, loss(*at)))


# A run has diverged if its last loss is this many times its first.
_BLOW_UP = 1e6


def has_diverged(problem: Problem, variables: Any, losses: jax.Array) -> jax.Array:
    # The loss of zero predictions sets the scale when the run starts at a solution.
    scale = jnp.maximum(
        losses[0], mean_value(problem.criterion, jnp.zeros_like(problem.y), problem.y, None)
    )
    finite = jnp.all(jnp.isfinite(ravel(variables)[0])) & jnp.isfinite(losses[-1])
    return ~finite | (losses[-1] > _BLOW_UP * scale)
