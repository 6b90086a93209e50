"""What a metric is, and how a user's function becomes one.

A metric works in two stages. `prepare` gets a `View` of the problem, and does what all steps
share, outside the loop. It returns a reading, which the loop calls on each recorded `Snapshot`.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from implicit_norms.core.types import PyTree
from implicit_norms.problems.base import Problem
from implicit_norms.routes.views import Reading, Snapshot, View

# What a function may ask for by name, beside the grid's axes.
_OF_THE_RUN = ("params", "opt_state", "step", "batch_loss")


@dataclasses.dataclass(frozen=True)
class Metric:
    """What the functions of `inorm.metrics` return. Name it in the mapping `metrics=`.

    `arguments` names what it needs to know of the run and the grid. `solve` is costly work on the
    problem alone, which a sweep does once for all optimizers; `prepare` then gets its result too.
    """

    prepare: Callable[..., Reading]
    arguments: tuple[str, ...] = ()
    solve: Callable[[Problem], PyTree] | None = None

    def reading(self, name: str, view: View) -> Reading:
        if self.solve is None:
            return self.prepare(view)
        solved = view.problem.extras.get(f"metric {name}")
        return self.prepare(view, self.solve(view.problem) if solved is None else solved)

    @property
    def axes(self) -> tuple[str, ...]:
        return tuple(name for name in self.arguments if name not in _OF_THE_RUN)


def with_solutions(problem: Problem, metrics: Mapping[str, Metric]) -> Problem:
    """The problem, carrying what its metrics solve."""
    solved = {f"metric {name}": m.solve(problem) for name, m in metrics.items() if m.solve}
    return problem._replace(extras={**problem.extras, **solved}) if solved else problem


def named_arguments(function: Callable[..., PyTree], skipped: int) -> tuple[str, ...]:
    """The parameters after the first `skipped` that have no default."""
    try:
        parameters = list(inspect.signature(function).parameters.values())[skipped:]
    except ValueError:  # a built-in function may have no signature
        return ()
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return tuple(p.name for p in named if p.default is p.empty)


def argument_values(names: tuple[str, ...], view: View, at: Snapshot) -> dict[str, PyTree]:
    known = {**at.grid, "opt_state": at.opt_state, "step": at.step, "batch_loss": at.batch_loss}
    return {name: view.params(at) if name == "params" else known[name] for name in names}


def from_function(name: str, function: Callable[..., PyTree]) -> Metric:
    arguments = named_arguments(function, skipped=2)

    def prepare(view: View) -> Reading:
        def read(at: Snapshot) -> jax.Array:
            extra = argument_values(arguments, view, at)
            value = function(view.problem_at(at), view.params(at), **extra)
            if isinstance(value, dict) or value is None or jnp.iscomplexobj(jnp.asarray(value)):
                raise ValueError(f"The metric {name!r} must return a real scalar or array.")
            return jnp.asarray(value)

        return read

    return Metric(prepare, arguments)
