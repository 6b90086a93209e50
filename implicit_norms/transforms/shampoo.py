"""Shampoo and SOAP, which precondition each weight matrix from both sides.

Both keep the running means L of G G' and R of G'G; `factors` holds that part. Shampoo multiplies
the momentum by their inverse fourth roots. SOAP runs Adam in their eigenvectors. Without averaging,
either turns G = U S V' into U V', the steepest direction in the spectral norm.

The factors are singular at first, and for ever if the gradients stay in a subspace. That needs
care, since both methods make small things large:

- Shampoo takes pseudo-inverses.
- The eigenvectors of a null space are arbitrary, so rounding chooses them. SOAP therefore gives all
  of them one second moment, their mean. The step is then the same for any choice, turns with a
  rotation of either side, and stays in the span of the gradients.
- An entry that would be zero in exact eigenvectors is rounding in computed ones, and Adam would
  make a full step of it. SOAP gives it none: see `_rounding`.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from implicit_norms.core.arrays import epsilon, safe_divide, safe_norm, safe_power
from implicit_norms.core.checks import require_choice
from implicit_norms.core.compiler import jit
from implicit_norms.core.types import PyTree, ScalarLike, ScalarOrSchedule
from implicit_norms.linalg.eigen import first_tangent_only, in_eigenbasis
from implicit_norms.linalg.rank import eigen_floor, gradient_floor
from implicit_norms.transforms.base import Transformation
from implicit_norms.transforms.factors import (
    Layer,
    Method,
    Moments,
    Weights,
    adam_step,
    blend,
    descend,
    scale_by_factors,
    spectrum,
)

GRAFTS = ("adam", "sgd")


class ShampooLayer(NamedTuple):
    """The momentum, each factor's inverse root in units of `Layer.size`, and a grafted Adam's."""

    mean: Array
    roots: tuple[Array, ...]
    rms: Array | None


@jit
def _inverse_root(factor: Array, eps: Array) -> Array:
    """(√factor + eps) ** -1/2 on the factor's range, and zero on its null space."""

    def root(values: Array, eps: Array = eps) -> Array:
        return jnp.where(values > 0, safe_power(safe_power(values, 0.5) + eps, -0.5), 0)

    if factor.ndim == 1:
        return root(factor)
    values, vectors = spectrum(factor)
    fixed = stop_gradient(eps)
    moved = in_eigenbasis(lambda x: root(x, fixed), values, vectors.T @ factor @ vectors)
    value = (vectors * root(values)[None, :]) @ vectors.T
    return value + first_tangent_only(vectors @ moved @ vectors.T)


@dataclasses.dataclass(frozen=True)
class _Shampoo(Method):
    graft: str | None

    def start(self, zeros: Array, factors: tuple[Array, ...]) -> ShampooLayer:
        return ShampooLayer(zeros, factors, zeros if self.graft == "adam" else None)

    def refresh(self, layer: Layer, eps: Array) -> ShampooLayer:
        eps = safe_divide(eps, layer.size)
        return layer.own._replace(roots=tuple(_inverse_root(f, eps) for f in layer.factors))

    def step(
        self, gradient: Array, layer: Layer, weights: Weights, eps: Array
    ) -> tuple[Array, ShampooLayer]:
        mean, (left, right), rms = layer.own
        if self.graft == "adam":
            grafted, (mean, rms) = adam_step(gradient, Moments(mean, rms), weights, eps)
        else:
            grafted = mean = blend(mean, gradient, weights.first)
        # The size is this step's, so stale roots cannot blow up a gradient that has since grown.
        direction = safe_divide(mean, layer.size)
        direction = left @ direction if left.ndim == 2 else left[:, None] * direction
        direction = direction @ right if right.ndim == 2 else direction * right[None, :]
        if self.graft is not None:
            direction = safe_divide(direction, safe_norm(direction)) * safe_norm(grafted)
        return direction, ShampooLayer(mean, (left, right), rms)


class Basis(NamedTuple):
    """A factor's eigenvectors, as columns, and a 1 for each that lies in its null space."""

    vectors: Array
    null: Array


class SoapLayer(NamedTuple):
    """Adam's moments in the bases, the second in units of `Layer.size`². A long side has none."""

    mean: Array
    squares: Array
    bases: tuple[Basis | None, ...]


@jit
def _basis(factor: Array) -> Basis:
    """The derivative turns each vector towards those of other eigenvalues, and not among ties."""
    values, vectors = spectrum(factor)
    gaps = values[None, :] - values[:, None]
    inverse_gaps = safe_divide(1, jnp.where(jnp.abs(gaps) > eigen_floor(values[-1]), gaps, 0))
    turn = vectors @ (inverse_gaps * (vectors.T @ factor @ vectors))
    return Basis(vectors + first_tangent_only(turn), (values == 0).astype(factor.dtype))


def _into(bases: tuple[Basis | None, ...], matrix: Array) -> Array:
    left, right = bases
    matrix = matrix if left is None else left.vectors.T @ matrix
    return matrix if right is None else matrix @ right.vectors


def _out_of(bases: tuple[Basis | None, ...], matrix: Array) -> Array:
    left, right = bases
    matrix = matrix if left is None else left.vectors @ matrix
    return matrix if right is None else matrix @ right.vectors.T


@jit
def _pooled(bases: tuple[Basis | None, ...], squares: Array) -> Array:
    """`squares`, with their mean in place of the rows, and the columns, of a null space."""
    for axis, basis in enumerate(bases):
        if basis is not None:
            mean = jnp.tensordot(basis.null, squares, (0, axis)) / jnp.maximum(basis.null.sum(), 1)
            is_null = jnp.expand_dims(basis.null > 0, 1 - axis)
            squares = jnp.where(is_null, jnp.expand_dims(mean, axis), squares)
    return squares


@jit
def _rounding(squares: Array) -> Array:
    """The size up to which each of the gradient's mean squares, in the bases, is rounding.

    An eigenvector errs by eps times the largest eigenvalue over the gap to the next. So it leaks
    most if its own eigenvalue is small, or is close to another. The largest entries of a row and a
    column stand for their eigenvalues. Where the squares are a product of a row's and a column's
    scale, as SOAP supposes, the three bounds cut at about the same size.
    """
    rows, columns = jnp.max(squares, 1, keepdims=True), jnp.max(squares, 0, keepdims=True)
    largest = jnp.max(rows)
    of_the_gradient = gradient_floor(jnp.sqrt(largest)) ** 2
    leak = (2 * eigen_floor(largest)) ** 2
    from_small = jnp.minimum(safe_divide(leak, rows), safe_divide(leak, columns))
    from_close = (epsilon(squares) ** (2 / 3) * jnp.sqrt(rows)) * jnp.sqrt(columns)
    return jnp.maximum(jnp.maximum(from_small, from_close), of_the_gradient)


class _Soap(Method):
    def start(self, zeros: Array, factors: tuple[Array, ...]) -> SoapLayer:
        bases = (Basis(f, jnp.ones(len(f), f.dtype)) if f.ndim == 2 else None for f in factors)
        return SoapLayer(zeros, zeros, tuple(bases))

    def refresh(self, layer: Layer, eps: Array) -> SoapLayer:
        """The momentum is turned. Each second moment stays with its rank among the eigenvalues."""
        mean, squares, old = layer.own
        bases = tuple(_basis(factor) if factor.ndim == 2 else None for factor in layer.factors)
        return SoapLayer(_into(bases, _out_of(old, mean)), squares, bases)

    def step(
        self, gradient: Array, layer: Layer, weights: Weights, eps: Array
    ) -> tuple[Array, SoapLayer]:
        mean, squares, bases = layer.own
        turned = _into(bases, gradient)
        mean = blend(mean, turned, weights.first)
        squares = layer.kept * squares + weights.second * safe_divide(turned, layer.size) ** 2
        squares = _pooled(bases, squares)
        is_rounding = (squares == 0) | (squares <= _rounding(stop_gradient(squares)))
        rms = layer.size * jnp.sqrt(jnp.where(is_rounding, 1, squares))
        direction = jnp.where(is_rounding, 0, safe_divide(mean, rms + eps))
        return _out_of(bases, direction), SoapLayer(mean, squares, bases)


def scale_by_shampoo(
    *,
    b1: ScalarLike = 0.9,
    b2: ScalarLike = 0.95,
    eps: ScalarLike = 1e-8,
    refresh: int | Array = 10,
    graft: str | None = None,
    max_size: int | None = None,
    layout: str = "jax",
) -> Transformation:
    """Returns the transformation G -> L^-¼ M R^-¼ of `shampoo`, which describes the arguments.

    Its updates are shaped like the gradients, and have their sign, as `optax.scale_by_adam`'s do.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> scaling, G = inorm.scale_by_shampoo(), jnp.array([[3.0], [4.0]])
    >>> (5 * scaling.update(G, scaling.init(G))[0]).round().tolist()
    [[3.0], [4.0]]
    """
    if graft is not None:
        require_choice(graft, GRAFTS, "graft")
    return scale_by_factors(
        _Shampoo(graft), b1=b1, b2=b2, eps=eps, refresh=refresh, max_size=max_size, layout=layout
    )


def shampoo(
    learning_rate: ScalarOrSchedule,
    *,
    b1: ScalarLike = 0.9,
    b2: ScalarLike = 0.95,
    eps: ScalarLike = 1e-8,
    refresh: int | Array = 10,
    graft: str | None = None,
    weight_decay: ScalarLike = 0.0,
    mask: PyTree = None,
    max_size: int | None = None,
    layout: str = "jax",
) -> Transformation:
    """Shampoo: W <- W - η (L^-¼ M R^-¼ + weight_decay W) for each weight matrix.

    For the gradient G of shape (inputs, outputs), M, L and R are the running means of G, G G' and
    G'G, corrected for their start as Adam's are. The roots are pseudo-inverses. With b1 = b2 = 0
    and `refresh=1`, G = U S V' gives the direction U V'. Vectors and scalars take Adam's step.

    Until the next refresh, a direction whose gradient suddenly grows can take steps a hundred times
    too long, which grafting prevents; and one that had no gradient takes none. With `eps=0`,
    gradients of 1e-30 and 1e30 give the same steps. In float32, a singular value below about 0.001
    times the largest counts as zero in a factor. The rounding of a bfloat16 gradient is above that,
    and is taken as real. Under `optax.inject_hyperparams`, name a `max_size` that you set, and a
    `mask` that is a function, in `static_args`.

    Args:
        learning_rate: η, a scalar or a schedule.
        b1, b2: the decay of M, and of L and R.
        eps: each root is (√L + eps)^-½, so eps has the gradient's units, like Adam's. It may be 0.
        refresh: the roots are computed at every `refresh`-th step from 0, and at steps 1, 2, 4, ...
            below `refresh`. In between they are only rescaled, to follow the factors' trace.
        graft: `adam` gives each matrix's direction the length of Adam's, so that Adam's step sizes
            carry over. `sgd` gives it the length of M.
        weight_decay, mask: as in `optax.adamw`. With decay, `update` needs the parameters.
        max_size: a longer side keeps only its factor's diagonal, and a matrix with two such sides
            takes Adam's step. None is 1024.
        layout: how a leaf is a matrix: `jax` for (..., inputs, outputs), or `torch` for
            (outputs, inputs, ...). Flax's attention and Equinox's layers are known under either.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters. Its state is in float32
        or better.

    Reference: Gupta, Koren and Singer (2018), Shampoo: Preconditioned Stochastic Tensor
    Optimization.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> optimizer, G = inorm.shampoo(5.0), jnp.array([[3.0, 4.0], [8.0, -6.0]])
    >>> optimizer.update(G, optimizer.init(G))[0].round().tolist()
    [[-3.0, -4.0], [-4.0, 3.0]]
    """
    scaling = scale_by_shampoo(
        b1=b1, b2=b2, eps=eps, refresh=refresh, graft=graft, max_size=max_size, layout=layout
    )
    return descend(scaling, learning_rate, weight_decay, mask)


def scale_by_soap(
    *,
    b1: ScalarLike = 0.95,
    b2: ScalarLike = 0.95,
    eps: ScalarLike = 1e-8,
    refresh: int | Array = 30,
    max_size: int | None = None,
    layout: str = "jax",
) -> Transformation:
    """Returns the transformation G -> A adam(A'G B) B' of `soap`, which describes the arguments.

    Its updates are shaped like the gradients, and have their sign, as `optax.scale_by_adam`'s do.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> scaling, G = inorm.scale_by_soap(), jnp.array([[3.0], [4.0]])
    >>> (5 * scaling.update(G, scaling.init(G))[0]).round().tolist()
    [[3.0], [4.0]]
    """
    return scale_by_factors(
        _Soap(), b1=b1, b2=b2, eps=eps, refresh=refresh, max_size=max_size, layout=layout
    )


def soap(
    learning_rate: ScalarOrSchedule,
    *,
    b1: ScalarLike = 0.95,
    b2: ScalarLike = 0.95,
    eps: ScalarLike = 1e-8,
    refresh: int | Array = 30,
    weight_decay: ScalarLike = 0.0,
    mask: PyTree = None,
    max_size: int | None = None,
    layout: str = "jax",
) -> Transformation:
    """SOAP: W <- W - η (A adam(A'G B) B' + weight_decay W) for each weight matrix.

    For the gradient G of shape (inputs, outputs), A and B are the eigenvectors of the running means
    of G G' and G'G, this step's included. A null space has no eigenvectors of its own, so its
    directions share one second moment. Vectors and scalars take Adam's step.

    The published SOAP leaves a null space's basis to rounding, and so leaves the span of the data
    between refreshes. This one turns with a rotation of either side, as `shampoo` does, and a
    linear regression of several outputs from zero ends at the fit of least Frobenius norm. In
    float32, up to about 1% of it lies outside the span after 2000 steps. Where nonzero eigenvalues
    are tied, rounding still chooses the basis, and the step has no derivative. Precision is as in
    `shampoo`.

    Args:
        learning_rate: η, a scalar or a schedule. Start from one that suits Adam.
        b1, b2, eps: Adam's. b2 is also the decay of the means of G G' and G'G. eps may be 0.
        refresh: A and B are computed at every `refresh`-th step from 0, and at steps 1, 2, 4, ...
            below `refresh`. Adam's moments adapt in between, so it can be longer than Shampoo's.
        weight_decay, mask: as in `optax.adamw`. With decay, `update` needs the parameters.
        max_size: a longer side is not rotated. None is 1024.
        layout: as in `shampoo`.

    Returns:
        An Optax optimizer, whose updates are shaped like the parameters. Its state is in float32
        or better.

    Reference: Vyas et al. (2024), SOAP: Improving and Stabilizing Shampoo using Adam.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> optimizer, G = inorm.soap(5.0), jnp.array([[3.0, 4.0], [8.0, -6.0]])
    >>> optimizer.update(G, optimizer.init(G))[0].round().tolist()
    [[-3.0, -4.0], [-4.0, 3.0]]
    """
    scaling = scale_by_soap(
        b1=b1, b2=b2, eps=eps, refresh=refresh, max_size=max_size, layout=layout
    )
    return descend(scaling, learning_rate, weight_decay, mask)
