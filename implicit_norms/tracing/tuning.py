"""Puts a convolutional network's equations in the forms that a CPU runs quickly.

Only the rounding changes. A checkpoint knows a run by its trace, so this comes after the hash.
"""

from jax.extend import core

from implicit_norms.tracing.convolutions import has_convolutions, quick_convolution
from implicit_norms.tracing.reductions import quick_channel_sum, quick_pooling_gradient
from implicit_norms.tracing.rewriting import rewritten
from implicit_norms.tracing.staging import type_of

_RULES = [quick_convolution, quick_pooling_gradient, quick_channel_sum]


def _replacement(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
    if not all(type_of(atom).sharding.mesh.empty for atom in eqn.invars):
        return None
    return next(filter(None, (rule(eqn) for rule in _RULES)), None)


def tuned_for_cpu(jaxpr: core.Jaxpr) -> core.Jaxpr:
    return rewritten(jaxpr, lambda _: True, _replacement) if has_convolutions(jaxpr) else jaxpr
