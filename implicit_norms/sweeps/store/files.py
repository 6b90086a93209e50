"""The two kinds of file: a result as NetCDF, and an archive of arrays with a JSON header."""

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import json
import numbers
import os
import urllib.parse
import uuid
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from implicit_norms.core.types import Device, Json

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
# The attribute of a variable whose entries are each stored as JSON text.
_AS_JSON = "stored_as_json"


@functools.cache
def provenance(device: Device) -> dict[str, str]:
    """The device and the package versions, which every stored file records."""
    record = {"device": f"{device.platform}: {device.device_kind}", "jax_version": jax.__version__}
    for package in ("implicit_norms", "optax", "numpy"):
        try:
            record[f"{package}_version"] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            record[f"{package}_version"] = "unknown"
    return record


@contextlib.contextmanager
def _written_atomically(target: Path) -> Iterator[Path]:
    """Yields a path to write, which then becomes `target` whole or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(target: Path, content: bytes) -> None:
    with _written_atomically(target) as partial:
        partial.write_bytes(content)


def require_readable(version: int, newest: int, path: str | os.PathLike[str]) -> None:
    if version > newest:
        raise ValueError(
            f"{path} has format {version}, but this release reads up to {newest}. "
            "Upgrade implicit-norms."
        )


def as_netcdf(result: "xarray.Dataset") -> bytes:
    """The file's bytes. They are made in memory, since HDF5 crashes once a write has failed."""
    # An encoding holds an opened file's types, which the values joined since then may outgrow.
    result = result.drop_encoding()
    objects = {name: each for name, each in result.variables.items() if each.dtype.kind == "O"}
    result = result.assign({name: _storable(each) for name, each in objects.items()})
    # NetCDF reads a slash in a name as a group, and refuses some other characters.
    illegal = sorted(filter(_is_illegal, map(str, {*result.variables, *result.dims})))
    stored = {name: "_" + urllib.parse.quote(name, safe="") for name in illegal}
    attrs = {"format_version": FORMAT_VERSION, **result.attrs}
    if stored:
        attrs["true_names"] = json.dumps({new: old for old, new in stored.items()})
    buffer = io.BytesIO()
    result.rename(stored).assign_attrs(attrs).to_netcdf(buffer, engine="h5netcdf")  # type: ignore[call-overload]
    return buffer.getvalue()


def _storable(variable: "xarray.Variable") -> "xarray.Variable":
    """NetCDF gives a variable one type, so a mixture such as [None, 0.9] needs an encoding."""
    import xarray

    values, attrs = np.asarray(variable.values).ravel().tolist(), variable.attrs
    if not any(all(isinstance(v, kind) for v in values) for kind in (str, numbers.Real | np.bool_)):
        values, attrs = [json.dumps(v, default=_plain) for v in values], attrs | {_AS_JSON: 1}
    return xarray.Variable(variable.dims, np.reshape(values, variable.shape), attrs)


def _plain(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else str(value)


def _restored(variable: "xarray.Variable") -> "xarray.Variable":
    import xarray

    def with_tuples(value: Json) -> object:
        return tuple(map(with_tuples, value)) if isinstance(value, list) else value

    values = np.fromiter((with_tuples(json.loads(text)) for text in variable.values.flat), object)
    attrs = {name: value for name, value in variable.attrs.items() if name != _AS_JSON}
    return xarray.Variable(variable.dims, values.reshape(variable.shape), attrs)


def _is_illegal(name: str) -> bool:
    return name in ("", ".") or "/" in name or not name.isprintable()


def save_results(result: "xarray.Dataset", path: str | os.PathLike[str]) -> None:
    """Writes a sweep's dataset as NetCDF 4. An existing file is replaced whole or not at all.

    `load_results` or `xarray.open_dataset` reads it. The attributes hold `format_version` (1), the
    call's `settings` as JSON, the device and package versions.

    NetCDF allows no slash in a name, so `train/loss` is stored as `_train%2Floss`. The values of an
    axis such as `[None, 0.9]`, or of one of tuples, are stored as JSON text. `load_results`
    restores both, except that None among words becomes the word "None".

    >>> import tempfile, implicit_norms as inorm
    >>> result = inorm.sweep(inorm.LinearProblem([[1.0]], [4.0]), {"gd": inorm.pgd(0.5)}, steps=2)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     inorm.save_results(result, f"{folder}/results.nc")
    ...     inorm.load_results(f"{folder}/results.nc").equals(result)
    True
    """
    write_atomically(Path(path), as_netcdf(result))


def load_results(path: str | os.PathLike[str]) -> "xarray.Dataset":
    """Reads what `save_results` or `implicit-norms run` wrote, in this or any earlier release.

    Returns:
        The `xarray.Dataset` that was saved, loaded whole into memory.
    """
    import xarray

    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no results file at {path}.")
    try:
        result = xarray.load_dataset(path, engine="h5netcdf").drop_encoding()
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} is not a readable NetCDF 4 file: {error}") from error
    version = result.attrs.get("format_version")
    if version is None:
        raise ValueError(f"{path} has no format_version, so it is not a sweep's result.")
    require_readable(version, FORMAT_VERSION, path)
    mixed = {name: each for name, each in result.variables.items() if _AS_JSON in each.attrs}
    result = result.assign({name: _restored(each) for name, each in mixed.items()})
    return result.rename(json.loads(result.attrs.pop("true_names", "{}")))


_DAMAGE = (zipfile.BadZipFile, EOFError, KeyError, OSError, ValueError)


def short_hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def write_archive(path: Path, header: Json, arrays: Mapping[str, np.ndarray]) -> None:
    contents: Json = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays}
    with _written_atomically(path) as partial, partial.open("wb") as file:
        np.savez(file, **contents)


def read_header(path: Path) -> Json:
    """None if the file is damaged, or has no header."""
    try:
        with np.load(path, allow_pickle=False) as file:
            return json.loads(file["header"].tobytes())
    except _DAMAGE:
        return None


def read_arrays(path: Path, *prefixes: str) -> dict[str, np.ndarray] | None:
    """Those whose names start with any of the prefixes, or None if the file is damaged."""
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name: file[name] for name in file.files if name.startswith(prefixes)}
    except _DAMAGE:
        return None


def numbered(prefix: str, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """NumPy's format has no bfloat16, so narrow types are stored as float32, which holds them."""
    floats = [x.astype(np.float32) if x.itemsize < 4 else x for x in arrays]
    return {f"{prefix} {index}": array for index, array in enumerate(floats)}


def in_order(prefix: str, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    count = sum(name.startswith(f"{prefix} ") for name in arrays)
    return [arrays[f"{prefix} {index}"] for index in range(count)]
