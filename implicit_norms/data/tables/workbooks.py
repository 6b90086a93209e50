"""Finds the sheet of a workbook that holds the table."""

import io
import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING

from implicit_norms.data.tables.cells import Lines, Typed, fold, require_entries

if TYPE_CHECKING:
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet


def _cells(sheet: "ReadOnlyWorksheet", limit: int | None = None) -> list[tuple[int, list[str]]]:
    def text(value: object) -> str:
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


def read_workbook(data: bytes, sheet: str | None, known: Collection[str]) -> Lines:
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
