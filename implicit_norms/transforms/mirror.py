"""Mirror descent: gradient descent on the dual point z = ∇ψ(w).

The state carries z, since w can underflow to a value from which z cannot be recovered. But Optax
lets other links move the parameters too. So each step compares them with the image of z, entry by
entry, and starts afresh from those that differ by more than rounding.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import epsilon
from implicit_norms.core.flatten import widen
from implicit_norms.core.types import Params, ScalarOrSchedule
from implicit_norms.geometry.potentials import Potential
from implicit_norms.geometry.preconditioners import Scalar
from implicit_norms.linalg.leaves import largest_entry
from implicit_norms.transforms import base
from implicit_norms.transforms.base import Step, Transformation
from implicit_norms.transforms.preconditioned import usable_gradient


class MirrorState(NamedTuple):
    """z = ∇ψ(w), and the parameters before the last step, whose size bounds its rounding."""

    step: jax.Array
    dual: Params
    previous: Params


def mirror_descent(
    learning_rate: ScalarOrSchedule, potential: Potential, *, normalize: bool = False
) -> Transformation:
    """Mirror descent: ∇ψ(w) <- ∇ψ(w) - η g, for a potential ψ from `inorm.potentials`.

    On the squared loss it ends at `min_norm_solution(X, y, norm=potential, w0=w0)`, with batches
    too. The state holds ∇ψ(w), so a weight that underflows can return. Where something else has
    moved the parameters, such as a projection or weight decay, it goes on from where they are.
    `update` needs the parameters.

    Args:
        learning_rate: η, a scalar or a schedule.
        potential: ψ.
        normalize: scale g to Euclidean length 1. On the logistic or exponential loss, plain steps
            shrink with the loss. Normalised steps do not, and `train` and `sweep` keep them from
            underflowing.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters.

    Reference: Gunasekar et al. (2018), Characterizing Implicit Bias in Terms of Optimization
    Geometry.

    >>> import math, jax.numpy as jnp, implicit_norms as inorm
    >>> optimizer, w = inorm.mirror_descent(math.log(2), inorm.potentials.entropy()), jnp.ones(2)
    >>> (w + optimizer.update(jnp.array([1.0, -1.0]), optimizer.init(w), w)[0]).round(4).tolist()
    [0.5, 2.0]
    """
    base.check_rate(learning_rate)
    if not isinstance(potential, Potential):
        raise TypeError(
            "potential must come from inorm.potentials, such as inorm.potentials.power(1.5), not "
            f"a {type(potential).__name__}. For a norm, use inorm.steepest_descent."
        )

    def init(params: Params) -> MirrorState:
        jax.tree.map(potential.check_start, params)
        return MirrorState(
            jnp.zeros((), jnp.int32), jax.tree.map(potential.to_dual, params), params
        )

    def current(z: jax.Array, previous: jax.Array, stored: jax.Array) -> jax.Array:
        """z, unless the parameters differ from its image by more than their own rounding."""
        w, expected = widen(stored), potential.to_primal(z)
        rounding = max(epsilon(stored), epsilon(w)) if _is_float(stored) else epsilon(w)
        moved = jnp.abs(w - expected) > 4 * rounding * (jnp.abs(expected) + jnp.abs(previous))
        return jnp.where(moved, potential.to_dual(jnp.where(moved, w, 1)), z)

    def update(updates: Params, state: MirrorState, params: Params, **extra: Any) -> Step:
        base.require_params(params, "mirror_descent")
        wide = widen(params)
        if normalize:
            updates = Scalar(1.0).steepest_direction(usable_gradient(updates, wide, extra)[0])
        elif "value" in extra and base.log_objective(extra, params) is not None:
            updates = _unless_capped(updates, extra["value"])

        def advance(z: jax.Array, previous: jax.Array, w: jax.Array, g: jax.Array) -> jax.Array:
            rate = base.rate_at(learning_rate, state.step, z.dtype)
            return current(z, previous, w) - rate * g.astype(z.dtype)

        dual = jax.tree.map(advance, state.dual, state.previous, params, updates)
        step = optax.tree.sub(jax.tree.map(potential.to_primal, dual), wide)
        return step, MirrorState(optax.safe_increment(state.step), dual, wide)

    return base.transformation(init, update, widen_params=False)


def _unless_capped(gradient: Params, loss: jax.Array) -> Params:
    """NaN for a run that has blown up.

    `train` caps the length of a huge exponential loss's gradient. Plain steps need the true length,
    and capped ones can land on some separator, where the loss is 0 and the run looks sound.
    """
    ceiling = float(jnp.finfo(loss.dtype).max) ** 0.4
    capped = (loss > ceiling) & (largest_entry(gradient) > ceiling**0.5)  # unless it was clipped
    return jax.tree.map(lambda g: jnp.where(capped, jnp.nan, g), gradient)


def _is_float(leaf: jax.Array) -> bool:
    return jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
