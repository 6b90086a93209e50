"""The reduced route: the loop in a basis of the data span."""

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import precise
from implicit_norms.core.types import Flag
from implicit_norms.geometry.bases import conditioned_bases
from implicit_norms.geometry.preconditioners import Diagonal, Scalar, same_norm
from implicit_norms.geometry.sets import Ball, Span, norm_ball
from implicit_norms.linalg.rank import is_resolved
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.routes.base import Plan, Request, Route
from implicit_norms.routes.eigenbasis import eigenbasis, refusal_unless
from implicit_norms.routes.proving import Reduction, holds_rows, is_fixed
from implicit_norms.routes.views import ModeView, ProjectedView, ReducedView, View, weighted_rows
from implicit_norms.transforms.projections import same_point


class ReducedRoute(Route):
    name = "reduced"
    summary = "the optimizer treats all directions alike, so it can run in the span of the data"
    premise = (
        "a basis that keeps every direction of the data, any span built from the training rows, "
        "and any ball in the optimizer's own norm around w0"
    )
    basis = "eigenbasis"

    def obstacle(self, request: Request) -> str | None:
        if isinstance(reduction := request.reduction, str):
            return reduction
        n, d = request.problem.X.shape
        bare = not (reduction.span or reduction.ball or reduction.coordinates)
        if request.differentiable and not (reduction.curvature and bare and n < d):
            return "its decomposition has no derivatives"
        return None

    def seconds(self, request: Request) -> float:
        reduction, (n, d) = request.reduction, request.problem.X.shape
        assert isinstance(reduction, Reduction)
        rows = request.batch_size or n
        if request.least_squares_obstacle is None:
            rows = 4
        elif n >= d and isinstance(reduction.preconditioner, Scalar | Diagonal):
            return float("inf")  # there are no fewer coordinates
        return request.speeds.decomposing(n, d) + request.loop_seconds(rows, min(n, d))

    @precise
    def plan(self, request: Request) -> Plan:
        problem, reduction = request.linear_problem, request.reduction
        assert isinstance(reduction, Reduction)
        if request.differentiable:
            return _differentiable_plan(problem, reduction)
        diagonal = request.least_squares_obstacle is None
        rows = weighted_rows(problem, problem.X) if diagonal else problem.X
        P = reduction.preconditioner
        found = eigenbasis(rows, P, request.answer, reduction.curvature)
        view: View
        solved: Problem
        if diagonal:
            view = ModeView(
                problem, found.basis, found.modes, found.singular, reduction.holds_start
            )
            solved = view.modes
        else:
            # U s, not X B: each column is then accurate relative to its own length.
            features = found.modes * found.singular[None, :]
            view = ReducedView(problem, found.basis, features, reduction.holds_start)
            solved = view.reduced_problem()
        valid = _sets_fit(problem, reduction, found.basis * (found.singular > 0)[None, :])
        if reduction.span is not None and not _feeds_back(reduction):
            view = ProjectedView(view, reduction.span)
        optimizer = reduction.whitened(_small_ball(reduction))
        anchor = found.modes[0] + found.modes[-1] / 3
        refusal = found.refusal
        if valid is not True:
            refusal = jnp.maximum(refusal, refusal_unless(valid))
        return Plan(solved, optimizer, view, refusal, anchor=anchor)


def _differentiable_plan(problem: LinearProblem, reduction: Reduction) -> Plan:
    (basis, _, _), condition = conditioned_bases(problem.X, reduction.preconditioner)
    view = ReducedView(problem, basis, problem.X @ basis, holds_start=False)
    refusal = refusal_unless(is_resolved(condition))
    return Plan(view.reduced_problem(), reduction.whitened(None), view, refusal)


def _feeds_back(reduction: Reduction) -> bool:
    """Whether later steps see the projection onto the span, which must then change nothing."""
    return reduction.ball is not None or reduction.holds_start


def _sets_fit(problem: LinearProblem, reduction: Reduction, basis: jax.Array) -> Flag:
    valid: Flag = True
    span, ball = reduction.span, reduction.ball
    for subspace in (span, reduction.coordinates):
        if subspace is not None:
            valid &= holds_rows(subspace, problem.X)
    if ball is not None:
        assert ball.preconditioner is not None
        valid &= same_norm(reduction.preconditioner, ball.preconditioner)
        valid &= same_point(ball.origin, problem.w0)
    if span is not None and _feeds_back(reduction):
        valid &= is_fixed(span.project_displacement, basis)
        valid &= (
            _holds_start(problem, span) if ball is None else same_point(span.origin, problem.w0)
        )
    return valid


def _holds_start(problem: LinearProblem, span: Span) -> Flag:
    """Whether the span passes through w0 and through 0, towards which weight decay pulls."""
    through_start = is_fixed(span.project_displacement, problem.weight_matrix(problem.w0))
    return through_start & same_point(span.origin, None)


def _small_ball(reduction: Reduction) -> Ball | None:
    ball, P = reduction.ball, reduction.preconditioner
    if ball is None:
        return None
    if isinstance(P, Scalar) and isinstance(ball.preconditioner, Scalar):
        return norm_ball(ball.radius * jnp.sqrt(ball.preconditioner.value / P.value))
    return norm_ball(ball.radius)
