"""Rank-revealing bases of the span of P X'.

The gradient of a linear model's loss lies in the span of X's rows, so PGD moves only within the
span of P X'. In a basis of it that is orthonormal in the P⁻¹ norm, PGD is plain gradient descent on
at most n coordinates. Spans, closed forms, risks and a sweep's shortcuts all start from here.

The basis comes from an SVD of the rows themselves, each scaled to length 1. Factorising X P X'
would be quicker, but squares the condition number, which float32 cannot afford.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.scipy.linalg import solve_triangular

from implicit_norms.core.arrays import (
    epsilon,
    precise,
    safe_divide,
    safe_norm,
    safe_power,
    where_needed,
)
from implicit_norms.core.compiler import jit
from implicit_norms.core.types import Flag
from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.geometry.preconditioners import Scalar
from implicit_norms.linalg.eigen import tangent_only
from implicit_norms.linalg.rank import (
    eigen_floor,
    is_resolved,
    ranked_svd,
    real_eigenvalues,
    resolved_condition,
    warn_if_ill_conditioned,
)


class Bases(NamedTuple):
    """`basis` = P `dual` spans P X', and dual'basis = diag(kept). Both are (d, min(n, d)).

    So basis dual' projects onto that span, and is orthogonal in the P⁻¹ norm. Weights basis c have
    the norm |c|, and a gradient g acts on those coordinates as basis'g.
    """

    basis: jax.Array
    dual: jax.Array
    kept: jax.Array


def span_bases(X: jax.Array, preconditioner: Preconditioner | None = None) -> Bases:
    """A P⁻¹-orthonormal basis of span(P X'), with zero columns beyond the rank.

    Warns if the rows are too ill-conditioned for their type. Derivatives are right for any
    quantity that does not depend on the choice of basis, wherever the rank is constant.
    """
    bases, condition = conditioned_bases(X, preconditioner or Scalar(1.0))
    warn_if_ill_conditioned(
        condition, "The rows of X" if preconditioner is None else "The preconditioned rows of X"
    )
    return bases


@jit
@precise
def escaping(
    X: jax.Array, P: Preconditioner, bases: Bases, duals: jax.Array, coordinates: jax.Array
) -> jax.Array:
    """Zero, with the derivative that `basis @ coordinates` lacks if it is P X' `duals`.

    A change that parts dependent rows opens directions that the basis cannot follow. A quantity
    that is smooth there moves into them by the part of P dX' `duals` outside the span.

    Args:
        duals: shape (n, k).
        coordinates: shape (min(n, d), k). The result is (d, k).
    """
    basis, dual, duals, coordinates = stop_gradient((*bases[:2], duals, coordinates))
    change = P.matmul(X.T @ duals) - bases.basis @ coordinates
    return tangent_only(jnp.where(jnp.all(bases.kept), 0, change - basis @ (dual.T @ change)))


_Rows = tuple[jax.Array, jax.Array, jax.Array, jax.Array]


def _orthonormal_rows(X: jax.Array) -> _Rows:
    """Q spanning X's rows, W with X'W = Q, the mask of kept columns, and the condition number."""
    inverse_length = safe_divide(1, safe_norm(X, axis=1))[:, None]
    features = (X * inverse_length).T
    found = ranked_svd(features)
    # NaN in X keeps nothing; multiplying by the mask lets it show in Q.
    Q = found.U * found.kept.astype(X.dtype)[None, :]
    W, kept = found.Vt.T * found.inverse[None, :], found.kept
    condition = resolved_condition(features, found)
    if X.dtype == jnp.float32:  # float64 resolves any units that data come in
        plain = Q, W, kept, condition
        Q, W, kept, condition = where_needed(
            ~is_resolved(condition), _in_equal_units, plain, features, plain
        )
    return Q, inverse_length * W, kept, condition


def _in_equal_units(features: jax.Array, plain: _Rows) -> _Rows:
    """The same from features scaled to one length, if that shows that the rank is full.

    Below full rank the span stays in doubt: large features' rounding can outweigh small features.
    """
    lengths = safe_norm(features, axis=1)
    units = jnp.maximum(lengths, epsilon(features) ** 2 * jnp.max(lengths))[:, None]
    found = ranked_svd(features / units)
    mask = found.kept.astype(features.dtype)
    # Householder QR keeps short rows accurate when the long ones come first.
    order = jnp.argsort(-lengths)
    spanning = jnp.where(lengths[:, None] > 0, units, 0) * found.U * mask[None, :]
    Q, R = jnp.linalg.qr(spanning[order])
    W = found.Vt.T * found.inverse[None, :]
    W = solve_triangular(R + jnp.diag(1 - mask), W.T, trans="T").T
    condition = found.singular[0] * jnp.max(found.inverse)
    most = jnp.minimum(jnp.sum(lengths > 0), jnp.sum(jnp.any(features != 0, axis=0)))
    better = (jnp.sum(found.kept) == most) & is_resolved(condition)
    scaled = Q[jnp.argsort(order)] * mask[None, :], W, found.kept, condition
    return jax.tree.map(lambda new, old: jnp.where(better, new, old), scaled, plain)


def _constant_bases(X: jax.Array, P: Preconditioner) -> tuple[Bases, jax.Array, jax.Array]:
    """The bases, a W with dual = X'W, and the condition number. None has derivatives.

    A factor of P lets the SVD see the whitened rows. Without one, X's rows are made orthonormal
    first, so that only P's own condition number enters a Gram matrix.
    """
    factor = P.factor()
    if factor is not None:
        Q, W, kept, condition = _orthonormal_rows(factor.transposed(X.T).T)
        basis = factor.times(Q)
        # The dual lies in X's rows. Where P is singular, P⁺ basis does not, so X'W corrects it.
        dual = P.inverse().matmul(basis)
        dual = jnp.where(_hides_rows(P, X), X.T @ W, dual)
        return Bases(basis, dual, kept), W, condition
    # In the units that give P a unit diagonal, the scales of the features cost no accuracy.
    units = safe_power(P.diagonal_estimate(X.dtype), 0.5)[:, None]
    Q, W, independent, condition = _orthonormal_rows(X * units.T)
    Q = jnp.where(units > 0, safe_divide(Q, units), X.T @ W)
    PQ = P.matmul(Q)
    gram = Q.T @ PQ
    # Whitening by Q'P Q makes the columns of P Q orthonormal in the P⁻¹ norm.
    eigenvalues, vectors = jnp.linalg.eigh(gram)
    real = real_eigenvalues(gram, eigenvalues, vectors, eigen_floor(eigenvalues[-1]))
    kept = real & (eigenvalues > 0)
    whiten = vectors * safe_power(jnp.where(kept, eigenvalues, 0), -0.5)[None, :]
    spread = eigenvalues[-1] / jnp.min(jnp.where(kept, eigenvalues, jnp.inf))
    # A singular P cannot be told from one whose small eigenvalues are lost to rounding.
    spread = jnp.where(jnp.sum(kept) < jnp.sum(independent), jnp.inf, spread)
    return Bases(PQ @ whiten, Q @ whiten, kept), W @ whiten, jnp.maximum(condition, spread)


def _hides_rows(P: Preconditioner, X: jax.Array) -> Flag:
    """Whether part of X's row space lies in the null space of P."""
    if isinstance(P, Scalar):
        return False
    # Cosines stand in for random weights: one mixture of all the rows shows any that is hidden.
    weights = safe_divide(jnp.cos(jnp.arange(len(X), dtype=X.dtype)), safe_norm(X, axis=1))
    probe = (weights @ X)[:, None]
    restored = P.inverse().matmul(P.matmul(probe))
    return safe_norm(restored - probe) > epsilon(X) ** 0.5 * safe_norm(probe)


@jit
@precise
def conditioned_bases(X: jax.Array, P: Preconditioner) -> tuple[Bases, jax.Array]:
    """`span_bases`, and the condition number to warn of: 1/eps if a real direction may be lost."""
    (basis, dual, kept), W, condition = _constant_bases(*stop_gradient((X, P)))
    # X'W spans the rows of every nearby X of the same rank, and Cholesky restores its
    # normalisation smoothly. This supplies the derivatives, of every order, and no value.
    moved_dual = dual + tangent_only(X.T @ W)
    moved_basis = basis + tangent_only(P.matmul(moved_dual))
    identity = jnp.eye(len(kept), dtype=X.dtype)
    lower = jnp.linalg.cholesky(identity + tangent_only(moved_dual.T @ moved_basis))

    def with_derivative(value: jax.Array, moved: jax.Array) -> jax.Array:
        return value + tangent_only(solve_triangular(lower, moved.T, lower=True).T)

    bases = Bases(with_derivative(basis, moved_basis), with_derivative(dual, moved_dual), kept)
    return bases, condition
