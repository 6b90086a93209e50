"""The files that `run` and `reproduce` write, and how they know them again."""

from pathlib import Path

import h5netcdf
import numpy as np
import xarray as xr

from implicit_norms.experiments.checkpoints import move_unused
from implicit_norms.experiments.schema.errors import ConfigError
from implicit_norms.reports.folders import ResultFolder, is_marked
from implicit_norms.sweeps.storage import load_results

RESULTS, CLAIMS = "results.nc", "claims.csv"
_CLAIMS_HEADER = "experiment,claim,paper,measured,verdict\n"
# Written into every file of a result, so that a later run knows which ones it may replace.
SIGNATURE = "implicit-norms run"


def _attribute(path: Path, name: str) -> str:
    try:
        with h5netcdf.File(path, "r") as file:
            return str(file.attrs.get(name, ""))
    except (OSError, ValueError):
        return ""


def _holds(new: xr.Dataset, old: xr.Dataset) -> bool:
    """Whether every number of `old` is in `new`, as after more seeds, values or optimizers."""
    part = new.sel({axis: old[axis].values for axis in old.indexes})
    return all(
        part[name].dims == values.dims
        and np.all(np.isclose(part[name].values, values.values, atol=0) | np.isnan(values.values))
        for name, values in old.data_vars.items()
        if values.dtype.kind == "f"
    )


class RunFolder(ResultFolder):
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
        move_unused(self.path, kept)

    def optional_files(self) -> list[str]:
        return [*_attribute(self.path / RESULTS, "figures").split(), CLAIMS, RESULTS]
