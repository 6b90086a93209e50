"""Where a sweep's problems come from: fixed data, a sequence, or a function of the seed.

Each source yields `Portion`s: a few instances with their data, small enough for the memory budget.
A function of the key is compiled, and its data are made by the worker that needs them. One that
takes anything from outside its trace is called in Python, once for each instance and in order.
"""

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

from implicit_norms.core.checks import Verdicts, require, require_finite, with_verdicts
from implicit_norms.core.types import GridValue, PyTree
from implicit_norms.problems.base import Problem, require_problem
from implicit_norms.sweeps.placement import Placement, mesh_of, off_mesh
from implicit_norms.sweeps.plan.grid import Factory
from implicit_norms.sweeps.plan.jobs import Points, even_chunks, number_shapes, padded
from implicit_norms.sweeps.plan.numbers import RoundingCheck, type_tested_axes
from implicit_norms.tracing.digests import content_hash, digest
from implicit_norms.tracing.programs import Program, compiled
from implicit_norms.tracing.staging import Traced, evaluate, propagate, shapes_of, summarise, trace
from implicit_norms.tracing.unbatching import drawing_like_a_loop, has_rbg_draws
from implicit_norms.training.measuring import Metric, with_solutions
from implicit_norms.training.schedule import check_batch_size

Problems: TypeAlias = Problem | Sequence[Problem] | Factory
Arrays: TypeAlias = list[jax.Array]


@dataclasses.dataclass(eq=False)
class Portion:
    """Instances of one structure that can run together, and their data.

    Attributes:
        width: how many instances its arrays have room for; the last one repeats to fill.
        make: its problems' leaves, stacked over the instances unless they are `shared`.
        shapes: one instance's problem, with shapes for leaves.
        recipe: a hash of the program that makes the data, if there is one.
        shared_hash: gives the hash of data that all portions share, and computes it once.
        is_made: its data exist already, so few such portions should wait for a worker.
    """

    instances: Points
    width: int
    shapes: Problem
    make: Callable[[], Arrays]
    recipe: str | None = None
    shared_hash: Callable[[], str] | None = None
    is_made: bool = False

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._leaves: Arrays | None = None

    @property
    def shared(self) -> bool:
        return self.shared_hash is not None

    def leaves(self) -> Arrays:
        with self._lock:
            if self._leaves is None:
                self._leaves = self.make()
            return self._leaves

    def nudged(self, seed: int) -> "Portion":
        """The same problems, with their inputs and starting weights changed in the last bits."""
        rng = np.random.default_rng(seed)

        def nudge(leaf: jax.Array) -> jax.Array:
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                return leaf
            growth = 1 + float(jnp.finfo(leaf.dtype).eps) * rng.integers(4, size=leaf.shape)
            return leaf * growth.astype(leaf.dtype)

        problem = jax.tree.unflatten(jax.tree.structure(self.shapes), self.leaves())
        X, w0 = jax.tree.map(nudge, (problem.X, problem.w0))
        leaves = jax.tree.leaves(problem._replace(X=X, w0=w0))
        return dataclasses.replace(self, make=lambda: leaves)

    @functools.cached_property
    def hashes(self) -> list[str]:
        """A hash of each instance's data."""
        if self.shared_hash is not None:
            return [self.shared_hash()] * self.instances.size
        if self.width == 1:
            return [content_hash(self.leaves())]
        host = jax.device_get(self.leaves())
        return [content_hash([leaf[row] for leaf in host]) for row in range(self.instances.size)]


def _structure_of(problem: Problem) -> Hashable:
    leaves, structure = jax.tree.flatten(problem)
    kinds = [leaf if hasattr(leaf, "dtype") else shapes_of(leaf) for leaf in leaves]
    return structure, tuple((kind.shape, kind.dtype) for kind in kinds)


def _bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes_of(tree)))


def stacked_flags(flags: Sequence[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.asarray(flag) for flag in flags]) if flags else jnp.zeros(0, bool)


def raise_failures(
    verdicts: Verdicts, passed: np.ndarray, context: Callable[[int], str], warned: set[str]
) -> None:
    """`passed` has a row for each instance, which `context` describes, and a column a check."""
    for flags, (message, category) in zip(passed.T, verdicts.complaints, strict=True):
        if not flags.all() and message not in warned:
            text = f"{context(int(np.argmin(flags)))}: {message}"
            if category is None:
                raise ValueError(text)
            warned.add(message)
            require(False, text, fatal=False, category=category)


@dataclasses.dataclass(frozen=True)
class Source:
    """Makes the problems of a table of instances.

    Attributes:
        order: a checkpoint's wish for the order of the instances, or None without a checkpoint.
    """

    instances: Points
    placement: Placement
    order: np.ndarray | None
    compilers: Executor
    _shapes: dict[Hashable, Problem] = dataclasses.field(default_factory=dict)

    def portions(
        self, problems: Problems, batch_sizes: Collection[int | None], metrics: Mapping[str, Metric]
    ) -> Iterator[Portion]:
        def ready(problem: Problem) -> Problem:
            return with_solutions(off_mesh(problem), metrics)

        if isinstance(problems, Problem):
            return self._fixed(ready(problems))
        if not isinstance(problems, Factory):
            return self._made_in_python(lambda row: ready(problems[row]), same_shapes=False)

        def make(values: Mapping[str, GridValue]) -> Problem:
            seed = values["seed"]
            key = jax.random.key(jnp.asarray(seed, jnp.uint32)) if problems.takes_subject else None
            made = problems(key, {**self.instances.static, **values})
            require_problem(made)
            # The constructor's own checks are silent inside a function that the user has jitted.
            require_finite(made.X, "X")
            require_finite(made.y, "y")
            sizes = [check_batch_size(size, len(made.y)) or len(made.y) for size in batch_sizes]
            return with_solutions(made.detached(sizes), metrics)

        traces, serves_all = _trial_traces(make, problems.function, self.instances)
        if serves_all:
            return self._compiled(traces[0])

        def make_row(row: int) -> Problem:
            if row >= len(traces):
                return off_mesh(make(self.instances.values(row)))
            jaxpr, constants, shapes = traces[row]
            values = [array[row] for _, array in sorted(self.instances.arrays().items())]
            outputs = evaluate(jaxpr, *constants, *values)
            problem, verdicts = jax.tree.unflatten(jax.tree.structure(shapes), outputs)
            verdicts.repeat()
            return off_mesh(problem)

        return self._made_in_python(make_row, same_shapes=True)

    def _chunks(self, bytes_each: int) -> list[np.ndarray]:
        count = self.instances.size
        fitting = self.placement.share / (4 * max(bytes_each, 1))
        chunks = even_chunks(count, min(self.placement.instances_per_call(count), fitting))
        return chunks if self.order is None else [self.order[chunk] for chunk in chunks]

    def _fixed(self, problem: Problem) -> Iterator[Portion]:
        problem = jax.device_put(problem, self.placement.devices[0])
        shapes, leaves = shapes_of(problem), jax.tree.leaves(problem)
        chunks = self._chunks(_bytes(shapes.w0))
        hashed = functools.cache(lambda: content_hash(leaves))
        for rows in chunks:
            instances = self.instances.take(rows)
            yield Portion(instances, len(chunks[0]), shapes, lambda: leaves, shared_hash=hashed)

    def _compiled(self, traced: Traced) -> Iterator[Portion]:
        jaxpr, constants, (shapes, verdicts) = traced
        chunks = self._chunks(max(summarise(jaxpr).largest_array, _bytes(shapes)))
        width, count = len(chunks[0]), len(jax.tree.leaves(shapes))

        def one(constants: Arrays, instance: Mapping[str, jax.Array]) -> PyTree:
            outputs = evaluate(jaxpr, *constants, *jax.tree.leaves(instance))
            return outputs[:count], stacked_flags(outputs[count:])

        function = drawing_like_a_loop(one) if has_rbg_draws(jaxpr) else one
        function = jax.vmap(function, (None, 0)) if width > 1 else function
        examples = (constants, number_shapes(self.instances.take([0]).arrays(), width))
        placed = functools.cache(lambda device: jax.device_put(constants, device))
        recipe = None if self.order is None else content_hash([digest(jaxpr), constants])
        warned: set[str] = set()

        def make(instances: Points, program: Program, constants: Arrays) -> Arrays:
            arrays = {name: padded(array, width) for name, array in instances.arrays().items()}
            leaves, flags = program(constants, arrays)
            passed = np.asarray(flags).reshape(width, -1)
            raise_failures(verdicts, passed, instances.describe, warned)
            return leaves

        for index, rows in enumerate(chunks):
            device, instances = self.placement.home(index), self.instances.take(rows)
            identity = ("problems", digest(jaxpr), count, width)
            program = compiled(identity, function, examples, device, self.compilers)
            maker = functools.partial(make, instances, program, placed(device))
            yield Portion(instances, width, shapes, maker, recipe)

    def _made_in_python(
        self, make: Callable[[int], Problem], same_shapes: bool
    ) -> Iterator[Portion]:
        first = make(0)
        width, waiting = len(self._chunks(_bytes(first))[0]), [(0, first)]
        data_shapes = _data_shapes(first)
        del first
        for row in range(1, self.instances.size):
            if len(waiting) == width:
                yield self._stacked(waiting, width)
                waiting = []
            problem = make(row)
            if same_shapes and _data_shapes(problem) != data_shapes:
                raise ValueError(
                    f"{self.instances.describe(row)}: the problem's shapes differ from the first "
                    "one's. They must be the same for every seed; name an axis that changes them "
                    "in static=, or pass a sequence of problems."
                )
            if waiting and _structure_of(problem) != _structure_of(waiting[0][1]):
                yield self._stacked(waiting, len(waiting))
                waiting = []
            waiting.append((row, problem))
        yield self._stacked(waiting, width)

    def _stacked(self, made: list[tuple[int, Problem]], width: int) -> Portion:
        rows, problems = zip(*made, strict=True)
        each = [jax.tree.leaves(problem) for problem in problems]
        each += each[-1:] * (width - len(each))
        leaves = each[0] if width == 1 else [jnp.stack(same) for same in zip(*each, strict=True)]
        instances = self.instances.take(list(rows))
        if (structure := _structure_of(problems[0])) not in self._shapes:
            self._shapes[structure] = shapes_of(problems[0])
        return Portion(instances, width, self._shapes[structure], lambda: leaves, is_made=True)


def _data_shapes(problem: Problem) -> list[tuple[int, ...]]:
    parts = (problem.training_split, problem.w0, problem.validation, problem.test)
    return [np.shape(leaf) for leaf in jax.tree.leaves(parts)]


def _trial_traces(
    make: Callable[[Mapping[str, GridValue]], Problem],
    function: Callable[..., Problem],
    instances: Points,
) -> tuple[list[Traced], bool]:
    """Traces of the function, and whether the first serves all instances.

    It does only if the function takes nothing new from outside it. Otherwise the traces stand for
    the first calls, so that no draw from a generator, and no entry of an iterator, is skipped.
    """
    axes = {name: values for axes in instances.by_dimension() for name, values in axes.items()}
    example, draws = number_shapes(instances.take([0]).arrays()), _watch_for_draws(function)
    traces = []
    # A function may need Python's numbers. A real mistake is raised again, with concrete values.
    with contextlib.suppress(Exception):
        traces = [] if draws() else [trace(with_verdicts(make), example)]
    if not traces or mesh_of(traces[0].constants) or not _axes_trace_exactly(traces[0], instances):
        return [], False
    if _reads(traces[0], example, "seed") and not draws():
        if instances.size > 1:
            traces.append(trace(with_verdicts(make), example))
        if not _are_equal(traces[0], traces[-1]):
            return traces, False
        seed = {"seed": example["seed"]}
        tested = type_tested_axes(lambda at, seed: make({**at, **seed}), seed, axes)
        return ([], False) if tested else (traces, True)
    if axes and not (draws() and all(_reads(traces[0], example, axis) for axis in axes)):
        return [], False  # it may have tested an axis's type
    return traces, False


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


def _reads(traced: Traced, inputs: Collection[str], axis: str) -> bool:
    marked = [name == axis for name in sorted(inputs)]
    return any(propagate(traced.jaxpr, [False] * len(traced.constants) + marked))


def _are_equal(first: Traced, second: Traced) -> bool:
    pairs = zip(first.constants, second.constants, strict=True)
    return digest(first.jaxpr) == digest(second.jaxpr) and all(
        a is b or content_hash(a) == content_hash(b) for a, b in pairs
    )


def _axes_trace_exactly(traced: Traced, instances: Points) -> bool:
    comparison = RoundingCheck()
    known = comparison.grid(instances.by_dimension())
    inputs = [known.get(name) for name in sorted(axis.name for axis in instances.axes)]
    comparison.run(traced.jaxpr, [None] * len(traced.constants) + inputs)
    return not comparison.spoiled
