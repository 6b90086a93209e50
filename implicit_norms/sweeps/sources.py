"""Where a sweep's problems come from: fixed data, or a function of the seed and the grid."""

import abc
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.problems.base import Problem
from implicit_norms.sweeps.grid import Factory
from implicit_norms.sweeps.programs import Checks, Program
from implicit_norms.training.single import require_problem


class Instances(NamedTuple):
    """Seeds, and the values of the problem's traced axes: scalars, or a vector of each."""

    seed: np.ndarray
    values: dict[str, np.ndarray]

    def describe(self, index: int) -> str:
        seed, values = jax.tree.map(lambda x: np.atleast_1d(x)[index].item(), tuple(self))
        return ", ".join([f"Seed {seed}", *(f"{name}={value:g}" for name, value in values.items())])


def shapes_of(tree: Any) -> Any:
    def shape(leaf: Any) -> jax.ShapeDtypeStruct:
        kind = jax.typeof(leaf)
        return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)

    return jax.tree.map(shape, tree)


def over_instances(function: Callable[..., Any], instances: Instances, axes: Any = 0) -> Any:
    return jax.vmap(function, axes) if instances.seed.ndim else function


class Source(abc.ABC):
    """Makes the problems for a chunk of instances. `shapes` describes what it returns."""

    shapes: Any
    shared = False

    @abc.abstractmethod
    def __call__(self, instances: Instances) -> Problem: ...


class FixedSource(Source):
    shared = True

    def __init__(self, problem: Problem, device: Any) -> None:
        self._problem = jax.device_put(problem, device)
        self.shapes = shapes_of(self._problem)

    def __call__(self, instances: Instances) -> Problem:
        return self._problem


class CompiledSource(Source):
    def __init__(self, make: Callable[[Instances], Problem], first: Instances, device: Any) -> None:
        self._checks = Checks()
        function = over_instances(self._checks.around(make), first)
        self.program = Program(function, (first,), device)
        self.shapes = self.program.output_shapes[0]

    def __call__(self, instances: Instances) -> Problem:
        problem, passed = self.program(instances)
        self._checks.report(passed, instances.describe)
        return problem


class EagerSource(Source):
    """For functions that cannot be traced, such as ones that call NumPy or scikit-learn."""

    def __init__(self, make: Callable[[Instances], Problem], first: Instances, device: Any) -> None:
        self._make, self._device, self._lock = make, device, threading.Lock()
        self._x64 = bool(jax.config.read("jax_enable_x64"))
        self._one: Any = None
        self._first = (first, self._build(first))
        self.shapes = shapes_of(self._first[1])

    def __call__(self, instances: Instances) -> Problem:
        with self._lock, jax.enable_x64(self._x64):
            return self._first[1] if instances is self._first[0] else self._build(instances)

    def _build(self, instances: Instances) -> Problem:
        problems = []
        for index in range(instances.seed.size):
            one = jax.tree.map(lambda x, i=index: np.atleast_1d(x)[i].item(), instances)
            problems.append(self._make(one))
            shapes = jax.tree.flatten(shapes_of(problems[-1]))
            self._one = self._one or shapes
            if shapes != self._one:
                raise ValueError(
                    f"{instances.describe(index)}: the problem's shapes differ from the first "
                    "one's. They must be the same for every seed; name an axis that changes them "
                    "in static=."
                )
        if instances.seed.ndim:
            problems = [jax.tree.map(lambda *leaves: jnp.stack(leaves), *problems)]
        return jax.device_put(problems[0], self._device)


def make_source(
    problem: Problem | Factory,
    static: Mapping[str, Any],
    first: Instances,
    device: Any,
    pool: Executor,
) -> Source:
    if isinstance(problem, Problem):
        return FixedSource(problem, device)

    def make(instance: Instances) -> Problem:
        key = jax.random.key(jnp.asarray(instance.seed, jnp.uint32))
        made = problem(key, {**static, **instance.values})
        require_problem(made)
        return made

    try:
        source = CompiledSource(make, first, device)
    except TypeError:
        pass  # a real mistake is raised again below, with concrete values in its message
    else:
        # A function that ignores its key may draw from NumPy, which one trace would freeze.
        if source.program.reads_first_input:
            source.program.compile(pool)
            return source
    return EagerSource(make, first, device)
