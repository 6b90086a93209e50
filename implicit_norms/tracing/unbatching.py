"""Rewrites a program to factorise one matrix at a time.

On a CPU, jaxlib's batched LAPACK calls hand their work to the thread pool that they run in, and
wait. Once every thread is in such a call, from one program or several, they all wait for ever.
"""

import functools
from typing import Any

import jax
from jax.extend import core

from implicit_norms.tracing.staging import is_batched_factorisation, summarise


def _as_loop(eqn: Any) -> Any:
    batch = eqn.invars[0].aval.shape[:-2]

    @jax.jit
    def one_at_a_time(*operands: jax.Array) -> Any:
        flat = [x.reshape(-1, *x.shape[len(batch) :]) for x in operands]
        outputs = jax.lax.map(lambda one: eqn.primitive.bind(*one, **eqn.params), flat)
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), outputs)

    shapes = [jax.ShapeDtypeStruct(var.aval.shape, var.aval.dtype) for var in eqn.invars]
    (call,) = jax.make_jaxpr(one_at_a_time)(*shapes).jaxpr.eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def without_batched_factorisations(jaxpr: Any) -> Any:
    """A jaxpr that computes the same, also inside loops, branches and custom rules."""

    @functools.cache  # a function that is called twice is still compiled once
    def program(jaxpr: Any) -> Any:
        if not summarise(jaxpr).batched_factorisation:
            return jaxpr
        return jaxpr.replace(eqns=[equation(eqn) for eqn in jaxpr.eqns])

    def equation(eqn: Any) -> Any:
        if is_batched_factorisation(eqn):
            return _as_loop(eqn)
        if not any(summarise(j).batched_factorisation for j in core.jaxprs_in_params(eqn.params)):
            return eqn
        return eqn.replace(params={name: parameter(value) for name, value in eqn.params.items()})

    def parameter(value: Any) -> Any:
        if isinstance(value, core.Jaxpr):
            return program(value)
        if isinstance(value, core.ClosedJaxpr):
            return core.ClosedJaxpr(program(value.jaxpr), value.consts)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(parameter, value))
        return value

    return program(jaxpr)
