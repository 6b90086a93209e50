"""The SVD of a matrix that gains a row, from the SVD that it had.

Full-matrix Adagrad and Adam add one gradient to their history in each step. Factorising that
history afresh would take a LAPACK call in every step of every run.

The new squared singular values are the roots x of 1 + Σ z² / (s² - x), with z the row in the old
basis (Gu and Eisenstat, 1994). That takes O(n²) elementwise work and matrix products, which batch
well on any device, and small singular values keep their relative accuracy.

Each root is found by bisection on the bits of a float, which as integers have the same order. So a
fixed number of halvings ends at the last place, whatever the root's size.
"""

import functools

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import epsilon, precise
from implicit_norms.core.compiler import jit
from implicit_norms.core.types import DType

# The largest entry is scaled to about this, which keeps every term below within float32's range.
_UNIT = 2.0**50


def _distinct(falling: jax.Array) -> jax.Array:
    """Ties are parted by one unit in the last place, so that a root lies between any two."""
    bits = as_ordered(falling)
    index = jnp.arange(len(bits), dtype=bits.dtype)
    return from_ordered(jax.lax.cummax(bits + index, reverse=True) - index, falling.dtype)


def _roots(poles: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Root i, just above pole i, as its nearer pole and an offset that is accurate in itself."""

    def secular(gaps: jax.Array, offsets: jax.Array) -> jax.Array:
        return 1 + jnp.sum(weights[:, None] / (gaps - offsets[None, :]), axis=0)

    above = jnp.roll(poles, 1)
    reach = ((above - poles) / 2).at[0].set(2 * jnp.sum(weights))
    # The sign halfway between two poles says which is nearer. The top root has none above it.
    from_below = (secular(poles[:, None] - poles[None, :], reach) > 0).at[0].set(True)
    origins = jnp.where(from_below, poles, above)
    gaps = poles[:, None] - origins[None, :]
    side = jnp.where(from_below, 1, -1).astype(poles.dtype)

    def halve(_: jax.Array, bracket: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        near, far = bracket
        middle = near + ((far - near) >> 1)
        passed = side * secular(gaps, side * from_ordered(middle, poles.dtype)) > 0
        return jnp.where(passed, near, middle), jnp.where(passed, middle, far)

    info = jnp.finfo(poles.dtype)
    bracket = as_ordered(jnp.full_like(poles, info.tiny)), as_ordered(reach)
    _, far = jax.lax.fori_loop(0, info.bits - 1, halve, bracket)
    return origins, side * from_ordered(far, poles.dtype)


def _sum_and_remainder(large: jax.Array, small: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded sum, and what the rounding lost."""
    total = large + small
    return total, small - (total - large)


def _turn(rotation: jax.Array, Vt: jax.Array, remainder: jax.Array) -> tuple[jax.Array, jax.Array]:
    """rotation' Vt. Most rows barely turn, so compensated sums keep rounding from adding up."""
    stays = (jnp.diag(rotation) > 0.9).astype(Vt.dtype)
    change = (rotation.T - jnp.diag(stays)) @ Vt + stays[:, None] * remainder
    Vt, remainder = _sum_and_remainder(stays[:, None] * Vt, change)
    towards_orthogonal = (jnp.eye(len(Vt), dtype=Vt.dtype) - Vt @ Vt.T) @ Vt / 2  # a Newton step
    return _sum_and_remainder(Vt, towards_orthogonal + remainder)


@jit
@precise
def svd_with_row(
    singular: jax.Array, Vt: jax.Array, remainder: jax.Array, row: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The thin SVD of diag(singular) Vt with `row` beneath it. It has no derivatives.

    `singular` is falling, and Vt is square and orthogonal. `remainder` is what rounding has left
    out of Vt, at first zero; the new one is returned last.
    """
    singular, Vt, remainder, row = jax.lax.stop_gradient((singular, Vt, remainder, row))
    z, info = Vt @ row, jnp.finfo(row.dtype)
    largest = jnp.maximum(singular[0], jnp.max(jnp.abs(z)))
    scale = from_ordered(as_ordered(largest) >> info.nmant << info.nmant, z.dtype)  # a power of 2
    # A floor far below rounding does the work of deflation, without changing any shape.
    poles, weights = (
        jnp.maximum((x / jnp.maximum(scale, info.tiny) * _UNIT) ** 2, epsilon(z) ** 4 * _UNIT**2)
        for x in (singular, z)
    )
    poles = _distinct(poles)
    origins, offsets = _roots(poles, weights)
    distances = (poles[:, None] - origins[None, :]) - offsets[None, :]
    # Löwner's formula gives the z for which these roots are exact, so the vectors are orthogonal.
    own = jnp.eye(len(z), dtype=bool)
    ratios = jnp.where(own, 1, distances / (poles[:, None] - poles[None, :]))
    exact = jnp.sqrt(jnp.prod(ratios, axis=1)) * jnp.sqrt(-jnp.diag(distances))
    vectors = jnp.where(z < 0, -exact, exact)[:, None] * (offsets[None, :] / distances)
    lengths, values = jnp.linalg.norm(vectors, axis=0), jnp.sqrt(origins + offsets)
    lengths = jnp.where(jnp.diag(vectors) < 0, -lengths, lengths)  # no axis is reversed
    rotation = vectors / lengths[None, :]
    U = jnp.vstack([jnp.sqrt(poles)[:, None] * rotation, -offsets / lengths]) / values[None, :]
    return U, values / _UNIT * scale, *_turn(rotation, Vt, remainder)


def _is_emulated(dtype: DType) -> bool:
    """Whether a TPU holds the type as a pair of floats, which has no bits to reinterpret."""
    return jnp.dtype(dtype).itemsize == 8


def _bits(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def ordered_by_arithmetic(x: jax.Array) -> jax.Array:
    """The bits that a positive float would have, for a device that cannot show them."""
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
    """The inverse of `ordered_by_arithmetic`."""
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
    """The inverse of `as_ordered`."""
    reinterpret = functools.partial(jax.lax.bitcast_convert_type, new_dtype=dtype)
    if _is_emulated(dtype):
        compute = functools.partial(float_by_arithmetic, dtype=dtype)
        return jax.lax.platform_dependent(bits, tpu=compute, default=reinterpret)
    return reinterpret(bits)
