"""Dividing a sweep into blocks of problems, and jobs that run on them."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self, cast

import numpy as np

from implicit_norms.core.types import GridValue
from implicit_norms.sweeps.grid import Axis, Factory, as_text, points, positions


class Instances(NamedTuple):
    """Problems of one block: their places along the seeds and the problem's traced axes."""

    axes: Sequence[Axis]
    positions: dict[str, np.ndarray]
    static: Mapping[str, GridValue]

    @property
    def size(self) -> int:
        return len(self.positions["seed"])

    def take(self, rows: Sequence[int] | np.ndarray) -> "Instances":
        return self._replace(positions={name: at[rows] for name, at in self.positions.items()})

    def values(self, row: int) -> dict[str, GridValue]:
        """The seed and the axes' values, as they were given."""
        return {axis.name: axis.values[self.positions[axis.name][row]] for axis in self.axes}

    def arrays(self) -> dict[str, np.ndarray]:
        """The same as a program takes them, with one entry for each instance."""
        return {axis.name: axis.traced_values[self.positions[axis.name]] for axis in self.axes}

    def describe(self, row: int) -> str:
        values = self.values(row)
        seed = values.pop("seed")
        return ", ".join([f"Seed {seed}", *(f"{name}={v:g}" for name, v in values.items())])


def label_of(optimizer: str, static: Mapping[str, GridValue]) -> str:
    return repr(optimizer) + "".join(f", {k}={v!r}" for k, v in sorted(static.items()))


@dataclasses.dataclass(eq=False)
class Job:
    """An optimizer at one point of its static axes. Its other axes are the lanes of a vmap.

    Attributes:
        static, position: the value and place along each static axis, the problem's included.
        by_value: lane axes whose values reach the factory as Python numbers, one call each.
    """

    name: str
    factory: Factory
    static: Mapping[str, GridValue]
    position: Mapping[str, int]
    lane_axes: list[Axis]
    by_value: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.lanes = positions(self.lane_axes, self.name)
        self.lane_count = math.prod(len(axis.positions(self.name)) for axis in self.lane_axes)

    @property
    def label(self) -> str:
        return label_of(self.name, self.static)

    def batch_size(self, default: int | None) -> int | None:
        """A grid axis of that name sets it."""
        return cast(int | None, self.static.get("batch_size", default))

    def values(self, lane: int) -> dict[str, GridValue]:
        """The value of each axis in one lane, as it was given."""
        own = {axis.name: axis.values[self.lanes[axis.name][lane]] for axis in self.lane_axes}
        return {**self.static, **own}

    def split(self, names: Sequence[str]) -> list[Self]:
        """One job for each point of these axes, which are static in it."""
        fixed = [axis for axis in self.lane_axes if axis.name in names]
        return [
            dataclasses.replace(
                self,
                static={**self.static, **{a.name: a.values[point[a.name]] for a in fixed}},
                position={**self.position, **point},
                lane_axes=[axis for axis in self.lane_axes if axis.name not in names],
                by_value=(),
            )
            for point in points(fixed, self.name)
        ]

    def part_of_each_lane(self) -> np.ndarray:
        """Which job of `split(by_value)` each lane would fall in."""
        own = [axis.positions(self.name) for axis in self.lane_axes]
        places = np.indices([len(along) for along in own]).reshape(len(own), self.lane_count)
        part = np.zeros(self.lane_count, np.int32)
        for axis, along, place in zip(self.lane_axes, own, places, strict=True):
            part = part * len(along) + place if axis.name in self.by_value else part
        return part.astype(np.int32)

    def lane_arrays(self) -> dict[str, np.ndarray]:
        """The axes' values for each lane. `optimizer`, which no axis is named, holds its part."""
        values = {axis.name: axis.traced_values[self.lanes[axis.name]] for axis in self.lane_axes}
        return {**values, "optimizer": self.part_of_each_lane()}

    def lane_keys(self) -> list[str]:
        """Names for the lanes that stay the same when the grid grows."""
        texts = {a.name: [as_text(value) for value in a.values] for a in self.lane_axes}
        static = {name: as_text(value) for name, value in self.static.items()}
        keys = []
        for lane in range(self.lane_count):
            own = {name: texts[name][along[lane]] for name, along in self.lanes.items()}
            keys.append(json.dumps([self.name, static | own], sort_keys=True))
        return keys


@dataclasses.dataclass
class Block:
    """The runs at one point of the problem's static axes.

    An instance is one problem: a seed at one point of the problem's traced axes.
    """

    instances: Instances
    jobs: list[Job]

    @property
    def runs(self) -> int:
        return self.instances.size * sum(job.lane_count for job in self.jobs)


def plan_blocks(
    axes: Mapping[str, Axis],
    optimizers: Mapping[str, Factory],
    metric_axes: Sequence[str],
    seeds: np.ndarray,
) -> list[Block]:
    def values_at(point: Mapping[str, int]) -> dict[str, GridValue]:
        return {name: axes[name].values[index] for name, index in point.items()}

    of_problem = [axis for axis in axes.values() if axis.of_problem]
    traced = [Axis("seed", tuple(seeds.tolist())), *(a for a in of_problem if not a.static)]
    blocks = []
    for outer in points([axis for axis in of_problem if axis.static]):
        jobs = []
        for name, factory in optimizers.items():
            taken = [axes[axis] for axis in dict.fromkeys([*factory.axes, *metric_axes])]
            own = [axis for axis in taken if not axis.of_problem]
            whole = Job(name, factory, values_at(outer), outer, own)
            jobs += whole.split([axis.name for axis in own if axis.static])
        blocks.append(Block(Instances(traced, positions(traced), values_at(outer)), jobs))
    return blocks
