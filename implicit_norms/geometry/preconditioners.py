"""The preconditioner interface, and its scalar, diagonal and dense forms."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from implicit_norms.core.arrays import as_float, epsilon, precise, safe_power, working_dtype
from implicit_norms.core.checks import (
    is_collecting,
    is_concrete,
    namespace,
    require,
    require_finite,
)
from implicit_norms.core.flatten import Columns, cast_like, is_array_like, ravel
from implicit_norms.core.pytrees import Node, trees_equal
from implicit_norms.linalg.eigen import graded_power, pseudo_solve, warn_if_unresolved

Operator = Callable[[jax.Array], jax.Array]


class Factor(NamedTuple):
    """L with L L' = P, as maps of (d, k) matrices."""

    times: Operator
    transposed: Operator


class Preconditioner(Node, abc.ABC):
    """A symmetric positive semi-definite matrix P, standing for the norm |w|² = w'P⁻¹w.

    It acts on a vector or pytree of d entries, or on each column of a (d, k) matrix. Where P is
    singular, inverses are pseudo-inverses. Every form is a pytree.

    >>> import implicit_norms as inorm
    >>> float(inorm.as_preconditioner([4.0, 1.0]).norm([6.0, 4.0]))
    5.0
    """

    _static: ClassVar[Any] = ("columns",)
    columns: Columns

    @abc.abstractmethod
    def matmul(self, matrix: jax.Array) -> jax.Array:
        """P times a (d, k) matrix."""

    @abc.abstractmethod
    def _power(self, exponent: Any) -> "Preconditioner": ...

    def _solve(self, matrix: jax.Array) -> jax.Array:
        return self._power(-1.0).matmul(matrix)

    def _factor(self) -> Factor | None:
        """A cheap factor, if there is one: it halves the digits lost to P's conditioning."""
        root = self._power(0.5).matmul
        return Factor(root, root)

    def _diagonal_estimate(self, dtype: Any) -> jax.Array:
        """P's diagonal, if it can be read off. It is only used to choose units."""
        return jnp.ones(self.size or 1, dtype)

    @property
    def size(self) -> int | None:
        """d, or None for a multiple of the identity, which fits any size."""
        return self.columns.size

    @precise
    def _act(self, operator: Operator, tree: Any) -> Any:
        tree = as_float(tree, "The vector") if _is_plain_data(tree) else tree
        matrix, restore = self.columns.matrix(tree, "The preconditioner")
        return cast_like(restore(operator(matrix)), tree)

    def apply(self, v: Any) -> Any:
        """P v, shaped like v."""
        return self._act(self.matmul, v)

    def solve(self, v: Any) -> Any:
        """P⁻¹ v, shaped like v. For many solves, keep `inverse()` and apply that."""
        return self._act(self._solve, v)

    @precise
    def norm(self, w: Any) -> jax.Array:
        """sqrt(w'P⁻¹w), summed over the outputs of a matrix. Its derivative at 0 is 0."""
        matrix, _ = self.columns.matrix(w, "The preconditioner")
        largest = jax.lax.stop_gradient(jnp.max(jnp.abs(matrix)))
        unit = matrix / jnp.where(largest > 0, largest, 1)
        return largest * safe_power(jnp.vdot(unit, self._solve(unit)), 0.5)

    @precise
    def power(self, exponent: Any) -> "Preconditioner":
        """The symmetric power P ** exponent, in a form as compact as this one."""
        return self._power(exponent)

    def sqrt(self) -> "Preconditioner":
        """The symmetric root S, with S S = P."""
        return self.power(0.5)

    def inverse(self) -> "Preconditioner":
        """P⁻¹."""
        return self.power(-1.0)

    @precise
    def to_dense(self, size: int | None = None) -> jax.Array:
        """The d x d matrix. `size` is needed only for a multiple of the identity."""
        size = self.size or size
        if size is None:
            raise ValueError("A scalar preconditioner has no size: call to_dense(size).")
        return self.matmul(jnp.eye(size, dtype=working_dtype(self)))


def _is_plain_data(value: Any) -> bool:
    return is_array_like(value) and not isinstance(value, jax.Array)


class Scalar(Preconditioner):
    """P = c I, for parameters of any shape."""

    def __init__(self, value: Any) -> None:
        self.columns = Columns(None)
        self.value = checked_diagonal(as_float(value, "The preconditioner"))

    def matmul(self, matrix: jax.Array) -> jax.Array:
        return self.value.astype(matrix.dtype) * matrix

    def _power(self, exponent: Any) -> Preconditioner:
        return self._replace(value=safe_power(self.value, exponent))


class Diagonal(Preconditioner):
    """P = diag(values), from a (d,) vector or an array or pytree shaped like the parameters.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> P = inorm.Diagonal({"w": jnp.array([2.0, 3.0]), "b": jnp.array(5.0)})
    >>> P.apply({"w": jnp.ones(2), "b": jnp.array(1.0)})["w"].tolist()
    [2.0, 3.0]
    """

    def __init__(self, values: Any) -> None:
        if is_array_like(values):
            flat = as_float(values, "The preconditioner")
            self.columns = Columns(flat.size)
        else:
            with jax.ensure_compile_time_eval():
                flat = ravel(values)[0]
            self.columns = Columns.of_tree(values)
        self.values = checked_diagonal(flat)

    def matmul(self, matrix: jax.Array) -> jax.Array:
        return self.values.astype(matrix.dtype).reshape(-1, 1) * matrix

    def _power(self, exponent: Any) -> Preconditioner:
        return self._replace(values=safe_power(self.values, exponent))


def checked_diagonal(values: jax.Array) -> jax.Array:
    require_finite(values, "The preconditioner")
    require(
        namespace(values).asarray(values) >= 0,
        "The preconditioner has a negative diagonal entry, so it is not positive definite and "
        "defines no norm.",
    )
    return values


class Dense(Preconditioner):
    """P as a symmetric positive semi-definite (d, d) matrix.

    Concrete values are checked by a Cholesky factorisation, so build a large one once and reuse it.

    >>> import implicit_norms as inorm
    >>> inorm.Dense([[2.0, 1.0], [1.0, 2.0]]).apply([1.0, 0.0]).tolist()
    [2.0, 1.0]
    """

    def __init__(self, matrix: Any) -> None:
        self.matrix = as_float(matrix, "The preconditioner")
        if self.matrix.ndim != 2 or self.matrix.shape[0] != self.matrix.shape[1]:
            raise ValueError(
                f"A preconditioner matrix must be square, not {self.matrix.shape}. For an "
                "elementwise scale shaped like the parameters, use inorm.Diagonal(scale)."
            )
        self.columns = Columns(len(self.matrix))
        require_definite(self.matrix)

    def matmul(self, matrix: jax.Array) -> jax.Array:
        return self.matrix.astype(matrix.dtype) @ matrix

    def _power(self, exponent: Any) -> Preconditioner:
        if is_concrete(exponent) and exponent == -1:
            identity = jnp.eye(len(self.matrix), dtype=self.matrix.dtype)
            return self._replace(matrix=pseudo_solve(self.matrix, identity))
        matrix, condition = graded_power(self.matrix, exponent)
        warn_if_unresolved(condition, "the preconditioner")
        return self._replace(matrix=matrix)

    def _factor(self) -> None:
        return None

    def _diagonal_estimate(self, dtype: Any) -> jax.Array:
        return jnp.diag(self.matrix).astype(dtype)


def require_definite(matrix: jax.Array, scale: Any = 0.0) -> None:
    """Refuse a matrix that is asymmetric or indefinite beyond its own or `scale`'s rounding."""
    if not (is_concrete((matrix, scale)) or is_collecting()):
        return  # a factorisation in every step of a user's loop would cost more than the step
    require_finite(matrix, "The preconditioner")
    xp = namespace(matrix, scale)
    eps, values = epsilon(matrix), xp.asarray(matrix)
    largest = xp.max(xp.abs(values))
    # A computed inverse is symmetric only to about eps times its condition number.
    require(
        xp.max(xp.abs(values - values.T)) <= max(eps**0.5, 1e-6) * largest,
        "The preconditioner is not symmetric. If that is only rounding, pass (P + P.T) / 2.",
    )
    rounding = 8 * eps * (xp.sum(xp.abs(values), axis=0) + xp.asarray(scale))
    shifted = (values + values.T) / 2 + xp.diag(rounding + np.finfo(values.dtype).tiny)
    if xp is np:
        (factorise,) = scipy.linalg.get_lapack_funcs(("potrf",), (shifted,))
        definite = factorise(shifted)[1] == 0
    else:
        definite = jnp.isfinite(jnp.linalg.cholesky(shifted))
    require(
        definite,
        "The preconditioner is indefinite: it has a negative eigenvalue, so it defines no norm. "
        "It must be positive definite; add a multiple of the identity.",
    )


def as_preconditioner(value: Any) -> Preconditioner:
    """None (the identity), a scalar, a (d,) diagonal or a (d, d) matrix as a `Preconditioner`.

    >>> import implicit_norms as inorm
    >>> inorm.as_preconditioner([4.0, 16.0]).sqrt().apply([1.0, 1.0]).tolist()
    [2.0, 4.0]
    """
    if isinstance(value, Preconditioner):
        return value
    if value is None:
        return Scalar(1.0)
    if callable(value) or not is_array_like(value):
        raise TypeError(
            "A preconditioner is None, a scalar, a vector, a matrix or an inorm.Preconditioner, "
            f"not a {type(value).__name__}. Wrap a pytree of scales in inorm.Diagonal, and a "
            "function in inorm.MatrixFree."
        )
    array = as_float(value, "The preconditioner")
    if array.ndim == 0:
        return Scalar(array)
    return Diagonal(array) if array.ndim == 1 else Dense(array)


def require_fits(preconditioner: Preconditioner, features: int | Columns, name: str = "X") -> None:
    columns = Columns(features) if isinstance(features, int) else features
    if preconditioner.size not in (None, columns.size):
        raise ValueError(
            f"The preconditioner has size {preconditioner.size}, but {name} has {columns.size} "
            "columns."
        )
    leaves = preconditioner.columns.leaves
    if leaves and columns.leaves and leaves != columns.leaves:
        raise ValueError(
            f"The preconditioner has the leaves {dict(leaves)}, but {name} has "
            f"{dict(columns.leaves)}. They need the same names, shapes and order."
        )


def same_norm(first: Preconditioner, second: Preconditioner) -> Any:
    """Whether two preconditioners are evidently proportional. Traced if their values are."""
    if isinstance(first, Scalar) and isinstance(second, Scalar):
        return True
    return trees_equal(first, second)
