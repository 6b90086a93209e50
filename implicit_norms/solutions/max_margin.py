"""The hard-margin classifier, in any norm and for any number of classes.

This module reads the labels, and chooses among the three formulations in `margins`.

A margin can be real and yet too thin for float32, as when a column in small units separates the
classes. So the solver's checks are collected, not raised. If any fails and the data is concrete,
the problem is solved again in float64, and only that solve's complaints reach the user.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from implicit_norms.core.arrays import as_float, epsilon, precise
from implicit_norms.core.checks import (
    Verdicts,
    is_concrete,
    namespace,
    require,
    require_count,
    with_verdicts,
)
from implicit_norms.core.compiler import jit
from implicit_norms.core.flatten import (
    as_targets,
    gathered,
    gathered_rows,
    is_array_like,
    ravel,
    starting_point,
)
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import ArrayLike, Inputs
from implicit_norms.geometry.norm import Norm, Preconditioner
from implicit_norms.geometry.potentials import Potential
from implicit_norms.geometry.preconditioners import (
    NormLike,
    PreconditionerLike,
    Scalar,
    as_norm,
    require_fits,
)
from implicit_norms.linalg.host import float64_on_cpu, on_cpu
from implicit_norms.solutions.margins import (
    MaxMargin,
    binary_margin,
    labelled_rows,
    multiclass_margin,
    preconditioned_multiclass_margin,
    solve_max_margin,
)
from implicit_norms.solutions.solvers.least_norm import solvable


@precise
def max_margin_solution(
    X: Inputs,
    y: ArrayLike,
    preconditioner: PreconditionerLike = None,
    *,
    norm: NormLike = None,
    classes: int | None = None,
    intercept: bool = False,
) -> MaxMargin:
    """Solves for the linear classifier with the largest margin, in a norm of your choice.

    That is the w of least norm with yᵢ xᵢ'w ≥ 1 for every example: by default, the least w'P⁻¹w.

    Its direction is where PGD with P, or `steepest_descent` in `norm`, tends on the logistic or
    exponential loss. `inverse_covariance(X)` as P gives the relative margin. With three or more
    classes, w is (d, classes), and each example's own score must lead every other by 1. A margin
    within rounding of zero counts as none. Outside a trace, a problem that float32 leaves in doubt
    is solved again in float64 on the CPU.

    Derivatives in X and P, forward and reverse, come from the optimality conditions. They exist
    wherever a small change keeps the same support vectors. Spectral and nuclear maximisers need
    not be unique, and then only their margin and their scores on the support vectors have one.

    For a quadratic norm and n <= d, the support vectors are guessed by block principal pivoting on
    the Gram matrix, refined, and checked against X itself. Otherwise a dual active-set method takes
    one O(n min(n, d)) step each time that one enters or leaves, which is slow with thousands of
    them. The relative error is about eps times the length of the rows, over the margin, and a
    margin below 8 eps times that length counts as none. So under a trace, use float64 for data that
    barely separate.

    Other norms have the solvers and gaps of `min_norm_solution`, with a barrier for Newton's
    method, which also serves a preconditioner with k >= 3 classes. There are then n (k - 1)
    constraints, whose rows are never built. Each step factorises a matrix whose side is the smaller
    of that and d k, so a few thousand is the practical limit. Under `vmap` the problems are solved
    one after another, and one with NaN in it does not affect the others.

    Args:
        X: shape (n, d), or a pytree shaped like the parameters with a leading example axis.
        y: shape (n,), with two values, of which the larger is the positive class; or with more
            whole numbers, which take the columns of w in rising order; or one-hot rows.
        preconditioner: P. With a singular P, w stays in its range.
        norm: an `inorm.Norm` or a preconditioner, in place of `preconditioner`.
        classes: the number of classes, if y holds class numbers from 0. Without it, traced labels
            count as two classes.
        intercept: whether each score also has a constant, which the norm does not count.

    Returns:
        A `MaxMargin`. It unpacks as (`weights`, `margin`, `duals`, `gap`, `separable`,
        `converged`), and also has `.intercept`. The weights have shape (d,) or (d, classes), or are
        a pytree like a row of X.

    Reference: Vaswani et al. (2020), Equation 2; Shivaswamy and Jebara (2010), Maximum Relative
    Margin and Data-Dependent Regularization. The quadratic solver uses Goldfarb and Idnani (1983),
    A Numerically Stable Dual Method for Solving Strictly Convex Quadratic Programs.

    >>> import implicit_norms as inorm
    >>> solution = inorm.max_margin_solution([[1.0, 1.0], [-1.0, 1.0], [3.0, 0.0]], [1, -1, 1])
    >>> abs(solution.weights).round(4).tolist(), solution.duals.round(4).tolist()
    ([1.0, 0.0], [0.5, 0.5, 0.0])
    >>> bool(inorm.max_margin_solution([[1.0], [2.0]], [1, -1]).separable)
    False
    >>> box = inorm.lp_norm(float("inf"))
    >>> round(float(inorm.max_margin_solution([[1.0, 2.0]], [1], norm=box).margin), 4)
    3.0
    """
    if isinstance(norm, Potential):
        raise TypeError(
            "A margin is measured in a norm, not a potential. Mirror descent with power(p) tends "
            "to that of inorm.lp_norm(p)."
        )
    chosen = as_norm(norm, preconditioner)
    rows, columns = gathered_rows(X)
    if isinstance(chosen, Preconditioner):
        require_fits(chosen, columns)
    # The labels become one-hot rows (n, k) or signs (n,), and that shape chooses the formulation.
    if classes is not None or np.shape(y)[1:] > (1,):
        labels = as_one_hot(y, len(rows), classes)
    elif (numbers := _many_classes(y)) is not None:
        labels = as_one_hot(numbers, len(rows), None)
    else:
        rows, labels, _ = labelled_rows(X, y)
    like = starting_point(X, rows, labels, None)
    if chosen.depends_on == "singular_values" and is_array_like(X) and labels.ndim == 1:
        chosen = Scalar(1.0)  # a vector has one singular value, its length
    if not isinstance(chosen, Preconditioner):
        chosen = solvable(chosen, like)
    solution, verdicts = _solve(rows, labels, chosen, intercept)
    if rows.dtype == jnp.float32 and is_concrete(solution) and _in_doubt(rows, solution, verdicts):
        solution, verdicts = _solve_in_float64(rows, labels, chosen, intercept)
    verdicts.repeat()
    if is_array_like(X) or labels.ndim == 2:
        return solution
    return solution._replace(weights=ravel(like)[1](solution.weights))


@jit(static_argnums=3)
@with_verdicts
@precise
def _solve(rows: Array, labels: Array, norm: Norm, intercept: bool) -> MaxMargin:
    """For signs or one-hot rows, and a preconditioner or a `solvable` norm."""
    labels = labels.astype(rows.dtype)
    if intercept:
        members = jnp.stack([labels > 0, labels < 0], axis=1) if labels.ndim == 1 else labels > 0
        rows = _with_every_class(rows, members)
    if not isinstance(norm, Preconditioner):
        solve = binary_margin if labels.ndim == 1 else multiclass_margin
        return solve(rows, labels, norm, intercept)
    solve = solve_max_margin if labels.ndim == 1 else preconditioned_multiclass_margin
    return solve(rows, labels, norm, intercept)


def _in_doubt(rows: Array, solution: MaxMargin, verdicts: Verdicts) -> bool:
    """Whether the solver complains, or saw no margin beside columns in far larger units."""
    if not all(verdicts.passed):
        return True
    if solution.separable:
        return False
    sizes = np.max(np.abs(np.asarray(rows)), axis=0)
    return bool(np.any((sizes > 0) & (sizes < epsilon(rows) ** 0.5 * sizes.max())))


def _solve_in_float64(
    rows: Array, labels: Array, norm: Norm, intercept: bool
) -> tuple[MaxMargin, Verdicts]:
    """The result in float32, whose gap includes the rounding of the weights.

    That rounding moves each score by eps times the sum of its terms, against a margin of 1.
    """
    with float64_on_cpu():
        found, verdicts = jax.device_get(_solve(*on_cpu((rows, labels, norm)), intercept))
    terms = np.abs(np.asarray(rows)) @ np.abs(found.weights) + np.abs(found.intercept)
    found = found._replace(gap=np.minimum(found.gap + epsilon(rows) * np.max(terms), 1))
    require(
        ~(found.gap > 1e-2),
        "Rounding the weights to float32 may cost their margin over 1%. Use float64.",
        fatal=False,
    )

    def narrow(leaf: np.ndarray) -> Array:
        return jnp.asarray(leaf, bool if leaf.dtype == bool else rows.dtype)

    return jax.tree.map(narrow, found), verdicts


def _many_classes(y: ArrayLike) -> np.ndarray | None:
    """Three or more distinct whole numbers, as their ranks."""
    labels = as_float(y, "y")
    if labels.ndim != 1 or not is_concrete(labels):
        return None
    distinct, ranks = np.unique(np.asarray(y), return_inverse=True)
    return ranks if len(distinct) > 2 and np.all(distinct % 1 == 0) else None


def as_one_hot(y: ArrayLike, examples: int, classes: int | None) -> Array:
    """Class numbers, or rows of probabilities, as one-hot rows; NaN for a bad traced label."""
    labels = as_targets(gathered(y), examples)
    xp = namespace(labels)
    values = xp.asarray(labels)
    if labels.ndim == 2:
        if classes not in (None, labels.shape[1]):
            raise ValueError(f"y has {labels.shape[1]} columns, but there are {classes} classes.")
        one_hot = values == xp.max(values, axis=1, keepdims=True)
        message = "Each row of y must mark one class by its largest entry, as a one-hot row does."
    else:
        if classes is None and not is_concrete(labels):
            raise TypeError(
                "Traced labels do not say how many classes there are: pass one-hot rows."
            )
        count = require_count(
            max(int(values.max()) + 1, 2) if classes is None else classes, "classes", 2
        )
        require_memory(
            8 * examples * count**2, f"Comparing {count:,} classes", "Number them from 0."
        )
        one_hot = values[:, None] == xp.arange(count, dtype=values.dtype)[None, :]
        message = f"y must hold class numbers from 0 to {count - 1}."
    valid = xp.sum(one_hot, axis=1, keepdims=True) == 1
    require(valid, message)
    with jax.ensure_compile_time_eval():
        return jnp.asarray(xp.where(valid, one_hot, np.nan), labels.dtype)


def _with_every_class(rows: Array, members: Array) -> Array:
    """The rows; under a trace, NaN if a class is absent."""
    present = jnp.all(jnp.any(members, axis=0))
    require(
        present, "With an intercept, y needs an example of every class, or no margin is largest."
    )
    return jnp.where(present, rows, jnp.nan)
