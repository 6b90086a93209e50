"""Running a sweep's chunks on this process's devices."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import numpy as np

from implicit_norms.problems.base import Problem
from implicit_norms.sweeps.checkpoints import Checkpoint
from implicit_norms.sweeps.grid import Factory
from implicit_norms.sweeps.hosts import from_all_hosts
from implicit_norms.sweeps.jobs import Job, Settings
from implicit_norms.sweeps.placement import one_blas_thread, thread_pool
from implicit_norms.sweeps.plan import Block, Chunk
from implicit_norms.sweeps.results import Results
from implicit_norms.sweeps.sources import Instances, Source, make_source
from implicit_norms.tracing.digests import content_hash


class _Task(NamedTuple):
    chunk: int
    job: Job
    lanes: int
    device: Any


class _SharedProblem:
    """A chunk's problem, made once for all jobs and dropped after its last use."""

    def __init__(self, source: Source, chunk: Chunk) -> None:
        self._source, self._chunk, self._lock = source, chunk, threading.Lock()
        self._problem: Problem | None = None
        self._device: Any = None
        self.uses = 0

    def take(self, device: Any) -> Problem:
        with self._lock:
            if self._problem is None or self._source.shared:
                self._problem, self._device = self._source(self._chunk.instances, device), device
            problem, home = self._problem, self._device
            self.uses -= 1
            self._problem = problem if self.uses else None
        return problem if home == device else jax.device_put(problem, device)


@dataclasses.dataclass
class Execution:
    problem: Problem | Factory
    settings: Settings
    results: Results
    checkpoint: Checkpoint | None
    advance: Callable[[int], None]

    def run(self, blocks: list[Block]) -> None:
        workers = self.settings.placement.workers
        with thread_pool(workers) as compilers, thread_pool(workers) as runners:
            for block in blocks:
                self._run_block(block, compilers, runners)

    def _source(self, block: Block) -> tuple[Source, list[Chunk]]:
        placement = self.settings.placement
        width = placement.instances_per_call(block.instances)
        while True:
            chunks = block.chunks(width)
            source = make_source(self.problem, block.static, chunks[0].instances, placement.devices)
            # A job needs room for several lanes beside each instance's data.
            fitting = int(width * placement.largest_array / (4 * source.bytes))
            if fitting >= width or width == 1:
                return source, chunks
            width = max(1, fitting)

    def _run_block(self, block: Block, compilers: Executor, runners: Executor) -> None:
        source, chunks = self._source(block)
        source.compile(compilers)
        first, jobs = chunks[0].instances, block.jobs
        if self.checkpoint is not None:
            self._admit(self.checkpoint, block, source, first, compilers)
        while jobs:
            for job in jobs:
                job.trace(source, first, self.settings, len(chunks))
                self.results.reserve(job, leading_axes=first.seed.ndim + 1)
                job.program.compile(compilers)
            tasks, stored = self._tasks(jobs, chunks), []
            if (checkpoint := self.checkpoint) is not None:
                stored = [t for t in tasks if checkpoint.has(t.job, chunks[t.chunk], t.lanes)]
            with one_blas_thread(self.settings.placement.is_filled_by(len(tasks))):
                # Stored chunks go first, so that another sweep's folder is refused unchanged.
                restored = set(self._run_tasks(stored, source, chunks, runners, restore=True))
                missing = [task for task in tasks if task not in restored]
                self._run_tasks(missing, source, chunks, runners, restore=False)
            invalid: Any = from_all_hosts(np.array([job.invalid for job in jobs])).any(axis=0)
            jobs = [job for job, again in zip(jobs, invalid, strict=True) if again]
            for job in jobs:
                self.advance(-job.finished)
                job.fall_back()

    def _admit(
        self, checkpoint: Checkpoint, block: Block, source: Source, first: Instances, pool: Executor
    ) -> None:
        devices = self.settings.placement.devices
        if first.seed.ndim:  # alone, so that its rounding does not depend on the chunking
            first = jax.tree.map(lambda column: np.asarray(column[0]), first)
            source = make_source(self.problem, block.static, first, devices[:1])
            source.compile(pool)
        problem = source(first, devices[0])
        data = content_hash(problem)
        for job in block.jobs:
            checkpoint.admit(job, data, job.fingerprint(source.shapes, first, self.settings))

    def _tasks(self, jobs: list[Job], chunks: list[Chunk]) -> list[_Task]:
        """This host's share. A chunk's jobs stay with its data, if that leaves no device idle."""
        placement, hosts = self.settings.placement, jax.process_count()
        pieces = [(job, lanes) for job in jobs for lanes in range(len(job.chunks))]
        tasks = []
        for index in range(len(chunks)):
            for number, (job, lanes) in enumerate(pieces):
                turn = (
                    index if len(chunks) >= placement.all_devices else index * len(pieces) + number
                )
                if turn % hosts == jax.process_index():
                    device = placement.devices[turn // hosts % len(placement.devices)]
                    tasks.append(_Task(index, job, lanes, device))
        return tasks

    def _run_tasks(
        self, tasks: list[_Task], source: Source, chunks: list[Chunk], pool: Executor, restore: bool
    ) -> list[_Task]:
        """Returns the tasks that were finished."""
        problems = {task.chunk: _SharedProblem(source, chunks[task.chunk]) for task in tasks}
        for task in tasks:
            problems[task.chunk].uses += 1
        x64, checkpoint = bool(jax.config.read("jax_enable_x64")), self.checkpoint
        fixed_data = content_hash(self.problem) if checkpoint and source.shared else None

        def run(task: _Task) -> bool:
            index, job, lanes, device = task
            with jax.enable_x64(x64):  # a setting of the calling thread
                problem, chunk = problems[index].take(device), chunks[index]
                if job.invalid:
                    return False
                compute = functools.partial(job, problem, chunk.instances, lanes, device)
                outcome: Any = None if restore else compute()
                if checkpoint is not None:
                    data = fixed_data or content_hash(problem)
                    if restore:
                        outcome = checkpoint.load(job, chunk, lanes, data, compute)
                    else:
                        checkpoint.save(job, chunk, lanes, data, outcome)
            if outcome is None:
                return False
            if not np.all(outcome.valid):
                job.invalid = True
                return False
            self.results.store(job, chunk.positions, lanes, outcome)
            return True

        finished = []
        for task, done in zip(tasks, pool.map(run, tasks), strict=True):
            if done:
                runs = chunks[task.chunk].count * len(set(task.job.chunks[task.lanes].tolist()))
                task.job.finished += runs
                self.advance(runs)
                finished.append(task)
        return finished
