"""Opens a file of any supported format as rows of cells, or as an already typed frame.

The content decides the format, since names often mislead. The file is unpacked, then tried as each
binary format by its first bytes, and only then decoded as text. Formats that cannot be read are
recognised too, so that the error can say how to convert them. Sizes are checked before anything is
expanded, since a small archive can hold a huge table.
"""

import io
import itertools
import re
import warnings
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from implicit_norms.data.tables import cells, frames
from implicit_norms.data.tables.cells import Dialect, Lines, fold, require_bytes, require_entries
from implicit_norms.data.tables.delimited import read_delimited
from implicit_norms.data.tables.layout import as_cell
from implicit_norms.data.text import decode, unpacked

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet


def _cells(sheet: "ReadOnlyWorksheet", limit: int | None = None) -> list[tuple[int, list[str]]]:
    """A sheet's rows that are not empty, or the first `limit` of them, padded to one width."""
    # Some programs write wrong dimensions.
    sheet.reset_dimensions()
    rows, width = [], 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if any(row := list(map(as_cell, values))):
            rows.append((number, row))
            width = max(width, len(row))
            require_entries(len(rows), width)
        if len(rows) == limit:
            break
    return [(number, row + [""] * (width - len(row))) for number, row in rows]


def _read_workbook(data: bytes, sheet: str | None, known: Collection[str]) -> Lines:
    """Reads the sheet that is named, or else the one sheet that holds a `known` column name."""
    import openpyxl

    with warnings.catch_warnings():
        # These are about styles and extensions, which are not read.
        warnings.filterwarnings("ignore", module="openpyxl")
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        heads = {page.title: rows for page in book.worksheets if (rows := _cells(page, 30))}
        if not heads:
            raise ValueError("the file is empty.")
        if sheet is not None:
            chosen = [name for name in heads if fold(name) == fold(sheet)]
        else:
            names = {name for name in known if name and not name.lstrip("-").isdigit()}
            wide = [name for name, rows in heads.items() if len(rows[0][1]) > 1] or list(heads)
            chosen = [
                name
                for name in wide
                if any(fold(cell) in names for _, row in heads[name] for cell in row)
            ] or wide
        if len(chosen) != 1:
            raise ValueError(
                f"the sheets with data are {[*heads]}. Name one in the option `sheet`."
            )
        note = f"Read the sheet {chosen[0]!r}; the option `sheet` names another."
        guessed = sheet is None and len(heads) > 1
        return Lines(_cells(book[chosen[0]]), None, (note,) if guessed else ())


# By how a file starts.
_REFUSED = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel file. Save it as plain xlsx or CSV",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB .mat file. Save it as CSV, with writetable",
    rb"\x89HDF": "an HDF5 or NetCDF file. Save the table as Parquet, npz or CSV",
    rb"(RDX\d\n)?X\n\x00": "an R data file. Save it as CSV, with write.csv",
    rb"\x80[\x04\x05]\x95": "a pickle, which could run code. Save it as Parquet, npz or CSV",
}
_DAMAGE = (EOFError, OSError, zlib.error, zipfile.BadZipFile, KeyError, SyntaxError)
_SVMLIGHT = re.compile(r"[-+.\deE]+([ \t]+qid:\d+)?[ \t]+\d+:[-+.\deE]+(\s|$)")
_ARFF = re.compile(r"@relation\s", re.IGNORECASE)
_GEO = re.compile(r"!\w+_table_end\b")


def _binary(data: bytes, sheet: str | None, known: set[str]) -> Lines | pd.DataFrame | None:
    """Reads a binary format, or returns None for what can only be text.

    xlsx and npz are both zip archives, and are told apart by their members. A CSV file may well
    start with a column named PAR1, so Parquet needs its footer too.
    """
    if data.startswith(b"PK\x03\x04"):
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
        require_bytes(sum(member.file_size for member in members))
        if all(member.filename.endswith(".npy") for member in members):
            return frames.read_npz(data)
        if any(member.filename.startswith("xl/") for member in members):
            return _read_workbook(data, sheet, known)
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
    """Tells svmlight and ARFF by their first lines. Any other text is cut at a separator."""
    lines = (line[0].strip() for line in re.finditer(r"[^\r\n]+", text))
    first = list(itertools.islice((line for line in lines if line and line[0] not in "#%"), 20))
    if any(map(_SVMLIGHT.match, first)):
        return frames.read_svmlight(text)
    if first and _ARFF.match(first[0]):
        return frames.read_arff(text)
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
        data = unpacked(data, cells.MAX_BYTES + 1)
        require_bytes(len(data))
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
