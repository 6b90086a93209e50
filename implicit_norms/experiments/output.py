"""The files that `run` and `reproduce` write, and how they know them again."""

from pathlib import Path

import h5netcdf

from implicit_norms.experiments.schema.errors import ConfigError
from implicit_norms.reports.folders import ResultFolder, is_marked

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


class RunFolder(ResultFolder):
    work, refusal = "run", ConfigError

    def wrote(self, file: Path) -> bool:
        if file.name == RESULTS:
            return _attribute(file, "generator") == SIGNATURE
        return is_marked(file, _CLAIMS_HEADER if file.name == CLAIMS else SIGNATURE)

    def optional_files(self) -> list[str]:
        return [*_attribute(self.path / RESULTS, "figures").split(), CLAIMS]
