"""What a metric is, and how a user's function becomes one.

A metric works in two stages. `prepare` gets a `View` of the problem, and does what all steps
share, outside the loop. It returns a reading, which the loop calls on each recorded `Snapshot`.

A reading gives one array, so the loop and the checkpoints know nothing of pytrees. A pytree's
leaves are stacked, and their paths travel beside that array as the structure of a `Labelled`.
"""

import dataclasses
import inspect
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from implicit_norms.core.checks import require
from implicit_norms.core.layouts import leaf_labels
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import PyTree
from implicit_norms.problems.base import Problem
from implicit_norms.routes.views import Reading, Snapshot, View

# What a function may ask for by name, beside the grid's axes.
_OF_THE_RUN = ("params", "opt_state", "step", "batch_loss")


class Labelled(Node):
    """An array whose first axes have labels. `axes` pairs each one's dimension with them."""

    _static = ("axes",)

    def __init__(self, values: jax.Array, axes: Mapping[str, tuple[str, ...]]) -> None:
        self.values, self.axes = values, tuple(axes.items())


def as_recorded(value: PyTree) -> jax.Array | Labelled:
    """What a reading gave, as the loop records it."""
    return value if isinstance(value, Labelled) else jnp.asarray(value)


def by_label(records: jax.Array | Labelled) -> PyTree:
    """A metric over the steps, with a level of dictionaries for each labelled axis."""
    if not isinstance(records, Labelled):
        return records
    (_, labels), *others = records.axes
    parts = jnp.unstack(records.values, axis=1)
    return {
        label: by_label(Labelled(part, dict(others))) if others else part
        for label, part in zip(labels, parts, strict=True)
    }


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


def _is_array(value: PyTree) -> bool:
    try:
        jnp.asarray(value)
    except (TypeError, ValueError):
        return False
    return True


def _checked(name: str, value: PyTree) -> jax.Array | Labelled:
    """A function's value as an array, or as its leaves along a dimension of their paths."""
    message = f"The metric {name!r} must return a real scalar or array, or a pytree of them."
    if not isinstance(value, Mapping) and _is_array(value):
        require(not jnp.iscomplexobj(array := jnp.asarray(value)), message)
        return array
    leaves, labels = jax.tree.leaves(value), leaf_labels(value)
    require(bool(leaves) and all(_is_array(x) and not jnp.iscomplexobj(x) for x in leaves), message)
    for label, leaf in zip(labels, leaves, strict=True):
        require(
            jnp.shape(leaf) == jnp.shape(leaves[0]),
            f"The leaves of the metric {name!r} need one shape, but {labels[0]!r} has "
            f"{jnp.shape(leaves[0])} and {label!r} has {jnp.shape(leaf)}. Reduce each to a "
            "number, or record them as separate metrics.",
        )
    return Labelled(jnp.array(leaves), {f"{name}_leaf": labels})


def from_function(name: str, function: Callable[..., PyTree]) -> Metric:
    arguments = named_arguments(function, skipped=2)

    def prepare(view: View) -> Reading:
        def read(at: Snapshot) -> jax.Array | Labelled:
            extra = argument_values(arguments, view, at)
            return _checked(name, function(view.problem_at(at), view.params(at), **extra))

        return read

    return Metric(prepare, arguments)
