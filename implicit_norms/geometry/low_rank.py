"""Preconditioners that are low rank beside a scalar or a diagonal, such as a covariance's powers.

With n rows and d >> n features, most preconditioners of interest differ from a diagonal in about n
directions. They are stored as a `Spectrum`: an orthonormal basis of those directions, the
eigenvalues along it, and one eigenvalue for all the rest. A product costs O(d r), and a power only
raises the eigenvalues.

Woodbury's identity would be simpler. But it subtracts two large terms wherever the damping is
small, and in float32 leaves nothing of the directions that matter. Much of the care below serves
the same end: rounding inside the basis must never be multiplied by a large `rest`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from implicit_norms.core.arrays import (
    as_float,
    epsilon,
    precise,
    safe_divide,
    safe_power,
    working_dtype,
)
from implicit_norms.core.checks import (
    is_concrete,
    namespace,
    require,
    require_finite,
    require_nonnegative,
)
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import Columns, gathered, gathered_rows
from implicit_norms.core.types import ArrayLike, Inputs, ScalarLike
from implicit_norms.geometry.bases import conditioned_bases, escaping
from implicit_norms.geometry.norm import Factor, Preconditioner
from implicit_norms.geometry.preconditioners import Scalar, checked_diagonal, require_definite
from implicit_norms.linalg.eigen import (
    graded_eigh,
    in_eigenbasis,
    matrix_power,
    root_condition,
    scaled_eigh,
    tangent_only,
)
from implicit_norms.linalg.rank import (
    axis_floors,
    is_resolved,
    ranked_svd,
    scaled_svd,
    singular_floor,
    warn_if_ill_conditioned,
    warn_if_unresolved,
)


class Spectrum(NamedTuple):
    """What `LowRank.spectrum` holds: P = S (Q C Q' + rest (I - Q Q')) S.

    Keeping the eigenvalues inside and outside Q's span apart avoids the cancellation in
    c I + U diag(s) U'. C is built diagonal, so a large eigenvalue cannot round a small one away.

    Attributes:
        basis: Q, shape (d, r), with orthonormal or zero columns.
        core: C, shape (r, r).
        rest: the scalar eigenvalue outside Q's span.
        scale: the diagonal of S, shape (d,), or None for the identity.
    """

    basis: jax.Array
    core: jax.Array
    rest: jax.Array
    scale: jax.Array | None = None


class LowRank(Preconditioner):
    """A preconditioner that is diagonal plus low rank, stored in O(d r) memory.

    It is P = diag(base) + U diag(weights) U'.

    Solves are exact, and so are powers with a scalar base. With a vector base they are by
    quadrature, to rounding. An eigenvalue within rounding of the terms that add up to it counts as
    zero. A power warns, as for `Dense`, if the eigenvalues along the factors span too much.

    Args:
        factors: U, shape (d, r). Its columns need not be orthogonal or independent.
        weights: a scalar or (r,). They may be negative while P stays positive semi-definite.
        base: a scalar, or a (d,) vector of positive entries.

    >>> import implicit_norms as inorm
    >>> P = inorm.LowRank([[1.0], [1.0]], weights=3.0, base=2.0)
    >>> P.to_dense().round(4).tolist()
    [[5.0, 3.0], [3.0, 5.0]]
    """

    # The parts of a `Spectrum`. Stored pickles and key paths hold these names.
    _basis: jax.Array
    _core: jax.Array
    _rest: jax.Array
    _scale: jax.Array | None

    @precise
    def __init__(self, factors: ArrayLike, weights: ArrayLike = 1.0, base: ArrayLike = 1.0) -> None:
        U = _as_tall(factors, "factors")
        weights, base = as_float(weights, "weights"), gathered(as_float(base, "base"))
        if weights.shape not in ((), U.shape[1:]) or base.shape not in ((), U.shape[:1]):
            raise ValueError(
                f"With factors of shape {U.shape}, weights must be a scalar or {U.shape[1:]} and "
                f"base a scalar or {U.shape[:1]}; they are {weights.shape} and {base.shape}."
            )
        require_finite(weights, "weights")
        checked_diagonal(base)
        if base.ndim:
            positive = namespace(base).asarray(base) > 0
            require(positive, "A diagonal base must be positive in every entry.")
        dtype = working_dtype(U, weights, base)
        self.columns = Columns(len(U))
        self._scale = jnp.sqrt(base).astype(dtype) if base.ndim else None
        rest = jnp.ones((), dtype) if base.ndim else base.astype(dtype)
        U = U.astype(dtype) if self._scale is None else U.astype(dtype) / self._scale[:, None]
        weights = jnp.broadcast_to(weights.astype(dtype), U.shape[1:])
        self._basis, self._core, condition = split_spectrum(U, weights, rest)
        self._rest = _unless_full(self._basis, rest)
        require_definite(self._core, scale=rest)
        warn_if_unresolved(condition, "the preconditioner")

    @classmethod
    def from_subspace(cls, basis: ArrayLike, core: ArrayLike, rest: ScalarLike) -> "LowRank":
        """Builds P from its action inside a subspace and one eigenvalue outside it.

        P = Q C Q' + rest (I - Q Q'), which is accurate however far `rest` is from C's eigenvalues.

        Args:
            basis: Q, shape (d, r), with orthonormal (or zero) columns.
            core: C, symmetric (r, r), or its diagonal (r,): the eigenvalues along Q.
            rest: the eigenvalue outside Q's span.

        Returns:
            A `LowRank` of size d.
        """
        basis, core = _as_tall(basis, "basis"), as_float(core, "core")
        rest = as_float(rest, "rest")
        rank = basis.shape[1]
        if core.shape not in ((rank,), (rank, rank)) or rest.ndim:
            raise ValueError(
                f"With a basis of shape {basis.shape}, core must be ({rank},) or ({rank}, {rank}) "
                f"and rest a scalar; they are {core.shape} and {rest.shape}."
            )
        diagonal = core.ndim == 1
        core = jnp.diag(checked_diagonal(core)) if diagonal else core
        require_definite(core)
        if is_concrete(basis):
            gram = np.asarray(basis, np.float64).T @ np.asarray(basis, np.float64)
            require(
                np.abs(gram - np.diag(np.diag(gram) > 0.5)) < 10 * epsilon(basis) ** 0.5,
                "The columns of basis must be orthonormal. For other factors, call "
                "inorm.LowRank(factors, weights, base).",
            )
        if not diagonal:
            basis, core, condition = _diagonalised(basis, core)
            warn_if_unresolved(condition, "the preconditioner")
        return from_parts(basis, core, checked_diagonal(rest), Columns(len(basis)))

    @property
    def spectrum(self) -> Spectrum:
        """The arrays in which P is stored."""
        return Spectrum(self._basis, self._core, self._rest, self._scale)

    def _scaled(self, matrix: jax.Array) -> jax.Array:
        return matrix if self._scale is None else self._scale.astype(matrix.dtype)[:, None] * matrix

    def matmul(self, matrix: jax.Array) -> jax.Array:
        return self._scaled(_unscaled_product(self.spectrum, self._scaled(matrix)))

    def _inner_power(self, exponent: ScalarLike) -> "LowRank":
        """The power of the matrix between the two scales S, which are left as they are."""
        return self._replace(
            _core=matrix_power(self._core, exponent), _rest=safe_power(self._rest, exponent)
        )

    def power(self, exponent: ScalarLike) -> Preconditioner:
        if self._scale is None:
            return self._inner_power(exponent)
        if is_concrete(exponent) and exponent == -1:
            return self._inner_power(-1.0)._replace(_scale=1 / self._scale)
        return _ScaledPower(self, exponent)

    def factor(self) -> Factor:
        root = self._inner_power(0.5).spectrum
        return Factor(
            lambda matrix: self._scaled(_unscaled_product(root, matrix)),
            lambda matrix: _unscaled_product(root, self._scaled(matrix)),
        )


def _unscaled_product(spectrum: Spectrum, matrix: jax.Array) -> jax.Array:
    """(Q C Q' + rest (I - Q Q')) times a (d, k) matrix."""
    Q, core, rest = (x.astype(matrix.dtype) for x in (spectrum.basis, spectrum.core, spectrum.rest))
    inside = Q.T @ matrix
    outside = matrix - Q @ inside
    # A second pass, or a large `rest` would amplify the rounding left inside the span.
    leftover = Q.T @ outside
    return rest * outside + Q @ (core @ (inside + leftover) - rest * leftover)


def from_parts(
    basis: jax.Array,
    core: jax.Array,
    rest: jax.Array,
    columns: Columns,
    scale: jax.Array | None = None,
) -> LowRank:
    """A `LowRank` from the parts of its `Spectrum`, with no checks."""
    parts = {"_basis": basis, "_core": core, "_rest": _unless_full(basis, rest), "_scale": scale}
    P = object.__new__(LowRank)
    vars(P).update(parts, columns=columns)
    return P


def _unless_full(basis: jax.Array, rest: jax.Array) -> jax.Array:
    """With nothing outside the basis, `rest` would only multiply rounding."""
    if basis.shape[1] < len(basis):
        return rest
    return jnp.where(jnp.sum(basis**2) > len(basis) - 0.5, 0, rest)


def reorthonormalised(basis: jax.Array) -> jax.Array:
    """One Newton-Schulz step. A large `rest` multiplies the square of the error in Q'Q."""
    fixed = stop_gradient(basis)
    return basis - fixed @ (fixed.T @ fixed - jnp.eye(basis.shape[1], dtype=basis.dtype)) / 2


def _as_tall(value: ArrayLike, name: str) -> jax.Array:
    matrix = gathered(as_float(value, name))
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(f"{name} must have shape (d, rank), not {matrix.shape}.")
    require_finite(matrix, name)
    return matrix


@jit
@precise
def _diagonalised(basis: jax.Array, core: jax.Array) -> tuple[jax.Array, ...]:
    """The basis turned so that the core is diagonal, that core, and the condition to warn of."""
    values, turn, condition = graded_eigh(core)
    core = jnp.diag(values) + tangent_only(turn.T @ core @ turn)
    return reorthonormalised(basis @ turn), core, condition


@jit
@precise
def split_spectrum(U: jax.Array, weights: jax.Array, rest: jax.Array) -> tuple[jax.Array, ...]:
    """Q and a diagonal C for rest I + U W U', and the condition number to warn of.

    `weights` is the symmetric W, or its diagonal.

    U is (d, r). Q is (d, min(d, r)), with a zero column for each that U's rank lacks.
    """

    def weighted(matrix: jax.Array) -> jax.Array:
        return matrix * weights[None, :] if weights.ndim == 1 else matrix @ weights

    # Find an orthonormal basis of U's columns, write the matrix in it, and diagonalise that core.
    # All of this is held constant, and the derivatives are added at the end.
    (basis, _, kept), independence = conditioned_bases(U.T, Scalar(1.0))
    identity = jnp.eye(len(kept), dtype=U.dtype)
    strength = stop_gradient(jnp.abs(weights).reshape(len(weights), -1).sum(axis=1))
    # Along the singular vectors, a long factor leaves the entries of the short ones alone.
    columns = stop_gradient(basis.T @ U) * jnp.sqrt(strength)[None, :]
    order = jnp.argsort(-jnp.max(jnp.abs(columns), axis=0))
    turn, _, _, weighty = ranked_svd(columns[:, order])
    live = jnp.where(jnp.all(strength > 0), kept, weighty)
    inside = turn.T @ (basis.T @ U)
    clean = jnp.where(live[:, None], inside, 0)
    core = stop_gradient(weighted(clean) @ clean.T + rest * identity)
    values, vectors, semidefinite = scaled_eigh(core, stop_gradient(clean**2 @ strength + rest))
    if weights.ndim == 1:
        values = jnp.maximum(values, jnp.where(jnp.all(weights >= 0), stop_gradient(rest), 0))
    # An indefinite core is kept as it is, for the checks to find.
    core = jnp.where(semidefinite, jnp.diag(values), vectors.T @ core @ vectors)
    basis, inside = basis @ (turn @ vectors), vectors.T @ inside
    bump = weighted(inside) @ inside.T
    core += tangent_only(bump + rest * identity)
    # Dependent columns can move apart. Their span does not follow that, so the basis tilts for it.
    tilt = stop_gradient(weighted(inside).T) @ jnp.linalg.pinv(stop_gradient(bump), hermitian=True)
    basis += tangent_only((U - basis @ inside) @ tilt)
    # A direction that the factors lost has the eigenvalue `rest`, which only counts if positive.
    condition = jnp.maximum(root_condition(values), jnp.where(rest > 0, 1, independence))
    return reorthonormalised(basis), (core + core.T) / 2, condition


class _ScaledPower(Preconditioner):
    """A real power of a low rank beside a diagonal, which has no closed form.

    For 0 < p < 1, Aᵖ = (sin πp / π) ∫ tᵖ A (t + A)⁻¹ d log t. The trapezoid rule converges
    geometrically on it, each node is one Woodbury solve, and both tails sum in closed form.
    """

    static_fields = ("_exponent",)

    def __init__(self, base: LowRank, exponent: ScalarLike) -> None:
        if not is_concrete(exponent):
            raise ValueError(
                "A power of a LowRank with a vector base needs an exponent that is not traced."
            )
        self._base, self._exponent, self.columns = base, float(exponent), base.columns

    def power(self, exponent: ScalarLike) -> Preconditioner:
        return self._base.power(self._exponent * exponent)

    def matmul(self, matrix: jax.Array) -> jax.Array:
        base = self._base if self._exponent >= 0 else self._base.inverse()
        whole, fraction = divmod(abs(self._exponent), 1)
        for _ in range(int(whole)):
            matrix = base.matmul(matrix)
        return _fractional_power(base, matrix, fraction) if fraction else matrix


@jit
@precise
def _fractional_power(P: LowRank, matrix: jax.Array, fraction: float) -> jax.Array:
    """P ** fraction times a (d, k) matrix, for 0 < fraction < 1, by `_ScaledPower`'s integral.

    The nodes reach a factor 1/eps beyond the spectrum at both ends, where the tails are geometric.
    """
    P = jax.tree.map(lambda leaf: leaf.astype(matrix.dtype), P)
    basis, core, rest, scale = P.spectrum
    assert scale is not None
    eps, identity = epsilon(matrix), jnp.eye(len(core), dtype=matrix.dtype)
    rest = jnp.where(rest == 0, 1, rest)  # Q is then square, so any value serves outside it
    diagonal, U, bump = rest * scale**2, scale[:, None] * basis, core - rest * identity
    spectrum = jnp.append(jnp.linalg.eigvalsh(stop_gradient(core)), stop_gradient(rest))
    squares = stop_gradient(scale) ** 2
    low = jnp.log(jnp.min(squares) * jnp.maximum(jnp.min(spectrum), eps)) + np.log(eps).item()
    high = jnp.log(jnp.max(squares) * jnp.max(spectrum)) - np.log(eps).item()
    nodes, spacing = jnp.linspace(low, high, 256 if eps < 1e-10 else 80, retstep=True)
    image = P.matmul(matrix)

    def add_node(total: jax.Array, node: jax.Array) -> tuple[jax.Array, None]:
        shift = jnp.exp(node)
        inverse = 1 / (shift + diagonal)[:, None]
        capacitance = identity + bump @ (U.T @ (inverse * U))
        correction = jnp.linalg.solve(capacitance, bump @ (U.T @ (inverse * image)))
        return total + shift**fraction * inverse * (image - U @ correction), None

    total, _ = jax.lax.scan(jax.checkpoint(add_node), jnp.zeros_like(matrix), nodes)
    total += jnp.exp(fraction * low) / jnp.expm1(fraction * spacing) * matrix
    total += jnp.exp((fraction - 1) * high) / jnp.expm1((1 - fraction) * spacing) * image
    return spacing * jnp.sinc(fraction).astype(matrix.dtype) * fraction * total


def inverse_covariance(
    X: Inputs, *, power: ScalarLike = 1.0, damping: ScalarLike = 0.0, pseudo: bool = False
) -> LowRank:
    """The preconditioner of natural gradient for a linear model, estimated from the rows of X.

    It is (X'X/n + damping I) ** -power, and takes O(n² d) time and O(n d) memory for n < d.

    The rows are not centred. Built from the training rows, it leads regression to GD's own
    solution; a different solution takes other (unlabeled) rows.

    Rows can be shorter than the rounding of the others, and a gradient then holds nothing of them.
    For a power over 1/2, it is zero in the directions that only such rows span, and warns.

    Args:
        X: shape (n, d), or a pytree shaped like the parameters with a leading example axis.
        power: 1 is natural gradient, 0 is GD, and values between interpolate geometrically.
        damping: added to every eigenvalue; it interpolates additively.
        pseudo: without damping, allow rank-deficient rows, and be zero outside their span.
            Otherwise they are an error, or NaN under a trace.

    Returns:
        A `LowRank` preconditioner of size d.

    Reference: Amari et al. (2021), slide "Stationary Solution of Preconditioned Regression".

    >>> import implicit_norms as inorm
    >>> P = inorm.inverse_covariance([[1.0, 0.0]], damping=1.0)
    >>> P.apply([1.0, 1.0]).round(4).tolist()
    [0.5, 1.0]
    """
    rows, columns = gathered_rows(X)
    require_finite(power, "power")
    require_finite(damping, "damping")
    require_nonnegative(damping, "damping")
    n, d = rows.shape
    advice = "Pass damping > 0, or pseudo=True for the pseudo-inverse."
    xp = namespace(damping, power)
    invertible = pseudo | (xp.asarray(damping) > 0) | (xp.asarray(power) <= 0)
    if n < d:
        require(invertible, f"{n} rows give a singular covariance in {d} dimensions. {advice}")
    basis, core, rest, rank, condition, spread = _decompose(rows, power, damping)
    valid = (invertible | (rank == d)) & (jnp.asarray(damping) >= 0)
    shown = f" {rank}" if is_concrete(rank) else ""
    require(valid, f"X has rank{shown} less than {d}, so its covariance is singular. {advice}")
    warn_if_ill_conditioned(condition, "The rows of X")
    require(
        is_resolved(spread),
        f"So little damping amplifies {rows.dtype} rounding to over 1% of the result. Raise "
        "damping, or use float64.",
        fatal=False,
    )
    return from_parts(basis, jnp.where(valid, core, jnp.nan), rest, columns)


@jit
@precise
def _decompose(rows: jax.Array, power: ScalarLike, damping: ScalarLike) -> tuple[jax.Array, ...]:
    """The basis, core and rest of the power, then the rows' rank and two numbers to warn of.

    Those are the rows' condition number, and how far `rest` exceeds the core's first value.
    """
    n, d = rows.shape
    power, damping = jnp.asarray(power, rows.dtype), jnp.asarray(damping, rows.dtype)
    # The covariance is zero outside the rows' span. Inside, its eigenvalues are the squared
    # singular values of the rows' coordinates, so X'X is never formed.
    bases, condition = conditioned_bases(rows, Scalar(1.0))
    basis, _, kept = bases
    inside = rows @ basis / n**0.5
    U, singular, rotation = scaled_svd(stop_gradient(inside))
    mask = kept.astype(rows.dtype)  # both are sorted, so the dropped directions come last
    rotation = rotation.T * mask[None, :]
    inside = inside @ rotation

    def inverse_power(eigenvalues: jax.Array) -> jax.Array:
        damped = eigenvalues + damping
        return jnp.where((power == 0) & (damped <= 0), 1, safe_power(damped, -power))

    core = in_eigenbasis(inverse_power, singular**2 * mask, inside.T @ inside)
    rest = inverse_power(jnp.zeros((), rows.dtype))
    rank = jnp.sum(kept)
    # Enough damping hides the directions that rounding leaves in doubt.
    condition = jnp.where(damping > 100 * singular_floor(singular[0]) ** 2, 1, condition)
    # Along an axis that only far shorter rows reach, a gradient is the long rows' rounding. A step
    # that divides it by the variance adds more error than it removes, so descent would diverge.
    floors = axis_floors(singular, stop_gradient(basis @ rotation).T)
    lost = kept & (jnp.hypot(singular, damping**0.5) < floors) & (power > 1 / 2)
    lost &= (damping == 0) | (rank == d)  # or else the whole null space is amplified as much
    core = jnp.where(lost[:, None] | lost[None, :], 0, core)
    condition = jnp.where(jnp.any(lost), 1 / epsilon(rows), condition)
    spread = jnp.where(rank < d, rest / core[0, 0], 1)
    duals = U * safe_divide(mask, singular * n**0.5)[None, :]
    basis = basis @ rotation + escaping(rows, Scalar(1.0), bases, duals, rotation)
    return reorthonormalised(basis), core, rest, rank, condition, spread
