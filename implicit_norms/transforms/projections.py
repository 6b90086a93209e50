"""Keeping an optimizer's parameters in a span, a ball or both."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import epsilon, precise, safe_divide
from implicit_norms.core.checks import namespace, require
from implicit_norms.core.flatten import named_leaves, ravel, widen
from implicit_norms.geometry.preconditioners import (
    Preconditioner,
    Scalar,
    as_preconditioner,
    same_norm,
)
from implicit_norms.geometry.sets import Ball, ConvexSet, Span
from implicit_norms.tracing.staging import depends_on_first
from implicit_norms.transforms.base import (
    Covariant,
    Described,
    InSpan,
    Transformation,
    as_transformation,
    description_of,
    require_params,
    transformation,
)
from implicit_norms.transforms.preconditioned import pgd


class Constraint(NamedTuple):
    """At most one span and one ball around the same origin."""

    span: Span | None
    ball: Ball | None

    @classmethod
    def of(cls, sets: Iterable[Any]) -> "Constraint":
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
            require(
                same_point(spans[0].origin, balls[0].origin),
                "The span and the ball have different origins, so scaling onto the ball would "
                "leave the span. Give both the same origin.",
            )
        return cls(spans[0] if spans else None, balls[0] if balls else None)

    @property
    def sets(self) -> list[ConvexSet]:
        return [item for item in (self.span, self.ball) if item is not None]

    def project(self, params: Any) -> Any:
        for item in self.sets:  # the span first: scaling then keeps the point inside it
            params = item.project(params)
        return params

    def check_fits(self, params: Any) -> None:
        for item in self.sets:
            item.displacement_of(params)

    def shares_norm(self, P: Preconditioner) -> Any:
        """Whether `project` is the nearest point in P's norm, as projected descent requires."""
        ball = self.ball
        return self.span_agrees(P) and (ball is None or same_norm(P, ball.preconditioner))

    def span_agrees(self, P: Preconditioner) -> bool:
        return self.span is None or self.span.oblique != isinstance(P, Scalar)


def same_point(first: Any, second: Any) -> Any:
    """Whether two origins are equal, where None is zero."""
    with jax.ensure_compile_time_eval():
        a, b = (0.0 if point is None else ravel(point)[0] for point in (first, second))
    if jnp.ndim(a) and jnp.ndim(b) and jnp.shape(a) != jnp.shape(b):
        return False
    xp = namespace(a, b)
    return xp.all(xp.asarray(a) == xp.asarray(b))


def project_to_span(span: Span) -> Transformation:
    """The last link of an `optax.chain`: u -> span.project(w + u) - w.

    It projects the new parameters, not the update, so a start outside the span is mended too. Any
    later link would spoil that; `projected` cannot be misordered.

    >>> import jax.numpy as jnp, optax, implicit_norms as inorm
    >>> chain = optax.chain(optax.sgd(1.0), inorm.project_to_span(inorm.data_span([[1.0, 0.0]])))
    >>> w = jnp.array([0.0, 5.0])
    >>> (w + chain.update(jnp.ones(2), chain.init(w), w)[0]).round(4).tolist()
    [-1.0, 0.0]
    """
    if not isinstance(span, Span):
        raise TypeError(
            f"project_to_span takes inorm.data_span(X), not a {type(span).__name__}. For a ball, "
            "use inorm.projected(optimizer, ball)."
        )
    return projected(optax.identity(), span)


def projected(optimizer: optax.GradientTransformation, *sets: Span | Ball) -> Transformation:
    """Any optimizer, with each new point projected onto a span, a ball, or the span then the ball.

    Scaling onto a ball has false fixed points unless the optimizer is PGD in the ball's own norm.
    So for any other, while w is on the boundary and descent points outward, the gradient loses its
    normal component before the optimizer sees it: g <- g - min(<g, u>, 0) n / <n, u>, with
    u = w - origin and n = P⁻¹u. That this reaches the constrained optimum is observed, not proved.

    Extra arguments reach the optimizer. A line search's cached loss is discarded after each
    projection, and schedule-free's own iterates are projected too.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> optimizer, w = inorm.projected(inorm.pgd(1.0), inorm.norm_ball(2.5)), jnp.zeros(2)
    >>> optimizer.update(jnp.array([3.0, 4.0]), optimizer.init(w), w)[0].tolist()
    [-1.5, -2.0]
    """
    inner, constraint = as_transformation(optimizer), Constraint.of(sets)
    if not sets:
        raise ValueError("projected needs a span, a ball or both after the optimizer.")
    method = description_of(inner)
    exact: Any = False
    if isinstance(method, Covariant) and not method.curvature and method.span is None:
        exact = constraint.shares_norm(method.preconditioner)

    def init(params: Any) -> Any:
        constraint.check_fits(params)
        state = inner.init(params)
        refuse_frozen_leaves(inner, constraint, params, state)
        return state

    def update(updates: Any, state: Any, params: Any, **extra: Any) -> Any:
        require_params(params, "A projection")
        if constraint.ball is not None and exact is not True:
            updates = _without_outward_part(updates, params, constraint, exact)
        params = widen(params)
        updates, state = inner.update(updates, state, params, **extra)
        target, state = _project_with_state(constraint, optax.tree.add(params, updates), state)
        return optax.tree.sub(target, params), state

    return transformation(init, update, _describe(inner, constraint), widen_params=False)


def _describe(inner: Transformation, constraint: Constraint) -> Covariant | InSpan | None:
    method, (span, ball) = description_of(inner), constraint
    if isinstance(method, Covariant) and method.span is None and method.ball is None:
        if ball is not None and not (
            method.curvature or constraint.span_agrees(method.preconditioner)
        ):
            return None  # its gradients are mended, which the whitened method's would not be
        plain = method.whitened
        return dataclasses.replace(
            method,
            whitened=lambda small: plain(None) if small is None else projected(plain(None), small),
            linear=method.linear if ball is None else None,
            span=span,
            ball=ball,
            unprojected=inner if ball is None else None,
        )
    return InSpan(inner, span) if span is not None and ball is None else None


@precise
def _without_outward_part(gradient: Any, params: Any, constraint: Constraint, skip: Any) -> Any:
    span, ball = constraint
    assert ball is not None
    displacement, _ = ball.displacement_of(params)
    matrix, restore = ball.columns.matrix(gradient, ball._name, displacement.dtype)
    normal = ball._inverse.matmul(displacement)
    if span is not None:
        whole = jax.tree.map(jnp.zeros_like, gradient)
        embedded = ball.columns.matrix(whole, ball._name)[1](normal)
        inside, back = span.columns.matrix(embedded, span._name)
        normal, _ = ball.columns.matrix(back(span.project_gradient(inside)), ball._name)
    # Parameters stored in bfloat16 land only near the boundary.
    slack = max(32 * epsilon(displacement), *map(epsilon, jax.tree.leaves(params)))
    active = (ball._length(displacement) >= ball.radius * (1 - slack)) & jnp.logical_not(skip)
    outward = jnp.where(active, jnp.minimum(jnp.vdot(matrix, displacement), 0), 0)
    return restore(matrix - safe_divide(outward, jnp.vdot(normal, displacement)) * normal)


_LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


def _project_with_state(constraint: Constraint, point: Any, state: Any) -> tuple[Any, Any]:
    """Project the new point, and mend the parts of Optax's states that describe it."""
    targets = []

    def is_special(node: Any) -> bool:
        return isinstance(node, (*_LINE_SEARCHES, optax.contrib.ScheduleFreeState))

    def mend(node: Any) -> Any:
        if isinstance(node, _LINE_SEARCHES):
            # optax.value_and_grad_from_state recomputes a value that is not finite.
            return node._replace(value=jnp.full_like(node.value, jnp.inf))
        if is_special(node) and named_leaves(node.z).keys() == named_leaves(point).keys():
            average = constraint.project(optax.contrib.schedule_free_eval_params(node, point))
            z = constraint.project(node.z)
            targets.append(jax.tree.map(lambda x, z: z + node.b1 * (x - z), average, z))
            return node._replace(z=z)
        return node

    state = jax.tree.map(mend, state, is_leaf=is_special)
    return (targets[-1] if targets else constraint.project(point)), state


def refuse_frozen_leaves(
    optimizer: Transformation, constraint: Constraint, params: Any, state: Any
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


def projected_pgd(learning_rate: Any, preconditioner: Any, span: Span) -> Transformation:
    """PGD with π P π, kept in the span: w <- span.project(w - η P π g), for orthogonal π.

    With the training rows' span it equals PGD projected once at the end.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> span, w = inorm.data_span([[1.0, 1.0]]), jnp.zeros(2)
    >>> optimizer = inorm.projected_pgd(1.0, [1.0, 3.0], span)
    >>> optimizer.update(jnp.ones(2), optimizer.init(w), w)[0].round(4).tolist()
    [-2.0, -2.0]
    """
    if not isinstance(span, Span):
        raise TypeError(f"projected_pgd takes inorm.data_span(X), not a {type(span).__name__}.")
    if span.oblique:
        raise ValueError(
            "projected_pgd needs an orthogonal span, data_span(X), but this one is oblique: it "
            "was built with a preconditioner. For that, use projected(pgd(...), span)."
        )
    inner = projected(pgd(learning_rate, as_preconditioner(preconditioner)), span)

    @precise
    def update(updates: Any, state: Any, params: Any, **extra: Any) -> Any:
        matrix, restore = span.columns.matrix(updates, span._name)
        return inner.update(restore(span.project_displacement(matrix)), state, params, **extra)

    return transformation(inner.init, update, description_of(inner))
