"""One optimizer's runs over its grid, as one compiled program."""

import collections
import dataclasses
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.operators.flatten import ravel
from implicit_norms.problems.base import Problem
from implicit_norms.sweeps.grid import Axis, Factory, points
from implicit_norms.sweeps.programs import Checks, Program
from implicit_norms.sweeps.sources import Instances, Source, over_instances
from implicit_norms.training.metrics import has_diverged, measurer, resolve
from implicit_norms.training.routes import NEEDS, choose_route
from implicit_norms.training.schedule import check_batch_size
from implicit_norms.transforms.base import as_transformation

# The most bytes that the largest array of one program may take.
_LARGEST_ARRAY = 2**28
# By whether the device is a CPU, which beyond a few hundred lanes only loses its caches.
_MOST_LANES = {True: 256, False: 4096}


@dataclasses.dataclass(frozen=True)
class Settings:
    """What every run of a sweep shares."""

    recorded: np.ndarray
    batch_size: int | None
    metrics: Any
    keep_params: bool
    device: Any


class Outcome(NamedTuple):
    """Arrays over instances (if several), then lanes."""

    metrics: dict[str, Any]
    diverged: Any
    params: Any
    valid: Any


def padded_chunks(count: int, most: int) -> np.ndarray:
    """Indices in equal rows, so that one program serves all. The last index repeats to fill."""
    chunks = -(-count // most)
    return np.minimum(np.arange(chunks * -(-count // chunks)), count - 1).reshape(chunks, -1)


def traced_values(axis: Axis, positions: Any) -> np.ndarray:
    values = np.asarray(axis.values)
    return values[positions].astype(jax.dtypes.canonicalize_dtype(values.dtype))


@dataclasses.dataclass
class Job:
    """An optimizer at one point of its static axes. Its traced axes are the lanes of a vmap."""

    name: str
    factory: Factory
    static: Mapping[str, Any]
    position: Mapping[str, int]
    lane_axes: list[Axis]
    allowed: tuple[str, ...]
    route: str = ""
    invalid: bool = False

    def __post_init__(self) -> None:
        lanes = list(points(self.lane_axes, self.name))
        self.lane_count = len(lanes)
        self.lanes = {a.name: np.array([lane[a.name] for lane in lanes]) for a in self.lane_axes}

    def compile(self, source: Source, first: Instances, settings: Settings, pool: Executor) -> None:
        self._checks, self.invalid = Checks(), False
        lane = self._checks.around(lambda *args: self._run(settings, *args))

        def lanes(problem: Problem, instance: Instances, values: Any) -> Any:
            if width == 1:
                result = lane(problem, instance, jax.tree.map(lambda x: x[0], values))
                return jax.tree.map(lambda x: jnp.asarray(x)[None], result)
            return jax.vmap(lane, (None, None, 0))(problem, instance, values)

        def trace() -> Program:
            function = over_instances(lanes, first, (None if source.shared else 0, 0, None))
            examples = (source.shapes, first, self._values(0))
            return Program(function, examples, settings.device)

        self.chunks = padded_chunks(self.lane_count, _MOST_LANES[settings.device.platform == "cpu"])
        width = self.chunks.shape[1]
        try:
            self._program = trace()
        except TypeError as error:
            if self.factory.axes:
                error.add_note(
                    f"In optimizer {self.name!r}. Numeric grid axes are traced; if one sets a "
                    "shape or is tested in Python, name it in static=."
                )
            raise
        inputs = max(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(source.shapes))
        excess = self._program.largest_array / max(_LARGEST_ARRAY, 2 * inputs)
        if excess > 1 and width > 1:
            self.chunks = padded_chunks(self.lane_count, max(1, int(width / excess)))
            width = self.chunks.shape[1]
            self._program = trace()
        self._program.compile(pool)

    def _values(self, chunk: int) -> dict[str, np.ndarray]:
        rows = self.chunks[chunk]
        return {a.name: traced_values(a, self.lanes[a.name][rows]) for a in self.lane_axes}

    def _run(self, settings: Settings, problem: Problem, instance: Instances, lane: Any) -> Outcome:
        dtype = ravel(problem.w0)[0].dtype
        values = {
            name: value.astype(dtype) if jnp.issubdtype(value.dtype, jnp.floating) else value
            for name, value in {**instance.values, **lane}.items()
        }
        made = self.factory(problem, {**self.static, **values})
        optimizer = as_transformation(made, f"What the factory {self.name!r} returns")
        batch_size = check_batch_size(settings.batch_size, len(problem.y))
        steps = settings.recorded[-1]
        route = choose_route(
            problem,
            optimizer,
            self.allowed,
            batch_size=batch_size,
            lane_steps=self.lane_count * int(steps),
        )
        if route.name not in self.allowed:
            self.refuse_route()
        self.route = route.name
        wanted = resolve(settings.metrics, problem)
        measure = measurer(wanted, route.view)
        key = jax.random.key(instance.seed)
        final, (metrics, losses) = route.run(measure, settings.recorded, batch_size, key)
        params = route.view.params(final, jnp.asarray(steps)) if settings.keep_params else None
        ordered = collections.OrderedDict((name, metrics[name]) for name in wanted)
        return Outcome(ordered, has_diverged(problem, final, losses), params, route.valid)

    def refuse_route(self) -> None:
        (route,) = self.allowed
        raise ValueError(
            f"The optimizer {self.name!r} cannot take the {route} route, which needs "
            f"{NEEDS[route]}. Use route='auto'."
        )

    def fall_back(self) -> None:
        """The data showed that the route taken is not exact."""
        if len(self.allowed) == 1:
            self.refuse_route()
        shared_premise = ("spectral", "reduced") if self.route == "spectral" else (self.route,)
        self.allowed = tuple(route for route in self.allowed if route not in shared_premise)

    @property
    def shapes(self) -> Outcome:
        return self._program.output_shapes[0]

    def __call__(self, problem: Problem, instances: Instances, chunk: int) -> Outcome:
        """NumPy arrays over instances and lanes."""
        outcome, passed = jax.device_get(self._program(problem, instances, self._values(chunk)))
        if instances.seed.ndim == 0:
            outcome, passed = jax.tree.map(lambda array: array[None], (outcome, passed))
        self._checks.report(passed, lambda i: f"{instances.describe(i)}, optimizer {self.name!r}")
        return outcome
