"""What `theory.excess_risk` predicts for the runs of a config."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import xarray as xr

from implicit_norms import theory
from implicit_norms.experiments._axes import Tunable
from implicit_norms.experiments._fields import Settings
from implicit_norms.experiments._optimizers import _preconditioner

_CHANGES_THE_PATH = ("momentum", "project", "switch_at")


def is_predictable(optimizer: Tunable) -> bool:
    """Whether the optimizer is plain GD or PGD, whose full-batch risk has a closed form."""
    settings = {**optimizer.fixed, **optimizer.axes}
    plain = all(settings.get(name) in (None, ()) for name in _CHANGES_THE_PATH)
    return settings["kind"] in ("sgd", "pgd") and plain


def predicted_risk(
    make_problem: Callable[..., Any],
    data: Tunable,
    optimizers: dict[str, Tunable],
    result: xr.Dataset,
) -> xr.DataArray:
    """Returns each run's population risk, averaged over label noise; NaN where it is unknown."""
    predicted = xr.full_like(result["population_risk"], np.nan)
    steps = result["step"].values

    def curve(fixed: Settings, seed: Any, data_values: Settings, values: Settings) -> jax.Array:
        problem, settings = make_problem(jax.random.key(seed), **data_values), fixed | values
        risk = theory.excess_risk(
            problem.X,
            _preconditioner(problem, settings),
            covariance=problem.covariance,
            teacher=problem.teacher,
            noise_variance=problem.noise_variance,
            learning_rate=settings["learning_rate"],
            steps=steps,
        )
        return risk.total + problem.noise_variance

    for name, optimizer in optimizers.items():
        if not is_predictable(optimizer):
            continue
        compiled = jax.jit(functools.partial(curve, optimizer.fixed))
        axes = {"seed": result["seed"].values.tolist(), **data.axes, **optimizer.axes}
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            own = ({axis: point[axis] for axis in table.axes} for table in (data, optimizer))
            risks = np.asarray(compiled(np.uint32(point["seed"]), *own))
            predicted.loc[{"optimizer": name, **point}] = xr.DataArray(risks, dims="step")
    return predicted
