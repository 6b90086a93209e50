"""Cuts text into cells.

The `csv` module does the cutting, and this one chooses the separator. `csv.Sniffer` goes by the
counts of characters, which titles and decimal commas mislead. Here each candidate cuts the first
rows, and is scored by how many of them get the same number of cells.
"""

import collections
import csv
import io
import itertools
import re
from typing import TYPE_CHECKING

from implicit_norms.data.tables.cells import Lines, require_entries

if TYPE_CHECKING:
    import _csv

_NUMBER = r"([-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?|\?|NA|NaN)"
_SPACED = re.compile(rf"{_NUMBER}( +{_NUMBER})+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}( \d{3})+([.,]\d*)?")


def is_run_of_numbers(cell: str) -> bool:
    """Whether a cell holds several numbers, with spaces between them."""
    return bool(_SPACED.fullmatch(cell)) and not _THOUSANDS.fullmatch(cell)


def _split(text: str, separator: str) -> "_csv.Reader":
    """Returns a reader of the rows. A space as the separator means any run of spaces and tabs."""
    if separator == " ":
        text = re.sub(r"(?<![ \t])[ \t]+(?=[\r\n]|\Z)", "", text).replace("\t", " ")
    return csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)


def _first_rows(text: str, separator: str) -> list[list[str]]:
    try:
        return [row for row in itertools.islice(_split(text, separator), 200) if row]
    except csv.Error:
        return []


def _separator(text: str) -> str:
    """The character that cuts most rows into equally many cells.

    Spaces are tried only if no other character cuts anything, since text is full of them.
    """
    text = text[: text.find("\n", 2**20) + 1 or None]

    def agreement(separator: str) -> float:
        rows = _first_rows(text, separator)
        width, count = collections.Counter(map(len, rows or [[]])).most_common(1)[0]
        return count / len(rows) if width > 1 else 0

    shares = {separator: agreement(separator) for separator in "\t;|,"}
    best = max(shares.values())
    if not best:
        return " " if agreement(" ") > 0.9 else ","
    # Commas come last, since decimal commas also cut rows evenly.
    return next(separator for separator, share in shares.items() if share >= 0.75 * best)


def _cut_at_spaces_too(lines: Lines) -> Lines:
    """For numbers that are aligned with spaces, in a file with a tab here and there."""
    first = [row for _, row in lines.rows[:200] if any(row)]
    runs = collections.Counter(
        (index, len(cell.split()))
        for row in first
        for index, cell in enumerate(row)
        if is_run_of_numbers(cell)
    )
    spaced = {index for (index, _), count in runs.items() if count >= max(2, 0.9 * len(first) - 1)}
    if not spaced:
        return lines

    def cut(row: list[str]) -> list[str]:
        parts = (cell.split() if index in spaced else [cell] for index, cell in enumerate(row))
        return list(itertools.chain(*parts))

    note = "Cut numbers at spaces as well as tabs; the option `separator` can say 'tab'."
    return Lines([(number, cut(row)) for number, row in lines.rows], lines.separator, (note,))


def read_delimited(text: str, separator: str | None) -> Lines:
    """Returns every row with its line number. Excel's `sep=` line, if any, names the separator."""
    if declared := re.match(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE):
        separator, text = separator or declared[1], text[declared.end() :]
    stated = bool(separator)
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
    found = Lines(rows, separator)
    return _cut_at_spaces_too(found) if separator == "\t" and not stated else found
