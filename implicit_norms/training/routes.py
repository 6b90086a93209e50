"""Choosing, and taking, the cheapest exact way to what the plain loop would compute."""

import collections
import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import any_lane, epsilon, precise, safe_norm
from implicit_norms.core.checks import jit_with_checks
from implicit_norms.core.flatten import Columns
from implicit_norms.geometry.preconditioners import Diagonal, Preconditioner, Scalar, same_norm
from implicit_norms.geometry.sets import Ball, BasisSpan, Span, norm_ball
from implicit_norms.problems.base import BatchObjective, Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.tracing.staging import depends_on_first
from implicit_norms.training.loop import run_loop
from implicit_norms.training.metrics import Metric, has_diverged, is_built_in, measurer
from implicit_norms.training.spectral import eigenbasis, response
from implicit_norms.training.views import EigenView, ProjectedView, ReducedView, View
from implicit_norms.transforms.base import (
    Covariant,
    InSpan,
    Transformation,
    description_of,
)
from implicit_norms.transforms.projections import same_point

ROUTES = ("spectral", "reduced", "deferred", "general")
NEEDS = {
    "spectral": "a squared loss, full batches, and inorm.pgd or projected_pgd with a constant step",
    "reduced": "one of this library's descent methods, with any span built from the training rows "
    "and any ball in its own norm around w0 (beside a ball, the span must be in that norm too)",
    "deferred": "inorm.projected with a span that holds the training rows, around an optimizer "
    "that does not read its parameters",
}
# The most numbers that the spectral route holds at once, per run, to evaluate metrics.
_SPECTRAL_WORKSPACE = 2**17
# Estimates, not measurements, for one seed on an accelerator. They affect only the choice of route.
_PRODUCT_RATE, _STEP_SECONDS = 1e13, 5e-6
_DECOMPOSITION_RATE, _COLUMN_SECONDS = 2e11, 5e-5


@dataclasses.dataclass(frozen=True)
class Request:
    """What to run, and what to keep of it."""

    recorded: tuple[int, ...]
    batch_size: int | None
    metrics: tuple[tuple[str, Metric], ...]
    keep_params: bool
    on_cpu: bool


class Outcome(NamedTuple):
    """One run. It counts only if `valid`: the data may show that a route is not exact."""

    metrics: dict[str, Any]
    diverged: Any
    params: Any
    valid: Any


def choose_route(
    problem: Problem,
    optimizer: Transformation,
    allowed: Collection[str],
    request: Request,
    runs: int,
) -> str:
    """The cheapest of the `allowed` routes that fits the optimizer, or else the general one.

    One decomposition would serve `runs` runs.
    """
    method = description_of(optimizer)
    if not isinstance(problem, LinearProblem) or method is None or not _is_exact_type(problem):
        return "general"
    if method.span is not None and not _acts_on_columns(method.span.columns, problem):
        return "general"
    if isinstance(method, Covariant) and _is_reducible(method, problem):
        forced, full_batch = "general" not in allowed, request.batch_size is None
        pays = forced or _decomposition_pays(problem, method, request, runs)
        solvable = method.linear is not None and problem.loss == "squared" and full_batch
        if "spectral" in allowed and pays and solvable:
            return "spectral"
        cheap_product = isinstance(method.preconditioner, Scalar | Diagonal)
        narrower = len(problem.X) < problem.X.shape[1] or not cheap_product
        if "reduced" in allowed and pays and (forced or narrower):
            return "reduced"
    if "deferred" not in allowed or method.span is None or method.unprojected is None:
        return "general"
    if isinstance(method, InSpan) and _reads_parameters(method.unprojected, problem):
        return "general"
    return "deferred"


def take_route(
    route: str, problem: Any, optimizer: Transformation, request: Request, key: jax.Array
) -> Outcome:
    method: Any = description_of(optimizer)
    if route == "spectral":
        rate, momentum, nesterov = method.linear
        # Tracing would take longer than the run itself, so it is cached where that is safe: a
        # user's own metric may close over values that change.
        cacheable = all(is_built_in(metric) for _, metric in request.metrics)
        solve = _cached_solve if cacheable else _solve
        P, span = method.preconditioner, method.span
        return solve(problem, P, span, rate, momentum, nesterov=bool(nesterov), request=request)
    view, solved, valid = View(problem), problem, True
    if route == "deferred":
        view, optimizer = ProjectedView(view, method.span), method.unprojected
        valid = _holds_rows(method.span, problem.X)
    elif route == "reduced":
        view, solved, optimizer, valid = _reduce(problem, method)
    steps: Any = np.array(request.recorded, np.int32)
    if valid is not True:  # an invalid run is discarded, so it need not take any steps
        steps = jnp.where(any_lane(jnp.logical_not(valid)), 0, steps)
    measure = measurer(dict(request.metrics), view)
    final, records = run_loop(solved, optimizer, measure, steps, request.batch_size, key)
    return _outcome(view, request, final, records, valid)


def _outcome(view: View, request: Request, final: Any, records: Any, valid: Any) -> Outcome:
    values, losses = records
    ordered = collections.OrderedDict((name, values[name]) for name, _ in request.metrics)
    params = view.params(final, jnp.asarray(request.recorded[-1])) if request.keep_params else None
    return Outcome(ordered, has_diverged(view.problem, final, losses), params, valid)


@precise
def _solve(
    problem: LinearProblem,
    P: Preconditioner,
    span: Span | None,
    rate: Any,
    momentum: Any,
    *,
    nesterov: bool,
    request: Request,
) -> Outcome:
    basis, features, valid = eigenbasis(problem.X, P)
    reduced = EigenView(problem, basis, features)
    view = reduced if span is None else ProjectedView(reduced, span)
    measure = measurer(dict(request.metrics), view)
    residual = problem.y - problem.outputs(problem.w0, problem.training_split)
    eigenvalues = jnp.sum(features**2, axis=0) / len(features)
    descent = features.T @ residual / len(features)

    def at(step: jax.Array) -> jax.Array:
        gain = response(eigenvalues, rate, momentum, step, nesterov, request.recorded[-1])
        return gain.reshape(-1, *[1] * (descent.ndim - 1)) * descent

    steps = jnp.asarray(request.recorded, jnp.int32)
    width = sum(leaf.size for leaf in jax.tree.leaves(problem.w0))
    together = max(1, min(len(steps), _SPECTRAL_WORKSPACE // width))
    records = jax.lax.map(lambda step: measure(at(step), step), steps, batch_size=together)
    valid &= span is None or _holds_rows(span, problem.X)
    return _outcome(view, request, at(steps[-1]), records, valid)


_cached_solve = jit_with_checks(_solve, static_argnames=("nesterov", "request"))


def _is_exact_type(problem: LinearProblem) -> bool:
    """Parameters stored in less than the data's type round at every step, which no route does."""
    return all(leaf.dtype == problem.X.dtype for leaf in jax.tree.leaves(problem.w0))


def _acts_on_columns(columns: Columns, problem: LinearProblem) -> bool:
    """Whether an operator's rows are X's columns, in X's order and alike for every output."""
    if columns.size is None:
        return not problem.columns.frozen
    whole = Columns.of_tree(problem.w0).leaves
    in_order = (columns.leaves or whole) == (problem.columns.leaves or whole)
    return columns.size == problem.X.shape[1] and in_order and not problem.columns.frozen


def _is_reducible(method: Covariant, problem: LinearProblem) -> bool:
    if not _acts_on_columns(method.preconditioner.columns, problem):
        return False
    if method.coordinates and not _acts_on_columns(method.coordinates.columns, problem):
        return False
    ball = method.ball
    return ball is None or same_norm(method.preconditioner, ball.preconditioner) is not False


def _decomposition_pays(
    problem: LinearProblem, method: Covariant, request: Request, runs: int
) -> bool:
    n, d = problem.X.shape
    rank = min(n, d)
    decomposition = 4 * n * d * rank + 40 * rank**3
    stored = sum(leaf.size for leaf in jax.tree.leaves(method.preconditioner))
    loop = runs * request.recorded[-1] * (4 * (request.batch_size or n) * d + 2 * stored)
    if method.curvature:
        return True
    if request.on_cpu:
        return decomposition < max(loop, 1e9)  # below a gigaflop, either way takes milliseconds
    # An accelerator multiplies matrices far faster than it decomposes them, column by column.
    stepping = max(loop / _PRODUCT_RATE, request.recorded[-1] * _STEP_SECONDS)
    return max(decomposition / _DECOMPOSITION_RATE, rank * _COLUMN_SECONDS) < stepping


@precise
def _reduce(problem: LinearProblem, method: Covariant) -> tuple[View, Problem, Transformation, Any]:
    P, span, ball = method.preconditioner, method.span, method.ball
    basis, features, valid = eigenbasis(problem.X, P)
    view = ReducedView(problem, basis, features)
    for subspace in (span, method.coordinates):
        if subspace is not None:
            valid &= _holds_rows(subspace, problem.X)
    small_ball: Ball | None = None
    if ball is not None:
        valid &= same_norm(P, ball.preconditioner) & same_point(ball.origin, problem.w0)
        if span is not None:  # the ball feeds the projection back, so it must change nothing
            valid &= _is_fixed(span.project_displacement, view.basis) & same_point(
                span.origin, problem.w0
            )
        radius = ball.radius
        if isinstance(P, Scalar) and isinstance(ball.preconditioner, Scalar):
            radius = radius * jnp.sqrt(ball.preconditioner.value / P.value)
        small_ball = norm_ball(radius)
    outer = view if span is None or ball is not None else ProjectedView(view, span)
    return outer, view.reduced, method.whitened(small_ball), valid


def _is_fixed(projector: Any, vectors: jax.Array) -> jax.Array:
    """Whether a projector leaves each column where it is, up to rounding."""
    moved = safe_norm(projector(vectors) - vectors, axis=0)
    tolerance = 32 * epsilon(vectors) * max(vectors.shape[1], 16) ** 0.5
    return jnp.all(moved <= tolerance * safe_norm(vectors, axis=0))


@precise
def _holds_rows(span: Span, X: jax.Array) -> Any:
    """Whether projecting onto the span keeps X w. One built from other rows may not."""
    if not isinstance(span, BasisSpan):
        return False
    # A span of low rank may have lost small columns, which an adaptive optimizer would rescale.
    lost = safe_norm(span.project_gradient(X.T) - X.T, axis=1) > 1e-3 * safe_norm(X, axis=0)
    return _is_fixed(span.project_gradient, X.T) & ((span.rank >= min(X.shape)) | ~jnp.any(lost))


def _reads_parameters(optimizer: Transformation, problem: Problem) -> bool:
    def update(params: Any, grad: Any, state: Any, value: jax.Array) -> Any:
        value_fn = BatchObjective(problem, problem.full_batch, None, jax.random.key(0))
        return optimizer.update(grad, state, params, value=value, grad=grad, value_fn=value_fn)

    w0, value = problem.w0, jnp.zeros((), problem.y.dtype)
    return any(jax.tree.leaves(depends_on_first(update, w0, w0, optimizer.init(w0), value)))
