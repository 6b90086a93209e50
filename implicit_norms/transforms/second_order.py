"""Newton's method and full-matrix adaptive methods, which stay in the data span.

Each multiplies the gradient by a matrix that is built from the rows, so unlike a diagonal method it
ends where gradient descent does. That is fragile: with little damping, the matrix amplifies
whatever rounding falls outside the span. Given a `span`, they work in its coordinates, where there
is no outside, and the matrix has side n and not d.

The adaptive methods keep the SVD of their history of gradients, and `linalg.secular` adds one row
to it in each step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.lax import stop_gradient

from implicit_norms.core.arrays import precise, safe_power
from implicit_norms.core.checks import namespace, require, require_nonnegative
from implicit_norms.core.flatten import Restore, ravel
from implicit_norms.core.types import Params, ScalarLike, ScalarOrSchedule
from implicit_norms.geometry.preconditioners import Scalar
from implicit_norms.geometry.sets import Ball, BasisSpan, Span
from implicit_norms.linalg.eigen import first_tangent_only, in_eigenbasis, newton_direction
from implicit_norms.linalg.rank import axis_floors
from implicit_norms.linalg.secular import svd_with_row
from implicit_norms.transforms import base
from implicit_norms.transforms.base import Covariant, Step, Transformation

_MOST_COORDINATES = 10_000


def _check_span(span: Span | None) -> None:
    if span is not None and (not isinstance(span, BasisSpan) or span.oblique):
        raise ValueError("span must be inorm.data_span(X), built without a preconditioner.")


def _coordinates(tree: Params, span: Span | None) -> tuple[jax.Array, Restore]:
    """A gradient as a vector in the span's basis, and the map from such vectors to updates.

    Without a span the coordinates are all d entries. With one, there are min(n, d) for each output.
    """
    if span is None:
        vector, lift = ravel(tree)
    else:
        assert isinstance(span, BasisSpan)
        matrix, _ = span.columns.matrix(tree, span.label)
        _, restore = span.columns.matrix(optax.tree.zeros_like(tree), span.label)
        basis, _ = span.bases(matrix.dtype)
        vector = (basis.T @ matrix).ravel()

        def lift(vector: jax.Array) -> Params:
            return restore(basis @ vector.reshape(basis.shape[1], -1))

    if vector.size > _MOST_COORDINATES:
        gigabytes = vector.size**2 * vector.dtype.itemsize / 1e9
        raise ValueError(
            f"This method would factorise a {vector.size} x {vector.size} matrix "
            f"({gigabytes:.1f} GB) in every step. With fewer examples than parameters, pass "
            "span=inorm.data_span(X); otherwise use a first-order method."
        )
    return vector, lift


def _describe(whitened: Callable[[Ball | None], Transformation], span: Span | None) -> Covariant:
    return Covariant(Scalar(1.0), whitened, curvature=True, coordinates=span)


class NewtonState(NamedTuple):
    step: jax.Array


def newton(
    learning_rate: ScalarOrSchedule, *, damping: ScalarLike, span: Span | None = None
) -> Transformation:
    """Damped Newton, w <- w - η (H + damping I)⁺ g, with H the Hessian of `value_fn`.

    `update` needs the parameters and `value_fn=`. Directions of negative curvature get no step.
    With `span=data_span(X)` it works in the span's n coordinates: O(n³) a step, not O(d³), and
    rounding cannot leave the span.

    It uses a Cholesky factorisation while the damped Hessian is positive definite. Otherwise it
    uses a slower eigendecomposition, and takes no step along flat directions either. Each feature
    is judged in its own units, so the columns need not be standardised.

    In the span's coordinates, derivatives in X hold only for changes that keep its rank. To
    differentiate along a change that separates dependent rows, leave out `span`, and give `train`
    the optimizer as `optax.chain(optimizer)`. It then runs on all d coordinates. The same holds for
    the full-matrix methods.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters.

    Reference: Levenberg (1944), A Method for the Solution of Certain Non-Linear Problems in Least
    Squares, for the damping; Vaswani et al. (2020), Lemma 9, for the span.

    >>> import jax, jax.numpy as jnp, implicit_norms as inorm
    >>> loss, w = lambda w: jnp.sum((w - 3) ** 2), jnp.zeros(1)
    >>> optimizer = inorm.newton(1.0, damping=2.0)
    >>> optimizer.update(jax.grad(loss)(w), optimizer.init(w), w, value_fn=loss)[0].tolist()
    [1.5]
    """
    base.check_rate(learning_rate)
    require_nonnegative(damping, "damping")
    _check_span(span)

    def init(params: Params) -> NewtonState:
        if not base.is_placeholder(params):
            _coordinates(params, span)
        return NewtonState(jnp.zeros((), jnp.int32))

    @precise
    def update(updates: Params, state: NewtonState, params: Params, **extra: Any) -> Step:
        base.require_params(params, "newton")
        loss = base.objective(extra, "newton", params)
        gradient, lift = _coordinates(updates, span)
        hessian_at = jax.hessian(lambda c: loss(optax.tree.add(params, lift(c))))
        hessian = hessian_at(jnp.zeros_like(gradient))
        ridge = jnp.asarray(damping, gradient.dtype) * jnp.eye(gradient.size, dtype=gradient.dtype)
        direction = newton_direction(hessian.astype(gradient.dtype) + ridge, gradient)
        step = lift(-base.rate_at(learning_rate, state.step, gradient.dtype) * direction)
        return step, NewtonState(optax.safe_increment(state.step))

    description = _describe(lambda _: newton(learning_rate, damping=damping), span)
    return base.transformation(init, update, description)


class FullMatrixState(NamedTuple):
    """`root`'root is the sum of gradient outer products. Storing a root keeps twice the digits.

    `root` equals diag(`singular`) `axes`, and carries the derivatives that those two lack.
    `remainder` is what rounding has left out of `axes`.
    """

    step: jax.Array
    root: jax.Array
    singular: jax.Array
    axes: jax.Array
    remainder: jax.Array
    mean: jax.Array


def _full_matrix(
    learning_rate: ScalarOrSchedule,
    decays: tuple[ScalarLike, ScalarLike] | None,
    eps: ScalarLike,
    span: Span | None,
) -> Transformation:
    """Adagrad if `decays` is None, and otherwise Adam with that (b1, b2)."""
    base.check_rate(learning_rate)
    require_nonnegative(eps, "eps")
    _check_span(span)

    @precise
    def init(params: Params) -> FullMatrixState:
        vector = jnp.zeros(0) if base.is_placeholder(params) else _coordinates(params, span)[0]
        zero = jnp.zeros_like(vector)
        axes = jnp.eye(zero.size, dtype=zero.dtype)
        root, remainder = jnp.zeros_like(axes), jnp.zeros_like(axes)
        return FullMatrixState(jnp.zeros((), jnp.int32), root, zero, axes, remainder, zero)

    @precise
    def update(updates: Params, state: FullMatrixState, params: Params, **extra: Any) -> Step:
        gradient, lift = _coordinates(updates, span)
        count, dtype = optax.safe_increment(state.step), gradient.dtype
        rate = base.rate_at(learning_rate, state.step, dtype)
        # The new history is `fading` times the old, with `row` beneath it.
        if decays is None:
            fading = correction = jnp.ones((), dtype)
            row = mean = direction = gradient
        else:
            b1, b2, age = (jnp.asarray(value, dtype) for value in (*decays, count))
            fading, row = safe_power(b2, 0.5), jnp.sqrt(1 - b2) * gradient
            mean = b1 * state.mean + (1 - b1) * gradient
            direction, correction = mean / (1 - b1**age), 1 - b2**age
        U, singular, axes, remainder = svd_with_row(
            fading * state.singular, state.axes, state.remainder, row
        )
        # What lies below the cut is rounding, which a small eps would blow up to a full step.
        real = singular > axis_floors(singular, axes)
        # The values must stay in order, so only those after the last real one are forgotten.
        singular = jnp.where(jax.lax.cummax(real.astype(jnp.int32), reverse=True) > 0, singular, 0)
        # The factors have no derivatives, so the history's own are carried by `root`.
        change = first_tangent_only(U.T @ jnp.vstack([fading * state.root, row]))
        root = singular[:, None] * axes + change
        state = FullMatrixState(count, root, singular, axes, remainder, mean)
        whitened = _whiten(state, direction, correction, jnp.asarray(eps, dtype), real)
        return lift(-rate * whitened), state

    description = _describe(lambda _: _full_matrix(learning_rate, decays, eps, None), span)
    return base.transformation(init, update, description)


def _whiten(
    state: FullMatrixState,
    direction: jax.Array,
    correction: jax.Array,
    eps: jax.Array,
    real: jax.Array | None = None,
) -> jax.Array:
    """(root'root / correction + eps I)^-½ direction, along the `real` axes."""
    real = state.singular > 0 if real is None else real  # as estimators of release 0.1 call it
    rotated = state.root @ state.axes.T
    scaling = in_eigenbasis(
        lambda x: safe_power(x / correction + eps, -0.5), state.singular**2, rotated.T @ rotated
    )
    components = state.axes @ direction
    components -= stop_gradient(jnp.where(real, 0, components))
    return state.axes.T @ (scaling @ components)


def full_matrix_adagrad(
    learning_rate: ScalarOrSchedule, *, eps: ScalarLike = 1e-8, span: Span | None = None
) -> Transformation:
    """Full-matrix Adagrad, w <- w - η (Σ g g' + eps I)^-½ g. It ends at GD's own interpolant.

    With `span=data_span(X)` it works in the span's n coordinates: O(n³) a step, not O(d³), and
    rounding cannot leave the span. `train` and `sweep` do that automatically; pass it in your own
    loop.

    It takes no step along a direction in which the gradients so far are only rounding, as judged in
    each feature's own units.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters.

    Reference: Duchi, Hazan and Singer (2011), Adaptive Subgradient Methods for Online Learning and
    Stochastic Optimization; Vaswani et al. (2020), Lemma 10, for where it ends.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> optimizer, g = inorm.full_matrix_adagrad(5.0), jnp.array([3.0, 4.0])
    >>> optimizer.update(g, optimizer.init(g))[0].round(4).tolist()
    [-3.0, -4.0]
    """
    return _full_matrix(learning_rate, None, eps, span)


def full_matrix_adam(
    learning_rate: ScalarOrSchedule,
    *,
    b1: ScalarLike = 0.9,
    b2: ScalarLike = 0.999,
    eps: ScalarLike = 1e-8,
    span: Span | None = None,
) -> Transformation:
    """Full-matrix Adam, w <- w - η (V + eps I)^-½ m.

    m and V are the bias-corrected moving averages of g and g g', with decays b1 and b2. `span` is
    as in `full_matrix_adagrad`.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters.

    Reference: the full-matrix form of Kingma and Ba (2014), Adam: A Method for Stochastic
    Optimization.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> optimizer, g = inorm.full_matrix_adam(5.0), jnp.array([3.0, 4.0])
    >>> [round(x, 3) for x in optimizer.update(g, optimizer.init(g))[0].tolist()]
    [-3.0, -4.0]
    """
    for name, decay in (("b1", b1), ("b2", b2)):
        value = namespace(decay).asarray(decay)
        require((value >= 0) & (value < 1), f"{name} must be at least 0 and less than 1.")
    return _full_matrix(learning_rate, (b1, b2), eps, span)
