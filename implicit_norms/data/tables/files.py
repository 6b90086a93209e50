"""Opens a file of any supported format as rows of cells, or as an already typed frame."""

import codecs
import collections
import csv
import gzip
import io
import itertools
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

MAX_BYTES, MAX_ENTRIES = 128 * 2**20, 20_000_000
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_SVMLIGHT = re.compile(r"[-+.\deE]+([ \t]+qid:\d+)?[ \t]+\d+:[-+.\deE]+(\s|$)")


class Typed(str):
    """A number that a spreadsheet stored as one, so that its decimal mark is not in doubt."""


class Lines(NamedTuple):
    """Rows of stripped text, each with its number in the file."""

    rows: list[tuple[int, list[str]]]
    # None for a spreadsheet.
    separator: str | None
    notes: tuple[str, ...] = ()


def fold(name: Any) -> str:
    """A name without its letter case, accents' composition and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def require_entries(rows: int, columns: int) -> None:
    if rows * columns > MAX_ENTRIES:
        raise ValueError(
            f"{rows:,} rows by {columns:,} columns is past the limit of {MAX_ENTRIES:,} entries. "
            "Save fewer rows or columns."
        )


def _require_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"the file is past the limit of {MAX_BYTES / 2**20:g} MiB, uncompressed. "
            "Save fewer rows or columns."
        )


def _decode(data: bytes, encoding: str | None) -> str:
    encoding = encoding or next((name for mark, name in _MARKS if data.startswith(mark)), None)
    head = data[:2000]
    if encoding is None and head.count(0) > len(head) / 4:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    for name in [encoding] if encoding else ["utf-8", "cp1252"]:
        try:
            text = data.decode(name)
        except (UnicodeError, LookupError):
            continue
        if "\0" not in text:
            return text.replace("\ufeff", "").rstrip("\x1a")
    raise ValueError(
        f"this is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}. Set the option "
        "`encoding`, or save it as CSV, xlsx, Parquet, npz or svmlight."
    )


def _split(text: str, separator: str) -> Any:
    return csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)


def _separator(text: str) -> str:
    """The character that cuts most rows into equally many cells."""
    text = text[: text.find("\n", 2**20) + 1 or None]

    def agreement(separator: str) -> float:
        try:
            rows = [row for row in itertools.islice(_split(text, separator), 200) if row]
        except csv.Error:
            return 0
        width, count = collections.Counter(map(len, rows or [[]])).most_common(1)[0]
        return count / len(rows) if width > 1 else 0

    shares = {separator: agreement(separator) for separator in "\t;|,"}
    best = max(shares.values())
    if not best:
        return " " if agreement(" ") > 0.9 else ","
    # Commas come last, since decimal commas also cut rows evenly.
    return next(separator for separator, share in shares.items() if share >= 0.75 * best)


def _text(text: str, separator: str | None) -> Lines:
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE):
        separator, text = separator or declared[1], text[declared.end() :]
    separator = "\t" if separator in ("tab", r"\t") else separator or _separator(text)
    if len(separator) != 1:
        raise ValueError(f"the option `separator` takes one character or 'tab', not {separator!r}.")
    if separator != " ":
        lines = text.count("\n") or text.count("\r") or 1
        require_entries(lines, text.count(separator) // lines + 1)
    # Only an open quote can swallow the empty line that is added here.
    reader, rows, line = _split(text + "\n\n\n", separator), [], 1
    try:
        for row in reader:
            rows.append((line, [cell.strip() for cell in row]))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"row {line}: {error}. Look for an unclosed quote.") from None
    if rows[-1][1]:
        raise ValueError(f"row {rows[-1][0]} opens a quote that is never closed.")
    return Lines(rows, separator)


def _cells(sheet: Any, limit: int | None = None) -> list[tuple[int, list[str]]]:
    def text(value: Any) -> str:
        if type(value) is float:
            return Typed(value)
        return "" if value is None else str(value).strip()

    # Some programs write wrong dimensions.
    sheet.reset_dimensions()
    rows, width = [], 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if any(row := list(map(text, values))):
            rows.append((number, row))
            width = max(width, len(row))
            require_entries(len(rows), width)
        if len(rows) == limit:
            break
    return [(number, row + [""] * (width - len(row))) for number, row in rows]


def _workbook(data: bytes, sheet: str | None, known: Collection[str]) -> Lines:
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
        return Lines(_cells(book[chosen[0]]), None, (note,) * (sheet is None and len(heads) > 1))


def _spread(name: str, array: np.ndarray) -> pd.DataFrame:
    """One column for each entry of a row: `name`, or else name1, name2 and so on."""
    array = array.astype(str) if array.dtype.kind == "S" else array
    size = int(np.prod(array.shape[1:]))
    require_entries(len(array), size)
    names = [name] if size == 1 else [f"{name}{index + 1}" for index in range(size)]
    return pd.DataFrame(array.reshape(len(array), size), columns=names)


def _arrays(data: bytes) -> pd.DataFrame:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        try:
            arrays = {name: archive[name] for name in archive.files}
        except ValueError as error:
            raise ValueError(f"{error}. Save arrays of numbers or of str.") from None
    shapes = {name: array.shape for name, array in arrays.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
        raise ValueError(f"every array needs the same number of rows, but the shapes are {shapes}.")
    return pd.concat([_spread(name, array) for name, array in arrays.items()], axis=1)


def _parquet(data: bytes) -> pd.DataFrame:
    from pyarrow import parquet

    metadata = parquet.read_metadata(io.BytesIO(data))
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    _require_bytes(sum(group.total_byte_size for group in groups))
    entries = sum(g.column(index).num_values for g in groups for index in range(g.num_columns))
    require_entries(metadata.num_rows, entries // max(metadata.num_rows, 1))
    frame = pd.read_parquet(io.BytesIO(data))
    frame = frame.reset_index(drop=not any(frame.index.names), allow_duplicates=True)
    # Embeddings are stored as one list a row.
    lists = [
        name
        for name, column in frame.items()
        if column.dtype == object and any(isinstance(cell, np.ndarray) for cell in column)
    ]
    for name in lists:
        shapes = [np.shape(cell) for cell in frame[name]]
        if odd := [row for row, shape in enumerate(shapes, 1) if shape != shapes[0]]:
            raise ValueError(
                f"row {odd[0]}, column {name!r}: its list and row 1's differ in length."
            )
    if not lists:
        return frame
    parts = (_spread(n, np.stack(c.tolist())) if n in lists else c for n, c in frame.items())
    return pd.concat(parts, axis=1)


def _svmlight(text: str) -> pd.DataFrame:
    from sklearn.datasets import load_svmlight_file

    # Columns are named by the file's own indices, so that two files agree whatever their base.
    content = io.BytesIO("\n".join(text.splitlines()).encode())
    try:
        X, y = load_svmlight_file(content, zero_based=True)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"this starts like svmlight, but is not valid: {error}") from None
    require_entries(*X.shape)
    frame = pd.DataFrame(X.toarray(), columns=[f"x{index}" for index in range(X.shape[1])])
    frame = frame if 0 in X.indices else frame.drop(columns="x0")
    frame.insert(0, "label", y)
    frame.attrs["sparse"] = True
    return frame


def open_table(
    path: Path, separator: str | None, encoding: str | None, sheet: str | None, known: set[str]
) -> Lines | pd.DataFrame:
    """Tells the format from the content, since names often mislead.

    `known` holds folded column names, by which the right sheet of a workbook is found.
    """
    if not path.is_file():
        raise ValueError("this is a folder; name a file." if path.is_dir() else "no such file.")
    _require_bytes(path.stat().st_size)
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_BYTES + 1)
            _require_bytes(len(data))
        if data.startswith(b"PK\x03\x04"):
            members = zipfile.ZipFile(io.BytesIO(data)).infolist()
            _require_bytes(sum(member.file_size for member in members))
            if all(member.filename.endswith(".npy") for member in members):
                return _arrays(data)
            if any(member.filename.startswith("xl/") for member in members):
                return _workbook(data, sheet, known)
            raise ValueError("this archive is neither xlsx nor npz. Unpack it, or save it as CSV.")
        if data.startswith(b"PAR1") and not data.endswith(b"PAR1") and b"\0" in data[:2000]:
            raise EOFError("no Parquet footer")
        if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
            return _parquet(data)
    except (EOFError, OSError, zlib.error, zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise ValueError(f"the file is damaged or cut short ({error}). Save it again.") from None
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("this is an old or encrypted Excel file. Save it as plain xlsx or CSV.")
    text = _decode(data, encoding)
    if any(_SVMLIGHT.match(line) for line in text[:10_000].splitlines()[:20]):
        return _svmlight(text)
    return _text(text, separator)
