"""A basis of the span of the data in which the features are orthogonal.

There are three ways to find it, each slower and more accurate than the last: from the Gram matrix,
from a triangular factor, and from X itself. Only the data can tell which is enough. So the quickest
is tried first, and answers with a `Refusal` that names the one to try next.
"""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import epsilon, precise
from implicit_norms.core.compiler import jit
from implicit_norms.core.types import Flag
from implicit_norms.geometry.bases import conditioned_bases
from implicit_norms.geometry.preconditioners import Preconditioner, Scalar
from implicit_norms.linalg.rank import is_resolved, ranked_svd, svd

# Random rows are ill-conditioned from about this ratio of the shorter side to the longer.
_NEARLY_SQUARE = 0.88
# The share of the digits that a quick method may lose.
_DIGITS_LOST = 0.45


class Refusal(enum.IntEnum):
    """What the data answer to a route. Among several runs, the largest answer stands for all.

    Outside `routes/` it is just a number: 0 accepts, and `Attempt.after` takes any other.
    """

    NONE = 0
    PREMISE = 1  # the route is not exact on these data, so take the next one
    NEEDS_TRIANGLE = 2  # the quickest decomposition lost too many digits, but rows are independent
    NEEDS_ROWS = 3  # only a decomposition of X itself will do


def refusal_unless(holds: Flag, refusal: Refusal | jax.Array = Refusal.PREMISE) -> jax.Array:
    return jnp.where(holds, 0, jnp.asarray(refusal, jnp.int32))


def refusal_if_in_doubt(holds: Flag) -> jax.Array | None:
    """As `refusal_unless`, but a bool gives an answer that can be read inside a trace."""
    if isinstance(holds, bool):
        return None if holds else np.int32(Refusal.PREMISE)  # type: ignore[return-value]
    return refusal_unless(holds)


class Eigenbasis(NamedTuple):
    """`basis` is P⁻¹-orthonormal and spans P X', and X basis = modes diag(singular)."""

    basis: jax.Array
    modes: jax.Array
    singular: jax.Array
    refusal: jax.Array


def eigenbasis(X: jax.Array, P: Preconditioner, answer: int, ranked: bool) -> Eigenbasis:
    """By the cheapest method that the data's `answer` to the last try leaves open.

    With `ranked`, every direction in it is above rounding, as curvature methods need.
    """
    (n, d), scalar = X.shape, isinstance(P, Scalar)
    if not answer and min(n, d) <= _NEARLY_SQUARE * max(n, d) and (n < d or scalar):
        basis, modes, singular, accurate, clear = _from_gram(X, P)
        independent = clear if n < d and scalar else False
        needed = jnp.where(independent, int(Refusal.NEEDS_TRIANGLE), int(Refusal.NEEDS_ROWS))
        return Eigenbasis(basis, modes, singular, refusal_unless(accurate, needed))
    if answer == Refusal.NEEDS_TRIANGLE:
        basis, modes, singular, accurate = _from_triangle(X, P)
        return Eigenbasis(basis, modes, singular, refusal_unless(accurate, Refusal.NEEDS_ROWS))
    basis, modes, singular, complete = _from_rows(X, P, ranked)
    return Eigenbasis(basis, modes, singular, refusal_unless(complete))


@jit
@precise
def _from_gram(X: jax.Array, P: Preconditioner) -> tuple[jax.Array, ...]:
    """Several times cheaper than an SVD of X, but it loses eps times its own condition number."""
    wide = X.shape[0] < X.shape[1]
    if isinstance(P, Scalar):  # applied to the small product, which saves a copy of X
        gram = P.matmul(jnp.inner(X, X) if wide else jnp.tensordot(X, X, (0, 0)))
    else:
        gram = X @ P.matmul(X.T)
    vectors, eigenvalues = jax.lax.linalg.eigh(gram, symmetrize_input=False)
    singular = jnp.sqrt(eigenvalues)
    least = epsilon(X) ** _DIGITS_LOST
    # The first is `accurate`. The second is whether `_from_triangle` would do, with a margin.
    flags = [eigenvalues[0] > ratio * eigenvalues[-1] for ratio in (least, (2 * least) ** 2)]
    if wide:
        return P.matmul(X.T @ (vectors / singular[None, :])), vectors, singular, *flags
    basis = P.sqrt().matmul(vectors)
    return basis, X @ (basis / singular[None, :]), singular, *flags


@jit
@precise
def _from_triangle(X: jax.Array, P: Scalar) -> tuple[jax.Array, ...]:
    """From X = L Q' without forming Q, for independent rows. It loses eps times X's condition.

    It does not suit a tall X, whose least-squares solution would lose the square of that.
    """
    lower = jnp.linalg.qr(X.T, mode="r").T
    modes, singular, Vt = svd(lower)
    accurate = singular[-1] > epsilon(X) ** _DIGITS_LOST * singular[0]
    # Solved column by column, so that a small column of X keeps its own digits.
    rows = jax.lax.linalg.triangular_solve(lower, X, left_side=True, lower=True)
    scale = jnp.sqrt(P.value).astype(X.dtype)
    return scale * (Vt @ rows).T, modes, scale * singular, accurate


@jit(static_argnums=2)
@precise
def _from_rows(X: jax.Array, P: Preconditioner, ranked: bool) -> tuple[jax.Array, ...]:
    complete = jnp.bool_(True)
    if isinstance(P, Scalar) and not ranked:
        modes, singular, Vt, real = ranked_svd(X)
        singular = jnp.where(real, singular, 0) * jnp.sqrt(P.value).astype(X.dtype)
        basis = P.sqrt().matmul(Vt.T)
    else:
        (rows, _, kept), condition = conditioned_bases(X, P)
        modes, singular, Vt = svd(X @ rows)
        singular = jnp.where(jnp.arange(len(kept)) < jnp.sum(kept), singular, 0)
        basis = rows @ Vt.T
        complete = is_resolved(condition) if ranked else ~jnp.isinf(condition)
    # Rounding relative to the largest column or row can swallow a small one whole.
    wanted = P.matmul(X.T)
    lost = jnp.abs(basis @ (modes * singular[None, :]).T - wanted)
    for axis, tolerance in ((0, 1e-3), (1, 1e-2)):
        size = jnp.max(jnp.abs(wanted), axis)
        complete &= jnp.all((jnp.max(lost, axis) <= tolerance * size) | (size == 0))
    return basis, modes, singular, complete
