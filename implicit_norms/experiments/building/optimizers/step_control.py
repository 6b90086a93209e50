"""Wrappers that let the training loss decide how far an optimizer steps."""

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import any_lane, safe_divide
from implicit_norms.core.types import OptState, Params, PyTree, ScalarOrSchedule, Updates
from implicit_norms.transforms.base import Step
from implicit_norms.transforms.preconditioned import armijo_pgd


def with_line_search(
    descent: optax.GradientTransformation, largest: ScalarOrSchedule
) -> optax.GradientTransformation:
    """Returns `descent` with each step multiplied by what `armijo_pgd(largest)` would accept."""
    search = armijo_pgd(largest)

    def init(params: Params) -> OptState:
        return descent.init(params), search.init(jnp.zeros(1, optax.tree.dtype(params, "highest")))

    def update(updates: Updates, state: OptState, params: Params = None, **extra: PyTree) -> Step:
        direction, inner = descent.update(updates, state[0], params)
        # Along this line the loss falls at `slope`, so GD's step of size η is η times `direction`.
        slope = jnp.sqrt(jnp.maximum(-jnp.asarray(optax.tree.vdot(updates, direction)), 0))[None]

        def moved(along: jax.Array) -> Updates:
            return optax.tree.scale(safe_divide(along, slope)[0], direction)

        def loss(along: jax.Array) -> jax.Array:
            return extra["value_fn"](optax.tree.add(params, moved(along)))

        along, searched = search.update(
            -slope, state[1], jnp.zeros_like(slope), value=extra["value"], value_fn=loss
        )
        return moved(jnp.asarray(along)), (inner, searched)

    return optax.GradientTransformationExtraArgs(init, update)


def stopped_at(
    optimizer: optax.GradientTransformation, loss: float
) -> optax.GradientTransformation:
    """Returns `optimizer`, which stays at the first point whose training loss is at most `loss`."""
    inner = optax.with_extra_args_support(optimizer)

    def init(params: Params) -> OptState:
        return jnp.bool_(True), inner.init(params)

    def update(updates: Updates, state: OptState, params: Params = None, **extra: PyTree) -> Step:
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
