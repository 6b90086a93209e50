"""Training and evaluation modes: refusing the wrong one, and switching a Flax NNX module's."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax

from implicit_norms.core.types import Inputs, Key, ModelState, Params
from implicit_norms.models.network import ApplyFn, StatefulApplyFn, running_statistics
from implicit_norms.tracing.staging import propagate, trace
from implicit_norms.tracing.summaries import all_equations

if TYPE_CHECKING:
    from flax import nnx

_ADVICE = (
    "Use ModelProblem.from_nnx or ModelProblem.stateful, which train as the framework's own loop "
    "does, or put the model in evaluation mode."
)


def require_evaluation_mode(apply_fn: ApplyFn, params: Params, x: Inputs) -> None:
    """Refuse a model that draws dropout masks, or that ignores its running statistics."""
    leaves, structure = jax.tree.flatten(params)
    places = [i for i, statistic in enumerate(running_statistics(params)) if statistic]

    def with_statistics(statistics: list[jax.Array], x: Inputs) -> jax.Array:
        replaced = dict(zip(places, statistics, strict=True))
        mixed = [replaced.get(index, leaf) for index, leaf in enumerate(leaves)]
        return apply_fn(jax.tree.unflatten(structure, mixed), x)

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


def split_nnx(
    model: "nnx.Module", call: Callable[["nnx.Module", Inputs], jax.Array] | None
) -> tuple[StatefulApplyFn, Params, ModelState]:
    """A module's function, its `nnx.Param` variables, and all its others."""
    from flax import nnx

    if not isinstance(model, nnx.Module):
        raise TypeError(f"from_nnx takes a flax.nnx.Module, not a {type(model).__name__}.")
    graph, (params, state) = nnx.graphdef(model), nnx.state(model, nnx.Param, ...)

    def apply_fn(
        params: Params, state: ModelState, x: Inputs, key: Key, training: bool
    ) -> tuple[jax.Array, ModelState]:
        module = nnx.merge(graph, params, state)
        if training:
            module.train()
        else:
            module.eval()
        outputs = module(x) if call is None else call(module, x)
        return outputs, nnx.state(module, nnx.Param, ...)[1]

    return apply_fn, params, state
