"""Tables of grid points, and the jobs that run on them.

The runs of a sweep are rectangles of *instances* by *lanes*. An instance is one problem: a seed at
one point of the problem's axes. A lane is one point of an optimizer's own axes. Both are rows of a
table of `Points`. A static axis cannot vary inside a compiled program, so it splits its table.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Self, cast

import jax
import numpy as np

from implicit_norms.core.types import GridValue
from implicit_norms.sweeps.plan.grid import Axis, Factory


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """A table with a row for each point.

    Attributes:
        axes: those that vary from row to row, and that a program takes as numbers.
        places: each row's position along each dimension of the result.
        static: the values that all rows share.
    """

    axes: Sequence[Axis]
    places: Mapping[str, np.ndarray]
    size: int
    static: Mapping[str, GridValue]

    @classmethod
    def crossing(
        cls, axes: Sequence[Axis], static: Mapping[str, GridValue], optimizer: str | None = None
    ) -> Self:
        """Every combination of the axes' dimensions, as far as the optimizer has their values."""
        along = {axis.dimension: axis.positions(optimizer) for axis in axes}
        columns = np.meshgrid(*along.values(), indexing="ij")
        places = {name: column.ravel() for name, column in zip(along, columns, strict=True)}
        return cls(axes, places, math.prod(map(len, along.values())), static)

    def take(self, rows: Sequence[int] | np.ndarray) -> Self:
        places = {name: along[rows] for name, along in self.places.items()}
        return dataclasses.replace(self, places=places, size=len(rows))

    def values(self, row: int) -> dict[str, GridValue]:
        """Those that vary, as the user gave them."""
        return {axis.name: axis.values[self.places[axis.dimension][row]] for axis in self.axes}

    def arrays(self) -> dict[str, np.ndarray]:
        """The same for all rows, as a program takes them."""
        return {axis.name: axis.traced_values[self.places[axis.dimension]] for axis in self.axes}

    def by_dimension(self, without: Collection[str] = ()) -> list[dict[str, list[GridValue]]]:
        """The values that occur, with the axes of one dimension side by side. Seeds are not."""
        dimensions: dict[str, dict[str, list[GridValue]]] = {}
        for axis in self.axes:
            if axis.name not in ("seed", *without):
                values = [axis.values[at] for at in np.unique(self.places[axis.dimension])]
                dimensions.setdefault(axis.dimension, {})[axis.name] = values
        return list(dimensions.values())

    def groups(self, names: Collection[str]) -> list[np.ndarray]:
        """The rows, grouped by their values of these axes."""
        columns = []
        for axis in self.axes:
            if axis.name in names:
                _, codes = np.unique(list(map(repr, axis.values)), return_inverse=True)
                columns.append(codes[self.places[axis.dimension]])
        return equal_rows(np.transpose(columns)) if columns else [np.arange(self.size)]

    def split(self, names: Collection[str]) -> list[Self]:
        """A table for each of those groups, in which these axes are static."""
        parts, left = [], [axis for axis in self.axes if axis.name not in names]
        for rows in self.groups(names):
            fixed = {name: value for name, value in self.values(rows[0]).items() if name in names}
            parts.append(dataclasses.replace(self.take(rows), axes=left).at(fixed))
        return parts

    def at(self, static: Mapping[str, GridValue]) -> Self:
        return dataclasses.replace(self, static={**self.static, **static})

    def texts(self) -> list[dict[str, str]]:
        """Each row's values as text, by which a checkpoint knows it in any grid or table."""
        static = {name: _as_text(value) for name, value in self.static.items()}
        return [
            static | {name: _as_text(value) for name, value in self.values(row).items()}
            for row in range(self.size)
        ]

    def describe(self, row: int) -> str:
        """An instance, for a message."""
        values = self.values(row)
        seed = values.pop("seed")
        return ", ".join([f"Seed {seed}", *(f"{name}={v:g}" for name, v in values.items())])


def _as_text(value: GridValue) -> str:
    """The same for equal values, such as 1 and 1.0."""
    whole = isinstance(value, float) and value.is_integer()
    return repr(int(value) if whole else value)  # type: ignore[arg-type]


def equal_rows(matrix: np.ndarray) -> list[np.ndarray]:
    """The indices of each set of equal rows, in the order in which they first occur."""
    groups: dict[bytes, list[int]] = {}
    for index, row in enumerate(matrix):
        groups.setdefault(row.tobytes(), []).append(index)
    return list(map(np.array, groups.values()))


def label_of(optimizer: str, static: Mapping[str, GridValue]) -> str:
    return repr(optimizer) + "".join(f", {k}={v!r}" for k, v in sorted(static.items()))


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """An optimizer at one point of its static axes: the runs that share a program.

    Attributes:
        by_value: lane axes whose values reach the factory as Python numbers, one call each.
    """

    name: str
    factory: Factory
    lanes: Points
    by_value: tuple[str, ...] = ()

    @property
    def static(self) -> Mapping[str, GridValue]:
        return self.lanes.static

    @property
    def label(self) -> str:
        return label_of(self.name, self.static)

    def batch_size(self, default: int | None) -> int | None:
        """An axis of that name sets it."""
        return cast(int | None, self.static.get("batch_size", default))

    def split(self, names: Collection[str]) -> list["Job"]:
        return [Job(self.name, self.factory, lanes) for lanes in self.lanes.split(names)]

    def applies_to(self, instances: Points) -> np.ndarray:
        """A job that has fixed an axis of the problem serves only the instances at that value."""
        applies = np.ones(instances.size, bool)
        for axis in instances.axes:
            if axis.name in self.static:
                same = [repr(value) == repr(self.static[axis.name]) for value in axis.values]
                applies &= np.array(same)[instances.places[axis.dimension]]
        return applies

    @functools.cached_property
    def part_of_each_lane(self) -> np.ndarray:
        """Which job of `split(by_value)` each lane would fall in."""
        parts = np.zeros(self.lanes.size, np.int32)
        for part, lanes in enumerate(self.lanes.groups(self.by_value)):
            parts[lanes] = part
        return parts

    @functools.cached_property
    def lane_arrays(self) -> dict[str, np.ndarray]:
        """The axes' values for each lane. `optimizer`, which no axis is named, holds its part."""
        return {**self.lanes.arrays(), "optimizer": self.part_of_each_lane}

    def lane_keys(self) -> list[str]:
        """Names for the lanes that stay the same when the grid grows."""
        return [json.dumps([self.name, texts], sort_keys=True) for texts in self.lanes.texts()]


def even_chunks(count: int, most: float) -> list[np.ndarray]:
    """As few runs of indices as hold `most` each. The first is as wide as any, and none wider."""
    chunks = -(-count // max(1, int(most)))
    width = -(-count // chunks)
    return [np.arange(start, min(start + width, count)) for start in range(0, count, width)]


def padded(array: np.ndarray, width: int) -> np.ndarray:
    """The last entry repeated up to `width`, so that one program serves all; for 1, a scalar."""
    return np.asarray(array[np.minimum(np.arange(width), len(array) - 1) if width > 1 else 0])


def number_shapes(
    arrays: Mapping[str, np.ndarray], width: int = 1
) -> dict[str, jax.ShapeDtypeStruct]:
    """Floats are weakly typed, as Python's are: they adopt the type of what they meet."""
    shape = (width,) if width > 1 else ()
    return {
        name: jax.ShapeDtypeStruct(shape, array.dtype, weak_type=array.dtype.kind == "f")
        for name, array in arrays.items()
    }
