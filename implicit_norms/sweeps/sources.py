"""Where a sweep's problems come from: fixed data, a sequence, or a function of the seed."""

import abc
import contextlib
import dataclasses
import functools
import inspect
import random
import threading
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.checks import require_finite, with_verdicts
from implicit_norms.core.types import GridValue, PyTree
from implicit_norms.problems.base import Problem, require_problem
from implicit_norms.sweeps.batching import (
    Arrays,
    instance_shapes,
    padded,
    raise_failures,
    stacked_flags,
)
from implicit_norms.sweeps.grid import Factory, unpadded_chunks
from implicit_norms.sweeps.placement import Placement, mesh_of, off_mesh
from implicit_norms.sweeps.plan import Block, Instances
from implicit_norms.tracing.digests import content_hash, digest
from implicit_norms.tracing.numbers import RoundingCheck
from implicit_norms.tracing.programs import Program, compiled
from implicit_norms.tracing.staging import Traced, evaluate, propagate, shapes_of, trace
from implicit_norms.tracing.summaries import summarise
from implicit_norms.tracing.type_tests import type_tested_axes
from implicit_norms.tracing.unbatching import drawing_like_a_loop, has_rbg_draws
from implicit_norms.training.measuring import Metric, with_solutions
from implicit_norms.training.schedule import check_batch_size

Problems: TypeAlias = Problem | Sequence[Problem] | Factory


@dataclasses.dataclass(eq=False)
class Portion:
    """Instances of one structure that can run together, and their data.

    Attributes:
        width: how many instances its arrays have room for; the last one repeats to fill.
        make: its problems' leaves, stacked over the instances unless they are `shared`.
        shapes: one instance's problem, with shapes for leaves.
        recipe: a hash of the program that makes the data, if there is one.
    """

    instances: Instances
    width: int
    shapes: Problem
    make: Callable[[], Arrays]
    shared: bool = False
    recipe: str | None = None

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._leaves: Arrays | None = None
        self._hashes: list[str] = []

    @functools.cached_property
    def structure(self) -> Hashable:
        return structure_of(self.shapes)

    def leaves(self) -> Arrays:
        with self._lock:
            if self._leaves is None:
                self._leaves = self.make()
            return self._leaves

    def nudged(self) -> "Portion":
        """The same problems, with their inputs and starting weights changed in the last bits."""
        rng = np.random.default_rng(0)

        def nudge(leaf: jax.Array) -> jax.Array:
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                return leaf
            growth = 1 + float(jnp.finfo(leaf.dtype).eps) * rng.integers(4, size=leaf.shape)
            return leaf * growth.astype(leaf.dtype)

        problem = jax.tree.unflatten(jax.tree.structure(self.shapes), self.leaves())
        X, w0 = jax.tree.map(nudge, (problem.X, problem.w0))
        leaves = jax.tree.leaves(problem._replace(X=X, w0=w0))
        return Portion(self.instances, self.width, self.shapes, lambda: leaves, self.shared)

    def release(self) -> None:
        self._leaves = None

    def hashes(self) -> list[str]:
        """A hash of each instance's data."""
        if not self._hashes:
            leaves, rows = self.leaves(), range(self.instances.size)
            if self.shared or self.width == 1:
                self._hashes = [content_hash(leaves)] * len(rows)
            else:
                host = jax.device_get(leaves)
                self._hashes = [content_hash([leaf[row] for leaf in host]) for row in rows]
        return self._hashes


def structure_of(problem: Problem) -> Hashable:
    leaves, structure = jax.tree.flatten(shapes_of(problem))
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def _bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes_of(tree)))


class Source(abc.ABC):
    """Makes a block's problems. `holds_data` says that each portion comes with its arrays."""

    holds_data = False

    def __init__(self, block: Block, placement: Placement) -> None:
        self._instances, self._placement = block.instances, placement

    def _chunks(self, bytes_each: int, order: np.ndarray | None = None) -> list[np.ndarray]:
        count = self._instances.size
        fitting = int(self._placement.share / (4 * max(bytes_each, 1)))
        rows = unpadded_chunks(
            count, max(1, min(self._placement.instances_per_call(count), fitting))
        )
        order = np.arange(count) if order is None else order
        return [order[chunk] for chunk in rows]

    @abc.abstractmethod
    def portions(self, order: np.ndarray | None, pool: Executor) -> Iterator[Portion]:
        """`order` is a wish for the order of the instances."""


class FixedSource(Source):
    def __init__(self, problem: Problem, block: Block, placement: Placement) -> None:
        super().__init__(block, placement)
        self._problem = jax.device_put(problem, placement.devices[0])

    def portions(self, order: np.ndarray | None, pool: Executor) -> Iterator[Portion]:
        shapes, leaves = shapes_of(self._problem), jax.tree.leaves(self._problem)
        chunks = self._chunks(_bytes(shapes.w0), order)
        hashed = functools.cache(lambda: content_hash(leaves))
        for rows in chunks:
            yield _SharedPortion(self._instances.take(rows), len(chunks[0]), shapes, leaves, hashed)


class _SharedPortion(Portion):
    def __init__(
        self,
        instances: Instances,
        width: int,
        shapes: Problem,
        leaves: Arrays,
        hashed: Callable[[], str],
    ) -> None:
        super().__init__(instances, width, shapes, lambda: leaves, shared=True)
        self._hashed = hashed

    def hashes(self) -> list[str]:
        return [self._hashed()] * self.instances.size


class CompiledSource(Source):
    def __init__(self, traced: Traced, block: Block, placement: Placement) -> None:
        super().__init__(block, placement)
        self._traced = traced

    def portions(self, order: np.ndarray | None, pool: Executor) -> Iterator[Portion]:
        jaxpr, constants, (shapes, verdicts) = self._traced
        chunks = self._chunks(max(summarise(jaxpr).largest_array, _bytes(shapes)), order)
        width, count = len(chunks[0]), len(jax.tree.leaves(shapes))

        def one(constants: Arrays, instance: Mapping[str, jax.Array]) -> PyTree:
            outputs = evaluate(jaxpr, *constants, *jax.tree.leaves(instance))
            return outputs[:count], stacked_flags(outputs[count:])

        function = drawing_like_a_loop(one) if has_rbg_draws(jaxpr) else one
        function = jax.vmap(function, (None, 0)) if width > 1 else function
        examples = (constants, instance_shapes(self._instances, width))
        placed = functools.cache(lambda device: jax.device_put(constants, device))
        recipe = content_hash([digest(jaxpr), constants]) if order is not None else None
        warned: set[str] = set()

        def make(instances: Instances, program: Program, constants: Arrays) -> Arrays:
            arrays = {name: padded(array, width) for name, array in instances.arrays().items()}
            leaves, flags = program(constants, arrays)
            flags = np.asarray(flags).reshape(width, -1)
            raise_failures(verdicts.complaints, flags, instances.describe, warned)
            return leaves

        for index, rows in enumerate(chunks):
            device, instances = self._placement.home(index), self._instances.take(rows)
            identity = ("problems", digest(jaxpr), count, width)
            program = compiled(identity, function, examples, device, pool)
            maker = functools.partial(make, instances, program, placed(device))
            yield Portion(instances, width, shapes, maker, recipe=recipe)


class EagerSource(Source):
    """Problems that are made in Python: each once, in the order of the seeds."""

    holds_data = True

    def __init__(
        self,
        make: Callable[[Instances, int], Problem],
        block: Block,
        placement: Placement,
        same_shapes: bool,
    ) -> None:
        super().__init__(block, placement)
        self._make = lambda instances, row: off_mesh(make(instances, row))
        self._same_shapes = same_shapes

    def portions(self, order: np.ndarray | None, pool: Executor) -> Iterator[Portion]:
        first = self._make(self._instances, 0)
        width, waiting = len(self._chunks(_bytes(first))[0]), [(0, first)]
        data_shapes = _data_shapes(first)
        del first
        for row in range(1, self._instances.size):
            if len(waiting) == width:
                yield self._portion(waiting, width)
                waiting = []
            problem = self._make(self._instances, row)
            if self._same_shapes and _data_shapes(problem) != data_shapes:
                raise ValueError(
                    f"{self._instances.describe(row)}: the problem's shapes differ from the first "
                    "one's. They must be the same for every seed; name an axis that changes them "
                    "in static=, or pass a sequence of problems."
                )
            if waiting and structure_of(problem) != structure_of(waiting[0][1]):
                yield self._portion(waiting, len(waiting))
                waiting = []
            waiting.append((row, problem))
        yield self._portion(waiting, width)

    def _portion(self, made: list[tuple[int, Problem]], width: int) -> Portion:
        rows, problems = zip(*made, strict=True)
        each = [jax.tree.leaves(problem) for problem in problems]
        each += each[-1:] * (width - len(each))
        leaves = each[0] if width == 1 else [jnp.stack(same) for same in zip(*each, strict=True)]
        return Portion(
            self._instances.take(list(rows)), width, shapes_of(problems[0]), lambda: leaves
        )


def _data_shapes(problem: Problem) -> list[tuple[int, ...]]:
    parts = (problem.training_split, problem.w0, problem.validation, problem.test)
    return [np.shape(leaf) for leaf in jax.tree.leaves(parts)]


def make_source(
    problems: Problems,
    block: Block,
    placement: Placement,
    batch_sizes: Collection[int | None],
    metrics: Mapping[str, Metric],
) -> Source:
    def ready(problem: Problem) -> Problem:
        return with_solutions(off_mesh(problem), metrics)

    if isinstance(problems, Problem):
        return FixedSource(ready(problems), block, placement)
    if not isinstance(problems, Factory):
        return EagerSource(lambda _, row: ready(problems[row]), block, placement, same_shapes=False)

    def make(values: Mapping[str, GridValue]) -> Problem:
        seed = values["seed"]
        key = jax.random.key(jnp.asarray(seed, jnp.uint32)) if problems.takes_subject else None
        made = problems(key, {**block.instances.static, **values})
        require_problem(made)
        # The constructor's own checks are silent inside a function that the user has jitted.
        require_finite(made.X, "X")
        require_finite(made.y, "y")
        sizes = [check_batch_size(size, len(made.y)) or len(made.y) for size in batch_sizes]
        return with_solutions(made.detached(sizes), metrics)

    return _source_of_function(make, problems.function, block, placement)


def _source_of_function(
    make: Callable[[Mapping[str, GridValue]], Problem],
    function: Callable[..., Problem],
    block: Block,
    placement: Placement,
) -> Source:
    """One trace serves all seeds only if the function takes nothing new from outside it.

    Otherwise it is called for each. The traces that found that out stand for the first calls, so
    that no draw from a generator, and no entry of an iterator, is skipped.
    """
    instances, traces = block.instances, []
    axes = {axis.name: axis.values for axis in instances.axes[1:]}
    example, draws = instance_shapes(instances, 1), _watch_for_draws(function)
    # A function may need Python's numbers. A real mistake is raised again, with concrete values.
    with contextlib.suppress(Exception):
        traces = [] if draws() else [trace(with_verdicts(make), example)]
    if traces and (mesh_of(traces[0].constants) or not _axes_trace_exactly(traces[0], instances)):
        traces = []
    if traces and _reads(traces[0], instances, "seed") and not draws():
        if instances.size > 1:
            traces.append(trace(with_verdicts(make), example))
        if _are_equal(traces[0], traces[-1]):
            if not type_tested_axes(
                lambda at, seed: make({**at, **seed}), {"seed": example["seed"]}, axes
            ):
                return CompiledSource(traces[0], block, placement)
            traces = []
    elif traces and axes and not (draws() and all(_reads(traces[0], instances, a) for a in axes)):
        traces = []  # it may have tested an axis's type

    def make_row(instances: Instances, row: int) -> Problem:
        if row >= len(traces):
            return make(instances.values(row))
        jaxpr, constants, shapes = traces[row]
        values = [array[row] for _, array in sorted(instances.arrays().items())]
        outputs = evaluate(jaxpr, *constants, *values)
        problem, verdicts = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
        verdicts.repeat()
        return problem

    return EagerSource(make_row, block, placement, same_shapes=True)


def _watch_for_draws(function: Callable[..., Problem]) -> Callable[[], bool]:
    """Says if the function holds a generator, or a global one has drawn since this call.

    Two traces can agree by chance, as when the function tosses a coin.
    """

    def global_state() -> str:
        return content_hash([np.random.get_state(legacy=False), hash(random.getstate()[1])])

    before, held = global_state(), []
    with contextlib.suppress(TypeError, ValueError):  # it is not a plain function
        found = inspect.getclosurevars(function)
        held = [*found.nonlocals.values(), *found.globals.values()]
    for value in list(held):  # and those in a small container
        if isinstance(value, dict | list | tuple) and len(value) <= 100:
            held += value.values() if isinstance(value, dict) else value
    sources = (np.random.Generator, np.random.RandomState, random.Random, Iterator)
    holds_one = any(isinstance(value, sources) for value in held)
    return lambda: holds_one or global_state() != before


def _reads(traced: Traced, instances: Instances, axis: str) -> bool:
    marked = [name == axis for name in sorted(instances.positions)]
    return any(propagate(traced.jaxpr, [False] * len(traced.constants) + marked))


def _are_equal(first: Traced, second: Traced) -> bool:
    pairs = zip(first.constants, second.constants, strict=True)
    return digest(first.jaxpr) == digest(second.jaxpr) and all(
        a is b or content_hash(a) == content_hash(b) for a, b in pairs
    )


def _axes_trace_exactly(traced: Traced, instances: Instances) -> bool:
    comparison = RoundingCheck()
    known = comparison.grid({axis.name: axis.values for axis in instances.axes[1:]})
    inputs = [known.get(name) for name in sorted(instances.positions)]
    comparison.run(traced.jaxpr, [None] * len(traced.constants) + inputs)
    return not comparison.spoiled
