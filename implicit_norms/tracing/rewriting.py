"""Replaces some equations of a jaxpr, at any depth."""

import functools
from collections.abc import Callable

import jax
from jax.extend import core

from implicit_norms.core.types import PyTree
from implicit_norms.tracing.staging import inner_jaxprs, opened, trace, type_of, with_equations


def replaced_by(function: Callable[..., PyTree], eqn: core.JaxprEqn) -> core.JaxprEqn:
    """An equation that calls `function` on the same inputs, for the same outputs."""
    shapes = [jax.ShapeDtypeStruct(type_of(var).shape, type_of(var).dtype) for var in eqn.invars]
    (call,) = trace(jax.jit(function), *shapes).jaxpr.eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def rewritten(
    jaxpr: core.Jaxpr,
    holds: Callable[[core.Jaxpr], bool],
    replacement: Callable[[core.JaxprEqn], core.JaxprEqn | None],
) -> core.Jaxpr:
    """With equations replaced, also inside loops, branches and custom rules.

    `holds` says whether a jaxpr has any to replace. One of an unknown form is left as it is.
    """

    @functools.cache  # a function that is called twice is still compiled once
    def program(value: core.Jaxpr | core.ClosedJaxpr) -> core.Jaxpr | core.ClosedJaxpr:
        inner, _ = opened(value)
        return with_equations(value, list(map(equation, inner.eqns))) if holds(inner) else value

    def equation(eqn: core.JaxprEqn) -> core.JaxprEqn:
        try:
            if (replaced := replacement(eqn)) is not None:
                return replaced
            if not any(map(holds, inner_jaxprs(eqn))):
                return eqn
            return eqn.replace(params={name: parameter(x) for name, x in eqn.params.items()})
        except Exception:
            return eqn

    def parameter(value: object) -> object:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return program(value)
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(parameter, value))
        return value

    return opened(program(jaxpr))[0]
