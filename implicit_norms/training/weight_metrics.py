"""Metrics of where the weights are: their norm, span, margin and angle."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import safe_divide, safe_norm, safe_power
from implicit_norms.core.checks import namespace, require
from implicit_norms.core.flatten import gathered, is_array_like, ravel
from implicit_norms.core.types import Params, PyTree
from implicit_norms.geometry.preconditioners import (
    NormLike,
    PreconditionerLike,
    as_preconditioner,
    require_fits,
)
from implicit_norms.geometry.sets import data_span
from implicit_norms.losses.named import LOSSES
from implicit_norms.losses.targets import as_signs
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.routes.views import Reading, Snapshot, View, weighted_rows
from implicit_norms.solutions.least_squares import min_norm_solution
from implicit_norms.solutions.max_margin import max_margin_solution
from implicit_norms.solutions.profile import Share, share_of_optimum
from implicit_norms.training.measuring import Metric


def linear_weights(view: View, name: str) -> tuple[LinearProblem, Reading]:
    """The problem, and a reading of its weights as a (d, k) matrix."""
    problem = view.problem
    if not isinstance(problem, LinearProblem):
        raise ValueError(f"The metric {name} needs a LinearProblem.")
    return problem, lambda at: problem.weight_matrix(view.params(at))


def norm(view: View) -> Reading:
    return lambda at: safe_norm(ravel(view.params(at))[0])


def outside_span(view: View) -> Reading:
    problem, weights = linear_weights(view, "outside_span")
    span = data_span(problem.X)

    def read(at: Snapshot) -> jax.Array:
        w = weights(at)
        return safe_divide(safe_norm(w - span.project_displacement(w)), safe_norm(w))

    return read


def min_norm_distance(view: View) -> Reading:
    problem, weights = linear_weights(view, "min_norm_distance")
    if problem.y.shape[1:] != problem.output_shape:
        raise ValueError("min_norm_distance needs a target for each output, not class numbers.")
    targets = problem.y if problem.offset is None else problem.y - problem.offset
    X, targets = (weighted_rows(problem, array) for array in (problem.X, targets * 1.0))
    start = problem.weight_matrix(problem.w0)
    solution = min_norm_solution(X, targets.reshape(len(X), -1), w0=start)
    return lambda at: safe_norm(weights(at) - solution)


def _for_problem(value: PyTree, problem: Problem) -> PyTree:
    return value(problem) if callable(value) else value


def _binary_labels(problem: LinearProblem, name: str) -> jax.Array:
    if problem.output_shape not in ((), (1,)) or problem.offset is not None:
        raise ValueError(f"The metric {name} needs a problem with one output and no offset.")
    return as_signs(problem.y.ravel(), f"y, for {name}")


def class_numbers(problem: LinearProblem) -> jax.Array | None:
    """Each example's class, if the problem has one output for each."""
    if problem.criterion.targets == "classes":
        return jnp.argmax(problem.y, axis=1)
    return problem.y if problem.y.ndim == 1 and problem.output_shape not in ((), (1,)) else None


def _gaps(problem: LinearProblem, name: str) -> Callable[[jax.Array], jax.Array]:
    """From the training outputs to how far each example is on its right side."""
    if (classes := class_numbers(problem)) is None:
        signs = _binary_labels(problem, name)
        return lambda outputs: signs * outputs.ravel()
    own = classes[:, None] == jnp.arange(problem.output_shape[0])[None, :]

    def gaps(outputs: jax.Array) -> jax.Array:
        runner_up = jnp.max(outputs, axis=1, where=~own, initial=-jnp.inf)
        return jnp.sum(outputs, axis=1, where=own) - runner_up

    return gaps


def margin(
    preconditioner: PreconditionerLike | Callable[[Problem], PreconditionerLike] = None,
) -> Metric:
    """A metric: the training margin min y x'w / sqrt(w'P⁻¹w), which is 0 at w = 0.

    With several classes, y x'w is the true class's output minus the largest of the others.

    Args:
        preconditioner: P, or a function from the problem to P.

    Returns:
        A `Metric` for the mapping in `metrics=`. It records one scalar at each recorded step.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[3.0, 4.0]], [1], loss="logistic")
    >>> metrics = {"m": inorm.metrics.margin(4.0)}
    >>> run = inorm.train(problem, inorm.pgd(1.0), steps=1, metrics=metrics)
    >>> round(float(run.metrics["m"][-1]), 4)
    10.0
    """

    def prepare(view: View) -> Reading:
        problem, weights = linear_weights(view, "margin")
        gaps, outputs = _gaps(problem, "margin"), view.outputs(problem.training_split)
        P = as_preconditioner(_for_problem(preconditioner, problem))
        require_fits(P, problem.columns)
        inverse = P.inverse()
        counted = None if problem.sample_weight is None else problem.sample_weight > 0

        def read(at: Snapshot) -> jax.Array:
            w = weights(at)
            length = safe_power(jnp.sum(w * inverse.matmul(w)), 0.5)
            return safe_divide(jnp.min(gaps(outputs(at)), where=counted, initial=jnp.inf), length)

        return read

    return Metric(prepare)


def angle(direction: Params | Callable[[Problem], Params]) -> Metric:
    """A metric: the angle in degrees between w and a direction; NaN where either is zero.

    Args:
        direction: shaped like the parameters, or a function from the problem to that, such as
            `lambda problem: inorm.max_margin_solution(problem.X, problem.y, P).weights`.

    Returns:
        A `Metric` for the mapping in `metrics=`. It records one scalar at each recorded step.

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

        def read(at: Snapshot) -> jax.Array:
            w, _ = ravel(view.params(at))
            lengths = safe_norm(w), safe_norm(target)
            a, b = safe_divide(w, lengths[0]), safe_divide(target, lengths[1]).astype(w.dtype)
            # Unlike the arc cosine, this resolves small angles.
            radians = 2 * jnp.arctan2(safe_norm(a - b), safe_norm(a + b))
            return jnp.where((lengths[0] > 0) & (lengths[1] > 0), jnp.degrees(radians), jnp.nan)

        return read

    return Metric(prepare)


def max_margin_angle(view: View) -> Reading:
    problem, _ = linear_weights(view, "max_margin_angle")
    if (classes := class_numbers(problem)) is None:
        labels = _binary_labels(problem, "max_margin_angle")
    elif problem.offset is None:
        labels = jax.nn.one_hot(classes, problem.output_shape[0], dtype=problem.dtype)
    else:
        raise ValueError("The metric max_margin_angle needs a problem with no offset.")
    X = problem.X
    if problem.sample_weight is not None:
        # An example without weight bounds no margin, so another stands in for it.
        X, labels, weight = gathered((X, labels, problem.sample_weight))
        rows = jnp.where(weight > 0, jnp.arange(len(X)), jnp.argmax(weight))
        X, labels = X[rows], labels[rows]
    solution = max_margin_solution(X, labels)
    return angle(jnp.where(solution.separable, solution.weights, 0)).prepare(view)


def optimality(norm: NormLike | Callable[[Problem], NormLike] = None) -> Metric:
    """A metric: how near the weights are to the optimal ones in a norm, as in `norm_profile`.

    Under a classification loss it is their margin in that norm over the largest possible. Under
    any other it is the least norm of a fit, measured from w0, over their own, lowered while they
    do not fit. It is at most 1. The optimum is solved once for each seed.

    Args:
        norm: a `Norm` or a preconditioner, or a function from the problem to one. None is ℓ2.

    Returns:
        A `Metric` for the mapping in `metrics=`. It records one scalar at each recorded step.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0, 2.0]], [5.0])
    >>> metrics = {"l1": inorm.metrics.optimality(inorm.lp_norm(1))}
    >>> run = inorm.train(problem, inorm.pgd(0.2), steps=1, metrics=metrics)
    >>> round(float(run.metrics["l1"][-1]), 2)
    0.83
    """

    def solve(given: Problem) -> Share:
        problem, _ = linear_weights(View(given), "optimality")
        X, y, loss = problem.X, problem.y, problem.criterion
        if len(X) != len(y):
            raise ValueError("optimality needs one row of X for each example.")
        if loss.targets == "any" and y.shape[1:] != problem.output_shape:  # class numbers
            y, loss = jax.nn.one_hot(y, problem.output_shape[0], dtype=X.dtype), LOSSES["softmax"]
        if loss.targets != "any" and problem.offset is not None:
            raise ValueError("A margin's optimality needs a problem with no offset.")
        if problem.offset is not None:
            y = y - problem.offset
        if problem.sample_weight is not None:
            require(
                namespace(problem.sample_weight).asarray(problem.sample_weight) > 0,
                "optimality counts every example, so leave out those whose weight is zero.",
            )
        return share_of_optimum(
            X, y, _for_problem(norm, problem), loss, w0=shaped(problem, problem.w0)
        )

    def shaped(problem: LinearProblem, params: Params) -> Params:
        """A matrix norm needs the shape and the path of each leaf that X acts on."""
        if problem.output_shape:
            return problem.weight_matrix(params).reshape(-1, *problem.output_shape)
        leaves, _ = problem.columns.select(params, "X")
        tree = problem.columns.covered(params)
        # X may order its columns otherwise than the parameters do, and one array has no path.
        is_in_order = all(map(operator.is_, leaves, jax.tree.leaves(tree)))
        return tree if is_in_order and not is_array_like(tree) else leaves

    def prepare(view: View, share: Share) -> Reading:
        problem, _ = linear_weights(view, "optimality")
        return lambda at: share(shaped(problem, view.params(at)))

    return Metric(prepare, solve=solve)
