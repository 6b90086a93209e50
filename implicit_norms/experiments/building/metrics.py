"""The metrics that a config can name, beyond those of `sweep`.

They differ in what they depend on, which decides where they are computed:

- most need only the problem and the parameters, and go to `sweep` as they are;
- a share of an optimum needs a solution for each seed, which the problem carries in its `extras`,
  so that it is solved once and not for each optimizer;
- one such as `spectral_by_layer` has a dimension `layer`, so only a figure of layers can read it;
- those in `OWN` need the optimizer's table too, so each optimizer gets a sweep of its own;
- those in `predictions.NAMES` need no run, and are added to the result afterwards.
"""

import re
from collections.abc import Callable, Collection
from typing import Annotated

import jax
import jax.numpy as jnp

from implicit_norms import ntk
from implicit_norms.core.types import Params
from implicit_norms.experiments.building import predictions
from implicit_norms.experiments.building.geometry import (
    USUAL_NORMS,
    Equivalent,
    as_linear,
    build_preconditioner,
    named_norm,
)
from implicit_norms.experiments.building.optimizers import OptimizerKeys, limit
from implicit_norms.experiments.schema.keys import choice
from implicit_norms.geometry.layer_table import MEASURES, measured_layers
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.routes.views import Reading, View
from implicit_norms.solutions.profile import Share, share_of_optimum
from implicit_norms.training import metrics
from implicit_norms.training.measuring import Labelled, Metric


def _parameter_distance(problem: Problem, params: Params) -> jax.Array:
    return ntk.parameter_distance(params, problem.w0)


def _function_distance(problem: Problem, params: Params) -> jax.Array:
    assert problem.test is not None
    return ntk.function_distance(problem.predict, params, problem.w0, problem.test.X)


def _excess_risk(problem: LinearProblem, params: Params) -> jax.Array:
    assert problem.covariance is not None
    error = params - problem.teacher
    return jnp.sum(error * problem.covariance.apply(error))


def _misspecification(view: View) -> Reading:
    """A property of the initial network, so it is computed once and repeated at every step."""
    problem = view.problem
    kernel = ntk.empirical_kernel(problem.predict, problem.w0, problem.X)
    value = ntk.misspecification(kernel, problem.y)
    return lambda *_: value


def _max_margin(problem: Problem) -> jax.Array:
    """The solution that the problem carries, or zeros if its rows cannot be separated."""
    solution = problem.extras["max_margin"]
    return jnp.where(solution.separable, solution.weights, 0)


# To add a metric, list a function of (problem, params) here. Those of `metrics.NAMES` need no line.
_SHARED: dict[str, object] = {
    "max_margin_angle": metrics.angle(_max_margin),
    "parameter_distance": _parameter_distance,
    "function_distance": _function_distance,
    "excess_risk": _excess_risk,
    "teacher_angle": metrics.angle(lambda problem: as_linear(problem).teacher),
    "misspecification": Metric(_misspecification),
}
# These depend on the optimizer's preconditioner, so each optimizer needs a sweep of its own.
OWN = ("solution_distance", "solution_angle")
NAMES = tuple(dict.fromkeys([*metrics.NAMES, *_SHARED, *OWN, *predictions.NAMES]))


# A network's share is a lower bound. Its name with this ending is the upper one.
UPPER = "_upper"


def is_share(metric: str) -> bool:
    return norm_in(metric.removesuffix(UPPER)) is not None


def norm_in(metric: str, kind: str = "optimality") -> str | None:
    """Returns the norm of a metric such as `l1_5_optimality`, whose name has no full stop."""
    found = re.fullmatch(rf"(\w+)_{kind}", metric)
    name = re.sub(r"(?<=\d)_(?=\d)", ".", found[1]) if found else ""
    return name if named_norm(name) or (kind == "by_layer" and name in MEASURES) else None


def is_by_layer(metric: str) -> bool:
    return norm_in(metric, "by_layer") is not None


def _by_layer(name: str) -> Metric:
    """A layer of stax is (kernel, bias), and its bias has the axes of a matrix."""
    measure = named_norm(name) or name

    def read(params: Params) -> Labelled:
        kernels = jax.tree.map_with_path(lambda path, x: None if path[-1].idx else x, params)
        _, values = measured_layers(kernels, [measure], "jax")
        labels = tuple(f"layer {index + 1}" for index in range(len(values)))
        return Labelled(values[:, 0], {"layer": labels})

    return Metric(lambda view: lambda at: read(view.params(at)))


def solved_shares(names: Collection[str], problem: LinearProblem) -> dict[str, Share]:
    """Returns what `metrics.optimality` would solve for each optimizer, for the data to carry."""
    y = problem.y if problem.offset is None else problem.y - problem.offset
    return {
        name: share_of_optimum(problem.X, y, named_norm(norm), problem.criterion, w0=problem.w0)
        for name in names
        if (norm := norm_in(name))
    }


def _share(name: str) -> Callable[[Problem, Params], jax.Array]:
    return lambda problem, params: problem.extras[name](params)


_OF_A_NORM = ("optimality", "alignment", "by_layer")
_USUAL = [f"{norm.replace('.', '_')}_{kind}" for kind in _OF_A_NORM for norm in USUAL_NORMS]
MetricName = Annotated[
    str,
    choice(
        [*NAMES, *_USUAL, "stable_rank_by_layer"],
        also=lambda metric: is_share(metric) or any(norm_in(metric, kind) for kind in _OF_A_NORM),
    ),
]


def _own(optimizer: OptimizerKeys) -> dict[str, object]:
    """The metrics in `OWN`, which compare with the point at which this optimizer should end."""

    def solution(problem: Problem) -> jax.Array:
        if isinstance(optimizer, Equivalent):
            return problem.extras["weights"]
        return limit(as_linear(problem), optimizer, build_preconditioner(problem, optimizer))

    def distance(view: View) -> Reading:
        target = solution(view.problem)
        return lambda *at: jnp.linalg.norm(view.params(*at) - target) / jnp.linalg.norm(target)

    return dict(zip(OWN, (Metric(distance), metrics.angle(solution)), strict=True))


def for_sweep(names: Collection[str], optimizer: OptimizerKeys, softmax: bool) -> dict[str, object]:
    """Returns the `metrics` of a sweep. `optimizer` matters only to those in `OWN`.

    A metric of `sweep` itself is passed by its name, and a predicted one is left out.
    """
    known = _SHARED | _own(optimizer)
    for name in names:
        if norm_in(name):
            known[name] = _share(name)
        elif norm := norm_in(name, "alignment"):
            known[name] = metrics.alignment(named_norm(norm))
        elif norm := norm_in(name, "by_layer"):
            known[name] = _by_layer(norm)
    if softmax:  # only the margin of two signed classes is solved with the data
        del known["max_margin_angle"]
    return {name: known.get(name, name) for name in names if name not in predictions.NAMES}
