"""A checkpoint folder as a whole: whose it is, its settings, and its finished result.

`sweep.json` holds the settings that all runs in the folder share. Among them are the recorded steps
of each length that the sweep has had, since a longer run cannot record its past anew. Which runs
are there is left to the files' own headers, so two calls can write into one folder.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from implicit_norms.core.types import Device, Json
from implicit_norms.sweeps.store.files import (
    as_netcdf,
    load_results,
    provenance,
    read_header,
    require_readable,
    write_atomically,
)

if TYPE_CHECKING:
    import xarray

CHECKPOINT_VERSION = 3
# The settings that may not change. Seeds, the grid and the optimizers may, and the fingerprints
# cover `evaluate`.
_FIXED = ("batch_size", "metrics", "keep_params", "route")
_OPENING = b'{\n "format_version": '


class AnotherSweep(ValueError):
    """A checkpoint folder holds runs that are not this call's."""


class Folder:
    """Nothing in it changes before `claim`, so a call that is refused leaves it as it was.

    Attributes:
        recorded: the steps that this call records: those asked for, and a pruner's `rungs`.
        format_1: the settings of the folder's chunks of format 1, if it has any.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        settings: Mapping[str, Json],
        listed: Collection[int],
        rungs: Collection[int],
        device: Device,
    ) -> None:
        self.path, self.device = Path(path), device
        if self.path.is_file():
            raise ValueError(f"checkpoint must be a folder, but {path} is a file.")
        self._settings = json.loads(json.dumps(settings))
        self._claimed = False
        self.recorded: list[int] = sorted({*self._settings["record"], *rungs})
        self.format_1: Json = None
        self._lengths: list[dict[str, list[int]]] = []
        stored = self._stored_record()
        self._require_own_result(stored)
        # Without its runs and settings, nothing can say that a result is this sweep's.
        self._keeps_result = stored is None and (self.path / "results.nc").exists()
        if stored is not None:
            self._accept(stored, listed, rungs)

    def refuse(self, reason: str) -> NoReturn:
        raise AnotherSweep(
            f"The checkpoint in {self.path} belongs to another sweep: {reason}. Use another "
            "folder, or delete it. If that sweep finished, its results.nc still opens."
        )

    def _stored_record(self) -> Json:
        """What `sweep.json` says, if it is whole and has any runs or result to describe.

        Without it the runs are still known by their fingerprints, and it is written again.
        """
        path = self.path / "sweep.json"
        if not path.exists():
            return None
        content, stored = path.read_bytes(), None
        has_runs = any(map(read_header, self.path.glob("*.npz")))
        with contextlib.suppress(ValueError, KeyError, TypeError):
            parsed = json.loads(content)
            version, _ = parsed["format_version"], parsed["settings"]["record"]
            stored = parsed
        if stored is None:
            is_cut_short = _OPENING.startswith(content) or content.startswith(_OPENING)
            if not (has_runs and is_cut_short):
                self._refuse_file(path)
            return None
        require_readable(version, CHECKPOINT_VERSION, self.path)
        return stored if any(self.path.glob("*.npz")) else None

    def _refuse_file(self, path: Path) -> NoReturn:
        raise AnotherSweep(
            f"A checkpoint would replace {path}, which it did not write, or which is damaged. "
            "Move or delete that one file, or use another folder. Stored runs are kept."
        )

    def _receipt(self, content: bytes) -> Path:
        return self.path / f"results-{hashlib.sha256(content).hexdigest()[:20]}.json"

    def _require_own_result(self, stored: Json) -> None:
        path = self.path / "results.nc"
        if not path.exists() or self._receipt(path.read_bytes()).exists():
            return
        if stored is not None:  # format 1 wrote no receipt
            released = stored["settings"] if stored["format_version"] == 1 else stored["format_1"]
            with contextlib.suppress(ValueError):
                written = json.loads(load_results(path).attrs.get("settings", "0"))
                if released and written == released:
                    return
        self._refuse_file(path)

    def _accept(self, stored: Json, listed: Collection[int], rungs: Collection[int]) -> None:
        before, now = stored["settings"], self._settings
        for name in _FIXED:
            if before.get(name) != now[name]:
                self._refuse_setting(name, before)
        self.format_1 = before if stored["format_version"] == 1 else stored["format_1"]
        only_length = {"asked": before["record"], "kept": before["record"]}
        self._lengths = stored.get("lengths") or [only_length]
        for length in self._lengths:
            if length["asked"] == now["record"]:
                if not set(rungs) <= set(length["kept"]):
                    self._refuse_setting("prune", before, ", and the new rungs were not recorded")
                self.recorded = length["kept"]
                return
        past = max((length["kept"] for length in self._lengths), key=lambda steps: steps[-1])
        if now["steps"] <= past[-1]:
            self._refuse_setting("record" if now["steps"] == past[-1] else "steps", before)
        if not before.get("keep_state"):
            self._refuse_setting("steps", before, ", and only keep_state=True lets a run continue")
        # The past cannot be recorded anew, so its own steps stand in for those that it lacks,
        # unless the caller has listed one of those.
        lacking = {step for step in self.recorded if step <= past[-1]} - set(past)
        # A mean over the steps since the last record also holds only between the same records.
        needs_past = lacking or "batch_loss" in (now["metrics"] or ())
        if needs_past and lacking.isdisjoint({*listed, *rungs}):
            self.recorded = past + [step for step in self.recorded if step > past[-1]]

    def _refuse_setting(self, name: str, before: Json, hint: str = "") -> NoReturn:
        self.refuse(
            f"the setting '{name}' differs (it was {json.dumps(before.get(name))[:200]}){hint}"
        )

    def claim(self) -> None:
        """Record this call's settings, before its first file is written."""
        if self._claimed:
            return
        if self._keeps_result:
            content = (self.path / "results.nc").read_bytes()
            write_atomically(self._receipt(content).with_suffix(".nc"), content)
        length = {"asked": self._settings["record"], "kept": self.recorded}
        record = {
            "format_version": CHECKPOINT_VERSION,
            "settings": self._settings,
            "lengths": [*(other for other in self._lengths if other != length), length],
            "format_1": self.format_1,
            **provenance(self.device),
        }
        write_atomically(self.path / "sweep.json", json.dumps(record, indent=1).encode())
        self._claimed = True

    def finish(self, result: "xarray.Dataset") -> None:
        """Write the result, after a receipt by which a later call knows it for the folder's own."""
        self.claim()
        content = as_netcdf(result)
        write_atomically(self._receipt(content), result.attrs["settings"].encode())
        write_atomically(self.path / "results.nc", content)
