"""The runs that an `--out` folder keeps, so that a config resumes and grows."""

import contextlib
import itertools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import xarray as xr

from implicit_norms.experiments.schema.config import Config
from implicit_norms.experiments.schema.identity import settings_key
from implicit_norms.sweeps.folders import AnotherSweep

FOLDER = ".checkpoint"
# These mark the sweeps of the last run that finished, and those that only earlier ones used.
_FINISHED, _UNUSED = "finished", "unused"


class Checkpoints:
    """A folder for each sweep of a config.

    No runs are ever deleted. Those of an earlier finished run that the last one did not use go
    with their result. So an interrupted run stays resumable, whatever else is run in the meantime.
    """

    def __init__(self, config: Config, out: Path) -> None:
        self._root = out / FOLDER
        self._released = out / f"{FOLDER}-{settings_key(config)}"
        self._used: set[Path] = set()

    def sweep(self, run: Callable[[Path], xr.Dataset], key: str, place: str) -> xr.Dataset:
        """Returns `run` of the newest folder of this key that accepts it, or else of a new one.

        Release 0.1.0 kept the same sweep at `place`, within a folder named after all the settings.
        """
        known = sorted(self._root.glob(f"{key}-*"), key=lambda path: -path.stat().st_mtime)
        names = (self._root / f"{key}-{number}" for number in itertools.count())
        unused = (path for path in names if not path.exists())
        if (self._released / place).is_dir():
            self._root.mkdir(exist_ok=True)
            known.insert(0, (self._released / place).rename(next(unused)))
            _remove_empty(self._released)
        for folder in known:
            with contextlib.suppress(AnotherSweep):
                return self._run_in(folder, run)
        return self._run_in(next(unused), run)

    def _run_in(self, folder: Path, run: Callable[[Path], xr.Dataset]) -> xr.Dataset:
        result = run(folder)
        self._used.add(folder)
        return result

    @contextlib.contextmanager
    def tidied(self) -> Iterator[None]:
        """The context for all the sweeps of one run."""
        try:
            yield
        except (ValueError, MemoryError):
            if not any(self._root.rglob("*.npz")):  # a refused run leaves nothing behind
                shutil.rmtree(self._root, ignore_errors=True)
                with contextlib.suppress(OSError):
                    self._root.parent.rmdir()
            raise
        for mark in list(self._root.glob(f"*/{_FINISHED}")):
            mark.replace(mark.with_name(_UNUSED))
        for folder in self._used:
            (folder / _UNUSED).unlink(missing_ok=True)
            (folder / _FINISHED).touch()


def move_unused(out: Path, kept: Path) -> None:
    """Moves the sweeps that the last run did not use, so that they resume with `--out kept`."""
    for mark in list((out / FOLDER).glob(f"*/{_UNUSED}")):
        (kept / FOLDER).mkdir(exist_ok=True)
        mark.parent.rename(kept / FOLDER / mark.parent.name)


def _remove_empty(root: Path) -> None:
    for folder in (*root.iterdir(), root):
        with contextlib.suppress(OSError):
            folder.rmdir()
