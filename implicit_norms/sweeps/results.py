"""Gathering a sweep's runs into one labelled dataset."""

import json
import math
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from implicit_norms.core.checks import require
from implicit_norms.core.flatten import named_leaves
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import DType, GridValue, Json, PyTree
from implicit_norms.routes.choice import ROUTES, Choice, explanation
from implicit_norms.sweeps.grid import RESERVED, Axis
from implicit_norms.sweeps.hosts import from_all_hosts
from implicit_norms.sweeps.outcomes import Outcome
from implicit_norms.sweeps.plan import Instances
from implicit_norms.sweeps.storage import FORMAT_VERSION, provenance
from implicit_norms.sweeps.traced_runs import Settings, TracedRun

if TYPE_CHECKING:
    import xarray


def require_room(runs: int, bytes_a_run: int) -> None:
    require_memory(
        runs * bytes_a_run,
        f"The results of {runs:,} runs",
        "Record fewer steps or metrics, leave out keep_params, or split the sweep.",
        on_host=True,
    )


class Results:
    """Arrays over optimizer, seed and the grid, filled as runs finish."""

    def __init__(
        self, optimizers: list[str], seeds: np.ndarray, axes: Mapping[str, Axis], same_seeds: bool
    ) -> None:
        self._optimizers, self._seeds, self._axes = optimizers, seeds, axes
        self._same_seeds = same_seeds
        self._shape = (len(optimizers), len(seeds), *(len(axis.values) for axis in axes.values()))
        self._flags = {name: np.zeros(self._shape, bool) for name in ("diverged", "ran")}
        # Twice the route's place in the list, and one more if the run fell back to it.
        self._routes = np.zeros(self._shape, np.int8)
        self._metrics: dict[str, np.ndarray] = {}
        self._leaves: dict[str, np.ndarray] = {}
        self._choices: dict[str, list[Choice]] = {name: [] for name in optimizers}
        self._lock = threading.Lock()

    def reserve(self, run: TracedRun) -> None:
        """Make room for a job. Arrays that grow along a static axis are padded with NaN."""
        self._choices[run.job.name].append(run.choice)
        steps, metrics = len(run.settings.recorded), run.trajectory.read.shapes.metrics
        leaves = named_leaves(run.trajectory.finish.shapes.params)
        entries = steps * sum(x.size for x in metrics) + sum(x.size for x in leaves.values())
        require_room(math.prod(self._shape), 4 * entries)
        with self._lock:
            for name, like in zip(run.metric_names, metrics, strict=True):
                require(
                    name not in RESERVED and name not in self._axes,
                    f"A metric cannot be named {name!r}: the result already uses that name.",
                )
                self._grow(self._metrics, name, (steps, *like.shape), like.dtype)
            for path, like in leaves.items():
                self._grow(self._leaves, path, (like.size,), like.dtype)

    def _grow(
        self, arrays: dict[str, np.ndarray], name: str, shape: tuple[int, ...], dtype: DType
    ) -> None:
        old = arrays.get(name)
        before = shape if old is None else old.shape[len(self._shape) :]
        require(len(before) == len(shape), f"The metric {name!r} changes its number of axes.")
        if old is None or any(map(int.__gt__, shape, before)):
            # NaN marks a missing run, so whole numbers need a float that holds them exactly.
            wide = dtype == np.float64 or np.issubdtype(dtype, np.integer)
            dtype = np.float64 if wide else np.float32
            arrays[name] = np.full((*self._shape, *map(max, shape, before)), np.nan, dtype)
            if old is not None:
                _corner(arrays[name], before)[...] = old

    def store(
        self, run: TracedRun, instances: Instances, lanes: np.ndarray, outcome: Outcome
    ) -> None:
        job = run.job
        known: dict[str, PyTree] = {name: at[:, None] for name, at in instances.positions.items()}
        known |= {name: at[lanes][None, :] for name, at in job.lanes.items()}
        known |= job.position
        if self._same_seeds:
            del known["seed"]
        # A run fills every cell along the axes that it does not depend on.
        names = ["seed", *self._axes]
        free = [name for name in names if name not in known]
        spread = np.ix_(*(np.arange(self._shape[1 + names.index(name)]) for name in free))
        known |= {name: index[..., None, None] for name, index in zip(free, spread, strict=True)}
        cells = (self._optimizers.index(job.name), *(known[name] for name in names))
        paths = named_leaves(run.trajectory.finish.shapes.params) if outcome.params else {}
        with self._lock:
            self._flags["diverged"][cells] = outcome.diverged
            self._flags["ran"][cells] = True
            self._routes[cells] = 2 * list(ROUTES).index(outcome.route) + outcome.fell_back
            for name, values in zip(run.metric_names, outcome.metrics, strict=True):
                _corner(self._metrics[name], values.shape[2:])[cells] = values
            for path, values in zip(paths, outcome.params, strict=True):
                flat = values.reshape(*values.shape[:2], -1)
                _corner(self._leaves[path], flat.shape[2:])[cells] = flat

    def gather(self) -> None:
        """Fill in the runs of the other hosts."""
        ran = from_all_hosts(self._flags["ran"])
        if len(ran) > 1:
            for array in jax.tree.leaves((self._flags, self._routes, self._metrics, self._leaves)):
                for theirs, cells in zip(from_all_hosts(array), ran, strict=True):
                    array[cells] = theirs[cells]

    def _route_variables(self) -> dict[str, tuple[str, list[str]]]:
        routes, reasons = [], []
        for index, choices in enumerate(self._choices.values()):
            codes = np.unique(self._routes[index][self._flags["ran"][index]]).tolist()
            taken = [(list(ROUTES)[code // 2], bool(code % 2)) for code in codes]
            routes.append("+".join(dict.fromkeys(name for name, _ in taken)))
            texts = [explanation(name, fell_back, choices) for name, fell_back in taken]
            reasons.append(" ".join(dict.fromkeys(texts)))
        return {"route": ("optimizer", routes), "route_reason": ("optimizer", reasons)}

    def dataset(self, settings: Settings, description: Json) -> "xarray.Dataset":
        import xarray

        dims = ("optimizer", "seed", *self._axes)
        variables: dict[str, PyTree] = {}
        for name, values in self._metrics.items():
            own = [f"{name}_dim_{axis}" for axis in range(values.ndim - len(dims) - 1)]
            variables[name] = ((*dims, "step", *own), values)
        variables |= {name: (dims, flags) for name, flags in self._flags.items()}
        variables |= self._route_variables()
        coords: dict[str, PyTree] = {"optimizer": self._optimizers, "seed": self._seeds}
        for name, axis in self._axes.items():
            owner = "problem" if axis.of_problem else "optimizer"
            coords[name] = (name, _coordinate(axis.values), {"owner": owner})
        coords["step"] = np.array(settings.recorded, np.int64)
        if self._leaves:
            flat = np.concatenate([*self._leaves.values()], -1)
            variables["params"] = ((*dims, "parameter"), flat)
            sizes = [leaf.shape[-1] for leaf in self._leaves.values()]
            coords["leaf"] = ("parameter", np.repeat(np.array([*self._leaves], object), sizes))
        attrs = {
            "format_version": FORMAT_VERSION,
            "settings": json.dumps(description),
            **provenance(settings.placement.devices[0]),
        }
        return xarray.Dataset(variables, coords, attrs)


def _corner(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A view of the first entries along the last axes."""
    index: PyTree = (..., *map(slice, shape))
    return array[index]


def _coordinate(values: tuple[GridValue, ...]) -> np.ndarray:
    """Each value stays what it is, in an array of objects if need be; None among words is one."""
    if {type(value) for value in values} == {str, type(None)}:
        # When such results are joined, pandas takes the None among words for a missing label.
        return np.array([str(value) for value in values])
    if not any(all(isinstance(v, kind) for v in values) for kind in (int | float, str)):
        return np.fromiter(values, object)
    array = np.asarray(values)
    return array.astype(float) if array.dtype == object else array  # integers beyond int64
