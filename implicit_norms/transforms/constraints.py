"""The sets that an optimizer is kept in, checked against each other and the optimizer."""

from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from implicit_norms.core.checks import namespace, require
from implicit_norms.core.flatten import named_leaves, ravel
from implicit_norms.core.types import (
    Flag,
    OptState,
    Params,
)
from implicit_norms.geometry.preconditioners import (
    Preconditioner,
    Scalar,
    same_norm,
)
from implicit_norms.geometry.sets import Ball, ConvexSet, Span
from implicit_norms.tracing.staging import depends_on_first
from implicit_norms.transforms.base import (
    Described,
    Transformation,
    is_placeholder,
)


class Constraint(NamedTuple):
    """At most one span and one ball around the same origin."""

    span: Span | None
    ball: Ball | None

    @classmethod
    def of(cls, sets: Iterable[object]) -> "Constraint":
        sets = list(sets)
        for item in sets:
            if not isinstance(item, Span | Ball):
                raise TypeError(
                    "Expected a set from inorm.data_span or inorm.norm_ball, not a "
                    f"{type(item).__name__}."
                )
        spans = [item for item in sets if isinstance(item, Span)]
        balls = [item for item in sets if isinstance(item, Ball)]
        if len(spans) > 1 or len(balls) > 1:
            raise ValueError(
                "Give at most one span and one ball: projecting onto two in turn would not reach "
                "their intersection."
            )
        if spans and balls:
            if balls[0].preconditioner is None:
                raise ValueError(
                    f"Projecting onto the {balls[0].norm.name} ball would leave the span. "
                    "Give one of the two, or a ball in a preconditioner's norm."
                )
            require(
                same_point(spans[0].origin, balls[0].origin),
                "The span and the ball have different origins, so scaling onto the ball would "
                "leave the span. Give both the same origin.",
            )
        return cls(spans[0] if spans else None, balls[0] if balls else None)

    @property
    def sets(self) -> list[ConvexSet]:
        return [item for item in (self.span, self.ball) if item is not None]

    @property
    def is_quadratic(self) -> bool:
        return self.ball is None or self.ball.preconditioner is not None

    def project(self, params: Params) -> Params:
        for item in self.sets:  # the span first: scaling then keeps the point inside it
            params = item.project(params)
        return params

    def check_fits(self, params: Params) -> None:
        if not is_placeholder(params):
            for item in self.sets:
                item.check_fits(params)

    def shares_norm(self, P: Preconditioner) -> Flag:
        """Whether `project` is the nearest point in P's norm, as projected descent requires."""
        ball = self.ball
        if ball is None:
            return self.span_agrees(P)
        if not self.is_quadratic:
            return isinstance(P, Scalar) and ball.norm.euclidean_projection
        return self.span_agrees(P) and same_norm(P, ball.preconditioner)

    def span_agrees(self, P: Preconditioner) -> bool:
        return self.span is None or self.span.oblique != isinstance(P, Scalar)


def same_point(first: Params | None, second: Params | None) -> Flag:
    """Whether two origins are equal, where None is zero."""
    with jax.ensure_compile_time_eval():
        a, b = (0.0 if point is None else ravel(point)[0] for point in (first, second))
    if jnp.ndim(a) and jnp.ndim(b) and jnp.shape(a) != jnp.shape(b):
        return False
    xp = namespace(a, b)
    return xp.all(xp.asarray(a) == xp.asarray(b))


def refuse_frozen_leaves(
    optimizer: Transformation, constraint: Constraint, params: Params, state: OptState
) -> None:
    """Raise if the optimizer holds some leaves still that the projection would move."""
    if len(jax.tree.leaves(params)) < 2 or isinstance(optimizer, Described):
        return
    try:
        moves = depends_on_first(
            lambda inputs: optimizer.update(*inputs)[0], (params, state, params)
        )
    except (TypeError, ValueError):
        return  # it needs extra arguments, so it cannot be traced here
    frozen = [
        path
        for path, moving in named_leaves(moves).items()
        if not moving and any(item.columns.covers(path) for item in constraint.sets)
    ]
    if frozen:
        raise ValueError(
            f"The optimizer freezes {', '.join(frozen)}, but the projection would move it. Build "
            "the span (or the ball's Diagonal) from a pytree with None for frozen leaves, or put "
            "inorm.projected inside optax.masked or optax.partition."
        )
