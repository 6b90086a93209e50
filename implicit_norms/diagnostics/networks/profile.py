"""`network_profile`: the checks of its arguments, and the solves that it asks for."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import optax

from implicit_norms.core.arrays import epsilon, working_dtype
from implicit_norms.core.checks import is_concrete, require, require_count, require_finite
from implicit_norms.core.flatten import cast_like, gathered
from implicit_norms.core.layouts import leaf_labels
from implicit_norms.core.types import Params, PyTree
from implicit_norms.diagnostics.networks.bounds import share_bounds
from implicit_norms.diagnostics.networks.constraints import (
    Classifier,
    Constraints,
    Margins,
    Outputs,
    counted_examples,
    length_in,
    outputs_at,
    span_at,
)
from implicit_norms.diagnostics.networks.report import NetworkProfile
from implicit_norms.geometry.lp import lp_norm, schatten_norm
from implicit_norms.geometry.norm import Norm
from implicit_norms.geometry.preconditioners import NormLike, as_norm
from implicit_norms.linalg.leaves import in_common_type
from implicit_norms.models.network import without_settings
from implicit_norms.problems.base import Problem, require_problem
from implicit_norms.solutions.profile import named_norms
from implicit_norms.sweeps.observers import ProgressLike, showing

if TYPE_CHECKING:
    import pandas as pd

# A regression fits if its residuals are within this fraction of its targets' spread.
_LARGEST_RESIDUAL = 0.1
_NO_SHARE = "so it has no share in any norm. Train it for longer, or make it larger."


def _checked_params(problem: Problem, params: Params) -> Params:
    """In the structure of `problem.w0`, whole on each device, and in at least float32."""
    params = without_settings(params, problem.settings)
    given, wanted = ([np.shape(leaf) for leaf in jax.tree.leaves(t)] for t in (params, problem.w0))
    require(
        given == wanted,
        f"params must be laid out like problem.w0, as run.params is. Its leaves have the shapes "
        f"{given[:6]}, and those of problem.w0 {wanted[:6]}.",
    )
    require(is_concrete((problem, params)), "network_profile cannot run under jit, vmap or grad.")
    require_finite(params, "params")
    params = jax.tree.unflatten(jax.tree.structure(problem.w0), jax.tree.leaves(params))
    return gathered(cast_like(params, in_common_type(problem.w0)))


def _layer_sizes(params: Params, norms: Mapping[str, Norm]) -> "pd.DataFrame":
    """A leaf's size is the norm of the parameters with all other leaves at zero."""
    import pandas as pd

    leaves, structure = jax.tree.flatten(params)
    zeros = list(map(jnp.zeros_like, leaves))
    alone = [
        jax.tree.unflatten(structure, [*zeros[:k], leaf, *zeros[k + 1 :]])
        for k, leaf in enumerate(leaves)
    ]
    sizes = {name: [float(length_in(norm, w)) for w in alone] for name, norm in norms.items()}
    return pd.DataFrame(sizes, pd.Index(leaf_labels(params), name="layer"))


def _balanced(problem: Problem, params: Params, sizes: np.ndarray) -> Params:
    """Each leaf scaled to the geometric mean of their sizes, if that keeps the outputs."""
    refusal = (
        "Balancing would change this model's function: its layers cannot trade their scales, as "
        "those of a ReLU network without biases can. Leave out balance=True."
    )
    require(sizes > 0, refusal)
    factors = jax.tree.unflatten(
        jax.tree.structure(params), (np.exp(np.log(sizes).mean()) / sizes).tolist()
    )
    balanced = jax.tree.map(jnp.multiply, params, factors)
    before, after = (np.asarray(outputs_at(problem, w)) for w in (params, balanced))
    require(
        np.abs(after - before).max()
        <= epsilon(working_dtype(params)) ** 0.5 * np.abs(before).max(),
        refusal,
    )
    return balanced


def _misclassification(classifier: Classifier, params: Params) -> str | None:
    wrong = (classifier.counts & ~(classifier.at(params) > 0)).any(axis=1).sum()
    examples = classifier.counts.any(axis=1).sum()
    if not wrong:
        return None
    return f"The network misclassifies {wrong} of its {examples} training examples, {_NO_SHARE}"


def _poor_regression(problem: Problem, params: Params) -> str | None:
    counted = counted_examples(problem)
    outputs, y = np.asarray(outputs_at(problem, params), float), np.asarray(problem.y, float)
    hint = 'For a classifier, name its loss, as in loss="softmax" or "logistic".'
    require(
        outputs.shape == y.shape,
        f"Your own loss counts as a regression's, but the outputs have shape {outputs.shape} and "
        f"the targets {y.shape}. {hint}",
    )
    outputs, y = outputs[counted], y[counted]
    residual, spread = np.linalg.norm(outputs - y), np.linalg.norm(y - y.mean(axis=0))
    spread = spread or np.linalg.norm(y)
    if residual <= _LARGEST_RESIDUAL * spread:
        return None
    return (
        f"The network does not fit its training targets: it misses them by "
        f"{residual / len(y) ** 0.5:.3g}, where they vary by {spread / len(y) ** 0.5:.3g}, "
        f"{_NO_SHARE}" + ("" if isinstance(problem.loss, str) else f" {hint}")
    )


def network_profile(
    problem: Problem,
    params: Params,
    norms: Mapping[str, NormLike] | Iterable[Norm] | None = None,
    *,
    state: PyTree = None,
    balance: bool = False,
    steps: int = 500,
    gap: float = 0.01,
    progress: ProgressLike = None,
) -> NetworkProfile:
    """Bounds how near a trained network's weights θ come to being optimal in each norm.

    A norm's share is min |u| / |θ| over the weights u that do as well as θ in the model's
    linearisation at θ. It is at most 1, and 1 means that θ is stationary for that norm, not that it
    is globally best. With J the Jacobian of the margins q, "as well" is chosen to suit the model:

    - `tangent`: J u >= L min q, if scaling θ by c scales the outputs by c^L.
    - `offset`: J u >= J θ - (q - min q), for any other classifier, such as one with biases.
    - `sampled`, `sampled offset`: the same, with the Jacobians at 16 more points near θ, for a
      model with kinks, such as ReLU's.
    - `regression`: J u = J θ, for the Jacobian of the outputs.

    J is never formed. Both bounds are proven up to rounding, wherever the solver stops.

    Training ends on kinks, where one Jacobian can score a stationary point at 0.24. So the sampled
    points perturb each layer by 0.3%. A model is sampled if its derivative compares numbers
    anywhere, as softmax attention and some normalisations do. For a smooth one that costs time, and
    changes the share only by as much as the Jacobian changes within 0.3%.

    A regression is not sampled, so with kinks its share may understate how stationary it is. It
    counts as fitted if it misses its targets by at most a tenth of their spread. It factorises a
    kernel of side examples * outputs; where float32 cannot resolve that, it warns, and the upper
    bound is 1. A norm whose ball has corners needs a Euclidean projection for narrow bounds.

    Args:
        problem: a `ModelProblem`. Its loss says whether it is a classifier. Examples of weight zero
            and ignored labels do not count.
        params: the trained parameters, laid out like `problem.w0`.
        norms: a list of norms, or a dictionary that names them. By default `l2`, `linf` and
            `spectral`, which is the largest spectral norm of a layer.
        state: the model's state that goes with `params`, such as `run.state`.
        balance: whether first to rescale the layers to the same norm. It is refused if that would
            change the outputs, as it does with biases.
        steps, gap: each norm gets about this many steps of one jvp and one vjp, and stops sooner
            once 1 - lower / upper is at most `gap`.
        progress: as in `sweep`, counted in steps.

    Returns:
        A `NetworkProfile`: a dictionary of lower bounds, with `.upper`, `.winner` and `.plot()`. If
        the network does not fit its training data, it is empty, and prints a statement of that.

    >>> import jax.numpy as jnp, implicit_norms as inorm
    >>> def network(w, x):
    ...     return x @ w["first"] @ w["second"]
    >>> params = {"first": jnp.array([[0.6], [0.8]]), "second": jnp.array([[1.0]])}
    >>> problem = inorm.ModelProblem(network, params, jnp.array([[3.0, 4.0]]), [1], "logistic")
    >>> profile = inorm.network_profile(problem, params, [inorm.lp_norm(2), inorm.lp_norm(1)])
    >>> profile.winner, round(profile["l2"], 1), round(profile.upper["l1"], 1)
    ('l2', 1.0, 0.8)
    """
    require_problem(problem)
    require(not problem.has_own_objective, "network_profile cannot read an overridden train_loss.")
    steps = require_count(steps, "steps", 1)
    require(0 <= gap < 1, f"gap must be from 0 to below 1, not {gap!r}.")
    if norms is None:
        norms = [lp_norm(2), lp_norm(math.inf), schatten_norm(math.inf)]
    chosen = {name: as_norm(norm) for name, norm in named_norms(norms).items()}
    require(bool(chosen), "norms is empty.")
    params, problem = _checked_params(problem, params), problem.with_state(state)
    outputs_at(problem, params)  # running statistics without their state are refused here
    problem = problem.with_state(problem.state)
    layers = _layer_sizes(params, chosen)

    is_regression = problem.criterion.targets == "any" and problem.token_loss is None
    classifier = None if is_regression else Classifier(problem)
    misfit = (
        _misclassification(classifier, params) if classifier else _poor_regression(problem, params)
    )
    if misfit:
        return NetworkProfile({}, None, layers, misfit)

    span = functools.cache(lambda: span_at(problem, params))
    as_trained = Margins(classifier, params) if classifier else Outputs(span(), params)
    # Each variant makes its constraints when its turn comes, so that few are in memory at once.
    variants: dict[str, Callable[[str], Constraints]] = {"as trained": lambda name: as_trained}
    if balance:
        scaled = {name: _balanced(problem, params, layers[name].to_numpy()) for name in chosen}

        def after_balancing(name: str) -> Constraints:
            w = scaled[name]
            return Margins(classifier, w) if classifier else Outputs(span_at(problem, w), w)

        variants["balanced"] = after_balancing
    move = optax.tree.sub(params, gathered(problem.w0))
    if not classifier and optax.tree.norm(move) > 0:
        variants["from the start"] = lambda name: Outputs(span(), move)

    profiles, done = {}, 0
    with showing(progress, steps * len(variants) * len(chosen), "profile", "step") as show:
        for variant, constraints in variants.items():
            bounds = {}
            for name, norm in chosen.items():
                advance = functools.partial(lambda before, now: show(before + now), done)
                bounds[name] = share_bounds(constraints(name), norm, steps, gap, advance)
                show(done := done + steps)
            profiles[variant] = NetworkProfile(bounds, as_trained.measure, layers)
    profile = profiles["balanced" if balance else "as trained"]
    profile.unbalanced = profiles["as trained"] if balance else None
    profile.from_start = profiles.get("from the start")
    return profile
