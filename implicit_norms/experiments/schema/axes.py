"""Connects the tunable keys of a config to the grid axes of a sweep."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from implicit_norms.experiments.schema.keys import Field, Settings, axis_values


class Tunable(NamedTuple):
    """A table's settings, and apart from them the keys that take several values."""

    fixed: Settings
    axes: dict[str, tuple[Any, ...]]


def split_axes(settings: Settings, fields: Mapping[str, Field], grid: Settings) -> Tunable:
    """Takes each axis from the table itself, or else from [grid]."""
    axes = {}
    for name, field in fields.items():
        if name not in settings:
            axes[name] = axis_values(field.read, grid[name], f"grid.{name}")
        elif field.tunable and isinstance(settings[name], tuple):
            axes[name] = settings[name]
    return Tunable({name: value for name, value in settings.items() if name not in axes}, axes)


def with_axes(build: Callable[[Any, Settings], Any], table: Tunable) -> Callable[..., Any]:
    """Returns f(first, **axes), with the signature from which `sweep` learns its axes."""

    def factory(first: Any, /, **values: Any) -> Any:
        return build(first, {**table.fixed, **values})

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in ("first", *table.axes)]
    vars(factory)["__signature__"] = inspect.Signature(parameters)
    return factory
