"""One differentiable training run."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import any_lane, promoting_as_usual
from implicit_norms.core.checks import Verdicts, is_concrete, require, with_verdicts
from implicit_norms.core.compiler import is_transforming, jit
from implicit_norms.core.flatten import gathered, is_sharded
from implicit_norms.core.types import Key, ModelState, Params, PyTree
from implicit_norms.models.network import Settings, with_settings, without_settings
from implicit_norms.problems.base import Problem, require_problem
from implicit_norms.routes.base import ACCELERATOR, CPU, Request, nonlinearity
from implicit_norms.routes.choice import ROUTES, Attempt, choose_route
from implicit_norms.tracing.functions import Staged
from implicit_norms.training.loop import Blocks, run_whole
from implicit_norms.training.metrics import MetricsLike, resolve
from implicit_norms.training.schedule import RecordLike, check_batch_size, recorded_steps
from implicit_norms.training.trajectory import (
    Evaluate,
    Outputs,
    Trajectory,
    as_evaluate,
    has_blown_up,
    trajectory_of,
)
from implicit_norms.transforms.base import as_transformation

# One run takes a shortcut only if that also repays the longer compilation.
_LEAST_GAIN_SECONDS = 0.5
# Under a transformation the plain loop is compiled beside a shortcut, up to this many features.
_MOST_FEATURES_TO_FALL_BACK = 2048


class _Fields(NamedTuple):
    params: Params
    metrics: dict[str, jax.Array]
    steps: jax.Array
    diverged: jax.Array


@jax.tree_util.register_pytree_with_keys_class
class Run(_Fields):
    """What `train` returns. It unpacks as (params, metrics, steps, diverged).

    Attributes:
        params: the final parameters, shaped like `problem.w0`. An Equinox module gets its
            activations and other settings back, so that it can be called.
        metrics: each metric by name, with the recorded steps along its first axis.
        steps: the recorded steps, a vector of integers.
        diverged: whether the last loss is not finite, or a million times the first.
        state: the model's final state, or None if it has none.
    """

    state: ModelState = None
    _settings: Settings = ()

    def _replace(self, **changes: PyTree) -> Self:  # type: ignore[misc, override]
        state = changes.pop("state", self.state)
        run = super()._replace(**changes)
        run.state, run._settings = state, self._settings  # noqa: SLF001
        return run

    __replace__ = _replace

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], Settings]:
        children = {**self._asdict(), "state": self.state}
        children["params"] = without_settings(self.params, self._settings)
        keyed = [(jax.tree_util.GetAttrKey(name), child) for name, child in children.items()]
        return keyed, self._settings

    @classmethod
    def tree_unflatten(cls, settings: Settings, children: PyTree) -> Self:
        params, *fields, state = children
        # A traced function may return `params` alone, and can return nothing but arrays.
        run = cls(with_settings(params, settings) if is_concrete(params) else params, *fields)
        run.state, run._settings = state, settings
        return run


@promoting_as_usual
def train(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    batch_size: int | None = None,
    key: Key | None = None,
    record: RecordLike = 50,
    spacing: str = "linear",
    metrics: MetricsLike = None,
    evaluate: Evaluate | str | None = None,
    route: str = "auto",
) -> Run:
    """Runs an optimizer on a problem, from `problem.w0`. It works under jit, vmap and grad.

    Reverse-mode derivatives store O(sqrt(steps)) optimizer states. The optimizer receives `value=`,
    `grad=` and `value_fn=`, so line searches work. SAM, Sophia, lookahead and DP-SGD get what
    Optax's documentation says that they need.

    Args:
        problem: a `LinearProblem` or a `ModelProblem`.
        optimizer: any Optax optimizer.
        steps: the number of updates.
        batch_size: mini-batches, drawn as in `batch_indices`. None is the full batch.
        key: for mini-batches, which need one, and for dropout, where it is key 0 by default.
        record: a number of intervals, or the steps themselves. 0, halfway and the last are added.
        spacing: `linear` or `log`, for a number of intervals.
        metrics: see `inorm.metrics`. By default, the loss on each split.
        evaluate: a function of (opt_state, params) that gives the parameters to score and return.
            By default they are those that Optax says to score: a schedule-free optimizer's
            average, lookahead's slow weights, and otherwise the trained ones. `schedule_free`
            names that default.
        route: which exact shortcut to take, as in `sweep`. `auto` takes one only for a long run, or
            for Newton and the full-matrix methods.

    Returns:
        A `Run`, with the final `.params`, each metric's values in `.metrics` at the recorded
        `.steps`, `.diverged`, and the model's `.state`.

    >>> import implicit_norms as inorm
    >>> run = inorm.train(inorm.LinearProblem([[1.0, 0.0]], [4.0]), inorm.pgd(0.5), steps=2)
    >>> run.params.tolist(), run.metrics["train_loss"].tolist()
    ([3.0, 0.0], [8.0, 2.0, 0.5])
    """
    require_problem(problem)
    method, attempt = as_transformation(optimizer), Attempt.of(route)
    recorded = recorded_steps(steps, record, spacing)
    batch_size = check_batch_size(batch_size, len(problem.y))
    if batch_size is not None and key is None:
        raise ValueError("Mini-batches need a key, such as key=jax.random.key(0).")
    outputs = Outputs(resolve(metrics, problem), True, as_evaluate(evaluate), {})
    for name, metric in outputs.metrics.items():
        require(not metric.axes, f"The metric {name!r} takes {metric.axes}, but train has no grid.")
    traced = is_transforming()
    longest = math.isqrt(steps) if traced else steps
    blocks = Blocks.of(tuple(recorded.tolist()), len(problem.y), batch_size, longest)
    speeds = CPU if jax.default_backend() == "cpu" else ACCELERATOR
    request = functools.partial(
        Request, problem, method, int(steps), batch_size, 1, speeds, outputs.needs_state, traced
    )
    if route == "auto" and not _is_worth_a_shortcut(request()):
        attempt = Attempt.of("general")

    def prepare(attempt: Attempt) -> tuple[str, Trajectory]:
        asked = request(attempt.answer)
        chosen = choose_route(asked, attempt, _LEAST_GAIN_SECONDS, "The optimizer").route
        if chosen.name != "general" and is_sharded(problem):  # a factorisation needs all of X
            asked = dataclasses.replace(asked, problem=gathered(problem))
        stream = jax.random.key(0) if key is None else key
        return chosen.name, trajectory_of(chosen.plan(asked), outputs, batch_size, stream)

    run = (_traced_run if traced else _concrete_run)(prepare, attempt, blocks)
    values = dict(zip(outputs.metrics, run.metrics, strict=True))
    fields = (run.params, values, jax.device_put(recorded), run.diverged, run.state)
    return Run.tree_unflatten(problem.settings, fields)


def _is_worth_a_shortcut(request: Request) -> bool:
    if nonlinearity(request.problem):
        return False
    seconds = ROUTES["general"].seconds(request)
    return math.isinf(seconds) if is_sharded(request.problem) else seconds > _LEAST_GAIN_SECONDS


_Prepare = Callable[[Attempt], tuple[str, Trajectory]]


class _Ending(NamedTuple):
    params: Params
    metrics: list[jax.Array]
    diverged: jax.Array
    state: ModelState


def _ending(trajectory: Trajectory, blocks: Blocks, rematerialise: bool) -> _Ending:
    records, final = run_whole(trajectory, blocks, rematerialise)
    diverged = has_blown_up(records.loss, trajectory.scale)[-1] | jnp.logical_not(final.finite)
    return _Ending(final.params, records.metrics, diverged, final.state)


def _concrete_run(prepare: _Prepare, attempt: Attempt, blocks: Blocks) -> _Ending:
    """One program for the whole run. If the data refuse its route, the next is tried."""
    tried: list[str] = []

    def set_up() -> Trajectory:
        name, trajectory = prepare(attempt)
        tried.append(name)
        return trajectory

    ending, refusal, verdicts = _compiled_run(Staged(with_verdicts(set_up)), blocks)
    if refusal:
        following = attempt.after(tried[0], "The optimizer", int(refusal))
        return _concrete_run(prepare, following, blocks)
    verdicts.repeat()
    return ending


@jit(static_argnums=1)
def _compiled_run(set_up: Staged, blocks: Blocks) -> tuple[_Ending, PyTree, Verdicts]:
    trajectory, verdicts = set_up()
    return _ending(trajectory, blocks, False), trajectory.refusal, verdicts


def _traced_run(prepare: _Prepare, attempt: Attempt, blocks: Blocks) -> _Ending:
    _, trajectory = prepare(attempt)
    if trajectory.refusal is None:
        return _ending(trajectory, blocks, True)
    valid = trajectory.refusal == 0
    features = sum(leaf.size for leaf in jax.tree.leaves(trajectory.finish.shapes.params))
    if features > _MOST_FEATURES_TO_FALL_BACK or len(attempt.allowed) == 1:
        ending = _ending(trajectory, blocks, True)
        # With no loop to fall back on, a run that is not exact must not pass for one.
        params, metrics = jax.tree.map(lambda x: jnp.where(valid, x, jnp.nan), ending[:2])
        return _Ending(params, metrics, ending.diverged | jnp.logical_not(valid), ending.state)
    return jax.lax.cond(
        any_lane(jnp.logical_not(valid)),
        lambda: _ending(prepare(Attempt.of("general"))[1], blocks, True),
        lambda: _ending(trajectory, blocks, True),
    )
