"""Float64 work on the CPU, for tables whose shapes are too many to compile.

The estimators, `diagnose` and `compare` promise float64 accuracy whatever JAX's settings. They also
meet a new shape with every fold of a cross-validation, and compiling for each would take far longer
than the arithmetic. So they work in two ways:

- A factorisation goes straight to LAPACK, by `factorise`, which compiles nothing.
- All else is the library's compiled code, under `float64_on_cpu`, on arrays that are padded to a
  `shared_size`.

`factorise` decides ranks by the rule of `rank.py`, with one more floor: the entries may have been
rounded to float32 before they came. Each is rounded relative to its own size, so where rows or
columns differ much in size, the rank is that of the matrix with both scaled alike.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import numpy as np
import scipy.linalg

from implicit_norms.linalg.rank import is_real, singular_floor

_Tree = TypeVar("_Tree")


@contextlib.contextmanager
def float64_on_cpu() -> Iterator[None]:
    """A TPU has no real float64. Arrays that are already on a device must come as NumPy's."""
    with jax.enable_x64(True), jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield


def on_cpu(tree: _Tree) -> _Tree:
    """A pytree, such as a norm, with its JAX arrays on the CPU and their floats in float64."""

    def move(leaf: object) -> object:
        if not isinstance(leaf, jax.Array):
            return leaf
        return jax.device_put(np.asarray(leaf, float if leaf.dtype == np.float32 else None))

    with float64_on_cpu():
        return jax.tree.map(move, tree)


def shared_size(size: int, least: int = 32) -> int:
    """`size` rounded up, so that similar sizes share a compiled program.

    Small ones go to a power of two, and large ones grow by at most a quarter.

    They are 32, 64, 128, 192, 256, 320 and so on, and never below `least`.
    """
    power = 1 << (max(size, least) - 1).bit_length()
    unit = power if power <= 128 else max(power // 8, 64)
    return -(-max(size, least) // unit) * unit


def pad(array: np.ndarray, *shape: int) -> np.ndarray:
    """Appends zeros."""
    return np.pad(array, [(0, want - have) for want, have in zip(shape, array.shape, strict=True)])


def mean_row(X: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The weighted mean, exact for a constant column: a sign step would amplify what is left."""
    return X[0] + np.average(X - X[0], 0, weight)


# Sizes within this factor of each other are left as they are.
_ALIKE = 100
# A plain SVD has ten digits of a singular value above this share of the largest.
_WELL_RESOLVED = 1e-6


class Factors(NamedTuple):
    """A = U diag(s) V'. `lost` counts the real directions that were too small to keep."""

    U: np.ndarray
    s: np.ndarray
    V: np.ndarray
    lost: int = 0


def _svd(A: np.ndarray, *, graded: bool = False) -> Factors:
    """`graded` takes Jacobi's method, which is slower, but as accurate in any rows and units."""

    # LAPACK is quicker on a tall matrix, and has Jacobi's method for no other.
    if A.shape[0] < A.shape[1]:
        V, s, U, _ = _svd(A.T, graded=graded)
        return Factors(U, s, V)
    if graded and A.size:
        s, U, V, scale, _, failed = scipy.linalg.lapack.dgejsv(A, joba=2, jobr=0, jobp=0)
        if not failed:
            return Factors(U, s * (scale[0] / scale[1]), V)
    try:
        U, s, Vt = np.linalg.svd(A, full_matrices=False)
    except np.linalg.LinAlgError:
        # Divide and conquer can fail on one-hot columns; QR iteration is slower but sure.
        U, s, Vt = scipy.linalg.svd(A, full_matrices=False, lapack_driver="gesvd")
    return Factors(U, s, Vt.T)


def _floor(values: np.ndarray) -> float:
    with float64_on_cpu():
        return float(singular_floor(values.max(initial=0)))


def _noise(rounding: np.ndarray) -> float:
    """A safe bound on the spectral norm of independent errors of these sizes."""
    return 4 * sum(np.linalg.norm(rounding, axis=axis).max(initial=0) for axis in (0, 1))


def _truncated(A: np.ndarray, noise: float) -> Factors:
    """The SVD's real directions, where `noise` is the size of the entries' own errors."""
    U, s, V, _ = _svd(A)
    floor, measured = max(noise, _floor(s)), s.copy()
    doubtful = (s > floor) & (s < _WELL_RESOLVED * s.max(initial=0))
    measured[doubtful] = np.sum(U[:, doubtful] * (A @ V[:, doubtful]), axis=0)
    kept = np.cumsum(~is_real(s, measured, floor)) == 0
    return Factors(U[:, kept], s[kept], V[:, kept])


def _is_graded(sizes: np.ndarray) -> bool:
    return bool(sizes.max(initial=0) > _ALIKE * sizes[sizes > 0].min(initial=np.inf))


def _balance(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scales of shapes (n, 1) and (d,), dividing by which makes all sizes alike."""
    rows = np.ones((len(sizes), 1))
    for _ in range(2):
        columns = np.linalg.norm(sizes / rows, axis=0)
        columns[columns == 0] = 1
        rows = np.linalg.norm(sizes / columns, axis=1, keepdims=True)
        rows[rows == 0] = 1
    return rows, columns


def _in_own_units(
    A: np.ndarray, sizes: np.ndarray, eps: float, full: int
) -> tuple[np.ndarray, np.ndarray]:
    """A as (n, rank) times (rank, d), where no row or column has lost its own digits.

    The columns are tidied only if the rank is below `full`.
    """
    rows, columns = _balance(sizes)
    noise = eps * _noise(sizes / rows / columns)
    U, s, V, _ = _truncated(A / rows / columns, noise)
    left, right = U * s, V.T
    if 0 < len(s) < full:
        # Write each column in terms of a few, and drop the terms that are rounding. Two large
        # columns that agree would otherwise seem to differ by a multiple of a small one.
        chosen = right[:, scipy.linalg.qr(right, mode="r", pivoting=True)[1][: len(s)]]
        left, right = left @ chosen, np.linalg.solve(chosen, right)
        terms = np.abs(right) * np.linalg.norm(left, axis=0)[:, None]
        right = np.where(terms > noise / np.sqrt(len(s)), right, 0)
    return rows * left, right * columns


def factorise(
    A: np.ndarray,
    eps: float = 0.0,
    *,
    sizes: np.ndarray | None = None,
    project: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> Factors:
    """The thin SVD of `project(A)`, without the directions that rounding can explain.

    Args:
        eps: the relative rounding of the entries.
        sizes: what each entry was rounded relative to, if that is more than itself.
        project: an orthogonal projection of the columns, such as centring, that keeps A's rank.
            It mixes the rows, so their sizes must be read before it.
    """
    # The plain SVD stands if it has full rank and resolves it well, or if the sizes are alike.
    sizes = np.abs(A) if sizes is None else sizes
    projected = project(A)
    plain, full = _truncated(projected, eps * _noise(sizes)), min(projected.shape)
    resolved = np.all(plain.s > _WELL_RESOLVED * plain.s.max(initial=0))
    spans = [sizes.max(axis, initial=0) for axis in (1, 0)]
    if (resolved and len(plain.s) == full) or not any(map(_is_graded, spans)):
        return plain
    # A row or column below the rounding of the others may be a zero that was computed.
    visible = np.outer(*(span > _floor(span) for span in spans))
    left, right = _in_own_units(A * visible, sizes * visible, eps, full)
    rank = max(len(right), len(plain.s))
    lost = max(len(_in_own_units(A, sizes, eps, 0)[1]) - rank, 0) if A[~visible].any() else 0
    if len(right) < len(plain.s) or (resolved and rank == len(plain.s)):
        return plain._replace(lost=lost)
    # The plain one lost real directions, or their digits. Factorise the two parts in turn.
    turn, gains, basis, _ = _svd(right, graded=True)
    U, s, V, _ = _svd(project(left) @ turn * gains, graded=True)
    return Factors(U, s, basis @ V, lost)


def inverse_root(gram: np.ndarray, eps: float) -> tuple[np.ndarray, int]:
    """The symmetric pseudo-inverse root and the rank of a kernel matrix, accurate to `eps`.

    If the examples differ much in length, the rank is that of the matrix with a unit diagonal.
    """
    lengths = np.sqrt(np.abs(np.diag(gram)))
    graded = _is_graded(lengths**2)
    units = np.where(lengths > 0, lengths, 1)[:, None] if graded else np.ones((1, 1))
    values, vectors = np.linalg.eigh(balanced := gram / units / units.T)
    kept = values > max(eps * _noise(balanced), _floor(values))
    U, roots = vectors[:, kept], np.sqrt(values[kept])
    if graded:
        U, roots, _, _ = _svd(units * U * roots, graded=True)
    return U / roots @ U.T, len(roots)
