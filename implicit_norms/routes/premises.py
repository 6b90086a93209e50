"""Decompositions and premises under `jit`, `vmap` and `grad`.

A decomposition has no usable derivative, and a premise such as "the span holds the rows" is broken
by almost any change. But most derivatives, such as the one in the step size, pass through neither.
So a route holds both constant, and adds one more premise: that nothing they read is differentiated.
Where it fails, the run takes the plain loop, as it does for data that fail any other premise.

That cannot be settled while tracing, since `grad` may be applied later, to a jitted function. So it
is a flag in the program, which differentiation itself sets.
"""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import any_lane
from implicit_norms.core.checks import is_concrete
from implicit_norms.core.compiler import jit
from implicit_norms.core.types import Flag, PyTree
from implicit_norms.tracing.functions import Staged


def traced_floats(tree: PyTree) -> list[jax.Array]:
    """The leaves in which a derivative could be taken."""
    traced = [leaf for leaf in jax.tree.leaves(tree) if not is_concrete(leaf)]
    return [leaf for leaf in traced if jnp.issubdtype(leaf.dtype, jnp.floating)]


@jax.custom_jvp
def _is_constant(array: jax.Array) -> jax.Array:
    return jnp.bool_(True)


@_is_constant.defjvp
def _is_differentiated(primals: PyTree, tangents: PyTree) -> PyTree:
    """JAX calls this only for an array that has a tangent, at whichever order of derivative."""
    return jnp.bool_(False), np.zeros((), jax.dtypes.float0)


def keeping_rules(function: Callable[[], PyTree], anchor: jax.Array) -> PyTree:
    """`function()`, whose custom derivatives also hold in a second derivative of a user's scan.

    JAX 0.10 drops them there, from whatever changes along the scan. But it does not look inside a
    branch whose condition changes too. So `anchor` must depend on all that the function reads.
    """
    return jax.lax.cond(any_lane(jnp.isnan(anchor.ravel()[:1]).any()), function, function)


def is_constant(tree: PyTree) -> Flag:
    """Whether no derivative is taken in any leaf. It is traced unless the leaves are concrete."""
    flags = [keeping_rules(functools.partial(_is_constant, x), x) for x in traced_floats(tree)]
    return functools.reduce(operator.and_, flags, True)


@jit
def evaluated(staged: Staged) -> PyTree:
    """A function of no arguments, as one program that is compiled once for any constants."""
    return staged()


def held_constant(function: Callable[[], tuple[PyTree, Flag]]) -> tuple[PyTree, Flag]:
    """A result with no derivatives, and whether it holds and none is asked for.

    `function` returns the result and whether it holds. If all that it reads is concrete, it runs
    now, so that a compiled caller does not repeat it, and the flag is a bool.
    """

    def sound() -> tuple[PyTree, Flag]:
        # A branch that is not taken sends back zeros, which must meet no NaN.
        result, holds = function()
        return jax.tree.map(lambda x: jnp.where(holds, x, 0), result), holds

    staged = Staged(sound)
    if is_concrete(staged):
        with jax.core.eval_context():
            result, holds = evaluated(staged)
        # The compiler would multiply constant matrices itself, and very slowly.
        return jax.lax.optimization_barrier(result), bool(holds)
    # One at a time, since batched factorisations can deadlock on a CPU.
    result, holds = jax.custom_batching.sequential_vmap(evaluated)(jax.lax.stop_gradient(staged))
    return result, holds & is_constant(staged)
