"""Quicker forms, on a CPU, of the reductions that stand between a network's convolutions.

Once the convolutions are quick, these take most of a step: the gradient of pooling by the maximum,
and the sums for each channel in batch normalisation and in the gradient of a bias.
"""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from implicit_norms.tracing.rewriting import replaced_by
from implicit_norms.tracing.staging import type_of

# Each place in a window is compiled separately.
_LARGEST_WINDOW = 9
_FEWEST_SUMMED_ROWS = 256
_FUSED_TERMS = 4


def _pooling_gradient(eqn: core.JaxprEqn, slopes: jax.Array, images: jax.Array) -> jax.Array:
    window, select = eqn.params["window_dimensions"], eqn.params["select_prim"]
    # Padded, and cropped to whole windows.
    sizes = zip(eqn.params["padding"], slopes.shape, window, images.shape, strict=True)
    margins = [(low, count * width - size - low, 0) for (low, _), count, width, size in sizes]
    never = np.array(-np.inf if select is jax.lax.ge_p else np.inf, images.dtype)
    padded = jax.lax.pad(images, never, margins)
    # Each axis becomes two: which window, and where in it.
    tiles = padded.reshape([n for pair in zip(slopes.shape, window, strict=True) for n in pair])
    entries = [
        tiles[tuple(part for i in place for part in (slice(None), slice(i, i + 1)))]
        for place in itertools.product(*map(range, window))
    ]
    # In XLA's order, so that the same entry wins a tie.
    best, winner = entries[0], jnp.zeros(entries[0].shape, jnp.int32)
    for index, entry in enumerate(entries[1:], 1):
        stays = select.bind(best, entry)
        best, winner = jnp.where(stays, best, entry), jnp.where(stays, winner, index)
    parts = [jnp.where(winner == i, slopes.reshape(best.shape), 0) for i in range(len(entries))]
    for axis, width in reversed(list(enumerate(window))):
        starts = range(0, len(parts), width)
        parts = [jnp.concatenate(parts[i : i + width], 2 * axis + 1) for i in starts]
    undone = [(-low, -high, 0) for low, high, _ in margins]
    return jax.lax.pad(parts[0].reshape(padded.shape), np.zeros((), slopes.dtype), undone)


def quick_pooling_gradient(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
    """By comparisons, where XLA would index every entry and scatter. The windows must tile."""
    if eqn.primitive.name != "select_and_scatter_add":
        return None
    window = eqn.params["window_dimensions"]
    if window != eqn.params["window_strides"] or math.prod(window) > _LARGEST_WINDOW:
        return None
    return replaced_by(functools.partial(_pooling_gradient, eqn), eqn)


def _sum_of_rows(images: jax.Array) -> jax.Array:
    # A product needs its operand in memory. The first sums fuse with whatever computes the images,
    # so that only a part of their size is written.
    size = len(images) // math.gcd(len(images), _FUSED_TERMS)
    parts = [images[start : start + size] for start in range(0, len(images), size)]
    rows = functools.reduce(jnp.add, parts).reshape(-1, images.shape[-1])
    return jnp.matmul(jnp.ones(len(rows), rows.dtype), rows, precision="highest")


def quick_channel_sum(eqn: core.JaxprEqn) -> core.JaxprEqn | None:
    """As a product with ones, where XLA would walk through the whole array for each channel."""
    if eqn.primitive.name != "reduce_sum":
        return None
    images = type_of(eqn.invars[0])
    if (
        images.ndim < 3
        or sorted(eqn.params["axes"]) != list(range(images.ndim - 1))
        or images.dtype not in (np.float32, np.float64)
        or math.prod(images.shape[:-1]) < _FEWEST_SUMMED_ROWS
    ):
        return None
    return replaced_by(_sum_of_rows, eqn)
