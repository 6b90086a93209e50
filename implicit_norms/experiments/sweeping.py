"""Turns a config into sweeps, and their results into one dataset."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import xarray as xr

from implicit_norms.experiments.building import metrics, predictions
from implicit_norms.experiments.building.assembly import optimizer_factory
from implicit_norms.experiments.building.geometry import Equivalent
from implicit_norms.experiments.building.problem import precision, problem_factory
from implicit_norms.experiments.output import Checkpoints, growth_key
from implicit_norms.experiments.schema.config import CASE, Config, is_predicted
from implicit_norms.sweeps.progress import Progress
from implicit_norms.sweeps.selection import select_best
from implicit_norms.sweeps.sweep import sweep

_Devices = Sequence[jax.Device] | None
_PASSED = ("steps", "seeds", "batch_size", "record", "spacing", "route")


# Runs a sweep in its checkpoint, given its stage's number and the optimizer that has it alone.
_Keeper = Callable[[Callable[..., xr.Dataset], int, str | None], xr.Dataset]


def joined(parts: list[xr.Dataset], dim: str) -> xr.Dataset:
    """Returns results side by side. As within one sweep, a run fills the axes that it lacks."""
    flags = {"ran": False, "diverged": False}
    parts = list(xr.align(*parts, join="outer", exclude=[dim], fill_value=flags))
    axes = {axis: part[axis].values for part in parts for axis in part["diverged"].dims}
    for index, part in enumerate(parts):
        lacking = {axis: values for axis, values in axes.items() if axis not in part.dims}
        runs = [name for name in part.data_vars if "seed" in part[name].dims]
        parts[index] = part.assign({name: part[name].expand_dims(lacking) for name in runs})
    whole = xr.concat(parts, dim, data_vars="all", coords="minimal", compat="override")
    return whole.transpose(*dict.fromkeys([dim, "optimizer", "seed", *axes]), ...)


def _stages(config: Config) -> list[list[str]]:
    """The optimizers that can share a sweep. One that follows another's solution comes later."""
    later = [name for name, table in config.optimizers.items() if isinstance(table, Equivalent)]
    first = [name for name in config.optimizers if name not in later]
    if set(metrics.OWN) & set(config.training.metrics):
        return [[name] for name in first + later]
    return [first, *([name] for name in later)]


def _weights(config: Config, name: str, done: list[xr.Dataset]) -> xr.DataArray:
    """The final weights of a tuned optimizer, for each seed."""
    runs = next(part for part in done if name in part["optimizer"]).sel(optimizer=name)
    best = select_best(runs, by=config.training.select_by)
    if best["diverged"].any():
        raise ValueError(f"{name!r} diverged, so it has no equivalent preconditioner.")
    return best["params"].transpose("seed", "parameter")


def _sweep_case(config: Config, keep: _Keeper, progress: Progress, devices: _Devices) -> xr.Dataset:
    stages, training = _stages(config), config.training
    draws_weights = any(figure.kind == "boundaries" for figure in config.figures)
    followed = any(isinstance(table, Equivalent) for table in config.optimizers.values())
    done: list[xr.Dataset] = []
    for index, names in enumerate(stages):
        stage = dataclasses.replace(config, optimizers={n: config.optimizers[n] for n in names})
        leader = config.optimizers[names[0]]
        weights = None
        if isinstance(leader, Equivalent):
            weights = _weights(config, leader.equivalent_to, done)
        schedule_free = any("schedule_free" in table.kind for table in stage.optimizers.values())
        run = functools.partial(
            sweep,
            problem_factory(config, weights),
            {
                name: optimizer_factory(table, config.network, training.stop_at_loss)
                for name, table in stage.optimizers.items()
            },
            grid=stage.grid or None,
            metrics=metrics.for_sweep(training.metrics, leader, training.softmax),
            keep_params=draws_weights or followed,
            # This is the default, but stored checkpoints are known by it.
            evaluate="schedule_free" if schedule_free else None,
            **{name: getattr(training, name) for name in _PASSED},
            progress=progress,
            devices=devices,
        )
        alone = index > 0 or not set(metrics.OWN).isdisjoint(training.metrics)
        part = keep(run, index, names[0] if alone else None)
        if training.diverges_above:
            ceiling = training.diverges_above * part["train_loss"].sel(step=0, drop=True)
            part["diverged"] |= part["train_loss"].max("step") > ceiling
        if training.stop_at_loss:
            # The step and the metric each compute the loss, and may round it differently.
            last = part["train_loss"].isel(step=-1, drop=True)
            part["diverged"] |= last > 1.001 * training.stop_at_loss
        done.append(part)
    result = done[0]
    if len(done) > 1:
        result = joined(done, "optimizer").sel(optimizer=list(config.optimizers))
    if not draws_weights:
        result = result.drop_vars(["params", "leaf"], errors="ignore")
    wanted = [name for name in training.metrics if name in predictions.NAMES]
    if any(map(is_predicted, config.figures)):
        wanted.append(predictions.PREDICTED)
    make_problem, tables = problem_factory(config), config.optimizers
    risks = predictions.predictions(wanted, make_problem, config.data, tables, result, devices)
    return result.assign(risks)


def over_cases(config: Config, make: Callable[[int, Config], xr.Dataset]) -> xr.Dataset:
    if not config.cases:
        return make(0, config)
    parts = [
        make(index, case).expand_dims({CASE: [name]})
        for index, (name, case) in enumerate(config.cases.items())
    ]
    return joined(parts, CASE)


def sweep_config(
    config: Config,
    progress: Progress = None,
    checkpoints: Checkpoints | None = None,
    devices: _Devices = None,
) -> xr.Dataset:
    """Returns the sweep that a config describes, with a dimension `case` if it has cases."""

    def run(index: int, case: Config) -> xr.Dataset:
        def keep(call: Callable[..., xr.Dataset], stage: int, owner: str | None) -> xr.Dataset:
            if checkpoints is None:
                return call()
            return checkpoints.sweep(
                lambda folder: call(checkpoint=folder, keep_state=case.training.keep_state),
                growth_key(case, [*config.cases, None][index], owner),
                f"case-{index}/stage-{stage}",
            )

        with precision(case):
            return _sweep_case(case, keep, progress, devices)

    return over_cases(config, run)
