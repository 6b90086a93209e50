"""Metrics of a model's derivatives, all computed without forming a matrix of them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from implicit_norms.core.arrays import safe_divide, safe_norm, safe_power
from implicit_norms.core.checks import require_count
from implicit_norms.core.flatten import cast_like, ravel
from implicit_norms.core.types import Params
from implicit_norms.geometry.preconditioners import PreconditionerLike, as_preconditioner
from implicit_norms.models.jacobian import Jacobian
from implicit_norms.models.network import Model
from implicit_norms.problems.base import Problem
from implicit_norms.routes.views import Reading, Snapshot, View
from implicit_norms.training.measuring import Metric, argument_values, named_arguments

# The kernel's drift is exact up to this many rows, and beyond it estimated from as many probes.
_KERNEL_PROBES = 64
_Pair = tuple[jax.Array, jax.Array]
_Product = Callable[[jax.Array], jax.Array]


def gradient_norm(view: View) -> Reading:
    return lambda at: safe_norm(ravel(view.gradient(at)(view.params(at)))[0])


def sharpness(
    preconditioner: PreconditionerLike | Callable[..., PreconditionerLike] = None,
    *,
    iterations: int = 50,
) -> Metric:
    """A metric: the largest eigenvalue of P H, for the Hessian H of the training objective.

    Gradient descent is stable while its step size is below 2 / sharpness. The value comes from
    Lanczos iterations on Hessian-vector products, and so approaches the true value from below.

    Args:
        preconditioner: P, or a function from the problem to P. After the problem, the function may
            name `opt_state`, `params`, `step` or a grid axis, as for Adam's own diagonal.
        iterations: the number of products.

    Returns:
        A `Metric` for the mapping in `metrics=`. It records one scalar at each recorded step.

    Reference: Cohen et al. (2021), Gradient Descent on Neural Networks Typically Occurs at the Edge
    of Stability.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[2.0, 0.0], [0.0, 1.0]], [1.0, 1.0])
    >>> metrics = {"s": inorm.metrics.sharpness([1.0, 6.0])}
    >>> run = inorm.train(problem, inorm.pgd(0.1), steps=1, metrics=metrics)
    >>> round(float(run.metrics["s"][0]), 4)
    3.0
    """
    require_count(iterations, "iterations", 1)
    arguments = named_arguments(preconditioner, skipped=1) if callable(preconditioner) else ()

    def prepare(view: View) -> Reading:
        def read(at: Snapshot) -> jax.Array:
            problem, params, given = view.problem_at(at), view.params(at), preconditioner
            if callable(given):
                given = given(problem, **argument_values(arguments, view, at))
            P, (flat, restore) = as_preconditioner(given), ravel(params)
            _, times_hessian = jax.linearize(view.gradient(at), params)
            return _largest_eigenvalue(
                lambda v: ravel(times_hessian(cast_like(restore(v), params)))[0],
                lambda v: ravel(P.apply(restore(v)))[0],
                jax.random.normal(jax.random.key(0), flat.shape, flat.dtype),
                min(iterations, 2 * flat.size),
            )

        return read

    return Metric(prepare, arguments)


def _largest_eigenvalue(H: _Product, P: _Product, start: jax.Array, iterations: int) -> jax.Array:
    """Lanczos in P's inner product. It keeps no basis: rounding only repeats eigenvalues."""

    def step(carry: _Pair, _: None) -> tuple[_Pair, _Pair]:
        residual, previous = carry
        image = P(residual)
        length = safe_power(residual @ image, 0.5)
        current, image = safe_divide(residual, length), safe_divide(image, length)
        product = H(image)
        diagonal = product @ image
        return (product - diagonal * current - length * previous, current), (diagonal, length)

    _, (diagonal, lengths) = jax.lax.scan(step, (start, jnp.zeros_like(start)), length=iterations)
    matrix = jnp.diag(diagonal) + jnp.diag(lengths[1:], 1) + jnp.diag(lengths[1:], -1)
    # Once the Krylov space has closed exactly, later rows are zeros and no eigenvalues of P H.
    return jnp.linalg.eigvalsh(matrix + jnp.diag(jnp.where(lengths > 0, 0, diagonal[0])))[-1]


def ntk_drift(view: View) -> Reading:
    """|K - K0| / |K0| in the Frobenius norm, for the empirical NTK on the training inputs."""

    def kernel_times_probes(problem: Problem, params: Params) -> jax.Array:
        J = Jacobian(Model(problem.predict, params), problem.X, None)
        rows = J.shape[0]
        probes = jnp.eye(rows, dtype=J.dtype)
        if rows > _KERNEL_PROBES:
            probes = jax.random.rademacher(jax.random.key(0), (_KERNEL_PROBES, rows), J.dtype)
        return jax.lax.map(lambda probe: J.times(J.transposed(probe)), probes)

    start = kernel_times_probes(view.problem, view.problem.w0)

    def read(at: Snapshot) -> jax.Array:
        now = kernel_times_probes(view.problem_at(at), view.params(at))
        return safe_divide(safe_norm(now - start), safe_norm(start))

    return read
