"""Functions of a matrix, with derivatives that stay finite at repeated eigenvalues.

JAX differentiates `svd` and `eigh` through 1 / (gap between eigenvalues). A function such as a
matrix root is smooth where that gap closes, but the chain rule through the factors gives NaN. So
here, and throughout the library, a result is put together from two parts:

    value + tangent_only(formula)

The value comes from a factorisation that is held constant. The formula is any smooth expression
with the right derivative. `tangent_only` is zero, so the formula may be inaccurate or costly: the
compiler drops it unless a derivative is asked for.

`in_eigenbasis` supplies that formula for any function of a symmetric matrix, and
`map_singular_values` for one of a rectangular matrix.
"""

import functools
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.lax import stop_gradient

from implicit_norms.core.arrays import (
    any_lane,
    epsilon,
    precise,
    safe_divide,
    safe_power,
    where_needed,
)
from implicit_norms.core.compiler import jit
from implicit_norms.core.types import ScalarLike
from implicit_norms.linalg.rank import (
    Factors,
    eigen_floor,
    entry_floor,
    graded_svd,
    ranked_svd,
    real_eigenvalues,
    svd,
)

Elementwise = Callable[[jax.Array], jax.Array]


def _zero_with_rule(tangent: Callable[[Array], Array | ad.Zero]) -> Elementwise:
    """A function that is zero, and whose tangent is `tangent` of its argument's.

    In a second derivative of a scan, JAX 0.10 replaces a `custom_jvp` by its body, but a primitive
    keeps its rule. This one has the values and the name of `select_n`, so that proofs and the
    hashes of checkpoints take it for that.
    """
    primitive = core.Primitive("select_n")

    def zero(x: Array) -> Array:
        # Unlike zeros_like, this is batched whenever x is, as a later derivative of a vmap needs.
        return primitive.bind(jnp.zeros_like(x, bool), jnp.zeros_like(x), x)

    def batched(_: object, args: list[Array], axes: list[int | None]) -> tuple[Array, int | None]:
        if all(axis is None for axis in axes):
            return primitive.bind(*args), None
        plain = jax.make_jaxpr(jax.vmap(jax.lax.select_n, tuple(axes)))(*args)
        own = {jax.lax.select_n_p: primitive}
        eqns = [e.replace(primitive=own.get(e.primitive, e.primitive)) for e in plain.eqns]
        return jax.core.eval_jaxpr(plain.jaxpr.replace(eqns=eqns), plain.consts, *args)[0], 0

    primitive.def_impl(jax.lax.select_n)
    primitive.def_abstract_eval(lambda never, zeros, x: x)
    mlir.register_lowering(primitive, mlir.lower_fun(jax.lax.select_n, multiple_results=False))
    ad.primitive_jvps[primitive] = lambda args, tangents: (zero(args[2]), tangent(tangents[2]))
    batching.fancy_primitive_batchers[primitive] = batched
    return zero


def _refuse_second_derivative(*unused: object) -> NoReturn:
    raise NotImplementedError(
        "Matrix roots, powers and exact iterates have first derivatives in the matrix, "
        "but no second ones."
    )


def _undefined(tangent: Array | ad.Zero) -> Array | ad.Zero:
    return tangent if isinstance(tangent, ad.Zero) else tangent * jnp.nan


_passing_tangent = _zero_with_rule(lambda tangent: tangent)
# Checkpoints' hashes include these two calls around the primitive. Where a scan has dropped them,
# the result is NaN and no error, so that a branch that is never taken does no harm.
_refusing_tangent = jax.custom_jvp(_zero_with_rule(_undefined))
_constant_one = jax.custom_jvp(lambda x: 1 + _refusing_tangent(x))
_refusing_tangent.defjvp(_refuse_second_derivative)
_constant_one.defjvp(_refuse_second_derivative)


@jax.custom_jvp
def tangent_only(x: jax.Array) -> jax.Array:
    """Zero, with the derivatives of x. Unless it is differentiated, x is never computed by jit."""
    return _passing_tangent(x)


@tangent_only.defjvp
def _tangent_only_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return tangent_only(primals[0]), tangents[0]


@jax.custom_jvp
def first_tangent_only(x: jax.Array) -> jax.Array:
    """`tangent_only` for formulas that are exact to first order: a second derivative raises."""
    return tangent_only(x)


@first_tangent_only.defjvp
def _first_tangent_only_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return tangent_only(stop_gradient(primals[0])), tangents[0] * _constant_one(primals[0])


def in_eigenbasis(function: Elementwise, eigenvalues: jax.Array, matrix: jax.Array) -> jax.Array:
    """f(S) for S = `matrix`, whose value is known to be diag(eigenvalues).

    The derivative in S is the Daleckii-Krein formula: dS times the divided differences of f.

    Pass V'S V for constant eigenvectors V, shape (m, m), with the (m,) eigenvalues. Where two are
    close, their divided difference would cancel, and the mean of their slopes takes its place.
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


def _cut_eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rising eigenvalues and their vectors, with 0 for each value that is only rounding."""
    values, vectors = jnp.linalg.eigh(matrix)
    real = real_eigenvalues(matrix, values, vectors, eigen_floor(jnp.max(jnp.abs(values))))
    # The entries of a diagonal matrix are exact, however small.
    return jnp.where(real | _is_diagonal(matrix) | jnp.isnan(values), values, 0), vectors


def _is_diagonal(matrix: jax.Array) -> jax.Array:
    return jnp.all(matrix == jnp.diag(jnp.diag(matrix)))


@precise
def scaled_eigh(
    matrix: jax.Array, sizes: jax.Array, decompose: Callable[[jax.Array], Factors] = svd
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Rising eigenvalues of S, their vectors, and whether S is semi-definite, as they assume.

    Entry (i, j) is taken to be rounded relative to sqrt(sizes[i] sizes[j]). The rank is found in
    those units, and the eigenvalues come from a root of S, which resolves twice the decades.
    """
    scale = jnp.sqrt(jnp.where(sizes > 0, sizes, 1))
    order = jnp.argsort(-sizes)  # an SVD is most accurate when the long rows come first
    # With a diagonal near 1, an eigenvalue is small only if features depend on each other.
    unit = matrix / scale[:, None] / scale[None, :]
    values, vectors = jnp.linalg.eigh(unit)
    rounding = eigen_floor(jnp.maximum(values[-1], 1))
    real = real_eigenvalues(unit, values, vectors, rounding)
    kept = jax.lax.cumsum((~real | (values < 0)).astype(jnp.int32), reverse=True) == 0
    indefinite = jnp.any(real & (values < -8 * rounding)) | jnp.isnan(values[0])
    # Back in the given units, root root' is S without its rounding.
    root = safe_power(sizes, 0.5)[:, None] * vectors * jnp.sqrt(jnp.where(kept, values, 0))[None, :]
    U, singular, _ = decompose(root[order, ::-1])
    eigenvalues = jnp.where(kept, singular[::-1] ** 2, 0)
    empty = jnp.all((sizes > 0)[:, None] | (matrix == 0))
    return eigenvalues, U[jnp.argsort(order), ::-1], empty & ~indefinite


def root_condition(eigenvalues: jax.Array) -> jax.Array:
    """The condition number of S's root on its range, which bounds `scaled_eigh`'s error."""
    roots = safe_power(eigenvalues, 0.5)
    return jnp.max(roots) / jnp.min(roots, where=roots > 0, initial=jnp.inf)


@jit
def graded_eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`eigh` with rounding cut to zero, that keeps the eigenvalues of features in small units.

    The last result is the condition number to warn of. None has a derivative.

    The eigenvalues rise, and the vectors are columns. It costs a second factorisation only if the
    diagonal spans over two decades and the smallest value is in doubt.
    """
    matrix = stop_gradient(matrix)
    diagonal, (values, vectors) = jnp.diag(matrix), _cut_eigh(matrix)
    graded = jnp.min(diagonal, where=diagonal > 0, initial=jnp.inf) < jnp.max(diagonal) / 100
    doubtful = graded & (values[0] < epsilon(matrix) ** 0.5 * values[-1]) & ~_is_diagonal(matrix)
    # These stand, unless the units differ and the smallest value has lost half its digits.
    plain = values, vectors, jnp.ones((), matrix.dtype)

    return where_needed(doubtful, _rescaled_eigh, plain, matrix, values, vectors)


def _rescaled_eigh(
    matrix: jax.Array, values: jax.Array, vectors: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`scaled_eigh` in the units of the diagonal; the given factors if S is indefinite."""
    better, turned, semidefinite = scaled_eigh(matrix, jnp.diag(matrix), graded_svd)
    return (
        jnp.where(semidefinite, better, values),
        jnp.where(semidefinite, turned, vectors),
        jnp.where(semidefinite, root_condition(better), 1),
    )


@precise
def _power(
    matrix: jax.Array, exponent: ScalarLike, values: jax.Array, vectors: jax.Array
) -> jax.Array:
    inner = in_eigenbasis(lambda x: safe_power(x, exponent), values, vectors.T @ matrix @ vectors)
    return vectors @ inner @ vectors.T


@jit
def matrix_power(matrix: jax.Array, exponent: ScalarLike) -> jax.Array:
    """S ** exponent on the range of a positive semi-definite S, and zero on its null space.

    Unless S is diagonal, eigenvalues below 4 eps times the largest count as zero.
    """
    return _power(matrix, exponent, *_cut_eigh(stop_gradient(matrix)))


@jit
def graded_power(matrix: jax.Array, exponent: ScalarLike) -> tuple[jax.Array, jax.Array]:
    """`matrix_power` for features in any units, and the condition number to warn of."""
    values, vectors, condition = graded_eigh(matrix)
    return _power(matrix, exponent, values, vectors), condition


def _unit_diagonal(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """D S D and the column D that give it a diagonal of ±1, whatever the units of the features."""
    sizes = jnp.abs(stop_gradient(jnp.diag(matrix)))
    scale = safe_power(sizes, -0.5)[:, None]
    empty = jnp.all(matrix == 0, axis=1)
    return scale * matrix * scale.T + jnp.diag(empty.astype(matrix.dtype)), scale


def _by_cholesky(
    matrix: jax.Array, rhs: jax.Array, otherwise: Callable[[], jax.Array]
) -> jax.Array:
    """S⁻¹ rhs if S is positive definite beyond its rounding.

    Any other S takes `otherwise()`, which under `vmap` runs only if some lane needs it.
    """
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    unit, scale = _unit_diagonal(matrix)
    # Rounding can leave a singular matrix with large pivots, but not once it is shifted.
    fixed = stop_gradient(unit)
    definite = jnp.all(jnp.isfinite(jnp.linalg.cholesky(fixed - entry_floor(fixed) * identity)))
    lower = jnp.linalg.cholesky(jnp.where(definite, unit, identity))
    solution = scale * jax.scipy.linalg.cho_solve((lower, True), scale * rhs)
    # A diverged lane is NaN either way, and must not slow its neighbours down. Reading the
    # solution also keeps the factorisations in sequence: two batched ones at once can deadlock.
    solution = jnp.where(jnp.all(jnp.isfinite(matrix)), solution, jnp.nan)
    singular = ~definite & ~jnp.all(jnp.isnan(solution))
    return jax.lax.cond(
        any_lane(singular), lambda: jnp.where(singular, otherwise(), solution), lambda: solution
    )


@jit
@precise
def pseudo_solve(matrix: jax.Array, rhs: jax.Array) -> jax.Array:
    """S⁺ rhs over the positive eigenvalues of a symmetric S, for a (d, k) right-hand side."""
    return _by_cholesky(matrix, rhs, lambda: graded_power(matrix, -1.0)[0] @ rhs)


@jit
@precise
def newton_direction(hessian: jax.Array, gradient: jax.Array) -> jax.Array:
    """H⁺g over the positive eigenvalues of H, which lowers the loss in any units."""
    column = gradient[:, None]
    return _by_cholesky(hessian, column, lambda: _singular_direction(hessian, column))[:, 0]


def _singular_direction(hessian: jax.Array, gradient: jax.Array) -> jax.Array:
    """H⁺g, unless rounding decides it. Then the shortest step in the units of H's diagonal.

    Both fit alike. But across very different units, H⁺g trades a short move in a small feature
    for a long one along a direction that is only nearly flat. Beside a concave direction, it loses
    small features.
    """
    values, vectors, _ = graded_eigh(hessian)
    shortest = _power(hessian, -1.0, values, vectors) @ gradient
    unit, scale = _unit_diagonal(hessian)
    # Reading the first result keeps the factorisations in sequence.
    fixed = stop_gradient(jnp.where(jnp.isnan(values[0]), jnp.nan, unit))
    curvatures, axes = _cut_eigh(fixed)
    balanced = scale * (_power(unit, -1.0, curvatures, axes) @ (scale * gradient))

    def surest_gain(step: jax.Array) -> jax.Array:
        """What a step lowers the quadratic model by, even if the Hessian's rounding goes against
        it.
        """
        move = safe_divide(step, scale)
        cost = jnp.vdot(move, fixed @ move) + entry_floor(fixed) * jnp.vdot(move, move)
        return jnp.vdot(step, gradient) - cost / 2

    sizes = jnp.abs(jnp.diag(hessian))
    graded = jnp.min(sizes, where=sizes > 0, initial=jnp.inf) < jnp.max(sizes) / 100
    convex = curvatures[0] > -8 * eigen_floor(curvatures[-1])
    # A change of units keeps the number of positive eigenvalues. An empty row was given one.
    lost = jnp.sum(values > 0) + jnp.sum(sizes == 0) < jnp.sum(curvatures > 0)
    worse = ~(surest_gain(shortest) >= 0.99 * surest_gain(balanced))
    return jnp.where(graded & jnp.where(convex, worse, lost), balanced, shortest)


# Maps the singular values of each matrix, and one more argument, to new ones. Their order must not
# matter to it, and 0 must stay 0.
SingularMap = Callable[[list[Array], Array], list[Array]]


@precise
def _factors(matrices: list[Array]) -> tuple[list[Array], list[Array], list[Array]]:
    """Each matrix's U, singular values and V', with 0 for the values that are only rounding."""
    found = [ranked_svd(matrix) for matrix in matrices]
    values = [f.singular * f.kept.astype(f.singular.dtype) for f in found]
    return [f.U for f in found], values, [f.Vt for f in found]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@precise
def map_singular_values(function: SingularMap, matrices: list[Array], extra: Array) -> list[Array]:
    """U f(s) V' for each matrix U s V', where values that are only rounding count as 0."""
    lefts, values, rights = _factors(matrices)
    parts = zip(lefts, function(values, extra), rights, strict=True)
    return [(U * f[None, :]) @ Vt for U, f, Vt in parts]


@map_singular_values.defjvp
@precise
def _map_jvp(
    function: SingularMap, primals: tuple[list[Array], Array], tangents: tuple[list[Array], Array]
) -> tuple[list[Array], list[Array]]:
    """Splits a change into its part within U and V, and the parts beside them."""
    (matrices, extra), (changes, extra_change) = primals, tangents
    lefts, values, rights = _factors(matrices)
    turned = [U.T @ change @ Vt.T for U, change, Vt in zip(lefts, changes, rights, strict=True)]
    mapped, moved = jax.jvp(function, (values, extra), (list(map(jnp.diag, turned)), extra_change))
    jacobians = jax.jacfwd(function)(values, extra)
    results, slopes = [], []
    for index, (U, s, Vt) in enumerate(zip(lefts, values, rights, strict=True)):
        f, A, change, own = mapped[index], turned[index], changes[index], jacobians[index][index]
        # A symmetric change has the divided differences of f, and a skew one those from s to -s.
        gaps, sums, limit = s[:, None] - s[None, :], s[:, None] + s[None, :], jnp.diag(own)[:, None]
        tied = jnp.abs(gaps) <= epsilon(s) ** 0.5 * sums
        even = jnp.where(tied, limit - own, (f[:, None] - f[None, :]) / jnp.where(tied, 1, gaps))
        odd = jnp.where(sums > 0, safe_divide(f[:, None] + f[None, :], sums), limit)
        inside = even * (A + A.T) / 2 + odd * (A - A.T) / 2 + jnp.diag(moved[index])
        gains = jnp.diag(odd)
        beside = ((change @ Vt.T - U @ A) * gains[None, :]) @ Vt
        beside += U @ (gains[:, None] * (U.T @ change - A @ Vt))
        results.append((U * f[None, :]) @ Vt)
        slopes.append(U @ inside @ Vt + beside)
    return results, slopes
