"""Rewrites programs so that certain operations take one entry of a batch at a time.

On a CPU, jaxlib's batched LAPACK calls hand their work to the thread pool that they run in, and
wait. Once every thread is in such a call, from one program or several, they all wait for ever.

Under `vmap`, JAX's `rbg` generators draw all their numbers from the first key of the batch. A run's
data would then depend on which other runs it is batched with.
"""

from collections.abc import Callable

import jax
from jax.extend import core

from implicit_norms.core.types import PyTree
from implicit_norms.tracing.rewriting import replaced_by, rewritten
from implicit_norms.tracing.staging import (
    all_equations,
    evaluate,
    is_batched_factorisation,
    summarise,
    trace,
    type_of,
)

_DRAWS = ("random_bits", "random_split", "random_fold_in")


def _as_loop(eqn: core.JaxprEqn) -> core.JaxprEqn:
    batch = type_of(eqn.invars[0]).shape[:-2]

    def one_at_a_time(*operands: jax.Array) -> PyTree:
        flat = [x.reshape(-1, *x.shape[len(batch) :]) for x in operands]
        outputs = jax.lax.map(lambda one: eqn.primitive.bind(*one, **eqn.params), flat)
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), outputs)

    return replaced_by(one_at_a_time, eqn)


def without_batched_factorisations(jaxpr: core.Jaxpr) -> core.Jaxpr:
    return rewritten(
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
    return replaced_by(lambda *operands: draw(*operands), eqn)


def has_rbg_draws(jaxpr: core.Jaxpr) -> bool:
    return any(map(_draws_by_rbg, all_equations(jaxpr)))


def drawing_like_a_loop(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """The same function, which under `vmap` draws for each key what a loop would."""

    def like_a_loop(*args: PyTree) -> PyTree:
        jaxpr, constants, shapes = trace(function, *args)
        jaxpr = rewritten(jaxpr, has_rbg_draws, _draw_for_each_key)
        outputs = evaluate(jaxpr, *constants, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return like_a_loop
