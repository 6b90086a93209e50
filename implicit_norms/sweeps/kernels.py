"""A traced run, compiled for a batch of instances and lanes: whole, or in stretches."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from implicit_norms.core.types import Device, Key, PyTree
from implicit_norms.routes.base import Speeds
from implicit_norms.sweeps.batching import Arrays, Varies, Widths, stacked_flags
from implicit_norms.sweeps.compiler import compiler_options
from implicit_norms.sweeps.placement import mesh_of, off_mesh
from implicit_norms.sweeps.traced_runs import TracedRun
from implicit_norms.tracing.functions import Staged
from implicit_norms.tracing.programs import Program, compiled
from implicit_norms.tracing.staging import evaluate, propagate, shapes_of
from implicit_norms.tracing.summaries import summarise
from implicit_norms.tracing.unbatching import drawing_like_a_loop
from implicit_norms.training.blocks import Blocks, Stretch
from implicit_norms.training.loop import no_shuffles, run_stretch, run_whole
from implicit_norms.training.trajectory import Trajectory

# A call that would take longer goes in stretches, so that it can be stopped, saved and watched.
_LONGEST_CALL_SECONDS, _BLOCK_SECONDS = 1.0, 0.1
# What one run's records may take in a stretch, unless a single one is larger.
_STRETCH_RECORD_BYTES = 2**12
# A product with fewer lanes than this is bound by memory, and no quicker.
_LANES_OF_ONE_PRODUCT = 4


class Checked(NamedTuple):
    """Flags over instances and lanes. `passed` has one more axis, over the input checks."""

    accurate: np.ndarray
    valid: np.ndarray
    independent: np.ndarray
    passed: np.ndarray


class Ending(NamedTuple):
    """Arrays over instances and lanes. `records` is the metrics, then the training loss."""

    records: list[np.ndarray]
    params: list[np.ndarray]
    finite: np.ndarray
    scale: np.ndarray


def _seconds(function: Staged, widths: Widths, speeds: Speeds) -> float:
    work, runs = summarise(function.recipe.jaxpr), widths.instances * widths.lanes
    products = work.flops * widths.instances * max(widths.lanes, _LANES_OF_ONE_PRODUCT)
    entries = work.entries * runs / speeds.entries
    return products / speeds.product_flops + entries + work.equations * speeds.operation_seconds


class Kernel(abc.ABC):
    """Its inputs are the leaves of (constants, problem, instances, lanes)."""

    def __init__(
        self, run: TracedRun, widths: Widths, shared: bool, device: Device, pool: Executor
    ) -> None:
        self.run, self.widths, self.device, self._pool = run, widths, device, pool
        # What the user's functions close over may lie on a mesh, which the trace then names.
        self._place = mesh_of(run.constants) or device
        self.constants = jax.device_put(off_mesh(run.constants), device)
        groups = (self.constants, *run.inputs)
        kinds = (Varies(), Varies(instances=not shared), Varies(instances=True), Varies(lanes=True))
        self._inputs = [k for k, g in zip(kinds, groups, strict=True) for _ in jax.tree.leaves(g)]
        self._input_shapes = jax.tree.leaves(shapes_of(groups))
        self._structure = jax.tree.structure((run.trajectory, run.verdicts))
        self._identity = (run.identity, widths, shared)
        self._options = compiler_options(run)

    def _compile(
        self,
        name: Hashable,
        function: Callable[[Arrays], Arrays],
        shapes: Sequence[jax.ShapeDtypeStruct],
        inputs: Sequence[Varies],
        outputs: Sequence[Varies] | None = None,
    ) -> Program:
        examples = [self.widths.shape(*pair) for pair in zip(shapes, inputs, strict=True)]
        if self.run.draws_by_rbg:
            function = drawing_like_a_loop(function)
        mapped = self.widths.mapped(function, inputs, outputs)
        return compiled(
            (name, self._identity), mapped, (examples,), self._place, self._pool, self._options
        )

    def _set_up(self, inputs: Arrays) -> tuple[Trajectory, jax.Array]:
        outputs = evaluate(self.run.jaxpr, *inputs)
        trajectory, verdicts = jax.tree.unflatten(self._structure, outputs)
        doubts = [
            True if flag is None else flag for flag in (trajectory.accurate, trajectory.valid)
        ]
        independent = False if trajectory.independent is None else trajectory.independent
        return trajectory, stacked_flags([*doubts, independent, *verdicts.passed])

    def _checked(self, flags: jax.Array) -> Checked:
        host = self.widths.on_host(flags)
        return Checked(host[..., 0], host[..., 1], host[..., 2], host[..., 3:])

    @property
    @abc.abstractmethod
    def working_bytes(self) -> int: ...


class WholeKernel(Kernel):
    def __init__(
        self, run: TracedRun, widths: Widths, shared: bool, device: Device, pool: Executor
    ) -> None:
        super().__init__(run, widths, shared, device, pool)
        recorded = run.settings.recorded

        def whole(inputs: Arrays) -> list[PyTree]:
            trajectory, flags = self._set_up(inputs)
            blocks = Blocks.of(recorded, run.examples, run.batch_size, recorded[-1])
            records, final = run_whole(trajectory, blocks)
            return [
                flags,
                trajectory.scale,
                final.finite,
                *jax.tree.leaves((records, final.params)),
            ]

        name = ("whole", recorded, run.examples, run.batch_size)
        self.program = self._compile(name, whole, self._input_shapes, self._inputs)

    @property
    def working_bytes(self) -> int:
        return self.program.working_bytes

    def __call__(self, inputs: Arrays) -> tuple[Checked, Ending]:
        flags, *outputs = self.program(inputs)
        scale, finite, *rest = map(self.widths.on_host, outputs)
        records = len(self.run.metric_names) + 1
        return self._checked(flags), Ending(rest[:records], rest[records:], finite, scale)


class BlockKernel(Kernel):
    """Three programs: one that sets a run up, one that takes a stretch of blocks, one that ends it.

    An array gets an axis for instances or lanes only if it depends on them. So the data are not
    copied for each lane, and a condition on an optimizer's count stays a real branch.
    """

    def __init__(
        self, run: TracedRun, widths: Widths, shared: bool, device: Device, pool: Executor
    ) -> None:
        super().__init__(run, widths, shared, device, pool)
        settings, step = run.settings, run.trajectory.step
        assert step is not None
        stepping = _seconds(step, widths, settings.speeds)
        longest = _BLOCK_SECONDS / stepping
        self.blocks = Blocks.of(settings.recorded, run.examples, run.batch_size, longest)
        if settings.resumed_at:
            self.blocks = dataclasses.replace(self.blocks, resumed_at=settings.resumed_at)
        read = run.trajectory.read
        each = self.blocks.length * stepping + _seconds(read, widths, settings.speeds)
        record_bytes = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(read.shapes))
        most = min(_LONGEST_CALL_SECONDS / each, _STRETCH_RECORD_BYTES / record_bytes)
        self.stretch_size = max(1, int(most))
        self._shuffles = jax.eval_shape(lambda: no_shuffles(self.blocks))
        self._varies = self._dependence(step)
        self._compile_start()
        self._compile_stretch()
        self._compile_finish()

    def _dependence(self, step: Staged) -> list[Varies]:
        """What each leaf of the trajectory depends on. `_places` has their indices for leaves."""
        count = len(jax.tree.leaves(self.run.trajectory))
        self._places: PyTree = jax.tree.unflatten(
            jax.tree.structure(self.run.trajectory), range(count)
        )
        start, constants, levels = self._places.start, jax.tree.leaves(self._places.step), []
        for level in (0, 1):
            marked = propagate(self.run.jaxpr, [varies[level] for varies in self._inputs])[:count]
            rows = [marked[self._places.key]] if self.run.batch_size else []
            while True:
                given = [marked[i] for i in (*constants, *start)]
                after = propagate(step.recipe.jaxpr, [*given, False, *rows])
                if all(marked[i] or not flag for i, flag in zip(start, after, strict=True)):
                    break
                for i, flag in zip(start, after, strict=True):
                    marked[i] |= flag
            levels.append(marked)
        return [Varies(*pair) for pair in zip(*levels, strict=True)]

    def _compile_start(self) -> None:
        """Inputs that the later programs need are passed on, and nothing is returned twice."""
        jaxpr, carried = self.run.jaxpr, set(self._places.start)
        known: dict[object, int] = {var: index for index, var in enumerate(jaxpr.invars)}
        self._sources: list[int] = []
        returned: list[int] = []
        for place, atom in enumerate(jaxpr.outvars[: len(self._varies)]):
            own = place in carried or isinstance(atom, core.Literal)
            name = place if own else atom
            if name not in known:
                known[name] = len(jaxpr.invars) + len(returned)
                returned.append(place)
            self._sources.append(known[name])

        def start(inputs: Arrays) -> Arrays:
            trajectory, flags = self._set_up(inputs)
            leaves = jax.tree.leaves(trajectory)
            return [*(jnp.asarray(leaves[place]) for place in returned), flags]

        outputs = [*(self._varies[place] for place in returned), Varies(True, True)]
        self._start = self._compile("start", start, self._input_shapes, self._inputs, outputs)

    def _compile_part(
        self,
        name: Hashable,
        function: Callable[..., PyTree],
        places: PyTree,
        extra: PyTree,
        extra_varies: list[Varies],
        outputs: list[Varies] | None = None,
    ) -> Program:
        """For `function(*parts of the trajectory at places, *extra)`."""
        indices, shapes = jax.tree.leaves(places), jax.tree.leaves(self.run.trajectory)
        structure = jax.tree.structure((places, extra))

        def flat(inputs: Arrays) -> Arrays:
            parts, others = jax.tree.unflatten(structure, inputs)
            return jax.tree.leaves(function(*parts, *others))

        examples = [*(shapes[i] for i in indices), *jax.tree.leaves(extra)]
        inputs = [*(self._varies[i] for i in indices), *extra_varies]
        return self._compile(name, flat, examples, inputs, outputs)

    def _compile_stretch(self) -> None:
        blocks, places = self.blocks, self._places
        self._shuffled = [Varies(), self._varies[places.key]] if self._shuffles else []
        bounds = next(blocks.stretches(self.stretch_size, None))
        records = [Varies(True, True)] * (len(self.run.metric_names) + 1)

        def stretch(step: Staged, read: Staged, key: Key, carry: Arrays, *rest: PyTree) -> PyTree:
            shuffles, bounds = rest
            return run_stretch(step, read, key, blocks, (carry, shuffles), bounds)

        self._stretch = self._compile_part(
            ("stretch", blocks.length, blocks.has_idle_steps, blocks.epochs, blocks.examples),
            stretch,
            (places.step, places.read, places.key, places.start),
            (self._shuffles, shapes_of(bounds)),
            [*self._shuffled, *[Varies()] * len(bounds)],
            [*(self._varies[i] for i in places.start), *self._shuffled, *records],
        )

    def _compile_finish(self) -> None:
        places, index = self._places, (jax.ShapeDtypeStruct((), jnp.int32),)

        def finish(function: Staged, scale: jax.Array, carry: Arrays, step: jax.Array) -> PyTree:
            final = function(carry, step)
            return scale, final.finite, final.params

        parts = (places.finish, places.scale, places.start)
        self._finish = self._compile_part("finish", finish, parts, index, [Varies()])

    @property
    def working_bytes(self) -> int:
        later = max(program.working_bytes for program in (self._stretch, self._finish))
        return self._start.working_bytes + later

    def start(self, inputs: Arrays) -> tuple[Checked, Trajectory]:
        *outputs, flags = self._start(inputs)
        arrays = [*inputs, *outputs]
        return self._checked(flags), jax.tree.map(lambda i: arrays[self._sources[i]], self._places)

    def first_shuffles(self) -> list[np.ndarray]:
        pairs = zip(jax.tree.leaves(self._shuffles), self._shuffled, strict=True)
        return [np.full(self.widths.shape(*pair).shape, -1, np.int32) for pair in pairs]

    def advance(
        self, now: Trajectory, shuffles: Sequence[PyTree], stretch: Stretch
    ) -> tuple[Trajectory, Arrays, dict[int, list[np.ndarray]]]:
        """The trajectory, starting now at the stretch's end, and the records of its steps."""
        carried, kept = len(now.start), len(now.start) + len(shuffles)
        outputs = self._stretch(now.step, now.read, now.key, now.start, shuffles, stretch)
        due = stretch.is_recorded
        columns = [self.widths.on_host(output)[:, :, due] for output in outputs[kept:]]
        records = {
            step: [column[:, :, index] for column in columns]
            for index, step in enumerate(stretch.ends[due].tolist())
        }
        return now._replace(start=outputs[:carried]), outputs[carried:kept], records

    def finish(self, trajectory: Trajectory, records: list[np.ndarray], step: int) -> Ending:
        outputs = self._finish(
            trajectory.finish, trajectory.scale, trajectory.start, np.int32(step)
        )
        scale, finite, *params = map(self.widths.on_host, outputs)
        return Ending(records, params, finite, scale)


def kernel_for(
    run: TracedRun, widths: Widths, shared: bool, device: Device, pool: Executor
) -> Kernel:
    settings, trajectory = run.settings, run.trajectory
    seconds = functools.partial(_seconds, widths=widths, speeds=settings.speeds)
    long = False
    if trajectory.step is not None:
        stepping = settings.recorded[-1] * seconds(trajectory.step)
        long = stepping + len(settings.recorded) * seconds(trajectory.read) > _LONGEST_CALL_SECONDS
        long |= settings.keep_state
    return (BlockKernel if long else WholeKernel)(run, widths, shared, device, pool)
