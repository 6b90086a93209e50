"""The observers that build the result: all of it at the end, and slices of it for `on_record`."""

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from implicit_norms.core.checks import require
from implicit_norms.core.flatten import named_leaves
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import DType, GridValue, Json, PyTree
from implicit_norms.routes.choice import ROUTES, Choice, explanation
from implicit_norms.sweeps.observers import Observer, Report
from implicit_norms.sweeps.placement import from_all_hosts
from implicit_norms.sweeps.plan import Task
from implicit_norms.sweeps.plan.grid import RESERVED, TRIAL, Axis
from implicit_norms.sweeps.plan.traces import Settings, TracedRun
from implicit_norms.sweeps.programs import as_plain
from implicit_norms.sweeps.store.files import FORMAT_VERSION, provenance
from implicit_norms.training.measuring import Labelled

if TYPE_CHECKING:
    import xarray

# The variables that hold a pytree as one vector: its dimension, and the coordinate of leaf paths.
FLAT = {"params": ("parameter", "leaf"), "model_state": ("state_entry", "state_leaf")}


def require_room(runs: int, bytes_a_run: int) -> None:
    require_memory(
        runs * bytes_a_run,
        f"The results of {runs:,} runs",
        "Record fewer steps or metrics, leave out keep_params, or split the sweep.",
        on_host=True,
    )


class Results(Observer):
    """Arrays over optimizer, seed, the grid and the trials, filled as runs report.

    Attributes:
        labels: the coordinate of each dimension.
        same_seeds: one seed's runs stand for all.
    """

    keeps_runs = True

    def __init__(
        self,
        labels: Mapping[str, Sequence[GridValue]],
        axes: Mapping[str, Axis],
        settings: Settings,
        same_seeds: bool,
        prunes: bool,
    ) -> None:
        self.labels, self.same_seeds = labels, same_seeds
        self._axes, self._settings = axes, settings
        self.shape = tuple(map(len, labels.values()))
        self._recorded = np.array(settings.recorded, np.int64)
        require_room(math.prod(self.shape), 4 * len(self._recorded))
        self.metrics: dict[str, np.ndarray] = {}
        self.flags = {name: np.zeros(self.shape, bool) for name in ("diverged", "ran")}
        if prunes:
            self.flags["stopped_at"] = np.full(self.shape, np.nan)
        # -1 until a run reports; then twice its route's place in the list, plus 1 if it fell back.
        self.routes = np.full(self.shape, -1, np.int8)
        self._mine = np.zeros(self.shape, bool)
        self._flat: dict[str, dict[str, np.ndarray]] = {name: {} for name in FLAT}
        self._paths: dict[TracedRun, dict[str, list[str]]] = {}
        # Each metric's labelled dimensions, and the place of each label along those.
        self._labelled: dict[str, list[str]] = {}
        self._places: dict[str, dict[str, int]] = {}

    def expect(self, task: Task) -> None:
        """Makes room for a job. Arrays that grow along a static axis are padded with NaN."""
        if (run := task.run) in self._paths:
            return
        steps, metrics = len(self._recorded), run.trajectory.read.shapes.metrics
        final = run.trajectory.finish.shapes
        state = jax.eval_shape(as_plain, final.state) if jax.tree.leaves(final.state) else None
        trees = {"params": named_leaves(final.params), "model_state": named_leaves(state)}
        self._paths[run] = {name: list(leaves) for name, leaves in trees.items()}
        arrays = jax.tree.leaves(metrics)
        entries = steps * sum(x.size for x in arrays) + sum(x.size for x in jax.tree.leaves(trees))
        require_room(math.prod(self.shape), 4 * entries)
        added = [
            *self.flags,
            *(("model_state", *FLAT["model_state"]) if trees["model_state"] else ()),
        ]
        for name in added:
            require(name not in self._axes, f"An axis cannot be named {name!r} here; rename it.")
        for name, metric in zip(run.metric_names, metrics, strict=True):
            self._label(name, metric.axes if isinstance(metric, Labelled) else ())
        for name, like in zip(run.metric_names, arrays, strict=True):
            require(
                name not in (*RESERVED, *self.labels, *self._axes, *added, *self._places),
                f"A metric cannot be named {name!r}: the result already uses that name.",
            )
            sizes = [len(self._places[dimension]) for dimension in self._labelled[name]]
            self._grow(self.metrics, name, (steps, *sizes, *like.shape[len(sizes) :]), like.dtype)
        for name, leaves in trees.items():
            for path, like in leaves.items():
                self._grow(self._flat[name], path, (like.size,), like.dtype)

    def _label(self, name: str, axes: Sequence[tuple[str, Sequence[str]]]) -> None:
        """Adds a job's labels to those so far. Along a static axis, the leaves may differ."""
        dimensions = [dimension for dimension, _ in axes]
        require(
            self._labelled.setdefault(name, dimensions) == dimensions,
            f"The metric {name!r} returns a pytree for some runs, and an array for others.",
        )
        for dimension, labels in axes:
            require(
                dimension not in self._axes,
                f"The metric {name!r} has a dimension {dimension!r}, so rename that axis.",
            )
            places = self._places.setdefault(dimension, {})
            for label in labels:
                places.setdefault(label, len(places))

    def _in_place(self, name: str, metric: PyTree, array: np.ndarray) -> np.ndarray:
        """A job's records with each label at its place, and NaN for the labels that it lacks."""
        for axis, (dimension, labels) in enumerate(getattr(metric, "axes", ()), 3):
            own = {label: index for index, label in enumerate(labels)}
            gap = np.full_like(array.take([0], axis), np.nan, self.metrics[name].dtype)
            order = [own.get(label, -1) for label in self._places[dimension]]
            array = np.concatenate([array.astype(gap.dtype), gap], axis).take(order, axis)
        return array

    def _grow(
        self, arrays: dict[str, np.ndarray], name: str, shape: tuple[int, ...], dtype: DType
    ) -> None:
        old = arrays.get(name)
        before = shape if old is None else old.shape[len(self.shape) :]
        require(len(before) == len(shape), f"The metric {name!r} changes its number of axes.")
        if old is None or any(map(int.__gt__, shape, before)):
            # NaN marks a missing run, so whole numbers need a float that holds them exactly.
            wide = dtype == np.float64 or np.issubdtype(dtype, np.integer)
            dtype = np.float64 if wide else np.float32
            arrays[name] = np.full((*self.shape, *map(max, shape, before)), np.nan, dtype)
            if old is not None:
                _corner(arrays[name], before)[...] = old

    def places(
        self, task: Task, rows: np.ndarray | slice, lanes: np.ndarray | slice
    ) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Where these rows, and these lanes, lie along the dimensions that they depend on."""
        instances, job = task.portion.instances, task.run.job
        of_rows = {name: along[rows] for name, along in instances.places.items()}
        if self.same_seeds:
            del of_rows["seed"]
        of_lanes = {name: along[lanes] for name, along in job.lanes.places.items()}
        optimizer = np.full(job.lanes.size, self.labels["optimizer"].index(job.name))
        return of_rows, {"optimizer": optimizer[lanes], **of_lanes}

    def cells(
        self, task: Task, rows: np.ndarray | slice, lanes: np.ndarray | slice
    ) -> tuple[np.ndarray, ...]:
        """An index that gives (..., rows, lanes). A run fills every cell along the dimensions that
        it does not depend on, and those come first.
        """
        of_rows, of_lanes = self.places(task, rows, lanes)
        known = {name: along[:, None] for name, along in of_rows.items()}
        known |= {name: along[None, :] for name, along in of_lanes.items()}
        free = [name for name in self.labels if name not in known]
        spread = np.ix_(*(np.arange(len(self.labels[name])) for name in free))
        known |= {name: index[..., None, None] for name, index in zip(free, spread, strict=True)}
        return tuple(known[name] for name in self.labels)

    def new_records(self, report: Report) -> slice:
        return slice(*self._recorded.searchsorted([report.since, report.step], "right").tolist())

    def observe(self, report: Report) -> None:
        run, outcome, new = report.task.run, report.outcome, self.new_records(report)
        cells, values = self.cells(report.task, outcome.rows, outcome.lanes), outcome.values
        records: PyTree = (*cells, new)
        metrics = run.trajectory.read.shapes.metrics
        for name, metric, array in zip(run.metric_names, metrics, values.metrics, strict=True):
            array = self._in_place(name, metric, array[:, :, new])
            _corner(self.metrics[name], array.shape[3:])[records] = array
        self._mine[cells] = True
        self.routes[cells] = 2 * list(ROUTES).index(outcome.route) + outcome.fell_back
        self.flags["diverged"][cells] = values.diverged[:, :, new.stop - 1]
        if report.is_stopped:
            self.flags["ran"][cells], self.flags["stopped_at"][cells] = True, report.step
        elif report.step == self._recorded[-1]:
            self.flags["ran"][cells] = True
            for name, paths in self._paths[run].items():
                # A checkpoint of format 2 has no model state.
                for path, array in zip(paths, getattr(values, name), strict=False):
                    flat = array.reshape(*array.shape[:2], -1)
                    _corner(self._flat[name][path], flat.shape[2:])[cells] = flat

    def gather(self) -> None:
        """Fills in the runs of the other hosts."""
        if jax.process_count() > 1:
            owned = from_all_hosts(self._mine)
            for array in jax.tree.leaves((self.flags, self.routes, self.metrics, self._flat)):
                for theirs, cells in zip(from_all_hosts(array), owned, strict=True):
                    array[cells] = theirs[cells]

    def _route_variables(self) -> dict[str, tuple[str, list[str]]]:
        routes, reasons = [], []
        for name, codes in zip(self.labels["optimizer"], self.routes, strict=True):
            choices: list[Choice] = [run.choice for run in self._paths if run.job.name == name]
            found = np.unique(codes[codes >= 0]).tolist()
            taken = [(list(ROUTES)[code // 2], bool(code % 2)) for code in found]
            routes.append("+".join(dict.fromkeys(route for route, _ in taken)))
            texts = [explanation(route, fell_back, choices) for route, fell_back in taken]
            reasons.append(" ".join(dict.fromkeys(texts)))
        return {"route": ("optimizer", routes), "route_reason": ("optimizer", reasons)}

    def dataset(self, description: Json | None) -> "xarray.Dataset":
        """Without the sweep's `description`, only the metrics and flags, and no copy of them."""
        import xarray

        dims = tuple(self.labels)
        variables: dict[str, PyTree] = {}
        for name, values in self.metrics.items():
            named = (*dims, "step", *self._labelled[name])
            own = [f"{name}_dim_{axis}" for axis in range(values.ndim - len(named))]
            variables[name] = ((*named, *own), values)
        variables |= {name: (dims, flags) for name, flags in self.flags.items()}
        coords: dict[str, PyTree] = {
            "optimizer": self.labels["optimizer"],
            "seed": self.labels["seed"],
        }
        if TRIAL in self.labels and TRIAL not in self._axes:
            coords[TRIAL] = _coordinate(self.labels[TRIAL])
        for name, axis in self._axes.items():
            owner = "problem" if axis.of_problem else "optimizer"
            attrs = {} if axis.is_column else {"owner": owner}
            coords[name] = (axis.dimension, _coordinate(axis.values), attrs)
        coords["step"] = self._recorded
        coords |= {dimension: list(places) for dimension, places in self._places.items()}
        if description is None:
            return xarray.Dataset(variables, coords)
        variables |= self._route_variables()
        for name, (dimension, coordinate) in FLAT.items():
            if leaves := self._flat[name]:
                variables[name] = ((*dims, dimension), np.concatenate([*leaves.values()], -1))
                sizes = [leaf.shape[-1] for leaf in leaves.values()]
                coords[coordinate] = (dimension, np.repeat(np.array([*leaves], object), sizes))
        attrs = {"format_version": FORMAT_VERSION, "settings": json.dumps(description)}  # type: ignore[dict-item]
        return xarray.Dataset(
            variables, coords, attrs | provenance(self._settings.placement.devices[0])
        )


class OnRecord(Observer):
    """Hands a user's function each report's new records, as slices of the result."""

    def __init__(self, function: Callable[["xarray.Dataset"], object], results: Results) -> None:
        self._function, self._results = function, results
        self.has_failed = False

    def observe(self, report: Report) -> None:
        results, outcome = self._results, report.outcome
        if (new := results.new_records(report)).start == new.stop:
            return
        so_far = results.dataset(None).drop_vars(["ran", "stopped_at"], errors="ignore")
        tables = results.places(report.task, outcome.rows, outcome.lanes)
        for of_rows, of_lanes in itertools.product(*map(_boxes, tables)):
            piece = so_far.isel({**of_rows, **of_lanes, "step": new}).copy(deep=True)
            self.has_failed = True
            self._function(piece.assign(ran=piece["diverged"] | True))
            self.has_failed = False


def _boxes(places: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """A table of distinct points as full products of positions, so that a slice has no holes."""
    box = {name: np.unique(along) for name, along in places.items()}
    if all(len(along) == math.prod(map(len, box.values())) for along in places.values()):
        yield box
        return
    first = next(name for name, along in box.items() if len(along) > 1)
    for place in box[first]:
        yield from _boxes({name: along[places[first] == place] for name, along in places.items()})


def _corner(array: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """A view of the first entries along the last axes."""
    index: PyTree = (..., *map(slice, shape))
    return array[index]


def _coordinate(values: Sequence[GridValue]) -> np.ndarray:
    """Each value stays what it is, in an array of objects if need be; None among words is one."""
    if {type(value) for value in values} == {str, type(None)}:
        # When such results are joined, pandas takes the None among words for a missing label.
        return np.array([str(value) for value in values])
    if not any(all(isinstance(v, kind) for v in values) for kind in (int | float, str)):
        return np.fromiter(values, object)
    array = np.asarray(values)
    return array.astype(float) if array.dtype == object else array  # integers beyond int64
