"""Rewrites programs so that certain operations take one entry of a batch at a time.

On a CPU, jaxlib's batched LAPACK calls hand their work to the thread pool that they run in, and
wait. Once every thread is in such a call, from one program or several, they all wait for ever.

Under `vmap`, JAX's `rbg` generators draw all their numbers from the first key of the batch. A run's
data would then depend on which other runs it is batched with.
"""

import functools
from collections.abc import Callable

import jax
from jax.extend import core

from implicit_norms.core.types import PyTree
from implicit_norms.tracing.staging import (
    all_equations,
    evaluate,
    inner_jaxprs,
    is_batched_factorisation,
    opened,
    summarise,
    trace,
    type_of,
    with_equations,
)

_DRAWS = ("random_bits", "random_split", "random_fold_in")


def _replaced_by(function: Callable[..., PyTree], eqn: core.JaxprEqn) -> core.JaxprEqn:
    shapes = [jax.ShapeDtypeStruct(type_of(var).shape, type_of(var).dtype) for var in eqn.invars]
    (call,) = trace(jax.jit(function), *shapes).jaxpr.eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def _as_loop(eqn: core.JaxprEqn) -> core.JaxprEqn:
    batch = type_of(eqn.invars[0]).shape[:-2]

    def one_at_a_time(*operands: jax.Array) -> PyTree:
        flat = [x.reshape(-1, *x.shape[len(batch) :]) for x in operands]
        outputs = jax.lax.map(lambda one: eqn.primitive.bind(*one, **eqn.params), flat)
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), outputs)

    return _replaced_by(one_at_a_time, eqn)


def _rewritten(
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


def without_batched_factorisations(jaxpr: core.Jaxpr) -> core.Jaxpr:
    return _rewritten(
        jaxpr,
        lambda inner: summarise(inner).batched_factorisation,
        lambda eqn: _as_loop(eqn) if is_batched_factorisation(eqn) else None,
    )


def _draws_by_rbg(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in _DRAWS and "rbg" in str(type_of(eqn.invars[0]).dtype)


def _draw_for_each_key(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
    if not _draws_by_rbg(eqn):
        return None
    draw = jax.custom_batching.sequential_vmap(lambda *x: eqn.primitive.bind(*x, **eqn.params))
    return _replaced_by(lambda *operands: draw(*operands), eqn)


def has_rbg_draws(jaxpr: core.Jaxpr) -> bool:
    return any(map(_draws_by_rbg, all_equations(jaxpr)))


def drawing_like_a_loop(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The same function, which under `vmap` draws for each key what a loop would."""

    def rewritten(*args: PyTree) -> PyTree:
        jaxpr, constants, shapes = trace(function, *args)
        jaxpr = _rewritten(jaxpr, has_rbg_draws, _draw_for_each_key)
        outputs = evaluate(jaxpr, *constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return rewritten
