"""Opens a file of any supported format as rows of cells, or as an already typed frame."""

import codecs
import collections
import csv
import gzip
import io
import itertools
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

MAX_BYTES, MAX_ENTRIES = 128 * 2**20, 50_000_000
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_SVMLIGHT = re.compile(r"[-+.\deE]+([ \t]+qid:\d+)?[ \t]+\d+:[-+.\deE]+(\s|$)")


class Lines(NamedTuple):
    """Rows of text, each with its number in the file."""

    rows: list[tuple[int, list[str]]]
    # None for a spreadsheet, whose numbers are typed.
    separator: str | None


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
    reader = _split(text, separator)
    try:
        return Lines([(reader.line_num, row) for row in reader], separator)
    except csv.Error as error:
        raise ValueError(f"row {reader.line_num}: {error}. Look for an unclosed quote.") from None


def _workbook(data: bytes, sheet: str | None) -> Lines:
    options: dict[str, Any] = {"header": None, "dtype": str, "na_filter": False}
    sheets = pd.read_excel(io.BytesIO(data), sheet_name=None, engine="openpyxl", **options)
    filled = [name for name, frame in sheets.items() if frame.size]
    if sheet is None and len(filled) == 1:
        sheet = filled[0]
    if sheet not in filled:
        raise ValueError(f"the sheets with data are {filled}. Name one in the option `sheet`.")
    return Lines(list(enumerate(sheets[sheet].to_numpy().tolist(), 1)), None)


def _arrays(data: bytes) -> pd.DataFrame:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        arrays = {name: archive[name] for name in archive.files}
    shapes = {name: array.shape for name, array in arrays.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
        raise ValueError(f"every array needs the same number of rows, but the shapes are {shapes}.")
    frames = []
    for name, array in arrays.items():
        array = array.astype(str) if array.dtype.kind == "S" else array
        size = int(np.prod(array.shape[1:]))
        names = [name] if size == 1 else [f"{name}{index + 1}" for index in range(size)]
        frames.append(pd.DataFrame(array.reshape(len(array), size), columns=names))
    return pd.concat(frames, axis=1)


def _parquet(data: bytes) -> pd.DataFrame:
    from pyarrow import parquet

    metadata = parquet.read_metadata(io.BytesIO(data))
    require_entries(metadata.num_rows, metadata.num_columns)
    return pd.read_parquet(io.BytesIO(data))


def _svmlight(text: str) -> pd.DataFrame:
    from sklearn.datasets import load_svmlight_file

    # Columns are named by the file's own indices, so that two files agree whatever their base.
    X, y = load_svmlight_file(io.BytesIO("\n".join(text.splitlines()).encode()), zero_based=True)
    require_entries(*X.shape)
    frame = pd.DataFrame(X.toarray(), columns=[f"x{index}" for index in range(X.shape[1])])
    frame = frame if 0 in X.indices else frame.drop(columns="x0")
    frame.insert(0, "label", y)
    frame.attrs["sparse"] = True
    return frame


def open_table(
    path: Path, separator: str | None, encoding: str | None, sheet: str | None
) -> Lines | pd.DataFrame:
    """Tells the format from the content, since names often mislead."""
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
                return _workbook(data, sheet)
            raise ValueError("this archive is neither xlsx nor npz. Unpack it, or save it as CSV.")
    except (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"the file is damaged or cut short ({error}). Save it again.") from None
    if data.startswith(b"PAR1"):
        return _parquet(data)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("this is an old or encrypted Excel file. Save it as plain xlsx or CSV.")
    text = _decode(data, encoding)
    if any(_SVMLIGHT.match(line) for line in text[:10_000].splitlines()[:20]):
        return _svmlight(text)
    return _text(text, separator)
