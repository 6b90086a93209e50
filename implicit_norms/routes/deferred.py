"""The deferred route: a projection in every step, applied only at the recorded ones.

What a projection onto the span of the rows removes, no prediction and no gradient can see. So an
optimizer that never reads its parameters takes the same steps without it, and the many projections
of a run equal one at the end.
"""

import jax
import jax.numpy as jnp

from implicit_norms.core.types import Params, PyTree
from implicit_norms.problems.base import BatchObjective, Problem
from implicit_norms.routes.base import Plan, Request, Route, nonlinearity
from implicit_norms.routes.eigenbasis import refusal_unless
from implicit_norms.routes.proving import acts_on_columns, holds_rows
from implicit_norms.routes.views import ProjectedView, View
from implicit_norms.tracing.staging import depends_on_first
from implicit_norms.transforms.base import InSpan, Transformation, description_of
from implicit_norms.transforms.conventions import extra_arguments


class DeferredRoute(Route):
    name = "deferred"
    summary = "the projection changes no gradient, so it is applied only at recorded steps"
    premise = "a span that holds the training rows"

    def obstacle(self, request: Request) -> str | None:
        method, problem = description_of(request.optimizer), request.problem
        if method is None or method.span is None or method.unprojected is None:
            return "the optimizer is not inorm.projected(optimizer, span)"
        if obstacle := nonlinearity(problem):
            return obstacle
        if request.differentiable or request.needs_state:
            return "derivatives, or the optimizer's state, would not be those of the plain loop"
        if not acts_on_columns(method.span.columns, request.linear_problem):
            return "its span does not act on exactly the columns of X"
        if request.needs_each_example:
            return "the optimizer takes a gradient for each example"
        if problem.penalty_fn is not None:
            return "the projection would change the penalty"
        if isinstance(method, InSpan) and _reads_parameters(method.unprojected, problem):
            return "the optimizer inside the projection reads its parameters"
        return None

    def seconds(self, request: Request) -> float:
        n, d = request.problem.X.shape
        return request.loop_seconds(request.batch_size or n, d)

    def plan(self, request: Request) -> Plan:
        method, problem = description_of(request.optimizer), request.problem
        assert method is not None and method.span is not None and method.unprojected is not None
        view = ProjectedView(View(problem), method.span)
        refusal = refusal_unless(holds_rows(method.span, problem.X))
        return Plan(problem, method.unprojected, view, refusal)


def _reads_parameters(optimizer: Transformation, problem: Problem) -> bool:
    def update(params: Params, grad: Params, state: PyTree, value: jax.Array) -> PyTree:
        value_fn = BatchObjective(problem, params, problem.full_batch, None, jax.random.key(0))
        return optimizer.update(
            grad, state, params, **extra_arguments(state, value, grad, value_fn)
        )

    w0, value = problem.w0, jnp.zeros((), problem.X.dtype)
    return any(jax.tree.leaves(depends_on_first(update, w0, w0, optimizer.init(w0), value)))
