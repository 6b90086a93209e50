"""What `theory` predicts for the runs of a config.

A name is when, then what: `exact_bias` is the bias at each recorded step on the seed's own rows,
`limit_bias` its value at convergence, and `asymptotic_bias` the limit of that for large n and d.
Each becomes a variable with the dimensions of a measured metric, so that tables, figures and claims
need not tell the two apart. A seed's problem is drawn again from its key, since a result holds no
data.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from implicit_norms import theory
from implicit_norms.core.compiler import jit
from implicit_norms.core.types import PyTree
from implicit_norms.experiments.building.geometry import (
    Equivalent,
    as_linear,
    build_preconditioner,
    population,
)
from implicit_norms.experiments.building.optimizers import OptimizerKeys, Rated
from implicit_norms.experiments.building.sampling import DataSource
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.sweeps.placement import Placement, one_blas_thread
from implicit_norms.sweeps.plan.grid import TRIAL
from implicit_norms.sweeps.selection import trial_columns

_PARTS = {"bias": "bias", "variance": "variance", "risk": "total"}
NAMES = tuple(f"{when}_{part}" for when in ("exact", "limit", "asymptotic") for part in _PARTS)
# The population risk for the seed's own teacher, which a figure can draw over the measured one.
PREDICTED = "predicted"
_Point = dict[str, float]
_PLAIN_KINDS = ("sgd", "pgd", "solution")
# A key that takes an optimizer off the path which `theory` knows.
_DETOURS = ("momentum", "project", "switch_at", "schedule", "weight_decay", "norm", "potential")


def is_predictable(optimizer: OptimizerKeys) -> bool:
    """Returns whether it is plain GD or PGD, or their limit, whose risks have closed forms.

    An `equivalent` preconditioner depends on the noisy targets, over which those forms average.
    """
    plain = all(getattr(optimizer, name, None) in (None, ()) for name in _DETOURS)
    return plain and optimizer.kind in _PLAIN_KINDS and not isinstance(optimizer, Equivalent)


def _risks(
    problem: LinearProblem, optimizer: OptimizerKeys, names: Collection[str], steps: np.ndarray
) -> dict[str, jax.Array]:
    """Each named prediction for one problem and one grid point, with a value for each step."""
    P = build_preconditioner(problem, optimizer)

    @functools.cache
    def risk(when: str) -> theory.Risk:
        known = population(problem, averaged=when != PREDICTED)
        if when == "asymptotic":
            return theory.asymptotic_risk(len(problem.X), P, **known)
        if when != "limit" and isinstance(optimizer, Rated):
            known |= {"learning_rate": optimizer.learning_rate, "steps": steps}
        return theory.excess_risk(problem.X, P, **known)

    def value(name: str) -> jax.Array:
        if name == PREDICTED:
            return risk(name).total + problem.noise_variance
        when, part = name.split("_")
        return getattr(risk(when), _PARTS[part])

    return {name: jnp.broadcast_to(value(name), steps.shape) for name in names}


def predictions(
    names: Collection[str],
    make_problem: Callable[..., Problem],
    data: DataSource,
    optimizers: dict[str, OptimizerKeys],
    result: xr.Dataset,
    devices: Sequence[jax.Device] | None = None,
) -> dict[str, xr.DataArray]:
    """Returns each run's risks, averaged over label noise; NaN where they are unknown.

    Each seed and grid point is one call of its optimizer's compiled program. A call is mostly a
    factorisation, which a CPU does not batch well, so the calls are spread over threads.

    Args:
        names: some of `NAMES`, or `PREDICTED`.
        make_problem: the function of a key and the data's axes that the sweep was given.
        data, optimizers: the tables, which say who has which axes.
        result: the measured runs, whose seeds, steps and dimensions the predictions take.
    """
    shape, steps = result["diverged"] * result["step"], result["step"].values
    found = {name: xr.full_like(shape, np.nan, float) for name in names}
    x64, placement = bool(jax.config.read("jax_enable_x64")), Placement.of(devices, None)

    def risks(optimizer: OptimizerKeys, seed: jax.Array, point: _Point) -> dict[str, jax.Array]:
        problem = make_problem(jax.random.key(seed), **{axis: point[axis] for axis in data.axes})
        own = {axis: value for axis, value in point.items() if axis in optimizer.axes}
        return _risks(as_linear(problem), optimizer.at(**own), names, steps)

    runs = []
    for label, optimizer in optimizers.items():
        if names and is_predictable(optimizer):
            compiled = jit(functools.partial(risks, optimizer))
            axes = {**data.axes, **optimizer.axes}
            columns = {name: axes.pop(name) for name in trial_columns(result) if name in axes}
            axes |= {TRIAL: tuple(range(result.sizes[TRIAL]))} if columns else {}
            if all(name.startswith(("limit", "asymptotic")) for name in names):
                axes.pop("learning_rate", None)  # one answer serves every step size
            for seed, *values in itertools.product(result["seed"].values, *axes.values()):
                place = {"optimizer": label, "seed": seed, **dict(zip(axes, values, strict=True))}
                point = {axis: place[axis] for axis in axes}
                point |= {name: column[place[TRIAL]] for name, column in columns.items()}
                runs.append((compiled, place, point))

    def predict(run: tuple[Callable[..., PyTree], PyTree, _Point]) -> dict[str, np.ndarray]:
        compiled, place, point = run
        # Both are settings of one thread, so a worker must repeat them.
        with jax.enable_x64(x64), jax.default_device(placement.devices[0]):
            return jax.device_get(compiled(np.uint32(place["seed"]), point))

    with one_blas_thread(True), ThreadPoolExecutor(placement.workers) as pool:
        for (_, place, _), curves in zip(runs, pool.map(predict, runs), strict=True):
            for name, curve in curves.items():
                found[name].loc[place] = xr.DataArray(curve, dims="step")
    if "stopped_at" in result:  # a stopped run must not get a final value from theory either
        return {name: x.where(~(x["step"] > result["stopped_at"])) for name, x in found.items()}
    return found
