"""The optimizers that a config can name: their keys, and how each is built."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optax

from implicit_norms.core.checks import require
from implicit_norms.experiments.building import preconditioners as _preconditioners
from implicit_norms.experiments.building.preconditioners import POWER, build_preconditioner, rows
from implicit_norms.experiments.schema.axes import Tunable, split_axes, with_axes
from implicit_norms.experiments.schema.keys import (
    REQUIRED,
    Field,
    Settings,
    boolean,
    choice,
    fail,
    integer,
    number,
    read_selector,
    read_table,
    several,
    text,
)
from implicit_norms.geometry.jacobian_span import jacobian_span
from implicit_norms.geometry.sets import data_span, norm_ball
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.solutions.least_squares import min_norm_solution
from implicit_norms.solutions.max_margin import max_margin_solution
from implicit_norms.transforms.accelerated import accelerated_pgd
from implicit_norms.transforms.line_search import armijo_pgd
from implicit_norms.transforms.natural_gradient import natural_gradient
from implicit_norms.transforms.preconditioned import normalized_pgd, pgd
from implicit_norms.transforms.projections import projected, projected_pgd
from implicit_norms.transforms.second_order import full_matrix_adagrad, full_matrix_adam, newton
from implicit_norms.transforms.switching import switch_to_gd

_POSITIVE, _DECAY = number(above=0), number(least=0, below=1)
_RATE = {"learning_rate": Field(_POSITIVE, tunable=True)}
_DAMPING = {"damping": Field(_POSITIVE, tunable=True)}
_EPS = {"eps": Field(_POSITIVE, 1e-8, tunable=True)}
_MOMENTS = {"b1": Field(_DECAY, 0.9, tunable=True), "b2": Field(_DECAY, 0.999, tunable=True)}
_MOMENTUM = {"momentum": Field(_DECAY, None, tunable=True), "nesterov": Field(boolean, False)}
_FISHER = {
    "fisher": Field(choice(("training", "unlabeled"))),
    "fisher_rows": Field(integer(1), None),
    "refresh": Field(integer(1), None),
}
_DENSE = {"dense": Field(boolean, False)}
_MAY_PRECONDITION = {"preconditioner": Field(choice(_preconditioners.KINDS), None)}
_MUST_PRECONDITION = {"preconditioner": Field(choice(_preconditioners.KINDS))}


def _radius(value: Any, key: str) -> Any:
    return (choice(("max_margin",)) if isinstance(value, str) else _POSITIVE)(value, key)


_COMMON = {
    "name": Field(text, None),
    "kind": Field(text),
    "project": Field(several(choice(("span", "ball")), empty=True), ()),
    "switch_at": Field(integer(0), None, tunable=True),
}
_BALL = {"radius": Field(_radius, tunable=True), "mend": Field(boolean, True)}
_SWITCH = {
    "switch_learning_rate": Field(_POSITIVE, tunable=True),
    "switch_projects": Field(boolean, False),
}
# Keys that mean something only beside another, and what that other one is.
_NEEDS = {
    **dict.fromkeys(_BALL, 'project = ["ball"]'),
    **dict.fromkeys(_SWITCH, "switch_at"),
}


class _Parts(NamedTuple):
    """What an optimizer is built from, for one seed and one grid point."""

    problem: Any
    settings: Settings
    preconditioner: Any
    sets: list[Any]

    @property
    def rate(self) -> Any:
        return self.settings["learning_rate"]

    def pick(self, *names: str) -> Settings:
        return {name: self.settings[name] for name in names}

    def span(self) -> Any:
        problem = self.problem
        if isinstance(problem, LinearProblem):
            return data_span(problem.X)
        return jacobian_span(problem.predict, problem.w0, problem.X)

    def coordinates(self) -> Any:
        return None if self.settings["dense"] else self.span()


class _Kind(NamedTuple):
    fields: Mapping[str, Field]
    build: Callable[[_Parts], Any]
    projects_itself: bool = False


def _pgd(parts: _Parts) -> Any:
    return pgd(parts.rate, parts.preconditioner, **parts.pick(*_MOMENTUM))


def limit(problem: Any, preconditioner: Any) -> Any:
    """Where PGD ends: the smallest least-squares solution, or the maximum margin."""
    if problem.loss == "squared":
        targets = problem.y if problem.offset is None else problem.y - problem.offset
        return min_norm_solution(problem.X, targets, preconditioner)
    return _max_margin(problem, preconditioner).weights


def _max_margin(problem: Any, preconditioner: Any) -> Any:
    solution = problem.extras.get("max_margin")
    if solution is None or preconditioner is not None:
        solution = max_margin_solution(problem.X, problem.y, preconditioner)
    require(
        solution.separable,
        "The maximum margin needs separable training data, and these are not. Use more features, "
        "or give radius as a number.",
    )
    return solution


def _solution(parts: _Parts) -> Any:
    weights = limit(parts.problem, parts.preconditioner)
    return optax.stateless(lambda _, params: weights - params)


def _natural_gradient(parts: _Parts) -> Any:
    return natural_gradient(
        parts.rate,
        parts.problem.predict,
        rows(parts.problem, parts.settings["fisher"])[: parts.settings["fisher_rows"]],
        loss="logistic" if parts.problem.loss == "logistic" else "squared",
        **parts.pick("damping", "power", "refresh"),
    )


# These stay in the span anyway; saying so spares them a d x d matrix.
IN_SPAN_COORDINATES = ("newton", "full_matrix_adagrad", "full_matrix_adam")
_KINDS = {
    "sgd": _Kind(_RATE | _MOMENTUM, _pgd),
    "pgd": _Kind(_RATE | _MOMENTUM | _MUST_PRECONDITION, _pgd),
    "projected_pgd": _Kind(
        _RATE | _MUST_PRECONDITION,
        lambda p: projected_pgd(p.rate, p.preconditioner, p.span()),
    ),
    "accelerated_pgd": _Kind(
        _RATE | _MAY_PRECONDITION,
        lambda p: accelerated_pgd(p.rate, p.preconditioner, *p.sets),
        projects_itself=True,
    ),
    "normalized_pgd": _Kind(
        _RATE | _MAY_PRECONDITION, lambda p: normalized_pgd(p.rate, p.preconditioner)
    ),
    "armijo_pgd": _Kind(_RATE | _MAY_PRECONDITION, lambda p: armijo_pgd(p.rate, p.preconditioner)),
    "natural_gradient": _Kind(_RATE | _FISHER | _DAMPING | POWER, _natural_gradient),
    "newton": _Kind(
        _RATE | _DAMPING | _DENSE,
        lambda p: newton(p.rate, span=p.coordinates(), **p.pick("damping")),
    ),
    "full_matrix_adagrad": _Kind(
        _RATE | _EPS | _DENSE,
        lambda p: full_matrix_adagrad(p.rate, span=p.coordinates(), **p.pick("eps")),
    ),
    "full_matrix_adam": _Kind(
        _RATE | _MOMENTS | _EPS | _DENSE,
        lambda p: full_matrix_adam(p.rate, span=p.coordinates(), **p.pick("b1", "b2", "eps")),
    ),
    # The textbook Adagrad. Optax's default accumulator shrinks the first steps.
    "adagrad": _Kind(_RATE, lambda p: optax.adagrad(p.rate, 0.0, 1e-20)),
    "adam": _Kind(
        _RATE | _MOMENTS | _EPS, lambda p: optax.adam(p.rate, **p.pick("b1", "b2", "eps"))
    ),
    "cocob": _Kind({}, lambda p: optax.contrib.cocob()),
    "solution": _Kind(_MAY_PRECONDITION, _solution),
}
ALL_FIELDS = {
    **{name: field for kind in _KINDS.values() for name, field in kind.fields.items()},
    **_preconditioners.FIELDS,
    **_COMMON,
    **_BALL,
    **_SWITCH,
}


def read_optimizer(given: Settings, key: str, grid: Settings) -> Tunable:
    """Checks one [[optimizers]] table."""
    kind = read_selector(given, key, "kind", _KINDS, ALL_FIELDS)
    fields = {**_COMMON, **_KINDS[kind].fields}
    needs = dict(_NEEDS)
    if "preconditioner" in fields:
        needs |= dict.fromkeys(_preconditioners.FIELDS, "a preconditioner that takes it")
        if "preconditioner" in given or fields["preconditioner"].default is REQUIRED:
            name = read_selector(given, key, "preconditioner", _preconditioners.KINDS, ALL_FIELDS)
            fields |= _preconditioners.KINDS[name].fields
    if "ball" in _COMMON["project"].read(given.get("project", []), f"{key}.project"):
        fields |= _BALL
    if "switch_at" in given or ("switch_at" in grid and _SWITCH.keys() & given):
        fields |= _SWITCH
    for name in given:
        if name in needs and name not in fields:
            fail(f"{key}.{name}", f"has no effect unless {needs[name]} is set too")
    # A shared switch_at must not make every optimizer switch.
    shared = [name for name in grid if name != "switch_at" or "switch_projects" in fields]
    settings = read_table(given, key, fields, shared)
    if settings.get("nesterov") and settings.get("momentum", True) is None:
        fail(f"{key}.nesterov", "has no effect unless momentum is set too")
    return split_axes({**settings, "name": settings["name"] or kind}, fields, grid)


def _plainly_projected(optimizer: Any, *sets: Any) -> Any:
    """Projection as Vaswani et al. print it, which has false fixed points around Adam."""

    def update(step: Any, params: Any) -> Any:
        moved = functools.reduce(lambda w, s: s.project(w), sets, optax.apply_updates(params, step))
        return optax.tree.sub(moved, params)

    return optax.chain(optimizer, optax.stateless(update))


def _build(problem: Any, settings: Settings) -> Any:
    parts = _Parts(problem, settings, build_preconditioner(problem, settings), [])
    if "span" in settings["project"]:
        parts.sets.append(parts.span())
    if "ball" in settings["project"]:
        radius = settings["radius"]
        if isinstance(radius, str):
            radius = 1 / _max_margin(problem, parts.preconditioner).margin
        origin = None if isinstance(problem, LinearProblem) else problem.w0
        parts.sets.append(norm_ball(radius, parts.preconditioner, origin=origin))
    kind = _KINDS[settings["kind"]]
    optimizer = kind.build(parts)
    if parts.sets and not kind.projects_itself:
        keep = projected if settings.get("mend", True) else _plainly_projected
        optimizer = keep(optimizer, *parts.sets)
    if settings["switch_at"] is None:
        return optimizer
    return switch_to_gd(
        optimizer,
        settings["switch_learning_rate"],
        settings["switch_at"],
        project=parts.span() if settings["switch_projects"] else None,
    )


def optimizer_factory(optimizer: Tunable) -> Callable[..., Any]:
    """Returns the function from a problem, and the optimizer's axes, to its transformation."""
    return with_axes(_build, optimizer)
