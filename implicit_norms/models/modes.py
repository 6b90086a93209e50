"""Training and evaluation modes: refusing the wrong one, and switching a Flax NNX module's.

A model in the wrong mode gives no error of its own. It trains with one dropout mask for ever, or is
scored with the running statistics of its start. The checks here find that by reading the model's
jaxpr: whether it draws a mask, and which of its inputs reach its outputs.

A Fisher matrix needs each example's own Jacobian, and so evaluation mode. Running statistics then
stand in for a batch's, and `settled_state` finds those that training would arrive at.
"""

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import epsilon, safe_divide
from implicit_norms.core.types import Inputs, Key, Params, PyTree
from implicit_norms.models.network import ApplyFn, Model, StatefulApplyFn, running_statistics
from implicit_norms.tracing.staging import all_equations, propagate, trace

if TYPE_CHECKING:
    from flax import nnx

# Set while a Fisher matrix traces a user's function, which may hide a call of `predict`.
NEEDS_TRAINING_STATISTICS = contextvars.ContextVar("needs_training_statistics", default=False)

_ADVICE = (
    "Use ModelProblem.from_nnx or ModelProblem.stateful, which train as the framework's own loop "
    "does, or put the model in evaluation mode."
)


def _with_leaves(tree: PyTree, places: list[int], values: list[jax.Array]) -> PyTree:
    """`tree` with `values` for the leaves that have these numbers."""
    (leaves, structure), new = jax.tree.flatten(tree), dict(zip(places, values, strict=True))
    return jax.tree.unflatten(structure, [new.get(i, leaf) for i, leaf in enumerate(leaves)])


def require_evaluation_mode(apply_fn: ApplyFn, params: Params, x: Inputs) -> None:
    """Refuse a model that draws dropout masks, or that ignores its running statistics."""
    leaves = jax.tree.leaves(params)
    places = [i for i, statistic in enumerate(running_statistics(params)) if statistic]

    def with_statistics(statistics: list[jax.Array], x: Inputs) -> jax.Array:
        return apply_fn(_with_leaves(params, places, statistics), x)

    jaxpr, constants, _ = trace(with_statistics, [leaves[i] for i in places], x)
    if any(eqn.params.get("name") == "_bernoulli" for eqn in all_equations(jaxpr)):
        raise ValueError(
            "The model draws a random mask, as dropout does in training mode, and apply_fn(params, "
            f"x) would keep that one mask for ever. {_ADVICE} If the mask is meant to be fixed, "
            "draw it outside apply_fn."
        )
    marked = [0 <= i - len(constants) < len(places) for i in range(len(jaxpr.invars))]
    if places and not any(propagate(jaxpr, marked)):
        raise ValueError(
            "The model's BatchNorm is in training mode, but apply_fn(params, x) cannot update its "
            f"running statistics. {_ADVICE}"
        )


def reads_running_state(model: Model, state: PyTree, x: Inputs) -> bool:
    """Whether the outputs in evaluation mode depend on state that training changes."""
    count, key = len(jax.tree.leaves(state)), jax.eval_shape(jax.random.key, 0)
    if count == 0:
        return False
    step = trace(
        lambda x, key, state: model.training_outputs(model.leaves, state, x, key)[1], x, key, state
    )
    # A leaf that training leaves alone comes out of the jaxpr as the very variable that went in.
    changed = [
        old is not new
        for old, new in zip(step.jaxpr.invars[-count:], step.jaxpr.outvars, strict=True)
    ]
    outputs = trace(lambda x, state: model.outputs(model.leaves, state, x), x, state).jaxpr
    return any(propagate(outputs, [False] * (len(outputs.invars) - count) + changed))


def with_training_statistics(apply_fn: ApplyFn, params: Params, x: Inputs) -> ApplyFn:
    """`apply_fn`, but never with a problem's first statistics, which training does not use."""
    problem = getattr(apply_fn, "__self__", None)
    if (settle := getattr(problem, "with_statistics_of", None)) and apply_fn.__name__ == "predict":
        return settle(params, x).predict

    def guarded(params: Params, x: Inputs) -> jax.Array:
        token = NEEDS_TRAINING_STATISTICS.set(True)
        try:
            return apply_fn(params, x)
        finally:
            NEEDS_TRAINING_STATISTICS.reset(token)

    return guarded


def settled_state(update: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """The running statistics that endless repeats of one training step's `update` would leave.

    A running average is s <- m s + (1 - m) b, so updates from two starts show m, and then b.
    A part of the state that is no such average takes a single update.
    """
    leaves, structure = jax.tree.flatten(state)
    places = [i for i, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.floating)]

    def step(floats: list[jax.Array]) -> list[jax.Array]:
        following = jax.tree.leaves(update(_with_leaves(state, places, floats)))
        return [following[i] for i in places]

    start, following = [leaves[i] for i in places], jax.tree.leaves(update(state))
    once = [following[i] for i in places]
    # Not a derivative, which Flax stops at its statistics.
    shifts = [1 + jnp.abs(old) + jnp.abs(new) for old, new in zip(start, once, strict=True)]
    shifted = step(jax.tree.map(jnp.add, start, shifts))
    limits = [
        old + safe_divide(new - old, 1 - (other - new) / shift)
        for old, new, other, shift in zip(start, once, shifted, shifts, strict=True)
    ]
    for place, limit, again in zip(places, limits, step(limits), strict=True):
        error = jnp.abs(again - limit)
        is_fixed = error <= epsilon(limit) ** 0.5 * jnp.max(jnp.abs(limit), initial=0)
        following[place] = jnp.where(jnp.all(is_fixed), limit, following[place])
    return jax.tree.unflatten(structure, following)


def split_nnx(
    model: "nnx.Module", call: Callable[["nnx.Module", Inputs], jax.Array] | None
) -> tuple[StatefulApplyFn, Params, PyTree]:
    """A module's function, its `nnx.Param` variables, and all its others.

    The function merges them into a fresh module in each call, and sets its mode. So the user's own
    module never changes.
    """
    from flax import nnx

    if not isinstance(model, nnx.Module):
        raise TypeError(f"from_nnx takes a flax.nnx.Module, not a {type(model).__name__}.")
    graph, (params, state) = nnx.graphdef(model), nnx.state(model, nnx.Param, ...)

    def apply_fn(
        params: Params, state: PyTree, x: Inputs, key: Key, training: bool
    ) -> tuple[jax.Array, PyTree]:
        module = nnx.merge(graph, params, state)
        if training:
            module.train()
        else:
            module.eval()
        outputs = module(x) if call is None else call(module, x)
        return outputs, nnx.state(module, nnx.Param, ...)[1]

    return apply_fn, params, state
