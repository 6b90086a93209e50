"""The norm in which a given solution is optimal (Vaswani et al., Lemmas 1 and 2).

Weights w are optimal for P just when P⁻¹w is a combination ν of the rows: of any rows for an
interpolant, and a non-negative one of the support vectors for a margin. So it is enough that P
turns the direction of some such ν into that of w. Both functions find the ν nearest to w, and
`_turning` builds a P that differs from the identity only in the plane of the two.
"""

from typing import Literal, overload

import jax.numpy as jnp
import numpy as np
from jax import Array

from implicit_norms.core.arrays import epsilon, precise, safe_divide, safe_norm
from implicit_norms.core.checks import is_concrete, require, require_nonnegative
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import Columns, gathered_data
from implicit_norms.core.types import ArrayLike, Inputs, Params, ScalarLike
from implicit_norms.geometry.bases import span_bases
from implicit_norms.geometry.low_rank import LowRank, from_parts
from implicit_norms.geometry.preconditioners import Scalar
from implicit_norms.solutions.margins import labelled_rows, solve_max_margin


@overload
def equivalent_preconditioner(
    w: Params, X: Inputs, y: ArrayLike, *, rtol: float = ..., full_output: Literal[False] = False
) -> LowRank: ...
@overload
def equivalent_preconditioner(
    w: Params, X: Inputs, y: ArrayLike, *, rtol: float = ..., full_output: Literal[True]
) -> tuple[LowRank, Array]: ...
@precise
def equivalent_preconditioner(
    w: Params, X: Inputs, y: ArrayLike, *, rtol: float = 1e-3, full_output: bool = False
) -> LowRank | tuple[LowRank, Array]:
    """Finds a quadratic norm in which `w` is the smallest of all weights that fit y exactly.

    PGD with that norm's preconditioner P ends at `w`, from a start at 0.

    P⁻¹ = I - ŵŵ' + ν̂ν̂', where ŵ is the direction of w and ν̂ that of its projection on the rows
    of X. No P that does the job is better conditioned. It is stored as the identity plus rank
    two, and is the identity for the minimum-norm solution. Derivatives hold everywhere but at
    that point, where the stored rank drops.

    Args:
        w: a vector or pytree of d entries.
        X: shape (n, d), or a pytree shaped like `w` with a leading example axis.
        y: shape (n,).
        rtol: the largest |Xw - y| / |y| that counts as interpolating. Beyond it, `w` is an
            error; under a trace, P is NaN.
        full_output: return (P, whether `w` was accepted).

    Returns:
        P, a `LowRank` of size d. With `full_output`, the pair of P and a boolean scalar.

    Reference: Vaswani et al. (2020), Lemma 1, rescaled so that P does not depend on the units of y.

    >>> import implicit_norms as inorm
    >>> X, y = [[1.0, 1.0]], [3.0]
    >>> P = inorm.equivalent_preconditioner([1.0, 2.0], X, y)
    >>> inorm.min_norm_solution(X, y, P).round(4).tolist()
    [1.0, 2.0]
    """
    rows, targets, columns = gathered_data(X, y)
    targets = targets.astype(rows.dtype)
    if targets.ndim != 1:
        raise ValueError(f"y must have shape ({len(rows)},), not {targets.shape}: one output only.")
    require_nonnegative(rtol, "rtol")
    vector = columns.vector(w, "w", rows.dtype)
    residual, size = safe_norm(rows @ vector - targets), safe_norm(targets)
    fits = residual <= rtol * size + 8 * epsilon(rows) * safe_norm(jnp.abs(rows) @ jnp.abs(vector))
    require(
        fits,
        f"w does not interpolate: |Xw - y| is {_shown(residual / size)} times |y|, above rtol = "
        f"{_shown(rtol)}. Train for longer, raise rtol, or pass X @ w as y.",
    )
    basis = span_bases(rows).basis
    inside = basis @ (vector @ basis)
    visible = safe_norm(inside) >= 8 * epsilon(rows) * safe_norm(vector)
    require(visible, "w is orthogonal to every row of X, so 0 fits as well and is always smaller.")
    P = _turning(vector, inside, fits & visible, columns)
    return (P, fits & visible) if full_output else P


@overload
def margin_preconditioner(
    w: Params, X: Inputs, y: ArrayLike, *, full_output: Literal[False] = False
) -> LowRank: ...
@overload
def margin_preconditioner(
    w: Params, X: Inputs, y: ArrayLike, *, full_output: Literal[True]
) -> tuple[LowRank, Array]: ...
@precise
def margin_preconditioner(
    w: Params, X: Inputs, y: ArrayLike, *, full_output: bool = False
) -> LowRank | tuple[LowRank, Array]:
    """Finds a quadratic norm in which `w` has the largest margin of all classifiers.

    On the exponential loss, PGD with that norm's preconditioner P tends to the direction of `w`.

    P⁻¹ = I - ŵŵ' + ν̂ν̂', where ŵ is the direction of w and ν̂ the nearest direction among the
    non-negative combinations of its support vectors, the rows yᵢxᵢ with the smallest yᵢxᵢ'w.
    It is stored as the identity plus rank two, and is the identity for the ℓ2 maximum margin.
    Derivatives hold wherever `w` has a single support vector and is not parallel to it.

    Args:
        w: a vector or pytree of d entries. One that does not separate the data is an error;
            under a trace, P is NaN.
        X: shape (n, d), or a pytree shaped like `w` with a leading example axis.
        y: shape (n,), with two values; the larger is the positive class.
        full_output: return (P, whether `w` was accepted).

    Returns:
        P, a `LowRank` of size d. With `full_output`, the pair of P and a boolean scalar.

    Reference: Vaswani et al. (2020), Lemma 2, restricted to non-negative combinations.

    >>> import implicit_norms as inorm
    >>> X, y = [[1.0, 0.0], [0.0, -1.0]], [1, -1]
    >>> P = inorm.margin_preconditioner([1.0, 2.0], X, y)
    >>> inorm.max_margin_solution(X, y, P).weights.round(4).tolist()
    [1.0, 2.0]
    """
    rows, signs, columns = labelled_rows(X, y)
    vector = columns.vector(w, "w", rows.dtype)
    Z = rows * signs[:, None]
    margins = Z @ _direction(vector)
    separates = jnp.min(margins) > 0
    require(
        separates,
        f"w does not separate the data: {_shown(jnp.sum(~(margins > 0)), '')} of {len(rows)} "
        f"examples have y x'w <= 0, and the margin min y x'w / |w| is {_shown(jnp.min(margins))}. "
        "Train for longer, or check with max_margin_solution that the data is separable.",
    )
    normal, found = _nearest_normal(Z, margins)
    require(
        found | ~separates,
        f"The margin of w, {_shown(jnp.min(margins))}, is within {rows.dtype} rounding of zero.",
    )
    P = _turning(vector, normal, separates & found, columns)
    return (P, separates & found) if full_output else P


@jit
@precise
def _nearest_normal(Z: Array, margins: Array) -> tuple[Array, Array]:
    """The direction in the cone of the support vectors that is nearest to w."""
    worst = jnp.argmin(margins)
    lengths = safe_norm(Z, axis=1)
    slack = 8 * epsilon(Z) * (lengths + lengths[worst])
    tied = margins - margins[worst] <= jnp.minimum(slack, 0.01 * margins[worst])
    # The support vectors have equal products with w, so that direction is their own maximum
    # margin. Twice the worst row stands in for the others, since it is never active.
    support = jnp.where(tied[:, None], Z, 2 * Z[worst][None, :])
    solution = solve_max_margin(support, jnp.ones_like(margins), Scalar(1.0))
    return solution.weights, solution.separable


def _turning(w: Array, normal: Array, valid: Array, columns: Columns) -> LowRank:
    """(I - ŵŵ' + ν̂ν̂')⁻¹, which turns the direction of `normal` into that of `w`."""
    w, normal = (_direction(jnp.where(valid, v, 0)) for v in (w, normal))
    # In this form the one negative weight is small, so nothing cancels however wide the angle.
    stretch = safe_divide(w, w @ normal) - normal / 2
    P = LowRank(jnp.stack([stretch, normal], axis=1), jnp.array([2, -0.5], w.dtype))
    basis, core, rest, _ = P.spectrum
    return from_parts(basis, jnp.where(valid, core, jnp.nan), rest, columns)


def _direction(v: Array) -> Array:
    return safe_divide(v, safe_norm(v))


def _shown(value: ScalarLike, style: str = ".3g") -> str:
    """A number for a message. A traced one has no value yet."""
    return format(np.asarray(value).item(), style) if is_concrete(value) else "(traced)"
