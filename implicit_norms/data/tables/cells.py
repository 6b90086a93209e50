"""What every format's reader shares: rows of cells, folded names, and the limits on size.

A table is held in memory several times over while it is read, and a one-hot encoding can multiply
it. So each reader checks the limits as soon as it knows a size, and before it allocates.
"""

import unicodedata
from typing import NamedTuple

MAX_BYTES, MAX_ENTRIES = 128 * 2**20, 20_000_000


class Dialect(NamedTuple):
    """How a file is written. None means: tell from its content."""

    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    transpose: bool = False


class Typed(str):
    """A number that a spreadsheet stored as one, so that its decimal mark is not in doubt."""


class Lines(NamedTuple):
    """A file as rows of stripped text, which may differ in length.

    Attributes:
        rows: pairs of a row's number in the file, as an editor shows it, and its cells.
        separator: what the text was cut at, or None for a spreadsheet.
        notes: what the reader guessed.
    """

    rows: list[tuple[int, list[str]]]
    separator: str | None
    notes: tuple[str, ...] = ()


def unquoted(cell: str) -> str:
    """A cell without the single quotes that Weka, MATLAB and SQL put around text."""
    return cell[1:-1].strip() if len(cell) > 1 and cell[0] == cell[-1] == "'" else cell


def fold(name: object) -> str:
    """A name without its quotes, letter case, accents' composition and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", unquoted(str(name))).casefold().split())


def require_entries(rows: int, columns: int) -> None:
    if rows * columns > MAX_ENTRIES:
        raise ValueError(
            f"{rows:,} rows by {columns:,} columns is past the limit of {MAX_ENTRIES:,} entries. "
            "Save fewer rows or columns."
        )


def require_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"the file is past the limit of {MAX_BYTES / 2**20:g} MiB, uncompressed. "
            "Save fewer rows or columns."
        )
