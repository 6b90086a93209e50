"""The Kronecker product of two preconditioners, which is never formed.

A matrix G with its rows laid end to end is a vector, on which G -> A G B is the matrix A ⊗ B. Its
powers, its factor and its diagonal are the Kronecker products of A's and B's. So each is left to
the two sides, which may have any form, and all that is needed here is to apply one along each axis.
"""

import functools

import jax
import jax.numpy as jnp

from implicit_norms.core.flatten import as_arrays
from implicit_norms.core.types import DType, Params, ScalarLike
from implicit_norms.geometry.norm import Factor, Operator, Preconditioner
from implicit_norms.geometry.preconditioners import PreconditionerLike, as_preconditioner


class Kronecker(Preconditioner):
    """The preconditioner G -> left G right, for weights of shape (m, n) or their m n entries.

    It equals `Dense(jnp.kron(left, right))`, but with dense sides it stores m² + n² numbers, and a
    product costs m n (m + n). Its norm is |W|² = trace(W' left⁻¹ W right⁻¹).

    The identity as a side is `jnp.ones(n)`. An invertible right factor changes the path of a
    regression with k outputs, but not its end. It couples the outputs, which has these limits:

    - `min_norm_solution`, `pgd_iterate`, `pgd_flow` and `ridge_solution` work on a row for each
      example and output, which takes k² times the memory of X. A sweep runs the plain loop.
    - Spans, margins and risks need a column of X for each entry that P acts on. For a span of the
      rows, pass `.left`. Multi-class margins take no factor between the classes.

    Args:
        left, right: a vector, a matrix or any `Preconditioner` that has a size, m and n.

    Attributes:
        left, right: the two sides, as preconditioners.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> P = inorm.Kronecker([[2.0, 1.0], [1.0, 2.0]], [1.0, 10.0])
    >>> P.apply(jnp.eye(2)).tolist()
    [[2.0, 10.0], [1.0, 20.0]]
    """

    def __init__(self, left: PreconditionerLike, right: PreconditionerLike) -> None:
        self.left, self.right = as_preconditioner(left), as_preconditioner(right)
        m, n = self.left.size, self.right.size
        if m is None or n is None:
            raise ValueError(
                "Each side of a Kronecker product needs a size, which None or a scalar lacks. For "
                "the identity of size n, pass jnp.ones(n)."
            )
        super().__init__(m * n)

    @property
    def _sides(self) -> tuple[int, int]:
        return self.left.size or 1, self.right.size or 1

    def _on_both_sides(self, left: Operator, right: Operator, matrix: jax.Array) -> jax.Array:
        """(left ⊗ right) times each column of an (m n, k) matrix."""
        (m, n), k = self._sides, matrix.shape[1]
        half = left(matrix.reshape(m, n * k)).reshape(m, n, k).swapaxes(0, 1)
        return right(half.reshape(n, m * k)).reshape(n, m, k).swapaxes(0, 1).reshape(m * n, k)

    def matmul(self, matrix: jax.Array) -> jax.Array:
        return self._on_both_sides(self.left.matmul, self.right.matmul, matrix)

    def apply(self, v: Params) -> Params:
        """Returns left V right, shaped like v. A transposed matrix is an error."""
        (m, n), v = self._sides, as_arrays(v)
        if m != n and min(m, n) > 1 and [jnp.shape(x) for x in jax.tree.leaves(v)] == [(n, m)]:
            raise ValueError(
                f"This Kronecker product acts on a matrix of shape {(m, n)}, not {(n, m)}. Swap "
                "left and right."
            )
        return super().apply(v)

    def power(self, exponent: ScalarLike) -> Preconditioner:
        return self._replace(left=self.left.power(exponent), right=self.right.power(exponent))

    def factor(self) -> Factor | None:
        left, right = self.left.factor(), self.right.factor()
        if left is None or right is None:
            return None
        return Factor(
            times=functools.partial(self._on_both_sides, left.times, right.times),
            transposed=functools.partial(self._on_both_sides, left.transposed, right.transposed),
        )

    def diagonal_estimate(self, dtype: DType) -> jax.Array:
        return jnp.kron(self.left.diagonal_estimate(dtype), self.right.diagonal_estimate(dtype))
