"""The plan: which runs there are, grouped by the program that they share.

`grid` reads the axes, `jobs` lays their points out in tables, `sources` makes the problems, and
`traces` traces one run of each job. `Plan.tasks` puts these together. It is lazy: while workers run
one task, the next is being made and traced, and only a few problems exist at any time.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from implicit_norms.sweeps.plan.grid import Axis, Factory
from implicit_norms.sweeps.plan.jobs import Job, Points
from implicit_norms.sweeps.plan.sources import Portion, Problems, Source
from implicit_norms.sweeps.plan.traces import Settings, TracedRun, trace_job


class Group(NamedTuple):
    """The runs at one point of the problem's static axes."""

    instances: Points
    jobs: list[Job]


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """One job on one portion: a rectangle of runs. It is portion `index` of `portions`."""

    run: TracedRun
    portion: Portion
    index: int
    portions: int


class Plan:
    """`taken` has the axes on which each optimizer's runs depend.

    Attributes:
        contests: for each optimizer, the dimensions along which its runs are rivals. The problem's
            grid axes are not among them, since the best noise level is just the easiest.
    """

    def __init__(
        self,
        problems: Problems,
        optimizers: Mapping[str, Factory],
        taken: Mapping[str, Sequence[str]],
        axes: Mapping[str, Axis],
        seeds: np.ndarray,
        settings: Settings,
    ) -> None:
        self._problems, self._settings, self._groups = problems, settings, []
        tuned = [axis for axis in axes.values() if axis.is_column or not axis.of_problem]
        self.contests = {
            name: {axis.dimension for axis in tuned if axis.name in names or axis.of_problem}
            for name, names in taken.items()
        }
        static = [name for name, axis in axes.items() if axis.static]
        shared = [Axis("seed", tuple(seeds.tolist())), *(a for a in axes.values() if a.of_problem)]
        for instances in Points.crossing(shared, {}).split(static):
            jobs = []
            for name, factory in optimizers.items():
                own = [axes[axis] for axis in taken[name] if not axes[axis].of_problem]
                lanes = Points.crossing(own, instances.static, name)
                jobs += Job(name, factory, lanes).split(static)
            self._groups.append(Group(instances, jobs))

    @property
    def runs(self) -> int:
        return sum(g.instances.size * job.lanes.size for g in self._groups for job in g.jobs)

    @property
    def least_tasks(self) -> int:
        """The number of tasks, if each instance were a portion."""
        return sum(group.instances.size * len(group.jobs) for group in self._groups)

    def tasks(
        self, compilers: Executor, order_of: Callable[[Group], np.ndarray] | None
    ) -> Iterator[list[Task]]:
        """Each portion's tasks. A checkpoint gives `order_of`, to keep stored ones together."""
        settings = self._settings
        for group in self._groups:
            order = order_of(group) if order_of else None
            source = Source(group.instances, settings.placement, order, compilers)
            sizes = dict.fromkeys(job.batch_size(settings.batch_size) for job in group.jobs)
            traced: dict[int, list[TracedRun]] = {}
            portions = source.portions(self._problems, sizes, settings.metrics or {})
            for index, portion in enumerate(portions):
                # Portions of one structure share the object that describes it.
                if (structure := id(portion.shapes)) not in traced:
                    traced[structure] = [
                        run
                        for job in group.jobs
                        for run in trace_job(job, portion.shapes, group.instances, settings)
                    ]
                count = -(-group.instances.size // portion.width)
                yield [Task(run, portion, index, count) for run in traced[structure]]
