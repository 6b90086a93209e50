"""The `--out` folder of a config: what it holds, and how a later run knows its own work there.

  results.nc, report.html, claims.csv, *.png   replaced together, by `RunFolder`
  .checkpoint/KEY-N/                           the runs of one call of `sweep`
  earlier-N/                                   a result that a later one did not contain

Two hashes name the work. `settings_key` covers all that a result depends on, and is stamped into
results.nc, so that `reproduce` can skip a finished experiment. `growth_key` leaves out what may
grow, such as the seeds and the optimizers, and names the checkpoints. It only narrows the search:
`sweep` itself decides whether a folder holds its runs.

Both hash the `repr` of the checked tables, and users' folders bear them. So they must not change
for a config that a release accepted. Do not rename or reorder a key, change its default, or rename
a class whose instance is a key's value, such as a schedule. List each new key in `_LATER`.
"""

import contextlib
import hashlib
import itertools
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import h5netcdf
import numpy as np
import xarray as xr

from implicit_norms.experiments.building.sources import Points
from implicit_norms.experiments.schema.config import Config
from implicit_norms.experiments.schema.keys import ConfigError, Keys
from implicit_norms.reports.folders import ResultFolder, is_marked
from implicit_norms.sweeps.store.files import load_results
from implicit_norms.sweeps.store.folder import AnotherSweep

# These keys came after the first release, and count only where a config sets them.
_LATER = {
    "data": ("classes", "transpose", "nonzeros", "teacher_damping"),
    "network": ("parameterization",),
    "training": ("start", "keep_state", "stop_at_loss", "prune"),
    "optimizers": ("weight_decay", "schedule", "norm", "potential", "ball_norm"),
    "natural_gradient": ("by_kernel", "line_search"),
}
# These grow, or act only on finished runs.
_MAY_CHANGE = ("seeds", "steps", "record", "keep_state", "select_by", "compare", "diverges_above")


def _plain(keys: Keys | None) -> dict[str, object]:
    """A table's values by key, in the order of their declaration."""
    if keys is None:
        return {}
    unused = set(itertools.chain(*_LATER.values())) - keys.model_fields_set
    values = {name: value for name, value in keys if name not in unused}
    return values | {"dimension": keys.dimension} if isinstance(keys, Points) else values


class _WithAxes(NamedTuple):
    """Prints a table as release 0.1.0 printed its own class for one, since that text is hashed."""

    keys: Keys

    def __repr__(self) -> str:
        axes = self.keys.axes
        fixed = {name: value for name, value in _plain(self.keys).items() if name not in axes}
        return f"Tunable(fixed={fixed}, axes={axes})"


def _hashed(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def growth_key(case: Config, *place: object) -> str:
    """Returns a sweep's name without what may grow. `sweep` itself tells changed optimizers.

    `place` tells apart the sweeps of one config: the case's name, and the optimizer if it is alone.
    """
    free = {*case.data.axes, *_MAY_CHANGE}
    tables = map(_plain, (case.data, case.features, case.network, case.training))
    return _hashed((place, [{n: v for n, v in table.items() if n not in free} for table in tables]))


def settings_key(config: Config) -> str:
    """Returns a hash of the settings. Texts, claims and the look of figures are no part of it.

    Two kinds of figure do count, since they add a variable to the result: boundaries need the
    weights, and `predicted` the theory's curve.
    """
    parts = [
        (
            name,
            _WithAxes(case.data),
            *map(_plain, (case.features, case.network, case.training)),
            {label: _WithAxes(keys) for label, keys in case.optimizers.items()},
        )
        for name, case in config.cases.items() or [(None, config)]
    ]
    # The tables hold the columns' values. Their names tell them from a grid of the same lists.
    return _hashed((parts, [config.draws_weights, config.draws_predictions, *config.columns]))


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

    def sweep(self, run: Callable[..., xr.Dataset], key: str, place: str) -> xr.Dataset:
        """Calls `run` with the newest checkpoint of this key that accepts it, or else a new one.

        Release 0.1.0 kept the same sweep at `place`, within a folder named after all the settings.
        """
        known = sorted(self._root.glob(f"{key}-*"), key=lambda path: -path.stat().st_mtime)
        names = (self._root / f"{key}-{number}" for number in itertools.count())
        unused = (path for path in names if not path.exists())
        if (self._released / place).is_dir():
            self._root.mkdir(exist_ok=True)
            known.insert(0, (self._released / place).rename(next(unused)))
            for emptied in (*self._released.iterdir(), self._released):
                with contextlib.suppress(OSError):
                    emptied.rmdir()
        for folder in known:
            with contextlib.suppress(AnotherSweep):
                return self._run_in(folder, run)
        return self._run_in(next(unused), run)

    def _run_in(self, folder: Path, run: Callable[..., xr.Dataset]) -> xr.Dataset:
        result = run(checkpoint=folder)
        self._used.add(folder)
        return result

    @contextlib.contextmanager
    def tidied(self) -> Iterator[None]:
        """The context for all the sweeps of one run.

        Only when all have finished does it mark which folders they used. `RunFolder.hand_over` then
        moves the others along with the earlier result.
        """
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


RESULTS, CLAIMS = "results.nc", "claims.csv"
_CLAIMS_HEADER = "experiment,claim,paper,measured,verdict\n"
# Written into every file of a result, so that a later run knows which ones it may replace.
SIGNATURE = "implicit-norms run"


def _attribute(path: Path, name: str) -> str:
    """One attribute of a NetCDF file, or nothing if it is no such file. No arrays are read."""
    try:
        with h5netcdf.File(path, "r") as file:
            return str(file.attrs.get(name, ""))
    except (OSError, ValueError):
        return ""


def _holds(new: xr.Dataset, old: xr.Dataset) -> bool:
    """Whether every number of `old` is in `new`, as after more seeds, values or optimizers.

    Numbers need only be close, since a run in a batch of another width may round differently. A
    coordinate that `new` lacks is a KeyError, which the caller takes for a no.
    """
    part = new.sel({axis: old[axis].values for axis in old.indexes})
    return all(
        part[name].dims == values.dims
        and np.all(np.isclose(part[name].values, values.values, atol=0) | np.isnan(values.values))
        for name, values in old.data_vars.items()
        if values.dtype.kind == "f"
    )


class RunFolder(ResultFolder):
    """The folder of `run` or of `reproduce`, whose files all bear a signature or a known header."""

    work, refusal = "run", ConfigError

    def wrote(self, file: Path) -> bool:
        if file.name == RESULTS:
            return _attribute(file, "generator") == SIGNATURE
        return is_marked(file, _CLAIMS_HEADER if file.name == CLAIMS else SIGNATURE)

    def is_repeated_in(self, new: Path) -> bool:
        # Numbers decide, not configs: a data file can change under an unchanged config.
        if not (self.path / RESULTS).exists() and not (new / RESULTS).exists():
            return True  # the index of `reproduce` is made anew from its experiments' folders
        try:
            return _holds(load_results(new / RESULTS), load_results(self.path / RESULTS))
        except (FileNotFoundError, KeyError, TypeError, ValueError):
            return False

    def hand_over(self, kept: Path) -> None:
        """Moves the sweeps that the last run did not use, so that they resume with `--out kept`."""
        for mark in list((self.path / FOLDER).glob(f"*/{_UNUSED}")):
            (kept / FOLDER).mkdir(exist_ok=True)
            mark.parent.rename(kept / FOLDER / mark.parent.name)

    def optional_files(self) -> list[str]:
        """A config that loses a figure or its claims must not leave their old files behind."""
        return [*_attribute(self.path / RESULTS, "figures").split(), CLAIMS, RESULTS]
