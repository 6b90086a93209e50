"""A traced run, mapped over instances and lanes and compiled: whole, or in three stages.

One call for a whole run compiles quickest. A long run needs stages, so that it can be watched,
saved and stopped. `Batch` hides the difference.
"""

import functools
import platform
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from implicit_norms.core.compiler import FUSION_OPTION
from implicit_norms.core.types import Device, Key, PyTree
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.sweeps.outcomes import Varies
from implicit_norms.sweeps.placement import mesh_of
from implicit_norms.sweeps.plan.sources import Arrays, stacked_flags
from implicit_norms.sweeps.plan.traces import TracedRun
from implicit_norms.tracing.convolutions import has_convolutions
from implicit_norms.tracing.functions import Staged
from implicit_norms.tracing.programs import CompilerOptions, Program, compiled
from implicit_norms.tracing.staging import (
    all_equations,
    evaluate,
    flops_of,
    propagate,
    shapes_of,
    summarise,
    type_of,
)
from implicit_norms.tracing.unbatching import drawing_like_a_loop
from implicit_norms.training.loop import Blocks, no_shuffles, run_stretch, run_whole
from implicit_norms.training.trajectory import Final, Trajectory

# Up to so many array entries, a CPU needs less time for a job than for optimising its program at
# this level.
_LEVELS = ((1e7, 0), (1e8, 1))
# With jaxlib 0.10, these compile a small program in a quarter of the time.
_QUICKLY = (("xla_cpu_parallel_codegen_split_count", 1), ("xla_cpu_use_fusion_emitters", False))

# XLA's default library for products, YNNPACK, wakes its threads for each one, and they then compete
# with the runs on the other cores. This option switches it off. The other library is slower on
# small products, in float64 and in networks, and is not measured off x86.
_PLAIN_PRODUCTS = (FUSION_OPTION, "")
_LARGE_PRODUCT_FLOPS = 2e5
_ON_X86 = platform.machine().lower() in ("x86_64", "amd64")
# By default XLA orders operations so that several can run at once. Other runs fill the cores
# already, and an order that frees activations early keeps more of them in the cache.
_LEAST_MEMORY = ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")


class Widths(NamedTuple):
    """How many instances and lanes one call runs. An axis of width 1 is left out of arrays."""

    instances: int
    lanes: int

    def leading(self, varies: Varies) -> tuple[int, ...]:
        return tuple(width for width, own in zip(self, varies, strict=True) if own and width > 1)

    def shape(self, one: jax.ShapeDtypeStruct, varies: Varies) -> jax.ShapeDtypeStruct:
        shape = self.leading(varies) + one.shape
        return jax.ShapeDtypeStruct(shape, one.dtype, weak_type=one.weak_type)

    def on_host(self, array: jax.Array, varies: Varies = Varies(True, True)) -> np.ndarray:
        """With both axes put back, at length 1 where they were left out."""
        both = [width if own else 1 for width, own in zip(self, varies, strict=True)]
        return np.asarray(array).reshape(*both, *array.shape[len(self.leading(varies)) :])

    def from_host(self, array: np.ndarray, varies: Varies) -> np.ndarray:
        """The way back, with the last runs repeated to fill the widths."""
        places = [
            np.minimum(np.arange(width if own else 1), length - 1)
            for width, own, length in zip(self, varies, array.shape, strict=False)
        ]
        return array[np.ix_(*places)].reshape(self.leading(varies) + array.shape[2:])


def as_plain(tree: PyTree) -> PyTree:
    """Random keys as their words and complex numbers as pairs, which any file can hold."""

    def plain(leaf: jax.Array) -> jax.Array:
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(leaf)
        return jnp.stack([leaf.real, leaf.imag], -1) if jnp.iscomplexobj(leaf) else leaf

    return jax.tree.map(plain, tree)


def from_plain(array: jax.Array, like: jax.Array) -> jax.Array:
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(like))
    return jax.lax.complex(array[..., 0], array[..., 1]) if jnp.iscomplexobj(like) else array


class Compiler:
    """Compiles functions of one run for a batch. A run's inputs are the leaves of its constants,
    its problem, its instance and its lane.
    """

    def __init__(
        self, run: TracedRun, widths: Widths, shared: bool, device: Device, pool: Executor
    ) -> None:
        self.run, self.widths, self._shared, self._pool = run, widths, shared, pool
        # What the user's functions close over may lie on a mesh, which the trace then names.
        self._place = mesh_of(run.constants) or device
        groups = (run.constants, *run.inputs)
        kinds = (Varies(), Varies(instances=not shared), Varies(instances=True), Varies(lanes=True))
        self.varies = [k for k, g in zip(kinds, groups, strict=True) for _ in jax.tree.leaves(g)]
        self.inputs = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
            for x in jax.tree.leaves(shapes_of(groups))
        ]

    def compile(
        self,
        name: Hashable,
        function: Callable[[Arrays], PyTree],
        shapes: Sequence[jax.ShapeDtypeStruct],
        inputs: Sequence[Varies],
        outputs: Sequence[Varies] | None = None,
    ) -> Program:
        """`name` tells it from this run's other functions. By default outputs have both axes."""
        run, widths = self.run, self.widths
        examples = [widths.shape(*pair) for pair in zip(shapes, inputs, strict=True)]
        if run.draws_by_rbg:
            function = drawing_like_a_loop(function)
        for level in (1, 0):
            if widths[level] > 1:
                in_axes = [0 if varies[level] else None for varies in inputs]
                out_axes = 0 if outputs is None else [0 if v[level] else None for v in outputs]
                function = jax.vmap(function, (in_axes,), out_axes, axis_size=widths[level])
        identity = (name, run.identity, widths, self._shared)
        options = compiler_options(run)
        return compiled(identity, function, (examples,), self._place, self._pool, options)

    def set_up(self, inputs: Arrays) -> tuple[Trajectory, jax.Array]:
        """The run's trajectory, and its answers: the refusal, then 1 for each check that passed."""
        structure = jax.tree.structure((self.run.trajectory, self.run.verdicts))
        trajectory, verdicts = jax.tree.unflatten(structure, evaluate(self.run.jaxpr, *inputs))
        refusal = jnp.int32(0) if trajectory.refusal is None else trajectory.refusal
        return trajectory, stacked_flags([refusal, *verdicts.passed])

    def whole(self) -> Program:
        """inputs -> (answers, scale, records, final)."""
        run, recorded = self.run, self.run.settings.recorded

        def whole(inputs: Arrays) -> PyTree:
            trajectory, answers = self.set_up(inputs)
            blocks = Blocks.of(recorded, run.examples, run.batch_size, recorded[-1])
            records, final = run_whole(trajectory, blocks)
            return answers, trajectory.scale, jax.tree.leaves(records), _flat(final)

        name = ("whole", recorded, run.examples, run.batch_size)
        return self.compile(name, whole, self.inputs, self.varies)


def _flat(final: Final) -> Final:
    """A cached program must hold no pytree of the user's, which may hold their functions."""
    params, state = jax.tree.leaves(final.params), jax.tree.leaves(final.state)
    return Final(params, as_plain(state), final.finite)


class Stages:
    """Three programs: one sets a run up, one takes a stretch of blocks, and one ends it.

    An array gets an axis for instances or lanes only if it depends on them. So the data are not
    copied for each lane, and a condition on an optimizer's count stays a real branch.

    Attributes:
        varies: a `Trajectory` with what each of its leaves varies along.
    """

    def __init__(self, compiler: Compiler, blocks: Blocks, stretch_size: int) -> None:
        self._compiler, self.blocks, self.stretch_size = compiler, blocks, stretch_size
        leaves, structure = jax.tree.flatten(compiler.run.trajectory)
        self._shapes = leaves
        self._places: PyTree = jax.tree.unflatten(structure, range(len(leaves)))
        self._varies = self._dependence()
        self.varies: PyTree = jax.tree.unflatten(structure, self._varies)
        self._shuffles = jax.eval_shape(lambda: no_shuffles(blocks))
        self._shuffled = [Varies(), self.varies.key] if self._shuffles else []
        self._start, self._sources = self._compile_start()
        self.stretch, self.finish = self._compile_stretch(), self._compile_finish()

    @functools.cached_property
    def working_bytes(self) -> int:
        later = max(self.stretch.working_bytes, self.finish.working_bytes)
        return self._start.working_bytes + later

    def start(self, inputs: Arrays) -> tuple[Trajectory, list[np.ndarray], jax.Array]:
        """The trajectory, shuffles that belong to no epoch yet, and the answers."""
        *outputs, answers = self._start(inputs)
        arrays, widths = [*inputs, *outputs], self._compiler.widths
        pairs = zip(jax.tree.leaves(self._shuffles), self._shuffled, strict=True)
        shuffles = [np.full(widths.shape(*pair).shape, -1, np.int32) for pair in pairs]
        return jax.tree.map(lambda i: arrays[self._sources[i]], self._places), shuffles, answers

    def _dependence(self) -> list[Varies]:
        """What the set-up makes a leaf depend on, and then whatever a step can pass on to it."""
        run, places, levels = self._compiler.run, self._places, []
        assert run.trajectory.step is not None
        for level in (0, 1):
            inputs = [varies[level] for varies in self._compiler.varies]
            marked = propagate(run.jaxpr, inputs)[: len(self._shapes)]
            rows = [marked[places.key]] if run.batch_size else []
            while True:
                given = [marked[i] for i in jax.tree.leaves((places.step, places.start))]
                after = propagate(run.trajectory.step.recipe.jaxpr, [*given, False, *rows])
                reached = [i for i, flag in zip(places.start, after, strict=True) if flag]
                if all(marked[i] for i in reached):
                    break
                marked = [flag or i in reached for i, flag in enumerate(marked)]
            levels.append(marked)
        return [Varies(*pair) for pair in zip(*levels, strict=True)]

    def _compile_start(self) -> tuple[Program, list[int]]:
        """Also where each leaf is among its inputs and outputs, since it copies no input."""
        compiler = self._compiler
        jaxpr, carried = compiler.run.jaxpr, set(self._places.start)
        known: dict[object, int] = {var: index for index, var in enumerate(jaxpr.invars)}
        sources: list[int] = []
        returned: list[int] = []
        for place, atom in enumerate(jaxpr.outvars[: len(self._varies)]):
            own = place in carried or isinstance(atom, core.Literal)
            name = place if own else atom
            if name not in known:
                known[name] = len(jaxpr.invars) + len(returned)
                returned.append(place)
            sources.append(known[name])

        def start(inputs: Arrays) -> Arrays:
            trajectory, answers = compiler.set_up(inputs)
            leaves = jax.tree.leaves(trajectory)
            return [*(jnp.asarray(leaves[place]) for place in returned), answers]

        outputs = [*(self._varies[place] for place in returned), Varies(True, True)]
        return compiler.compile("start", start, compiler.inputs, compiler.varies, outputs), sources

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
        indices, structure = jax.tree.leaves(places), jax.tree.structure((places, extra))

        def flat(inputs: Arrays) -> PyTree:
            parts, others = jax.tree.unflatten(structure, inputs)
            return function(*parts, *others)

        examples = [*(self._shapes[i] for i in indices), *jax.tree.leaves(extra)]
        inputs = [*(self._varies[i] for i in indices), *extra_varies]
        return self._compiler.compile(name, flat, examples, inputs, outputs)

    def _compile_stretch(self) -> Program:
        """(step, read, key, carry, shuffles, stretch) -> the leaves of carry, shuffles, records."""
        blocks, places = self.blocks, self._places
        bounds = blocks.stretch(self.stretch_size, -1, 0)
        records = [Varies(True, True)] * (len(self._compiler.run.metric_names) + 1)

        def stretch(step: Staged, read: Staged, key: Key, carry: Arrays, *rest: PyTree) -> PyTree:
            shuffles, bounds = rest
            return jax.tree.leaves(run_stretch(step, read, key, blocks, (carry, shuffles), bounds))

        return self._compile_part(
            ("stretch", blocks.length, blocks.has_idle_steps, blocks.epochs, blocks.examples),
            stretch,
            (places.step, places.read, places.key, places.start),
            (self._shuffles, shapes_of(bounds)),
            [*self._shuffled, *[Varies()] * len(bounds)],
            [*self.varies.start, *self._shuffled, *records],
        )

    def _compile_finish(self) -> Program:
        """(finish, carry, step) -> final."""

        def finish(function: Staged, carry: Arrays, step: jax.Array) -> Final:
            return _flat(function(carry, step))

        parts = (self._places.finish, self._places.start)
        index = (jax.ShapeDtypeStruct((), jnp.int32),)
        return self._compile_part("finish", finish, parts, index, [Varies()])


def _entries(run: TracedRun) -> float:
    """The array entries that all of a job's runs compute, outside products and factorisations."""
    recorded, trajectory = run.settings.recorded, run.trajectory
    each = len(recorded) * summarise(trajectory.read.recipe.jaxpr).entries
    if trajectory.step is not None:
        step = summarise(trajectory.step.recipe.jaxpr)
        each += recorded[-1] * (step.entries + step.flops)  # small products are compiled too
    return run.instances.size * (summarise(run.jaxpr).entries + run.job.lanes.size * each)


def _has_large_float32_products(step: core.Jaxpr) -> bool:
    products = [eqn for eqn in all_equations(step) if eqn.primitive.name == "dot_general"]
    is_float32 = all(type_of(eqn.outvars[0]).dtype == np.float32 for eqn in products)
    return is_float32 and any(flops_of(eqn) >= _LARGE_PRODUCT_FLOPS for eqn in products)


def compiler_options(run: TracedRun) -> CompilerOptions:
    """How XLA is asked to compile a run for a CPU. Accelerators get its defaults."""
    if not run.settings.placement.on_cpu:
        return ()
    for most, level in _LEVELS:
        if _entries(run) <= most:
            return ("xla_backend_optimization_level", level), *_QUICKLY
    if (step := run.trajectory.step) is None:
        return ()
    if has_convolutions(step.recipe.jaxpr):
        return (_LEAST_MEMORY,)
    is_linear = isinstance(run.inputs[0], LinearProblem)
    if _ON_X86 and is_linear and _has_large_float32_products(step.recipe.jaxpr):
        return (_PLAIN_PRODUCTS,)
    return ()
