"""One run of a job, traced once. Its axes are traced where that gives what Python's numbers do."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.checks import Verdicts, with_verdicts
from implicit_norms.core.types import GridValue, PyTree
from implicit_norms.problems.base import Problem
from implicit_norms.problems.stepping import first_progress, take_step
from implicit_norms.routes.base import ACCELERATOR, CPU, Request, Speeds
from implicit_norms.routes.choice import Attempt, Choice, choose_route
from implicit_norms.routes.views import Snapshot, View
from implicit_norms.sweeps.batching import instance_shapes, number_shapes
from implicit_norms.sweeps.grid import Axis
from implicit_norms.sweeps.merging import merged
from implicit_norms.sweeps.placement import Placement
from implicit_norms.sweeps.plan import Instances, Job
from implicit_norms.tracing.digests import content_hash, digest
from implicit_norms.tracing.functions import Staged
from implicit_norms.tracing.numbers import RoundingCheck
from implicit_norms.tracing.staging import propagate, trace
from implicit_norms.tracing.type_tests import code_of, tried_points, type_tested_axes
from implicit_norms.tracing.unbatching import has_rbg_draws
from implicit_norms.training.metrics import Metric, resolve
from implicit_norms.training.schedule import check_batch_size
from implicit_norms.training.trajectory import Evaluate, Outputs, Trajectory, trajectory_of
from implicit_norms.transforms.base import Transformation, as_transformation

# A shortcut that costs less than this is always taken.
_NEGLIGIBLE_SECONDS = 0.02
_MOST_MERGED = 256
# The factories, with their programs and axes, that were lately found to test no type.
_untested: collections.deque[Hashable] = collections.deque(maxlen=256)


@dataclasses.dataclass(frozen=True)
class Settings:
    """What every run of a sweep shares.

    Attributes:
        resumed_at: where a shorter sweep ended, or 0.
    """

    recorded: tuple[int, ...]
    batch_size: int | None
    metrics: Mapping[str, Metric] | None
    evaluate: Evaluate | None
    keep_params: bool
    keep_state: bool
    attempt: Attempt
    placement: Placement
    resumed_at: int

    @property
    def speeds(self) -> Speeds:
        return CPU if self.placement.on_cpu else ACCELERATOR


class NeedsStatic(Exception):
    """An optimizer needs Python's own numbers for these axes of the problem."""

    def __init__(self, axes: Sequence[str]) -> None:
        self.axes = tuple(axes)


class TracedRun:
    """A jaxpr from (constants, problem, instance, lane) to a `Trajectory` and its checks.

    Attributes:
        trajectory, verdicts: the shapes of its outputs.
        inputs: the shapes of the problem, the instance and the lane.
    """

    choice: Choice
    metric_names: list[str]

    def __init__(
        self, job: Job, problem: Problem, instances: Instances, settings: Settings, attempt: Attempt
    ) -> None:
        self.job, self.settings, self.attempt, self.instances = job, settings, attempt, instances
        self.examples = len(problem.y)
        self.batch_size = check_batch_size(job.batch_size(settings.batch_size), self.examples)
        self.lane_arrays = job.lane_arrays()
        self.inputs = (problem, instance_shapes(instances, 1), number_shapes(self.lane_arrays, 1))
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
            optimizer = merged(parts, lane["optimizer"])
        else:
            optimizer = self._optimizer(job, problem, grid)
        metrics = resolve(settings.metrics, problem)
        outputs = Outputs(metrics, settings.keep_params, settings.evaluate, grid)
        request = Request(
            *(problem, optimizer, settings.recorded[-1], self.batch_size, job.lane_count),
            speeds=settings.speeds,
            needs_state=outputs.needs_state,
            careful=self.attempt.careful,
            independent=self.attempt.independent,
        )
        subject = f"The optimizer {job.name!r}"
        self.choice = choose_route(request, self.attempt, -_NEGLIGIBLE_SECONDS, subject)
        self.metric_names = list(metrics)
        plan = self.choice.route.plan(request)
        return trajectory_of(plan, outputs, self.batch_size, jax.random.key(instance["seed"]))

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
        shared = [seeds, *(axis for axis in axes if axis.name in of_problem)]
        lanes = [axis for axis in axes if axis.name not in of_problem]
        job = Job(self.job.name, self.job.factory, static, {}, lanes)
        instances = Instances(shared, {axis.name: np.zeros(1, int) for axis in shared}, {})
        return TracedRun(job, self.inputs[0], instances, self.settings, Attempt.of("general"))

    def parts(self) -> list["TracedRun"]:
        """The same runs by the general route, with each of the `by_value` axes static."""
        general, problem = Attempt.of("general"), self.inputs[0]
        return [
            TracedRun(part, problem, self.instances, self.settings, general)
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
        layout = [len(jax.tree.leaves(part)) for part in (*self.trajectory, *self.inputs)]
        recipes = [function.recipe.identity for function in self._functions]
        return content_hash([digest(self.jaxpr), recipes, layout])

    def fingerprint(self) -> str:
        return content_hash([self.identity, self.constants])

    def spoiled_axes(self) -> set[str]:
        """The traced axes that do not give what Python's numbers would."""
        axes = {axis.name: axis.values for axis in self.instances.axes[1:]}
        for axis in self.job.lane_axes:
            if axis.name not in self.job.by_value:
                axes[axis.name] = tuple(axis.values[i] for i in axis.positions(self.job.name))
        return self._rounded_axes(axes) or self._type_tested_axes(axes)

    def _type_tested_axes(self, axes: Mapping[str, Sequence[GridValue]]) -> set[str]:
        job = self.job.split(self.job.by_value)[0]
        metrics = {name: m for name, m in (self.settings.metrics or {}).items() if m.axes}
        taken = {*job.factory.axes, *(name for m in metrics.values() for name in m.axes)}
        axes = {name: values for name, values in axes.items() if name in taken}
        # Optax's own factories are tested to take tracers and Python numbers alike.
        is_optax = str(getattr(job.factory.function, "__module__", "")).startswith("optax.")
        if not axes or (is_optax and not metrics):
            return set()

        def first_step(values: Mapping[str, GridValue], problem: Problem) -> PyTree:
            optimizer, key = self._optimizer(job, problem, values), jax.random.key(0)
            start = first_progress(problem, optimizer, problem.state)
            end = take_step(problem, optimizer, start, problem.full_batch, key)
            at = Snapshot(
                problem.w0, jnp.int32(0), end.state, end.opt_state, {**values, **job.static}
            )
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

    def _rounded_axes(self, axes: Mapping[str, Sequence[GridValue]]) -> set[str]:
        """Those whose arithmetic, in JAX's types, is not what Python's would be."""
        comparison = RoundingCheck()
        known = comparison.grid(axes)
        inputs = [known.get(name) for numbers in self.inputs[1:] for name in sorted(numbers)]
        unknown = [None] * (len(self.jaxpr.invars) - len(inputs))
        outputs = iter(comparison.run(self.jaxpr, [*unknown, *inputs]))
        for part in self.trajectory:
            constants = [next(outputs) for _ in jax.tree.leaves(part)]
            if isinstance(part, Staged):
                others = [None] * (len(part.recipe.jaxpr.invars) - len(constants))
                comparison.run(part.recipe.jaxpr, [*constants, *others])
        return comparison.spoiled


def trace_job(
    job: Job, problem: Problem, instances: Instances, settings: Settings
) -> list[TracedRun]:
    """The job as one traced run or, if an axis has to be static, one for each of its values."""

    def traced(job: Job) -> TracedRun:
        return TracedRun(job, problem, instances, settings, settings.attempt)

    lanes = [axis.name for axis in job.lane_axes]
    of_problem = [axis.name for axis in instances.axes[1:]]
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
        raise NeedsStatic(shared)
    parts = job.split(needed)
    # Only optimizers are merged, so a metric would still get a tracer.
    for_metrics = any(name in m.axes for m in (settings.metrics or {}).values() for name in needed)
    if 1 < len(parts) <= _MOST_MERGED and not for_metrics:
        try:
            run = traced(dataclasses.replace(job, by_value=tuple(needed)))
            if not run.spoiled_axes():
                return [run]
        except Exception:
            pass  # the values give different programs
    return [run for part in parts for run in trace_job(part, problem, instances, settings)]
