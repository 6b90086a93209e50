"""A run on its route, as a start and traced functions that step it and read it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import epsilon, precise
from implicit_norms.core.checks import namespace, require
from implicit_norms.core.flatten import cast_like
from implicit_norms.core.types import (
    Flag,
    GridValue,
    Key,
    ModelState,
    OptState,
    Params,
    PyTree,
)
from implicit_norms.losses.base import mean_value
from implicit_norms.losses.named import Exponential
from implicit_norms.problems.base import Problem
from implicit_norms.problems.stepping import Progress, first_progress, take_step
from implicit_norms.routes.base import Plan
from implicit_norms.routes.views import Snapshot
from implicit_norms.tracing.functions import Staged
from implicit_norms.tracing.staging import shapes_of
from implicit_norms.training.measuring import Metric
from implicit_norms.training.schedule import step_key
from implicit_norms.transforms import conventions

# From an optimizer's state and its parameters to the parameters that are scored and returned.
Evaluate: TypeAlias = Callable[[OptState, Params], Params]
Carry: TypeAlias = list[jax.Array]
# A run has diverged if its last loss is this many times its first.
_BLOW_UP = 1e6


class Record(NamedTuple):
    """The metrics in their order, and the training loss, which decides divergence."""

    metrics: list[jax.Array]
    loss: jax.Array


class Final(NamedTuple):
    """`trained` is what the optimizer updates, if that is not `params`."""

    params: Params
    state: ModelState
    finite: Flag
    opt_state: OptState = None
    trained: PyTree = None


@jax.tree_util.register_static
class Paths(tuple[str, ...]):
    """Names that pass through a trace untouched."""


class Trajectory(NamedTuple):
    """A pytree, which holds no function of the user's.

    Attributes:
        start: the leaves of the variables, the optimizer's state and the model's state.
        step: (carry, index, rows) -> carry, or None if `read` needs no steps to be taken.
        read, finish: (carry, step) -> a `Record`, and a `Final`.
        scale: the loss of zero predictions.
        refusal, anchor: as in `Plan`.
        paths: where each leaf of `start` lies in the run's `Progress`.
    """

    start: Carry
    step: Staged | None
    read: Staged
    finish: Staged
    key: Key
    scale: jax.Array
    refusal: jax.Array | None
    anchor: jax.Array | None
    paths: Paths


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What to keep of a run."""

    metrics: Mapping[str, Metric]
    keep_params: bool
    evaluate: Evaluate | None
    grid: Mapping[str, GridValue]
    resumable: bool = False

    @property
    def needs_state(self) -> bool:
        return bool(self.evaluate) or any("opt_state" in m.arguments for m in self.metrics.values())


def as_evaluate(evaluate: Evaluate | str | None) -> Evaluate | None:
    """None stands for the parameters that Optax says to score."""
    if evaluate is None or callable(evaluate):
        return evaluate
    require(
        evaluate == "schedule_free",
        f"evaluate must be 'schedule_free' or a function of (opt_state, params), not {evaluate!r}.",
    )
    return None


def trajectory_of(
    plan: Plan, outputs: Outputs, batch_size: int | None, key: Key, first: Progress | None = None
) -> Trajectory:
    problem, view = plan.problem, plan.view
    require(
        batch_size is None or not problem.has_own_objective,
        f"{type(problem).__name__} overrides train_loss, which cannot be split into mini-batches. "
        "Leave out batch_size, or state the objective with loss=, sample_weight= and penalty=.",
    )
    if first is None and plan.closed_form is None:
        first = first_progress(problem, plan.optimizer, key)
    start, structure = jax.tree.flatten(jax.tree.map(_strongly_typed, first))

    def snapshot(carry: Carry, step: jax.Array) -> Snapshot:
        if plan.closed_form is not None:
            return Snapshot(plan.closed_form(step), step, None, None, outputs.grid)
        variables, opt_state, state = jax.tree.unflatten(structure, carry)
        evaluate = outputs.evaluate or conventions.evaluation_point
        scored = evaluate(opt_state, variables)
        if outputs.evaluate is not None:
            scored = cast_like(scored, conventions.training_point(variables))
        return Snapshot(scored, step, state, opt_state, outputs.grid)

    with jax.default_matmul_precision("highest"):
        readings = [metric.reading(name, view) for name, metric in outputs.metrics.items()]
        loss = view.loss(view.problem.training_split)

    @precise
    def read(carry: Carry, step: jax.Array) -> Record:
        at = snapshot(carry, step)
        return Record([jnp.asarray(reading(at)) for reading in readings], loss(at))

    def finish(carry: Carry, step: jax.Array) -> Final:
        if plan.closed_form is not None and not outputs.keep_params:
            return Final(None, None, True)  # its loss is finite only if every coordinate is
        at = snapshot(carry, step)
        finite = [jnp.all(jnp.isfinite(leaf)) for leaf in jax.tree.leaves(at.variables)]
        if isinstance(problem.criterion, Exponential):
            # Its gradient is capped, so a run can overflow and land by chance on a loss of 0.
            outputs_now = view.outputs(view.problem.training_split)(at)
            finite.append(jnp.max(jnp.abs(outputs_now)) * epsilon(outputs_now) < 1)
        params, state = (view.params(at), at.state) if outputs.keep_params else (None, None)
        final = Final(params, state, jnp.all(jnp.stack(finite)))
        if not outputs.resumable:
            return final
        if outputs.evaluate or conventions.scores_other_weights(at.opt_state):
            final = final._replace(trained=jax.tree.unflatten(structure, carry).variables)
        return final._replace(opt_state=plan.opt_state(at))

    index = jax.ShapeDtypeStruct((), jnp.int32)
    step = None
    if plan.closed_form is None:
        rows = batch_size and jax.ShapeDtypeStruct((batch_size,), jnp.int32)
        step = Staged(_stepper(plan, structure, batch_size, key), start, index, rows)
    return Trajectory(
        start=start,
        step=step,
        read=Staged(read, start, index),
        finish=Staged(finish, start, index),
        key=key,
        scale=_loss_of_zeros(view.problem),
        refusal=plan.refusal,
        anchor=plan.anchor,
        paths=Paths(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(first)),
    )


def _strongly_typed(leaf: jax.Array) -> jax.Array:
    return jnp.asarray(leaf, shapes_of(leaf).dtype) if shapes_of(leaf).weak_type else leaf


def _stepper(
    plan: Plan, structure: PyTree, batch_size: int | None, key: Key
) -> Callable[[Carry, jax.Array, jax.Array | None], Carry]:
    problem = plan.problem.for_full_batches() if batch_size is None else plan.problem
    whole = problem.full_batch

    def step(carry: Carry, index: jax.Array, rows: jax.Array | None) -> Carry:
        before = jax.tree.unflatten(structure, carry)
        batch = whole if rows is None else problem.rows_of(whole, rows)
        stream = step_key(key, index) if problem.draws_randomness else key
        after = take_step(problem, plan.optimizer, before, batch, stream)
        following = [_strongly_typed(leaf) for leaf in jax.tree.leaves(after)]
        _require_same_types(following, carry)
        return following

    return step


def _require_same_types(following: Carry, carry: Carry) -> None:
    """A sweep then tries Python's own numbers, as `optax.apply_every(k)` needs."""
    for new, old in zip(following, carry, strict=True):
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise TypeError(
                f"A step turns a part of the optimizer's state from {jax.typeof(old)} into "
                f"{jax.typeof(new)}. A compiled loop needs it to keep its shape and type."
            )


def _loss_of_zeros(problem: Problem) -> jax.Array:
    zeros = jnp.zeros((len(problem.y), *problem.output_shape), problem.dtype)
    return mean_value(problem.criterion, zeros, problem.y, None)


def has_blown_up(losses: PyTree, scale: PyTree) -> PyTree:
    """For each of the losses over steps, which are the last axis.

    `scale` serves a run that starts at a solution, where any loss is many times the first.
    """
    xp = namespace(losses, scale)
    losses, scale = xp.asarray(losses), xp.asarray(scale)
    with np.errstate(over="ignore", invalid="ignore"):
        limit = _BLOW_UP * xp.fmax(xp.abs(losses[..., :1]), xp.abs(scale)[..., None])
        return ~xp.isfinite(losses) | ((losses > limit) & (limit > 0))
