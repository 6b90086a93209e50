"""The directions of a matrix that rounding cannot explain, in float64 on the host."""

from typing import NamedTuple

import numpy as np

# Below these shares of the largest singular value, float64 leaves too few digits to work with.
_LEAST_BALANCED, _LEAST = 1e-10, 1e-14


class Factors(NamedTuple):
    """A = U diag(s) V'. `lost` counts the real directions that were too small to keep."""

    U: np.ndarray
    s: np.ndarray
    V: np.ndarray
    lost: int = 0


def _svd(A: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    # LAPACK is quicker on a tall matrix.
    if A.shape[0] < A.shape[1]:
        V, s, U = _svd(A.T)
        return U, s, V
    try:
        U, s, Vt = np.linalg.svd(A, full_matrices=False)
    except np.linalg.LinAlgError:
        from scipy import linalg

        # Divide and conquer can fail on one-hot columns; QR iteration is slower but sure.
        U, s, Vt = linalg.svd(A, full_matrices=False, lapack_driver="gesvd")
    return U, s, Vt.T


def _truncated(A: np.ndarray, eps: float) -> Factors:
    U, s, V = _svd(A)
    # Independent errors in proportion to the entries have about this spectral norm, over eps.
    noise = sum(np.linalg.norm(A, axis=axis).max(initial=0) for axis in (0, 1))
    kept = s > max(4 * eps * noise, _LEAST_BALANCED * s.max(initial=0))
    return Factors(U[:, kept], s[kept], V[:, kept])


def factorise(A: np.ndarray, eps: float = 0.0) -> Factors:
    """The thin SVD of A, whose entries were each rounded to a relative `eps`."""
    plain, sizes = _truncated(A, eps), np.abs(A).max(0, initial=0)
    if len(plain.s) == min(A.shape) or sizes.max() <= 100 * sizes[sizes > 0].min(initial=np.inf):
        return plain
    # A column's units must not decide whether the other columns count.
    sizes = np.where(sizes > _LEAST * sizes.max(), sizes, sizes.max())
    balanced = _truncated(A / sizes, eps)
    if len(balanced.s) <= len(plain.s):
        return plain
    U, s, V = _svd(balanced.s[:, None] * balanced.V.T * sizes)
    kept = s > _LEAST * s[0]
    return Factors(balanced.U @ U[:, kept], s[kept], V[:, kept], int(np.sum(~kept)))
