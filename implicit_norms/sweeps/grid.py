"""Grid axes, and which functions take them."""

import dataclasses
import functools
import inspect
import itertools
import math
import numbers
import operator
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TypeAlias

import jax
import numpy as np

from implicit_norms.core.checks import require, require_choice
from implicit_norms.core.types import GridValue, Json, PyTree

# xarray's `.sel` takes the first four for its own; the rest name parts of the result.
RESERVED = (
    *("method", "tolerance", "drop", "indexers", "optimizer", "seed", "step", "parameter"),
    *("leaf", "params", "diverged", "ran", "route", "route_reason"),
)
# Arguments of `sweep`, which an axis of the same name would seem to set.
_SETTINGS = ("steps", "seeds", "record")
_MOST_SEEDS = _MOST_VALUES = 10**7

# A list of values, or one list for each optimizer.
AxisLike: TypeAlias = Iterable[GridValue] | Mapping[str, Iterable[GridValue]]


@dataclasses.dataclass(frozen=True)
class Axis:
    """`values` is the coordinate. `own` holds the positions of each optimizer's own values."""

    name: str
    values: tuple[GridValue, ...]
    static: bool = False
    of_problem: bool = False
    own: Mapping[str, tuple[int, ...]] | None = None

    def positions(self, optimizer: str | None = None) -> tuple[int, ...]:
        if self.own is None or optimizer is None:
            return tuple(range(len(self.values)))
        return self.own[optimizer]

    @functools.cached_property
    def traced_values(self) -> np.ndarray:
        """Whole numbers are floats too: as int32, 10 ** -k would be 0 and products would wrap."""
        if self.name == "seed":
            return np.asarray(self.values, np.uint32)
        with np.errstate(over="ignore"):
            return np.asarray(self.values, float).astype(jax.dtypes.canonicalize_dtype(float))

    def describe(self) -> Json:
        """The values as they were given, in a form that JSON holds."""
        values = [v if isinstance(v, int | float | str | None) else str(v) for v in self.values]
        if self.own is None:
            return values
        return {name: [values[i] for i in mine] for name, mine in self.own.items()}


def as_text(value: GridValue) -> str:
    """The same for equal values, such as 1 and 1.0."""
    whole = isinstance(value, float) and value.is_integer()
    return repr(int(value) if whole else value)  # type: ignore[arg-type]


def points(axes: Collection[Axis], optimizer: str | None = None) -> Iterator[dict[str, int]]:
    """Every combination of positions along the axes."""
    names = [axis.name for axis in axes]
    for positions in itertools.product(*(axis.positions(optimizer) for axis in axes)):
        yield dict(zip(names, positions, strict=True))


def positions(axes: Collection[Axis], optimizer: str | None = None) -> dict[str, np.ndarray]:
    """`points` as a column for each axis."""
    columns = np.meshgrid(*(axis.positions(optimizer) for axis in axes), indexing="ij")
    return {axis.name: column.ravel() for axis, column in zip(axes, columns, strict=True)}


def padded_chunks(count: int, most: int) -> np.ndarray:
    """Indices in equal rows, so that one program serves all. The last index repeats to fill."""
    chunks = -(-count // most)
    return np.minimum(np.arange(chunks * -(-count // chunks)), count - 1).reshape(chunks, -1)


@functools.lru_cache(64)
def unpadded_chunks(count: int, most: int) -> list[np.ndarray]:
    """The same rows without the repeats."""
    return [np.arange(row[0], row[-1] + 1) for row in padded_chunks(count, most)]


@dataclasses.dataclass(frozen=True)
class Factory:
    """A user's function, the axes that it takes, and whether it takes the problem or key first.

    `fixed` names axes that it could take, but to which `functools.partial` has given a value.
    """

    function: Callable[..., PyTree]
    axes: tuple[str, ...]
    takes_subject: bool
    fixed: tuple[str, ...] = ()

    @classmethod
    def of(cls, function: PyTree, axes: Collection[str], owner: str) -> "Factory":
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
        wanted = [p.name for p in named[subject:] if p.name in axes]
        bound = function.keywords if isinstance(function, functools.partial) else {}
        free = tuple(name for name in wanted if name not in bound)
        return cls(function, free, subject, tuple(name for name in wanted if name in bound))

    def also_taking(self, names: Collection[str]) -> "Factory":
        """With those of its fixed axes that are among `names`."""
        return dataclasses.replace(self, axes=(*self.axes, *(n for n in self.fixed if n in names)))

    def __call__(self, subject: object, values: Mapping[str, GridValue]) -> PyTree:
        arguments = (subject,) if self.takes_subject else ()
        return self.function(*arguments, **{name: values[name] for name in self.axes})


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _listed(name: str, given: PyTree) -> list[GridValue]:
    if isinstance(given, str) or np.isscalar(given) or getattr(given, "ndim", 1) == 0:
        raise ValueError(f"The grid axis {name!r} must be a list of values, not {given!r}.")
    if hasattr(given, "__len__") and len(given) > _MOST_VALUES:
        raise ValueError(f"The grid axis {name!r} has more than {_MOST_VALUES:,} values.")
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


def _is_traceable(value: GridValue) -> bool:
    """Whether JAX's float type holds it, as it does not every whole number."""
    if isinstance(value, int) and not isinstance(value, bool):
        return abs(value) <= 2 ** (np.finfo(jax.dtypes.canonicalize_dtype(float)).nmant + 1)
    return _is_number(value)


def make_axis(name: str, given: AxisLike, static: bool = False, of_problem: bool = False) -> Axis:
    own = None
    if isinstance(given, Mapping):
        lists = {label: _listed(name, values) for label, values in given.items()}
        values: PyTree = list(dict.fromkeys(itertools.chain(*lists.values())))
        values = sorted(values) if all(map(_is_number, values)) else values
        places = {value: place for place, value in enumerate(values)}
        own = {label: tuple(places[value] for value in mine) for label, mine in lists.items()}
    else:
        values = _listed(name, given)
    return Axis(name, tuple(values), static or not all(map(_is_traceable, values)), of_problem, own)


def make_axes(
    grid: Mapping[str, AxisLike],
    static: Collection[str],
    problem_axes: Collection[str],
    optimizers: Mapping[str, Factory],
    metric_axes: Collection[str],
) -> dict[str, Axis]:
    for name in static:
        require_choice(name, grid, "static axis")
    for name in metric_axes:
        require(name in grid, f"A metric takes {name!r}, but the grid has no such axis.")
    axes = {}
    for name, given in grid.items():
        require(name not in RESERVED, f"A grid axis cannot be named {name!r}; rename it.")
        require(
            name not in _SETTINGS,
            f"A grid axis named {name!r} would not set the sweep's own {name}=, which all runs "
            f"share. If it is only for your function, rename it, for example to 'my_{name}'.",
        )
        users = [label for label, f in optimizers.items() if name in (*f.axes, *metric_axes)]
        require(
            bool(users) or name in problem_axes,
            f"Nothing takes the grid axis {name!r}: no optimizer factory and no problem function "
            "has an argument of that name.",
        )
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
        axes[name] = make_axis(name, given, name in (*static, "batch_size"), name in problem_axes)
    return axes


def count_points(axes: Mapping[str, Axis]) -> int:
    return math.prod(len(axis.values) for axis in axes.values())


def as_seeds(seeds: PyTree) -> np.ndarray:
    many = seeds if isinstance(seeds, numbers.Integral) else operator.length_hint(seeds)
    require(many <= _MOST_SEEDS, f"A sweep takes at most {_MOST_SEEDS:,} seeds.")
    shown = reprlib.repr(seeds)
    message = f"seeds must be a positive count or a list of distinct whole numbers, not {shown}."
    if isinstance(seeds, numbers.Number):
        require(isinstance(seeds, numbers.Integral) and int(seeds) > 0, message)
        return np.arange(int(many))
    array = np.asarray(list(seeds))
    require(array.ndim == 1 and array.size > 0 and array.dtype.kind in "iu", message)
    require(len(np.unique(array)) == len(array), message)
    require((array >= 0) & (array < 2**32), "Each seed must lie between 0 and 2**32 - 1.")
    return array
