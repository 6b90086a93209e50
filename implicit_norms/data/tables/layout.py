"""Finds the table among a file's rows: its header, its body, and how it writes numbers.

`from_lines` answers three questions in turn: which rows are the table, whether the first of them
holds names, and which decimal mark the numbers use. A data frame has answered them already, so
`from_frame` only copies it.

The best evidence is `known`: names that the caller expects, such as the target's, or the columns of
a saved model. Without it, the first row is compared with the rows below it.
"""

import collections
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from implicit_norms.data.tables.cells import Dialect, Lines, Typed, fold, require_entries, unquoted

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<na>"})
_NUMERIC = re.compile(r"[-+\u2212]?[.,]?\d[\d.,'\u2019 \xa0\u202f]*([eE][-+]?\d+)?")
_EITHER = re.compile(r"[-+\u2212]?[1-9]\d{0,2}[.,]\d{3}")
_TOTALS = ("total", "totals", "grand total", "sum")


class Grid(NamedTuple):
    """A rectangular table, by columns.

    Attributes:
        cells: an array of n cells for each name: floats, or stripped text as objects.
        rows: the n numbers of the rows in the file, for messages.
        decimal: the decimal mark of the text.
        notes: a sentence for each decision so far. Later stages append to it.
        parsed: the columns that have been parsed so far, by index, since several tests need each.
        sparse: a column that is absent is all zeros, as in svmlight.
        header: the names are the file's own, and not "column 1" and so on.
        nominal: the columns that the file itself declares to hold categories.
        coded: those that pandas holds as categories, though they look like numbers.
    """

    names: list[str]
    cells: list[np.ndarray]
    rows: np.ndarray
    decimal: str
    notes: list[str]
    parsed: dict[int, tuple[np.ndarray, np.ndarray]]
    sparse: bool = False
    header: bool = True
    nominal: Collection[int] = ()
    coded: Collection[int] = ()


def numbered(names: Collection[str]) -> bool:
    """Whether these are the names that a table without a header is given."""
    return bool(names) and all(re.fullmatch(r"column \d+", name) for name in names)


def _is_number(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell))


def _has_header(first: list[str], body: np.ndarray, known: set[str]) -> bool:
    """Whether `first` holds names, from the strongest evidence to the weakest.

    A known name settles it. So do words above columns of numbers, and pandas' 0, 1, 2 and so on.
    Numbers above numbers are data, unless something else in the row looks like a name. In a table
    of text alone, names are the cells that never recur in their columns. Anything else is an error,
    since a wrong guess would lose a row or invent one.
    """
    columns = [[cell for cell in column if cell.lower() not in MISSING] for column in body[:200].T]
    pairs = list(zip(first, columns, strict=True))
    if any(fold(c) in known and not _is_number(c) and c not in rest for c, rest in pairs):
        return True
    if len(known) > 1 and known <= set(map(fold, first)):
        return True
    over_numbers = [c for c, rest in pairs if sum(map(_is_number, rest)) > len(rest) / 2]
    words = [c for c in over_numbers if not _is_number(c) and c.lower() not in MISSING]
    numbers = [c for c in over_numbers if _is_number(c)]
    counting = len(numbers) > 2 and numbers == [str(index) for index in range(len(numbers))]
    if len(words) > len(numbers) or counting:
        return True
    # Wavelengths are numbers too, but unlike the rows below them they are in order.
    axis = len(numbers) >= 8 and _ordered(first) and not any(map(_ordered, body[:5]))
    # A name above a column of a few categories is none of them.
    categories = [
        (cell, rest)
        for cell, rest in pairs
        if len(rest) >= max(4, 2 * len(set(rest))) and not any(map(_is_number, rest))
    ]
    strangers = sum(cell not in rest and cell.lower() not in MISSING for cell, rest in categories)
    if numbers and not words and first[0] and not axis and strangers <= max(1, len(categories) / 2):
        return False
    if not over_numbers:
        if numbered(known) or (not len(body) and any(map(_is_number, first))):
            return False
        repeated = sum(cell in rest for cell, rest in pairs)
        if repeated == 0 or repeated > len(first) / 2:
            return repeated == 0
    raise ValueError(
        f"the first row ({', '.join(first[:4])}, ...) could be names or data. Set the option "
        "`header` (--header or --no-header)."
    )


def _ordered(row: Iterable[str]) -> bool:
    """Whether the numbers in a row rise or fall throughout, as an axis does."""
    values = pd.to_numeric(pd.Series(row).str.replace(",", "."), errors="coerce").dropna()
    return values.is_unique and (values.is_monotonic_increasing or values.is_monotonic_decreasing)


def _decimal(body: np.ndarray, rows: np.ndarray, names: list[str], separator: str | None) -> str:
    """The decimal mark, where some number settles it.

    1,5 and 1.234,5 vote for their last mark. 1,234 could be either, and is an error if no other
    number votes.
    """
    if separator != ";" and not any("," in "".join(row) for row in body):
        return "."
    votes: collections.Counter[str] = collections.Counter()
    doubtful = None
    for index, cell in enumerate(body.flat):
        last = max(cell.rfind("."), cell.rfind(","))
        if last < 0 or isinstance(cell, Typed) or not _is_number(cell):
            continue
        if _EITHER.fullmatch(cell):
            doubtful = index if doubtful is None else doubtful
        elif cell.count(cell[last]) == 1:
            votes[cell[last]] += 1
            if votes.total() > 1000:
                break
    if votes or doubtful is None:
        return votes.most_common(1)[0][0] if votes else "."
    row, column = divmod(doubtful, body.shape[1])
    raise ValueError(
        f"row {rows[row]}, column {names[column]!r}: the mark in {body[row, column]!r} could set "
        "off decimals or thousands. Set the option `decimal` to '.' or ','."
    )


def _named(names: list[str]) -> list[str]:
    """Tidies the names, and calls an empty one what pandas would."""
    names = [" ".join(unicodedata.normalize("NFC", name).split()) for name in names]
    counts = collections.Counter(names)
    if twice := [name for name in names if name and counts[name] > 1]:
        raise ValueError(f"two columns are named {twice[0]!r}. Rename one.")
    return [name or f"Unnamed: {index}" for index, name in enumerate(names)]


def as_cell(value: object) -> str:
    """A value of a spreadsheet or a frame as text. A gap is empty, and a float is `Typed`."""
    if pd.isna(value) is True:
        return ""
    return Typed(value) if isinstance(value, float) else str(value).strip()


def _as_lines(frame: pd.DataFrame) -> Lines:
    """A frame as rows of text, so that it can be transposed like any file."""
    rows = [list(map(as_cell, row)) for row in frame.to_numpy(object)]
    names = [list(map(str, frame.columns))] if frame.attrs.get("header", True) else []
    return Lines(list(enumerate(names + rows, 1)), None)


def from_frame(frame: pd.DataFrame, known: set[str], dialect: Dialect) -> Grid:
    """Columns of numbers stay floats, and all others become text."""
    require_entries(*frame.shape)
    header = frame.attrs.get("header", True)
    if dialect.transpose:
        stated = dialect if header else dialect._replace(header=bool(dialect.header))
        return from_lines(_as_lines(frame), known, stated)
    cells = [
        column.to_numpy(float, na_value=np.nan)
        if column.dtype.kind in "iuf"
        else np.array([unquoted(str(as_cell(cell))) for cell in column], object)
        for _, column in frame.items()
    ]
    names, sparse = _named([unquoted(str(name)) for name in frame.columns]), "sparse" in frame.attrs
    rows, nominal = np.arange(1, len(frame) + 1), frame.attrs.get("nominal", ())
    coded = [
        index
        for index, dtype in enumerate(frame.dtypes)
        if isinstance(dtype, pd.CategoricalDtype)
        and any(map(_is_number, map(str, dtype.categories)))
    ]
    return Grid(names, cells, rows, ".", [], {}, sparse, header, nominal, coded)


def _titles(rows: list[list[str]], known: set[str]) -> int:
    """How many rows stand above the header. A title fills far fewer cells than a row of data."""
    filled = [sum(map(bool, row)) for row in rows[:100]]
    usual = float(np.median([sum(map(bool, row)) for row in rows[-200:]]))
    for start, (row, full) in enumerate(zip(rows[:-1], filled, strict=False)):
        titled = full <= usual / 2 or (full < usual - 1 and row[0].startswith("#"))
        data = all(_is_number(cell) or cell.lower() in MISSING for cell in row)
        if data or sum(fold(cell) in known for cell in row) > usual / 3:
            return start
        # A title may be nearly as wide as a narrow table; then the next row has the known names.
        below = rows[start + 1]
        above_names = full < sum(map(bool, below)) and any(
            fold(cell) in known and not _is_number(cell) for cell in below
        )
        if not titled and not (above_names and known.isdisjoint(map(fold, row))):
            return start
    return len(filled) - 1


def _rectangle(
    lines: Lines, known: set[str], header: bool | None, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The table's cells without titles and totals, and the numbers of their rows.

    The width is the one that most rows have. A shorter row is an error and is never padded, since
    nothing tells which of its cells is missing.
    """
    rows = [(number, row) for number, row in lines.rows if any(row)]
    if not rows:
        raise ValueError("the file is empty.")
    start = 0 if header is False else _titles([row for _, row in rows], known)
    if start:
        notes.append(f"Skipped {start} title row(s) above row {rows[start][0]}.")
    rows = rows[start:]
    if len(rows) > 2 and fold(next(filter(None, rows[-1][1]))).rstrip(":") in _TOTALS:
        label = next(filter(None, rows[-1][1]))
        if not any(label in row for _, row in rows[1:-1]):
            notes.append(f"Skipped row {rows.pop()[0]}, a row of totals.")
    width = collections.Counter(len(row) for _, row in reversed(rows)).most_common(1)[0][0]
    if header is not False and len(rows[0][1]) == width - 1:
        # R writes no name above its row names; a trailing separator also leaves the header short.
        rows[0][1].insert(0 if any(row[-1] for _, row in rows[1:]) else width, "")
    for number, row in rows:
        if len(row) < width or any(row[width:]):
            raise ValueError(
                f"row {number} has {len(row)} cell(s), but most rows have {width} when cut at "
                f"{lines.separator!r}. Fix or delete the row, or set the option `separator`."
            )
    require_entries(len(rows), width)
    cells = [
        list(map(unquoted, row[:width])) if "'" in "".join(row) else row[:width] for _, row in rows
    ]
    return np.array(cells, object), np.array([number for number, _ in rows])


def from_lines(lines: Lines, known: set[str], dialect: Dialect) -> Grid:
    """Returns the table among the rows. `known` holds folded names that a header may have.

    With `transpose`, titles and totals are cut off as the file stands, and the header is looked for
    after turning it.
    """
    header, notes = dialect.header, list(lines.notes)
    whole, numbers = _rectangle(lines, set() if dialect.transpose else known, header, notes)
    if dialect.transpose:
        filled = np.flatnonzero((whole != "").any(0))
        whole, numbers = whole.T[filled], filled + 1
        notes.append("Took each column of the file as a row, and numbered the rows so.")
    used = np.flatnonzero((whole != "").any(0))
    if not len(used):
        raise ValueError("the file is empty.")
    body = whole[:, used]
    header = _has_header(list(body[0]), body[1:], known) if header is None else header
    if header:
        names = _named(list(body[0]))
        # Files that were joined end to end repeat their header.
        data_rows = (body != body[:1]).any(1)
        body, numbers = body[data_rows], numbers[data_rows]
    else:
        # An empty column keeps its number, so that two files agree.
        first = used[0] if lines.separator is None else 0
        body = whole[:, first : used[-1] + 1]
        names = [f"column {index + 1}" for index in range(body.shape[1])]
        notes.append("Found no header, so columns are numbered from 1.")
    decimal = dialect.decimal or _decimal(body, numbers, names, lines.separator)
    return Grid(names, list(body.T), numbers, decimal, notes, {}, header=header)
