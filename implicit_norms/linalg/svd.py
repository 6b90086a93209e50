"""The singular value decomposition, by an accurate method on every device."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

Factors = tuple[Array, Array, Array]


def _by(algorithm: jax.lax.linalg.SvdAlgorithm | None, matrix: Array) -> Factors:
    U, singular, Vt = jax.lax.linalg.svd(matrix, full_matrices=False, algorithm=algorithm)
    return U, singular, Vt


_by_default = functools.partial(_by, None)
_by_qr_iteration = functools.partial(_by, jax.lax.linalg.SvdAlgorithm.QR)


@jax.jit
def svd(matrix: Array) -> Factors:
    """The thin U, falling singular values, and V'. CUDA's default, Jacobi's, is less accurate."""
    if matrix.shape[0] < matrix.shape[1]:  # LAPACK is twice as quick on a tall matrix
        V, singular, Ut = svd(matrix.T)
        return Ut.T, singular, V.T
    return jax.lax.platform_dependent(matrix, cuda=_by_qr_iteration, default=_by_default)


@jax.jit
def singular_values(matrix: Array) -> Array:
    """The values alone, whose derivatives are finite where some are equal."""
    by = functools.partial(jax.lax.linalg.svd, full_matrices=False, compute_uv=False)
    by_qr = functools.partial(by, algorithm=jax.lax.linalg.SvdAlgorithm.QR)
    return jax.lax.platform_dependent(matrix, cuda=by_qr, default=by)


def graded_svd(matrix: Array) -> Factors:
    """The left vectors and values for rows of very different lengths, at several times the cost.

    The third result is not the matrix's V'.
    """
    # A triangular factor keeps long rows from mixing with short ones. QR iteration then keeps the
    # small singular values that LAPACK's default method rounds.
    lower = jnp.linalg.qr(matrix.T, mode="r").T
    return jax.lax.platform_dependent(
        lower, cpu=_by_qr_iteration, cuda=_by_qr_iteration, default=_by_default
    )
