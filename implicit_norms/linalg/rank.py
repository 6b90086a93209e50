"""The SVD, and which of its directions are real and which are rounding.

A factorisation's own rounding grows with the size of the matrix, and fastest where rows repeat: it
reaches 100 eps at 20,000 rows, so no fixed cut tells it from a small real value. Each value is
therefore measured again, as u'Av. That is second order in the errors of u and v, so it confirms a
real value and exposes a spurious one. `is_real` is that rule, for JAX and for NumPy alike, and the
functions named `_floor` say how small a value the entries' own rounding can make.

A compiled program cannot have a shape that depends on a rank. So factors keep their full size, with
a mask `kept` of the leading, real directions.

Where the rank is in doubt, a function returns a condition number beside its result. Its caller,
outside the compiled program, passes that to `warn_if_ill_conditioned`.
"""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from implicit_norms.core.arrays import epsilon, precise, safe_divide, safe_norm, where_needed
from implicit_norms.core.checks import require
from implicit_norms.core.compiler import jit
from implicit_norms.core.types import PyTree, ScalarLike

# In eps times the largest. Below these, the rounding of the entries themselves can make a value.
_SINGULAR_CUT, _EIGEN_CUT = 8, 4
# The relative error, eps times the condition number, from which a result is in doubt.
_DOUBTFUL_ERROR = 1e-2

Factors = tuple[Array, Array, Array]
_Values = TypeVar("_Values", Array, np.ndarray)


def singular_floor(largest: Array) -> Array:
    """The size up to which a singular value is rounding."""
    return _SINGULAR_CUT * epsilon(largest) * largest


def eigen_floor(largest: Array) -> Array:
    """The size up to which an eigenvalue of a symmetric matrix is rounding."""
    return _EIGEN_CUT * epsilon(largest) * largest


def entry_floor(matrix: Array) -> Array:
    """The size up to which rounding a symmetric matrix's entries can make an eigenvalue.

    Errors of random signs add up as a row's length does, which can be far below the largest value.
    """
    return eigen_floor(jnp.max(jnp.linalg.norm(matrix, axis=1)))


def axis_floors(singular: Array, Vt: Array) -> Array:
    """`singular_floor` along each row of V', where a column is rounded relative to its own length.

    An axis among columns in small units is then not lost beside those in large ones.
    """
    lengths = safe_norm(singular[:, None] * Vt, axis=0)
    reach = jnp.clip(jnp.abs(Vt) @ lengths, epsilon(Vt) * singular[0], singular[0])
    return singular_floor(reach)


def gradient_floor(largest: Array) -> Array:
    """`singular_floor` for a gradient, which is rounded relative to the terms that cancel in it."""
    return epsilon(largest) ** (2 / 3) * largest


def is_real(values: _Values, measured: _Values, floor: ScalarLike) -> _Values:
    """The rule: a value is above the floor, and measuring it again finds over half of it."""
    xp: PyTree = np if isinstance(values, np.ndarray) else jnp
    return (xp.abs(values) > floor) & (measured * xp.sign(values) > xp.abs(values) / 2)


@precise
def real_eigenvalues(matrix: Array, values: Array, vectors: Array, floor: Array) -> Array:
    """Which eigenvalues of a symmetric matrix are above `floor`, and are not `eigh`'s rounding."""
    return is_real(values, jnp.sum(vectors * (matrix @ vectors), axis=0), floor)


class RankedSVD(NamedTuple):
    """A thin SVD. `kept` marks its leading directions, which are the real ones.

    Attributes:
        U, singular, Vt: of shapes (n, m), (m,) and (m, d), for m = min(n, d). The values fall.
        kept: booleans of shape (m,), whose sum is the rank.
    """

    U: Array
    singular: Array
    Vt: Array
    kept: Array

    @property
    def inverse(self) -> Array:
        """The singular values of the pseudo-inverse."""
        return safe_divide(1, jnp.where(self.kept, self.singular, 0))


@precise
def ranked_svd(matrix: Array) -> RankedSVD:
    """The SVD and the rank of a matrix, which must not be differentiated."""
    U, singular, Vt = svd(matrix)
    measured = jnp.sum(U * (matrix @ Vt.T), axis=0)
    real = is_real(singular, measured, singular_floor(singular[0]))
    return RankedSVD(U, singular, Vt, jnp.cumsum(~real) == 0)


def resolved_condition(matrix: Array, found: RankedSVD) -> Array:
    """The condition number over the kept directions, or 1/eps if a real one may be missing.

    Each row of `matrix` is taken to be rounded relative to its own length, as a feature is.
    """
    _, singular, Vt, kept = found
    largest_inverse = jnp.max(found.inverse)
    # A direction that barely stands out from the dropped ones is mixed with them.
    blurred = jnp.max(jnp.where(kept, 0, singular)) * largest_inverse > 1 / 8
    lost = where_needed(~jnp.all(kept), _loses_a_row, jnp.bool_(False), matrix, Vt, kept)
    return jnp.where(lost | blurred, 1 / epsilon(matrix), singular[0] * largest_inverse)


@precise
def _loses_a_row(matrix: Array, Vt: Array, kept: Array) -> Array:
    """Whether the kept directions fail to make up some row, however short, to its own rounding."""
    mask = kept.astype(matrix.dtype)[None, :]
    rest = safe_divide(matrix, safe_norm(matrix, axis=1)[:, None])
    V = Vt.T * mask
    Q = jnp.linalg.qr(rest @ V)[0] * mask
    # Projecting on both sides leaves the errors of Q and V only to second order.
    for _ in range(2):
        rest -= Q @ (Q.T @ rest)
    rest -= (rest @ V) @ V.T
    rounding = epsilon(matrix) * (4 + jnp.sqrt(jnp.sum(mask)))
    return jnp.any(jnp.linalg.norm(rest, axis=1) > rounding)


def is_resolved(condition: Array) -> Array:
    """Whether rounding leaves two digits of a result with this condition number. NaN counts."""
    return ~(condition * epsilon(condition) > _DOUBTFUL_ERROR)


def warn_if_ill_conditioned(condition: Array, subject: str) -> None:
    """For a result that depends on the rank of some rows. `subject` names them."""
    advice = "Standardise the columns, or use float64: jax.config.update('jax_enable_x64', True)."
    if condition.dtype == jnp.float64:
        advice = "Rescale or drop nearly dependent rows; even float64 cannot resolve them."
    require(
        is_resolved(condition),
        f"{subject} have a condition number near 1/eps for {condition.dtype}, so the rank and "
        f"the result may be inaccurate. {advice}",
        fatal=False,
    )


def warn_if_unresolved(condition: Array, subject: str) -> None:
    """For a result that depends on the small eigenvalues of `subject`."""
    ending = "." if condition.dtype == jnp.float64 else ", or use float64."
    require(
        is_resolved(condition),
        f"The eigenvalues of {subject} span more decades than {condition.dtype} resolves, so the "
        f"small ones may be inaccurate. Rescale the features{ending}",
        fatal=False,
    )


_by_default = functools.partial(jax.lax.linalg.svd, full_matrices=False)
_by_qr_iteration = functools.partial(_by_default, algorithm=jax.lax.linalg.SvdAlgorithm.QR)


@jit
def svd(matrix: Array) -> Factors:
    """The thin U, falling singular values, and V'. CUDA's default, Jacobi's, is less accurate."""
    if matrix.shape[0] < matrix.shape[1]:  # LAPACK is twice as quick on a tall matrix
        V, singular, Ut = svd(matrix.T)
        return Ut.T, singular, V.T
    return jax.lax.platform_dependent(matrix, cuda=_by_qr_iteration, default=_by_default)


@jit
def scaled_svd(matrix: Array) -> Factors:
    """`svd` of a tall matrix, that keeps the small values of short rows or of short columns.

    The usual SVD resolves a value only to eps times the largest. The slower method runs if some row
    or column is below the root of eps, relative to the longest.
    """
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
    by = functools.partial(_by_default, compute_uv=False)
    by_qr = functools.partial(_by_qr_iteration, compute_uv=False)
    return jax.lax.platform_dependent(matrix, cuda=by_qr, default=by)


def graded_svd(matrix: Array) -> Factors:
    """The left vectors and values for rows of very different lengths, at several times the cost.

    The third result is not the matrix's V'.
    """
    # A triangular factor keeps long rows from mixing with short ones.
    return _keeping_small_values(jnp.linalg.qr(matrix.T, mode="r").T)
