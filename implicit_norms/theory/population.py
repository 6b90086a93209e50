"""The checked description of a data distribution, and the results that refer to one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from implicit_norms.core.arrays import as_float, working_dtype
from implicit_norms.core.checks import is_concrete, require_finite, require_nonnegative
from implicit_norms.core.flatten import Columns, is_array_like, ravel
from implicit_norms.core.types import ArrayLike, DType, Params, ScalarLike
from implicit_norms.geometry.preconditioners import (
    Preconditioner,
    PreconditionerLike,
    as_preconditioner,
)
from implicit_norms.theory.algebra import diagonal, is_diagonal, product_diagonal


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
        if self.prior is not None:
            return self.prior.matmul(matrix)
        assert self.teacher is not None
        return jnp.outer(self.teacher, self.teacher @ matrix)

    def prior_diagonal(self, d: int) -> Array:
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
    leaves = operator.columns.leaves
    if columns is not None and columns.leaves and leaves and leaves != columns.leaves:
        raise ValueError(
            f"{name} has the leaves {dict(leaves)}, but the features have {dict(columns.leaves)}. "
            "They need the same names, shapes and order."
        )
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


def as_population(
    columns: Columns,
    dtype: DType,
    covariance: PreconditionerLike,
    prior: PreconditionerLike,
    teacher: Params | None,
    noise_variance: ScalarLike,
) -> Population:
    if (prior is None) == (teacher is None):
        raise ValueError(
            "Give exactly one of prior= (the second moment of w* - w0) and teacher= (w* - w0)."
        )
    if teacher is not None:
        matrix, _ = columns.matrix(teacher, "The data", dtype)
        if matrix.shape[1] != 1:
            raise ValueError(f"teacher must have {columns.size} entries, not {matrix.shape}.")
        require_finite(teacher, "teacher")
        teacher = matrix[:, 0]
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
    """The population, and d as its arguments reveal it."""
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
