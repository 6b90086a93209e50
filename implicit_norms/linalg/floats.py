"""Positive floats as integers in the same order, for bisections that end at the last place."""

import functools

import jax
import jax.numpy as jnp

from implicit_norms.core.types import DType


def _is_emulated(dtype: DType) -> bool:
    """Whether a TPU holds the type as a pair of floats, which has no bits to reinterpret."""
    return jnp.dtype(dtype).itemsize == 8


def _bits(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def ordered_by_arithmetic(x: jax.Array) -> jax.Array:
    info, integer = jnp.finfo(x.dtype), jnp.dtype(f"int{8 * x.dtype.itemsize}")
    exponent = jnp.floor(jnp.log2(x))
    fraction = x / _power_of_two(exponent.astype(integer), x.dtype)
    # The logarithm may round across a power of two.
    exponent += jnp.where(fraction < 1, -1, jnp.where(fraction >= 2, 1, 0))
    fraction *= jnp.where(fraction < 1, 2, jnp.where(fraction >= 2, 0.5, 1))
    digits = ((fraction - 1) * 2.0**info.nmant).astype(integer)
    return jnp.where(
        x > 0, ((exponent.astype(integer) + info.maxexp - 1) << info.nmant) + digits, 0
    )


def float_by_arithmetic(bits: jax.Array, dtype: DType) -> jax.Array:
    info = jnp.finfo(dtype)
    fraction = 1 + (bits & (2**info.nmant - 1)).astype(dtype) * 2.0**-info.nmant
    power = _power_of_two((bits >> info.nmant) - (info.maxexp - 1), dtype)
    return jnp.where(bits > 0, fraction * power, 0)


def _power_of_two(exponent: jax.Array, dtype: DType) -> jax.Array:
    """Exactly, by squaring: `exp2` and `pow` may round."""
    result, base = jnp.ones_like(exponent, dtype), jnp.where(exponent < 0, 0.5, 2).astype(dtype)
    for place in range(jnp.finfo(dtype).nexp - 1):
        result *= jnp.where((jnp.abs(exponent) >> place) & 1 == 1, base, 1)
        base *= base
    return result


def as_ordered(x: jax.Array) -> jax.Array:
    """Positive floats have the order of their bits, and neighbours differ by one."""
    if _is_emulated(x.dtype):
        return jax.lax.platform_dependent(x, tpu=ordered_by_arithmetic, default=_bits)
    return _bits(x)


def from_ordered(bits: jax.Array, dtype: DType) -> jax.Array:
    reinterpret = functools.partial(jax.lax.bitcast_convert_type, new_dtype=dtype)
    if _is_emulated(dtype):
        compute = functools.partial(float_by_arithmetic, dtype=dtype)
        return jax.lax.platform_dependent(bits, tpu=compute, default=reinterpret)
    return reinterpret(bits)
