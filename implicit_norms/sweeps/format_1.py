"""Reading checkpoints of format 1, whose files are named by a hash of their place in the sweep."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from implicit_norms.core.types import Json
from implicit_norms.sweeps import archives
from implicit_norms.sweeps.folders import Folder
from implicit_norms.sweeps.grid import Axis, make_axis, padded_chunks, positions
from implicit_norms.sweeps.plan import Block, Instances

_ROUTES = ("spectral", "reduced", "deferred", "general")


def released_chunks(
    folder: Folder, block: Block, same_seeds: bool
) -> Iterator[tuple[Path, Json, Instances]]:
    """Each of the block's stored chunks, with a header like those of format 2."""
    settings = folder.format_1
    flags = _validity(folder)
    seeds = Axis("seed", tuple(settings["seeds"][:1] if same_seeds else settings["seeds"]))
    names = [axis.name for axis in block.instances.axes[1:]]
    taken = {*names, *(axis.name for job in block.jobs for axis in job.lane_axes)}
    stored = {n: make_axis(n, settings["grid"][n]) for n in taken if n in settings["grid"]}
    for job, shape in itertools.product(block.jobs, {valid.shape for valid in flags.values()}):
        lane_names = [axis.name for axis in job.lane_axes]
        if job.name not in settings["optimizers"] or not {*names, *lane_names} <= stored.keys():
            continue
        then = dataclasses.replace(job, lane_axes=[stored[name] for name in lane_names])
        keys = then.lane_keys()
        # The cells were laid out with the problem's axes in the order of its arguments.
        for order in itertools.permutations(names):
            axes = [seeds, *(stored[name] for name in order)]
            instances = Instances(axes, positions(axes), block.instances.static)
            chunks = (padded_chunks(instances.size, shape[0]), padded_chunks(len(keys), shape[1]))
            for rows, lanes, route in itertools.product(*chunks, _ROUTES):
                cells = {name: at[rows].tolist() for name, at in instances.positions.items()}
                place = (job.label, route, cells, lanes.tolist())
                path = (
                    folder.path
                    / f"{archives.short_hash(archives.short_hash(settings), *place)}.npz"
                )
                if path in flags and flags[path].shape == shape and flags[path].all():
                    header = _header(settings, route, [keys[lane] for lane in np.unique(lanes)])
                    header["data"] = [_data_hash(path)] * len(np.unique(rows))
                    yield path, header, instances.take(np.unique(rows))


def _validity(folder: Folder) -> dict[Path, np.ndarray]:
    flags = {}
    for path in folder.path.glob("*.npz"):
        try:
            with np.load(path, allow_pickle=False) as file:
                flags[path] = file["valid"]
        except archives.DAMAGE:
            continue
    return flags


def _data_hash(path: Path) -> str:
    arrays = archives.read_arrays(path)
    return "" if arrays is None else str(arrays["origin"][2])


def _header(settings: Json, route: str, lanes: list[str]) -> Json:
    origin = dict.fromkeys(("environment", "context"), "format 1")
    known = {"steps": settings["record"], "route": route, "fell_back": False, "lanes": lanes}
    return {**origin, **known, "shared": False, "recipe": None, "programs": {}}
