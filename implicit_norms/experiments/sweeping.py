"""Turns a config into sweeps, and their results into one dataset.

Most configs are a single call of `sweep`. Two things split one into several:

- Each case has other data, and so is swept on its own, in its own precision.
- Within a case, optimizers go in *stages*. An `equivalent` preconditioner needs the tuned weights
  of an earlier stage. A metric such as `solution_distance` differs between optimizers, while a
  sweep has one set of metrics, so each optimizer is then a stage of its own.

Each call has its own checkpoint. The parts are joined into what one sweep would have given, with a
dimension `case` in front, so nothing after this module knows of stages.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
import xarray as xr

from implicit_norms.diagnostics.networks.profile import network_profile
from implicit_norms.experiments.building import metrics, predictions
from implicit_norms.experiments.building.assembly import optimizer_factory
from implicit_norms.experiments.building.geometry import Equivalent, named_norm
from implicit_norms.experiments.building.problem import precision, problem_factory
from implicit_norms.experiments.output import Checkpoints, growth_key
from implicit_norms.experiments.schema.config import CASE, Config, Training
from implicit_norms.sweeps.observers import ProgressLike, showing
from implicit_norms.sweeps.plan.grid import TRIAL
from implicit_norms.sweeps.selection import is_stopped, restore, select_best
from implicit_norms.sweeps.sweep import sweep

_Devices = Sequence[jax.Device] | None
_PASSED = ("steps", "seeds", "batch_size", "record", "spacing", "route")


def _joined(parts: list[xr.Dataset], dim: str) -> xr.Dataset:
    """Returns results side by side. As within one sweep, a run fills the axes that it lacks.

    Where the parts have different values of an axis, the cells that one lacks are marked as not
    run.
    """
    flags = {"ran": False, "diverged": False}
    parts = list(xr.align(*parts, join="outer", exclude=[dim], fill_value=flags))
    axes = {axis: part[axis].values for part in parts for axis in part["diverged"].dims}
    for index, part in enumerate(parts):
        lacking = {axis: values for axis, values in axes.items() if axis not in part.dims}
        runs = [name for name in part.data_vars if "seed" in part[name].dims]
        parts[index] = part.assign({name: part[name].expand_dims(lacking) for name in runs})
    whole = xr.concat(parts, dim, data_vars="all", coords="minimal", compat="override")
    return whole.transpose(*dict.fromkeys([dim, "optimizer", "seed", *axes]), ...)


def _has_own_metrics(config: Config) -> bool:
    return not set(metrics.OWN).isdisjoint(config.training.metrics)


def _stages(config: Config) -> list[list[str]]:
    """The optimizers that can share a sweep. One that follows another's solution comes later.

    The order is stable, since release 0.1.0 named a checkpoint by its stage's number.
    """
    later = [name for name, table in config.optimizers.items() if isinstance(table, Equivalent)]
    first = [name for name in config.optimizers if name not in later]
    if _has_own_metrics(config):
        return [[name] for name in first + later]
    return [first, *([name] for name in later)]


def _weights(config: Config, name: str, done: list[xr.Dataset]) -> xr.DataArray:
    """The final weights of a tuned optimizer, for each seed."""
    runs = next(part for part in done if name in part["optimizer"]).sel(optimizer=name)
    best = select_best(runs, by=config.training.select_by)
    if (best["diverged"] | is_stopped(best)).any():
        raise ValueError(f"{name!r} diverged, so it has no equivalent preconditioner.")
    return best["params"].transpose("seed", "parameter")


def _stage_sweep(
    config: Config, names: list[str], done: list[xr.Dataset]
) -> Callable[..., xr.Dataset]:
    """The call of `sweep` for these optimizers, which lacks only where and how it is to run."""
    training, tables = config.training, {name: config.optimizers[name] for name in names}
    stage, leader = dataclasses.replace(config, optimizers=tables), tables[names[0]]
    weights = None
    if isinstance(leader, Equivalent):
        weights = _weights(config, leader.equivalent_to, done)
    followed = any(isinstance(table, Equivalent) for table in config.optimizers.values())
    schedule_free = any("schedule_free" in table.kind for table in tables.values())
    factories = {
        name: optimizer_factory(table, config.network, training.stop_at_loss)
        for name, table in tables.items()
    }
    recorded = [name for name in training.metrics if name not in config.profiled]
    return functools.partial(
        sweep,
        problem_factory(config, weights),
        factories,
        grid=stage.grid or None,
        trials=stage.trials or None,
        prune=training.halving,
        metrics=metrics.for_sweep(recorded, leader, training.softmax),
        keep_params=config.draws_weights or followed or bool(config.profiled),
        # This is the default, but stored checkpoints are known by it.
        evaluate="schedule_free" if schedule_free else None,
        **{name: getattr(training, name) for name in _PASSED},
    )


def _flag_divergence(result: xr.Dataset, training: Training) -> None:
    """Applies the config's stricter rules. They read only records, so an edit reruns nothing."""
    if training.diverges_above:
        ceiling = training.diverges_above * result["train_loss"].sel(step=0, drop=True)
        result["diverged"] |= result["train_loss"].max("step") > ceiling
    if training.stop_at_loss:
        # The step and the metric each compute the loss, and may round it differently.
        last = result["train_loss"].isel(step=-1, drop=True)
        result["diverged"] |= last > 1.001 * training.stop_at_loss


def _network_shares(
    config: Config, result: xr.Dataset, progress: ProgressLike
) -> dict[str, xr.DataArray]:
    """Each trained network's `NORM_optimality`, and its upper bound, from `network_profile`.

    A profile is too slow to record along a run, and cannot be traced. So the sweep keeps each run's
    last parameters, and they are profiled afterwards. The earlier steps hold NaN, and so does a run
    that diverged, was stopped, or does not fit.
    """
    names, make_problem = config.profiled, problem_factory(config)
    if not names:
        return {}
    measured = {name: str(metrics.norm_in(name.removesuffix(metrics.UPPER))) for name in names}
    norms = {norm: named_norm(norm) for norm in measured.values()}
    finished = result["ran"] & ~result["diverged"] & ~is_stopped(result)
    found = {name: xr.full_like(finished * result["step"], np.nan, float) for name in names}
    places = [dict(zip(finished.dims, at, strict=True)) for at in np.argwhere(finished.values)]
    with showing(progress, len(places), "profiles") as show:
        for done, place in enumerate(places, 1):
            run = result.isel(place)
            point = {axis: run[axis].item() for axis in config.data.axes}
            problem = make_problem(jax.random.key(run["seed"].item()), **point)
            profile = network_profile(problem, restore(run, problem)[0], norms, progress=False)
            for name, norm in measured.items():
                bounds = profile.upper if name.endswith(metrics.UPPER) else profile
                found[name][{**place, "step": -1}] = bounds.get(norm, np.nan)
            show(done)
    return found


def _completed(
    config: Config, done: list[xr.Dataset], devices: _Devices, progress: ProgressLike
) -> xr.Dataset:
    """The stages as one result, with what is computed afterwards, and weights only if drawn."""
    result = done[0]
    if len(done) > 1:
        # A stage has only the columns that its own optimizers take.
        parts = [part.drop_vars(config.columns, errors="ignore") for part in done]
        result = _joined(parts, "optimizer").sel(optimizer=list(config.optimizers))
        result = result.assign_coords({n: (TRIAL, values) for n, values in config.trials.items()})
    shares = _network_shares(config, result, progress)
    if not config.draws_weights:
        result = result.drop_vars(["params", "leaf"], errors="ignore")
    wanted = [name for name in config.training.metrics if name in predictions.NAMES]
    if config.draws_predictions:
        wanted.append(predictions.PREDICTED)
    make_problem, tables = problem_factory(config), config.optimizers
    risks = predictions.predictions(wanted, make_problem, config.data, tables, result, devices)
    return result.assign(risks | shares)


def over_cases(config: Config, make: Callable[[int, Config], xr.Dataset]) -> xr.Dataset:
    """Returns `make` of each case and its number, joined; or of the config, if it has none."""
    if not config.cases:
        return make(0, config)
    parts = [
        make(index, case).expand_dims({CASE: [name]})
        for index, (name, case) in enumerate(config.cases.items())
    ]
    return _joined(parts, CASE)


def sweep_config(
    config: Config,
    progress: ProgressLike = None,
    checkpoints: Checkpoints | None = None,
    devices: _Devices = None,
) -> xr.Dataset:
    """Returns the sweep that a config describes, with a dimension `case` if it has cases.

    `progress` and `devices` go to each call of `sweep` as they are, so progress starts anew with
    each case and stage. Without `checkpoints`, nothing is stored.
    """

    def sweep_case(index: int, case: Config) -> xr.Dataset:
        label = list(config.cases)[index] if config.cases else None
        done: list[xr.Dataset] = []
        with precision(case):
            for stage, names in enumerate(_stages(case)):
                run = _stage_sweep(case, names, done)
                run = functools.partial(run, progress=progress, devices=devices)
                if checkpoints is None:
                    done.append(run())
                else:
                    # A shared sweep is not named after its optimizers, so that more may join it.
                    owner = names[0] if stage or _has_own_metrics(case) else None
                    key, place = growth_key(case, label, owner), f"case-{index}/stage-{stage}"
                    run = functools.partial(run, keep_state=case.training.keep_state)
                    done.append(checkpoints.sweep(run, key, place))
                _flag_divergence(done[-1], case.training)
            return _completed(case, done, devices, progress)

    return over_cases(config, sweep_case)
