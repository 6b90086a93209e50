"""The checked description of a data distribution, and algebra on the matrices that describe it.

Σ, T and P are all `Preconditioner`s, so each may be a scalar, a diagonal, low rank, dense or
matrix-free. The formulas need traces and diagonals of their products, and sums of them. `parts`
shows the structure of those that have one, so that a large d never costs a d x d matrix unless the
user gave one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from implicit_norms.core.arrays import as_float, epsilon, working_dtype
from implicit_norms.core.checks import is_concrete, namespace, require, require_nonnegative
from implicit_norms.core.flatten import Columns, is_array_like, ravel
from implicit_norms.core.types import ArrayLike, DType, Params, ScalarLike
from implicit_norms.geometry.low_rank import LowRank, from_parts, split_spectrum
from implicit_norms.geometry.norm import Preconditioner
from implicit_norms.geometry.preconditioners import (
    Dense,
    Diagonal,
    MatrixFree,
    PreconditionerLike,
    Scalar,
    as_preconditioner,
)
from implicit_norms.linalg.rank import warn_if_unresolved


class Risk(NamedTuple):
    """The excess risk E (x'(w - w*))², which is twice the excess of the squared loss.

    Attributes:
        bias: the risk without label noise.
        variance: what the noise adds.
        total: their sum.
    """

    bias: Array
    variance: Array
    total: Array


class Optimum(NamedTuple):
    """What `best_interpolation` and `best_stopping_time` return.

    Attributes:
        value: the best α, time or number of steps, a scalar.
        risk: the `Risk` at that value.
    """

    value: Array
    risk: Risk


def risk_of(bias: Array, variance: Array) -> Risk:
    return Risk(bias, variance, bias + variance)


class Population(NamedTuple):
    """Σ, σ², and either the prior T or a fixed w* - w0, for which T is its outer product."""

    covariance: Preconditioner
    prior: Preconditioner | None
    teacher: Array | None
    noise_variance: Array

    def times_prior(self, matrix: Array) -> Array:
        """T times a (d, k) matrix."""
        if self.prior is not None:
            return self.prior.matmul(matrix)
        assert self.teacher is not None
        return jnp.outer(self.teacher, self.teacher @ matrix)

    def prior_diagonal(self, d: int) -> Array:
        """diag(T), shape (d,)."""
        if self.prior is not None:
            return diagonal(self.prior, d, self.noise_variance.dtype)
        assert self.teacher is not None
        return self.teacher**2

    def signal(self, d: int) -> Array:
        """diag(Σ T), whose sum is the risk of w0."""
        if self.prior is not None:
            return product_diagonal(self.covariance, self.prior, d, self.noise_variance.dtype)
        assert self.teacher is not None
        return self.teacher * self.covariance.matmul(self.teacher[:, None])[:, 0]


def as_operator(
    value: PreconditionerLike, name: str, columns: Columns | None = None
) -> Preconditioner:
    """`as_preconditioner`, with errors that name the argument."""
    try:
        operator = as_preconditioner(value)
    except (TypeError, ValueError) as error:
        if name == "preconditioner":
            raise
        raise type(error)(
            f"{name} must be a valid matrix, like a preconditioner. {error}"
        ) from None
    if columns is not None and operator.size not in (None, columns.size):
        raise ValueError(f"{name} has size {operator.size}, but there are {columns.size} features.")
    if columns is not None:
        operator.columns.require_same_leaves(columns, name, "the data")
    if is_diagonal(operator) and not is_concrete(operator):
        # No check can raise here, so a negative entry gives NaN instead.
        return jax.tree.map(lambda values: jnp.where(values < 0, jnp.nan, values), operator)
    return operator


def nonnegative(value: ArrayLike, name: str, dtype: DType, *, scalar: bool = True) -> Array:
    """A checked number, which under a trace is NaN if it is bad."""
    value = as_float(value, name)
    if scalar and value.ndim:
        raise ValueError(f"{name} must be a scalar, not of shape {value.shape}. Use jax.vmap.")
    require_nonnegative(value, name)
    return jnp.where(value >= 0, value, jnp.nan).astype(dtype)


def finite_setting(given: ArrayLike, name: str, dtype: DType, kind: str = "zero or more") -> Array:
    """A checked array of ridges, step sizes or steps; under a trace, NaN where one is bad.

    `kind` is "zero or more", "positive" or "whole, from 0", which is also what an error says.
    """
    array = as_float(given, name)
    values = namespace(array).asarray(array)
    valid = (values > 0 if kind == "positive" else values >= 0) & (values < jnp.inf)
    if kind == "whole, from 0":
        valid &= namespace(array).floor(values) == values
    require(valid, f"{name} must be finite and {kind}.")
    return jnp.where(valid, array, jnp.nan).astype(dtype)


def as_population(
    columns: Columns,
    dtype: DType,
    covariance: PreconditionerLike,
    prior: PreconditionerLike,
    teacher: Params | None,
    noise_variance: ScalarLike,
) -> Population:
    """The arguments that every risk takes, checked against the features."""
    if (prior is None) == (teacher is None):
        raise ValueError(
            "Give exactly one of prior= (the second moment of w* - w0) and teacher= (w* - w0)."
        )
    if teacher is not None:
        teacher = columns.vector(teacher, "teacher", dtype, "The data")
    return Population(
        as_operator(covariance, "covariance", columns),
        None if prior is None else as_operator(prior, "prior", columns),
        teacher,
        nonnegative(noise_variance, "noise_variance", dtype),
    )


def population_without_data(
    covariance: PreconditionerLike,
    prior: PreconditionerLike,
    teacher: Params | None,
    noise_variance: ScalarLike,
    P: Preconditioner | None = None,
) -> tuple[Population, int]:
    """The population, and d as its arguments reveal it.

    There is no X to give the size, the layout or the type, so the first argument with a size sets
    d, and the others are checked against it.
    """
    covariance = as_operator(covariance, "covariance")
    prior = None if prior is None else as_operator(prior, "prior")
    known = [operator.columns for operator in (covariance, P, prior) if operator is not None]
    if teacher is not None and is_array_like(teacher):
        teacher = as_float(teacher, "teacher").ravel()
        known.append(Columns(teacher.size))
    elif teacher is not None:
        known.append(Columns(ravel(teacher)[0].size))
    d = next(filter(None, [columns.size for columns in known]), None)
    if d is None:
        raise ValueError("Scalars do not say what d is. Pass a vector, as in covariance=ones(d).")
    columns = next((item for item in known if item.leaves and item.size == d), Columns(d))
    as_operator(P, "preconditioner", columns)
    # A scalar identity has no precision of its own to impose.
    typed = [x for x in jax.tree.leaves((covariance, P, prior, teacher)) if jnp.ndim(x)]
    dtype = working_dtype(typed)
    return as_population(columns, dtype, covariance, prior, teacher, noise_variance), d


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
    """The operator as a (d, d) array."""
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
    """scale * operator + shift I + factors @ core @ factors', in the operator's own form.

    `factors` is (d, r) and `core` (r, r), where r may be 0. A diagonal that gains factors becomes a
    `LowRank`, and an operator of unknown form a `MatrixFree`.
    """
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
    """A `LowRank` that equals these parts, whose factors need not be orthogonal."""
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
