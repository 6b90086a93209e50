"""The observer that stores runs, and that says which of a task's runs are stored already.

A run is known by its seed and its values, never by how it was batched. Whether a stored run is the
one that is asked for rests on what it computes: on hashes of its data and of its traced program.

- If they are equal, it is, whichever software or device made it.
- If they differ under the same software and device, the call is refused.
- Other software may trace the same run differently. Then the stored runs come with `doubts`. The
  driver recomputes one batch for each, and it must agree up to rounding.
"""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from implicit_norms.core.types import Json
from implicit_norms.routes.choice import Attempt
from implicit_norms.sweeps.observers import Observer, Report
from implicit_norms.sweeps.outcomes import Layout, Leaves, Outcome, Values
from implicit_norms.sweeps.plan import Group, Task
from implicit_norms.sweeps.plan.jobs import Points, label_of
from implicit_norms.sweeps.plan.sources import Portion
from implicit_norms.sweeps.plan.traces import TracedRun
from implicit_norms.sweeps.store import files, old_formats
from implicit_norms.sweeps.store.folder import Folder

# Raise it when a change of ours makes any run trace differently. Otherwise that change would be
# taken for the user's, and their checkpoint refused.
TRACE_REVISION = 2
# Two computations of a run agree within this share of its largest value, plus so many times what a
# change of the data in their last bits does to it.
_AGREEMENT, _ROUNDINGS = 1e-5, 30
_NUDGES = 8  # the most such changes that are tried
# The key of an instance whose runs are the same for every seed.
_ANY_SEED = "any"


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


class Checkpoint(Observer):
    """`proven` holds the doubts that a recomputed batch has removed."""

    keeps_runs = True

    def __init__(self, folder: Folder, same_seeds: bool) -> None:
        self.folder, self._same_seeds = folder, same_seeds
        self._environment = files.short_hash(files.provenance(folder.device), TRACE_REVISION)
        self._identities: dict[TracedRun, _Identity] = {}
        self._files: dict[str, list[tuple[Path, Json]]] = collections.defaultdict(list)
        self._programs: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self._shared_data: dict[str, str] = {}
        self.proven: set[str] = set()
        for path in sorted(folder.path.glob("*.npz")):
            if header := files.read_header(path):
                self._index(path, header)

    def _index(self, path: Path, header: Json) -> None:
        header = old_formats.header_of_format_2(header)
        header["lanes"] = _of_optimizer(header["lanes"], header["instances"][0])
        for key in header["instances"]:
            self._files[key].append((path, header))
        self._programs[header["context"]] |= header["programs"]
        if header["shared"]:
            self._shared_data[header["environment"]] = header["data"][0]

    def _instance_keys(self, instances: Points) -> list[str]:
        texts = instances.texts()
        return [
            _ANY_SEED if self._same_seeds else json.dumps(each, sort_keys=True) for each in texts
        ]

    def order_of(self, group: Group) -> np.ndarray:
        """An order of the instances in which those that the folder knows come together."""
        if self.folder.format_1:
            chunks = old_formats.chunks_of_format_1(self.folder, group, self._same_seeds)
            for path, header, instances in chunks:
                self._index(path, {**header, "instances": self._instance_keys(instances)})
        unknown = [key not in self._files for key in self._instance_keys(group.instances)]
        return np.argsort(unknown, kind="stable")

    def expect(self, task: Task) -> None:
        """Refuses a job that the folder knows with other fixed data or another program."""
        run, portion = task.run, task.portion
        if run in self._identities:
            return
        try:
            parts = run.parts()
        except ValueError:  # the general route may refuse a size that a shortcut takes
            parts = [run] * len(run.job.split(run.job.by_value))
        traced = sorted({*run.inputs[1], *parts[0].inputs[2]})
        context = self._context(portion, traced)
        labels = [part.label for part in run.job.split(run.job.by_value)]
        programs = {label: part.fingerprint() for label, part in zip(labels, parts, strict=True)}
        of_lanes = [labels[part] for part in run.job.part_of_each_lane]
        keys = _of_optimizer(run.job.lane_keys(), self._instance_keys(portion.instances)[0])
        self._identities[run] = _Identity(traced, context, keys, of_lanes, programs)
        stored = self._shared_data.get(self._environment)
        if portion.shared and stored not in (None, portion.hashes[0]):
            self.folder.refuse("the data differ")
        # Problems that are made in Python may each have a program of their own.
        if portion.shared or portion.recipe is not None:
            self._require_same_programs(run, self._programs.get(context, {}))
        list(self._candidates(run, portion))

    def _context(self, portion: Portion, traced: list[str]) -> str:
        shapes = [(leaf.shape, str(leaf.dtype)) for leaf in jax.tree.leaves(portion.shapes)]
        return files.short_hash(self._environment, shapes, traced)

    def _programs_as_stored(
        self, run: TracedRun, portion: Portion, header: Json, row: int, lanes: np.ndarray
    ) -> dict[str, str | None]:
        """The fingerprints of these lanes, with the axes traced that were traced for the file."""
        identity = self._identities[run]
        if (traced := header.get("traced", identity.traced)) == identity.traced:
            return {identity.labels[i]: identity.programs[identity.labels[i]] for i in lanes}
        programs: dict[str, str | None] = {}
        for lane in lanes:
            values = {
                **portion.instances.values(row),
                **run.job.static,
                **run.job.lanes.values(lane),
            }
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

    def observe(self, report: Report) -> None:
        """Writes a state, or finished runs, or both. Their file is named by which runs they are."""
        run, portion, outcome = report.task.run, report.task.portion, report.outcome
        if not (report.is_new and (outcome.finished or outcome.state)):
            return
        identity, values = self._identities[run], outcome.values
        labels = dict.fromkeys(identity.labels[lane] for lane in outcome.lanes)
        header = {
            "environment": self._environment,
            "context": identity.context,
            "traced": identity.traced,
            "instances": self._instance_keys(portion.instances.take(outcome.rows)),
            "data": [portion.hashes[row] for row in outcome.rows],
            "recipe": portion.recipe,
            "shared": portion.shared,
            "lanes": [identity.keys[lane] for lane in outcome.lanes],
            "programs": {label: identity.programs[label] for label in labels},
            "steps": self.folder.recorded[: outcome.records],
            "route": outcome.route,
            "answer": int(outcome.attempt.answer),
            "fell_back": outcome.fell_back,
        }
        arrays = files.numbered("metric", values.metrics) | {"diverged": values.diverged}
        runs = header["instances"], header["lanes"]
        state_file = self.folder.path / f"{files.short_hash(*runs)}.state.npz"
        self.folder.claim()
        if leaves := outcome.state and outcome.state({}):
            state = {f"state {path}": leaf for path, leaf in leaves.items()}
            state |= files.numbered("losses", jax.tree.leaves(values.losses))
            files.write_archive(state_file, header | {"step": outcome.step}, arrays | state)
        if outcome.finished:
            arrays |= files.numbered("leaf", values.params)
            arrays |= files.numbered("model", values.model_state)
            name = files.short_hash(*runs, header["steps"])
            files.write_archive(self.folder.path / f"{name}.npz", header, arrays)
            if not leaves:
                state_file.unlink(missing_ok=True)

    def _candidates(self, run: TracedRun, portion: Portion) -> Iterator[_Candidate]:
        """The files that hold some of these runs."""
        instances = _places(self._instance_keys(portion.instances))
        instances[_ANY_SEED] = list(range(portion.instances.size))
        held = {path: header for key in instances for path, header in self._files.get(key, ())}
        places = _places(self._identities[run].keys if held else [])
        for path, header in held.items():
            rows = _pairs(instances, header["instances"])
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
                    doubts.add(files.short_hash(*known) if is_upgrade else path.name)
                uses_rbg = run.draws_by_rbg or "rbg" in str(run.trajectory.key.dtype)
                if uses_rbg and "traced" not in header:
                    doubts.add(path.name)  # the release that wrote it drew by batch, not by seed
                yield _Candidate(path, header, rows, lanes, doubts)

    def _other_data(self, portion: Portion, header: Json, rows: np.ndarray) -> list[np.ndarray]:
        """Those of the pairs of rows whose data are not known to be the same."""
        if portion.recipe is not None and portion.recipe == header["recipe"]:
            return []
        return [pair for pair in rows if portion.hashes[pair[0]] != header["data"][pair[1]]]

    def _require_same_data(self, portion: Portion, header: Json, rows: np.ndarray) -> None:
        if header["environment"] == self._environment:
            for here, _ in self._other_data(portion, header, rows):
                self.folder.refuse(f"the data differ ({portion.instances.describe(here).lower()})")

    def stored(self, task: Task) -> list[Outcome]:
        """The task's runs in each file that has all their records so far, and is not damaged."""
        found = []
        for path, header, rows, lanes, doubts in self._candidates(task.run, task.portion):
            if outcome := self._read(path, header):
                outcome = outcome.picking(rows[:, 1], lanes[:, 1])
                here = {"rows": rows[:, 0], "lanes": lanes[:, 0], "doubts": frozenset(doubts)}
                found.append(dataclasses.replace(outcome, **here))  # type: ignore[arg-type]
        return found

    def _read(self, path: Path, header: Json) -> Outcome | None:
        recorded, steps, finished = self.folder.recorded, header["steps"], "step" not in header
        step = header.get("step", steps[-1])
        wanted = [each for each in recorded if each <= step]
        if step > recorded[-1] or not set(wanted) <= set(steps) or (finished and steps != recorded):
            return None
        arrays = files.read_arrays(path, "metric", "diverged", "losses", "leaf", "model", "record")
        if arrays is None:
            return None
        arrays = old_formats.arrays_of_format_2(arrays, len(steps))
        values = Values(
            files.in_order("metric", arrays), arrays["diverged"], arrays.get("losses 0")
        )
        places = np.searchsorted(steps, wanted)
        values = jax.tree.map(lambda x: x[:, :, places], values)
        return Outcome(
            rows=np.arange(len(header["instances"])),
            lanes=np.arange(len(header["lanes"])),
            step=step,
            values=values._replace(
                params=files.in_order("leaf", arrays),
                model_state=files.in_order("model", arrays),
            ),
            attempt=Attempt((header["route"],), header["answer"]),
            fell_back=header["fell_back"],
            finished=finished,
            state=None if finished else functools.partial(_read_state, path, header),
        )

    def require_agreement(
        self, task: Task, stored: Outcome, recomputed: Callable[[Task], Outcome]
    ) -> None:
        """Refuses stored runs that differ from a new computation by more than rounding explains.

        Runs on data that differ in their last bits show how far each run amplifies rounding, as a
        long one of Adam does without bound. When that sets in is chance, so one is not enough.
        """
        fresh = recomputed(task)
        wrong = _disagreeing(stored, fresh, fresh)
        for seed in range(_NUDGES):
            if wrong.any():
                nudged = dataclasses.replace(task, portion=task.portion.nudged(seed))
                wrong &= _disagreeing(stored, fresh, recomputed(nudged))
        for row in stored.rows[wrong.any(axis=1)]:
            self.folder.refuse(
                f"the optimizer {task.run.job.label} does not reproduce it on these data "
                f"({task.portion.instances.describe(row).lower()}). One of them has changed, or an "
                "upgrade has changed what it computes"
            )
        self.proven |= stored.doubts


def _of_optimizer(lane_keys: list[str], instance_key: str) -> list[str]:
    """Without the problem's axes, which a job holds only if they happen to be static in it."""
    shared = {} if instance_key == _ANY_SEED else json.loads(instance_key)
    if not shared.keys() - {"seed"}:
        return lane_keys
    return [
        json.dumps([name, {k: v for k, v in values.items() if k not in shared}], sort_keys=True)
        for name, values in map(json.loads, lane_keys)
    ]


def _places(keys: Sequence[str]) -> dict[str, list[int]]:
    """Several trials may be the same run."""
    places = collections.defaultdict(list)
    for place, key in enumerate(keys):
        places[key].append(place)
    return places


def _pairs(places: Mapping[str, list[int]], stored: list[str]) -> np.ndarray:
    there = {key: index for index, key in enumerate(stored)}
    pairs = sorted((here, index) for key, index in there.items() for here in places.get(key, ()))
    return np.array(pairs, int).reshape(-1, 2)


def _read_state(path: Path, header: Json, layout: Layout) -> Leaves | None:
    # Another call that shares the folder may have replaced the file since.
    if (files.read_header(path) or {}).get("step") != header["step"]:
        return None
    if "how" in header:
        return old_formats.state_of_format_2(path, header, layout)
    arrays, leaves = files.read_arrays(path, "state ") or {}, {}
    for name, (like, _) in layout.items():
        leaf = arrays.get(f"state {name}")
        if leaf is None or (leaf.shape[2:], leaf.itemsize) != (like.shape, like.dtype.itemsize):
            return None
        leaves[name] = leaf.view(like.dtype)  # NumPy's format has no name for bfloat16
    return leaves


def _disagreeing(stored: Outcome, fresh: Outcome, nudged: Outcome) -> np.ndarray:
    """For each row and lane, whether the stored run differs by more than rounding."""
    count, each = stored.records, [outcome.values for outcome in (stored, fresh, nudged)]
    diverged = [values.diverged[:, :, count - 1] for values in each]
    wrong = (diverged[0] != diverged[1]) & (diverged[1] == diverged[2]) & stored.finished
    calm = ~np.any(diverged, axis=0)
    arrays = [
        [*(x[:, :, :count] for x in values.metrics), *(values.params if stored.finished else ())]
        for values in each
    ]
    if [x.shape for x in arrays[0]] != [x.shape for x in arrays[1]]:
        return np.ones_like(wrong)
    for index, (old, new, other) in enumerate(zip(*arrays, strict=True)):
        has_steps = index < len(stored.values.metrics)
        wrong[calm] |= ~_agree(old[calm], new[calm], other[calm], has_steps)
    return wrong


def _agree(old: np.ndarray, new: np.ndarray, nudged: np.ndarray, has_steps: bool) -> np.ndarray:
    """For arrays with a row for each run."""

    def largest(values: np.ndarray) -> np.ndarray:
        axes = tuple(range(1, values.ndim))
        return np.max(values, axes, keepdims=True, where=np.isfinite(values), initial=0)

    old, new, nudged = (x.astype(float) for x in (old, new, nudged))
    with np.errstate(invalid="ignore"):
        floor, noise = _AGREEMENT * largest(np.abs(new)), np.abs(nudged - new)
        allowed = _ROUNDINGS * largest(noise)
        if has_steps:  # until rounding has begun to show, it excuses nothing
            allowed = allowed * np.maximum.accumulate(noise > floor / _ROUNDINGS, axis=1)
        close = np.abs(old - new) <= floor + allowed
    close |= (old == new) | (np.isnan(old) & np.isnan(new))
    return close.all(axis=tuple(range(1, close.ndim)))
