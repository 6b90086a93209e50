"""Sets that parameters are projected onto: data spans and norm balls."""

import abc
from typing import Any

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import as_float, precise, safe_divide, safe_power
from implicit_norms.core.checks import require_finite, require_nonnegative
from implicit_norms.core.flatten import (
    Columns,
    Restore,
    as_rows,
    cast_like,
    is_array_like,
)
from implicit_norms.core.pytrees import Node
from implicit_norms.geometry.bases import span_bases
from implicit_norms.geometry.preconditioners import Scalar, as_preconditioner, require_fits


class ConvexSet(Node, abc.ABC):
    """A set around an origin. Subclasses project the displacement from it."""

    _static = ("columns",)
    columns: Columns
    _name: str
    origin: Any

    @abc.abstractmethod
    def project_displacement(self, displacement: jax.Array) -> jax.Array:
        """The projection of a (d, k) displacement from the origin."""

    def _set_origin(self, origin: Any) -> None:
        if is_array_like(origin):
            origin = as_float(origin, "origin")
        require_finite(origin, "origin")
        # A copy: a live model's state would move with training, and a donated buffer would vanish.
        with jax.ensure_compile_time_eval():
            self.origin = jax.tree.map(jnp.array, origin)
        if origin is not None:
            self.columns.matrix(self.origin, f"For this origin, {self._name.lower()}")

    def displacement_of(self, w: Any) -> tuple[jax.Array, Restore]:
        """w - origin as a matrix, and the way back from a displacement to parameters."""
        matrix, restore = self.columns.matrix(w, self._name)
        if self.origin is None:
            return matrix, restore
        origin, _ = self.columns.matrix(self.origin, self._name, matrix.dtype)
        if len(origin) != len(matrix) or origin.shape[1] not in (1, matrix.shape[1]):
            raise ValueError(
                f"The origin has {origin.size} entries, but the parameters have {matrix.size}."
            )
        return matrix - origin, lambda displacement: restore(origin + displacement)

    @precise
    def project(self, w: Any) -> Any:
        """The projection of w: a (d,) vector, a (d, k) matrix or a pytree. Shaped like w."""
        w = as_float(w, "w") if is_array_like(w) and not isinstance(w, jax.Array) else w
        displacement, restore = self.displacement_of(w)
        return cast_like(restore(self.project_displacement(displacement)), w)


class Span(ConvexSet):
    """An affine subspace with a projector: what `data_span` returns.

    Attributes:
        rank: its dimension, an integer array.
        origin: the point that it passes through, or None for zero.
    """

    _name = "The span"
    rank: jax.Array

    @property
    def oblique(self) -> bool:
        """Whether it projects in a preconditioner's norm and not in the Euclidean one."""
        return False

    def project_gradient(self, gradient: jax.Array) -> jax.Array:
        """The transposed projector, which keeps the part of a gradient that acts in the span."""
        return self.project_displacement(gradient)


class BasisSpan(Span):
    """A span with a stored basis. `_dual` is None when the projector is orthogonal."""

    def __init__(self, X: Any, preconditioner: Any, origin: Any) -> None:
        rows, self.columns = as_rows(X)
        P = as_preconditioner(preconditioner)
        require_fits(P, self.columns)
        orthogonal = isinstance(P, Scalar)
        self._basis, dual, self._kept = span_bases(rows, None if orthogonal else P)
        self._dual = None if orthogonal else dual
        self.rank = jnp.sum(self._kept)
        self._set_origin(origin)

    @property
    def oblique(self) -> bool:
        return self._dual is not None

    def _pair(self, dtype: Any) -> tuple[jax.Array, jax.Array]:
        dual = self._basis if self._dual is None else self._dual
        return self._basis.astype(dtype), dual.astype(dtype)

    def project_displacement(self, displacement: jax.Array) -> jax.Array:
        basis, dual = self._pair(displacement.dtype)
        return basis @ (dual.T @ displacement)

    def project_gradient(self, gradient: jax.Array) -> jax.Array:
        basis, dual = self._pair(gradient.dtype)
        return dual @ (basis.T @ gradient)


def data_span(X: Any, preconditioner: Any = None, *, origin: Any = None) -> Span:
    """The set origin + span(P X'), where PGD from that origin stays.

    `.project(w)` is origin + P X'(X P X')⁺ X (w - origin). It keeps the predictions X w, and is
    the nearest point in the P⁻¹ norm: orthogonal without a preconditioner, oblique with one.
    The rank comes from an SVD of the rows scaled to unit length, cut at 8 eps.

    Args:
        X: shape (n, d), with columns in the order of `ravel_pytree(params)`; or a pytree shaped
            like the parameters with a leading example axis, where None marks a leaf that the
            projection leaves alone.
        preconditioner: P, of size d.
        origin: shaped like the parameters. It is copied.

    >>> import implicit_norms as inorm
    >>> span = inorm.data_span([[1.0, 1.0], [2.0, 2.0]])
    >>> int(span.rank), span.project([2.0, 0.0]).round(4).tolist()
    (1, [1.0, 1.0])
    """
    return BasisSpan(X, preconditioner, origin)


class Ball(ConvexSet):
    """A ball in a preconditioner's norm: what `norm_ball` returns.

    Attributes:
        radius, preconditioner, origin: as given.
    """

    _name = "The ball"

    def __init__(self, radius: Any, preconditioner: Any, origin: Any) -> None:
        self.radius = as_float(radius, "radius")
        if self.radius.ndim:
            raise ValueError(f"radius must be a scalar, not of shape {self.radius.shape}.")
        require_nonnegative(self.radius, "radius")
        self.preconditioner = as_preconditioner(preconditioner)
        self._inverse = self.preconditioner.inverse()
        self.columns = self.preconditioner.columns
        self._set_origin(origin)

    def _length(self, displacement: jax.Array) -> jax.Array:
        largest = jax.lax.stop_gradient(jnp.max(jnp.abs(displacement)))
        unit = safe_divide(displacement, largest)
        return largest * safe_power(jnp.vdot(unit, self._inverse.matmul(unit)), 0.5)

    def project_displacement(self, displacement: jax.Array) -> jax.Array:
        length, radius = self._length(displacement), self.radius.astype(displacement.dtype)
        outside = length > radius
        scale = jnp.where(outside, radius, 1) / jnp.where(outside, length, 1)
        return jnp.where(radius >= 0, scale, jnp.nan) * displacement


def norm_ball(radius: Any, preconditioner: Any = None, *, origin: Any = None) -> Ball:
    """The set (w - origin)'P⁻¹(w - origin) <= radius².

    `.project(w)` scales w - origin back to the boundary, which is the nearest point in that norm.
    All leaves and outputs share one norm. An infinite radius gives the identity; a negative one is
    an error, or NaN under a trace.

    >>> import implicit_norms as inorm
    >>> inorm.norm_ball(2.5).project([3.0, 4.0]).tolist()
    [1.5, 2.0]
    """
    return Ball(radius, preconditioner, origin)
