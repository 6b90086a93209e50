"""Keeping an optimizer's parameters in a span, a ball or both.

An Optax update is a difference, so `projected` returns project(w + u) - w for the inner optimizer's
update u. For a span, that is all.

A ball needs more. Projected descent finds the constrained optimum only if the step and the
projection use the same norm. Otherwise, as for Adam, it can stall on the boundary, where the step
points straight out and the projection undoes it. So there are three cases:

- The norms agree: the step is projected as it is.
- The ball is smooth: on its boundary, the gradient first loses its outward part.
- It has corners: the optimizer is given the gradient mapping in place of the gradient.

`Constraint` holds the sets, checked against each other, for `switch` and `accelerated_pgd` too.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import epsilon, precise, safe_divide
from implicit_norms.core.checks import namespace, require
from implicit_norms.core.flatten import named_leaves, ravel, widen
from implicit_norms.core.types import Flag, Params, PyTree, ScalarOrSchedule
from implicit_norms.geometry.lp import LpNorm, lp_length
from implicit_norms.geometry.norm import Norm, Preconditioner, is_smooth
from implicit_norms.geometry.preconditioners import (
    PreconditionerLike,
    Scalar,
    as_preconditioner,
    same_norm,
)
from implicit_norms.geometry.sets import Ball, ConvexSet, Span
from implicit_norms.linalg.leaves import direction_of, largest_entry
from implicit_norms.linalg.leaves import inner as inner_product
from implicit_norms.tracing.staging import depends_on_first
from implicit_norms.transforms import base
from implicit_norms.transforms.base import Covariant, InSpan, Optimizer, Step, Transformation
from implicit_norms.transforms.preconditioned import pgd


class Constraint(NamedTuple):
    """At most one span and one ball around the same origin."""

    span: Span | None
    ball: Ball | None

    @classmethod
    def of(cls, sets: Iterable[object]) -> "Constraint":
        """From a factory's `*sets`. Refuses any whose intersection `project` would miss."""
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
        if not base.is_placeholder(params):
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
        """Whether the span is orthogonal for a scalar P, and oblique for any other."""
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
    optimizer: Transformation, constraint: Constraint, params: Params, state: PyTree
) -> None:
    """Raise if the optimizer holds some leaves still that the projection would move."""
    if len(jax.tree.leaves(params)) < 2 or isinstance(optimizer, base.Described):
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


def project_to_span(span: Span) -> Transformation:
    """Keeps the parameters in a span, as the last link of an `optax.chain`.

    It projects the new parameters, not the update, so a start outside the span is moved into it
    too. Any later link would undo that, so prefer `projected`, which cannot be put in the wrong
    place.

    Returns:
        An Optax transformation that maps an update u to span.project(w + u) - w.

    Reference: Vaswani et al. (2020), Proposition 1.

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


@base.injectable
def projected(optimizer: Optimizer, *sets: Span | Ball) -> Transformation:
    """Wraps any optimizer, and projects each new point onto a span, a ball, or both in that order.

    Scaling back onto a ball can stall at the wrong point, unless the optimizer is PGD in the ball's
    own norm. So for any other, while w is on the boundary and descent points outward, the gradient
    loses its normal component before the optimizer sees it: g <- g - min(<g, u>, 0) n / <n, u>,
    with u = w - origin and n = P⁻¹u. That this reaches the constrained optimum is observed, not
    proved. In another smooth norm, both n and u are its gradient at w - origin. For a ball with
    corners, such as ℓ1's, the optimizer sees (w - project(w - τ g)) / τ for its own step size τ,
    unless projecting its plain step is exact, as for gradient descent. That takes two of its
    updates in each step.

    Extra arguments reach the optimizer. A line search's cached loss is discarded after each
    projection, and schedule-free's own iterates are projected too.

    A span of the training rows keeps the training predictions of Adam, Adagrad, momentum and PGD,
    but changes those of COCOB, LAMB and anything with an L2 penalty. A span and a ball must share
    an origin, and the ball's norm must then be a preconditioner's. A larger radius needs more
    steps.

    A span that would move a leaf that the optimizer freezes is an error. That check is skipped for
    an optimizer that needs extra arguments.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters. `update` needs those.

    Reference: Vaswani et al. (2020), Sections 3.1 and 4, which do not change the gradient.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> optimizer, w = inorm.projected(inorm.pgd(1.0), inorm.norm_ball(2.5)), jnp.zeros(2)
    >>> optimizer.update(jnp.array([3.0, 4.0]), optimizer.init(w), w)[0].tolist()
    [-1.5, -2.0]
    """
    inner, constraint = base.as_transformation(optimizer), Constraint.of(sets)
    if not sets:
        raise ValueError("projected needs a span, a ball or both after the optimizer.")
    method = base.description_of(inner)
    # True if the optimizer is descent in the sets' own norm, whose gradient needs no correction.
    exact: Flag = False
    if isinstance(method, Covariant) and not method.curvature and method.span is None:
        exact = constraint.shares_norm(method.preconditioner)

    def init(params: Params) -> PyTree:
        constraint.check_fits(params)
        state = inner.init(params)
        refuse_frozen_leaves(inner, constraint, params, state)
        return state

    def update(updates: Params, state: PyTree, params: Params, **extra: Any) -> Step:
        base.require_params(params, "A projection")
        ball, stored, params = constraint.ball, params, widen(params)

        def advance(gradient: Params) -> Step:
            return inner.update(gradient, state, params, **extra)

        if ball is None or exact is True:
            updates, state = advance(updates)
        elif (smooth := is_smooth(ball.norm, params)) is True:
            updates, state = advance(_without_outward_part(updates, stored, constraint, exact))
        elif type(ball.norm).project_to_ball is not Norm.project_to_ball:
            updates, state = _step_among_corners(advance, updates, params, ball)
        else:
            updates = _refused_unless(smooth, updates, ball.norm)
            updates, state = advance(_without_outward_part(updates, stored, constraint, exact))
        target, state = _project_with_state(constraint, optax.tree.add(params, updates), state)
        return optax.tree.sub(target, params), state

    return base.transformation(init, update, _describe(inner, constraint), widen_params=False)


def _refused_unless(smooth: Flag, gradient: Params, norm: Norm) -> Params:
    """Raise if the ball has corners, or under a trace give a gradient of NaN."""
    require(
        smooth,
        f"The {norm.name} ball has corners, where scaling back onto it stalls descent. Give the "
        "norm a project_to_ball that returns the nearest point in the Euclidean distance, and set "
        "euclidean_projection = True.",
    )
    return jax.tree.map(lambda g: jnp.where(smooth, g, jnp.nan), gradient)


def _describe(inner: Transformation, constraint: Constraint) -> Covariant | InSpan | None:
    """What a sweep may assume of the projected optimizer, or None if nothing."""
    method, (span, ball) = base.description_of(inner), constraint
    if not constraint.is_quadratic:
        return None
    if isinstance(method, Covariant) and method.span is None and method.ball is None:
        if ball is not None and not (
            method.curvature or constraint.span_agrees(method.preconditioner)
        ):
            return None  # its gradients are corrected, which the whitened method's would not be
        plain = method.whitened
        return dataclasses.replace(
            method,
            whitened=lambda small: plain(None) if small is None else projected(plain(None), small),
            linear=method.linear and ball is None,
            span=span,
            ball=ball,
            unprojected=inner if ball is None else None,
        )
    return InSpan(inner, span) if span is not None and ball is None else None


@precise
def _without_outward_part(
    gradient: Params, params: Params, constraint: Constraint, skip: Flag
) -> Params:
    """The gradient, less what would push through the boundary, if the parameters are on it."""
    span, ball = constraint
    assert ball is not None
    offset = ball.offset(params)
    normal = ball.normal(offset)
    if span is not None:
        matrix, restore = span.columns.matrix(normal, span.label)
        normal = ball.columns.without_frozen(restore(span.project_gradient(matrix)))
    length = ball.length(offset)
    # Parameters stored in bfloat16 land only near the boundary.
    slack = max(32 * epsilon(length), *map(epsilon, jax.tree.leaves(params)))
    active = (length >= ball.radius * (1 - slack)) & jnp.logical_not(skip)
    # A step along what is left is tangent to the ball, with its preconditioner if it has one.
    across = normal if ball.preconditioner is None else offset
    outward = jnp.where(active, jnp.minimum(inner_product(gradient, across), 0), 0)
    excess = safe_divide(outward, inner_product(normal, across))
    corrected = [
        jnp.where(outward < 0, g - excess * n, g).astype(g.dtype)  # at 0, the normal may be NaN
        for g, n in zip(jax.tree.leaves(gradient), jax.tree.leaves(normal), strict=True)
    ]
    return jax.tree.unflatten(jax.tree.structure(gradient), corrected)


def _step_among_corners(
    advance: Callable[[Params], Step], gradient: Params, params: Params, ball: Ball
) -> Step:
    """The optimizer's step for the gradient mapping (w - project(w - τ g)) / τ, in place of g.

    That vanishes only at the constrained optimum, however the optimizer rescales it. τ is its own
    step size. The plain step stays where projecting it is exact already.
    """
    plain = advance(gradient)
    rate = safe_divide(lp_length(plain[0], 2), lp_length(gradient, 2))
    trial = optax.tree.add_scale(params, -rate, gradient)
    outside = (ball.length(ball.offset(trial)) > ball.radius) & (rate > 0)
    nearest = ball.project(trial)

    def mapping(g: jax.Array, w: jax.Array, far: jax.Array, near: jax.Array) -> jax.Array:
        return jnp.where(outside & (far != near), safe_divide(w - near, rate), g).astype(g.dtype)

    mapped = jax.tree.map(mapping, gradient, params, trial, nearest)
    corrected = advance(mapped)
    cause, effect = optax.tree.sub(mapped, gradient), optax.tree.sub(corrected[0], plain[0])
    # Gradient descent, with or without momentum, answers a change in g along that change.
    exact = inner_product(direction_of(cause), direction_of(effect)) < -0.999
    if isinstance(ball.norm, LpNorm) and ball.norm.p == math.inf:  # any entrywise method will do
        spilled = jax.tree.map(lambda c, e: jnp.where(c == 0, e, 0), cause, effect)
        exact |= largest_entry(spilled) == 0
    return optax.tree.where(exact, plain, corrected)


_LINE_SEARCHES = (optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState)


def _project_with_state(
    constraint: Constraint, point: Params, state: PyTree
) -> tuple[Params, PyTree]:
    """Project the new point, and update the parts of Optax's states that describe it.

    A line search keeps the loss at the point that it chose, which the projection has just moved.
    """
    targets = []

    def is_special(node: PyTree) -> bool:
        return isinstance(node, (*_LINE_SEARCHES, optax.contrib.ScheduleFreeState))

    def refresh(node: PyTree) -> PyTree:
        if isinstance(node, _LINE_SEARCHES):
            # optax.value_and_grad_from_state recomputes a value that is not finite.
            return node._replace(value=jnp.full_like(node.value, jnp.inf))
        if is_special(node) and named_leaves(node.z).keys() == named_leaves(point).keys():
            # Schedule-free trains a mixture of its average and z. If both are in the sets, so is
            # that.
            average = constraint.project(optax.contrib.schedule_free_eval_params(node, point))
            z = constraint.project(node.z)
            targets.append(jax.tree.map(lambda x, z: z + node.b1 * (x - z), average, z))
            return node._replace(z=z)
        return node

    state = jax.tree.map(refresh, state, is_leaf=is_special)
    return (targets[-1] if targets else constraint.project(point)), state


def projected_pgd(
    learning_rate: ScalarOrSchedule, preconditioner: PreconditionerLike, span: Span
) -> Transformation:
    """PGD that stays in a span: w <- span.project(w - η P π g), for the span's projection π.

    The span must be orthogonal, and this is PGD with the preconditioner π P π. With the training
    rows' span it equals PGD projected once at the end.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters. `update` needs those.

    Reference: Vaswani et al. (2020), Lemma 5.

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
    def update(updates: Params, state: PyTree, params: Params, **extra: Any) -> Step:
        matrix, restore = span.columns.matrix(updates, span.label)
        return inner.update(restore(span.project_displacement(matrix)), state, params, **extra)

    return base.transformation(inner.init, update, base.description_of(inner))
