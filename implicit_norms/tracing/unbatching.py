"""Rewrites a program to factorise one matrix at a time.

On a CPU, jaxlib's batched LAPACK calls hand their work to the thread pool that they run in, and
wait. Once every thread is in such a call, from one program or several, they all wait for ever.
"""

import functools

import jax
from jax.extend import core

from implicit_norms.core.types import PyTree
from implicit_norms.tracing.staging import opened, trace, type_of, with_equations
from implicit_norms.tracing.summaries import inner_jaxprs, is_batched_factorisation, summarise


def _as_loop(eqn: core.JaxprEqn) -> core.JaxprEqn:
    batch = type_of(eqn.invars[0]).shape[:-2]

    @jax.jit
    def one_at_a_time(*operands: jax.Array) -> PyTree:
        flat = [x.reshape(-1, *x.shape[len(batch) :]) for x in operands]
        outputs = jax.lax.map(lambda one: eqn.primitive.bind(*one, **eqn.params), flat)
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), outputs)

    shapes = [jax.ShapeDtypeStruct(type_of(var).shape, type_of(var).dtype) for var in eqn.invars]
    (call,) = trace(one_at_a_time, *shapes).jaxpr.eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def without_batched_factorisations(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """A jaxpr that computes the same, also inside loops, branches and custom rules.

    An equation of a form that is not known here is left as it is.
    """

    @functools.cache  # a function that is called twice is still compiled once
    def program(value: core.Jaxpr | core.ClosedJaxpr) -> core.Jaxpr | core.ClosedJaxpr:
        inner, _ = opened(value)
        if not summarise(inner).batched_factorisation:
            return value
        return with_equations(value, [equation(eqn) for eqn in inner.eqns])

    def equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
        try:
            if is_batched_factorisation(eqn):
                return _as_loop(eqn)
            if not any(summarise(inner).batched_factorisation for inner in inner_jaxprs(eqn)):
                return eqn
            params = {name: parameter(value) for name, value in eqn.params.items()}
            return eqn.replace(params=params)
        except Exception:
            return eqn

    def parameter(value: object) -> object:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return program(value)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(parameter, value))
        return value

    return opened(program(jaxpr))[0]
