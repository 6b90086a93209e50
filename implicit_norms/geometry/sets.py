"""Sets that parameters are projected onto: data spans and norm balls.

The part of the weights outside the rows' span does not change the training predictions, and
gradient descent never alters it. Adaptive methods do, and projecting onto a `Span` takes that away
again. A `Ball` bounds the norm, which leads the squared hinge loss to the maximum margin.

Both lie around an origin, usually the starting weights. Each remembers the `Columns` that it was
built for, so it finds its own leaves in any pytree and leaves frozen ones alone.
"""

import abc
import math
from typing import ClassVar

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import as_float, precise
from implicit_norms.core.checks import require_finite, require_nonnegative
from implicit_norms.core.flatten import (
    Columns,
    Restore,
    as_arrays,
    cast_like,
    gathered_rows,
    is_array_like,
    spread,
)
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import DType, Inputs, Params, ScalarLike
from implicit_norms.geometry.bases import span_bases
from implicit_norms.geometry.norm import Norm, shrinkage
from implicit_norms.geometry.preconditioners import (
    NormLike,
    PreconditionerLike,
    Scalar,
    as_norm,
    as_preconditioner,
    require_fits,
)
from implicit_norms.linalg.leaves import in_common_type, scaled


class ConvexSet(Node, abc.ABC):
    """A set around an origin."""

    _static: ClassVar[tuple[str, ...]] = ("columns",)
    columns: Columns
    label: ClassVar[str]  # how an error names it
    origin: Params | None

    @abc.abstractmethod
    def project(self, w: Params) -> Params:
        """Returns the projection of w, shaped like w: a (d,) vector, (d, k) matrix or pytree."""

    def _set_origin(self, origin: Params | None) -> None:
        """Checks the origin against `columns`, which must be set first, and keeps a copy."""
        if origin is not None and is_array_like(origin):
            origin = as_float(origin, "origin")
        require_finite(origin, "origin")
        # A copy: a live model's state would move with training, and a donated buffer would vanish.
        with jax.ensure_compile_time_eval():
            self.origin = jax.tree.map(jnp.array, origin)
        if origin is not None:
            self.columns.select(self.origin, f"For this origin, {self.label.lower()}")

    def check_fits(self, w: Params) -> None:
        """Raise unless the set, and its origin, can act on parameters shaped like w."""
        leaves, _ = self.columns.select(w, self.label)
        if self.origin is None:
            return
        origin, _ = self.columns.select(self.origin, self.label)
        given, needed = (sum(math.prod(jnp.shape(x)) for x in part) for part in (origin, leaves))
        if given not in (needed, self.columns.size):
            raise ValueError(f"The origin has {given} entries, but the parameters have {needed}.")


class Span(ConvexSet):
    """What `data_span` returns: an affine subspace, which weights can be projected onto.

    Attributes:
        rank: its dimension, an integer array.
        origin: the point that it passes through, or None for zero.
    """

    label = "The span"
    rank: jax.Array

    @abc.abstractmethod
    def project_displacement(self, displacement: jax.Array) -> jax.Array:
        """Returns the projection of a (d, k) displacement from the origin, in the same shape."""

    def displacement_of(self, w: Params) -> tuple[jax.Array, Restore]:
        """Returns w - origin as a (d, k) matrix, and a function that maps one back to weights."""
        self.check_fits(w)
        matrix, restore = self.columns.matrix(w, self.label)
        if self.origin is None:
            return matrix, restore
        origin, _ = self.columns.matrix(self.origin, self.label, matrix.dtype)
        return matrix - origin, lambda displacement: restore(origin + displacement)

    @precise
    def project(self, w: Params) -> Params:
        """Returns the projection of w, shaped like w: a (d,) vector, (d, k) matrix or pytree."""
        w = as_arrays(w, "w")
        displacement, restore = self.displacement_of(w)
        return cast_like(restore(self.project_displacement(displacement)), w)

    @property
    def oblique(self) -> bool:
        """Whether it projects in a preconditioner's norm and not in the Euclidean one."""
        return False

    def project_gradient(self, gradient: jax.Array) -> jax.Array:
        """Returns the part of a (d, k) gradient that acts in the span, in the same shape.

        This is the transpose of the projection.
        """
        return self.project_displacement(gradient)


class BasisSpan(Span):
    """A span with a stored basis. `_dual` is None when the projector is orthogonal.

    The basis has shape (d, min(n, d)), so a projection costs two products of that size.
    """

    def __init__(
        self, X: Inputs, preconditioner: PreconditionerLike, origin: Params | None
    ) -> None:
        rows, self.columns = gathered_rows(X)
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

    def bases(self, dtype: DType) -> tuple[jax.Array, jax.Array]:
        """B and D, for which the projector is B D'."""
        dual = self._basis if self._dual is None else self._dual
        return self._basis.astype(dtype), dual.astype(dtype)

    def project_displacement(self, displacement: jax.Array) -> jax.Array:
        basis, dual = self.bases(displacement.dtype)
        return basis @ (dual.T @ displacement)

    def project_gradient(self, gradient: jax.Array) -> jax.Array:
        basis, dual = self.bases(gradient.dtype)
        return dual @ (basis.T @ gradient)


def data_span(
    X: Inputs, preconditioner: PreconditionerLike = None, *, origin: Params | None = None
) -> Span:
    """The span of the training rows, to project weights onto without changing their predictions.

    It is the set origin + span(P X'), which PGD from that origin never leaves.

    `.project(w)` is origin + P X'(X P X')⁺ X (w - origin). It keeps the predictions X w, and is
    the nearest point in the P⁻¹ norm: orthogonal without a preconditioner, oblique with one.
    The rank comes from an SVD of the rows scaled to unit length. A `PrecisionWarning` says
    when a real direction may have been lost to rounding.

    Duplicate, dependent, zero and badly scaled rows work in float32. A singular value counts if
    it is above 8 eps times the largest, and if computing it again as u'X v confirms it, which
    matters on thousands of repeated rows. If that leaves a direction in doubt in float32, the
    columns are scaled to one length too, so data of full rank may come in any units.

    Args:
        X: shape (n, d), with columns in the order of `ravel_pytree(params)`; or a pytree shaped
            like the parameters with a leading example axis, where None marks a leaf that the
            projection leaves alone.
        preconditioner: P, of size d.
        origin: shaped like the parameters. It is copied.

    Returns:
        A `Span`, with `.project(w)` and `.rank`. Pass it to `projected` or `switch`.

    Reference: Vaswani et al. (2020), Proposition 1.

    >>> import implicit_norms as inorm
    >>> span = inorm.data_span([[1.0, 1.0], [2.0, 2.0]])
    >>> int(span.rank), span.project([2.0, 0.0]).round(4).tolist()
    (1, [1.0, 1.0])
    """
    return BasisSpan(X, preconditioner, origin)


class Ball(ConvexSet):
    """What `norm_ball` returns: the weights within a radius of an origin, in some norm.

    Attributes:
        radius, norm, origin: as given.
        preconditioner: the norm if it is quadratic, and otherwise None.
    """

    label = "The ball"

    def __init__(self, radius: ScalarLike, preconditioner: NormLike, origin: Params | None) -> None:
        self.radius = as_float(radius, "radius")
        if self.radius.ndim:
            raise ValueError(f"radius must be a scalar, not of shape {self.radius.shape}.")
        require_nonnegative(self.radius, "radius")
        norm = as_norm(preconditioner)
        # A quadratic norm keeps its inverse, which would otherwise be found again in every step.
        self.preconditioner = norm.quadratic_form()
        if self.preconditioner is None:
            self._norm = norm
        else:
            self._inverse = self.preconditioner.inverse()
        self.columns = norm.columns
        self._set_origin(origin)

    @property
    def norm(self) -> Norm:
        return self.preconditioner or self._norm

    def _centre(self, w: Params) -> Params:
        """The origin, shaped like w. In the leaves that the ball leaves alone, it is w."""
        self.check_fits(w)
        leaves, restore = self.columns.select(w, self.label)
        if self.origin is None:
            return restore([jnp.zeros_like(leaf) for leaf in leaves])
        origin, _ = self.columns.select(self.origin, self.label)
        return restore(cast_like(spread(origin, leaves), leaves))

    def offset(self, w: Params) -> Params:
        """Returns w - origin, shaped like w, with zeros in leaves that the ball leaves alone."""
        w = in_common_type(w)
        return jax.tree.map(jnp.subtract, w, self._centre(w))

    def length(self, offset: Params) -> jax.Array:
        """Returns the ball's norm of an `offset`, a scalar."""
        if self.preconditioner is None:
            return self._norm.norm(offset)
        return self._inverse.dual_norm(offset)

    def normal(self, offset: Params) -> Params:
        """Returns the direction in which the norm grows fastest at `offset`, shaped like it.

        It may have any length.
        """
        if self.preconditioner is None:
            return jax.grad(self._norm.norm)(offset)
        return self._inverse.apply(offset)

    @precise
    def project(self, w: Params) -> Params:
        """Returns the projection of w, shaped like w: a (d,) vector, (d, k) matrix or pytree."""
        w = as_arrays(w, "w")
        offset = self.offset(w)
        if self.preconditioner is None:
            offset = self._norm.project_to_ball(offset, self.radius)
        else:
            offset = scaled(shrinkage(self.length(offset), self.radius), offset)
        return cast_like(jax.tree.map(jnp.add, self._centre(in_common_type(w)), offset), w)


def norm_ball(
    radius: ScalarLike,
    preconditioner: PreconditionerLike = None,
    *,
    origin: Params | None = None,
    norm: NormLike = None,
) -> Ball:
    """The set |w - origin| <= radius, in a preconditioner's norm sqrt(w'P⁻¹w) or in any `norm`.

    With a preconditioner, `.project(w)` scales w - origin back to the boundary, which is the
    nearest point in that norm. For other norms it is their `project_to_ball`. All leaves and
    outputs share one norm. An infinite radius gives the identity; a negative one is an error, or
    NaN under a trace.

    Returns:
        A `Ball`, with `.project(w)`. Pass it to `projected` or `accelerated_pgd`.

    Reference: Vaswani et al. (2020), Section 3.1, where a ball leads the squared hinge loss to the
    maximum margin.

    >>> import implicit_norms as inorm
    >>> inorm.norm_ball(2.5).project([3.0, 4.0]).tolist()
    [1.5, 2.0]
    """
    return Ball(radius, as_norm(norm, preconditioner), origin)
