"""Replaces the files of a result together, and never a file that is the user's own."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import h5netcdf

from implicit_norms.experiments._fields import ConfigError

RESULTS, REPORT, CLAIMS = "results.nc", "report.html", "claims.csv"
_CLAIMS_HEADER = "experiment,claim,paper,measured,verdict\n"
# Written into every file of a result, so that a later run knows which ones it may replace.
SIGNATURE = "implicit-norms run"
_SIGNATURE_WITHIN = 512


def _attributes(path: Path) -> dict[str, Any]:
    try:
        with h5netcdf.File(path, "r") as file:
            return dict(file.attrs)
    except (OSError, ValueError):
        return {}


def _is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.name == RESULTS:
        return _attributes(path).get("generator") == SIGNATURE
    with path.open("rb") as file:
        mark = _CLAIMS_HEADER if path.name == CLAIMS else SIGNATURE
        return mark.encode() in file.read(_SIGNATURE_WITHIN).replace(b"\r", b"")


def check_folder(out: Path, names: Collection[str]) -> None:
    """Raises ConfigError unless `names` can be written into `out` with nothing lost."""
    existing = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise ConfigError(f"--out: {existing} is a file; name a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise ConfigError(f"--out: {existing} is not writable; name another folder")
    for name in names:
        if os.path.lexists(out / name) and not _is_ours(out / name):
            raise ConfigError(
                f"--out: {out / name} exists and is not from an earlier run; move it, or name "
                "another folder"
            )


def _swap(out: Path, new: Path, backup: Path) -> None:
    names = sorted(path.name for path in new.iterdir())
    check_folder(out, names)
    earlier = str(_attributes(out / RESULTS).get("figures", "")).split() + [CLAIMS]
    stale = [p.name for p in out.iterdir() if p.name in earlier and p.name not in names]
    stale = [name for name in stale if _is_ours(out / name)]
    for name in (*names, *stale):
        if (out / name).exists():
            # A copy, so that even a killed process leaves a whole file under every name.
            shutil.copy2(out / name, backup / name)
    try:
        for name in names:
            os.replace(new / name, out / name)
        for name in stale:
            (out / name).unlink()
    except BaseException:
        for name in (*names, *stale):
            if (new / name).exists():
                continue
            if (backup / name).exists():
                os.replace(backup / name, out / name)
            else:
                (out / name).unlink(missing_ok=True)
        raise


@contextlib.contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields an empty folder. On success its files replace the earlier result in `out`."""
    out.mkdir(parents=True, exist_ok=True)
    # Inside `out`, because a rename is atomic only within one file system.
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch:
        new, backup = Path(scratch, "new"), Path(scratch, "backup")
        new.mkdir()
        backup.mkdir()
        yield new
        _swap(out, new, backup)
