"""Dividing a sweep into blocks, jobs and chunks."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from implicit_norms.sweeps.grid import Axis, Factory, padded_chunks, points, positions, values_of
from implicit_norms.sweeps.jobs import Job
from implicit_norms.sweeps.sources import Instances


@dataclasses.dataclass
class Chunk:
    """Instances that run together, their positions in the result, and how many are not padding."""

    instances: Instances
    positions: dict[str, np.ndarray]
    count: int


@dataclasses.dataclass
class Block:
    """The runs at one point of the problem's static axes.

    An instance is one problem: a seed at one point of the problem's traced axes.
    """

    static: Mapping[str, Any]
    axes: list[Axis]  # the seeds, then the problem's traced axes
    jobs: list[Job]

    @property
    def instances(self) -> int:
        return int(np.prod([len(axis.values) for axis in self.axes]))

    @property
    def runs(self) -> int:
        return self.instances * sum(job.lane_count for job in self.jobs)

    def chunks(self, width: int) -> list[Chunk]:
        cells, seeds = positions(self.axes), np.asarray(self.axes[0].values, np.uint32)
        values = {axis.name: values_of(axis)[cells[axis.name]] for axis in self.axes[1:]}
        chunks = []
        for rows in padded_chunks(self.instances, width):
            pick = rows if len(rows) > 1 else rows[0]
            instances = Instances(
                np.asarray(seeds[cells["seed"][pick]]),
                {name: np.asarray(column[pick]) for name, column in values.items()},
            )
            where = {name: column[rows] for name, column in cells.items()}
            chunks.append(Chunk(instances, where, int(rows[-1] - rows[0]) + 1))
        return chunks


def plan_blocks(
    problem_axes: tuple[str, ...],
    axes: Mapping[str, Axis],
    optimizers: Mapping[str, Factory],
    seeds: np.ndarray,
    allowed: tuple[str, ...],
) -> list[Block]:
    def values_at(point: Mapping[str, int]) -> dict[str, Any]:
        return {name: axes[name].values[index] for name, index in point.items()}

    traced = [axes[name] for name in problem_axes if not axes[name].static]
    instance_axes = [Axis("seed", tuple(seeds.tolist()), static=False), *traced]
    blocks = []
    for outer in points([axes[name] for name in problem_axes if axes[name].static]):
        jobs = []
        for name, factory in optimizers.items():
            own = [axes[axis] for axis in factory.axes if axis not in problem_axes]
            lanes = [axis for axis in own if not axis.static]
            for inner in points([axis for axis in own if axis.static], name):
                point = {**outer, **inner}
                jobs.append(Job(name, factory, values_at(point), point, lanes, allowed))
        blocks.append(Block(values_at(outer), instance_axes, jobs))
    return blocks
