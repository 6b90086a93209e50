"""Diagonals, traces and sums of symmetric operators, without making structured ones dense."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from implicit_norms.core.arrays import epsilon
from implicit_norms.core.flatten import Columns
from implicit_norms.core.types import DType, ScalarLike
from implicit_norms.geometry.low_rank import LowRank, from_parts, split_spectrum
from implicit_norms.geometry.matrix_free import MatrixFree
from implicit_norms.geometry.preconditioners import (
    Dense,
    Diagonal,
    Preconditioner,
    Scalar,
)
from implicit_norms.linalg.rank import warn_if_unresolved


class Parts(NamedTuple):
    """diag(base) + factors @ core @ factors'. `base` is a scalar or (d,)."""

    base: Array
    factors: Array
    core: Array


def is_diagonal(operator: Preconditioner) -> bool:
    return isinstance(operator, Scalar | Diagonal)


def parts(operator: Preconditioner, d: int, dtype: DType) -> Parts | None:
    """The operator as a diagonal plus a low rank, if that is how it is stored."""
    if isinstance(operator, Scalar | Diagonal):
        base = operator.value if isinstance(operator, Scalar) else operator.diagonal_estimate(dtype)
        return Parts(base.astype(dtype), jnp.zeros((d, 0), dtype), jnp.zeros((0, 0), dtype))
    if not isinstance(operator, LowRank):
        return None
    Q, core, rest, scale = jax.tree.map(lambda x: x.astype(dtype), operator.spectrum)
    core = core - rest * jnp.eye(len(core), dtype=dtype)
    if scale is None:
        return Parts(rest, Q, core)
    return Parts(rest * scale**2, scale[:, None] * Q, core)


def dense(operator: Preconditioner, d: int, dtype: DType) -> Array:
    if isinstance(operator, Dense):
        return operator.matrix.astype(dtype)
    return operator.matmul(jnp.eye(d, dtype=dtype))


def diagonal(operator: Preconditioner, d: int, dtype: DType) -> Array:
    return product_diagonal(operator, None, d, dtype)


def product_diagonal(A: Preconditioner, B: Preconditioner | None, d: int, dtype: DType) -> Array:
    """diag(A B), or diag(A) without B. It takes d products if neither has a known structure."""
    if (known := parts(A, d, dtype)) is not None:
        base, factors, core = known
        if B is None:
            return base + jnp.sum((factors @ core) * factors, axis=1)
        total = base * diagonal(B, d, dtype)
        return total + jnp.sum((factors @ core) * B.matmul(factors), 1) if core.size else total
    if B is not None and (isinstance(B, Dense) or parts(B, d, dtype) is not None):
        if isinstance(A, Dense) and isinstance(B, Dense):
            return jnp.sum(dense(A, d, dtype) * dense(B, d, dtype), axis=1)
        return product_diagonal(B, A, d, dtype)  # both are symmetric
    if isinstance(A, Dense):
        return jnp.diag(dense(A, d, dtype) if B is None else B.matmul(dense(A, d, dtype)))

    @jax.checkpoint
    def entry(index: Array) -> Array:
        unit = (jnp.arange(d) == index).astype(dtype)[:, None]
        return A.matmul(unit if B is None else B.matmul(unit))[index, 0]

    return jax.lax.map(entry, jnp.arange(d), batch_size=min(d, 64))


def combined(
    operator: Preconditioner, scale: ScalarLike, shift: ScalarLike, factors: Array, core: Array
) -> Preconditioner:
    """scale * operator + shift I + factors @ core @ factors', in the operator's own form."""
    d, dtype = len(factors), factors.dtype
    if isinstance(operator, Dense):
        total = scale * dense(operator, d, dtype) + shift * jnp.eye(d, dtype=dtype)
        return operator._replace(matrix=total + factors @ core @ factors.T)
    if (known := parts(operator, d, dtype)) is None:

        def product(v: Array) -> Array:
            image = operator.matmul(v[:, None])[:, 0]
            return scale * image + shift * v + factors @ (core @ (v @ factors))

        return MatrixFree(product, jnp.zeros(d, dtype))._replace(columns=operator.columns)
    base = scale * known.base + shift
    factors = jnp.hstack([known.factors, factors])
    if factors.size == 0:
        if isinstance(operator, Scalar):
            return operator._replace(value=base)
        return operator._replace(values=base)
    core = jax.scipy.linalg.block_diag(scale * known.core, core)
    columns = Columns(d) if operator.size is None else operator.columns
    return low_rank(Parts(base, factors, core), columns)


def low_rank(known: Parts, columns: Columns) -> LowRank:
    base, factors, core = known
    scale, rest = None, base
    if base.ndim:
        # The stored form divides by the diagonal, so a zero becomes a negligible entry.
        largest = jnp.max(base)
        floor = jnp.where(largest > 0, largest, jnp.linalg.norm(core) + 1) * epsilon(base)
        scale, rest = jnp.sqrt(jnp.where(base > 0, base, floor)), jnp.ones((), base.dtype)
        factors = factors / scale[:, None]
    basis, core, condition = split_spectrum(factors, core, rest)
    warn_if_unresolved(condition, "the preconditioner")
    return from_parts(basis, core, rest, columns, scale)


def pseudo_inverse(features: Array, kept: Array) -> Array:
    """F⁺ for an (n, m) F whose `kept` columns are independent and whose others are zero."""
    # Extra rows pin the dropped coordinates, and QR is accurate when the long rows come first.
    matrix = jnp.vstack([features, jnp.diag((~kept).astype(features.dtype))])
    order = jnp.argsort(-jnp.max(jnp.abs(stop_gradient(matrix)), axis=1))
    Q, R = jnp.linalg.qr(matrix[order])
    return jax.scipy.linalg.solve_triangular(R, Q[jnp.argsort(order)[: len(features)]].T)
