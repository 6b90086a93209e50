"""The scalar, diagonal, dense and matrix-free preconditioners, and the conversion of arguments.

A public function takes None, a number, a vector or a matrix wherever it takes a preconditioner, and
first calls `as_preconditioner` or `as_norm`. After that it sees only the interface.

Constructors check that P is positive semi-definite, since any other defines no norm and makes
descent diverge. Powers are built by `_replace`, which skips those checks.
"""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import scipy.linalg

from implicit_norms.core.arrays import as_float, epsilon, precise, safe_norm, safe_power
from implicit_norms.core.checks import (
    as_limit,
    is_collecting,
    is_concrete,
    namespace,
    require,
    require_count,
    require_finite,
    trees_equal,
)
from implicit_norms.core.flatten import (
    Columns,
    as_arrays,
    cast_like,
    gathered,
    is_array_like,
    is_sharded,
    ravel,
    spread,
)
from implicit_norms.core.types import ArrayLike, DType, Flag, Params, ScalarLike
from implicit_norms.geometry.norm import OWNER, Factor, KrylovPower, Norm, Preconditioner
from implicit_norms.linalg.eigen import graded_power, pseudo_solve
from implicit_norms.linalg.leaves import in_common_type
from implicit_norms.linalg.rank import warn_if_unresolved

# None is the identity; an array is a scalar, a (d,) diagonal or a (d, d) matrix.
PreconditionerLike: TypeAlias = Preconditioner | ArrayLike | None
NormLike: TypeAlias = Norm | PreconditionerLike


class Scalar(Preconditioner):
    """P = c I, for parameters of any shape."""

    def __init__(self, value: ScalarLike) -> None:
        super().__init__()
        self.value = checked_diagonal(as_float(value, OWNER))

    def matmul(self, matrix: jax.Array) -> jax.Array:
        return self.value.astype(matrix.dtype) * matrix

    def apply(self, v: Params) -> Params:
        v = as_arrays(v)
        return cast_like(jax.tree.map(self.matmul, in_common_type(v)), v)

    def power(self, exponent: ScalarLike) -> Preconditioner:
        return self._replace(value=safe_power(self.value, exponent))

    def factor(self) -> Factor:
        root = self.sqrt().matmul
        return Factor(root, root)


class Diagonal(Preconditioner):
    """A diagonal preconditioner, from a (d,) vector or values shaped like the parameters.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> P = inorm.Diagonal({"w": jnp.array([2.0, 3.0]), "b": jnp.array(5.0)})
    >>> P.apply({"w": jnp.ones(2), "b": jnp.array(1.0)})["w"].tolist()
    [2.0, 3.0]
    """

    values: jax.Array | list[jax.Array]  # a pytree is flattened, unless that would gather it

    def __init__(self, values: ArrayLike | Params) -> None:
        if is_array_like(values):
            self.values = as_float(values, OWNER)
            self.columns = Columns(self.values.size)
        else:
            with jax.ensure_compile_time_eval():
                leaves = in_common_type(jax.tree.leaves(values))
                self.values = leaves if is_sharded(leaves) else ravel(leaves)[0]
            self.columns = Columns.of_tree(values)
        jax.tree.map(checked_diagonal, self.values)

    def matmul(self, matrix: jax.Array) -> jax.Array:
        return self.diagonal_estimate(matrix.dtype)[:, None] * matrix

    def apply(self, v: Params) -> Params:
        v = as_arrays(v)
        leaves, restore = self.columns.select(v, OWNER)
        leaves = in_common_type(leaves)
        pairs = zip(spread(self.values, leaves), leaves, strict=True)
        return cast_like(restore([scale.astype(leaf.dtype) * leaf for scale, leaf in pairs]), v)

    def power(self, exponent: ScalarLike) -> Preconditioner:
        return self._replace(values=jax.tree.map(lambda x: safe_power(x, exponent), self.values))

    def factor(self) -> Factor:
        root = self.sqrt().matmul
        return Factor(root, root)

    def diagonal_estimate(self, dtype: DType) -> jax.Array:
        return ravel(self.values, dtype)[0]


def checked_diagonal(values: jax.Array) -> jax.Array:
    """The values, once they are known to be finite and not negative."""
    require_finite(values, OWNER)
    require(
        namespace(values).asarray(values) >= 0,
        "The preconditioner has a negative diagonal entry, so it is not positive definite and "
        "defines no norm.",
    )
    return values


class Dense(Preconditioner):
    """A preconditioner given as a symmetric positive semi-definite (d, d) matrix.

    Concrete values are checked by a Cholesky factorisation, so build a large one once and reuse it.

    Inside your own `jit` a traced matrix is not checked, since that would factorise it in each
    step. Solves use that factorisation, and powers an eigendecomposition.

    Once P is scaled to a unit diagonal, an eigenvalue below about 4 eps counts as zero, whatever
    the units of the features. A matrix that is as ill-conditioned as that gets a pseudo-inverse
    with no warning. A power other than -1 warns if the eigenvalues span over (0.01/eps)², which is
    7e9 in float32.

    >>> import implicit_norms as inorm
    >>> inorm.Dense([[2.0, 1.0], [1.0, 2.0]]).apply([1.0, 0.0]).tolist()
    [2.0, 1.0]
    """

    def __init__(self, matrix: ArrayLike) -> None:
        self.matrix = gathered(as_float(matrix, OWNER))
        if self.matrix.ndim != 2 or self.matrix.shape[0] != self.matrix.shape[1]:
            raise ValueError(
                f"A preconditioner matrix must be square, not {self.matrix.shape}. For an "
                "elementwise scale shaped like the parameters, use inorm.Diagonal(scale)."
            )
        self.columns = Columns(len(self.matrix))
        require_definite(self.matrix)

    def matmul(self, matrix: jax.Array) -> jax.Array:
        return self.matrix.astype(matrix.dtype) @ matrix

    def power(self, exponent: ScalarLike) -> Preconditioner:
        if is_concrete(exponent) and exponent == -1:
            identity = jnp.eye(len(self.matrix), dtype=self.matrix.dtype)
            return self._replace(matrix=pseudo_solve(self.matrix, identity))
        matrix, condition = graded_power(self.matrix, exponent)
        warn_if_unresolved(condition, "the preconditioner")
        return self._replace(matrix=matrix)

    def diagonal_estimate(self, dtype: DType) -> jax.Array:
        return jnp.diag(self.matrix).astype(dtype)


def require_definite(matrix: jax.Array, scale: ScalarLike = 0.0) -> None:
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
    # Cholesky succeeds just for a definite matrix. The shift lets a semi-definite one pass.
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


def as_preconditioner(value: NormLike) -> Preconditioner:
    """Converts None (the identity), a scalar, a (d,) diagonal or a (d, d) matrix.

    Returns:
        A `Preconditioner`. One that is given is returned as it is.

    >>> import implicit_norms as inorm
    >>> inorm.as_preconditioner([4.0, 16.0]).sqrt().apply([1.0, 1.0]).tolist()
    [2.0, 4.0]
    """
    if isinstance(value, Preconditioner):
        return value
    if value is None:
        return Scalar(1.0)
    if isinstance(value, Norm):
        if (P := value.quadratic_form()) is None:
            raise TypeError(
                f"The {value.name} norm is not quadratic, so it is no preconditioner. Pass it as "
                "norm=, or to inorm.steepest_descent."
            )
        return P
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


def as_norm(norm: NormLike, preconditioner: PreconditionerLike = None) -> Norm:
    """The norm given in either argument; a `Preconditioner` if it is quadratic."""
    if norm is not None and preconditioner is not None:
        raise ValueError("Give norm or preconditioner, not both: a preconditioner is a norm.")
    if isinstance(norm, Norm):
        return norm.quadratic_form() or norm
    if isinstance(norm, str):
        raise TypeError(f"norm takes an inorm.Norm, such as inorm.lp_norm(1), not {norm!r}.")
    return as_preconditioner(preconditioner if norm is None else norm)


def require_fits(preconditioner: Preconditioner, features: int | Columns, name: str = "X") -> None:
    """Raise unless P has a row for each of the features, in the same layout."""
    columns = Columns(features) if isinstance(features, int) else features
    if preconditioner.size not in (None, columns.size):
        raise ValueError(
            f"The preconditioner has size {preconditioner.size}, but {name} has {columns.size} "
            "columns."
        )
    preconditioner.columns.require_same_leaves(columns, "The preconditioner", name)


def same_norm(first: Preconditioner, second: Preconditioner | None) -> Flag:
    """Whether two preconditioners are evidently proportional. Traced if their values are."""
    if isinstance(first, Scalar) and isinstance(second, Scalar):
        return True
    return trees_equal(first, second)


@dataclasses.dataclass(frozen=True, eq=False)
class _Program:
    """A traced `matvec`. It is compared by identity, as part of a pytree's structure."""

    jaxpr: jax.extend.core.Jaxpr
    dtype: DType


class MatrixFree(Preconditioner):
    """A preconditioner given as a function v -> P v: linear, symmetric and positive definite.

    Solves use conjugate gradients, and other powers Lanczos. One that has not converged after
    `max_iterations` products is an error, or NaN under a trace. Arrays that `matvec` closes over
    become leaves of this pytree, so they pass through jit and grad as data.

    It is tested on two random vectors, which finds asymmetry, but negative eigenvalues only if they
    are large. An eigenvalue below 4 eps times the largest counts as zero, and a negative power
    warns if that leaves out a part of the vector.

    The derivative of a solve is another solve, and is NaN if that does not converge. That of a root
    is only as accurate as `max_iterations` allows, and its error is not estimated.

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
        trace = jax.make_jaxpr(lambda v: ravel(matvec(cast_like(restore(v), like)), v.dtype)[0])
        closed = trace(flat)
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
        """P times a (d,) vector, computed in the type that `matvec` was traced for."""
        program = self._program
        (image,) = jax.core.eval_jaxpr(program.jaxpr, self._constants, vector.astype(program.dtype))
        return image.astype(vector.dtype)

    def matmul(self, matrix: jax.Array) -> jax.Array:
        return jax.vmap(self._product, 1, 1)(matrix)

    def power(self, exponent: ScalarLike) -> Preconditioner:
        if is_concrete(exponent) and exponent == 1:
            return self
        return KrylovPower(self, exponent, self._iterations, epsilon(self._program.dtype))
