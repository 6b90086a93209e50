"""A run on its route, as a start and traced functions that step it and read it.

`trajectory_of` is the only place where a user's optimizer, model and metrics are called. It traces
each once, for one step, and what comes out is arrays and jaxprs. The loop, `vmap` and the compiler
then work on those, at any length and width, without calling the user's code again.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import epsilon, precise
from implicit_norms.core.checks import namespace, require
from implicit_norms.core.flatten import cast_like
from implicit_norms.core.types import Flag, GridValue, Key, Params, PyTree
from implicit_norms.losses.base import mean_value
from implicit_norms.losses.named import Exponential
from implicit_norms.problems.base import Batch, Problem
from implicit_norms.problems.model import ModelProblem
from implicit_norms.problems.stepping import Progress, first_progress, step_with_value
from implicit_norms.routes.base import Plan
from implicit_norms.routes.views import Snapshot, View
from implicit_norms.tracing.functions import Staged
from implicit_norms.tracing.staging import shapes_of
from implicit_norms.training.evaluation import NetworkView
from implicit_norms.training.measuring import Labelled, Metric, as_recorded
from implicit_norms.training.schedule import augment_key, step_key
from implicit_norms.transforms import conventions

# From an optimizer's state and its parameters to the parameters that are scored and returned.
Evaluate: TypeAlias = Callable[[PyTree, Params], Params]
Carry: TypeAlias = list[jax.Array]
# A run has diverged if its last loss is this many times its first.
_BLOW_UP = 1e6


class Record(NamedTuple):
    """The metrics in their order, and the training loss, which decides divergence."""

    metrics: list[jax.Array | Labelled]
    loss: jax.Array


class Final(NamedTuple):
    """`trained` is what the optimizer updates, if that is not `params`."""

    params: Params
    state: PyTree
    finite: Flag
    opt_state: PyTree = None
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
    """What to keep of a run.

    Attributes:
        recorded: the recorded steps, at which `batch_loss` starts anew.
        is_plain: leave out all that only saves work, such as chunks. A checkpoint knows a run by
            that trace, which a new saving then does not change.
    """

    metrics: Mapping[str, Metric]
    keep_params: bool
    evaluate: Evaluate | None
    grid: Mapping[str, GridValue]
    recorded: PyTree = (0,)
    resumable: bool = False
    is_plain: bool = False

    def reads(self, argument: str) -> bool:
        return any(argument in metric.arguments for metric in self.metrics.values())

    @property
    def needs_state(self) -> bool:
        return bool(self.evaluate) or self.reads("opt_state") or self.reads("batch_loss")


class Tally(NamedTuple):
    """The sum of the batch losses since the last record, and their number."""

    total: jax.Array
    steps: jax.Array


class Tallied(NamedTuple):
    """What a run carries if a metric reads `batch_loss`."""

    progress: Progress
    tally: Tally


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
    saves_work = type(view) is View and not outputs.is_plain
    if saves_work and isinstance(problem, ModelProblem):
        view = NetworkView(problem)
    if first is None and plan.closed_form is None:
        first = first_progress(problem, plan.optimizer, key)
    carried: Progress | Tallied | None = first
    if first is not None and outputs.reads("batch_loss"):
        carried = Tallied(first, Tally(jnp.zeros((), problem.dtype), jnp.int32(0)))
    start, structure = jax.tree.flatten(jax.tree.map(_strongly_typed, carried))

    def snapshot(carry: Carry, step: jax.Array) -> Snapshot:
        if plan.closed_form is not None:
            return Snapshot(plan.closed_form(step), step, None, None, outputs.grid)
        (variables, opt_state, state), tally = _parts(jax.tree.unflatten(structure, carry))
        evaluate = outputs.evaluate or conventions.evaluation_point
        scored = evaluate(opt_state, variables)
        if outputs.evaluate is not None:
            scored = cast_like(scored, conventions.training_point(variables))
        batch_loss = None if tally is None else tally.total / tally.steps
        return Snapshot(scored, step, state, opt_state, outputs.grid, batch_loss)

    with jax.default_matmul_precision("highest"):
        readings = [metric.reading(name, view) for name, metric in outputs.metrics.items()]
        # Divergence needs a loss. If no metric passes over the data for it, one batch serves.
        sample = None
        if saves_work and batch_size is not None:
            rows = np.linspace(0, len(problem.y), batch_size, endpoint=False).astype(np.int32)
            sample = problem.rows_of(problem.full_batch, jnp.asarray(rows))
        if sample is None or "train_loss" in outputs.metrics:
            loss = view.loss(view.problem.training_split)
        else:
            loss = lambda at: problem.value(at.variables, sample, at.state, key)  # noqa: E731

    @precise
    def read(carry: Carry, step: jax.Array) -> Record:
        at = snapshot(carry, step)
        return Record([as_recorded(reading(at)) for reading in readings], loss(at))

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
            final = final._replace(
                trained=_parts(jax.tree.unflatten(structure, carry))[0].variables
            )
        return final._replace(opt_state=plan.opt_state(at))

    index = jax.ShapeDtypeStruct((), jnp.int32)
    step = None
    if plan.closed_form is None:
        batch = batch_size and jax.ShapeDtypeStruct((batch_size,), jnp.int32)
        recorded = (0,) if outputs.is_plain else outputs.recorded
        step = Staged(_stepper(plan, structure, batch_size, key, recorded), start, index, batch)
    return Trajectory(
        start=start,
        step=step,
        read=Staged(read, start, index),
        finish=Staged(finish, start, index),
        key=key,
        scale=_loss_of_zeros(view.problem, sample, isinstance(view, NetworkView)),
        refusal=plan.refusal,
        anchor=plan.anchor,
        paths=Paths(jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(carried)),
    )


def _strongly_typed(leaf: jax.Array) -> jax.Array:
    return jnp.asarray(leaf, shapes_of(leaf).dtype) if shapes_of(leaf).weak_type else leaf


def _parts(carried: Progress | Tallied) -> tuple[Progress, Tally | None]:
    return carried if isinstance(carried, Tallied) else (carried, None)


def _stepper(
    plan: Plan, structure: PyTree, batch_size: int | None, key: Key, recorded: PyTree
) -> Callable[[Carry, jax.Array, jax.Array | None], Carry]:
    problem = plan.problem.for_full_batches() if batch_size is None else plan.problem
    whole = problem.full_batch

    def step(carry: Carry, index: jax.Array, rows: jax.Array | None) -> Carry:
        before, tally = _parts(jax.tree.unflatten(structure, carry))
        batch = whole if rows is None else problem.rows_of(whole, rows)
        stream = step_key(key, index) if problem.draws_randomness else key
        if problem.augment_fn is not None:
            batch = problem.augmented(batch, augment_key(key, index))
        after, value = step_with_value(problem, plan.optimizer, before, batch, stream)
        if tally is not None:
            is_first = jnp.any(index == jnp.asarray(recorded, jnp.int32))
            total, count = (jnp.where(is_first, 0, so_far) for so_far in tally)
            tally = Tally(total + value.astype(total.dtype), count + 1)
        following = [_strongly_typed(leaf) for leaf in jax.tree.leaves((after, tally))]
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


def _loss_of_zeros(problem: Problem, sample: Batch | None, may_be_large: bool) -> jax.Array:
    """On the sample, if there is one."""
    y = problem.y if sample is None else sample.y
    zeros = jnp.zeros((len(y), *problem.output_shape), problem.dtype)
    # XLA would otherwise work the loss out while it compiles, far more slowly than it runs.
    zeros = jax.lax.optimization_barrier(zeros) if may_be_large else zeros
    return mean_value(problem.criterion, zeros, y, None)


def has_blown_up(losses: PyTree, scale: PyTree) -> PyTree:
    """For each of the losses over steps, which are the last axis.

    `scale` serves a run that starts at a solution, where any loss is many times the first.
    """
    xp = namespace(losses, scale)
    losses, scale = xp.asarray(losses), xp.asarray(scale)
    with np.errstate(over="ignore", invalid="ignore"):
        limit = _BLOW_UP * xp.fmax(xp.abs(losses[..., :1]), xp.abs(scale)[..., None])
        return ~xp.isfinite(losses) | ((losses > limit) & (limit > 0))
