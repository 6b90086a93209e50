"""Files of arrays with a JSON header."""

import hashlib
import json
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from implicit_norms.core.types import Json
from implicit_norms.sweeps.store.netcdf import written_atomically

DAMAGE = (zipfile.BadZipFile, EOFError, KeyError, OSError, ValueError)


def short_hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def write_archive(path: Path, header: Json, arrays: Mapping[str, np.ndarray]) -> None:
    contents: Json = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays}
    with written_atomically(path) as partial, partial.open("wb") as file:
        np.savez(file, **contents)


def read_header(path: Path) -> Json:
    """None if the file is damaged, or has no header."""
    try:
        with np.load(path, allow_pickle=False) as file:
            return json.loads(file["header"].tobytes())
    except DAMAGE:
        return None


def read_arrays(path: Path, *prefixes: str) -> dict[str, np.ndarray] | None:
    """Those whose names start with any of the prefixes, or None if the file is damaged."""
    try:
        with np.load(path, allow_pickle=False) as file:
            return {name: file[name] for name in file.files if name.startswith(prefixes)}
    except DAMAGE:
        return None


def numbered(prefix: str, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """NumPy's format has no bfloat16, so narrow types are stored as float32, which holds them."""
    floats = [x.astype(np.float32) if x.itemsize < 4 else x for x in arrays]
    return {f"{prefix} {index}": array for index, array in enumerate(floats)}


def in_order(prefix: str, arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    count = sum(name.startswith(f"{prefix} ") for name in arrays)
    return [arrays[f"{prefix} {index}"] for index in range(count)]
