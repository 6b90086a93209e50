"""The routes, fastest first, and the choice between them. The last is the plain loop."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from implicit_norms.core.checks import require_choice
from implicit_norms.models.network import count_entries
from implicit_norms.routes.base import Plan, Request, Route
from implicit_norms.routes.compressed import CompressedRoute
from implicit_norms.routes.deferred import DeferredRoute
from implicit_norms.routes.eigenbasis import Refusal
from implicit_norms.routes.reduced import ReducedRoute
from implicit_norms.routes.spectral import SpectralRoute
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


ROUTES: dict[str, Route] = {
    route.name: route
    for route in (
        SpectralRoute(),
        ReducedRoute(),
        CompressedRoute(),
        DeferredRoute(),
        GeneralRoute(),
    )
}


class Attempt(NamedTuple):
    """The routes that are still open to a run, and what its data said to the first of them.

    This is the retry policy of `train` and `sweep`: try, and if the data refuse, try `after`.
    """

    allowed: tuple[str, ...]
    answer: int = Refusal.NONE

    @classmethod
    def of(cls, route: str) -> "Attempt":
        require_choice(route, ("auto", *ROUTES), "route")
        return cls(tuple(ROUTES) if route == "auto" else (route,))

    def after(self, route: str, subject: str, refusal: int = Refusal.PREMISE) -> "Attempt":
        """What to try once `route` has been refused. It raises if nothing is left."""
        if refusal != Refusal.PREMISE:
            return Attempt(self.allowed, refusal)
        failed = ROUTES[route]
        fallen = {route} | {n for n, r in ROUTES.items() if r.basis and r.basis == failed.basis}
        if not (left := tuple(other for other in self.allowed if other not in fallen)):
            raise _refusal(subject, route, f"it needs {failed.premise}")
        return Attempt(left)


class Choice(NamedTuple):
    """A route, and what blocked each faster one."""

    route: Route
    obstacles: Mapping[str, str]


def _refusal(subject: str, route: str, cause: str) -> ValueError:
    return ValueError(f"{subject} cannot take the {route} route: {cause}. Use route='auto'.")


def choose_route(request: Request, attempt: Attempt, least_gain: float, subject: str) -> Choice:
    """The first allowed route that applies, and beats the plain loop by `least_gain` seconds."""
    obstacles: dict[str, str] = {}
    for name in attempt.allowed:
        route, obstacle = ROUTES[name], ROUTES[name].obstacle(request)
        if len(attempt.allowed) == 1 or name == "general":
            if obstacle:
                raise _refusal(subject, name, obstacle)
            return Choice(route, obstacles)
        if not obstacle:
            if route.seconds(request) + least_gain < ROUTES["general"].seconds(request):
                return Choice(route, obstacles)
            obstacle = "it would save no time on a problem of this size"
        obstacles[name] = obstacle
    raise AssertionError("The general route is always open.")


def explanation(taken: str, fell_back: bool, choices: Sequence[Choice]) -> str:
    """Why runs took a route, given the first choice of each of their optimizer's programs."""
    names = list(ROUTES)
    first = next((c for c in choices if (c.route.name == taken) != fell_back), None)
    causes = {} if first is None else dict(first.obstacles)
    if first is not None and fell_back:
        needs = first.route.premise or "its factorisation"
        causes[first.route.name] = f"the data, or the memory budget, do not allow {needs}"
    grouped: dict[str, list[str]] = {}
    for name in names[: names.index(taken)]:
        if name in causes:
            grouped.setdefault(causes[name], []).append(name)
    blocked = [f"Not {' or '.join(routes)}: {cause}." for cause, routes in grouped.items()]
    return " ".join([f"{taken.capitalize()}, because {ROUTES[taken].summary}.", *blocked])
