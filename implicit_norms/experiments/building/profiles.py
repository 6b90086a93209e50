"""A trained network's `NORM_optimality`, and its upper bound, from `network_profile`.

A profile is too slow to record along a run, and cannot be traced. So the sweep keeps each run's
last parameters, and they are profiled afterwards. The earlier steps hold NaN.
"""

from collections.abc import Callable

import jax
import numpy as np
import xarray as xr

from implicit_norms.diagnostics.networks.profile import network_profile
from implicit_norms.experiments.building.geometry import named_norm
from implicit_norms.experiments.building.metrics import UPPER, norm_in
from implicit_norms.experiments.building.sampling import DataSource
from implicit_norms.problems.base import Problem
from implicit_norms.sweeps.observers import ProgressLike, showing
from implicit_norms.sweeps.selection import is_stopped, restore


def network_shares(
    names: list[str],
    make_problem: Callable[..., Problem],
    data: DataSource,
    result: xr.Dataset,
    progress: ProgressLike,
) -> dict[str, xr.DataArray]:
    """Returns each metric for each run; NaN if it diverged, was stopped, or does not fit."""
    if not names:
        return {}
    measured = {name: str(norm_in(name.removesuffix(UPPER))) for name in names}
    norms = {norm: named_norm(norm) for norm in measured.values()}
    finished = result["ran"] & ~result["diverged"] & ~is_stopped(result)
    found = {name: xr.full_like(finished * result["step"], np.nan, float) for name in names}
    places = [dict(zip(finished.dims, at, strict=True)) for at in np.argwhere(finished.values)]
    with showing(progress, len(places), "profiles") as show:
        for done, place in enumerate(places, 1):
            run = result.isel(place)
            point = {axis: run[axis].item() for axis in data.axes}
            problem = make_problem(jax.random.key(run["seed"].item()), **point)
            profile = network_profile(problem, restore(run, problem)[0], norms, progress=False)
            for name, norm in measured.items():
                bounds = profile.upper if name.endswith(UPPER) else profile
                found[name][{**place, "step": -1}] = bounds.get(norm, np.nan)
            show(done)
    return found
