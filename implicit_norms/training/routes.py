"""Choosing, and taking, the cheapest exact way to what the plain loop would compute."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.geometry.preconditioners import Diagonal, Scalar, same_norm
from implicit_norms.geometry.sets import Ball, BasisSpan, Span, norm_ball
from implicit_norms.operators.arrays import any_lane, epsilon, precise, safe_norm
from implicit_norms.operators.flatten import Columns
from implicit_norms.operators.staging import depends_on_first
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.training.loop import Measure, Objective, run_loop
from implicit_norms.training.spectral import eigenbasis, response
from implicit_norms.training.views import ProjectedView, ReducedView, View
from implicit_norms.transforms.base import (
    Covariant,
    HeavyBall,
    InSpan,
    Transformation,
    description_of,
)
from implicit_norms.transforms.projections import same_point

ROUTES = ("spectral", "reduced", "deferred", "general")
NEEDS = {
    "spectral": "a squared loss, full batches, and inorm.pgd or projected_pgd with a constant step",
    "reduced": "one of this library's descent methods, with any span built from the training rows "
    "and any ball in its own norm around w0",
    "deferred": "inorm.projected with a span that holds the training rows, around an optimizer "
    "that does not read its parameters",
}
# The most numbers that the spectral route holds at once, per run, to evaluate metrics.
SPECTRAL_WORKSPACE = 2**17


@dataclasses.dataclass
class Route:
    """`optimizer` on `problem`, read through `view`. It is exact if `valid`, a traced flag."""

    name: str
    view: View
    problem: Problem
    optimizer: Transformation
    valid: Any = True
    linear: HeavyBall | None = None

    def run(
        self, measure: Measure, recorded: np.ndarray, batch_size: int | None, key: Any
    ) -> tuple[Any, Any]:
        """The final variables, and `measure` stacked over the recorded steps."""
        if self.linear is not None:
            return self._solve(self.linear, measure, recorded)
        steps: Any = recorded
        if self.valid is not True:  # an invalid run is discarded, so it need not take any steps
            steps = jnp.where(any_lane(jnp.logical_not(self.valid)), 0, recorded)
        return run_loop(self.problem, self.optimizer, measure, steps, batch_size, key)

    @precise
    def _solve(self, linear: HeavyBall, measure: Measure, recorded: np.ndarray) -> tuple[Any, Any]:
        features, targets, offset = self.problem._train
        eigenvalues = jnp.sum(features**2, axis=0) / len(features)
        descent = features.T @ (targets - offset) / len(features)
        rate, momentum, nesterov = linear
        bits = int(recorded[-1]).bit_length()

        def at(step: jax.Array) -> jax.Array:
            gain = response(eigenvalues, rate, momentum, step, bool(nesterov), bits)
            return gain.reshape(-1, *[1] * (descent.ndim - 1)) * descent

        def record(step: jax.Array) -> Any:
            return measure(at(step), step)

        width = sum(leaf.size for leaf in jax.tree.leaves(self.view.problem.w0))
        steps, together = jnp.asarray(recorded), max(1, SPECTRAL_WORKSPACE // width)
        if together >= len(steps):
            return at(steps[-1]), jax.vmap(record)(steps)
        return at(steps[-1]), jax.lax.map(record, steps, batch_size=together)


def choose_route(
    problem: Problem,
    optimizer: Transformation,
    allowed: Collection[str],
    *,
    batch_size: int | None,
    lane_steps: int,
) -> Route:
    """The cheapest of the `allowed` routes that fits the optimizer, or else the general one.

    `lane_steps` counts the steps, over all runs, that one decomposition would serve.
    """
    method = description_of(optimizer)
    general = Route("general", View(problem), problem, optimizer)
    if not isinstance(problem, LinearProblem) or method is None or not _is_exact_type(problem):
        return general
    if method.span is not None and not _acts_on_columns(method.span._columns, problem):
        return general
    inner = method.optimizer if isinstance(method, InSpan) else method.unprojected
    if isinstance(method, Covariant) and _is_reducible(method, problem):
        solvable = method.linear is not None and problem.loss == "squared" and batch_size is None
        forced = "general" not in allowed
        pays = forced or _decomposition_pays(problem, method, batch_size, lane_steps)
        if solvable and "spectral" in allowed and pays:
            return dataclasses.replace(
                _reduced(problem, method), name="spectral", linear=method.linear
            )
        cheap_product = isinstance(method.preconditioner, Scalar | Diagonal)
        narrower = len(problem.X) < problem.X.shape[1] or not cheap_product
        if "reduced" in allowed and pays and (forced or narrower):
            return _reduced(problem, method)
    if "deferred" not in allowed or method.span is None or inner is None:
        return general
    if isinstance(method, InSpan) and _reads_parameters(inner, problem):
        return general
    view = ProjectedView(View(problem), method.span)
    return Route("deferred", view, problem, inner, _holds_rows(method.span, problem.X))


def _is_exact_type(problem: LinearProblem) -> bool:
    """Parameters stored in less than the data's type round at every step, which no route does."""
    return all(leaf.dtype == problem.X.dtype for leaf in jax.tree.leaves(problem.w0))


def _acts_on_columns(columns: Columns, problem: LinearProblem) -> bool:
    """Whether an operator's rows are X's columns, in X's order and alike for every output."""
    if columns.size is None:
        return not problem._columns.frozen
    whole = Columns.of_tree(problem.w0).leaves
    in_order = (columns.leaves or whole) == (problem._columns.leaves or whole)
    return columns.size == problem.X.shape[1] and in_order and not problem._columns.frozen


def _is_reducible(method: Covariant, problem: LinearProblem) -> bool:
    if not _acts_on_columns(method.preconditioner._columns, problem):
        return False
    if method.coordinates and not _acts_on_columns(method.coordinates._columns, problem):
        return False
    ball = method.ball
    return ball is None or same_norm(method.preconditioner, ball.preconditioner) is not False


def _decomposition_pays(
    problem: LinearProblem, method: Covariant, batch_size: int | None, lane_steps: int
) -> bool:
    n, d = problem.X.shape
    rank = min(n, d)
    decomposition = 4 * n * d * rank + 40 * rank**3
    stored = sum(leaf.size for leaf in jax.tree.leaves(method.preconditioner))
    loop = lane_steps * (4 * (batch_size or n) * d + 2 * stored)
    # Below a gigaflop either way takes milliseconds.
    return method.curvature or decomposition < max(loop, 1e9)


@precise
def _reduced(problem: LinearProblem, method: Covariant) -> Route:
    P, span, ball = method.preconditioner, method.span, method.ball
    view = ReducedView(problem, *eigenbasis(problem.X, P))
    valid: Any = True
    for subspace in (span, method.coordinates):
        if subspace is not None:
            valid &= _holds_rows(subspace, problem.X)
    small_ball: Ball | None = None
    if ball is not None:
        valid &= same_norm(P, ball.preconditioner) & same_point(ball.origin, problem.w0)
        if span is not None:  # the ball feeds the projection back, so it must change nothing
            valid &= _is_fixed(span._project, view.basis) & same_point(span.origin, problem.w0)
        radius = ball.radius
        if isinstance(P, Scalar) and isinstance(ball.preconditioner, Scalar):
            radius = radius * jnp.sqrt(ball.preconditioner.value / P.value)
        small_ball = norm_ball(radius)
    outer = view if span is None or ball is not None else ProjectedView(view, span)
    return Route("reduced", outer, view.reduced, method.whitened(small_ball), valid)


def _is_fixed(projector: Any, vectors: jax.Array) -> jax.Array:
    """Whether a projector leaves each column where it is, up to rounding."""
    moved = safe_norm(projector(vectors) - vectors, axis=0)
    tolerance = 32 * epsilon(vectors) * max(vectors.shape[1], 16) ** 0.5
    return jnp.all(moved <= tolerance * safe_norm(vectors, axis=0))


@precise
def _holds_rows(span: Span, X: jax.Array) -> Any:
    """Whether projecting onto the span keeps X w. One built from other rows may not."""
    return isinstance(span, BasisSpan) and _is_fixed(span._project_dual, X.T)


def _reads_parameters(optimizer: Transformation, problem: Problem) -> bool:
    def update(params: Any, grad: Any, state: Any, value: jax.Array) -> Any:
        value_fn = Objective(problem, problem._train)
        return optimizer.update(grad, state, params, value=value, grad=grad, value_fn=value_fn)

    w0, value = problem.w0, jnp.zeros((), problem.y.dtype)
    return any(jax.tree.leaves(depends_on_first(update, w0, w0, optimizer.init(w0), value)))
