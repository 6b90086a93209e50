"""Where a sweep's problems come from: fixed data, or a function of the seed and the grid."""

import abc
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.checks import require_finite
from implicit_norms.problems.base import Problem
from implicit_norms.sweeps.grid import Factory
from implicit_norms.tracing.programs import Checks, Program
from implicit_norms.training.single import require_problem


class Instances(NamedTuple):
    """Seeds, and the values of the problem's traced axes: scalars, or a vector of each."""

    seed: np.ndarray
    values: dict[str, np.ndarray]

    def describe(self, index: int) -> str:
        seed, values = jax.tree.map(lambda x: np.atleast_1d(x)[index].item(), tuple(self))
        return ", ".join([f"Seed {seed}", *(f"{name}={value:g}" for name, value in values.items())])


_Make = Callable[[Instances], Problem]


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
    def __call__(self, instances: Instances, device: Any) -> Problem: ...

    def compile(self, pool: Executor) -> None:  # noqa: B027
        """Start any compilation that `__call__` needs."""

    @property
    def bytes(self) -> int:
        """The size of the largest array that grows with the number of instances."""
        return max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.shapes))


class FixedSource(Source):
    shared = True

    def __init__(self, problem: Problem, first: Instances, devices: Sequence[Any]) -> None:
        self._copies = {device: jax.device_put(problem, device) for device in devices}
        self.shapes, self._width = shapes_of(self._copies[devices[0]]), first.seed.size

    def __call__(self, instances: Instances, device: Any) -> Problem:
        return self._copies[device]

    @property
    def bytes(self) -> int:
        return self._width * max(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes.w0))


class CompiledSource(Source):
    def __init__(self, make: _Make, first: Instances, devices: Sequence[Any]) -> None:
        self._checks = Checks()
        function = over_instances(self._checks.around(make), first)
        self.program = Program(function, (first,), devices)
        self.shapes = self.program.output_shapes[0]

    def compile(self, pool: Executor) -> None:
        self.program.compile(pool)

    def __call__(self, instances: Instances, device: Any) -> Problem:
        problem, passed = self.program(device, instances)
        self._checks.report(passed, instances.describe)
        return problem

    @property
    def bytes(self) -> int:
        return max(super().bytes, self.program.largest_array)


class EagerSource(Source):
    """For functions that cannot be traced, such as ones that call NumPy or scikit-learn."""

    def __init__(self, make: _Make, first: Instances) -> None:
        self._make, self._lock = make, threading.Lock()
        self._one: Any = None
        self._first = (first, self._build(first))
        self.shapes = shapes_of(self._first[1])

    def __call__(self, instances: Instances, device: Any) -> Problem:
        with self._lock:
            problem = self._first[1] if instances is self._first[0] else self._build(instances)
        return jax.device_put(problem, device)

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
            return jax.tree.map(lambda *leaves: jnp.stack(leaves), *problems)
        return problems[0]


def make_source(
    problem: Problem | Factory, static: Mapping[str, Any], first: Instances, devices: Sequence[Any]
) -> Source:
    if isinstance(problem, Problem):
        return FixedSource(problem, first, devices)

    def make(instance: Instances) -> Problem:
        key = jax.random.key(jnp.asarray(instance.seed, jnp.uint32))
        made = problem(key, {**static, **instance.values})
        require_problem(made)
        # The constructor's own checks are silent inside a function that the user has jitted.
        require_finite(made.X, "X")
        require_finite(made.y, "y")
        return made

    try:
        source = CompiledSource(make, first, devices)
    except TypeError:
        pass  # a real mistake is raised again below, with concrete values in its message
    else:
        # A function that ignores its key may draw from NumPy, which one trace would freeze.
        if source.program.reads_first_input:
            return source
    return EagerSource(make, first)
