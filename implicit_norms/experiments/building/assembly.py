"""Reads an [[optimizers]] table, and wraps its optimizer in projections, a switch and decay.

Which keys a table may have depends on its own values: `kind` chooses the main class, and a
preconditioner, a potential, a ball and a switch each add one. `read_optimizer` combines them, and
so can tell a key that is unknown from one that only lacks its partner.

`_build` then wraps the bare optimizer, from the inside out: projections, the switch to gradient
descent, weight decay, and the stop at a loss. The order matters. The steps after a switch are not
projected, but both phases see the decay, and the stop watches the loss without it.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import any_lane
from implicit_norms.core.types import Params, PyTree, ScalarLike
from implicit_norms.experiments.building.geometry import (
    POTENTIALS,
    PRECONDITIONERS,
    NormName,
    as_linear,
    build_preconditioner,
    named_norm,
)
from implicit_norms.experiments.building.networks import Architecture
from implicit_norms.experiments.building.optimizers import (
    KINDS,
    Descent,
    OptimizerKeys,
    Parts,
    Projections,
    Rated,
    max_margin,
    optax_keys,
    own_norm,
)
from implicit_norms.experiments.building.schedules import read_schedule
from implicit_norms.experiments.schema.keys import (
    Boolean,
    Keys,
    Positive,
    Toml,
    Tunable,
    combined,
    fail,
    read_selector,
    with_axes,
    word_or,
)
from implicit_norms.geometry.sets import Ball, Span, norm_ball
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.transforms.base import Step
from implicit_norms.transforms.conventions import optax_factories
from implicit_norms.transforms.projections import projected
from implicit_norms.transforms.switching import switch_to_gd


def stopped_at(
    optimizer: optax.GradientTransformation, loss: float
) -> optax.GradientTransformation:
    """Returns `optimizer`, which stays at the first point whose training loss is at most `loss`.

    Optimizers can then be compared at one loss, though all runs of a sweep take the same number of
    steps. Once every run of a batch has stopped, the remaining steps cost almost nothing.
    """
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Params) -> PyTree:
        return jnp.bool_(True), inner.init(params)

    def update(updates: Params, state: PyTree, params: Params = None, **extra: PyTree) -> Step:
        still = optax.tree.zeros_like(updates)

        def advance(carry: PyTree) -> PyTree:
            # The gradient is taken again here, so that a run that has stopped computes none.
            value, grad = jax.value_and_grad(extra["value_fn"])(params)
            _, _, (_, own) = carry
            step, own = inner.update(grad, own, params, **extra | {"value": value, "grad": grad})
            return False, optax.tree.where(value > loss, step, still), (value > loss, own)

        # This loop runs at most once. Unlike `lax.cond`, it does not copy a state that it skips.
        start = (any_lane(state[0]), still, state)
        return jax.lax.while_loop(lambda carry: carry[0], advance, start)[1:]

    return optax.GradientTransformationExtraArgs(init, update)


class _Projections(Keys):
    project: Projections


class BallKeys(Keys):
    """The keys that `project = ["ball"]` adds.

    Keys:
        radius: a number, or for a linear model `"max_margin"`, which is 1 / (the maximum margin in
            the ball's norm).
        mend: removes the outward part of the gradient on the boundary. `false` only rescales onto
            the ball, which can stall Adam.
        ball_norm: by default the optimizer's `norm`, that of its `preconditioner`, or ℓ2.
    """

    radius: Tunable[Annotated[float | str, word_or("max_margin", Positive)]]
    mend: Boolean = True
    ball_norm: NormName | None = None


class SwitchKeys(Keys):
    """The keys that `switch_at` adds.

    Keys:
        switch_learning_rate: the step size after the switch.
        switch_projects: projects onto the span once, at the switch.
    """

    switch_learning_rate: Tunable[Positive]
    switch_projects: Boolean = False


# Keys whose value brings further keys into the table.
_SELECTORS: dict[str, Mapping[str, type[Keys]]] = {
    "preconditioner": PRECONDITIONERS,
    "potential": POTENTIALS,
}


def _kind(name: object) -> type[OptimizerKeys] | None:
    """A bare name is Optax's unless `KINDS` has it; one that starts with `optax.` always is."""
    if not isinstance(name, str):
        return None
    bare = name.removeprefix("optax.contrib.").removeprefix("optax.")
    return KINDS.get(name) or (optax_keys(bare) if bare in optax_factories() else None)


def _tables(given: Iterable[Toml]) -> list[type[Keys]]:
    """Every class that a table can be made of, with those of Optax's kinds in `given`."""
    named = filter(None, (_kind(entry.get("kind")) for entry in given))
    selected = [keys for choices in _SELECTORS.values() for keys in choices.values()]
    return [*KINDS.values(), *selected, BallKeys, SwitchKeys, *named]


def optimizer_axes(given: Iterable[Toml]) -> list[str]:
    """Returns the keys that this library's optimizers, or those of Optax in `given`, can tune."""
    return [name for keys in _tables(given) for name in keys.tunable()]


def read_optimizer(given: Toml, key: str, grid: Toml, steps: int) -> OptimizerKeys:
    """Returns one checked [[optimizers]] table, with its name filled in.

    Args:
        given: the table as TOML gives it.
        key: its path, for errors.
        grid: the shared axes, of which it takes those that it has a key for.
        steps: the length of a run, which is that of a schedule unless it has its own.
    """
    known = {name for keys in _tables([]) for name in keys.model_fields}
    kinds = dict.fromkeys([*KINDS, *optax_factories()])
    kind = _kind(given.get("kind")) or KINDS[read_selector(given, key, "kind", kinds, known)]
    more: list[type[Keys]] = []
    # Keys that mean something only beside another, and what that other one is.
    needs = dict.fromkeys(BallKeys.model_fields, 'project = ["ball"]')
    needs |= dict.fromkeys(SwitchKeys.model_fields, "switch_at")
    for selector, choices in _SELECTORS.items():
        if field := kind.model_fields.get(selector):
            for keys in choices.values():
                needs |= dict.fromkeys(keys.model_fields, f"a {selector} that takes it")
            if selector in given or field.is_required():
                more.append(choices[read_selector(given, key, selector, choices, known)])
    if "ball" in _Projections.read({"project": given.get("project", [])}, key).project:
        more.append(BallKeys)
    if "switch_at" in given or ("switch_at" in grid and SwitchKeys.model_fields.keys() & given):
        more.append(SwitchKeys)
    else:  # a shared switch_at must not make every optimizer switch
        grid = {name: values for name, values in grid.items() if name != "switch_at"}
    table = combined(kind, *more)
    for name in given:
        if name in needs and name not in table.model_fields:
            fail(f"{key}.{name}", f"has no effect unless {needs[name]} is set too")
    if "schedule" in given and issubclass(kind, Rated):
        given = given | {"schedule": read_schedule(given["schedule"], f"{key}.schedule", steps)}
    optimizer = table.read(given, key, grid)
    optimizer.check(key)
    return optimizer.at(name=optimizer.name or optimizer.kind)


def _plainly_projected(
    optimizer: optax.GradientTransformation, *sets: Span | Ball
) -> optax.GradientTransformation:
    """Projection as Vaswani et al. print it, which has false fixed points around Adam.

    It only pulls each new point back into the sets. `mend = false` chooses it, so that a
    reproduction can show the difference from `projected`.
    """

    def update(step: Params, params: Params) -> Params:
        moved = functools.reduce(lambda w, s: s.project(w), sets, optax.apply_updates(params, step))
        return optax.tree.sub(moved, params)

    return optax.chain(optimizer, optax.stateless(update))


def _decayed(optimizer: optax.GradientTransformation, decay: float) -> optax.GradientTransformation:
    """The optimizer on loss + decay |w|² / 2. Line searches and Hessians see the penalty too."""
    inner = optax.with_extra_args_support(optimizer)

    def penalty(params: Params) -> jax.Array:
        return decay * jnp.asarray(optax.tree.vdot(params, params)) / 2

    def update(updates: Params, state: PyTree, params: Params = None, **extra: PyTree) -> Step:
        grad = optax.tree.add_scale(updates, decay, params)
        value, loss = extra["value"] + penalty(params), extra["value_fn"]
        return inner.update(
            grad, state, params, value=value, grad=grad, value_fn=lambda w: loss(w) + penalty(w)
        )

    return optax.GradientTransformationExtraArgs(inner.init, update)


def _build(
    network: Architecture | None, stop_at_loss: float | None, problem: Problem, keys: OptimizerKeys
) -> optax.GradientTransformation:
    """The whole optimizer, for one seed's problem and with one value of each axis."""
    parts = Parts(problem, build_preconditioner(problem, keys), [], network)
    if "span" in keys.project:
        parts.sets.append(parts.span())
    if isinstance(keys, BallKeys):
        radius: ScalarLike | str = keys.radius
        norm = named_norm(keys.ball_norm or "") or own_norm(keys, parts.preconditioner)
        if isinstance(radius, str):
            radius = 1 / max_margin(as_linear(problem), norm).margin
        # The ball lies around the start. For a linear model, None stands for zero.
        origin = problem.extras.get("start") if isinstance(problem, LinearProblem) else problem.w0
        parts.sets.append(norm_ball(radius, norm=norm, origin=origin))
    optimizer = keys.build(parts)
    if parts.sets and not keys.projects_itself:
        project = projected if getattr(keys, "mend", True) else _plainly_projected
        optimizer = project(optimizer, *parts.sets)
    if isinstance(keys, SwitchKeys) and keys.switch_at is not None:
        span = parts.span() if keys.switch_projects else None
        optimizer = switch_to_gd(optimizer, keys.switch_learning_rate, keys.switch_at, project=span)
    if isinstance(keys, Descent) and keys.weight_decay is not None and not keys.decays_itself:
        optimizer = _decayed(optimizer, keys.weight_decay)
    return optimizer if stop_at_loss is None else stopped_at(optimizer, stop_at_loss)


def optimizer_factory(
    keys: OptimizerKeys, network: Architecture | None = None, stop_at_loss: float | None = None
) -> Callable[..., optax.GradientTransformation]:
    """Returns the function from a problem, and the optimizer's axes, to its transformation.

    This is what `sweep` takes as an optimizer. `network` and `stop_at_loss` are the two things that
    an optimizer needs of the config's other tables.
    """
    return with_axes(functools.partial(_build, network, stop_at_loss), keys)
