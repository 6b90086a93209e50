"""Puts the equations of a network for images or sequences in the forms that a CPU runs quickly.

Only the rounding changes. A checkpoint knows a run by its trace, so this comes after the hash.
"""

from jax.extend import core

from implicit_norms.tracing.convolutions import is_convolution, quick_convolution
from implicit_norms.tracing.products import quick_product, sums_over_several_axes
from implicit_norms.tracing.reductions import quick_channel_sum, quick_pooling_gradient
from implicit_norms.tracing.rewriting import rewritten
from implicit_norms.tracing.staging import all_equations, type_of

_RULES = (quick_convolution, quick_pooling_gradient, quick_channel_sum, quick_product)


def _replacement(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
    if not all(type_of(atom).sharding.mesh.empty for atom in eqn.invars):
        return None
    return next(filter(None, (rule(eqn) for rule in _RULES)), None)


def _reads_images_or_sequences(jaxpr: core.Jaxpr) -> bool:
    return any(is_convolution(eqn) or sums_over_several_axes(eqn) for eqn in all_equations(jaxpr))


def tuned_for_cpu(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Any other program stays as it is, since the rules were not measured on its shapes."""
    if not _reads_images_or_sequences(jaxpr):
        return jaxpr
    return rewritten(jaxpr, lambda _: True, _replacement)
