"""Grid axes, and which functions take them."""

import dataclasses
import inspect
import itertools
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from implicit_norms.core.checks import require, require_choice

# xarray's `.sel` takes the first three for its own; the rest name parts of the result.
RESERVED = (
    *("method", "tolerance", "drop", "indexers"),
    *("optimizer", "seed", "step", "parameter", "leaf", "params", "diverged", "ran", "route"),
)


@dataclasses.dataclass(frozen=True)
class Axis:
    """`values` is the coordinate. `own` holds the positions of each optimizer's own values."""

    name: str
    values: tuple[Any, ...]
    static: bool
    own: Mapping[str, tuple[int, ...]] | None = None

    def positions(self, optimizer: str | None = None) -> tuple[int, ...]:
        if self.own is None or optimizer is None:
            return tuple(range(len(self.values)))
        return self.own[optimizer]

    def describe(self) -> Any:
        """The values as they were given, in a form that JSON holds."""
        values = [v if isinstance(v, int | float | str | None) else str(v) for v in self.values]
        if self.own is None:
            return values
        return {name: [values[i] for i in mine] for name, mine in self.own.items()}


def points(axes: Collection[Axis], optimizer: str | None = None) -> Iterator[dict[str, int]]:
    """Every combination of positions along the axes."""
    names = [axis.name for axis in axes]
    for positions in itertools.product(*(axis.positions(optimizer) for axis in axes)):
        yield dict(zip(names, positions, strict=True))


def positions(axes: Collection[Axis], optimizer: str | None = None) -> dict[str, np.ndarray]:
    """`points` as a column for each axis."""
    columns = np.meshgrid(*(axis.positions(optimizer) for axis in axes), indexing="ij")
    return {axis.name: column.ravel() for axis, column in zip(axes, columns, strict=True)}


def values_of(axis: Axis) -> np.ndarray:
    """A traced axis's values, as integers if they can all be counts, else as floats."""
    # As integers, 10 ** -2 would be 0 and a large value would wrap around.
    counts = all(isinstance(value, int) and 0 <= value < 2**31 for value in axis.values)
    values = np.asarray(axis.values, int if counts else float)
    return values.astype(jax.dtypes.canonicalize_dtype(values.dtype))


def padded_chunks(count: int, most: int) -> np.ndarray:
    """Indices in equal rows, so that one program serves all. The last index repeats to fill."""
    chunks = -(-count // most)
    return np.minimum(np.arange(chunks * -(-count // chunks)), count - 1).reshape(chunks, -1)


@dataclasses.dataclass(frozen=True)
class Factory:
    """A user's function, the axes that it names, and whether it takes the problem or key first."""

    function: Callable[..., Any]
    axes: tuple[str, ...]
    takes_subject: bool

    @classmethod
    def of(cls, function: Any, axes: Collection[str], owner: str) -> "Factory":
        if hasattr(function, "init") and hasattr(function, "update"):
            return cls(lambda: function, (), False)
        if not callable(function):
            raise TypeError(f"{owner} must be a function, not a {type(function).__name__}.")
        signature = inspect.signature(function).parameters.values()
        named = [p for p in signature if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        first = named[0] if named else None
        subject = (
            first is not None
            and first.kind is not first.KEYWORD_ONLY
            and first.name not in (*axes, "learning_rate")
        )
        for parameter in named[subject:]:
            if parameter.default is parameter.empty and parameter.name not in axes:
                raise ValueError(
                    f"{owner} takes {parameter.name!r}, but the grid has no such axis "
                    f"(it has: {', '.join(axes) or 'none'})."
                )
        return cls(function, tuple(p.name for p in named[subject:] if p.name in axes), subject)

    def __call__(self, subject: Any, values: Mapping[str, Any]) -> Any:
        arguments = (subject,) if self.takes_subject else ()
        return self.function(*arguments, **{name: values[name] for name in self.axes})


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _listed(name: str, given: Any) -> list[Any]:
    if isinstance(given, str) or np.isscalar(given) or getattr(given, "ndim", 1) == 0:
        raise ValueError(f"The grid axis {name!r} must be a list of values, not {given!r}.")
    values = [
        value.item() if isinstance(value, np.generic | jax.Array) and value.ndim == 0 else value
        for value in (np.asarray(given) if isinstance(given, jax.Array) else given)
    ]
    require(len(values) > 0, f"The grid axis {name!r} is empty; give it at least one value.")
    for value in values:
        if not isinstance(value, numbers.Real | str | tuple | None):
            raise ValueError(
                f"The grid axis {name!r} holds a {type(value).__name__}. Values must be numbers, "
                "strings, tuples or None; look other objects up by name inside the factory."
            )
        require(value == value, f"The grid axis {name!r} holds NaN.")
    require(len(set(values)) == len(values), f"The grid axis {name!r} repeats a value.")
    return values


def make_axes(
    grid: Mapping[str, Any],
    static: Collection[str],
    problem_axes: Collection[str],
    optimizers: Mapping[str, Factory],
) -> dict[str, Axis]:
    for name in static:
        require_choice(name, grid, "static axis")
    axes = {}
    for name, given in grid.items():
        require(name not in RESERVED, f"A grid axis cannot be named {name!r}; rename it.")
        users = [label for label, factory in optimizers.items() if name in factory.axes]
        require(
            bool(users) or name in problem_axes,
            f"Nothing takes the grid axis {name!r}: no optimizer factory and no problem function "
            "has an argument of that name.",
        )
        own = None
        if isinstance(given, Mapping):
            require(
                name not in problem_axes,
                f"The problem takes the axis {name!r}, so all optimizers must share its values.",
            )
            require(
                set(given) == set(users),
                f"The axis {name!r} has values for {sorted(given)}, but the optimizers that take "
                f"it are {sorted(users)}.",
            )
            lists = {label: _listed(name, values) for label, values in given.items()}
            values = list(dict.fromkeys(itertools.chain(*lists.values())))
            values = sorted(values) if all(map(_is_number, values)) else values
            own = {label: tuple(map(values.index, mine)) for label, mine in lists.items()}
        else:
            values = _listed(name, given)
        is_static = name in static or not all(map(_is_number, values))
        axes[name] = Axis(name, tuple(values), is_static, own)
    return axes


def as_seeds(seeds: Any) -> np.ndarray:
    message = f"seeds must be a positive count or a list of distinct whole numbers, not {seeds!r}."
    if isinstance(seeds, numbers.Number):
        require(isinstance(seeds, numbers.Integral) and int(seeds) > 0, message)
        seeds = range(seeds)  # type: ignore[call-overload]
    array = np.asarray(list(seeds))
    require(array.ndim == 1 and array.size > 0 and array.dtype.kind in "iu", message)
    require(len(np.unique(array)) == len(array), message)
    require((array >= 0) & (array < 2**32), "Each seed must lie between 0 and 2**32 - 1.")
    return array
