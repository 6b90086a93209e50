"""The axes of a sweep, from its grid and its trials, and which functions take them.

An axis is a named value that a user's function may ask for. It lies along a dimension of the
result: a grid axis has its own, and the columns of the trials all share one.
"""

import dataclasses
import functools
import inspect
import itertools
import numbers
import operator
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence, Set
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
TRIAL = "trial"

# A list of values, or one list for each optimizer.
AxisLike: TypeAlias = Iterable[GridValue] | Mapping[str, Iterable[GridValue]]


@dataclasses.dataclass(frozen=True)
class Axis:
    """A value at each position along a dimension.

    Attributes:
        static: its values reach functions as they are, and not as tracers.
        of_problem: the problem changes along its dimension.
        own: the positions of each optimizer's own values, if they do not all take all.
        is_column: it is a column of the trials, and so its values may repeat.
    """

    name: str
    values: tuple[GridValue, ...]
    static: bool = False
    of_problem: bool = False
    own: Mapping[str, tuple[int, ...]] | None = None
    is_column: bool = False

    @property
    def dimension(self) -> str:
        return TRIAL if self.is_column else self.name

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


def _listed(name: str, given: PyTree, is_column: bool = False) -> list[GridValue]:
    subject = f"The column {name!r} of the trials" if is_column else f"The grid axis {name!r}"
    if isinstance(given, str) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
        raise ValueError(f"{subject} must be a list of values, not {given!r}.")
    if operator.length_hint(given) > _MOST_VALUES:
        raise ValueError(f"{subject} has more than {_MOST_VALUES:,} values.")
    values = [
        value.item() if isinstance(value, np.generic | jax.Array) and value.ndim == 0 else value
        for value in (np.asarray(given) if isinstance(given, jax.Array) else given)
    ]
    require(len(values) > 0, f"{subject} is empty; give it at least one value.")
    for value in values:
        if not isinstance(value, numbers.Real | str | tuple | None):
            raise ValueError(
                f"{subject} holds a {type(value).__name__}. Values must be numbers, "
                "strings, tuples or None; look other objects up by name inside the factory."
            )
        if value != value:
            hint = " To keep None in a data frame, give it dtype=object." if is_column else ""
            raise ValueError(f"{subject} holds NaN.{hint}")
    require(is_column or len(set(values)) == len(values), f"{subject} repeats a value.")
    return values


def read_trials(table: PyTree) -> tuple[dict[str, list[GridValue]], list[GridValue]]:
    """The columns of a table, and a label for each row: its `trial`, its index or its number."""
    if hasattr(table, "to_pandas"):  # PyArrow, Polars
        table = table.to_pandas()
    elif isinstance(table, np.ndarray) and table.dtype.names:
        table = {name: table[name] for name in table.dtype.names}
    elif isinstance(table, Sequence) and table and all(isinstance(r, Mapping) for r in table):
        same = all(row.keys() == table[0].keys() for row in table)
        require(same, "Every row of the trials must have the same names.")
        table = {name: [row[name] for row in table] for name in table[0]}
    names = list(table) if hasattr(table, "items") else []
    require(
        len(names) == len(set(names)) > 0 and all(isinstance(name, str) for name in names),
        "trials must be a table whose columns have distinct names: a data frame, a mapping from "
        "names to lists, or a list of mappings.",
    )
    for name in names:
        require(
            not isinstance(table[name], Mapping | Set),
            f"The column {name!r} of the trials must be a list, with a value for each trial. Pass "
            'a data frame itself, or its to_dict("list"). Only a grid can differ by optimizer.',
        )
    columns = {name: _listed(name, values, is_column=True) for name, values in table.items()}
    lengths = {name: len(values) for name, values in columns.items()}
    require(len(set(lengths.values())) == 1, f"The trials' columns differ in length: {lengths}.")
    index, count = getattr(table, "index", None), lengths[names[0]]
    labels = columns.pop(TRIAL, None) or ([] if index is None else index.tolist())
    require(bool(columns), "The trials have no column but their labels.")
    return columns, labels if len(set(labels)) == count else list(range(count))


def _is_traceable(value: GridValue) -> bool:
    """Whether JAX's float type holds it, as it does not every whole number."""
    if isinstance(value, int) and not isinstance(value, bool):
        return abs(value) <= 2 ** (np.finfo(jax.dtypes.canonicalize_dtype(float)).nmant + 1)
    return _is_number(value)


def make_axis(name: str, given: AxisLike, is_column: bool = False) -> Axis:
    own = None
    if isinstance(given, Mapping):
        lists = {label: _listed(name, values) for label, values in given.items()}
        values: PyTree = list(dict.fromkeys(itertools.chain(*lists.values())))
        values = sorted(values) if all(map(_is_number, values)) else values
        places = {value: place for place, value in enumerate(values)}
        own = {label: tuple(places[value] for value in mine) for label, mine in lists.items()}
    else:
        values = _listed(name, given, is_column)
    static = name == "batch_size" or not all(map(_is_traceable, values))
    return Axis(name, tuple(values), static, own=own, is_column=is_column)


def make_axes(
    grid: Mapping[str, AxisLike],
    columns: Mapping[str, list[GridValue]],
    static: Collection[str],
    problem_axes: Collection[str],
    taken: Mapping[str, Collection[str]],
) -> dict[str, Axis]:
    """`taken` has the axes on which each optimizer's runs depend."""
    for name in static:
        require_choice(name, [*grid, *columns], "static axis")
    # If the problem takes one column, each trial is a problem of its own, with all its columns.
    of_problem = {*problem_axes, *(columns if columns.keys() & problem_axes else ())}
    axes = {}
    for name, given in {**grid, **columns}.items():
        kind = "column of the trials" if name in columns else "grid axis"
        is_reserved = name in RESERVED or (name == TRIAL and bool(columns))
        require(not is_reserved, f"A {kind} cannot be named {name!r}; rename it.")
        require(
            name not in _SETTINGS,
            f"A {kind} named {name!r} would not set the sweep's own {name}=, which all runs "
            f"share. If it is only for your function, rename it, for example to 'my_{name}'.",
        )
        users = [label for label, names in taken.items() if name in names]
        require(
            bool(users) or name in problem_axes,
            f"Nothing takes the {kind} {name!r}: no optimizer factory and no problem function "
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
        axis = make_axis(name, given, name in columns)
        axes[name] = dataclasses.replace(
            axis, static=axis.static or name in static, of_problem=name in of_problem
        )
    return axes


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
