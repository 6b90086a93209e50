"""The singular value decomposition, by an accurate method on every device."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from implicit_norms.core.arrays import epsilon, precise
from implicit_norms.core.compiler import jit
from implicit_norms.linalg.lanes import where_needed

Factors = tuple[Array, Array, Array]


def _by(algorithm: jax.lax.linalg.SvdAlgorithm | None, matrix: Array) -> Factors:
    U, singular, Vt = jax.lax.linalg.svd(matrix, full_matrices=False, algorithm=algorithm)
    return U, singular, Vt


_by_default = functools.partial(_by, None)
_by_qr_iteration = functools.partial(_by, jax.lax.linalg.SvdAlgorithm.QR)


@jit
def svd(matrix: Array) -> Factors:
    """The thin U, falling singular values, and V'. CUDA's default, Jacobi's, is less accurate."""
    if matrix.shape[0] < matrix.shape[1]:  # LAPACK is twice as quick on a tall matrix
        V, singular, Ut = svd(matrix.T)
        return Ut.T, singular, V.T
    return jax.lax.platform_dependent(matrix, cuda=_by_qr_iteration, default=_by_default)


@jit
def scaled_svd(matrix: Array) -> Factors:
    """`svd` of a tall matrix, that keeps the small values of short rows or of short columns."""
    peaks = [jnp.max(jnp.abs(matrix), axis=axis) for axis in (1, 0)]
    shortest = jnp.min(jnp.hstack(peaks), where=jnp.hstack(peaks) > 0, initial=jnp.inf)
    graded = shortest < epsilon(matrix) ** 0.5 * jnp.max(peaks[0])
    return where_needed(graded, _longest_first, svd(matrix), matrix, *peaks)


@precise
def _longest_first(matrix: Array, row_sizes: Array, column_sizes: Array) -> Factors:
    """In this order, Householder QR keeps each row and each column to its own rounding."""
    rows, columns = jnp.argsort(-row_sizes), jnp.argsort(-column_sizes)
    Q, R = jnp.linalg.qr(matrix[rows][:, columns])
    U, singular, Vt = _keeping_small_values(R)
    return (Q @ U)[jnp.argsort(rows)], singular, Vt[:, jnp.argsort(columns)]


def _keeping_small_values(matrix: Array) -> Factors:
    """QR iteration keeps the small singular values that LAPACK's default method rounds."""
    return jax.lax.platform_dependent(
        matrix, cpu=_by_qr_iteration, cuda=_by_qr_iteration, default=_by_default
    )


@jit
def singular_values(matrix: Array) -> Array:
    """The values alone, whose derivatives are finite where some are equal."""
    by = functools.partial(jax.lax.linalg.svd, full_matrices=False, compute_uv=False)
    by_qr = functools.partial(by, algorithm=jax.lax.linalg.SvdAlgorithm.QR)
    return jax.lax.platform_dependent(matrix, cuda=by_qr, default=by)


def graded_svd(matrix: Array) -> Factors:
    """The left vectors and values for rows of very different lengths, at several times the cost.

    The third result is not the matrix's V'.
    """
    # A triangular factor keeps long rows from mixing with short ones.
    return _keeping_small_values(jnp.linalg.qr(matrix.T, mode="r").T)
