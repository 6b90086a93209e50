"""The constraints A w = b or A w >= b of a least-norm problem, and their Newton systems.

With k classes, A has n (k - 1) rows and d k columns, but is made of X and a few signs. So solvers
know it only as `Rows`: its products, and its two weighted Gram matrices. Every step of every solver
comes down to one linear system, which `newton_solver` factorises on A's smaller side.

A free intercept for each class is not among the unknowns. Given the weights, the best intercepts
have a closed form. In the dual they ask only that each class is pushed as much as it pushes, which
Newton's steps preserve.
"""

import abc
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from implicit_norms.core.arrays import epsilon, safe_divide
from implicit_norms.core.pytrees import Node


class Intercepts(Node):
    """Constraint m gains `bounds[m]` times the intercept of class `own[m]` less that of its rival.

    Every ordered pair of different classes has a constraint.

    Args:
        own, rival: class numbers, one of each for every constraint.
        bounds: the constraints' right-hand sides, by which their rows were scaled.
    """

    _static = ("classes",)

    def __init__(self, own: Array, rival: Array, classes: int, bounds: Array) -> None:
        self.own, self.rival, self.classes, self.bounds = own, rival, classes, bounds

    @property
    def _contrasts(self) -> Array:
        own, rival = jax.nn.one_hot(jnp.stack([self.own, self.rival]), self.classes)
        return self.bounds[:, None] * (own - rival).astype(self.bounds.dtype)

    @property
    def columns(self) -> Array:
        """Independent columns, since adding one number to all intercepts changes nothing."""
        return self._contrasts[:, 1:]

    @property
    def _pairs(self) -> Array:
        return self.own * self.classes + self.rival

    def best(self, image: Array) -> Array:
        """The intercepts, of sum zero, that most raise the least entry of `image` over `bounds`.

        That least entry becomes the least mean of the classes' leads round a cycle, by Karp's
        algorithm, and the shortest paths that it finds are the intercepts.
        """
        k = self.classes
        # Entry (a, b) is the least lead of an example of class a over class b.
        leads = jnp.full(k * k, jnp.inf, image.dtype).at[self._pairs].min(image / self.bounds)

        def extend(paths: Array, _: None) -> tuple[Array, Array]:
            return jnp.min(paths[:, None] + leads.reshape(k, k), axis=0), paths

        longest, paths = lax.scan(extend, jnp.zeros(k, image.dtype), length=k)
        steps = jnp.arange(k, dtype=image.dtype)[:, None]
        least_mean = jnp.min(jnp.max((longest[None, :] - paths) / (k - steps), axis=0))
        intercepts = jnp.min(paths - steps * least_mean, axis=0)
        return intercepts - jnp.mean(intercepts)

    def raised(self, image: Array) -> Array:
        """`image`, with the best intercepts."""
        return image + self._contrasts @ self.best(image)

    def balanced(self, duals: Array) -> Array:
        """The duals, raised until they are orthogonal to the `columns`."""
        net = duals @ self._contrasts
        # Each class that pushes too little makes that up against those that push too much.
        short, spare = jnp.maximum(-net, 0), jnp.maximum(net, 0)
        flow = short[self.own] * safe_divide(spare, jnp.sum(spare))[self.rival]
        counts = jnp.zeros(self.classes**2, duals.dtype).at[self._pairs].add(1)
        return duals + flow / (counts[self._pairs] * self.bounds)


_GRAM_BLOCK = 96


class Rows(Node, abc.ABC):
    """A matrix A that need not be stored. The rows of a margin may have free `intercepts`.

    With `shape` (m, d), `times` maps a flat w of shape (d,) to (m,), and `transposed` maps duals
    back. Neither counts the intercepts.
    """

    intercepts: Intercepts | None = None

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @abc.abstractmethod
    def times(self, w: Array) -> Array: ...

    @abc.abstractmethod
    def transposed(self, duals: Array) -> Array: ...

    @abc.abstractmethod
    def row_gram(self, weights: Array) -> Array:
        """A diag(weights) A'."""

    @abc.abstractmethod
    def column_gram(self, weights: Array) -> Array:
        """A' diag(weights) A."""

    def image(self, w: Array) -> Array:
        """A w, with the best intercepts."""
        return self.times(w) if self.intercepts is None else self.intercepts.raised(self.times(w))

    def rounding(self, w: Array) -> Array:
        """How far rounding can move each entry of A w."""
        return epsilon(w) * jax.tree.map(jnp.abs, self).times(jnp.abs(w))

    def admissible(self, duals: Array) -> Array:
        """Duals near these that bound the margin, whatever the intercepts."""
        return duals if self.intercepts is None else self.intercepts.balanced(duals)


def symmetric_product(left: Array, right: Array) -> Array:
    """left right', known to be symmetric, with each block below the diagonal computed once."""
    half = len(left) // 2
    if half < _GRAM_BLOCK:
        return left @ right.T
    corner = left[half:] @ right[:half].T
    top = symmetric_product(left[:half], right[:half])
    return jnp.block([[top, corner.T], [corner, symmetric_product(left[half:], right[half:])]])


class DenseRows(Rows):
    """A stored matrix."""

    def __init__(self, matrix: Array) -> None:
        self.matrix = matrix

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.matrix), self.matrix.shape[1]

    def times(self, w: Array) -> Array:
        return self.matrix @ w

    def transposed(self, duals: Array) -> Array:
        return duals @ self.matrix

    def row_gram(self, weights: Array) -> Array:
        return symmetric_product(self.matrix * weights[None, :], self.matrix)

    def column_gram(self, weights: Array) -> Array:
        return (self.matrix * weights[:, None]).T @ self.matrix


class PairwiseRows(Rows):
    """The rows xᵢ ⊗ cᵢⱼ for `contrasts` c of shape (n, j, k), on flattened (d, k) weights.

    For a margin, cᵢⱼ is example i's own class less its rival j, so the row gives that lead. For
    equations with k outputs, the contrasts are the identity.
    """

    def __init__(self, X: Array, contrasts: Array) -> None:
        self.X, self.contrasts = X, contrasts

    @property
    def shape(self) -> tuple[int, int]:
        n, rivals, classes = self.contrasts.shape
        return n * rivals, self.X.shape[1] * classes

    def times(self, w: Array) -> Array:
        logits = self.X @ w.reshape(self.X.shape[1], -1)
        return jnp.sum(self.contrasts * logits[:, None, :], axis=2).ravel()

    def transposed(self, duals: Array) -> Array:
        pulls = jnp.sum(duals.reshape(len(self.X), -1, 1) * self.contrasts, axis=1)
        return (pulls.T @ self.X).T.ravel()

    def row_gram(self, weights: Array) -> Array:
        """From one (n, n) kernel for each class, so the d k columns are never formed."""
        X, C = self.X, self.contrasts
        kernels = lax.map(DenseRows(X).row_gram, weights.reshape(X.shape[1], -1).T)
        right = kernels.transpose(1, 0, 2)[..., None] * C.transpose(2, 0, 1)[None]
        return jnp.einsum("ica,iaje->icje", C, right).reshape(self.shape[0], -1)

    def column_gram(self, weights: Array) -> Array:
        """Block (a, b) is X' diag(c) X, where c is how each example couples classes a and b."""
        X, C = self.X, self.contrasts
        couplings = jnp.einsum("ica,icb->aib", C * weights.reshape(len(X), -1, 1), C)

        def block_row(coupling: Array) -> Array:
            return X.T @ (X[:, :, None] * coupling[:, None, :]).reshape(len(X), -1)

        return lax.map(block_row, couplings).transpose(1, 0, 2).reshape(self.shape[1], -1)


class BorderedRows(Rows):
    """[A, columns]: a few more unknowns, such as ℓ∞'s shared bound or the intercepts."""

    def __init__(self, rows: Rows, columns: Array, intercepts: Intercepts | None = None) -> None:
        self.rows, self.columns, self.intercepts = rows, columns, intercepts

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[0], self.rows.shape[1] + self.columns.shape[1]

    def times(self, w: Array) -> Array:
        inner, border = jnp.split(w, [self.rows.shape[1]])
        return self.rows.times(inner) + self.columns @ border

    def transposed(self, duals: Array) -> Array:
        return jnp.append(self.rows.transposed(duals), duals @ self.columns)

    def row_gram(self, weights: Array) -> Array:
        inner, border = jnp.split(weights, [self.rows.shape[1]])
        return self.rows.row_gram(inner) + (self.columns * border[None, :]) @ self.columns.T

    def column_gram(self, weights: Array) -> Array:
        edge = jax.vmap(self.transposed)(weights[None, :] * self.columns.T)
        return jnp.block([[self.rows.column_gram(weights), edge.T[: self.rows.shape[1]]], [edge]])


class System(NamedTuple):
    """Margins A w >= b on rows of length 1 or 0; or equations A w = b on orthonormal rows.

    For equations, `unused` is 1 for each zero row beyond the rank. For margins it is None.
    """

    A: Rows
    b: Array
    unused: Array | None

    @property
    def has_slack(self) -> bool:
        return self.unused is None

    def beyond_rounding(self, w: Array) -> "System":
        """With bounds that a point near w can be seen to meet.

        A very long row's lies below the rounding of A w, which would leave its side to chance.
        """
        return self._replace(b=self.b + 3 * self.A.rounding(w)) if self.has_slack else self

    def softness(self, slack: Array, duals: Array) -> Array:
        """The diagonal E of `newton_solver`, at a point inside the barrier."""
        return slack / duals if self.unused is None else self.unused


# Maps the right-hand sides (r, t) to the changes in w and in the duals.
NewtonSolve = Callable[[Array, Array], tuple[Array, Array]]


def newton_solver(
    A: Rows, compliance: Array, softness: Array, *, refine: bool = False
) -> NewtonSolve:
    """Solves dw / D - A'dν = r and A dw + E dν = t, for the diagonals D and E, on the smaller side.

    With more rows than columns, both must be positive. `refine` asks for a second pass, which
    float32 always gets: a large D magnifies the rounding of r + A'dν.

    Args:
        compliance: D, one entry for each column of A: the inverse of the objective's curvature.
        softness: E, one entry for each row: how far that constraint gives. It is 0 for an equation.

    Returns:
        A function from (r, t) to (dw, dν). All its calls share one factorisation.
    """
    if A.intercepts is not None:
        return _with_free_columns(A, A.intercepts.columns, compliance, softness, refine)
    if A.shape[0] <= A.shape[1]:
        by_rows = _definite_solver(A.row_gram(compliance) + jnp.diag(softness))

        def solve(r: Array, t: Array) -> tuple[Array, Array]:
            duals = by_rows(t - A.times(compliance * r))
            w = compliance * (r + A.transposed(duals))
            if not refine and epsilon(w) < 1e-10:
                return w, duals
            repair = by_rows(t - A.times(w) - softness * duals)
            return w + compliance * A.transposed(repair), duals + repair

        return solve

    by_columns = _definite_solver(A.column_gram(1 / softness) + jnp.diag(1 / compliance))

    def solve_tall(r: Array, t: Array) -> tuple[Array, Array]:
        w = by_columns(r + A.transposed(t / softness))
        duals = (t - A.times(w)) / softness
        # Dividing by a tiny E magnifies rounding, which one more pass takes out of A'dν.
        repair = by_columns(r + A.transposed(duals) - w / compliance)
        return w + repair, duals - A.times(repair) / softness

    return solve_tall


def _with_free_columns(
    A: Rows, free: Array, compliance: Array, softness: Array, refine: bool
) -> NewtonSolve:
    """The same, where any multiple of the columns B joins A dw, and so B'dν = 0.

    They join A with a finite compliance, which keeps the matrix definite, and the pull on them
    that this leaves is then cancelled.
    """
    count, size = free.shape[1], A.shape[1]
    widened = jnp.append(compliance, jnp.full(count, jnp.max(compliance)))
    solve = newton_solver(BorderedRows(A, free), widened, softness, refine=refine)
    pulls = jnp.eye(count, size + count, size, dtype=free.dtype)
    moves, changes = jax.vmap(solve, (0, None))(pulls, jnp.zeros_like(softness))
    cancel, fit = jnp.linalg.inv(changes @ free), jnp.linalg.inv(free.T @ free)

    def solve_freely(r: Array, t: Array) -> tuple[Array, Array]:
        # What the intercepts already supply would swamp the true residual.
        w, duals = solve(jnp.pad(r, (0, count)), t - free @ (fit @ (t @ free)))
        amounts = (duals @ free) @ cancel
        return (w - amounts @ moves)[:size], duals - amounts @ changes

    return solve_freely


def _definite_solver(matrix: Array) -> Callable[[Array], Array]:
    """By Cholesky, with the least ridge on the diagonal that gets past rounding."""

    def failed(attempt: tuple[Array, Array]) -> Array:
        lower, ridge = attempt
        return jnp.isnan(lower[-1, -1]) & (ridge < 1e-2)

    def factorise(attempt: tuple[Array, Array]) -> tuple[Array, Array]:
        shifted = matrix + jnp.diag(attempt[1] * jnp.diag(matrix))
        # The matrix is symmetric, and its transpose is already in LAPACK's layout.
        return lax.linalg.cholesky(shifted.T, symmetrize_input=False), 16 * attempt[1]

    start = jnp.full_like(matrix, jnp.nan), jnp.asarray(2 * epsilon(matrix), matrix.dtype)
    lower, _ = lax.while_loop(failed, factorise, start)

    return functools.partial(cholesky_solve, lower)


def cholesky_solve(factor: Array, rhs: Array) -> Array:
    """(L L')⁻¹ rhs, for the lower triangular `factor` L."""
    half = solve_triangular(factor, rhs, lower=True)
    return solve_triangular(factor, half, lower=True, trans="T")
