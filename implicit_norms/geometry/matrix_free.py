"""A preconditioner that is known only by its products."""

import dataclasses
from collections.abc import Callable

import jax
import jax.extend.core
import jax.numpy as jnp

from implicit_norms.core.arrays import epsilon, precise, safe_norm
from implicit_norms.core.checks import is_concrete, require, require_count
from implicit_norms.core.flatten import Columns, cast_like, is_array_like, ravel
from implicit_norms.core.types import DType, Params, ScalarLike
from implicit_norms.geometry.quadratic import KrylovPower, Preconditioner
from implicit_norms.linalg.counts import as_limit


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    jaxpr: jax.extend.core.Jaxpr
    dtype: DType


class MatrixFree(Preconditioner):
    """A preconditioner given as a function v -> P v: linear, symmetric and positive definite.

    Solves use conjugate gradients, and other powers Lanczos. One that has not converged after
    `max_iterations` products is an error, or NaN under a trace. Arrays that `matvec` closes over
    become leaves of this pytree, so they pass through jit and grad as data.

    Args:
        matvec: maps a vector or pytree shaped like `like` to another.
        like: d, or an example of the parameters.
        max_iterations: the most products in a solve or power. Lanczos stores as many vectors.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> P = inorm.MatrixFree(lambda v: v + jnp.sum(v), 3)
    >>> P.solve(jnp.full(3, 4.0)).round(4).tolist()
    [1.0, 1.0, 1.0]
    """

    static_fields = ("_program", "_iterations")

    @precise
    def __init__(
        self, matvec: Callable[[Params], Params], like: int | Params, *, max_iterations: int = 300
    ) -> None:
        if isinstance(like, int):
            like = jnp.zeros(require_count(like, "like", 1))
        flat, restore = ravel(like)
        closed = jax.make_jaxpr(lambda v: ravel(matvec(cast_like(restore(v), like)), v.dtype)[0])(
            flat
        )
        if closed.out_avals[0].shape != flat.shape:
            raise ValueError(
                f"matvec must return {flat.size} entries, like its input, "
                f"not {closed.out_avals[0].size}."
            )
        self.columns = Columns(flat.size) if is_array_like(like) else Columns.of_tree(like)
        self._program = _Program(closed.jaxpr, flat.dtype)
        self._constants = [jnp.asarray(constant) for constant in closed.consts]
        self._iterations = as_limit(max_iterations, "max_iterations", 1)
        self._probe(flat)

    def _probe(self, like: jax.Array) -> None:
        """Two random vectors reveal asymmetry almost surely, and gross indefiniteness."""
        u, v = jax.random.normal(jax.random.key(0), (2, like.size), like.dtype)
        Pu, Pv = self._product(u), self._product(v)
        slack = epsilon(like) ** 0.5 * (safe_norm(Pu) + safe_norm(Pv))
        require(jnp.abs(u @ Pv - v @ Pu) <= 10 * slack, "The preconditioner is not symmetric.")
        require(
            jnp.minimum(u @ Pu, v @ Pv) >= -slack,
            "The preconditioner is indefinite: v'Pv is negative for some v.",
        )

    def _product(self, vector: jax.Array) -> jax.Array:
        program = self._program
        (image,) = jax.core.eval_jaxpr(program.jaxpr, self._constants, vector.astype(program.dtype))
        return image.astype(vector.dtype)

    def matmul(self, matrix: jax.Array) -> jax.Array:
        return jax.vmap(self._product, 1, 1)(matrix)

    def power(self, exponent: ScalarLike) -> Preconditioner:
        if is_concrete(exponent) and exponent == 1:
            return self
        return KrylovPower(self, exponent, self._iterations, epsilon(self._program.dtype))
