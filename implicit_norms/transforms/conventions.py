"""The Optax optimizers that need more of a training loop than a gradient.

Optax has no way for an optimizer to say so, but each of these has a state of its own type, which
shows through any chain or wrapper.

| Optimizer | Its loop |
|---|---|
| `lookahead` | carries fast and slow weights, differentiates at the fast and scores the slow |
| `schedule_free` | scores an average of the iterates, not the point that it trains |
| `dpsgd` | gives it a gradient for each example |
| `sam` | gives it `grad_fn`, and no other extra argument |
| `sophia` | gives it `obj_fn` |
| `monitor` | makes room in its state for the measurements that the first step adds |

`optax_factories` has the names of Optax's optimizers, which estimators and configs both take.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
import optax
from optax.contrib import ScheduleFreeState

from implicit_norms.core.checks import require
from implicit_norms.core.flatten import cast_like
from implicit_norms.core.types import Flag, Params, PyTree
from implicit_norms.losses.base import Objective
from implicit_norms.transforms.base import is_hidden
from implicit_norms.transforms.switching import SwitchState

_State = TypeVar("_State")


def _parts(state: PyTree, kind: type[_State]) -> list[_State]:
    """The states of this type, however deep in chains and wrappers."""
    nodes = jax.tree.leaves(state, lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def _averages(state: PyTree) -> Iterator[tuple[ScheduleFreeState, Flag]]:
    """Each schedule-free state, and whether its optimizer is the one that is training."""
    kinds = (ScheduleFreeState, SwitchState)
    for node in jax.tree.leaves(state, lambda node: isinstance(node, kinds)):
        if isinstance(node, ScheduleFreeState):
            yield node, True
        elif isinstance(node, SwitchState):
            # Its count starts at 1, and moves only in its own phase.
            for average, is_active in _averages(node.first):
                yield average, is_active & (average.step_count - 1 == node.step)
            for average, is_active in _averages(node.second):
                yield average, is_active & (average.step_count > 1)


def needs_each_example(state: PyTree) -> bool:
    return bool(_parts(state, optax.contrib.DifferentiallyPrivateAggregateState))


def scores_other_weights(state: PyTree) -> bool:
    return bool(list(_averages(state)) or _parts(state, optax.LookaheadState))


def has_monitor(state: PyTree) -> bool:
    return bool(_parts(state, optax.MonitorState))


def with_blank_measurements(state: PyTree, later: PyTree) -> PyTree:
    """`state` with zeros for the measurements of a later one, whose leaves are shapes."""

    def is_monitor(node: object) -> bool:
        return isinstance(node, optax.MonitorState)

    def filled(node: PyTree, like: PyTree) -> PyTree:
        if not is_monitor(node):
            return node
        return node._replace(measurements=optax.tree.zeros_like(like.measurements))

    return jax.tree.map(filled, state, later, is_leaf=is_monitor)


def carried(state: PyTree, params: Params) -> PyTree:
    """What the optimizer takes and updates as its parameters.

    That is `params` itself or, for `optax.lookahead`, a pair of fast and slow copies.
    """
    is_lookahead = _parts(state, optax.LookaheadState)
    return optax.LookaheadParams.init_synced(params) if is_lookahead else params


def training_point(variables: PyTree) -> Params:
    """The parameters at which the gradient is taken."""
    return variables.fast if isinstance(variables, optax.LookaheadParams) else variables


def evaluation_point(state: PyTree, variables: PyTree) -> Params:
    """The parameters that Optax says to score and to keep."""
    params = variables.slow if isinstance(variables, optax.LookaheadParams) else variables
    for average, is_active in _averages(state):
        averaged = _averaged(average, params)
        params = averaged if is_active is True else optax.tree.where(is_active, averaged, params)
    return params


def _averaged(state: ScheduleFreeState, params: Params) -> Params:
    """The schedule-free average, for the leaves that this state trains."""

    def leaf(z: jax.Array | optax.MaskedNode, point: Params) -> Params:
        if is_hidden(z):  # another part of a partition trains it
            return point
        require(
            getattr(point, "shape", None) == z.shape,
            "A wrapper lays the schedule-free optimizer's state out unlike the parameters. Pass "
            "evaluate=, a function of (opt_state, params) that gives the parameters to score.",
        )
        return optax.contrib.schedule_free_eval_params(state._replace(z=z), point)

    return cast_like(jax.tree.map(leaf, state.z, params, is_leaf=is_hidden), params)


def extra_arguments(
    state: PyTree, value: jax.Array, grad: Params, objective: Objective
) -> dict[str, PyTree]:
    """The keywords to pass to `update`, for the optimizer that has this state."""
    if _parts(state, optax.contrib.SAMState):
        return {"grad_fn": lambda params, _: jax.grad(objective)(params)}
    extra = {"value": value, "grad": grad, "value_fn": objective}
    if _parts(state, optax.contrib.SophiaState) or _parts(state, optax.contrib.HutchinsonState):
        extra["obj_fn"] = objective
    return extra


# The first needs a gradient for each example, and the second another optimizer.
_UNUSABLE = ("dpsgd", "schedule_free")


@functools.cache
def optax_factories() -> dict[str, Callable[..., optax.GradientTransformation]]:
    """Returns the functions of `optax` and `optax.contrib` that make a whole optimizer."""
    return {
        name: function
        for module in (optax.contrib, optax)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if not name.startswith(("_", "scale_by_")) and name not in _UNUSABLE
        if any("learning_rate" in argument for argument in inspect.signature(function).parameters)
    }
