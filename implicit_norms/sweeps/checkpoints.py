"""Finished runs on disk, so that a sweep resumes and grows.

Runs are known by their seed and grid values, never by how they were batched. Exact fingerprints of
the data and the traced program decide whether a stored run is the one that is asked for:

- If they are equal, it is, whichever software or device made it.
- If they differ under the same software and device, the call is refused.
- Other software may trace the same run differently. Then one batch of each job is recomputed and
  compared, and one of each seed whose data no longer hash the same.
"""

import collections
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from implicit_norms.core.types import Device, Json
from implicit_norms.sweeps import archives
from implicit_norms.sweeps.folders import Folder
from implicit_norms.sweeps.format_1 import released_chunks
from implicit_norms.sweeps.grid import as_text
from implicit_norms.sweeps.outcomes import Outcome
from implicit_norms.sweeps.plan import Block, Instances, label_of
from implicit_norms.sweeps.sources import Portion
from implicit_norms.sweeps.states import StateFile
from implicit_norms.sweeps.storage import provenance
from implicit_norms.sweeps.traced_runs import TracedRun

_STATE_SUFFIX = ".state.npz"


@functools.cache
def source_code() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


class Found(NamedTuple):
    """Stored runs. `unproven` names what only recomputing them can vouch for."""

    rows: np.ndarray
    lanes: np.ndarray
    outcome: Outcome
    unproven: set[str]


class _Candidate(NamedTuple):
    """A file. `rows` and `lanes` pair places in this call with places in the file."""

    path: Path
    header: Json
    rows: np.ndarray
    lanes: np.ndarray
    doubts: set[str]


class _Identity(NamedTuple):
    """Unequal fingerprints mean something only within one `context`.

    That is the software, the device, the shapes and the `traced` axes. Each lane has a key and a
    label, and each label a program.
    """

    traced: list[str]
    context: str
    keys: list[str]
    labels: list[str]
    programs: dict[str, str]


class Checkpoint:
    def __init__(self, folder: Folder, device: Device, same_seeds: bool) -> None:
        self.folder, self._same_seeds = folder, same_seeds
        self._environment = archives.short_hash(provenance(device), source_code())
        self._identities: dict[TracedRun, _Identity] = {}
        self._files: dict[str, list[tuple[Path, Json]]] = collections.defaultdict(list)
        self._programs: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self._shared_data: dict[str, str] = {}
        self.proven: set[str] = set()
        for path in sorted(folder.path.glob("*.npz")):
            if header := archives.read_header(path):
                self._index(path, header)

    def _index(self, path: Path, header: Json) -> None:
        for key in header["instances"]:
            self._files[key].append((path, header))
        self._programs[header["context"]] |= header["programs"]
        if header["shared"]:
            self._shared_data[header["environment"]] = header["data"][0]

    def _instance_keys(self, instances: Instances) -> list[str]:
        keys = []
        for row in range(instances.size):
            point = {**instances.static, **instances.values(row)}
            values = {name: as_text(value) for name, value in point.items()}
            keys.append("any" if self._same_seeds else json.dumps(values, sort_keys=True))
        return keys

    def open_block(self, block: Block) -> np.ndarray:
        """An order of the instances in which those that the folder knows come together."""
        if self.folder.format_1:
            for path, header, instances in released_chunks(self.folder, block, self._same_seeds):
                self._index(path, {**header, "instances": self._instance_keys(instances)})
        unknown = [key not in self._files for key in self._instance_keys(block.instances)]
        return np.argsort(unknown, kind="stable")

    def admit(self, run: TracedRun, portion: Portion) -> None:
        """Refuse at once a job that the folder knows with other fixed data or another program."""
        try:
            parts = run.parts()
        except ValueError:  # the general route may refuse a size that a shortcut takes
            parts = [run] * len(run.job.split(run.job.by_value))
        traced = sorted({*run.inputs[1], *parts[0].inputs[2]})
        context = self._context(portion, traced)
        labels = [part.label for part in run.job.split(run.job.by_value)]
        programs = {label: part.fingerprint() for label, part in zip(labels, parts, strict=True)}
        of_lanes = [labels[part] for part in run.job.part_of_each_lane()]
        self._identities[run] = _Identity(traced, context, run.job.lane_keys(), of_lanes, programs)
        stored = self._shared_data.get(self._environment)
        if portion.shared and stored not in (None, portion.hashes()[0]):
            self.folder.refuse("the data differ")
        # Problems that are made in Python may each have a program of their own.
        if portion.shared or portion.recipe is not None:
            self._require_same_programs(run, self._programs.get(context, {}))
        list(self._candidates(run, portion))

    def _context(self, portion: Portion, traced: list[str]) -> str:
        shapes = [(leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(portion.shapes)]
        return archives.short_hash(self._environment, shapes, traced)

    def _programs_as_stored(
        self, run: TracedRun, portion: Portion, header: Json, row: int, lanes: np.ndarray
    ) -> dict[str, str | None]:
        """The fingerprints of these lanes, with the axes traced that were traced for the file."""
        identity = self._identities[run]
        if (traced := header.get("traced", identity.traced)) == identity.traced:
            return {identity.labels[i]: identity.programs[identity.labels[i]] for i in lanes}
        programs: dict[str, str | None] = {}
        for lane in lanes:
            values = {**portion.instances.values(row), **run.job.values(lane)}
            del values["seed"]
            static = {name: value for name, value in values.items() if name not in traced}
            if (label := label_of(run.job.name, static)) not in programs:
                try:
                    programs[label] = run.traced_otherwise(values, traced).fingerprint()
                except Exception:  # it could be traced so then, and so has changed
                    programs[label] = None
        return programs

    def _has_same_programs(
        self, run: TracedRun, portion: Portion, header: Json, row: int, lanes: np.ndarray
    ) -> bool:
        """False if other software may explain a difference. Any other difference is refused."""
        stored = header["programs"]
        for label, program in self._programs_as_stored(run, portion, header, row, lanes).items():
            # A label tells 1 from 1.0, as a lane's key does not.
            if program not in ([stored[label]] if label in stored else stored.values()):
                if header["context"] == self._context(portion, header.get("traced", [])):
                    self._refuse_program(label)
                return False
        return True

    def _refuse_program(self, label: str) -> NoReturn:
        self.folder.refuse(f"the optimizer {label}, the loss or a metric computes something else")

    def _require_same_programs(self, run: TracedRun, stored: Mapping[str, str]) -> None:
        for label, program in self._identities[run].programs.items():
            if stored.get(label, program) != program:
                self._refuse_program(label)

    def _header(
        self, run: TracedRun, portion: Portion, rows: np.ndarray, lanes: np.ndarray
    ) -> Json:
        identity, hashes = self._identities[run], portion.hashes()
        labels = dict.fromkeys(identity.labels[lane] for lane in lanes)
        return {
            "environment": self._environment,
            "context": identity.context,
            "traced": identity.traced,
            "instances": self._instance_keys(portion.instances.take(rows)),
            "data": [hashes[row] for row in rows],
            "recipe": portion.recipe,
            "shared": portion.shared,
            "lanes": [identity.keys[lane] for lane in lanes],
            "programs": {label: identity.programs[label] for label in labels},
        }

    def save(
        self,
        run: TracedRun,
        portion: Portion,
        rows: np.ndarray,
        lanes: np.ndarray,
        outcome: Outcome,
    ) -> None:
        header = self._header(run, portion, rows, lanes)
        header |= {"steps": self.folder.recorded, "route": outcome.route}
        header |= {"fell_back": outcome.fell_back}
        arrays = archives.numbered("metric", outcome.metrics)
        arrays |= archives.numbered("leaf", outcome.params) | {"diverged": outcome.diverged}
        name = archives.short_hash(header["instances"], header["lanes"], header["steps"])
        self.folder.claim()
        archives.write_archive(self.folder.path / f"{name}.npz", header, arrays)

    def state_file(
        self,
        run: TracedRun,
        portion: Portion,
        rows: np.ndarray,
        lanes: np.ndarray,
        how: Json,
        resumes: bool,
    ) -> StateFile:
        """`how` says in what program the runs are carried out, so that they can go on in it."""
        keys = [self._identities[run].keys[lane] for lane in lanes]
        name = archives.short_hash(self._instance_keys(portion.instances.take(rows)), keys)
        return StateFile(
            self.folder.path / f"{name}{_STATE_SUFFIX}",
            lambda: {**self._header(run, portion, rows, lanes), "how": how},
            self.folder.claim,
            resumes,
        )

    def _candidates(self, run: TracedRun, portion: Portion) -> Iterator[_Candidate]:
        """The files that hold some of these runs."""
        keys = self._instance_keys(portion.instances)
        files = {path: header for key in keys for path, header in self._files.get(key, ())}
        places = {key: lane for lane, key in enumerate(self._identities[run].keys)} if files else {}
        for path, header in files.items():
            rows = _pairs({key: row for row, key in enumerate(keys)}, header["instances"])
            self._require_same_data(portion, header, rows)
            if header["context"] == self._identities[run].context:
                self._require_same_programs(run, header["programs"])
            if len(lanes := _pairs(places, header["lanes"])):
                # One batch vouches for an optimizer, but not for other seeds' data.
                others = self._other_data(portion, header, rows)
                doubts = {header["instances"][i] + str(header["data"][i]) for _, i in others}
                if not self._has_same_programs(run, portion, header, rows[0, 0], lanes[:, 0]):
                    known = (run.job.label, header["context"], header["programs"])
                    is_upgrade = header["environment"] != self._environment
                    doubts.add(archives.short_hash(*known) if is_upgrade else path.name)
                if "traced" not in header and (
                    run.draws_by_rbg or "rbg" in str(run.trajectory.key.dtype)
                ):
                    doubts.add(path.name)  # the release that wrote it drew by batch, not by seed
                yield _Candidate(path, header, rows, lanes, doubts)

    def _other_data(self, portion: Portion, header: Json, rows: np.ndarray) -> list[np.ndarray]:
        """Those of the pairs of rows whose data are not known to be the same."""
        if portion.recipe is not None and portion.recipe == header["recipe"]:
            return []
        return [pair for pair in rows if portion.hashes()[pair[0]] != header["data"][pair[1]]]

    def _require_same_data(self, portion: Portion, header: Json, rows: np.ndarray) -> None:
        if header["environment"] == self._environment:
            for here, _ in self._other_data(portion, header, rows):
                self.folder.refuse(f"the data differ ({portion.instances.describe(here).lower()})")

    def finished(self, run: TracedRun, portion: Portion) -> Iterator[Found]:
        for path, header, rows, lanes, doubts in list(self._candidates(run, portion)):
            if "how" in header or header["steps"] != self.folder.recorded:
                continue
            if (arrays := archives.read_arrays(path)) is None:
                continue  # a damaged file is recomputed
            metrics, params = (archives.in_order(prefix, arrays) for prefix in ("metric", "leaf"))
            how = header["route"], header["fell_back"]
            outcome = Outcome(metrics, params, arrays["diverged"], *how)
            taken = outcome.take(rows[:, 1], lanes[:, 1])
            yield Found(rows[:, 0], lanes[:, 0], taken, doubts - self.proven)

    def unfinished(self, run: TracedRun, portion: Portion) -> Iterator[tuple[Found, Json]]:
        """Each saved state that lies wholly within these runs, with the program that it is for.

        Its outcome holds the metrics so far.
        """
        recorded = self.folder.recorded
        for path, header, rows, lanes, doubts in list(self._candidates(run, portion)):
            whole = (len(rows), len(lanes)) == (len(header["instances"]), len(header["lanes"]))
            if not ("how" in header and whole and (arrays := archives.read_arrays(path))):
                continue
            known = [(recorded.index(s), i) for i, s in enumerate(header["steps"]) if s in recorded]
            here, there = np.transpose(known)
            *metrics, _ = (np.moveaxis(x[there], 0, 2) for x in archives.in_order("record", arrays))
            diverged = np.zeros(metrics[0].shape[:2] if metrics else (len(rows), len(lanes)), bool)
            outcome = Outcome(metrics, [], diverged, header["how"]["route"], False, here)
            taken = outcome.take(rows[:, 1], lanes[:, 1])
            yield Found(rows[:, 0], lanes[:, 0], taken, doubts - self.proven), header["how"]


def _pairs(places: Mapping[str, int], stored: list[str]) -> np.ndarray:
    pairs = [(places[key], there) for there, key in enumerate(stored) if key in places]
    return np.array(pairs, int).reshape(-1, 2)
