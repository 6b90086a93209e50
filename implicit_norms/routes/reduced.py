"""The reduced route: the loop in a basis of the data span.

A gradient of a linear model is a combination of the training rows. An optimizer that treats all
directions alike therefore never leaves their span, which has at most n dimensions. So the same
optimizer, run on n coordinates, takes the same steps. In the eigenbasis the squared loss is also
diagonal, and a step costs O(n). If the optimizer reads its parameters, as a weight decay does, one
more coordinate holds the part of w0 that lies outside the span.
"""

import functools

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import epsilon, precise, safe_norm
from implicit_norms.core.checks import is_concrete
from implicit_norms.core.types import Flag, PyTree
from implicit_norms.geometry.bases import conditioned_bases
from implicit_norms.geometry.preconditioners import Diagonal, Scalar, same_norm
from implicit_norms.geometry.sets import Ball, Span, norm_ball
from implicit_norms.linalg.rank import is_resolved
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.routes.base import Plan, Request, Route
from implicit_norms.routes.eigenbasis import (
    Eigenbasis,
    Refusal,
    eigenbasis,
    refusal_if_in_doubt,
    refusal_unless,
)
from implicit_norms.routes.premises import held_constant, is_constant
from implicit_norms.routes.proving import Reduction, holds_rows, is_fixed
from implicit_norms.routes.views import ModeView, ProjectedView, ReducedView, View, weighted_rows
from implicit_norms.tracing.staging import shapes_of, trace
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
        if request.differentiable and reduction.curvature and not (bare and n < d):
            return "its basis has derivatives only for wide data, with no span or ball"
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

    def plan(self, request: Request) -> Plan:
        problem, reduction = request.linear_problem, request.reduction
        assert isinstance(reduction, Reduction)
        if request.differentiable and reduction.curvature:
            plan, view = _differentiable_plan(problem, reduction)
        else:
            plan, view = plan_in_eigenbasis(request, reduction)
        return plan._replace(opt_state=lambda at: own_state(request, view, at.opt_state))


@precise
def plan_in_eigenbasis(request: Request, reduction: Reduction) -> tuple[Plan, ReducedView]:
    """The plan, and its view before any projection."""
    problem, diagonal = request.linear_problem, request.least_squares_obstacle is None

    def decomposed(answer: int) -> Eigenbasis:
        rows = weighted_rows(problem, problem.X) if diagonal else problem.X
        return eigenbasis(rows, reduction.preconditioner, answer, reduction.curvature)

    def at_best() -> tuple[Eigenbasis, Flag]:
        """A traced caller cannot be sent back to try again."""
        quick = decomposed(Refusal.NONE)
        from_rows = functools.partial(decomposed, Refusal.NEEDS_ROWS)
        found = jax.lax.cond(quick.refusal > int(Refusal.PREMISE), from_rows, lambda: quick)
        return found, found.refusal == 0

    def sets_fit() -> Flag:
        return _sets_fit(problem, reduction, found.basis * (found.singular > 0)[None, :])

    if request.differentiable:
        found, holds = held_constant(at_best)
        if reduction.span or reduction.ball:
            holds &= held_constant(lambda: (None, sets_fit()))[1]
        if diagonal:  # the root of a weight of 0 would send back NaN, even from an unused branch
            problem = problem._replace(sample_weight=jax.lax.stop_gradient(problem.sample_weight))
    else:
        found = decomposed(request.answer)
    reduced: ReducedView
    solved: Problem
    if diagonal:
        reduced = ModeView(problem, found.basis, found.modes, found.singular, reduction.holds_start)
        solved = reduced.modes
    else:
        # U s, not X B: each column is then accurate relative to its own length.
        features = found.modes * found.singular[None, :]
        reduced = ReducedView(problem, found.basis, features, reduction.holds_start)
        solved = reduced.reduced_problem()
    refusal: jax.Array | None = found.refusal
    if request.differentiable:
        refusal = refusal_if_in_doubt(holds & _follows_start(reduced, reduction, found))
    elif (valid := sets_fit()) is not True:
        refusal = jnp.maximum(found.refusal, refusal_unless(valid))
    view: View = reduced
    if reduction.span is not None and not _feeds_back(reduction):
        view = ProjectedView(view, reduction.span)
    optimizer = reduction.whitened(_small_ball(reduction))
    anchor = found.modes[0] + found.modes[-1] / 3
    return Plan(solved, optimizer, view, refusal, anchor=anchor), reduced


def _follows_start(view: ReducedView, reduction: Reduction, found: Eigenbasis) -> Flag:
    """The basis holds the direction of w0's part outside the span, which jumps where that is 0."""
    features, rank = found.basis.shape
    if not reduction.holds_start or rank == features or is_concrete(view.problem.w0):
        return True
    is_outside = jnp.max(view.start[-1]) > epsilon(view.start) ** 0.5 * safe_norm(view.start)
    return is_outside | is_constant(view.problem.w0)


def own_state(request: Request, view: ReducedView, state: PyTree) -> PyTree:
    """The state of the user's optimizer, from that of the one in the basis. None if not known."""
    reduction = request.reduction
    assert isinstance(reduction, Reduction)
    # A projection has no state of its own, and one onto the span changes no gradient.
    like = trace(request.optimizer.init, shapes_of(request.problem.w0)).shapes
    if reduction.proof is not None:
        return reduction.proof.own_state(state, view.vector, like, request.steps)
    leaves = []
    for part in jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, optax.TraceState)):
        if isinstance(part, optax.TraceState):  # the momentum of `pgd`, which is a sum of steps
            leaves += jax.tree.leaves(view.vector(part.trace))
        elif part.ndim:
            return None
        else:  # counts and step sizes are the same in any basis
            leaves.append(part)
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _differentiable_plan(problem: LinearProblem, reduction: Reduction) -> tuple[Plan, ReducedView]:
    """In a basis that moves with the data, since the plain loop would need a d x d matrix."""
    (basis, _, _), condition = conditioned_bases(problem.X, reduction.preconditioner)
    view = ReducedView(problem, basis, problem.X @ basis, holds_start=False)
    refusal = refusal_unless(is_resolved(condition))
    return Plan(view.reduced_problem(), reduction.whitened(None), view, refusal), view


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
