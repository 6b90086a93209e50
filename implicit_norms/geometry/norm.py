"""The `Norm` interface."""

import abc
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import as_float, working_dtype
from implicit_norms.core.checks import is_concrete
from implicit_norms.core.flatten import Columns, cast_like, is_array_like
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import Flag, Params, ScalarLike, Updates
from implicit_norms.linalg.leaves import in_common_type, inner, scaled

if TYPE_CHECKING:
    from implicit_norms.geometry.quadratic import Preconditioner


class Norm(Node, abc.ABC):
    """The base class of norms on an array or a pytree. Subclass it for a norm of your own.

    A subclass defines `norm` and `steepest_direction`, and then works in `steepest_descent` and
    `norm_ball`. The solvers also need a Euclidean `project_to_ball`, and so does `projected` if the
    ball has corners. It is a pytree of its attributes, so it passes through `jit` as data.

    Attributes:
        static_fields: a subclass lists here its attributes that are not arrays, such as strings
            and functions. They must be hashable.
        smooth: false if the ball has corners. Otherwise `projected` looks for them itself.
        euclidean_projection: whether `project_to_ball` gives the nearest point in the Euclidean
            distance, which `accelerated_pgd` and the solvers need.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> class Box(inorm.Norm):
    ...     euclidean_projection = True
    ...     def __init__(self, widths):
    ...         self.widths = jnp.asarray(widths)
    ...     def norm(self, w):
    ...         return jnp.max(jnp.abs(w) / self.widths)
    ...     def steepest_direction(self, g):
    ...         return self.widths * jnp.sign(g)
    ...     def project_to_ball(self, w, radius=1.0):
    ...         return jnp.clip(w, -radius * self.widths, radius * self.widths)
    >>> float(Box([1.0, 2.0]).dual_norm(jnp.array([3.0, -4.0])))
    11.0
    """

    static_fields: ClassVar[tuple[str, ...]] = ()
    euclidean_projection: ClassVar[bool] = False
    columns: Columns = Columns(None)
    _static: ClassVar[tuple[str, ...]] = ("columns",)

    def __init_subclass__(cls) -> None:
        cls._static = tuple(dict.fromkeys((*cls._static, *cls.static_fields)))
        super().__init_subclass__()

    @abc.abstractmethod
    def norm(self, w: Params) -> jax.Array:
        """Returns |w|, a scalar."""

    @abc.abstractmethod
    def steepest_direction(self, g: Updates) -> Updates:
        """Returns a u with |u| <= 1 that maximises <g, u>, shaped like g. It is 0 where g is 0."""

    def dual_norm(self, g: Updates) -> jax.Array:
        """Returns the dual norm of g, a scalar: the largest <g, u> over |u| <= 1."""
        g = in_common_type(as_arrays(g))
        return inner(g, self.steepest_direction(g))

    def project_to_ball(self, w: Params, radius: ScalarLike = 1.0) -> Params:
        """Returns a nearest point to w with |w| <= radius, shaped like w.

        By default that is w scaled down, which is nearest in this norm.
        """
        w = as_arrays(w)
        wide = in_common_type(w)
        return cast_like(scaled(shrinkage(self.norm(wide), radius), wide), w)

    @property
    def smooth(self) -> bool:
        return True

    @property
    def name(self) -> str:
        """The name of this norm in results, such as `l1` in a `norm_profile`."""
        return type(self).__name__

    def quadratic_form(self) -> "Preconditioner | None":
        """Returns the preconditioner P with |w|² = w'P⁻¹w, or None if there is none."""
        return None


def is_smooth(norm: Norm, like: Params) -> Flag:
    """Whether the ball has no corners, for weights shaped like `like`. Traced if the norm is.

    A norm that does not say is probed: a gradient g is the normal at its own steepest direction,
    unless that is a corner, which many directions share.
    """
    if type(norm).smooth is not Norm.smooth:
        return norm.smooth
    with jax.ensure_compile_time_eval():
        rng, dtype = np.random.default_rng(0), working_dtype(like)
        g = jax.tree.map(lambda leaf: jnp.asarray(rng.normal(size=jnp.shape(leaf)), dtype), like)
        normal = jax.grad(norm.norm)(norm.steepest_direction(g))
        size = norm.dual_norm(g)
        miss = jax.tree.map(lambda n, g: size * jnp.nan_to_num(n) - g, normal, g)
        smooth = inner(miss, miss) < 1e-3 * inner(g, g)
    return bool(smooth) if is_concrete(smooth) else smooth


def shrinkage(length: jax.Array, radius: ScalarLike) -> jax.Array:
    """The factor that brings a length within a radius; NaN if the radius is negative."""
    radius = jnp.asarray(radius, length.dtype)
    outside = length > radius
    factor = jnp.where(outside, radius, 1) / jnp.where(outside, length, 1)
    return jnp.where(radius >= 0, factor, jnp.nan)


def as_arrays(value: Params, name: str = "The vector") -> Params:
    """Nested lists of numbers and NumPy arrays as one JAX array, and a pytree as it is."""
    plain = is_array_like(value) and not isinstance(value, jax.Array)
    return as_float(value, name) if plain else value
