"""What all transformations share: their contract, and how they describe themselves to sweeps.

`transformation` wraps an `init` and an `update` so that each can assume real arrays of at least
float32, while the caller gets back the types that it gave.

It can also attach a description. `Covariant` says that a method takes the same steps in the n
coordinates of the data's span as in all d, and how to build it there. A sweep uses that as a
shortcut. Chaining or wrapping drops the description, so nothing is claimed of a changed method.

Methods that need the loss itself get it as Optax's line searches do, from `value_fn=`. `objective`
turns that into a function of the parameters alone, also inside `optax.partition`.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeAlias

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.checks import require_finite, require_nonnegative
from implicit_norms.core.flatten import cast_like, widen
from implicit_norms.core.types import DType, Params, PyTree, ScalarOrSchedule
from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.geometry.sets import Ball, Span
from implicit_norms.linalg.leaves import require_real
from implicit_norms.losses.base import Objective

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
Optimizer: TypeAlias = optax.GradientTransformation | optax.MultiSteps
Step: TypeAlias = tuple[Params, PyTree]

_P = ParamSpec("_P")
# Optax's own extra arguments, which describe the loss and are not for it.
_ABOUT_THE_LOSS = ("value", "grad", "value_fn", "grad_fn")


@dataclasses.dataclass(frozen=True)
class Covariant:
    """A method that takes the same steps in any P⁻¹-orthonormal basis of span(P X').

    Attributes:
        whitened: builds the method in such a basis, where P is the identity, given its ball there.
        linear: whether each step is the same linear map of its gradients.
        curvature: whether it reshapes gradients by a matrix of its own.
        coordinates: the span that it works in, if one was given.
        span, ball: the sets that it projects onto after each step.
        unprojected: the method without its span, if that is its only set.
    """

    preconditioner: Preconditioner
    whitened: Callable[[Ball | None], Transformation]
    linear: bool = False
    curvature: bool = False
    coordinates: Span | None = None
    span: Span | None = None
    ball: Ball | None = None
    unprojected: Transformation | None = None


@dataclasses.dataclass(frozen=True)
class InSpan:
    """Any other optimizer, followed by a projection onto a span.

    Nothing is known of the optimizer itself, so a sweep must prove what it needs from its trace.
    """

    unprojected: Transformation
    span: Span


class Described(optax.GradientTransformationExtraArgs):
    """Optax's tuple with a description. Rebuilding the tuple drops it, which is always safe."""

    description: Covariant | InSpan | None = None


def description_of(optimizer: Optimizer) -> Covariant | InSpan | None:
    return optimizer.description if isinstance(optimizer, Described) else None


def transformation(
    init: Callable[[Params], PyTree],
    update: Callable[..., Step],
    description: Covariant | InSpan | None = None,
    *,
    widen_params: bool = True,
) -> Transformation:
    """Compute in at least float32, keep the types of updates and state, and alias nothing.

    Args:
        init, update: as in Optax. `update` always gets `params`, which may be None, and the extras.
        description: what a sweep may assume of the method.
        widen_params: false if `update` must see the type that the parameters are stored in, to
            allow for its rounding.
    """

    def checked_init(params: Params) -> PyTree:
        require_real(params)
        # State that shares a buffer with the parameters cannot be donated beside them.
        return jax.tree.map(_copy, init(widen(params)))

    def checked_update(updates: Params, state: PyTree, params: Params = None, **extra: Any) -> Step:
        require_real((updates, params))
        params = widen(params) if widen_params else params
        new_updates, new_state = update(widen(updates), state, params, **extra)
        return cast_like(new_updates, updates), cast_like(new_state, state)

    result = Described(checked_init, checked_update)
    result.description = description
    return result


def is_placeholder(params: Params) -> bool:
    """`optax.tree.map_params` calls `init` on a pytree with no leaves, which nothing can fit."""
    return not jax.tree.leaves(params)


def injectable(factory: Callable[_P, Transformation]) -> Callable[_P, Transformation]:
    """Let `optax.inject_hyperparams` call a factory of `*sets`: it passes them as `sets=`."""
    signature = inspect.signature(factory)

    @functools.wraps(factory)
    def build(*args: _P.args, **kwargs: _P.kwargs) -> Transformation:
        if "sets" not in kwargs:
            return factory(*args, **kwargs)
        sets = kwargs.pop("sets")
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments["sets"] += tuple(sets) if isinstance(sets, list | tuple) else (sets,)
        return factory(*bound.args, **bound.kwargs)

    return build


def _copy(leaf: object) -> object:
    return jnp.array(leaf, leaf.dtype) if isinstance(leaf, jax.Array) else leaf


def as_transformation(optimizer: Optimizer, name: str = "optimizer") -> Transformation:
    """Any Optax optimizer as one whose `update` accepts extra arguments."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        hint = " Call it first, as in optax.adam(1e-3)." if callable(optimizer) else ""
        raise TypeError(
            f"{name} must be an Optax gradient transformation, not a "
            f"{type(optimizer).__name__}.{hint}"
        )
    if isinstance(optimizer, optax.MultiSteps):
        return Transformation(optimizer.init, optimizer.update)  # keeps its extra arguments
    return optax.with_extra_args_support(optimizer)


def check_rate(learning_rate: ScalarOrSchedule, name: str = "learning_rate") -> None:
    """Refuse a step size that is not one finite number of zero or more. A schedule passes."""
    if callable(learning_rate):
        return
    if isinstance(learning_rate, list | tuple) or jnp.ndim(learning_rate):
        raise ValueError(f"{name} must be a scalar or a schedule. For several, use vmap or sweep.")
    require_finite(learning_rate, name)
    require_nonnegative(learning_rate, name)


def rate_at(learning_rate: ScalarOrSchedule, count: jax.Array, dtype: DType) -> jax.Array:
    """The step size after `count` updates, from a number or a schedule."""
    return jnp.asarray(learning_rate(count) if callable(learning_rate) else learning_rate, dtype)


def require_params(params: Params | None, name: str) -> None:
    if params is None:
        raise ValueError(f"{name} needs the parameters: call update(grads, state, params).")


def is_hidden(node: Params) -> bool:
    """Whether `optax.masked` or `optax.partition` has taken a leaf away here."""
    return isinstance(node, optax.MaskedNode)


def is_a_part(params: Params) -> bool:
    return any(map(is_hidden, jax.tree.leaves(params, is_leaf=is_hidden)))


def _completed(part: Params, whole: Params | None) -> Params:
    """`part`, with its hidden leaves taken from `whole`."""
    if whole is None:
        return part
    return jax.tree.map(lambda a, b: b if is_hidden(a) else a, part, whole, is_leaf=is_hidden)


def _whole_params(value_fn: Any, params: Params) -> Params | None:
    """All the parameters, if `params` is a part and `value_fn` knows them, as `train`'s does."""
    return getattr(value_fn, "params", None) if is_a_part(params) else None


def objective(
    extra: dict[str, Any], name: str, params: Params = None
) -> Callable[[Params], jax.Array]:
    """The loss as a function of `params`, with the extra arguments that it takes.

    A keyword of `update` reaches `value_fn` if that names it, or takes any. `name` is the
    optimizer's, for errors. Optimizers in estimators that release 0.1 stored pass no `params`.
    """
    if "value_fn" not in extra:
        raise ValueError(
            f"{name} needs the loss: call update(grads, state, params, value_fn=loss_function)."
        )
    value_fn = extra["value_fn"]
    parameters = list(inspect.signature(value_fn).parameters.values())
    names = [parameter.name for parameter in parameters[1:]]
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        names += [key for key in extra if key not in (*_ABOUT_THE_LOSS, parameters[0].name)]
    arguments = {key: extra[key] for key in names if key in extra}
    whole = _whole_params(value_fn, params)

    def loss(point: Params) -> jax.Array:
        return value_fn(_completed(point, whole), **arguments)

    if whole is None and params is not None:
        require_accepts_part(
            loss,
            params,
            f"Inside optax.partition or optax.masked, {name} sees only its own leaves, but "
            "value_fn needs the others too. Use inorm.train, or pass a value_fn that puts their "
            "present values in place of each optax.MaskedNode.",
        )
    return loss


def require_accepts_part(function: Callable[[Params], object], params: Params, why: str) -> None:
    """Say `why` in place of the error of a user's function that meets hidden leaves."""
    if is_a_part(params):
        try:
            jax.eval_shape(function, params)
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise ValueError(why) from error


def log_objective(
    extra: dict[str, Any], params: Params | None = ()
) -> Callable[[Params], jax.Array] | None:
    """The logarithm of the loss, if it has an exponential tail and `value_fn` offers it."""
    value_fn = extra.get("value_fn")
    if params is None or not (isinstance(value_fn, Objective) and value_fn.has_exponential_tail):
        return None
    whole = _whole_params(value_fn, params)
    return lambda point: value_fn.log_value(_completed(point, whole))
