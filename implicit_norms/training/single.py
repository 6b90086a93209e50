"""One differentiable training run.

`train` chooses a route, makes a `Trajectory` of it, and runs that in one program. Outside a
transformation it then looks at the data's answer, and tries the next route if need be. Under one it
cannot, so the program holds the plain loop too, behind a condition.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from implicit_norms.core.arrays import any_lane, promoting_as_usual
from implicit_norms.core.checks import Verdicts, is_concrete, require, require_choice, with_verdicts
from implicit_norms.core.compiler import is_transforming, jit
from implicit_norms.core.flatten import gathered, is_sharded
from implicit_norms.core.types import Key, PyTree
from implicit_norms.problems.base import Problem, require_problem
from implicit_norms.problems.stepping import Progress
from implicit_norms.routes.base import ACCELERATOR, CPU, Request, nonlinearity
from implicit_norms.routes.choice import ROUTES, Attempt, choose_route
from implicit_norms.routes.premises import evaluated
from implicit_norms.routes.views import Snapshot, View
from implicit_norms.tracing.functions import Staged
from implicit_norms.training.implicit import at_minimum
from implicit_norms.training.loop import Blocks, run_whole
from implicit_norms.training.measuring import as_recorded, by_label
from implicit_norms.training.metrics import MetricsLike, resolve
from implicit_norms.training.run import Run, progress_of, showing_settings
from implicit_norms.training.schedule import RecordLike, check_batch_size, recorded_steps
from implicit_norms.training.trajectory import (
    Evaluate,
    Outputs,
    Trajectory,
    as_evaluate,
    has_blown_up,
    trajectory_of,
)
from implicit_norms.transforms.base import Covariant, as_transformation, description_of

# One run takes a shortcut only if that also repays the longer compilation. A traced one is usually
# called many times, and its derivative costs many times what the estimate counts.
_LEAST_GAIN_SECONDS, _LEAST_TRACED_GAIN_SECONDS = 0.5, 0.01
# A method with a d x d matrix has its plain loop compiled beside a shortcut up to this d.
_MOST_FEATURES_TO_FALL_BACK = 2048
_SUBJECT = "The optimizer"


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
    resume: Run | None = None,
    differentiate: str = "unrolled",
) -> Run:
    """Runs an optimizer on a problem, from `problem.w0`. It works under jit, vmap and grad.

    Reverse-mode derivatives store O(sqrt(steps)) optimizer states. The optimizer receives `value=`,
    `grad=` and `value_fn=`, so line searches work. SAM, Sophia, lookahead and DP-SGD get what
    Optax's documentation says that they need.

    In detail, line searches, `polyak_sgd`, `momo` and `reduce_on_plateau` get those for the step's
    batch; `sam` and `sophia` get `grad_fn` or `obj_fn`; and `dpsgd` a gradient for each example,
    also inside a chain. An optimizer whose updates are not shaped like the parameters is refused. A
    run has at most 2**31 - 1 steps.

    On resuming, the optimizer's numbers and the data may change. Parameters or states of another
    structure or shape are refused, but optimizers whose states are alike, such as Adam and RAdam,
    cannot be told apart. A resumed part takes the compressed or the general route. Its `diverged`
    compares with the loss at which it began, and stays true once an earlier part has diverged.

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
        resume: an earlier `Run`, from which to take `steps` more. With the same `key` and
            `batch_size`, the two equal one long run. `record` counts from where this part begins,
            and the result's `.steps` from the very start.
        differentiate: `unrolled` differentiates every step. `implicit` takes dw = -H⁻¹ dg at the
            end, from the objective's Hessian H and gradient g, and records only the last step. If
            the run has not reached a strict minimum it raises, or under jit or vmap gives NaN.

    Returns:
        A `Run`, with the final `.params`, each metric's values in `.metrics` at the recorded
        `.steps`, `.diverged`, the model's `.state` and the optimizer's `.opt_state`.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0, 0.0]], [4.0])
    >>> run = inorm.train(problem, inorm.pgd(0.5), steps=2)
    >>> run.params.tolist(), run.metrics["train_loss"].tolist()
    ([3.0, 0.0], [8.0, 2.0, 0.5])
    >>> inorm.train(problem, inorm.pgd(0.5), steps=1, resume=run).params.tolist()
    [3.5, 0.0]
    """
    require_problem(problem)
    require_choice(differentiate, ("unrolled", "implicit"), "differentiate")
    method, attempt = as_transformation(optimizer), Attempt.of(route)
    recorded = recorded_steps(steps, record, spacing)
    batch_size = check_batch_size(batch_size, len(problem.y))
    if batch_size is not None and key is None:
        raise ValueError("Mini-batches need a key, such as key=jax.random.key(0).")
    outputs = Outputs(resolve(metrics, problem), True, as_evaluate(evaluate), {}, resumable=True)
    for name, metric in outputs.metrics.items():
        require(not metric.axes, f"The metric {name!r} takes {metric.axes}, but train has no grid.")
    first = None
    if resume is not None:
        require(
            route not in ("spectral", "reduced", "deferred"),
            f"A resumed run cannot take the {route} route, which starts at w0. Use route='auto'.",
        )
        first = progress_of(resume, problem, method)
    request = Request(
        problem=problem,
        optimizer=method,
        steps=int(steps),
        batch_size=batch_size,
        speeds=CPU if jax.default_backend() == "cpu" else ACCELERATOR,
        needs_state=outputs.needs_state or resume is not None,
        differentiable=is_transforming(),
    )
    begin = 0 if resume is None else resume.steps[-1]
    outputs = dataclasses.replace(outputs, recorded=begin + recorded)
    call = _Call(request, outputs, tuple(recorded.tolist()), key, first, begin)
    if route == "auto" and not call.is_worth_a_shortcut:
        attempt = Attempt.of("general")
    run = call.run(attempt) if differentiate == "unrolled" else _implicit_run(call, attempt)
    if resume is not None:
        run = run._replace(diverged=run.diverged | resume.diverged)
    # Passing through a compiled program has sorted the names.
    run = run._replace(metrics={name: by_label(run.metrics[name]) for name in outputs.metrics})
    return showing_settings(run, problem.settings)


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """A checked call of `train`. A resumed one starts from `first`, after `begin` steps."""

    request: Request
    outputs: Outputs
    recorded: tuple[int, ...]
    key: Key | None
    first: Progress | None
    begin: int | jax.Array

    @property
    def least_gain(self) -> float:
        return _LEAST_TRACED_GAIN_SECONDS if self.request.differentiable else _LEAST_GAIN_SECONDS

    @property
    def is_worth_a_shortcut(self) -> bool:
        if nonlinearity(self.request.problem):
            return False
        seconds = ROUTES["general"].seconds(self.request)
        if is_sharded(self.request.problem):
            return math.isinf(seconds)
        return seconds > self.least_gain

    @functools.cached_property
    def blocks(self) -> Blocks:
        request = self.request
        longest = math.isqrt(request.steps) if request.differentiable else request.steps
        blocks = Blocks.of(self.recorded, len(request.problem.y), request.batch_size, longest)
        return dataclasses.replace(blocks, is_shifted=self.first is not None)

    def prepare(self, attempt: Attempt) -> tuple[str, Trajectory]:
        """The first route that suits, and the run on it."""
        request = dataclasses.replace(self.request, answer=attempt.answer)
        chosen = choose_route(request, attempt, self.least_gain, _SUBJECT).route
        if chosen.name != "general" and is_sharded(request.problem):  # it factorises all of X
            request = dataclasses.replace(request, problem=gathered(request.problem))
        key = jax.random.key(0) if self.key is None else self.key
        plan = chosen.plan(request)
        return chosen.name, trajectory_of(plan, self.outputs, request.batch_size, key, self.first)

    def run(self, attempt: Attempt) -> Run:
        return (_traced_run if self.request.differentiable else _concrete_run)(self, attempt)


def _ending(
    trajectory: Trajectory,
    blocks: Blocks,
    names: tuple[str, ...],
    begin: int | jax.Array,
    rematerialise: bool,
) -> Run:
    records, final = run_whole(trajectory, blocks, rematerialise, begin)
    diverged = has_blown_up(records.loss, trajectory.scale)[-1] | jnp.logical_not(final.finite)
    metrics = dict(zip(names, records.metrics, strict=True))
    steps = jnp.asarray(begin + np.asarray(blocks.recorded, np.int32))
    run = Run(final.params, metrics, steps, diverged)
    return run._replace(state=final.state, opt_state=final.opt_state, _trained=final.trained)


def _concrete_run(call: _Call, attempt: Attempt) -> Run:
    """One program for the whole run. If the data refuse its route, the next is tried."""
    tried: list[str] = []

    def set_up() -> Trajectory:
        name, trajectory = call.prepare(attempt)
        tried.append(name)
        return trajectory

    staged, names = Staged(with_verdicts(set_up)), tuple(call.outputs.metrics)
    run, refusal, verdicts = _compiled_run(staged, call.blocks, names, call.begin)
    if refusal:
        return _concrete_run(call, attempt.after(tried[0], _SUBJECT, int(refusal)))
    verdicts.repeat()
    return run


@jit(static_argnums=(1, 2))
def _compiled_run(
    set_up: Staged, blocks: Blocks, names: tuple[str, ...], begin: jax.Array
) -> tuple[Run, PyTree, Verdicts]:
    trajectory, verdicts = set_up()
    return _ending(trajectory, blocks, names, begin, False), trajectory.refusal, verdicts


def _traced_run(call: _Call, attempt: Attempt) -> Run:
    """If only the running program can tell whether a shortcut holds, it has the plain loop too."""

    def ending(trajectory: Trajectory) -> Run:
        return _ending(trajectory, call.blocks, tuple(call.outputs.metrics), call.begin, True)

    name, trajectory = call.prepare(attempt)
    if is_concrete(trajectory.refusal):
        if not trajectory.refusal:
            return ending(trajectory)
        # Naming a route does not give up the derivatives that it lacks.
        return ending(call.prepare(Attempt.of("general"))[1])
    valid, method = trajectory.refusal == 0, description_of(call.request.optimizer)
    is_dense = name == "reduced" and isinstance(method, Covariant) and method.curvature
    features = call.request.problem.X.shape[1]
    if is_dense and (features > _MOST_FEATURES_TO_FALL_BACK or len(attempt.allowed) == 1):
        # With no loop to fall back on, a run that is not exact must not pass for one.
        run = ending(trajectory)
        params, metrics = jax.tree.map(lambda x: x * jnp.where(valid, 1, jnp.nan), run[:2])
        return run._replace(params=params, metrics=metrics, diverged=run.diverged | ~valid)

    def by_loop() -> Run:
        run = ending(call.prepare(Attempt.of("general"))[1])
        return run._replace(opt_state=None) if trajectory.finish.shapes.opt_state is None else run

    return jax.lax.cond(any_lane(~valid), by_loop, lambda: ending(trajectory))


def _implicit_run(call: _Call, attempt: Attempt) -> Run:
    """The run with no derivatives, whose end point then gets those of a minimum."""
    problem, outputs = call.request.problem, call.outputs
    require(
        not (problem.draws_randomness or outputs.needs_state),
        "An implicit derivative needs a fixed objective, and results that depend on its minimum "
        "alone. With a stateful or random model, evaluate= or a metric of opt_state, use "
        "differentiate='unrolled'.",
    )
    plain = dataclasses.replace(
        call,
        outputs=dataclasses.replace(outputs, metrics={}),
        recorded=tuple(sorted({0, call.request.steps})),
    )
    if call.request.differentiable:
        run = evaluated(jax.lax.stop_gradient(Staged(lambda: plain.run(attempt))))
    else:
        run = plain.run(attempt)
    params, view = at_minimum(problem, call.request.optimizer, run.params), View(problem)
    at = Snapshot(params, run.steps[-1], run.state, None, {})
    with jax.default_matmul_precision("highest"):
        last = {name: as_recorded(m.reading(name, view)(at)) for name, m in outputs.metrics.items()}
    metrics = jax.tree.map(lambda value: value[None], last)
    return run._replace(params=params, metrics=metrics, steps=run.steps[-1:])
