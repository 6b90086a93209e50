"""What `theory` predicts for the runs of a config."""

import functools
import itertools
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

from implicit_norms import theory
from implicit_norms.core.compiler import jit
from implicit_norms.experiments.building.optimizers.base import OptimizerKeys, Rated
from implicit_norms.experiments.building.optimizers.kinds import Sgd, Solution
from implicit_norms.experiments.building.preconditioners import (
    Equivalent,
    as_linear,
    build_preconditioner,
    population,
)
from implicit_norms.experiments.building.sampling import DataSource
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.sweeps.placement import Placement, one_blas_thread, thread_pool

_PARTS = {"bias": "bias", "variance": "variance", "risk": "total"}
NAMES = tuple(f"{when}_{part}" for when in ("exact", "limit", "asymptotic") for part in _PARTS)
# The population risk for the seed's own teacher, which a figure can draw over the measured one.
PREDICTED = "predicted"
_Point = dict[str, float]
_CHANGES_THE_PATH = (
    *("momentum", "project", "switch_at", "schedule", "weight_decay"),
    *("norm", "potential"),
)


def is_predictable(optimizer: OptimizerKeys) -> bool:
    """Returns whether it is plain GD or PGD, or their limit, whose risks have closed forms."""
    plain = all(getattr(optimizer, name, None) in (None, ()) for name in _CHANGES_THE_PATH)
    return plain and isinstance(optimizer, Sgd | Solution) and not isinstance(optimizer, Equivalent)


def _risks(
    problem: LinearProblem, optimizer: OptimizerKeys, names: Collection[str], steps: np.ndarray
) -> dict[str, jax.Array]:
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
    """Returns each run's risks, averaged over label noise; NaN where they are unknown."""
    found = {
        name: xr.full_like(result["diverged"] * result["step"], np.nan, float) for name in names
    }

    def at(
        optimizer: OptimizerKeys, seed: jax.Array, data_values: _Point, values: _Point
    ) -> dict[str, jax.Array]:
        problem = make_problem(jax.random.key(seed), **data_values)
        return _risks(as_linear(problem), optimizer.at(**values), names, result["step"].values)

    runs: list[tuple[Callable[..., dict[str, jax.Array]], str, _Point]] = []
    for label, optimizer in optimizers.items():
        if names and is_predictable(optimizer):
            compiled = jit(functools.partial(at, optimizer))
            axes = {"seed": result["seed"].values.tolist(), **data.axes, **optimizer.axes}
            if all(name.startswith(("limit", "asymptotic")) for name in names):
                axes.pop("learning_rate", None)
            for values in itertools.product(*axes.values()):
                runs.append((compiled, label, dict(zip(axes, values, strict=True))))
    x64, placement = bool(jax.config.read("jax_enable_x64")), Placement.of(devices, None)

    def predict(
        run: tuple[Callable[..., dict[str, jax.Array]], str, _Point],
    ) -> dict[str, np.ndarray]:
        compiled, label, point = run
        tables = data, optimizers[label]
        own = ({axis: point[axis] for axis in point if axis in table.axes} for table in tables)
        # Both are settings of one thread.
        with jax.enable_x64(x64), jax.default_device(placement.devices[0]):
            return jax.device_get(compiled(np.uint32(point["seed"]), *own))

    with one_blas_thread(True), thread_pool(placement.workers) as pool:
        for (_, label, point), risks in zip(runs, pool.map(predict, runs), strict=True):
            for name, curve in risks.items():
                found[name].loc[{"optimizer": label, **point}] = xr.DataArray(curve, dims="step")
    return found
