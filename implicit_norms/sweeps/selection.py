"""Using a result: picking each optimizer's best run, and getting that run's parameters back."""

import collections
import re
from collections.abc import Collection
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from implicit_norms.core.checks import require, require_choice
from implicit_norms.core.flatten import named_leaves
from implicit_norms.core.types import Params, PyTree
from implicit_norms.models.network import with_settings
from implicit_norms.problems.base import Problem, require_problem
from implicit_norms.sweeps.programs import as_plain, from_plain

if TYPE_CHECKING:
    import xarray

_NOT_GRID = ("optimizer", "seed", "step", "parameter")
# The last words of the usual names of metrics.
_BEST_AT = {
    "max": "acc accuracy alignment ap auc auprc auroc bleu correlation dice f1 iou likelihood "
    "margin mcc miou optimality precision psnr r2 recall return reward",
    "min": "angle bias brier cer cost distance drift err error gap logloss loss mae mape "
    "misspecification mse nll norm perplexity ppl regret residual risk rmse sharpness span "
    "variance wer",
}
# Words that say where or how a metric is taken, and those that turn it round.
_NEUTRAL = re.compile(
    r"train|training|val|valid|validation|dev|eval|test|mean|avg|macro|micro|weighted|rate|at|"
    r"(top)?\d*"
)
_REVERSING = {"neg", "negative", "minus", "inv", "inverse", "explained"}


def direction_of(metric: str, given: str | None) -> str:
    """Only a name that is known decides, since a wrong guess would pick the worst run."""
    if given is not None:
        require_choice(given, ("min", "max"), "direction")
        return given
    words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", metric).lower())
    words = [word for word in words if not _NEUTRAL.fullmatch(word)]
    if words == ["score"]:
        return "max"
    # A Brier score is a loss, so the word before "score" decides.
    words = [word for word in words if word != "score"]
    for direction, known in _BEST_AT.items():
        if words and words[-1] in known.split() and _REVERSING.isdisjoint(words):
            return direction
    raise ValueError(
        f"The name {metric!r} does not say whether more or less is better. Pass "
        'direction="max" or direction="min".'
    )


def problem_axes(result: "xarray.Dataset") -> list[str]:
    """The grid axes along which the problem itself changes."""
    dims = result["diverged"].dims
    return [str(dim) for dim in dims if result[dim].attrs.get("owner") == "problem"]


def trial_columns(result: "xarray.Dataset") -> list[str]:
    names = [str(name) for name, values in result.coords.items() if values.dims == ("trial",)]
    return [name for name in names if name != "trial"]


def is_stopped(result: "xarray.Dataset") -> "xarray.DataArray":
    """Whether a pruner ended each run."""
    return result["stopped_at"].notnull() if _is_pruned(result) else result["diverged"] & False


def _is_pruned(result: "xarray.Dataset") -> bool:
    return "stopped_at" in result.data_vars and "step" not in result["stopped_at"].dims


def with_plain_flags(result: "xarray.Dataset") -> "xarray.Dataset":
    """Joining results with xarray turns flags into floats, with NaN for runs that neither holds."""
    joined = [name for name in ("ran", "diverged") if name in result and result[name].dtype != bool]
    return result.assign({name: result[name].fillna(False).astype(bool) for name in joined})


def _at_step(curves: "xarray.DataArray", share: float) -> "xarray.DataArray":
    """Each run's value at a share of its own length, or at the nearest step that it recorded."""
    steps = curves["step"].where(curves.notnull())
    distance = abs(steps - np.floor(share * steps.max("step"))).fillna(np.inf)
    index = distance.argmin(["step"])
    assert isinstance(index, dict)
    return curves.isel(index).drop_vars("step")


def final_value(result: "xarray.Dataset", metric: str) -> "xarray.DataArray":
    """Joined results may differ in their last step, so each run ends where its metrics do.

    A stopped run has no final value.
    """
    curves = result[metric]
    if "step" not in curves.dims:
        return curves
    last = curves.sel(step=curves["step"].max(), drop=True)
    return last.where(~_ends_early(result) | is_stopped(result), _at_step(curves, 1))


def _ends_early(result: "xarray.Dataset") -> "xarray.DataArray":
    """Whether a run has no value of any metric at the last step, although it did not diverge."""
    last, early = result["step"].max(), ~result["diverged"]
    for values in result.data_vars.values():
        if {*values.dims} == {*early.dims, "step"}:
            early = early & values.sel(step=last, drop=True).isnull()
    return early


def select_best(
    result: "xarray.Dataset",
    by: str = "train_loss",
    *,
    over: str | Collection[str] | None = None,
    direction: str | None = None,
    mean_over_seeds: bool = False,
) -> "xarray.Dataset":
    """Picks the best grid point and trial for each optimizer and seed.

    It chooses among the runs that neither diverged nor were stopped by a pruner.

    Args:
        result: from `sweep`, or several joined with xarray.
        by: any scalar metric, which scores a run by its final value. `train_loss` alone scores it
            by the mean of its halfway and final values, as in Vaswani et al. (2020), Appendix E.2.
        over: the axes to choose along; by default those of the optimizers. An axis of the problem
            is chosen only if it is named here, since the best noise level is just the easiest.
        direction: `min` or `max`. Every built-in metric and the usual names, such as `val_acc`,
            `r2` or `rmse`, have their own. Any other name needs it.
        mean_over_seeds: choose one point for all seeds, by their mean score. A point at which any
            seed diverged is ruled out.

    Returns:
        The dataset without those dimensions; the chosen values are coordinates. `at_edge` is true
        where the smallest or largest value of an axis or a column beat all its others, so a wider
        search might do better. Where no run finished, metrics and numeric coordinates are NaN.
        Then `stopped_at` has a step if any was stopped, and otherwise `diverged` is true.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0, 0.0]], [4.0])
    >>> result = inorm.sweep(problem, {"gd": inorm.pgd}, {"learning_rate": [0.01, 0.5, 9]}, steps=9)
    >>> best = inorm.select_best(result)
    >>> best.learning_rate.item(), best.at_edge.item()
    (0.5, False)
    """
    require(by in result, f"The result has no {by}; add it to the sweep's metrics.")
    if direction is not None:
        require_choice(direction, ("min", "max"), "direction")
    result = with_plain_flags(result)
    grid = [str(dim) for dim in result["diverged"].dims if dim not in _NOT_GRID]
    axes = grid if over is None else [over] if isinstance(over, str) else list(over)
    for axis in axes:
        require_choice(axis, grid, "grid axis")
    if over is None and (kept := [a for a in problem_axes(result) if result.sizes[a] > 1]):
        axes = [axis for axis in axes if axis not in kept]
        require(
            bool(axes),
            f"Every axis belongs to the problem, and choosing {', '.join(kept)} may only pick the "
            f"easiest problem. To tune it all the same, pass over={kept}.",
        )
    if not axes:
        return result
    score = score_of(result, by) * (1 if direction_of(by, direction) == "min" else -1)
    finished = result["ran"] & ~result["diverged"] & ~is_stopped(result)
    score = score.where(finished & np.isfinite(score), np.inf)
    if mean_over_seeds and "seed" in score.dims:
        score = score.where(result["ran"]).mean("seed").fillna(np.inf)
    return _chosen(result, score, axes)


def score_name(metric: str) -> str:
    """What `score_of` takes of a metric's curve."""
    return "mean of halfway and final" if metric == "train_loss" else "final"


def score_of(result: "xarray.Dataset", by: str) -> "xarray.DataArray":
    """The number by which `select_best` ranks each run."""
    extra = [str(dim) for dim in result[by].dims if dim not in (*result["ran"].dims, "step")]
    require(not extra, f"{by} is an array over {extra}; reduce it to one number a run first.")
    score = final_value(result, by)
    if by == "train_loss" and "step" in result[by].dims:
        return (score + _at_step(result[by], 0.5)) / 2
    return score


def _chosen(
    result: "xarray.Dataset", score: "xarray.DataArray", axes: list[str]
) -> "xarray.Dataset":
    import xarray

    indexers = score.argmin(axes)
    assert isinstance(indexers, dict)
    best, found = result.isel(indexers), np.isfinite(score.min(axes))
    assert isinstance(found, xarray.DataArray)
    columns = trial_columns(result) if "trial" in axes else []
    chosen = [*axes, *columns]
    for name, variable in [*best.data_vars.items(), *((name, best[name]) for name in chosen)]:
        kinds = "fiuO" if name in chosen else "fiu"
        numeric = variable.dtype.kind in kinds and set(found.dims) <= set(variable.dims)
        if numeric and not found.all():
            masked = xarray.where(found, variable, np.nan).transpose(*variable.dims).variable
            best = (best.assign_coords if name in chosen else best.assign)({name: masked})
    ran = result["ran"].any(axes)
    edges = [name for name in chosen if name != "trial" or not columns]
    flags = {"diverged": ~found, "at_edge": _at_edge(result, score, axes, edges)}
    if _is_pruned(result):
        stopped_at = result["stopped_at"].where(~result["diverged"] & ~found).max(axes)
        flags |= {"stopped_at": stopped_at, "diverged": ~found & stopped_at.isnull()}
    spread = {name: flag.broadcast_like(ran).transpose(*ran.dims) for name, flag in flags.items()}
    return best.assign(ran=ran, **spread)


def _at_edge(
    result: "xarray.Dataset", score: "xarray.DataArray", axes: list[str], names: list[str]
) -> "xarray.DataArray":
    lowest = score.min(axes)
    flagged = lowest < -np.inf
    ran = result["ran"].any([dim for dim in result["ran"].dims if dim not in score.dims])
    for axis in names:
        # Only numbers have an edge, also where they stand beside None or a name.
        numbers = [v if type(v) in (int, float) else np.nan for v in result[axis].values.tolist()]
        values = result[axis].copy(data=np.array(numbers, float))
        tried = values.where(ran)
        low, high = tried.min(axes), tried.max(axes)
        # Zero is as far down as a decay, a momentum or a damping goes.
        for edge, open_ended in ((low, low != 0), (high, True)):
            elsewhere = score.where(values != edge, np.inf).min(axes)
            flagged = flagged | ((lowest < elsewhere) & (low < high) & open_ended)
    return flagged


def restore(run: "xarray.Dataset", problem: Problem) -> tuple[Params, PyTree]:
    """Turns one run of a sweep back into its final parameters and model state.

    Args:
        run: one run of a result that was made with `keep_params=True`, as `select_best` and
            `.sel` give it. A result from `load_results` serves too.
        problem: the problem that it was trained on, which gives the shapes and types.

    Returns:
        The parameters, like `problem.w0`, and the model's state, or None if it has none. These are
        what `train` would return as `.params` and `.state`.

    >>> import implicit_norms as inorm
    >>> problem = inorm.LinearProblem([[1.0, 0.0]], [4.0])
    >>> grid = {"learning_rate": [0.1, 1.0]}
    >>> result = inorm.sweep(problem, {"gd": inorm.pgd}, grid, steps=9, keep_params=True)
    >>> params, state = inorm.restore(inorm.select_best(result), problem)
    >>> params.tolist(), state
    ([4.0, 0.0], None)
    """
    require_problem(problem)
    require("params" in run, "The result has no parameters. Make the sweep with keep_params=True.")
    several = {str(name): size for name, size in run["diverged"].sizes.items() if size != 1}
    require(
        not several,
        f"restore takes one run, but these dimensions have several: {several}. Choose with "
        "select_best, and with .sel, as in .sel(optimizer='adam', seed=0).",
    )
    run = with_plain_flags(run)
    require(run["ran"].item(), "This optimizer was not run at this grid point.")
    require(not is_stopped(run).item(), "This run was stopped early, so it has no parameters.")
    require(not run["diverged"].item(), "This run diverged, or all that it was chosen from did.")
    params = _unflattened(run["params"], "leaf", problem.w0)
    state = problem.state
    if jax.tree.leaves(state):
        require(
            "model_state" in run and bool(run["model_state"].notnull().any()),
            "The problem has a model state, but this run has none. If an earlier release stored "
            "it, run it again without that checkpoint.",
        )
        state = _unflattened(run["model_state"], "state_leaf", state)
    return with_settings(params, problem.settings), state


def _unflattened(vector: "xarray.DataArray", coordinate: str, like: PyTree) -> PyTree:
    values, paths = vector.values.ravel(), vector[coordinate].values
    # NaN pads the leaves that are larger, or only exist, at another value of a static axis.
    sizes = collections.Counter(paths[~np.isnan(values)].tolist())
    templates = named_leaves(like)
    plain = as_plain(templates)
    for path in {*sizes, *templates}:
        wanted = np.size(plain[path]) if path in plain else 0
        require(
            sizes[path] == wanted,
            f"The run has {sizes[path]} numbers for {vector.name}{path}, but the problem has "
            f"{wanted}. Pass the problem that this run was trained on.",
        )
    leaves = []
    for path, template in templates.items():
        entries = values[paths == path][: np.size(plain[path])].reshape(np.shape(plain[path]))
        leaves.append(from_plain(jnp.asarray(entries.astype(plain[path].dtype)), template))
    return jax.tree.unflatten(jax.tree.structure(like), leaves)
