"""The row space of a network's Jacobian, without storing the Jacobian.

Only a square matrix W is kept, for which W'J has nearly orthonormal rows. Then J'W W'J is nearly
the projector, and costs one forward and one reverse pass. W comes from the kernel J J', which has
lost half the digits. So each projection is repeated on what the last one left over, and those
passes, through J itself, win the digits back.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import epsilon, precise, safe_divide, safe_norm, safe_power
from implicit_norms.core.checks import require, require_count
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import Columns, gathered
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import Inputs, Params, PyTree
from implicit_norms.geometry.sets import Span
from implicit_norms.linalg.rank import warn_if_ill_conditioned
from implicit_norms.models.jacobian import Jacobian
from implicit_norms.models.network import ApplyFn, Model, as_inputs, map_blocks, trainable_part

_KERNEL_COLUMNS_AT_ONCE = 32
_PROBES = 4


@jit
@precise
def _whiten(J: Jacobian) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns W such that W'J has nearly orthonormal or zero rows, the number of the first, and
    whether a real direction may be missing from them.

    The kernel J J' squares the condition number, so its small eigenvalues are only rounding.
    A second pass measures those directions again through J itself, after scaling them up.
    """
    rows, width = J.shape[0], J.width
    kernel = map_blocks(jax.vmap(lambda i: J.times(J.row(i))), jnp.arange(rows), width)
    eps = epsilon(kernel)
    scale = safe_power(jnp.diag(kernel), -0.5)[:, None]
    values, vectors = jnp.linalg.eigh(scale * kernel * scale.T)
    floor = jnp.maximum(eps * values[-1], -values[0])
    # Right for the large eigenvalues. The doubtful ones are only brought to a size that shows.
    first = scale * vectors * safe_power(jnp.maximum(values, floor), -0.5)[None]
    spectrum = values
    doubtful = jnp.sum(values <= floor * eps**-0.5)

    def measure(block: jax.Array, gram: jax.Array) -> jax.Array:
        start = jnp.minimum(block * width, rows - width)
        directions = jax.lax.dynamic_slice_in_dim(first.T, start, width)
        exact = jax.vmap(lambda u: J.times(J.transposed(u)))(directions) @ first
        return jax.lax.dynamic_update_slice_in_dim(gram, exact, start, 0)

    blocks = (doubtful + width - 1) // width
    gram = jax.lax.fori_loop(0, blocks, measure, jnp.eye(rows, dtype=kernel.dtype))
    # The doubtful directions come first, so the upper triangle holds all that was measured.
    values, vectors = jnp.linalg.eigh(jnp.triu(gram) + jnp.triu(gram, 1).T)
    kept = values > 10 * eps**0.5
    whitening = first @ (vectors * jnp.where(kept, safe_power(values, -0.5), 0)[None])
    rank = jnp.sum(kept)
    # A spectrum that falls through the kernel's rounding has no gap at which to end.
    blurred = spectrum[rows - rank] < 4 * floor
    condition = jnp.sqrt(spectrum[-1] / spectrum[rows - rank])
    lost = jax.lax.cond(
        (rank > 0) & (rank < min(J.shape)),
        lambda: blurred | _loses_a_column(J, whitening, scale[:, 0], 16 * eps * condition),
        lambda: jnp.bool_(False),
    )
    return jnp.where(jnp.isfinite(kernel).all(), whitening, jnp.nan), rank, lost


def _loses_a_column(
    J: Jacobian, whitening: jax.Array, scale: jax.Array, tolerance: jax.Array
) -> jax.Array:
    """Whether projecting moves some entry of random mixtures of J's rows, relative to its size.

    A mixture lies in the span, so it should stay. If it moves, a real direction was dropped.
    """

    def probe(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        mixture = J.transposed(scale * weights)
        return mixture, mixture - _project(J, whitening, mixture, 3)

    weights = jax.random.normal(jax.random.key(0), (_PROBES, len(scale)), scale.dtype)
    mixtures, errors = jax.lax.map(probe, weights)
    sizes, moved = safe_norm(mixtures, axis=0), safe_norm(errors, axis=0)
    overall = safe_norm(moved) > tolerance * safe_norm(sizes)
    return overall | jnp.any(moved > jnp.maximum(100 * tolerance, 0.1) * sizes)


@jit(static_argnums=3)
@precise
def _project(J: Jacobian, whitening: jax.Array, vector: jax.Array, passes: int) -> jax.Array:
    """The part of a flat vector in J's rows. Each pass adds what the earlier ones missed."""

    def refine(_: jax.Array, inside: jax.Array) -> jax.Array:
        return inside + J.transposed(whitening @ (J.times(vector - inside) @ whitening))

    return jax.lax.fori_loop(0, passes, refine, jnp.zeros_like(vector))


class JacobianSpan(Span):
    """What `jacobian_span` returns: a `Span` that also reports its `residual`."""

    _static: ClassVar[tuple[str, ...]] = ("columns", "_passes")

    def __init__(self, J: Jacobian, origin: Params, refinements: int) -> None:
        self.columns, self._passes = Columns.of_tree(origin), 1 + refinements
        self._set_origin(origin)
        self._jacobian = J
        # Refinement converges to the exact projection whatever W is, and so do its derivatives.
        self._whitening, self.rank, self.lacks_directions = _whiten(jax.lax.stop_gradient(J))
        require(jnp.isfinite(self._whitening), "The model's Jacobian has NaN or infinite values.")
        condition = jnp.where(self.lacks_directions, jnp.inf, 1).astype(J.dtype)
        warn_if_ill_conditioned(condition, "The rows of the Jacobian J, computed through J J',")

    def project_displacement(self, displacement: jax.Array) -> jax.Array:
        J = self._jacobian

        def column(vector: jax.Array) -> jax.Array:
            return _project(J, self._whitening, vector.astype(J.dtype), self._passes)

        return jax.vmap(column, 1, 1)(displacement).astype(displacement.dtype)

    def coordinates(self, vector: jax.Array) -> jax.Array:
        """W'J v for a flat v: its coordinates in a nearly orthonormal basis of the span."""
        return self._jacobian.times(vector) @ self._whitening

    def combination(self, coordinates: jax.Array) -> jax.Array:
        """The flat vector J'W c."""
        return self._jacobian.transposed(self._whitening @ coordinates)

    def residual(self, w: Params) -> jax.Array:
        """Measures how far projecting w moves the linearised model's predictions.

        It is zero for an exact projection. If it is large, raise `refinements` or use float64.

        Returns:
            The scalar |J (project(w) - w)| / |J (w - origin)|.
        """
        displacement, _ = self.displacement_of(w)
        error = self.project_displacement(displacement) - displacement
        times = jax.vmap(self._jacobian.times, 1)
        return safe_divide(safe_norm(times(error)), safe_norm(times(displacement)))


def jacobian_span(
    apply_fn: ApplyFn,
    params: Params,
    x: Inputs,
    *,
    trainable: PyTree = None,
    refinements: int = 2,
    batch_size: int | None = None,
) -> JacobianSpan:
    """The set that gradient descent on a linearised network stays in, to project onto.

    It is θ0 + span(J'), for the Jacobian J of the model at θ0 = `params` on the inputs x.

    `.project(θ)` is θ0 + J'(J J')⁺ J (θ - θ0), as with
    `data_span(ntk.empirical_features(apply_fn, params, x), origin=params)`. This form multiplies
    by J through jvp and vjp, and stores only a square matrix of side examples * outputs.
    Projection keeps the predictions of the linearised model, not those of the model itself.
    `.residual(θ)` measures how well. In float32, directions whose singular value is below
    about 2e-5 of the largest count as outside the span, with a `PrecisionWarning`.

    If the features fit in memory, `data_span` is more accurate. This one works wherever a span
    does, except as `span=` of Newton and the full-matrix methods.

    Args:
        apply_fn, params, x, trainable: as in `ntk.empirical_features`. `params` is copied, and
            the projection leaves frozen leaves alone.
        refinements: passes of iterative refinement. Each costs one jvp and one vjp over x.
        batch_size: examples in one jvp or vjp. By default, about 128 MB of activations.

    Returns:
        A `JacobianSpan`, which is a `Span` with `.project`, `.rank` and `.residual`.

    Reference: Vaswani et al. (2020), Proposition 1, with J in place of X.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> span = inorm.jacobian_span(lambda w, x: jnp.tanh(x @ w), jnp.zeros(2), jnp.ones((3, 2)))
    >>> w = jnp.array([2.0, 0.0])
    >>> int(span.rank), span.project(w).round(4).tolist(), bool(span.residual(w) < 1e-5)
    (1, [1.0, 1.0], True)
    """
    refinements = require_count(refinements, "refinements")
    # Copies, since a training step may donate the buffers of `params`.
    model, x = jax.tree.map(
        jnp.array, (Model(apply_fn, gathered(params), trainable), as_inputs(gathered(x)))
    )
    J = Jacobian(model, x, batch_size, width=_KERNEL_COLUMNS_AT_ONCE)
    rows = J.shape[0]
    require_memory(
        8 * rows**2 * J.dtype.itemsize,
        f"Factorising the {rows:,} x {rows:,} kernel",
        "Build the span from fewer examples or outputs.",
    )
    return JacobianSpan(J, trainable_part(params, trainable), refinements)
