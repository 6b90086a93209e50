"""The `Norm` interface, and `Preconditioner`, the norm that is quadratic.

Each asks little of a subclass, and derives the rest. A `Norm` needs its value and its steepest
direction, from which the dual norm follows. A `Preconditioner` needs only its product with a
matrix, from which Krylov methods give its inverse and roots. A form that knows better overrides
those.

Later layers ask a norm what it allows, and do not test its class. `quadratic_form` opens the closed
forms, `solver_name` chooses among the iterative solvers, and `smooth` and `euclidean_projection`
say how descent can be kept in its ball.
"""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.arrays import epsilon, precise, safe_power, working_dtype
from implicit_norms.core.checks import is_concrete, require, require_count
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import Columns, as_arrays, cast_like
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import DType, Flag, Params, ScalarLike
from implicit_norms.linalg.iterative import krylov_power, warn_if_hidden
from implicit_norms.linalg.leaves import (
    cancelling_scale,
    direction_of,
    in_common_type,
    inner,
    scaled,
)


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
    # "entries" or "singular_values", if it is a symmetric function of those alone, to which zeros
    # add nothing. Solvers then take shortcuts, such as padding a problem to a shared shape.
    depends_on: ClassVar[str | None] = None
    columns: Columns = Columns(None)
    _static: ClassVar[tuple[str, ...]] = ("columns",)

    def __init_subclass__(cls) -> None:
        cls._static = tuple(dict.fromkeys((*cls._static, *cls.static_fields)))
        super().__init_subclass__()

    @abc.abstractmethod
    def norm(self, w: Params) -> jax.Array:
        """Returns |w|, a scalar."""

    @abc.abstractmethod
    def steepest_direction(self, g: Params) -> Params:
        """Returns a u with |u| <= 1 that maximises <g, u>, shaped like g. It is 0 where g is 0."""

    def dual_norm(self, g: Params) -> jax.Array:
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

    def solver_name(self) -> str:
        """Returns the name of the method that minimises this norm, unless it is quadratic.

        By default that is "splitting", which needs nothing but a Euclidean `project_to_ball`.
        """
        if not self.euclidean_projection:
            raise ValueError(
                f"No solver handles the {self.name} norm. It needs a project_to_ball that gives "
                "the nearest point in the Euclidean distance, and euclidean_projection = True."
            )
        return "splitting"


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


Operator = Callable[[jax.Array], jax.Array]

OWNER = "The preconditioner"
_DEFAULT_ITERATIONS = 300


class Factor(NamedTuple):
    """What `Preconditioner.factor` returns: a matrix L with L L' = P, as two functions.

    Attributes:
        times: maps a (d, k) matrix M to L M.
        transposed: maps it to L'M.
    """

    times: Operator
    transposed: Operator


class Preconditioner(Norm):
    """The base class of preconditioners: symmetric positive semi-definite matrices P.

    P multiplies the gradient in each step. It also defines the norm |w|² = w'P⁻¹w that those steps
    keep small, so it is a `Norm` too.

    It acts on a vector or pytree of d entries, or on each column of a (d, k) matrix. Where P is
    singular, inverses are pseudo-inverses. Every form is a pytree.

    A subclass calls `super().__init__(size)` and defines `matmul`. Its inverse and roots then
    come from conjugate gradients and Lanczos, unless it defines `power` as well.

    Args:
        size: d, or None if it fits any size.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> float(inorm.as_preconditioner([4.0, 1.0]).norm([6.0, 4.0]))
    5.0
    >>> class Coupled(inorm.Preconditioner):
    ...     def matmul(self, matrix):
    ...         return matrix + jnp.sum(matrix, axis=0, keepdims=True)
    >>> Coupled(size=3).solve([4.0, 4.0, 4.0]).round(4).tolist()
    [1.0, 1.0, 1.0]
    """

    def __init__(self, size: int | None = None) -> None:
        self.columns = Columns(None if size is None else require_count(size, "size", 1))

    @abc.abstractmethod
    def matmul(self, matrix: jax.Array) -> jax.Array:
        """Returns P times a (d, k) matrix, with that matrix's shape and type."""

    def power(self, exponent: ScalarLike) -> "Preconditioner":
        """Returns the symmetric power P ** exponent, as a preconditioner as compact as this one."""
        return KrylovPower(self, exponent, _DEFAULT_ITERATIONS, 0.0)

    def factor(self) -> Factor | None:
        """Returns a `Factor` of P, or None if there is no cheap one.

        Solvers that have a factor lose half as many digits to P's conditioning.
        """
        return None

    def diagonal_estimate(self, dtype: DType) -> jax.Array:
        """Returns P's diagonal, shape (d,), or ones if it is unknown. Solvers scale by it."""
        return jnp.ones(self.size or 1, dtype)

    @property
    def size(self) -> int | None:
        """d, or None for a multiple of the identity, which fits any size."""
        return self.columns.size

    @precise
    def apply(self, v: Params) -> Params:
        """Returns P v, shaped like v."""
        v = as_arrays(v)
        matrix, restore = self.columns.matrix(v, OWNER)
        return cast_like(restore(self.matmul(matrix)), v)

    @precise
    def solve(self, v: Params) -> Params:
        """Returns P⁻¹ v, shaped like v. For many solves, keep `inverse()` and apply that."""
        return self.inverse().apply(v)

    def sqrt(self) -> "Preconditioner":
        """Returns the symmetric root S, with S S = P, as a preconditioner."""
        return self.power(0.5)

    def inverse(self) -> "Preconditioner":
        """Returns P⁻¹, as a preconditioner."""
        return self.power(-1.0)

    @precise
    def to_dense(self, size: int | None = None) -> jax.Array:
        """Returns P as a (d, d) array. `size` is needed only for a multiple of the identity."""
        size = self.size or size
        if size is None:
            raise ValueError("A scalar preconditioner has no size: call to_dense(size).")
        return self.matmul(jnp.eye(size, dtype=working_dtype(self)))

    @precise
    def norm(self, w: Params) -> jax.Array:
        """Returns the scalar sqrt(w'P⁻¹w), summed over a matrix's outputs.

        Its derivative at 0 is 0.
        """
        return self.inverse().dual_norm(w)

    def dual_norm(self, g: Params) -> jax.Array:
        """Returns the scalar sqrt(g'Pg)."""
        g = in_common_type(self.columns.without_frozen(as_arrays(g)))
        largest = cancelling_scale(g)
        unit = jax.tree.map(lambda leaf: leaf / jnp.where(largest > 0, largest, 1), g)
        return largest * safe_power(inner(unit, self.apply(unit)), 0.5)

    def steepest_direction(self, g: Params) -> Params:
        """Returns P g / sqrt(g'Pg), shaped like g."""
        g = as_arrays(g)
        unit = direction_of(in_common_type(g))
        image = self.apply(unit)
        return cast_like(scaled(safe_power(inner(unit, image), -0.5), image), g)

    def project_to_ball(self, w: Params, radius: ScalarLike = 1.0) -> Params:
        """Returns w scaled down until w'P⁻¹w <= radius²: the nearest such point in this norm."""
        w = as_arrays(w)
        leaves, restore = self.columns.select(w, OWNER)
        factor = shrinkage(self.norm(w), radius)
        return cast_like(restore(scaled(factor, in_common_type(leaves))), w)

    @property
    def smooth(self) -> bool:
        return True

    def quadratic_form(self) -> "Preconditioner":
        return self


class KrylovPower(Preconditioner):
    """A power of a preconditioner, from at most `iterations` of its products.

    `rounding` is the eps of those products, if it may be coarser than that of their input.

    An exponent of -1 is stored as None, so that it is structure, and selects conjugate gradients.
    """

    static_fields = ("iterations", "rounding")

    def __init__(
        self, base: Preconditioner, exponent: ScalarLike, iterations: int, rounding: float
    ) -> None:
        self.base, self.columns = base, base.columns
        self.iterations, self.rounding = iterations, rounding
        self.exponent = None if is_concrete(exponent) and exponent == -1 else exponent

    def power(self, exponent: ScalarLike) -> Preconditioner:
        combined = exponent * (-1 if self.exponent is None else self.exponent)
        return self.base if is_concrete(combined) and combined == 1 else self.base.power(combined)

    def matmul(self, matrix: jax.Array) -> jax.Array:
        result, hidden = _krylov_apply(self, matrix)
        require(
            ~jnp.isnan(result),
            f"The matrix-free preconditioner did not converge in {self.iterations} "
            "products. Raise max_iterations, damp it, or check that it is positive definite.",
        )
        warn_if_hidden(hidden, "the matrix-free preconditioner")
        return result


@jit
@precise
def _krylov_apply(power: KrylovPower, matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The power times each column, NaN if it has not converged; and whether rounding hid a part."""
    tolerance = 3 * max(epsilon(matrix), power.rounding) ** 0.5

    def product(vector: jax.Array) -> jax.Array:
        return power.base.matmul(vector[:, None])[:, 0].astype(vector.dtype)

    def column(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
        return krylov_power(product, vector, power.exponent, power.iterations, tolerance)

    results, hidden = jax.lax.map(column, matrix.T)
    return results.T, hidden
