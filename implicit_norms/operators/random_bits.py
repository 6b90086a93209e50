"""Large random draws on a CPU, bit for bit as JAX makes them, in one pass.

There JAX runs the Threefry cipher as a loop of five passes over memory, which compiles quickly.
A sweep draws anew for every seed, so for a large draw one fused pass is worth its compilation.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_FUSED_SIZES = range(2**11, 2**32)
# Threefry-2x32 with 20 rounds: Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS, _PARITY = (13, 15, 26, 6, 17, 29, 16, 24), 0x1BD11BDA


def _bits(key: Any, counters: Any, width: int) -> Any:
    """One word of `width` bits for each counter, in NumPy or JAX. `key` has shape (..., 2)."""
    words = [key[..., :1], key[..., 1:], key[..., :1] ^ key[..., 1:] ^ _PARITY]
    left, right = words[0], words[1] + counters
    for turn in range(20):
        left, shift = left + right, _ROTATIONS[turn % 8]
        right = left ^ (right << shift | right >> 32 - shift)
        if turn % 4 == 3:
            injection = turn // 4 + 1
            left = left + words[injection % 3]
            right = right + (words[(injection + 1) % 3] + injection)
    if width == 64:
        return left.astype(np.uint64) << 32 | right.astype(np.uint64)
    return (left ^ right).astype(f"uint{width}")


@functools.cache
def _is_jax_stream(width: int, partitionable: bool) -> bool:
    """JAX's stream depends on a setting, and may change in a release."""
    with jax.ensure_compile_time_eval():
        key = np.array([2**31 + 5, 7], np.uint32)
        typed = jax.random.wrap_key_data(jnp.asarray(key), impl="threefry2x32")
        theirs = np.asarray(jax.random.bits(typed, (2, 3), f"uint{width}"))
    return np.array_equal(theirs.ravel(), _bits(key, np.arange(6, dtype=np.uint32), width))


def _fused(eqn: Any) -> Any:
    if eqn.primitive.name == "jit":
        closed = eqn.params["jaxpr"]
        if (inner := with_fused_draws(closed.jaxpr)) is closed.jaxpr:
            return eqn
        return eqn.replace(params={**eqn.params, "jaxpr": closed.replace(jaxpr=inner)})
    if eqn.primitive.name != "random_bits":
        return eqn
    keys, drawn = eqn.invars[0].aval, eqn.outvars[0].aval
    width, count = 8 * drawn.dtype.itemsize, math.prod(drawn.shape[keys.ndim :])
    wanted = str(keys.dtype) == "key<fry>" and drawn.size in _FUSED_SIZES
    if not (wanted and _is_jax_stream(width, jax.threefry_partitionable.value)):
        return eqn

    @jax.jit
    def draw(keys: jax.Array) -> jax.Array:
        words = jax.random.key_data(keys)
        # A branch that is always taken keeps XLA from repeating the cipher in each of its readers.
        return jax.lax.cond(
            words.ravel()[0] | 1 > 0,
            lambda: _bits(words, jnp.arange(count, dtype=jnp.uint32), width).reshape(drawn.shape),
            lambda: jnp.zeros(drawn.shape, drawn.dtype),
        )

    (call,) = jax.make_jaxpr(draw)(jax.ShapeDtypeStruct(keys.shape, keys.dtype)).jaxpr.eqns
    return call.replace(invars=eqn.invars, outvars=eqn.outvars)


def with_fused_draws(jaxpr: Any) -> Any:
    """A jaxpr that computes the same. Draws inside loops and branches are left as they are."""
    eqns = [_fused(eqn) for eqn in jaxpr.eqns]
    unchanged = all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True))
    return jaxpr if unchanged else jaxpr.replace(eqns=eqns)
