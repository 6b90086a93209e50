"""Iterative methods: for an operator that is known only by its products, and in one variable.

Conjugate gradients solve with such an operator, and Lanczos gives its other powers. They serve
`MatrixFree`, a user's own `Preconditioner`, and natural gradient on a large network. One that has
not converged returns NaN, since it may run where nothing can raise.

Solves, roots and minima are differentiated at their answer, by the implicit function theorem, and
not through their iterations. So a derivative costs the same however long the search took.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from implicit_norms.core.arrays import epsilon, safe_divide, safe_norm
from implicit_norms.core.checks import require
from implicit_norms.core.types import ScalarLike
from implicit_norms.linalg.eigen import first_tangent_only, matrix_power

Product = Callable[[Array], Array]
_Pair = tuple[Array, Array]


def conjugate_gradients(
    product: Product, vector: Array, iterations: int, tolerance: float
) -> Array:
    """A⁻¹v, or NaN if its relative residual is above `tolerance`. Derivatives are such solves."""

    # The scaling is inside the solve, so that tangents and cotangents get their own.
    def solve(product: Product, vector: Array) -> Array:
        length = safe_norm(vector)
        scale = jnp.where(length > 0, length, 1)
        unit, _ = jax.scipy.sparse.linalg.cg(
            product, vector / scale, tol=4 * epsilon(vector), maxiter=iterations
        )
        converged = safe_norm(product(unit) - vector / scale) <= tolerance
        return jnp.where(converged, scale * unit, jnp.nan)

    return lax.custom_linear_solve(product, vector, solve, symmetric=True)


def least_squares(product: Product, vector: Array) -> Array:
    """M⁺v for a square M of about unit size, which may be singular and need not be symmetric.

    It solves the normal equations with a small ridge, which squares M's condition number.
    """
    transposed, eps = jax.linear_transpose(product, vector), epsilon(vector)

    def normal(x: Array) -> Array:
        return transposed(product(x))[0] + eps ** (3 / 4) * x

    return conjugate_gradients(normal, transposed(vector)[0], 20 * len(vector), eps ** (1 / 5))


def krylov_power(
    product: Product,
    vector: Array,
    exponent: ScalarLike | None,
    iterations: int,
    tolerance: float,
) -> tuple[Array, Array]:
    """Aᵖv, or NaN if it has not converged, and whether rounding hid a part of it.

    An `exponent` of None is -1, which needs no basis. Any other takes Lanczos. The Krylov space is
    restarted when it closes, so derivatives hold there too as long as the iterations can span the
    directions that a perturbation opens.

    Args:
        product: maps a (d,) vector to A times it.
        iterations: the most products to take.
        tolerance: the largest relative error that counts as converged.
    """
    if exponent is None:
        return conjugate_gradients(product, vector, iterations, tolerance), jnp.bool_(False)

    steps = min(iterations, vector.size)
    basis, images = lanczos(product, vector, steps)
    projected, coordinates = basis @ images.T, basis @ vector

    def estimate(count: int) -> tuple[Array, Array]:
        block, start = projected[:count, :count], coordinates[:count]
        # The power 0 projects onto the eigenvalues that were not cut.
        exponents = jnp.stack([jnp.asarray(exponent, vector.dtype), jnp.zeros((), vector.dtype)])
        powered, seen = jax.vmap(matrix_power, (None, 0))((block + block.T) / 2, exponents) @ start
        hidden = safe_norm(seen - start) > 8 * count**0.5 * epsilon(vector) * safe_norm(start)
        return powered @ basis[:count], hidden & (exponents[0] < 0)

    result, hidden = estimate(steps)
    if steps == vector.size:
        error = jnp.zeros((), vector.dtype)
    else:  # judged by how much the last quarter of the iterations changed
        change = safe_norm(result - estimate(max(1, 3 * steps // 4))[0])
        error = lax.stop_gradient(safe_divide(change, safe_norm(result)))
    return jnp.where(error <= tolerance, result, jnp.nan), hidden


def lanczos(product: Product, vector: Array, steps: int) -> _Pair:
    """`steps` orthonormal rows that span the Krylov space of `vector`, and their products.

    Where that space closes, a random direction starts another.
    """

    def orthogonalise(basis: Array, direction: Array) -> Array:
        for _ in range(2):
            direction = direction - (basis @ direction) @ basis
        return direction

    def extend(carry: _Pair, index: Array) -> tuple[_Pair, Array]:
        basis, direction = carry
        new = orthogonalise(basis, direction)
        closed = safe_norm(new) <= 8 * epsilon(vector) * safe_norm(direction)
        fresh = jax.random.normal(jax.random.key(index), vector.shape, vector.dtype)
        new = orthogonalise(basis, jnp.where(closed, fresh, new))
        new = safe_divide(new, safe_norm(new))
        image = product(new)
        return (basis.at[index].set(new), image), image

    start = (jnp.zeros((steps, vector.size), vector.dtype), vector)
    (basis, _), images = lax.scan(extend, start, jnp.arange(steps))
    return basis, images


def warn_if_hidden(hidden: Array, subject: str) -> None:
    """For the second result of `krylov_power`."""
    require(
        ~hidden,
        f"Some eigenvalues of {subject} are within rounding of zero, so a negative power left "
        "them out. Unless it is singular, damp it or use float64.",
        fatal=False,
    )


Function = Callable[[Array], Array]


def increasing_root(function: Function, low: Array, high: Array, guess: Array) -> Array:
    """The root of an increasing function in [low, high]: Newton's method, kept in a bracket.

    A step that would leave the bracket, or that is no shorter than the last, becomes a bisection.
    All arguments are scalars. The root has derivatives in whatever `function` closes over.
    """

    def solve(function: Function, guess: Array) -> Array:
        def unfinished(state: tuple[Array, ...]) -> Array:
            x, _, _, moved, count = state
            return (moved > 4 * epsilon(x) * (1 + jnp.abs(x))) & (count < 200)

        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            x, low, high, moved, count = state
            value, slope = jax.jvp(function, (x,), (jnp.ones_like(x),))
            low, high = jnp.where(value < 0, x, low), jnp.where(value < 0, high, x)
            newton = x - value / slope
            useful = (newton >= low) & (newton <= high) & (jnp.abs(newton - x) < moved)
            new = jnp.where(useful, newton, (low + high) / 2)
            return new, low, high, jnp.abs(new - x), count + 1

        start: tuple[Array, ...] = (guess, low, high, high - low, jnp.int32(0))
        return lax.while_loop(unfinished, step, start)[0]

    low, high, guess = lax.stop_gradient((low, high, guess))
    return lax.custom_root(function, guess, solve, lambda linear, y: y / linear(jnp.ones_like(y)))


def grid_minimum(function: Function, low: Array, high: Array, points: int) -> Array:
    """The lowest point of a grid, refined by finer ones around it. It has no derivative."""

    def zoom(bracket: tuple[Array, Array], count: int) -> tuple[tuple[Array, Array], Array]:
        grid = jnp.linspace(*bracket, count, dtype=low.dtype)
        values = lax.map(function, grid)
        best = jnp.argmin(jnp.where(jnp.isnan(values), jnp.inf, values))
        around = grid[jnp.maximum(best - 1, 0)], grid[jnp.minimum(best + 1, count - 1)]
        return around, grid[best]

    bracket, _ = zoom((low, high), points)
    return lax.scan(lambda bracket, _: zoom(bracket, 9), bracket, length=10)[1][-1]


def stationary(x: Array, slope: Array, curvature: Array, interior: Array) -> Array:
    """A minimiser `x` that moves as the implicit function theorem says, given f' and f'' there."""
    curvature = lax.stop_gradient(curvature)
    interior &= curvature > 0
    return x - first_tangent_only(jnp.where(interior, slope, 0)) / jnp.where(interior, curvature, 1)
