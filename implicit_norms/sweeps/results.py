"""Gathering a sweep's chunks into one labelled dataset."""

import json
import math
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from implicit_norms.core.checks import require
from implicit_norms.core.flatten import named_leaves
from implicit_norms.core.memory import require_memory
from implicit_norms.sweeps.grid import RESERVED, Axis
from implicit_norms.sweeps.hosts import from_all_hosts
from implicit_norms.sweeps.jobs import Job, Settings
from implicit_norms.sweeps.storage import FORMAT_VERSION, provenance
from implicit_norms.training.routes import Outcome

if TYPE_CHECKING:
    import xarray


class Results:
    """Arrays over optimizer, seed and the grid, filled as chunks finish."""

    def __init__(
        self,
        optimizers: list[str],
        seeds: np.ndarray,
        axes: Mapping[str, Axis],
        same_seeds: bool,
        least_bytes_a_run: int,
    ) -> None:
        self._optimizers, self._seeds, self._axes = optimizers, seeds, axes
        self._same_seeds = same_seeds
        self._shape = (len(optimizers), len(seeds), *(len(axis.values) for axis in axes.values()))
        self._require_room(least_bytes_a_run)
        self._flags = {name: np.zeros(self._shape, bool) for name in ("diverged", "ran")}
        self._metrics: dict[str, np.ndarray] = {}
        self._leaves: dict[str, np.ndarray] = {}
        self._routes: dict[int, tuple[str, str]] = {}
        self._lock = threading.Lock()

    def _require_room(self, bytes_a_run: int) -> None:
        runs = math.prod(self._shape)
        require_memory(
            runs * bytes_a_run,
            f"The results of {runs:,} runs",
            "Record fewer steps or metrics, leave out keep_params, or split the sweep.",
            on_host=True,
        )

    def reserve(self, job: Job, leading_axes: int) -> None:
        """Make room for a job. Parameters that grow along a static axis are padded with NaN."""
        self._routes[id(job)] = (job.name, job.route)
        outputs = jax.tree.leaves(job.shapes)
        self._require_room(
            sum(math.prod(x.shape[leading_axes:]) * x.dtype.itemsize for x in outputs)
        )
        for name, shape in job.shapes.metrics.items():
            require(
                name not in RESERVED and name not in self._axes,
                f"A metric cannot be named {name!r}: the result already uses that name.",
            )
            self._grow(self._metrics, name, shape.shape[-1], shape.dtype)
        for path, shape in named_leaves(job.shapes.params).items():
            self._grow(self._leaves, path, math.prod(shape.shape[leading_axes:]), shape.dtype)

    def _grow(self, arrays: dict[str, np.ndarray], name: str, length: int, dtype: Any) -> None:
        old = arrays.get(name)
        if old is None or old.shape[-1] < length:
            dtype = np.float64 if dtype == np.float64 else np.float32
            arrays[name] = np.full((*self._shape, length), np.nan, dtype)
            if old is not None:
                arrays[name][..., : old.shape[-1]] = old

    def store(
        self, job: Job, instances: Mapping[str, np.ndarray], chunk: int, outcome: Outcome
    ) -> None:
        known: dict[str, Any] = {name: index[:, None] for name, index in instances.items()}
        known |= {name: index[job.chunks[chunk]][None, :] for name, index in job.lanes.items()}
        known |= job.position
        if self._same_seeds:
            del known["seed"]
        # A run fills every cell along the axes that it does not depend on.
        names = ["seed", *self._axes]
        free = [name for name in names if name not in known]
        spread = np.ix_(*(np.arange(self._shape[1 + names.index(name)]) for name in free))
        known |= {name: index[..., None, None] for name, index in zip(free, spread, strict=True)}
        cells = (self._optimizers.index(job.name), *(known[name] for name in names))
        runs = outcome.diverged.shape
        with self._lock:
            self._flags["diverged"][cells] = outcome.diverged
            self._flags["ran"][cells] = True
            for name, values in outcome.metrics.items():
                self._metrics[name][cells] = values
            for path, values in named_leaves(outcome.params).items():
                flat = values.reshape(*runs, -1)
                self._leaves[path][..., : flat.shape[-1]][cells] = flat

    def gather(self) -> None:
        """Fill in the runs of the other hosts."""
        ran = from_all_hosts(self._flags["ran"])
        if len(ran) > 1:
            for array in (*self._flags.values(), *self._metrics.values(), *self._leaves.values()):
                for theirs, cells in zip(from_all_hosts(array), ran, strict=True):
                    array[cells] = theirs[cells]

    def dataset(self, settings: Settings, description: Mapping[str, Any]) -> "xarray.Dataset":
        import xarray

        dims = ("optimizer", "seed", *self._axes)
        variables: dict[str, Any] = {
            name: ((*dims, "step"), values) for name, values in self._metrics.items()
        }
        variables |= {name: (dims, flags) for name, flags in self._flags.items()}
        routes = [
            "+".join(dict.fromkeys(route for job, route in self._routes.values() if job == name))
            for name in self._optimizers
        ]
        variables["route"] = ("optimizer", routes)
        coords: dict[str, Any] = {"optimizer": self._optimizers, "seed": self._seeds}
        coords |= {name: _coordinate(axis.values) for name, axis in self._axes.items()}
        coords["step"] = settings.recorded.astype(np.int64)
        if self._leaves:
            variables["params"] = (
                (*dims, "parameter"),
                np.concatenate([*self._leaves.values()], -1),
            )
            sizes = [leaf.shape[-1] for leaf in self._leaves.values()]
            coords["leaf"] = ("parameter", np.repeat(np.array([*self._leaves], object), sizes))
        attrs = {
            "format_version": FORMAT_VERSION,
            "settings": json.dumps(description),
            **provenance(settings.placement.devices[0]),
        }
        return xarray.Dataset(variables, coords, attrs)


def _coordinate(values: tuple[Any, ...]) -> np.ndarray:
    """Numbers, flags and strings stay as they are; a mixture is stored as text."""
    uniform = any(all(isinstance(v, kind) for v in values) for kind in (int | float, str))
    return np.asarray(values if uniform else [str(value) for value in values])
