"""The gradient of a dense layer over sequences, in the form that a CPU runs quickly.

It sums over two axes, the sequences and their tokens. To merge them, XLA first transposes an
operand, and computes it again on the way. Over one axis it multiplies the operands as they lie.
"""

import functools

import jax
from jax.extend import core

from implicit_norms.tracing.rewriting import replaced_by


def sums_over_several_axes(eqn: core.JaxprEqn) -> bool:
    """Whether it is an unbatched product, whose summed axes are neighbours in each operand."""
    if eqn.primitive.name != "dot_general":
        return False
    summed, (batch, _) = eqn.params["dimension_numbers"]
    if batch or len(summed[0]) < 2:
        return False
    return all(tuple(axes) == tuple(range(axes[0], axes[-1] + 1)) for axes in summed)


def _over_one_axis(eqn: core.JaxprEqn, *operands: jax.Array) -> jax.Array:
    summed, batch = eqn.params["dimension_numbers"]
    pairs = zip(operands, summed, strict=True)
    merged = [jax.lax.collapse(operand, axes[0], axes[-1] + 1) for operand, axes in pairs]
    numbers = (tuple((axes[0],) for axes in summed), batch)
    return eqn.primitive.bind(*merged, **{**eqn.params, "dimension_numbers": numbers})


def quick_product(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
    if not sums_over_several_axes(eqn):
        return None
    return replaced_by(functools.partial(_over_one_axis, eqn), eqn)
