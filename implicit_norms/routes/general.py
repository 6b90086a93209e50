"""The general route: the plain loop."""

from implicit_norms.models.network import count_entries
from implicit_norms.routes.base import Plan, Request, Route
from implicit_norms.routes.views import View
from implicit_norms.transforms.base import Covariant, description_of


class GeneralRoute(Route):
    name = "general"
    summary = "the plain loop works for any problem and optimizer"

    def obstacle(self, request: Request) -> None:
        return None

    def seconds(self, request: Request) -> float:
        """For a linear problem, which is all that another route could take."""
        (n, d), method = request.problem.X.shape, description_of(request.optimizer)
        rows = request.batch_size or n
        if method is not None and method.span is not None:
            rows += min(n, d)
        if isinstance(method, Covariant):
            if method.curvature and (method.coordinates is None or n >= d):
                return float("inf")  # a d x d matrix would let rounding leave the span
            rows += count_entries(method.preconditioner) // (2 * d)
        return request.loop_seconds(rows, d)

    def plan(self, request: Request) -> Plan:
        return Plan(request.problem, request.optimizer, View(request.problem))
