"""The compressed route: the squared loss on tall data, from one QR factorisation.

If [X y] = Q R, then |X w - y| is the same on the d + 1 rows of R as on all n rows, for every w.
The parameters do not change, so this serves any optimizer, Adam included.
"""

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import precise
from implicit_norms.core.compiler import jit
from implicit_norms.problems.base import Split
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.routes.base import Plan, Request, Route, nonlinearity
from implicit_norms.routes.eigenbasis import refusal_if_in_doubt
from implicit_norms.routes.premises import held_constant
from implicit_norms.routes.views import Reading, View, weighted_rows


class CompressedRoute(Route):
    name = "compressed"
    summary = "a triangular factor of the data has the same squared loss in fewer rows"

    def obstacle(self, request: Request) -> str | None:
        if obstacle := nonlinearity(request.problem) or request.least_squares_obstacle:
            return obstacle
        n, columns = _joined_shape(request.linear_problem)
        if n <= columns:
            return "there are no more examples than features and outputs"
        if request.needs_each_example:
            return "the optimizer takes a gradient for each example"
        return None

    def seconds(self, request: Request) -> float:
        (n, columns), speeds = _joined_shape(request.linear_problem), request.speeds
        factorising = max(8 * n * columns**2 / speeds.decomposition_flops, speeds.column_seconds)
        return factorising + request.loop_seconds(columns, columns)

    def plan(self, request: Request) -> Plan:
        problem = request.linear_problem

        def factorised() -> tuple[tuple[jax.Array, jax.Array], bool]:
            y = problem.y if problem.offset is None else problem.y - problem.offset
            return _compressed(weighted_rows(problem, problem.X), weighted_rows(problem, y)), True

        (X, y), holds = held_constant(factorised) if request.differentiable else factorised()
        small = problem._replace(X=X, y=y, offset=None, sample_weight=None)
        view = _CompressedView(problem, small)
        return Plan(small, request.optimizer, view, refusal_if_in_doubt(holds))


def _joined_shape(problem: LinearProblem) -> tuple[int, int]:
    n, d = problem.X.shape
    return n, d + problem.y.size // n


@jit
@precise
def _compressed(X: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """R of [X y] = Q R, scaled to keep the mean. Its last rows keep the residual's constant."""
    R = jnp.linalg.qr(jnp.hstack([X, y.reshape(len(y), -1)]), mode="r")
    R *= (len(R) / len(X)) ** 0.5
    return R[:, : X.shape[1]], R[:, X.shape[1] :].reshape(-1, *y.shape[1:])


class _CompressedView(View):
    def __init__(self, problem: LinearProblem, small: LinearProblem) -> None:
        super().__init__(problem)
        self._small = small

    def loss(self, split: Split) -> Reading:
        if not self.is_training(split):
            return super().loss(split)
        return View(self._small).loss(self._small.training_split)
