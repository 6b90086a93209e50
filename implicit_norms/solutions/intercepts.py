"""Least squares with an unpenalised intercept, as least squares without one on n - 1 rows.

Centred rows sum to zero only up to rounding, which a rank decision can mistake for a direction. A
reflection that takes the constant vector to the first axis removes that direction exactly.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import as_float, precise
from implicit_norms.core.checks import namespace
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import as_targets, gathered, gathered_rows, is_array_like
from implicit_norms.core.types import ArrayLike, Inputs, Params

# NumPy arrays stay on the host.
_Matrix = TypeVar("_Matrix", jax.Array, np.ndarray)


def without_constant(matrix: _Matrix, constant: _Matrix) -> _Matrix:
    """The n - 1 coordinates of each column that are orthogonal to a positive unit vector."""
    centred = matrix - constant[:, None] * (constant @ matrix)[None, :]
    return centred[1:] - constant[1:, None] * centred[:1] / (1 + constant[0])


def with_constant(coordinates: _Matrix, constant: _Matrix) -> _Matrix:
    """The columns of n entries that have these coordinates from `without_constant`."""
    overlap = (constant[1:] @ coordinates)[None, :]
    rest = coordinates - constant[1:, None] * overlap / (1 + constant[0])
    return namespace(rest).concatenate([-overlap, rest])


class Centred(NamedTuple):
    """A problem without an intercept, and what turns its weights into the caller's result."""

    X: Inputs
    y: ArrayLike
    result: Callable[[Params], Params]


@jit
@precise
def _reflected(array: jax.Array) -> jax.Array:
    n, matrix = len(array), array.reshape(len(array), -1)
    if n == 1:
        return 0 * array
    # Subtracting a row first leaves a constant column exactly zero.
    reduced = without_constant(matrix - matrix[:1], jnp.full(n, n**-0.5, array.dtype))
    return (reduced * ((n - 1) / n) ** 0.5).reshape(n - 1, *array.shape[1:])


def centred(X: Inputs, y: ArrayLike, intercept: bool) -> Centred:
    """With the same mean loss at the best intercept, and the result (weights, that intercept)."""
    if not intercept:
        return Centred(X, y, lambda weights: weights)
    rows, columns = gathered_rows(X)
    targets = as_targets(gathered(y), len(rows))

    def result(weights: Params) -> tuple[Params, jax.Array]:
        fitted = jnp.mean(rows, axis=0) @ columns.matrix(weights, "X")[0]
        return weights, jnp.mean(targets, axis=0) - fitted.reshape(targets.shape[1:])

    leaves = rows if is_array_like(X) else gathered(X)
    reflected = jax.tree.map(lambda leaf: _reflected(as_float(leaf, "X")), leaves)
    return Centred(reflected, _reflected(targets), result)
