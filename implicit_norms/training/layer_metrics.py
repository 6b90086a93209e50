"""Metrics that show which norm a network follows: its layers' sizes, and its alignment.

Neither needs a solver, so both serve any model at every recorded step.
"""

from collections.abc import Callable

import jax

from implicit_norms.core.arrays import safe_divide
from implicit_norms.core.checks import require_choice
from implicit_norms.core.layouts import LAYOUTS, Layout
from implicit_norms.core.types import Params
from implicit_norms.geometry.layer_table import MeasuresLike, measured_layers, named_measures
from implicit_norms.geometry.norm import Norm
from implicit_norms.geometry.preconditioners import NormLike, as_norm
from implicit_norms.linalg.leaves import direction_of, in_common_type, inner
from implicit_norms.losses.base import log_mean_value
from implicit_norms.problems.base import Problem
from implicit_norms.routes.views import Reading, Snapshot, View
from implicit_norms.training.measuring import Labelled, Metric


def layer_norms(norms: MeasuresLike = None, *, layout: Layout = "jax") -> Metric:
    """A metric: the norms of each weight matrix, as in `inorm.layer_norms`.

    Args:
        norms, layout: as there.

    Returns:
        A `Metric` for the mapping in `metrics=`. In a sweep it has the dimensions `measure`, for
        the norms, and `layer`. From `train` it is a dictionary of norms, each a dictionary of
        layers. A single norm that is not in a list has only the layers. `plots.layers` draws it.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0]], [[3.0, 4.0]])
    >>> metrics = {"layers": inorm.metrics.layer_norms()}
    >>> run = inorm.train(problem, inorm.pgd(1.0), steps=1, metrics=metrics)
    >>> run.metrics["layers"]["max_entry"]["w"].tolist()
    [0.0, 4.0]
    """
    measures = named_measures(norms)
    require_choice(layout, LAYOUTS, "layout")

    def prepare(view: View) -> Reading:
        def read(at: Snapshot) -> Labelled:
            labels, values = measured_layers(view.params(at), measures.values(), layout)
            if isinstance(norms, str | Norm):
                return Labelled(values[:, 0], {"layer": labels})
            return Labelled(values.T, {"measure": tuple(measures), "layer": labels})

        return read

    return Metric(prepare)


def _slope(view: View, at: Snapshot, params: Params) -> Params:
    """A positive multiple of the objective's gradient, which does not underflow with the loss."""
    problem = view.problem
    is_plain = problem.penalty_fn is None and not problem.has_own_objective
    if not (is_plain and problem.criterion.has_exponential_tail):
        return view.gradient(at)(params)
    loss, batch, outputs = problem.criterion, problem.full_batch, view.training_outputs(at)
    return jax.grad(lambda w: log_mean_value(loss, outputs(w), batch.y, batch.weight))(params)


def alignment(norm: NormLike | Callable[[Problem], NormLike] = None) -> Metric:
    """A metric: <w, -g> / (|w| |g|*), for the gradient g of the objective and a norm with its dual.

    It lies between -1 and 1, and is 0 where w or g is. It is 1 where w points along the steepest
    descent in this norm, as at a stationary point of that norm's margin. It costs one gradient, and
    proves nothing: it can stay well below 1 for weights that are nearly optimal.

    Args:
        norm: a `Norm` or a preconditioner, or a function from the problem to one. None is ℓ2.

    Returns:
        A `Metric` for the mapping in `metrics=`. It records one scalar at each recorded step.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0, 2.0]], [1], loss="logistic")
    >>> metrics = {"l1": inorm.metrics.alignment(inorm.lp_norm(1))}
    >>> run = inorm.train(problem, inorm.pgd(1.0), steps=1, metrics=metrics)
    >>> round(float(run.metrics["l1"][-1]), 4)
    0.8333
    """
    given = norm if callable(norm) else as_norm(norm)

    def prepare(view: View) -> Reading:
        chosen = as_norm(given(view.problem)) if callable(given) else given

        def read(at: Snapshot) -> jax.Array:
            params = view.params(at)
            w, g = (
                direction_of(in_common_type(chosen.columns.without_frozen(tree)))
                for tree in (params, _slope(view, at, params))
            )
            return safe_divide(-inner(w, g), chosen.norm(w) * chosen.dual_norm(g))

        return read

    return Metric(prepare)
