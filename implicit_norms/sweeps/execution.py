"""Running a sweep's jobs, chunk by chunk."""

import contextlib
import dataclasses
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import numpy as np

from implicit_norms.problems.base import Problem
from implicit_norms.sweeps.grid import Axis, Factory, points
from implicit_norms.sweeps.jobs import Job, Settings, padded_chunks, traced_values
from implicit_norms.sweeps.results import Results
from implicit_norms.sweeps.sources import Instances, Source, make_source

# Seeds that an accelerator runs together. A CPU runs one a core, to keep its data in cache.
_ACCELERATOR_WIDTH = 16


def instances_per_call(device: Any) -> int:
    return 1 if device.platform == "cpu" else _ACCELERATOR_WIDTH


def _workers(device: Any) -> int:
    if device.platform != "cpu":
        return 2  # one prepares a chunk while the device runs another
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16)


@contextlib.contextmanager
def _pool(workers: int) -> Iterator[Executor]:
    pool = ThreadPoolExecutor(workers)
    try:
        yield pool
    except BaseException:
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()


@dataclasses.dataclass
class Block:
    """The runs at one point of the problem's static axes."""

    static: Mapping[str, Any]
    chunks: list[Instances]
    positions: list[dict[str, np.ndarray]]
    counts: list[int]
    jobs: list[Job]

    @property
    def runs(self) -> int:
        return sum(self.counts) * sum(job.lane_count for job in self.jobs)


def plan_blocks(
    problem_axes: list[Axis],
    axes: Mapping[str, Axis],
    optimizers: Mapping[str, Factory],
    seeds: np.ndarray,
    allowed: tuple[str, ...],
    device: Any,
) -> list[Block]:
    traced = [axis for axis in problem_axes if not axis.static]
    cells = [{"seed": seed, **point} for seed in range(len(seeds)) for point in points(traced)]
    width = instances_per_call(device)
    chunks, positions, counts = [], [], []
    for rows in padded_chunks(len(cells), width):
        where = {name: np.array([cells[row][name] for row in rows]) for name in cells[0]}
        pick: Any = 0 if width == 1 else slice(None)
        values = {a.name: np.asarray(traced_values(a, where[a.name])[pick]) for a in traced}
        chunks.append(Instances(np.asarray(seeds[where["seed"]][pick], np.uint32), values))
        positions.append(where)
        counts.append(len(set(rows.tolist())))

    def values_at(point: Mapping[str, int]) -> dict[str, Any]:
        return {name: axes[name].values[index] for name, index in point.items()}

    blocks = []
    for outer in points([axis for axis in problem_axes if axis.static]):
        jobs = []
        for name, factory in optimizers.items():
            own = [axes[axis] for axis in factory.axes if axes[axis] not in problem_axes]
            lanes = [axis for axis in own if not axis.static]
            for inner in points([axis for axis in own if axis.static], name):
                point = {**outer, **inner}
                jobs.append(Job(name, factory, values_at(point), point, lanes, allowed))
        blocks.append(Block(values_at(outer), chunks, positions, counts, jobs))
    return blocks


class _SharedProblem:
    """A chunk's problem, made once and dropped after its last use."""

    def __init__(self, source: Source, instances: Instances, uses: int) -> None:
        self._source, self._instances, self._uses = source, instances, uses
        self._lock = threading.Lock()
        self._problem: Problem | None = None

    def take(self) -> Problem:
        with self._lock:
            problem = self._problem or self._source(self._instances)
            self._uses -= 1
            self._problem = problem if self._uses else None
            return problem


def run_blocks(
    problem: Problem | Factory,
    blocks: list[Block],
    settings: Settings,
    results: Results,
    advance: Callable[[int], None],
) -> None:
    workers = _workers(settings.device)
    with _pool(workers) as compilers, _pool(workers) as runners:
        for block in blocks:
            first, jobs = block.chunks[0], block.jobs
            source = make_source(problem, block.static, first, settings.device, compilers)
            while jobs:
                for job in jobs:
                    job.compile(source, first, settings, compilers)
                    results.reserve(job, leading_axes=first.seed.ndim + 1)
                _run_jobs(block, jobs, source, runners, results, advance)
                jobs = [job for job in jobs if job.invalid]
                for job in jobs:
                    job.fall_back()


def _run_jobs(
    block: Block,
    jobs: list[Job],
    source: Source,
    runners: Executor,
    results: Results,
    advance: Callable[[int], None],
) -> None:
    pieces = [(job, chunk) for job in jobs for chunk in range(len(job.chunks))]
    problems = [_SharedProblem(source, instances, len(pieces)) for instances in block.chunks]

    def run(task: tuple[int, tuple[Job, int]]) -> tuple[Job, int]:
        index, (job, chunk) = task
        problem = problems[index].take()
        if not job.invalid:
            outcome = job(problem, block.chunks[index], chunk)
            if np.all(outcome.valid):
                results.store(job, block.positions[index], chunk, outcome)
                return job, block.counts[index] * len(set(job.chunks[chunk].tolist()))
            job.invalid = True
        return job, 0

    done = {id(job): 0 for job in jobs}
    for job, runs in runners.map(run, itertools.product(range(len(problems)), pieces)):
        done[id(job)] += runs
        advance(runs)
    advance(-sum(done[id(job)] for job in jobs if job.invalid))
