"""One optimizer's runs over its grid, as one compiled program."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import working_dtype
from implicit_norms.problems.base import Problem
from implicit_norms.sweeps.grid import Axis, Factory, padded_chunks, positions, values_of
from implicit_norms.sweeps.placement import Placement
from implicit_norms.sweeps.sources import Instances, Source, over_instances
from implicit_norms.tracing.programs import Checks, Program
from implicit_norms.training.metrics import resolve
from implicit_norms.training.routes import NEEDS, Outcome, Request, choose_route, take_route
from implicit_norms.training.schedule import check_batch_size
from implicit_norms.transforms.base import as_transformation


@dataclasses.dataclass(frozen=True)
class Settings:
    """What every run of a sweep shares."""

    recorded: np.ndarray
    batch_size: int | None
    metrics: Any
    keep_params: bool
    placement: Placement


@dataclasses.dataclass(eq=False)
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
    finished: int = 0

    def __post_init__(self) -> None:
        self.lanes = positions(self.lane_axes, self.name)
        self.lane_count = math.prod(len(axis.positions(self.name)) for axis in self.lane_axes)
        self._values = {a.name: values_of(a)[self.lanes[a.name]] for a in self.lane_axes}

    @property
    def label(self) -> str:
        return repr(self.name) + "".join(f", {k}={v!r}" for k, v in sorted(self.static.items()))

    def _traced(self, function: Any, examples: Any, settings: Settings) -> Program:
        try:
            return Program(function, examples, settings.placement.devices)
        except TypeError as error:
            if self.factory.axes:
                error.add_note(
                    f"In optimizer {self.name!r}. Numeric grid axes are traced; if one sets a "
                    "shape or is tested in Python, name it in static=."
                )
            raise

    def fingerprint(self, problem: Problem, instance: Instances, settings: Settings) -> str:
        """A hash of what one run computes, whatever the chunking."""
        run = functools.partial(self._run, settings)
        return self._traced(run, (problem, instance, self._lane_values(0)), settings).fingerprint()

    def trace(self, source: Source, first: Instances, settings: Settings, chunks: int) -> None:
        """Make the program, with as many lanes as fit the memory budget."""
        self._checks, self.invalid, self.finished = Checks(), False, 0
        lane = self._checks.around(functools.partial(self._run, settings))
        width = settings.placement.lanes_per_call(self.lane_count, chunks)

        def lanes(problem: Problem, instance: Instances, values: Any) -> Any:
            if self.chunks.shape[1] > 1:
                return jax.vmap(lane, (None, None, 0))(problem, instance, values)
            result = lane(problem, instance, jax.tree.map(lambda x: x[0], values))
            return jax.tree.map(lambda x: jnp.asarray(x)[None], result)

        while True:
            self.chunks = padded_chunks(self.lane_count, width)
            function = over_instances(lanes, first, (None if source.shared else 0, 0, None))
            examples = (source.shapes, first, self._lane_values(self.chunks[0]))
            self.program = self._traced(function, examples, settings)
            # Arrays as large as the data or a closed-over matrix do not shrink with the lanes.
            room = max(settings.placement.largest_array, 2 * self.program.largest_input)
            width = int(self.chunks.shape[1] * room / self.program.largest_array)
            if self.program.largest_array <= room or self.chunks.shape[1] == 1:
                return
            width = max(1, width)

    def _lane_values(self, rows: Any) -> dict[str, np.ndarray]:
        return {name: column[rows] for name, column in self._values.items()}

    def _run(self, settings: Settings, problem: Problem, instance: Instances, lane: Any) -> Outcome:
        dtype = working_dtype(problem.w0)
        values = {
            name: value.astype(dtype) if jnp.issubdtype(value.dtype, jnp.floating) else value
            for name, value in {**instance.values, **lane}.items()
        }
        made = self.factory(problem, {**self.static, **values})
        optimizer = as_transformation(made, f"What the factory {self.name!r} returns")
        request = Request(
            tuple(settings.recorded.tolist()),
            check_batch_size(settings.batch_size, len(problem.y)),
            tuple(resolve(settings.metrics, problem).items()),
            settings.keep_params,
            settings.placement.on_cpu,
        )
        self.route = choose_route(problem, optimizer, self.allowed, request, self.lane_count)
        if self.route not in self.allowed:
            self.refuse_route()
        return take_route(self.route, problem, optimizer, request, jax.random.key(instance.seed))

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
        return self.program.output_shapes[0]

    def __call__(self, problem: Problem, instances: Instances, chunk: int, device: Any) -> Outcome:
        """NumPy arrays over instances and lanes."""
        outputs = self.program(device, problem, instances, self._lane_values(self.chunks[chunk]))
        leading = (None,) if instances.seed.ndim == 0 else ()
        outcome, passed = jax.tree.map(lambda array: np.asarray(array)[leading], outputs)
        self._checks.report(passed, lambda i: f"{instances.describe(i)}, optimizer {self.name!r}")
        return outcome
