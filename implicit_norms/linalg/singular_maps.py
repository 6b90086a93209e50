"""Functions of the singular values of matrices, with derivatives that hold where some are equal."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from implicit_norms.core.arrays import epsilon, precise, safe_divide
from implicit_norms.linalg.rank import ranked_svd

# Maps the singular values of each matrix, and one more argument, to new ones. Their order must not
# matter to it, and 0 must stay 0.
SingularMap = Callable[[list[Array], Array], list[Array]]


@precise
def _factors(matrices: list[Array]) -> tuple[list[Array], list[Array], list[Array]]:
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
