"""Reading the checkpoints of earlier releases.

Format 1 named its files by a hash of their place in the sweep, and gave them no header. Format 2
stored a state as numbered strings of bytes, shaped for the batch that wrote it.
"""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from implicit_norms.core.types import Json
from implicit_norms.routes.eigenbasis import Refusal
from implicit_norms.sweeps.batch import ANCHOR
from implicit_norms.sweeps.outcomes import Layout, Leaves
from implicit_norms.sweeps.plan import Group
from implicit_norms.sweeps.plan.grid import Axis, make_axis
from implicit_norms.sweeps.plan.jobs import Job, Points, even_chunks, padded
from implicit_norms.sweeps.store import files
from implicit_norms.sweeps.store.folder import Folder

_ROUTES = ("spectral", "reduced", "deferred", "general")


def header_of_format_2(header: Json) -> Json:
    """With the route where it stands today."""
    how = header.get("how", {})
    answer = Refusal.NEEDS_TRIANGLE if how.get("independent") else Refusal.NEEDS_ROWS
    return {"answer": int(answer) if how.get("careful") else 0, **how, **header}


def arrays_of_format_2(arrays: dict[str, np.ndarray], steps: int) -> dict[str, np.ndarray]:
    """A state's records had the steps first, and `diverged` was known only at the last step."""
    if records := [np.moveaxis(x, 0, 2) for x in files.in_order("record", arrays)]:
        arrays = files.numbered("metric", records[:-1]) | {"losses 0": records[-1]}
        return arrays | {"diverged": np.zeros(records[-1].shape, bool)}
    if (diverged := arrays["diverged"]).ndim == 2:
        return arrays | {"diverged": diverged[:, :, None] & (np.arange(steps) == steps - 1)}
    return arrays


def state_of_format_2(path: Path, header: Json, layout: Layout) -> Leaves | None:
    """The leaves were numbered in their order, and had an axis only where they varied."""
    arrays, (rows, lanes) = files.read_arrays(path, "carry", ANCHOR) or {}, header["widths"]
    stored = [*files.in_order("carry", arrays), *([arrays[ANCHOR]] if ANCHOR in arrays else [])]
    if len(stored) != len(layout):
        return None
    leaves = {}
    for raw, (name, (like, varies)) in zip(stored, layout.items(), strict=True):
        # Its size tells which axes it has. Where two answers fit, the leaf varies as it does today.
        options = [(rows if varies.instances else 1, lanes if varies.lanes else 1)]
        options += [(rows, lanes), (rows, 1), (1, lanes), (1, 1)]
        each = like.size * like.dtype.itemsize
        leading = next((both for both in options if math.prod(both) * each == raw.nbytes), None)
        if leading is None:
            return None
        leaves[name] = raw.ravel().view(like.dtype).reshape(*leading, *like.shape)
    return leaves


def chunks_of_format_1(
    folder: Folder, group: Group, same_seeds: bool
) -> Iterator[tuple[Path, Json, Points]]:
    """Each of the group's stored chunks, with a header like today's."""
    settings, flags = folder.format_1, _validity(folder)
    seeds = Axis("seed", tuple(settings["seeds"][:1] if same_seeds else settings["seeds"]))
    names = [axis.name for axis in group.instances.axes[1:]]
    taken = {*names, *(axis.name for job in group.jobs for axis in job.lanes.axes)}
    stored = {n: make_axis(n, settings["grid"][n]) for n in taken if n in settings["grid"]}
    for job, shape in itertools.product(group.jobs, {valid.shape for valid in flags.values()}):
        lane_names = [axis.name for axis in job.lanes.axes]
        if job.name not in settings["optimizers"] or not {*names, *lane_names} <= stored.keys():
            continue
        then = Points.crossing([stored[name] for name in lane_names], job.static, job.name)
        keys = Job(job.name, job.factory, then).lane_keys()
        # The cells were laid out with the problem's axes in the order of its arguments.
        for order in itertools.permutations(names):
            instances = Points.crossing([seeds, *map(stored.get, order)], group.instances.static)  # type: ignore[list-item]
            of_rows, of_lanes = map(_padded_chunks, (instances.size, len(keys)), shape)
            for rows, lanes, route in itertools.product(of_rows, of_lanes, _ROUTES):
                cells = {name: at[rows].tolist() for name, at in instances.places.items()}
                name = files.short_hash(files.short_hash(settings), job.label, route, cells, lanes)
                path = folder.path / f"{name}.npz"
                if path in flags and flags[path].shape == shape and flags[path].all():
                    header = _header(settings, route, [keys[lane] for lane in np.unique(lanes)])
                    header["data"] = [_data_hash(path)] * len(np.unique(rows))
                    yield path, header, instances.take(np.unique(rows))


def _padded_chunks(count: int, most: int) -> list[list[int]]:
    chunks = even_chunks(count, most)
    return [np.atleast_1d(padded(chunk, len(chunks[0]))).tolist() for chunk in chunks]


def _validity(folder: Folder) -> dict[Path, np.ndarray]:
    found = {path: files.read_arrays(path, "valid") for path in folder.path.glob("*.npz")}
    return {path: arrays["valid"] for path, arrays in found.items() if arrays}


def _data_hash(path: Path) -> str:
    arrays = files.read_arrays(path, "origin")
    return "" if arrays is None else str(arrays["origin"][2])


def _header(settings: Json, route: str, lanes: list[str]) -> Json:
    origin = dict.fromkeys(("environment", "context"), "format 1")
    known = {"steps": settings["record"], "route": route, "fell_back": False, "lanes": lanes}
    return {**origin, **known, "shared": False, "recipe": None, "programs": {}}
