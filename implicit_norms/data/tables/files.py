"""Opens a file of any supported format as rows of cells, or as an already typed frame."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from implicit_norms.data.tables import cells, frames
from implicit_norms.data.tables.arff import read_arff
from implicit_norms.data.tables.cells import Dialect, Lines, require_bytes
from implicit_norms.data.tables.delimited import read_delimited
from implicit_norms.data.tables.workbooks import read_workbook
from implicit_norms.data.text import decode

# Both tables go by how a file starts.
_COMPRESSED: dict[bytes, Callable[[io.BytesIO], io.BufferedIOBase]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_REFUSED = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel file. Save it as plain xlsx or CSV",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB .mat file. Save it as CSV, with writetable",
    rb"\x89HDF": "an HDF5 or NetCDF file. Save the table as Parquet, npz or CSV",
    rb"(RDX\d\n)?X\n\x00": "an R data file. Save it as CSV, with write.csv",
    rb"\x80[\x04\x05]\x95": "a pickle, which could run code. Save it as Parquet, npz or CSV",
}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, KeyError, SyntaxError)
_SVMLIGHT = re.compile(r"[-+.\deE]+([ \t]+qid:\d+)?[ \t]+\d+:[-+.\deE]+(\s|$)")
_ARFF = re.compile(r"@relation\s", re.IGNORECASE)
_GEO = re.compile(r"!\w+_table_end\b")


def _unpacked(data: bytes) -> bytes:
    for start, unpack in _COMPRESSED.items():
        if re.match(start, data):
            data = unpack(io.BytesIO(data)).read(cells.MAX_BYTES + 1)
            require_bytes(len(data))
    return data


def _binary(data: bytes, sheet: str | None, known: set[str]) -> Lines | pd.DataFrame | None:
    """None for what can only be text."""
    if data.startswith(b"PK\x03\x04"):
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
        require_bytes(sum(member.file_size for member in members))
        if all(member.filename.endswith(".npy") for member in members):
            return frames.read_npz(data)
        if any(member.filename.startswith("xl/") for member in members):
            return read_workbook(data, sheet, known)
        raise ValueError("this archive is neither xlsx nor npz. Unpack it, or save it as CSV.")
    if data.startswith(b"\x93NUMPY"):
        return frames.read_npy(data)
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return frames.read_parquet(data)
    if data.startswith(b"PAR1") and b"\0" in data[:2000]:
        raise EOFError("no Parquet footer")
    for start, what in _REFUSED.items():
        if re.match(start, data):
            raise ValueError(f"this is {what}.")
    return None


def _text(text: str, separator: str | None) -> Lines | pd.DataFrame:
    lines = (line[0].strip() for line in re.finditer(r"[^\r\n]+", text))
    first = list(itertools.islice((line for line in lines if line and line[0] not in "#%"), 20))
    if any(map(_SVMLIGHT.match, first)):
        return frames.read_svmlight(text)
    if first and _ARFF.match(first[0]):
        return read_arff(text)
    if _GEO.search(text[-1000:]):
        raise ValueError(
            "this is a GEO file. Save the table between its `!` lines on its own, with a row of "
            "targets, and set the option `transpose`."
        )
    return read_delimited(text, separator)


def open_table(path: Path, dialect: Dialect, known: set[str]) -> Lines | pd.DataFrame:
    """Tells the format from the content, since names often mislead.

    `known` holds folded column names, by which the right sheet of a workbook is found.
    """
    if not path.is_file():
        raise ValueError("this is a folder; name a file." if path.is_dir() else "no such file.")
    require_bytes(path.stat().st_size)
    data = path.read_bytes()
    try:
        data = _unpacked(data)
        if (content := _binary(data, dialect.sheet, known)) is not None:
            return content
    except _DAMAGE as error:
        raise ValueError(f"the file is damaged or cut short ({error}). Save it again.") from None
    try:
        text = decode(data, dialect.encoding)
    except (UnicodeError, LookupError):
        raise ValueError(
            f"this is not text in {dialect.encoding or 'UTF-8, UTF-16 or Windows-1252'}, or it "
            "holds NUL characters. Set the option `encoding`, or save it as CSV, xlsx or Parquet."
        ) from None
    return _text(text, dialect.separator)
