"""Derivatives of factorisations that stay finite at repeated eigenvalues.

JAX differentiates `svd` and `eigh` through 1 / (gap between eigenvalues). Here the value of a
result comes from a factorisation that is held constant, and its derivative from a smooth formula.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from implicit_norms.operators.arrays import epsilon, precise, safe_power

Elementwise = Callable[[jax.Array], jax.Array]


@jax.custom_jvp
def tangent_only(x: jax.Array) -> jax.Array:
    """Zero, with the derivatives of x. Unless it is differentiated, x is never computed by jit."""
    return jnp.zeros_like(x)


@tangent_only.defjvp
def _tangent_only_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return tangent_only(primals[0]), tangents[0]


@jax.custom_jvp
def first_tangent_only(x: jax.Array) -> jax.Array:
    """`tangent_only` for formulas that are exact to first order: a second derivative raises."""
    return jnp.zeros_like(x)


@first_tangent_only.defjvp
def _first_tangent_only_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return jnp.zeros_like(primals[0]), tangents[0] * _constant_one(primals[0])


@jax.custom_jvp
def _constant_one(x: jax.Array) -> jax.Array:
    return jnp.ones_like(x)


@_constant_one.defjvp
def _refuse_second_derivative(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "Matrix roots, powers and exact iterates have first derivatives in the matrix, "
        "but no second ones."
    )


def in_eigenbasis(function: Elementwise, eigenvalues: jax.Array, matrix: jax.Array) -> jax.Array:
    """f(S) for S = `matrix`, whose value is known to be diag(eigenvalues).

    The derivative in S is the Daleckii-Krein formula: dS times the divided differences of f.
    """
    eigenvalues = stop_gradient(eigenvalues)
    values, slopes = jax.jvp(function, (eigenvalues,), (jnp.ones_like(eigenvalues),))
    gaps = eigenvalues[:, None] - eigenvalues[None, :]
    close = jnp.abs(gaps) <= epsilon(gaps) ** (1 / 3) * jnp.abs(eigenvalues)[:, None]
    differences = jnp.where(
        close,
        (slopes[:, None] + slopes[None, :]) / 2,
        (values[:, None] - values[None, :]) / jnp.where(close, 1, gaps),
    )
    # An overflowed difference must not turn the zero below into NaN.
    differences = stop_gradient(jnp.where(jnp.isfinite(differences), differences, 0))
    return jnp.diag(values) + differences * first_tangent_only((matrix + matrix.T) / 2)


@precise
def matrix_function(function: Elementwise, matrix: jax.Array, cutoff: float = 0.0) -> jax.Array:
    """f(S) for symmetric S. Eigenvalues within `cutoff` times the largest count as zero."""
    eigenvalues, vectors = jnp.linalg.eigh(stop_gradient(matrix))
    size = jnp.abs(eigenvalues)
    eigenvalues = jnp.where(size <= cutoff * jnp.max(size), 0, eigenvalues)
    return vectors @ in_eigenbasis(function, eigenvalues, vectors.T @ matrix @ vectors) @ vectors.T


@jax.jit
def matrix_power(matrix: jax.Array, exponent: Any) -> jax.Array:
    """S ** exponent on the range of a positive semi-definite S, and zero on its null space."""
    diagonal = jnp.diag(matrix)
    # The entries of a diagonal matrix are exact, however small.
    exact = jnp.all(matrix == jnp.diag(diagonal))
    cutoff: Any = jnp.where(exact, 0, 4 * epsilon(matrix))
    return matrix_function(lambda x: safe_power(x, exponent), matrix, cutoff)
