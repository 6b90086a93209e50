"""Whether an optimizer may run in the span of the data, and how it acts there.

This library's own optimizers describe themselves. Any other is proved from its trace to commute
with rotations of the parameters, in three steps:

1. `rotations` labels each value of a jaxpr by what a rotation does to it;
2. `proofs` does so for `init` and `update`, until the labels of the state settle;
3. `equivariance` runs the proved terms again, on coordinates in place of parameters.

Trying numbers would prove nothing: `optax.clip` looks like plain descent until it binds.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import epsilon, precise, safe_norm
from implicit_norms.core.flatten import Columns
from implicit_norms.core.types import Flag
from implicit_norms.geometry.preconditioners import Preconditioner, Scalar, same_norm
from implicit_norms.geometry.sets import Ball, BasisSpan, Span
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.routes.proving.equivariance import Equivariant, prove
from implicit_norms.transforms.base import Covariant, InSpan, Transformation, description_of

_OTHER_COLUMNS = "its span or preconditioner does not act on exactly the columns of X"


class Reduction(NamedTuple):
    """An optimizer that takes the same steps in any P⁻¹-orthonormal basis of span(P X').

    Attributes:
        whitened: builds it in such a basis, given its ball there.
        proof: the same, if it was proved from a trace.
        holds_start: it reads its parameters, so the basis must hold w0 too.
        curvature, coordinates, span, ball: as in `Covariant`.
    """

    preconditioner: Preconditioner
    whitened: Callable[[Ball | None], Transformation]
    proof: Equivariant | None = None
    holds_start: bool = False
    curvature: bool = False
    coordinates: Span | None = None
    span: Span | None = None
    ball: Ball | None = None


def reduction_of(problem: LinearProblem, optimizer: Transformation) -> Reduction | str:
    method = description_of(optimizer)
    if method and method.span and not acts_on_columns(method.span.columns, problem):
        return _OTHER_COLUMNS
    if isinstance(method, Covariant) and problem.penalty_fn is None:
        return _described(problem, method)
    if problem.columns.frozen:
        return "X leaves some of the parameters out"
    span = None
    if isinstance(method, Covariant | InSpan) and method.unprojected is not None:
        optimizer, span = method.unprojected, method.span
    proof = prove(optimizer, problem.w0, problem.penalty_fn, problem.criterion.has_exponential_tail)
    if isinstance(proof, str):
        return proof if problem.penalty_fn is None else f"with the penalty, {proof}"
    P = proof.preconditioner or Scalar(1.0)
    if not acts_on_columns(P.columns, problem):
        return _OTHER_COLUMNS
    return Reduction(P, lambda _: proof.transformation(), proof, proof.reads_parameters, span=span)


def _described(problem: LinearProblem, method: Covariant) -> Reduction | str:
    P, ball = method.preconditioner, method.ball
    for operator in (P, method.coordinates):
        if operator is not None and not acts_on_columns(operator.columns, problem):
            return _OTHER_COLUMNS
    if ball is not None and (not ball.preconditioner or same_norm(P, ball.preconditioner) is False):
        return "its ball is in another norm than its steps"
    proof, whitened = None, method.whitened
    if method.linear:
        found = prove(method.whitened(None), problem.w0, None, has_exponential_tail=False)
        if not isinstance(found, str):
            proof, whitened = found, lambda _: found.transformation()
    return Reduction(
        P,
        whitened,
        proof,
        curvature=method.curvature,
        coordinates=method.coordinates,
        span=method.span,
        ball=ball,
    )


def acts_on_columns(columns: Columns, problem: LinearProblem) -> bool:
    """Whether an operator's rows are X's columns, in X's order and alike for every output."""
    if columns.size is None:
        return not problem.columns.frozen
    whole = Columns.of_tree(problem.w0).leaves
    in_order = (columns.leaves or whole) == (problem.columns.leaves or whole)
    return columns.size == problem.X.shape[1] and in_order and not problem.columns.frozen


def is_fixed(projector: Callable[[jax.Array], jax.Array], vectors: jax.Array) -> jax.Array:
    """Whether a projector leaves each column where it is, up to rounding."""
    moved = safe_norm(projector(vectors) - vectors, axis=0)
    tolerance = 32 * epsilon(vectors) * max(vectors.shape[1], 16) ** 0.5
    return jnp.all(moved <= tolerance * safe_norm(vectors, axis=0))


@precise
def holds_rows(span: Span, X: jax.Array) -> Flag:
    """Whether projecting onto the span keeps X w. One built from other rows may not."""
    if not isinstance(span, BasisSpan):
        return False
    # A span of low rank may have lost small columns, which an adaptive optimizer would rescale.
    lost = safe_norm(span.project_gradient(X.T) - X.T, axis=1) > 1e-3 * safe_norm(X, axis=0)
    return is_fixed(span.project_gradient, X.T) & ((span.rank >= min(X.shape)) | ~jnp.any(lost))
