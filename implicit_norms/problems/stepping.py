"""One step of an optimizer on a problem, as Optax's documentation writes it.

Training loops take their steps here, so that the unusual optimizers in `transforms.conventions` are
handled in one place. A step returns the types that it was given, as the carry of a compiled loop
must.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.checks import require
from implicit_norms.core.flatten import cast_like, named_leaves
from implicit_norms.core.types import Key, Params, PyTree
from implicit_norms.problems.base import Batch, BatchObjective, Problem
from implicit_norms.transforms import conventions
from implicit_norms.transforms.base import Transformation


class Progress(NamedTuple):
    """All that a run carries from step to step. `variables` is what the optimizer updates."""

    variables: PyTree
    opt_state: PyTree
    state: PyTree


def first_progress(problem: Problem, optimizer: Transformation, key: Key) -> Progress:
    """The start of a run, with the structure that every later step keeps."""
    opt_state, state = optimizer.init(problem.w0), problem.starting_state(key)
    first = Progress(conventions.carried(opt_state, problem.w0), opt_state, state)
    if not conventions.has_monitor(opt_state):
        return first
    context = (problem, optimizer, first, problem.full_batch)
    later = jax.eval_shape(lambda: _stepped(*context, jax.random.key(0))[0].opt_state)
    return first._replace(opt_state=conventions.with_blank_measurements(opt_state, later))


def take_step(
    problem: Problem, optimizer: Transformation, before: Progress, batch: Batch, key: Key
) -> Progress:
    return step_with_value(problem, optimizer, before, batch, key)[0]


def step_with_value(
    problem: Problem, optimizer: Transformation, before: Progress, batch: Batch, key: Key
) -> tuple[Progress, jax.Array]:
    """Also the objective on the batch, before the step."""
    after, value = _stepped(problem, optimizer, before, batch, key)
    return cast_like(after, before), value


def _stepped(
    problem: Problem, optimizer: Transformation, before: Progress, batch: Batch, key: Key
) -> tuple[Progress, jax.Array]:
    """The step itself, in whatever types the optimizer returns."""
    variables, opt_state, state = before
    params = conventions.training_point(variables)
    objective = BatchObjective(problem, params, batch, state, key)
    value, grad, state = problem.value_and_grad(params, batch, state, key)
    extra = conventions.extra_arguments(opt_state, value, grad, objective)
    if conventions.needs_each_example(opt_state):
        grad = objective.gradient_of_each_example()
    updates, opt_state = optimizer.update(grad, opt_state, variables, **extra)
    _require_same_shapes(updates, variables)
    return Progress(optax.apply_updates(variables, updates), opt_state, state), value


def _require_same_shapes(updates: Params, params: PyTree) -> None:
    """`optax.apply_updates` would broadcast them."""
    leaves = named_leaves(params)
    require(
        len(jax.tree.leaves(updates)) == len(leaves),
        f"The optimizer returned {jax.tree.structure(updates)}, which is no update for parameters "
        f"laid out as {jax.tree.structure(params)}. It may only measure something, as "
        "optax.measure_with_ema does; put that inside optax.monitor.",
    )
    pairs = zip(leaves.items(), jax.tree.leaves(updates), strict=True)
    for (path, leaf), update in pairs:
        require(
            jnp.shape(update) == leaf.shape,
            f"The optimizer returned an update of shape {jnp.shape(update)} for params{path}, "
            f"which has shape {leaf.shape}. If it takes a gradient for each example, start its "
            "chain with optax.contrib.differentially_private_aggregate, or write its loop by hand.",
        )
