"""Results on disk, as NetCDF."""

import os
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from implicit_norms.sweeps.results import FORMAT_VERSION

if TYPE_CHECKING:
    import xarray


def save_results(result: "xarray.Dataset", path: str | os.PathLike[str]) -> None:
    """Write a sweep's dataset as NetCDF 4. An existing file is replaced whole or not at all.

    >>> import tempfile, implicit_norms as inorm
    >>> result = inorm.sweep(inorm.LinearProblem([[1.0]], [4.0]), {"gd": inorm.pgd(0.5)}, steps=2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     inorm.save_results(result, f"{folder}/results.nc")
    ...     inorm.load_results(f"{folder}/results.nc").equals(result)
    True
    """
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        stamped = result.assign_attrs({"format_version": FORMAT_VERSION, **result.attrs})
        stamped.to_netcdf(partial, engine="h5netcdf")
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def load_results(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Read what `save_results` or `implicit-norms run` wrote, in this or any earlier release."""
    import xarray

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no results file at {path}.")
    try:
        result = xarray.load_dataset(path, engine="h5netcdf")
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is not a readable NetCDF 4 file: {error}") from error
    version = result.attrs.get("format_version")
    if version is None:
        raise ValueError(f"{path} has no format_version, so it is not a sweep's result.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade implicit-norms."
        )
    return result
