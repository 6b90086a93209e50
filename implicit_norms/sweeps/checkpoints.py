"""Finished chunks on disk, so that a killed sweep resumes.

A folder holds `sweep.json` (the settings), a fingerprint for each job, one `.npz` for each finished
chunk and, at the end, `results.nc`. Each file appears whole or not at all; none holds a pickle.
"""

import functools
import hashlib
import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from implicit_norms.sweeps.jobs import Job
from implicit_norms.sweeps.plan import Chunk
from implicit_norms.sweeps.storage import (
    provenance,
    require_readable,
    save_results,
    written_atomically,
)
from implicit_norms.training.routes import Outcome

CHECKPOINT_VERSION = 1


def _short(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


@functools.cache
def source_code() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class Checkpoint:
    """Accepts a stored chunk only if the present call would compute the same one.

    With the same software and device, exact fingerprints of the data and the traced program decide
    that. They change with any upgrade, so then one chunk of each job is recomputed and compared.
    """

    def __init__(self, folder: Any, settings: Mapping[str, Any], device: Any) -> None:
        self.folder = Path(folder)
        if self.folder.is_file():
            raise ValueError(f"checkpoint must be a folder, but {folder} is a file.")
        self._environment = _short(provenance(device), source_code())
        self._programs: dict[str, str] = {}
        self._verified: set[tuple[str, ...]] = set()
        self._settings_key = _short(settings)
        record = {"format_version": CHECKPOINT_VERSION, "settings": settings, **provenance(device)}
        stored = self._first_record("sweep.json", record)
        require_readable(stored["format_version"], CHECKPOINT_VERSION, self.folder)
        for name, value in json.loads(json.dumps(settings)).items():
            if stored["settings"].get(name, value) != value:
                before = json.dumps(stored["settings"][name])[:200]
                self._refuse(f"the setting '{name}' differs (it was {before})")

    def _refuse(self, reason: str) -> None:
        raise ValueError(
            f"The checkpoint in {self.folder} belongs to another sweep: {reason}. Use another "
            "folder, or delete it. If that sweep finished, its results.nc still opens."
        )

    def _first_record(self, name: str, record: Any) -> Any:
        """Store `record`, unless the folder holds chunks and a record that describes them."""
        path = self.folder / name
        if not (path.exists() and any(self.folder.glob("*.npz"))):
            with written_atomically(path) as partial:
                partial.write_text(json.dumps(record, indent=1), encoding="utf-8")
        try:
            return json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise ValueError(f"{path} is damaged. Delete {self.folder} to start again.") from error

    def admit(self, job: Job, data: str, program: str) -> None:
        """Refuse at once a job that the folder knows with other first data or another program."""
        record = {"data": data, "program": program}
        stored = self._first_record(f"job-{_short(job.label, self._environment)}.json", record)
        if stored["data"] != data:
            self._refuse("the data differ")
        if stored["program"] != program:
            self._refuse(f"the optimizer {job.label}, the loss or a metric computes something else")
        self._programs[job.label] = program

    def finish(self, result: Any) -> None:
        if not (self.folder / "results.nc").exists():
            save_results(result, self.folder / "results.nc")

    def _path(self, job: Job, chunk: Chunk, lanes: int) -> Path:
        cells = {name: column.tolist() for name, column in chunk.positions.items()}
        name = _short(self._settings_key, job.label, job.route, cells, job.chunks[lanes].tolist())
        return self.folder / f"{name}.npz"

    def has(self, job: Job, chunk: Chunk, lanes: int) -> bool:
        return self._path(job, chunk, lanes).exists()

    def save(self, job: Job, chunk: Chunk, lanes: int, data: str, outcome: Outcome) -> None:
        origin = [self._environment, self._programs[job.label], data]
        arrays: dict[str, Any] = {"origin": np.array(origin), **_as_arrays(outcome)}
        with (
            written_atomically(self._path(job, chunk, lanes)) as partial,
            partial.open("wb") as file,
        ):
            np.savez(file, **arrays)

    def load(
        self, job: Job, chunk: Chunk, lanes: int, data: str, recompute: Callable[[], Outcome]
    ) -> Outcome | None:
        """The stored outcome, or None if its file is damaged."""
        try:
            with np.load(self._path(job, chunk, lanes), allow_pickle=False) as file:
                arrays = {name: file[name] for name in file.files}
            environment, program, stored_data = arrays.pop("origin").tolist()
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, ValueError):
            return None
        if environment == self._environment:
            if program != self._programs[job.label]:
                self._refuse(f"the optimizer {job.label} computes something else")
            if stored_data != data:
                self._refuse(f"the data differ ({chunk.instances.describe(0).lower()})")
        elif (job.label, environment, program) not in self._verified:
            if not _agree(arrays, _as_arrays(recompute())):
                self._refuse(
                    f"it was written with other software or hardware, and the optimizer "
                    f"{job.label} does not reproduce it on these data"
                )
            self._verified.add((job.label, environment, program))
        metrics = {name: arrays[f"metric {i}"] for i, name in enumerate(job.shapes.metrics)}
        structure: Any = jax.tree.structure(job.shapes.params)
        params = structure.unflatten([arrays[f"leaf {i}"] for i in range(structure.num_leaves)])
        return Outcome(metrics, arrays["diverged"], params, arrays["valid"])


def _as_arrays(outcome: Outcome) -> dict[str, np.ndarray]:
    arrays = {f"metric {i}": values for i, values in enumerate(outcome.metrics.values())}
    arrays |= {f"leaf {i}": leaf for i, leaf in enumerate(jax.tree.leaves(outcome.params))}
    # NumPy's format has no bfloat16.
    arrays = {
        name: x if x.dtype.kind == "f" else x.astype(np.float32) for name, x in arrays.items()
    }
    return {**arrays, "diverged": outcome.diverged, "valid": outcome.valid}


def _agree(stored: Mapping[str, np.ndarray], fresh: Mapping[str, np.ndarray]) -> bool:
    if {name: x.shape for name, x in stored.items()} != {
        name: x.shape for name, x in fresh.items()
    }:
        return False
    calm = ~fresh["diverged"]
    for name, values in fresh.items():
        if values.dtype == bool:
            same = np.array_equal(stored[name], values)
        else:
            scale = np.max(np.abs(values[calm]), where=np.isfinite(values[calm]), initial=0)
            same = np.allclose(stored[name][calm], values[calm], 1e-3, 1e-5 * scale, equal_nan=True)
        if not same:
            return False
    return True
