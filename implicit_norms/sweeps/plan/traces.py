"""One run of a job, traced once, with no batch axis.

Tracing calls the user's factory, chooses a route, and gives a `Trajectory`. One program can serve
all lanes only if the factory takes their values as tracers, and makes of them what it would make
of Python's numbers. Nothing but a trial can tell, so `trace_job` goes down this list:

1. every axis traced;
2. a call of the factory for each value, merged into one program that looks its constants up;
3. a job, and so a program, for each value.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.checks import Verdicts, is_concrete, require, with_verdicts
from implicit_norms.core.types import GridValue, Params, PyTree
from implicit_norms.geometry.preconditioners import Scalar
from implicit_norms.losses.base import Objective
from implicit_norms.problems.base import Problem
from implicit_norms.problems.stepping import first_progress, take_step
from implicit_norms.routes.base import ACCELERATOR, CPU, Request, Speeds
from implicit_norms.routes.choice import Attempt, Choice, choose_route
from implicit_norms.routes.views import Snapshot, View
from implicit_norms.sweeps.placement import Placement
from implicit_norms.sweeps.plan.grid import Axis
from implicit_norms.sweeps.plan.jobs import Job, Points, number_shapes
from implicit_norms.sweeps.plan.numbers import (
    RoundingCheck,
    code_of,
    tried_points,
    type_tested_axes,
)
from implicit_norms.tracing.digests import content_hash, digest
from implicit_norms.tracing.functions import Staged
from implicit_norms.tracing.staging import propagate, trace
from implicit_norms.tracing.unbatching import has_rbg_draws
from implicit_norms.training.metrics import Metric, resolve
from implicit_norms.training.schedule import check_batch_size
from implicit_norms.training.trajectory import Evaluate, Outputs, Trajectory, trajectory_of
from implicit_norms.transforms.base import (
    Covariant,
    Transformation,
    as_transformation,
    description_of,
)

# A shortcut that costs less than this is always taken.
_NEGLIGIBLE_SECONDS = 0.02
_MOST_MERGED = 256
# The factories, with their programs and axes, that were lately found to test no type.
_untested: collections.deque[Hashable] = collections.deque(maxlen=256)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What every run of a sweep shares.

    Attributes:
        rungs: the steps before the last at which runs wait for the pruner.
    """

    recorded: tuple[int, ...]
    batch_size: int | None
    metrics: Mapping[str, Metric] | None
    evaluate: Evaluate | None
    keep_params: bool
    keep_state: bool
    attempt: Attempt
    placement: Placement
    rungs: tuple[int, ...]

    @property
    def speeds(self) -> Speeds:
        return CPU if self.placement.on_cpu else ACCELERATOR


class TracedRun:
    """A jaxpr from (constants, problem, instance, lane) to a `Trajectory` and its checks.

    Attributes:
        trajectory, verdicts: the shapes of its outputs.
        inputs: the shapes of the problem, the instance and the lane.
    """

    choice: Choice
    metric_names: list[str]

    def __init__(
        self,
        job: Job,
        problem: Problem,
        instances: Points,
        settings: Settings,
        attempt: Attempt | None,
    ) -> None:
        """With no attempt it is the plain run, by which a checkpoint knows all the others."""
        self._is_plain, attempt = attempt is None, attempt or Attempt.of("general")
        self.job, self.settings, self.attempt, self.instances = job, settings, attempt, instances
        self.examples = len(problem.y)
        self.batch_size = check_batch_size(job.batch_size(settings.batch_size), self.examples)
        instance = number_shapes(instances.take([0]).arrays())
        self.inputs = (problem, instance, number_shapes(job.lane_arrays))
        self.jaxpr, self.constants, shapes = trace(with_verdicts(self._set_up), *self.inputs)
        self.trajectory: Trajectory = shapes[0]
        self.verdicts: Verdicts = shapes[1]
        self.warned: set[str] = set()

    def _optimizer(
        self, job: Job, problem: Problem, values: Mapping[str, GridValue]
    ) -> Transformation:
        made = job.factory(problem, {**values, **job.static})
        return as_transformation(made, f"What the factory {job.name!r} returns")

    def _set_up(
        self, problem: Problem, instance: Mapping[str, jax.Array], lane: Mapping[str, jax.Array]
    ) -> Trajectory:
        job, settings = self.job, self.settings
        grid: dict[str, GridValue] = {**instance, **lane, **job.static}
        if job.by_value:
            parts = [self._optimizer(part, problem, grid) for part in job.split(job.by_value)]
            optimizer = _merged(parts, lane["optimizer"])
        else:
            optimizer = self._optimizer(job, problem, grid)
        metrics = resolve(settings.metrics, problem)
        outputs = Outputs(
            metrics,
            settings.keep_params,
            settings.evaluate,
            grid,
            settings.recorded,
            is_plain=self._is_plain,
        )
        request = Request(
            problem=problem,
            optimizer=optimizer,
            steps=settings.recorded[-1],
            batch_size=self.batch_size,
            runs=job.lanes.size,
            speeds=settings.speeds,
            needs_state=outputs.needs_state,
            answer=self.attempt.answer,
        )
        self.choice = choose_route(request, self.attempt, -_NEGLIGIBLE_SECONDS, self.subject)
        self.metric_names = list(metrics)
        plan = self.choice.route.plan(request)
        return trajectory_of(plan, outputs, self.batch_size, jax.random.key(instance["seed"]))

    @property
    def subject(self) -> str:
        return f"The optimizer {self.job.name!r}"

    def with_attempt(self, attempt: Attempt) -> "TracedRun":
        return TracedRun(self.job, self.inputs[0], self.instances, self.settings, attempt)

    def traced_otherwise(
        self, values: Mapping[str, GridValue], traced: Collection[str]
    ) -> "TracedRun":
        """One of its runs by the general route, with only the `traced` axes not static."""
        seeds, *others = self.instances.axes
        of_problem = {*self.instances.static, *(axis.name for axis in others)}
        static = {name: value for name, value in values.items() if name not in traced}
        axes = [Axis(name, (value,)) for name, value in values.items() if name in traced]
        shared = [
            Axis("seed", seeds.values[:1]),
            *(axis for axis in axes if axis.name in of_problem),
        ]
        lanes = [axis for axis in axes if axis.name not in of_problem]
        job = Job(self.job.name, self.job.factory, Points.crossing(lanes, static))
        instances = Points.crossing(shared, {})
        return TracedRun(job, self.inputs[0], instances, self.settings, None)

    def parts(self) -> list["TracedRun"]:
        """The same runs by the general route, with each of the `by_value` axes static."""
        return [
            TracedRun(part, self.inputs[0], self.instances, self.settings, None)
            for part in self.job.split(self.job.by_value)
        ]

    @property
    def _functions(self) -> list[Staged]:
        return [part for part in self.trajectory if isinstance(part, Staged)]

    @functools.cached_property
    def draws_by_rbg(self) -> bool:
        return any(map(has_rbg_draws, [self.jaxpr, *(f.recipe.jaxpr for f in self._functions)]))

    @functools.cached_property
    def identity(self) -> str:
        """Equal for runs that compute the same from their constants and inputs."""
        # Stored fingerprints count ten parts of a trajectory, so the last count stands twice.
        parts = (*self.trajectory, self.trajectory.paths, *self.inputs)
        layout = [len(jax.tree.leaves(part)) for part in parts]
        recipes = [function.recipe.identity for function in self._functions]
        return content_hash([digest(self.jaxpr), recipes, layout])

    def fingerprint(self) -> str:
        return content_hash([self.identity, self.constants])

    def spoiled_axes(self) -> set[str]:
        """The traced axes that do not give what Python's numbers would."""
        dimensions = self.instances.by_dimension(without=self.job.static)
        dimensions += self.job.lanes.by_dimension(without=self.job.by_value)
        axes = {name: values for axes in dimensions for name, values in axes.items()}
        return self._rounded_axes(dimensions) or self._type_tested_axes(axes)

    def _type_tested_axes(self, axes: Mapping[str, Sequence[GridValue]]) -> set[str]:
        job = self.job.split(self.job.by_value)[0]
        metrics = {name: m for name, m in (self.settings.metrics or {}).items() if m.axes}
        taken = {*job.factory.axes, *(name for m in metrics.values() for name in m.axes)}
        axes = {name: values for name, values in axes.items() if name in taken}
        # Optax's factories are tested to take tracers and Python numbers alike. Ours test no type.
        module = str(getattr(job.factory.function, "__module__", ""))
        is_known = module.startswith(("optax.", "implicit_norms.transforms."))
        if not axes or (is_known and not metrics):
            return set()

        def first_step(values: Mapping[str, GridValue], problem: Problem) -> PyTree:
            optimizer, key = self._optimizer(job, problem, values), jax.random.key(0)
            start = first_progress(problem, optimizer, key)
            end = take_step(problem, optimizer, start, problem.full_batch, key)
            grid = {**values, **job.static}
            at = Snapshot(problem.w0, jnp.int32(0), end.state, end.opt_state, grid, jnp.zeros(()))
            return end, [m.reading(name, View(problem))(at) for name, m in metrics.items()]

        if unread := {name for name in axes if not self._reads(name)}:
            return unread
        if metrics or (code := code_of(job.factory.function)) is None:
            return set(type_tested_axes(first_step, self.inputs[0], axes))
        # Two more traces would double the time of a warm call, so the same code is asked once.
        if (key := (code, self.identity, repr(tried_points(axes)))) not in _untested:
            if found := type_tested_axes(first_step, self.inputs[0], axes):
                return set(found)
            _untested.append(key)
        return set()

    def _reads(self, axis: str) -> bool:
        marked = [name == axis for numbers in self.inputs[1:] for name in sorted(numbers)]
        return any(propagate(self.jaxpr, [False] * (len(self.jaxpr.invars) - len(marked)) + marked))

    def _rounded_axes(self, dimensions: Sequence[Mapping[str, Sequence[GridValue]]]) -> set[str]:
        """Those whose arithmetic, in JAX's types, is not what Python's would be."""
        comparison = RoundingCheck()
        known = comparison.grid(dimensions)
        inputs = [known.get(name) for numbers in self.inputs[1:] for name in sorted(numbers)]
        unknown = [None] * (len(self.jaxpr.invars) - len(inputs))
        outputs = iter(comparison.run(self.jaxpr, [*unknown, *inputs]))
        for part in self.trajectory:
            constants = [next(outputs) for _ in jax.tree.leaves(part)]
            if isinstance(part, Staged):
                others = [None] * (len(part.recipe.jaxpr.invars) - len(constants))
                comparison.run(part.recipe.jaxpr, [*constants, *others])
        return comparison.spoiled


def trace_job(job: Job, problem: Problem, instances: Points, settings: Settings) -> list[TracedRun]:
    """The job as one traced run or, if an axis has to be static, one for each of its values."""

    def traced(job: Job) -> TracedRun:
        return TracedRun(job, problem, instances, settings, settings.attempt)

    lanes = [axis.name for axis in job.lanes.axes]
    of_problem = [axis.name for axis in instances.axes[1:] if axis.name not in job.static]
    try:
        run = traced(job)
        if not (needed := sorted(run.spoiled_axes())):
            return [run]
    except Exception as error:
        # The factory may test a value in Python, or make a shape of it.
        needed, failure = [], error
        for names in [*([name] for name in lanes if len(lanes) > 1), *([lanes] if lanes else [])]:
            try:
                traced(job.split(names)[0])
            except Exception as concrete:
                failure = concrete
            else:
                needed = names
                break
        if not needed and not (needed := [a for a in of_problem if a in job.factory.axes]):
            raise failure from failure.__cause__
    if shared := [name for name in needed if name in of_problem]:
        fixed = [job.lanes.at(each.static) for each in instances.split(shared)]
        parts = [Job(job.name, job.factory, lanes) for lanes in fixed]
    else:
        parts = job.split(needed)
    # Only optimizers are merged, so a metric would still get a tracer.
    for_metrics = any(name in m.axes for m in (settings.metrics or {}).values() for name in needed)
    if 1 < len(parts) <= _MOST_MERGED and not (for_metrics or shared):
        try:
            run = traced(dataclasses.replace(job, by_value=tuple(needed)))
            if not run.spoiled_axes():
                return [run]
        except Exception:
            pass  # the values give different programs
    return [run for part in parts for run in trace_job(part, problem, instances, settings)]


def _merged(optimizers: Sequence[Transformation], index: jax.Array) -> Transformation:
    """`optimizers[index]`, for ones that differ only in their numbers. Using any others raises."""
    method = description_of(optimizers[0])
    if method is not None:
        plain = isinstance(method, Covariant) and isinstance(method.preconditioner, Scalar)
        if isinstance(method, Covariant):
            plain &= not (method.span or method.ball or method.curvature)
        require(plain, "Merging would hide the optimizer's description from the routes.")

    def init(params: Params) -> PyTree:
        return _looked_up([optimizer.init for optimizer in optimizers], index, params)

    def update(
        updates: Params, state: PyTree, params: Params, *, value_fn: Objective, **extra: PyTree
    ) -> tuple[Params, PyTree]:
        def of(optimizer: Transformation) -> Callable[..., PyTree]:
            return lambda args, extra: optimizer.update(*args, value_fn=value_fn, **extra)

        return _looked_up(list(map(of, optimizers)), index, (updates, state, params), extra)

    return Transformation(init, update)  # type: ignore[arg-type]


def _looked_up(
    functions: Sequence[Callable[..., PyTree]], index: jax.Array, *args: PyTree
) -> PyTree:
    versions = [Staged(function, *args).with_numbers_as_leaves() for function in functions]
    require(len({version.recipe for version in versions}) == 1, "The programs differ.")

    def one_of(*values: jax.Array) -> jax.Array:
        first = values[0]
        if all(value is first for value in values):
            return first
        if is_concrete(values) and all(np.array_equal(value, first) for value in values):
            return first
        require(np.size(first) == 1, "The arrays differ.")
        return jnp.asarray(np.stack(values) if is_concrete(values) else jnp.stack(values))[index]

    return jax.tree.map(one_of, *versions)(*args)
