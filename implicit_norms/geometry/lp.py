"""The ℓp norms of a pytree's entries, and the Schatten norms: those of its singular values.

Every power is taken of entries that were first divided by the largest, so nothing overflows for a
large p, and a vanishing gradient keeps its direction. The ends, p = 1 and inf, have corners and
formulas of their own, which is why p is structure. A traced p has a class of its own, without them.

A Schatten norm holds an `LpNorm`, applies each of its methods to the singular values, and keeps the
singular vectors.
"""

import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, safe_divide, safe_power, working_dtype
from implicit_norms.core.checks import is_in_own_program, require_choice
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import as_arrays, cast_like, gathered, ravel, sharded_like
from implicit_norms.core.layouts import LAYOUTS, Layout, matrix_views
from implicit_norms.core.types import Params, PyTree, ScalarLike
from implicit_norms.geometry.norm import Norm, Preconditioner, shrinkage
from implicit_norms.geometry.preconditioners import Scalar
from implicit_norms.linalg.eigen import SingularMap, map_singular_values
from implicit_norms.linalg.iterative import increasing_root
from implicit_norms.linalg.leaves import in_common_type, largest_entry, scaled, total
from implicit_norms.linalg.rank import gradient_floor, singular_values

# Outside this range Newton's method stalls, as the powers of most entries fall below rounding.
_NEWTON_EXPONENTS = (1.01, 50.0)
_NAMES = {1: "nuclear", 2: "frobenius", math.inf: "spectral"}
_NEEDS_A_NUMBER = "Balls and solvers need the p of lp_norm as a number. Only descent can trace it."


def as_exponent(p: float) -> float:
    """A checked p. It decides which formulas run, so it cannot be traced."""
    if isinstance(p, str | bool) or np.ndim(p) or not float(p) >= 1:
        raise ValueError(f"p must be a number from 1 to math.inf, not {p!r}.")
    return float(p)


def is_traced_exponent(p: ScalarLike) -> bool:
    """Not in a sweep, which passes numbers once tracing fails, so that the ends work too."""
    return isinstance(p, jax.core.Tracer) and not p.shape and not is_in_own_program()


def between_ends(p: ScalarLike) -> Array:
    """A traced p, or NaN unless 1 < p < inf. It is a product, so that derivatives are NaN too."""
    return p * jnp.where((p > 1) & (p < math.inf), 1, jnp.nan)


def conjugate_exponent(p: float) -> float:
    """The q with 1/p + 1/q = 1."""
    return math.inf if p == 1 else 1.0 if p == math.inf else p / (p - 1)


def signed_power(x: Array, exponent: ScalarLike) -> Array:
    """sign(x) |x| ** exponent."""
    if isinstance(exponent, float) and exponent == 1:
        return x  # whose slope at 0 the general form would lose
    power = jnp.sign(x) * safe_power(jnp.abs(x), exponent)
    if isinstance(exponent, Array):
        return jnp.where((x == 0) & (exponent == 1), x, power)
    return power


def _over_largest(tree: PyTree) -> tuple[PyTree, Array]:
    largest = lax.stop_gradient(largest_entry(tree))
    return jax.tree.map(lambda leaf: safe_divide(leaf, largest), tree), largest


def lp_length(tree: PyTree, p: float) -> Array:
    """The ℓp norm of real arrays of one type, free of overflow and underflow."""
    if p == math.inf:
        return largest_entry(tree)
    if p == 1:
        return total(jax.tree.map(lambda leaf: jnp.sign(leaf) * leaf, tree))
    return _smooth_length(tree, p)


def _smooth_length(tree: PyTree, p: ScalarLike) -> Array:
    unit, largest = _over_largest(tree)
    powers = jax.tree.map(lambda leaf: safe_power(jnp.abs(leaf), p), unit)
    return largest * safe_power(total(powers), 1 / p)


class LpNorm(Norm):
    """What `lp_norm` returns."""

    static_fields = ("p",)
    euclidean_projection = True
    depends_on = "entries"

    def __init__(self, p: float) -> None:
        self.p = as_exponent(p)

    def __repr__(self) -> str:
        return f"lp_norm({self.p:g})"

    @property
    def name(self) -> str:
        return f"l{self.p:g}"

    @property
    def smooth(self) -> bool:
        return 1 < self.p < math.inf

    def quadratic_form(self) -> Preconditioner | None:
        return Scalar(1.0) if self.p == 2 else None

    def solver_name(self) -> str:
        low, high = _NEWTON_EXPONENTS
        if self.smooth and not low <= self.p <= high:
            raise ValueError(
                f"The solvers handle lp_norm(p) for p = 1, p = inf and {low} <= p <= {high:g}, not "
                f"p = {self.p}. Use lp_norm({1 if self.p < 2 else 'math.inf'}), which is close."
            )
        return "newton" if self.smooth else "linear_program"

    def norm(self, w: Params) -> Array:
        return lp_length(in_common_type(as_arrays(w)), self.p)

    def dual_norm(self, g: Params) -> Array:
        return lp_length(in_common_type(as_arrays(g)), conjugate_exponent(self.p))

    def steepest_direction(self, g: Params) -> Params:
        g = as_arrays(g)
        wide = in_common_type(g)
        if self.p == math.inf:
            return cast_like(jax.tree.map(jnp.sign, wide), g)
        if self.p == 1:  # entries that tie for the largest share the step
            largest = largest_entry(wide)
            u = jax.tree.map(lambda x: jnp.where(jnp.abs(x) < largest, 0, jnp.sign(x)), wide)
        else:
            u = jax.tree.map(lambda x: signed_power(x, 1 / (self.p - 1)), _over_largest(wide)[0])
        return cast_like(scaled(safe_divide(1, lp_length(u, self.p)), u), g)

    def project_to_ball(self, w: Params, radius: ScalarLike = 1.0) -> Params:
        """The nearest point in the Euclidean distance."""
        w = as_arrays(w)
        wide = in_common_type(w)
        length = lp_length(wide, self.p)
        radius = jnp.asarray(radius, length.dtype)
        # Two balls have a closed form: ℓ2 scales, and ℓ∞ clips.
        if self.p == 2:
            return cast_like(scaled(shrinkage(length, radius), wide), w)
        if self.p == math.inf:
            clipped = optax.projections.projection_linf_ball(wide, radius)
            return cast_like(scaled(jnp.where(radius >= 0, 1, jnp.nan), clipped), w)
        return cast_like(_project(wide, length, radius, self.p), w)


class TracedLpNorm(Norm):
    """What `lp_norm` returns for a traced p, in which it has derivatives."""

    depends_on = "entries"

    def __init__(self, p: ScalarLike) -> None:
        self.p = between_ends(p)

    def norm(self, w: Params) -> Array:
        w = in_common_type(as_arrays(w))
        return _smooth_length(w, self.p.astype(working_dtype(w)))

    def steepest_direction(self, g: Params) -> Params:
        g = as_arrays(g)
        unit, p = _over_largest(in_common_type(g))[0], self.p.astype(working_dtype(g))
        u = jax.tree.map(lambda x: signed_power(x, 1 / (p - 1)), unit)
        return cast_like(scaled(safe_divide(1, _smooth_length(u, p)), u), g)

    @property
    def smooth(self) -> bool:
        return True

    def project_to_ball(self, w: Params, radius: ScalarLike = 1.0) -> Params:
        raise ValueError(_NEEDS_A_NUMBER)

    def solver_name(self) -> str:
        raise ValueError(_NEEDS_A_NUMBER)


@jit(static_argnums=3)
def _project(tree: PyTree, length: Array, radius: Array, p: float) -> PyTree:
    """The nearest point of the ℓp ball, for p other than 2 and inf. `length` is the tree's norm."""
    # The idle case gets a point outside the unit ball too, so that its derivatives stay finite.
    active = (length > radius) & (radius > 0)
    outside = jax.tree.map(lambda x: jnp.where(active, safe_divide(x, radius), 2), tree)
    if p == 1:
        flat, restore = ravel(outside)
        # Only entries within 1 of the largest stay, and large ones would round their own sum.
        sizes = jnp.abs(flat) - lax.stop_gradient(jnp.max(jnp.abs(flat)))
        nearest = restore(jnp.sign(flat) * optax.projections.projection_simplex(sizes))
    else:
        nearest = _onto_unit_sphere(outside, p)
    scale, kept = jnp.where(active, radius, 0), shrinkage(length, radius)
    return jax.tree.map(lambda new, x: jnp.where(active, scale * new, kept * x), nearest, tree)


def _onto_unit_sphere(tree: PyTree, p: float) -> PyTree:
    """Each size a becomes the t with t + λ t^(p-1) = a, for the λ that gives length 1."""

    def shrunk(log_multiplier: Array) -> PyTree:
        return jax.tree.map(lambda leaf: _shrink(leaf, log_multiplier, p), tree)

    # λ is the dual norm of the move, which is no longer than the point nor shorter than its excess.
    length, entries = lp_length(tree, p), sum(leaf.size for leaf in jax.tree.leaves(tree))
    low = jnp.log(jnp.maximum(length - 1, epsilon(length)) / (2 * entries))
    high = jnp.log(lp_length(tree, conjugate_exponent(p)))
    root = increasing_root(lambda x: -jnp.log(lp_length(shrunk(x), p)), low, high, (low + high) / 2)
    return shrunk(root)


def _shrink(x: Array, log_multiplier: Array, p: float) -> Array:
    """Newton's method on log t, in which the equation is convex and nearly linear."""

    def improve(log_t: Array, log_size: Array, log_multiplier: Array) -> Array:
        push = log_multiplier + (p - 1) * log_t
        slope = 1 + (p - 2) * jax.nn.sigmoid(push - log_t)
        return log_t - (jnp.logaddexp(log_t, push) - log_size) / slope

    given = jnp.log(jnp.where(x == 0, 1, jnp.abs(x))), log_multiplier
    log_size, fixed = lax.stop_gradient(given)
    start = jnp.minimum(log_size, (log_size - fixed) / (p - 1))
    log_t = lax.fori_loop(0, 10, lambda _, log_t: improve(log_t, log_size, fixed), start)
    # One more step from the root carries its derivatives. Near 0, t is x for p > 2.
    return jnp.where(x == 0, x if p > 2 else 0, jnp.sign(x) * jnp.exp(improve(log_t, *given)))


def lp_norm(p: ScalarLike) -> Norm:
    """The ℓp norm (Σ |wᵢ|^p)^(1/p) over all entries of an array or a pytree, for 1 <= p <= inf.

    Its steepest direction is sign(g) |g|^(1/(p-1)), scaled to length 1: the largest coordinate for
    ℓ1, and sign(g) for ℓ∞. Its ball projects to the nearest point in the Euclidean distance.

    For `steepest_descent` and the norm's own values, p may be traced, and so learned by its
    gradient. A traced p gives NaN unless 1 < p < inf.

    Returns:
        A `Norm`, to pass wherever there is an argument `norm`.

    >>> import math, implicit_norms as inorm
    >>> float(inorm.lp_norm(1).norm([3.0, -4.0]))
    7.0
    >>> inorm.lp_norm(math.inf).steepest_direction([3.0, -4.0]).tolist()
    [1.0, -1.0]
    >>> inorm.norm_ball(2.0, norm=inorm.lp_norm(1)).project([3.0, -4.0]).tolist()
    [0.5, -1.5]
    """
    return TracedLpNorm(p) if is_traced_exponent(p) else LpNorm(cast(float, p))


def _matrices(tree: PyTree, layout: str) -> list[Array]:
    """Each leaf as a matrix, or as its transpose, which has the same singular values."""
    leaves = gathered(jax.tree.leaves(in_common_type(tree)))
    return [
        leaf.reshape(-1, 1 if view.is_vector else math.prod(view.shape[view.split :]))
        for leaf, view in zip(leaves, matrix_views(tree, layout), strict=True)
    ]


def _mapped(function: SingularMap, tree: PyTree, extra: ScalarLike, layout: str) -> PyTree:
    """`tree` with `function(values, extra)` for the singular values of all its leaves."""
    (leaves, structure), matrices = jax.tree.flatten(tree), _matrices(tree, layout)
    results = map_singular_values(function, matrices, jnp.asarray(extra, matrices[0].dtype))
    pairs = zip(results, leaves, strict=True)
    shaped = [sharded_like(result.reshape(jnp.shape(leaf)), leaf) for result, leaf in pairs]
    return cast_like(jax.tree.unflatten(structure, shaped), tree)


class SchattenNorm(Norm):
    """What `schatten_norm` returns."""

    euclidean_projection = True
    depends_on = "singular_values"
    static_fields = ("layout",)
    layout = "jax"  # for pickles that have none

    def __init__(self, p: float, layout: str = "jax") -> None:
        require_choice(layout, LAYOUTS, "layout")
        self.of_values, self.layout = LpNorm(p), layout

    def __repr__(self) -> str:
        layout = "" if self.layout == "jax" else f", layout={self.layout!r}"
        return f"schatten_norm({self.p:g}{layout})"

    @property
    def p(self) -> float:
        return self.of_values.p

    @property
    def name(self) -> str:
        return _NAMES.get(self.p, f"schatten{self.p:g}")

    @property
    def smooth(self) -> bool:
        return self.of_values.smooth

    def quadratic_form(self) -> Preconditioner | None:
        return self.of_values.quadratic_form()

    def _values(self, tree: Params) -> list[Array]:
        return list(map(singular_values, _matrices(as_arrays(tree), self.layout)))

    def norm(self, w: Params) -> Array:
        return self.of_values.norm(self._values(w))

    def dual_norm(self, g: Params) -> Array:
        return self.of_values.dual_norm(self._values(g))

    def steepest_direction(self, g: Params) -> Params:
        def direction(values: list[Array], _: Array) -> list[Array]:
            # The spectral norm would give a full step to a value that is only rounding.
            real = [jnp.where(s < gradient_floor(jnp.max(s)), 0, s) for s in values]
            return self.of_values.steepest_direction(real)

        return _mapped(direction, as_arrays(g), 0.0, self.layout)

    def project_to_ball(self, w: Params, radius: ScalarLike = 1.0) -> Params:
        """The nearest point in the Frobenius distance."""
        w = as_arrays(w)
        inside = self.norm(w) <= radius  # such a point is not even rounded
        projected = _mapped(self.of_values.project_to_ball, w, radius, self.layout)
        return jax.tree.map(lambda old, new: jnp.where(inside, old, new), w, projected)


def schatten_norm(p: float, *, layout: Layout = "jax") -> Norm:
    """The ℓp norm of a matrix's singular values: nuclear for 1, Frobenius for 2, spectral for inf.

    For G = U diag(s) V', the steepest direction is U diag(u) V', with u that of s in ℓp. In the
    spectral norm it is U V' over the nonzero singular values, the step that Muon approximates.

    A pytree counts as the block-diagonal matrix of its leaves. Each is read as a matrix from inputs
    to outputs, as in `operator_norm`, so a bias or a scale is one column.

    Args:
        p: from 1 to `math.inf`.
        layout: `jax` for leaves shaped (..., inputs, outputs), or `torch` for (outputs, inputs,
            ...). It matters only to a leaf with more than two axes.

    Returns:
        A `Norm`, to pass wherever there is an argument `norm`.

    >>> import math, implicit_norms as inorm
    >>> G = [[3.0, 0.0], [0.0, -4.0]]
    >>> [float(inorm.schatten_norm(p).norm(G)) for p in (1, 2, math.inf)]
    [7.0, 5.0, 4.0]
    >>> inorm.schatten_norm(math.inf).steepest_direction(G).diagonal().tolist()
    [1.0, -1.0]
    """
    return SchattenNorm(p, layout)
