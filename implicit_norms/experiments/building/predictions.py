"""What `theory` predicts for the runs of a config."""

import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from implicit_norms import theory
from implicit_norms.experiments.building.preconditioners import build_preconditioner, population
from implicit_norms.experiments.schema.axes import Tunable
from implicit_norms.experiments.schema.keys import Settings
from implicit_norms.sweeps.placement import Placement, one_blas_thread, thread_pool

_PARTS = {"bias": "bias", "variance": "variance", "risk": "total"}
NAMES = tuple(f"{when}_{part}" for when in ("exact", "limit", "asymptotic") for part in _PARTS)
# The population risk for the seed's own teacher, which a figure can draw over the measured one.
PREDICTED = "predicted"
_CHANGES_THE_PATH = ("momentum", "project", "switch_at")


def is_predictable(optimizer: Tunable) -> bool:
    """Whether the optimizer is plain GD or PGD, or their limit, whose risks have closed forms."""
    settings = {**optimizer.fixed, **optimizer.axes}
    plain = all(settings.get(name) in (None, ()) for name in _CHANGES_THE_PATH)
    return (
        settings["kind"] in ("sgd", "pgd", "solution") and plain and "equivalent_to" not in settings
    )


def _risks(problem: Any, settings: Settings, names: Collection[str], steps: Any) -> Settings:
    P = build_preconditioner(problem, settings)
    path = {}
    if "learning_rate" in settings:
        path = {"learning_rate": settings["learning_rate"], "steps": steps}

    @functools.cache
    def risk(when: str) -> theory.Risk:
        known = population(problem, averaged=when != PREDICTED)
        if when == "asymptotic":
            return theory.asymptotic_risk(len(problem.X), P, **known)
        return theory.excess_risk(problem.X, P, **known, **({} if when == "limit" else path))

    def value(name: str) -> jax.Array:
        if name == PREDICTED:
            return risk(name).total + problem.noise_variance
        when, part = name.split("_")
        return getattr(risk(when), _PARTS[part])

    return {name: jnp.broadcast_to(value(name), steps.shape) for name in names}


def predictions(
    names: Collection[str],
    make_problem: Callable[..., Any],
    data: Tunable,
    optimizers: dict[str, Tunable],
    result: xr.Dataset,
) -> dict[str, xr.DataArray]:
    """Returns each run's risks, averaged over label noise; NaN where they are unknown."""
    found = {
        name: xr.full_like(result["diverged"] * result["step"], np.nan, float) for name in names
    }

    def at(fixed: Settings, seed: Any, data_values: Settings, values: Settings) -> Settings:
        problem = make_problem(jax.random.key(seed), **data_values)
        return _risks(problem, fixed | values, names, result["step"].values)

    runs = []
    for label, optimizer in optimizers.items():
        if names and is_predictable(optimizer):
            compiled = jax.jit(functools.partial(at, optimizer.fixed))
            axes = {"seed": result["seed"].values.tolist(), **data.axes, **optimizer.axes}
            if all(name.startswith(("limit", "asymptotic")) for name in names):
                axes.pop("learning_rate", None)
            for values in itertools.product(*axes.values()):
                runs.append((compiled, label, dict(zip(axes, values, strict=True))))
    x64 = bool(jax.config.read("jax_enable_x64"))

    def predict(run: Any) -> Settings:
        compiled, label, point = run
        tables = data, optimizers[label]
        own = ({axis: point[axis] for axis in point if axis in table.axes} for table in tables)
        with jax.enable_x64(x64):  # a setting of the calling thread
            return jax.device_get(compiled(np.uint32(point["seed"]), *own))

    with one_blas_thread(True), thread_pool(Placement.of(None, None).workers) as pool:
        for (_, label, point), risks in zip(runs, pool.map(predict, runs), strict=True):
            for name, curve in risks.items():
                found[name].loc[{"optimizer": label, **point}] = xr.DataArray(curve, dims="step")
    return found
