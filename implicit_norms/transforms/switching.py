"""Changing from one optimizer to another during training.

A state cannot change its structure in a compiled loop. So it holds both optimizers' states from the
start, and `lax.cond` chooses which one steps. The step of the change is an array like any other, so
a sweep can vary it without compiling again.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import any_lane
from implicit_norms.core.checks import LARGEST_COUNT, is_concrete, namespace, require
from implicit_norms.core.flatten import cast_like
from implicit_norms.core.types import Params, PyTree, ScalarOrSchedule
from implicit_norms.geometry.preconditioners import PreconditionerLike
from implicit_norms.geometry.sets import Ball, Span
from implicit_norms.transforms import base
from implicit_norms.transforms.base import Optimizer, Step, Transformation
from implicit_norms.transforms.preconditioned import pgd
from implicit_norms.transforms.projections import Constraint, refuse_frozen_leaves


class SwitchState(NamedTuple):
    """The count of all updates, and both optimizers' states. The idle one does not change."""

    step: jax.Array
    first: PyTree
    second: PyTree


def switch(
    first: Optimizer,
    second: Optimizer,
    at: int | jax.Array,
    *,
    project: Span | Ball | Sequence[Span | Ball] | None = None,
) -> Transformation:
    """Runs the optimizer `first` for exactly `at` updates, and then `second`.

    The next update projects once onto `project`, initialises `second` there with its schedule at
    0, and takes its step from the projected point, with the gradient that it was given. `at`
    counts calls of `update`: to count accumulated steps, put `optax.MultiSteps` outside.

    If `at` differs between the runs of a vmap, both optimizers run in every step, but the
    projection only in steps in which some run switches.

    Args:
        first, second: any Optax optimizers. Both receive the extra arguments.
        at: a whole number, which may be traced and differ between the runs of a vmap.
        project: None, a span, a ball, or a tuple of both.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters. `update` needs those.

    Reference: Keskar and Socher (2017), Improving Generalization Performance by Switching from Adam
    to SGD.

    >>> import jax.numpy as jnp, optax, implicit_norms as inorm
    >>> optimizer, w = inorm.switch(optax.sgd(1.0), optax.sgd(0.25), at=1), jnp.zeros(())
    >>> before, state = optimizer.update(jnp.ones(()), optimizer.init(w), w)
    >>> float(before), float(optimizer.update(jnp.ones(()), state, w)[0])
    (-1.0, -0.25)
    """
    early, late = base.as_transformation(first, "first"), base.as_transformation(second, "second")
    count = namespace(at).asarray(at)
    if count.ndim or count.dtype.kind not in "iuf":
        raise ValueError(f"at must be a whole number of updates, not {at!r}.")
    require(
        (count >= 0) & (count % 1 == 0),
        "at must be a whole number of updates, zero or more; it is not a fraction of the run.",
    )
    # Compared with the 32-bit step as a whole number, a later one would wrap round.
    change = float(count) if is_concrete(at) and count > LARGEST_COUNT else at
    sets = project if isinstance(project, Sequence) else [] if project is None else [project]
    constraint = Constraint.of(sets)

    def init(params: Params) -> SwitchState:
        constraint.check_fits(params)
        state = SwitchState(jnp.zeros((), jnp.int32), early.init(params), late.init(params))
        if sets:
            refuse_frozen_leaves(early, constraint, params, state.first)
        return state

    def update(updates: Params, state: SwitchState, params: Params, **extra: Any) -> Step:
        base.require_params(params, "switch")
        switching = state.step == change

        def handover() -> tuple[Params, PyTree]:
            start = constraint.project(params)
            fresh = cast_like(late.init(start), state.second)
            return optax.tree.where(switching, (start, fresh), (params, state.second))

        def first_phase() -> tuple[Params, PyTree, PyTree]:
            step, new = early.update(updates, state.first, params, **extra)
            return cast_like((step, new, state.second), (updates, state.first, state.second))

        def second_phase() -> tuple[Params, PyTree, PyTree]:
            step, new = late.update(updates, second_state, start, **extra)
            if sets:
                step = optax.tree.add(step, optax.tree.sub(start, params))
            return cast_like((step, state.first, new), (updates, state.first, state.second))

        # A condition that differs between lanes would run the projection in every step.
        start, second_state = jax.lax.cond(
            any_lane(switching), handover, lambda: (params, state.second)
        )
        step, *states = jax.lax.cond(state.step < change, first_phase, second_phase)
        return step, SwitchState(optax.safe_increment(state.step), *states)

    return base.transformation(init, update)


def switch_to_gd(
    optimizer: Optimizer,
    learning_rate: ScalarOrSchedule,
    at: int | jax.Array,
    *,
    preconditioner: PreconditionerLike = None,
    project: Span | Ball | Sequence[Span | Ball] | None = None,
) -> Transformation:
    """Runs an optimizer for `at` updates, and then gradient descent (GD).

    It is `switch(optimizer, pgd(learning_rate, preconditioner), at, project=project)`.

    GD never removes what lies outside the data span, so `project=data_span(X)` is what brings an
    adaptive method back to GD's solution.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters. `update` needs those.

    Reference: Vaswani et al. (2020), Sections 3.2 and 4.

    >>> import jax.numpy as jnp, optax, implicit_norms as inorm
    >>> span, w = inorm.data_span([[1.0, 0.0]]), jnp.array([1.0, 7.0])
    >>> optimizer = inorm.switch_to_gd(optax.adam(0.1), 0.5, at=0, project=span)
    >>> (w + optimizer.update(jnp.array([1.0, 0.0]), optimizer.init(w), w)[0]).round(4).tolist()
    [0.5, 0.0]
    """
    return switch(optimizer, pgd(learning_rate, preconditioner), at, project=project)
