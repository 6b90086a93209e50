"""A long run's state on disk, from which it goes on."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from implicit_norms.core.types import Json, PyTree
from implicit_norms.sweeps.archives import (
    in_order,
    numbered,
    read_arrays,
    read_header,
    write_archive,
)
from implicit_norms.training.trajectory import Trajectory


class SavedRun(NamedTuple):
    """The step reached, what was recorded at each step so far, and the loop's state."""

    step: int
    records: dict[int, list[np.ndarray]]
    carry: Sequence[PyTree] = ()


def _is_key(leaf: jax.Array) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _plain(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _is_same_basis(stored: np.ndarray | None, anchor: jax.Array) -> bool:
    """Up to the last few bits, in which other software may differ."""
    now = np.asarray(anchor)
    if stored is None or stored.shape != now.shape:
        return False
    return np.allclose(stored, now, 0, 32 * np.finfo(now.dtype).eps * np.max(np.abs(now)))


@dataclasses.dataclass(frozen=True)
class StateFile:
    """`header` says which runs these are and what computed them. `claim` readies the folder.

    `resumes` says that the checkpoint has found the file to hold an earlier part of these runs.
    """

    path: Path
    header: Callable[[], Json]
    claim: Callable[[], None]
    resumes: bool

    def save(self, trajectory: Trajectory, progress: SavedRun) -> None:
        steps = sorted(progress.records)
        columns = zip(*(progress.records[step] for step in steps), strict=True)
        arrays = numbered("record", [np.stack(column) for column in columns])
        for index, leaf in enumerate(progress.carry):  # as bytes, which serve for any type
            arrays[f"carry {index}"] = np.asarray(_plain(leaf)).ravel().view(np.uint8)
        if trajectory.anchor is not None:
            arrays["anchor"] = np.asarray(trajectory.anchor)
        self.claim()
        write_archive(self.path, {**self.header(), "step": progress.step, "steps": steps}, arrays)

    def load(self, start: Trajectory, recorded: Sequence[int]) -> SavedRun | None:
        """None unless this run can go on from the file."""
        if not self.resumes:
            return None
        header, arrays = read_header(self.path), read_arrays(self.path)
        if header is None or arrays is None:
            return None
        now = self.header()
        if any(header[name] != now[name] for name in ("instances", "lanes", "how")):
            return None
        step, steps, stored = header["step"], header["steps"], in_order("carry", arrays)
        if step > recorded[-1] or not {s for s in recorded if s <= step} <= set(steps):
            return None
        if [x.size for x in stored] != [_plain(leaf).nbytes for leaf in start.start]:
            return None
        if start.anchor is not None and not _is_same_basis(arrays.get("anchor"), start.anchor):
            return None  # the route's basis came out differently
        carry = []
        for raw, like in zip(stored, start.start, strict=True):
            leaf: PyTree = raw.view(_plain(like).dtype).reshape(_plain(like).shape)
            if _is_key(like):
                leaf = jax.random.wrap_key_data(leaf, impl=jax.random.key_impl(like))
            carry.append(leaf)
        columns = in_order("record", arrays)
        return SavedRun(step, {s: [c[i] for c in columns] for i, s in enumerate(steps)}, carry)

    def delete(self) -> None:
        self.path.unlink(missing_ok=True)
