"""Decides what each column is, and turns it into numbers.

`infer` decides, once, on the table that a model is fitted to: a column is numbers, categories, or
an identifier to leave out. `encode` applies those decisions, to that table and to any later one.

A column is numeric if most of its cells are, or only wear a unit, a currency or a date's dashes.
Its other cells are then errors. Taking it as text would be the easy way out, and would turn one
typo into hundreds of one-hot features without a word.

Identifiers matter because rows are often sorted by the target, which a row's number then predicts.
They are told by their name or by their values, and a doubtful one is kept, with a note.
"""

import collections
import difflib
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from implicit_norms.data.tables.cells import Typed, fold, require_entries, unquoted
from implicit_norms.data.tables.delimited import is_run_of_numbers
from implicit_norms.data.tables.layout import MISSING, Grid

# What pandas and R call the index that they wrote without a name.
_UNNAMED = re.compile(r"unnamed: 0(\.\d+)?|\.\.\.1", re.IGNORECASE)
_IDENTIFIER = re.compile(
    r"(?i:^(index|row[ _.]?(names?|number)|uuid)$|(^|[ _.-])id$|^id[ _.-])|[a-z]I[Dd]$"
)
# These name an identifier only above whole numbers that all differ.
_SUBJECT = re.compile(
    r"(sample|subject|patient|participant|customer|user|record|case|row|serial)[ _.-]?"
    r"(id|no\.?|nr\.?|num|number|#)?|no\.?|nr\.?|#|key|code|barcode|accession",
    re.IGNORECASE,
)
# A number with a currency, a unit, a bound, a bookkeeper's sign or the other mark; or a date.
_DRESSED = re.compile(
    r"[-+(]?[$€£¥] ?[-+]?[\d.,]+\)?|[-+]?\d[\d., ]*\s?[%$€£¥]|\([\d.,]+\)|[\d.,]+-|'[-+]?[\d.,]+"
    r"|[-+]?\d+[.,]\d+ ?[^\W\d]+|\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([ T].*)?"
    r"|[-+\u2212]?\d[\d.,]*([eE][-+]?\d+)?|[<>≤≥] ?[\d.,]+"
)
# The typographic minus, and the full-width signs of East Asian keyboards.
_PLAIN_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c", "--+.,")
# By decimal mark: a number whose thousands are set off by the other mark, an apostrophe or a space.
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}'\u2019 \xa0\u202f]\d{{3}})+([{mark}]\d*)?")
    for mark, other in (".,", ",.")
}


class Column(NamedTuple):
    """An input column: numeric, or one-hot over `levels`, where "?" means missing."""

    name: str
    levels: tuple[str, ...] | None = None


def find(names: Sequence[str], wanted: str | int, role: str) -> int:
    """The index of the column with that name or, failing that, that number.

    An exact name wins over one in another letter case, and both over a number, since a column may
    be called "2". `role` starts the error.
    """
    if wanted in names:
        return names.index(wanted)
    close = [index for index, name in enumerate(names) if fold(name) == fold(wanted)]
    if len(close) > 1:
        raise ValueError(
            f"{role} {wanted!r} could be {[names[i] for i in close]}. Spell it exactly."
        )
    if close and isinstance(wanted, str):
        return close[0]
    if re.fullmatch(r"-?\d+", str(wanted)) and 0 < abs(number := int(wanted)) <= len(names):
        return number - 1 if number > 0 else len(names) + number
    nearest = difflib.get_close_matches(str(wanted), names, n=3, cutoff=0)
    raise ValueError(
        f"{role} {wanted!r} is not a column; the nearest names are {nearest}. A number from 1 to "
        f"{len(names)} also names one, and -1 the last. See too the options `header`, `separator`."
    )


def _number(cell: str, decimal: str) -> float:
    """A cell's value, or NaN. Python's own `float` would also take 1_000."""
    if isinstance(cell, Typed):
        return float(cell)
    cell = cell.translate(_PLAIN_SIGNS)
    if _GROUPED[decimal].fullmatch(cell):
        cell = re.sub(rf"[^-+\d{decimal}]", "", cell)
    if "_" in cell or (decimal == "," and "." in cell):
        return np.nan
    try:
        return float(cell.replace(decimal, "."))
    except ValueError:
        return np.nan


def _parse(grid: Grid, index: int) -> tuple[np.ndarray, np.ndarray]:
    """A column's numbers, NaN elsewhere, and where it holds words."""
    if index not in grid.parsed:
        grid.parsed[index] = _parse_cells(grid, grid.cells[index])
    return grid.parsed[index]


def _parse_cells(grid: Grid, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tries NumPy on the whole column, and otherwise parses each distinct cell once."""
    if cells.dtype != object or (grid.decimal == "." and "_" not in "".join(cells)):
        try:
            return cells.astype(float), np.zeros(len(cells), bool)
        except ValueError:
            pass
    known = {cell: _number(cell, grid.decimal) for cell in set(cells)}
    values = np.array([known[cell] for cell in cells], float)
    words = np.isnan(values)
    words[words] = [cell.lower() not in MISSING for cell in cells[words]]
    return values, words


def _place(grid: Grid, index: int, where: np.ndarray) -> str:
    """The first cell that `where` marks, for a message."""
    row = int(np.argmax(where))
    return f"row {grid.rows[row]}, column {grid.names[index]!r}: {str(grid.cells[index][row])!r}"


def is_numeric(grid: Grid, index: int) -> bool:
    """Whether a column is meant to hold numbers, even if some cells fail to."""
    values, words = _parse(grid, index)
    dressed = sum(bool(_DRESSED.fullmatch(cell)) for cell in grid.cells[index][words])
    return bool(np.sum(~np.isnan(values)) + dressed >= np.sum(words) - dressed)


def as_numbers(grid: Grid, index: int) -> np.ndarray:
    """A column as floats, with NaN for a gap. Any other cell that is no number is an error."""
    values, words = _parse(grid, index)
    if (bad := words | np.isinf(values)).any():
        raise ValueError(
            f"{_place(grid, index, bad)} is not a finite number (with the decimal mark "
            f"{grid.decimal!r}). Write a plain number, or NA if it is missing; or name the "
            "column in the option `categorical` or `ignore`."
        )
    return values


def _tidied(cell: object) -> str:
    return unicodedata.normalize("NFC", " ".join(str(cell).split()))


def _as_written(grid: Grid, index: int) -> np.ndarray:
    return np.array([_tidied(cell) for cell in grid.cells[index]], str)


def as_labels(grid: Grid, index: int) -> np.ndarray:
    """A column as text, in which "?" is missing.

    A number is written in one way, so that two files agree, unless that would merge two
    categories, such as the versions 1.1 and 1.10.
    """
    labels, written = _plain_labels(grid, index), _as_written(grid, index)
    if index in grid.nominal:  # the file has said that all its spellings differ, even NA and ?
        labels = np.where((labels == "?") & (written != ""), written, labels)
    else:  # programs write the same value as 1, +1 or 1.0, TRUE or True, and a gap in many ways
        whole = [re.sub(r"^\+|(?<=\d)[.,]0*$", "", text) for text in written]
        written = np.where(np.isnan(_parse(grid, index)[0]), labels, np.array(whole, str))
    spellings = collections.Counter(label for label, _ in set(zip(labels, written, strict=True)))
    merged = [label for label, count in spellings.items() if count > 1 and label != "?"]
    return np.where(np.isin(labels, merged), written, labels)


def _plain_labels(grid: Grid, index: int) -> np.ndarray:
    """A column as text, with each number, truth value and gap written in one way."""
    values, words = _parse(grid, index)
    labels = [
        _tidied(cell) if word else f"{value:.15g}"
        for cell, value, word in zip(grid.cells[index], values, words, strict=True)
    ]
    # Spreadsheets write TRUE where pandas writes True.
    labels = [text.lower() if text.lower() in ("true", "false") else text for text in labels]
    return np.where(np.isnan(values) & ~words, "?", np.array(labels, str))


def as_label(written: str) -> str:
    """The label that `as_labels` gives a cell in single quotes. Saved models may hold such.

    The reader now takes those quotes off. A level that was stored with them must go the same way,
    or it would match no cell of a new table.
    """
    if (bare := unquoted(written)) == written:
        return written
    grid = Grid([""], [np.array([bare], object)], np.array([1]), ".", [], {})
    return str(_plain_labels(grid, 0)[0])


def levels_of(labels: np.ndarray, name: str, notes: list[str]) -> tuple[str, ...]:
    """The categories, sorted. Those that look like misspellings of each other get a note."""
    levels = tuple(np.unique(labels).tolist())
    plain = {level: fold(level).rstrip(".,;") for level in levels}
    counts = collections.Counter(plain.values())
    if alike := [level for level in levels if counts[plain[level]] > 1]:
        notes.append(
            f"In {name!r}, {alike[:4]} differ only in letter case, width or a final stop, and are "
            "kept apart."
        )
    return levels


def _serial_numbers(values: np.ndarray) -> bool:
    """Whether these are whole numbers that all differ, and too many to do so by chance."""
    whole = bool(np.all(np.floor(values) == values))
    return len(values) >= 5 and whole and len(np.unique(values)) == len(values)


def _may_be_codes(grid: Grid, index: int, values: np.ndarray) -> bool:
    """Whether these could be the numbers of samples, a few of which were measured twice."""
    placed = index == 0 or bool(_SUBJECT.fullmatch(grid.names[index]))
    whole = len(values) >= 10 and bool(np.all(np.floor(values) == values))
    return placed and whole and len(np.unique(values)) >= 0.75 * len(values)


def _note_runs(grid: Grid, index: int) -> None:
    """Notes a column whose cells hold several numbers, which suggests a wrong separator."""
    cells = grid.cells[index][:200]
    spaced = cells.dtype == object and " " in "".join(cells)
    if spaced and sum(map(is_run_of_numbers, cells)) > len(cells) / 2:
        grid.notes.append(
            f"Took {grid.names[index]!r} as text, though its cells hold several numbers each; "
            "the option `separator` can cut at spaces."
        )


def _identifies(grid: Grid, index: int, values: np.ndarray | None) -> bool:
    """Whether a column names the rows, and measures nothing. `values` is None for text."""
    name = grid.names[index]
    # A refractive index measures something.
    measured = values is not None and bool(np.any(np.floor(values) < values))
    if _UNNAMED.fullmatch(name) or (_IDENTIFIER.search(name) and not measured):
        return True
    if values is not None:
        shuffled = len(values) >= 10 and values.max() == values.min() + len(values) - 1
        counts = shuffled or np.all(values[1:] == values[:-1] + 1)
        return _serial_numbers(values) and bool(counts or _SUBJECT.fullmatch(name))
    present = [label for label in as_labels(grid, index) if label != "?"]
    return len(present) >= 4 and len(set(present)) > 0.9 * len(present)


def infer(
    grid: Grid, skipped: Collection[int], categorical: Collection[int], numeric: Collection[int]
) -> list[Column]:
    """Chooses the input columns, and adds what it decided to `grid.notes`.

    Args:
        skipped: the indices of the target, and of the columns that the user ignores.
        categorical, numeric: those whose type the user or the file has stated. They are never taken
            for identifiers.
    """
    columns, empty, doubtful, codes = [], [], [], []
    identifiers = collections.defaultdict(list)
    for index, name in enumerate(grid.names):
        _note_runs(grid, index)
        if index in skipped:
            continue
        number = index in numeric or (index not in categorical and is_numeric(grid, index))
        values = _parse(grid, index)[0] if number else None
        if index not in categorical and index not in numeric and _identifies(grid, index, values):
            identifiers["numeric" if number else "categorical"].append(name)
        elif not number:
            columns.append(Column(name, levels_of(as_labels(grid, index), name, grid.notes)))
        elif np.isnan(values := as_numbers(grid, index)).all():
            empty.append(name)
        else:
            columns.append(Column(name))
            if index not in numeric and len(values) >= 10 and _serial_numbers(values):
                doubtful.append(name)
            elif index not in numeric and _may_be_codes(grid, index, values):
                codes.append(name)
    for option, names in identifiers.items():
        grid.notes.append(
            f"Left out {_some(names)} as an identifier; the option `{option}` keeps it."
        )
    if empty:
        grid.notes.append(f"Left out {_some(empty)}, with no values.")
    for names, how_many in ((doubtful, "all"), (codes, "nearly all")):
        if names:
            grid.notes.append(
                f"Kept {_some(names)}, of whole numbers that {how_many} differ; the option "
                "`ignore` leaves out an identifier."
            )
    if not columns:
        raise ValueError(" ".join(["no column is left as a feature.", *grid.notes]))
    if encoded := [column.name for column in columns if column.levels]:
        grid.notes.append(f"One-hot encoded {_some(encoded)}.")
    return columns


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more


def feature_names(columns: Sequence[Column]) -> tuple[str, ...]:
    """A name for each column of the encoded matrix."""
    groups = ([f"{name}={v}" for v in levels] if levels else [name] for name, levels in columns)
    return tuple(name for group in groups for name in group)


def encode(grid: Grid, columns: Sequence[Column]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the (n, d) features, with NaN for a missing number, and which rows have a gap.

    Columns are found by name, so a later table may have them in another order, or in another letter
    case. A category that `columns` lacks is all zeros, with a note.
    """
    require_entries(len(grid.rows), len(feature_names(columns)))
    exact = {name: index for index, name in enumerate(grid.names)}
    folded = collections.defaultdict(list)
    for index, name in enumerate(grid.names):
        folded[fold(name)].append(index)
    absent = dict.fromkeys(name for name, _ in columns if fold(name) not in folded)
    if absent and not grid.sparse:
        hint = " Without a header, columns go by position; see the option `header`."
        lacking = f"the table lacks the column(s) {_some(list(absent))}."
        raise ValueError(lacking if grid.header else lacking + hint)
    blocks, gaps, counts = [], np.zeros(len(grid.rows), bool), {}
    for name, levels in columns:
        if name in absent:
            blocks.append(np.zeros((len(grid.rows), len(levels or "x"))))
            continue
        alike = [exact[name]] if name in exact else folded[fold(name)]
        index = alike[0] if len(alike) == 1 else find(grid.names, name, "the feature")
        if levels is None:
            blocks.append(as_numbers(grid, index)[:, None])
            missing = np.isnan(blocks[-1][:, 0])
        else:
            # A level that was kept as written, such as 1.10, must be matched before 1.1 is.
            known = np.array([as_label(level) for level in levels])
            written = _as_written(grid, index)
            labels = np.where(np.isin(written, known), written, _plain_labels(grid, index))
            blocks.append(labels[:, None] == known)
            missing = labels == "?"
            if (new := ~blocks[-1].any(1) & ~missing).any():
                grid.notes.append(
                    f"{new.sum()} value(s) match no known category, and count as none of them; "
                    f"the first is in {_place(grid, index, new)}."
                )
        if missing.any():
            gaps, counts[name] = gaps | missing, int(missing.sum())
    if counts:
        first = grid.rows[np.argmax(gaps)]
        total = sum(counts.values())
        grid.notes.append(f"{total} missing value(s) in {_some(list(counts))}, from row {first}.")
    return np.hstack(blocks, dtype=float), gaps
