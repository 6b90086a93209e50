"""One differentiable training run."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.arrays import precise
from implicit_norms.geometry.bases import span_bases
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.training.loop import run_differentiable_loop
from implicit_norms.training.metrics import has_diverged, measurer, resolve
from implicit_norms.training.schedule import check_batch_size, recorded_steps
from implicit_norms.training.views import ReducedView, View
from implicit_norms.transforms.base import Covariant, as_transformation, description_of


class Run(NamedTuple):
    """The final parameters, each metric at the recorded steps, those steps, and a flag."""

    params: Any
    metrics: dict[str, jax.Array]
    steps: jax.Array
    diverged: jax.Array


def train(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    batch_size: int | None = None,
    key: jax.Array | None = None,
    record: Any = 50,
    spacing: str = "linear",
    metrics: Any = None,
) -> Run:
    """Run an optimizer from `problem.w0`. Pure, so it works under jit, vmap and grad.

    Reverse-mode derivatives store O(sqrt(steps)) optimizer states. The optimizer receives `value=`,
    `grad=` and `value_fn=`, so line searches work.

    Args:
        batch_size, key: mini-batches, drawn as in `batch_indices`. None is the full batch.
        record: a number of intervals, or the steps themselves. 0, halfway and the last are added.
        spacing: `linear` or `log`, for a number of intervals.
        metrics: see `inorm.metrics`. By default, the loss on each split.

    Returns:
        `.params`; `.metrics`, a dictionary of arrays over `.steps`; and `.diverged`, which is true
        if the last loss is not finite or a million times the first.

    >>> import implicit_norms as inorm
    >>> run = inorm.train(inorm.LinearProblem([[1.0, 0.0]], [4.0]), inorm.pgd(0.5), steps=2)
    >>> run.params.tolist(), run.metrics["train_loss"].tolist()
    ([3.0, 0.0], [8.0, 2.0, 0.5])
    """
    require_problem(problem)
    method = as_transformation(optimizer)
    recorded = recorded_steps(steps, record, spacing)
    batch_size = check_batch_size(batch_size, len(problem.y))
    if batch_size is not None and key is None:
        raise ValueError("Mini-batches need a key, such as key=jax.random.key(0).")
    view, solved = View(problem), problem
    if isinstance(problem, LinearProblem) and (dense := _dense_method(problem, method)):
        view = _span_view(problem)
        solved, method = view.reduced, dense.whitened(None)
    measure = measurer(resolve(metrics, problem), view)
    final, (values, losses) = run_differentiable_loop(
        solved, method, measure, recorded, batch_size, key
    )
    params = view.params(final, jnp.asarray(steps))
    return Run(params, values, jnp.asarray(recorded), has_diverged(problem, final, losses))


def require_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise TypeError(
            f"Expected a problem like inorm.LinearProblem(X, y), not a {type(problem).__name__}."
        )


def _dense_method(problem: LinearProblem, optimizer: Any) -> Covariant | None:
    """The method, if it would keep a d x d matrix where n x n does the same without leaking."""
    method = description_of(optimizer)
    if not isinstance(method, Covariant) or len(problem.X) >= problem.X.shape[1]:
        return None
    bare = method.span is None and method.ball is None and method.coordinates is None
    return method if method.curvature and bare else None


@precise
def _span_view(problem: LinearProblem) -> ReducedView:
    basis = span_bases(problem.X).basis
    return ReducedView(problem, basis, problem.X @ basis)
