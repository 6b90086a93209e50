"""Weka's ARFF. SciPy's reader guesses its spaces and quotes from one line, and so fails on many."""

import re

import numpy as np
import pandas as pd

from implicit_norms.data.tables.cells import require_entries

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
# A cell, and then a separator, a comment or the line's end.
_CELL = re.compile(rf"\s*({_QUOTED}|[^,\t]*?)(?:\s*(,)|\s+%.*|\s*$| *(\t))")
_NUMERIC, _TEXT = ("numeric", "real", "integer", "int"), ("string", "date")


def _bare(cell: str) -> str:
    return re.sub(r"\\([\\'\"%])", r"\1", cell[1:-1]) if re.fullmatch(_QUOTED, cell) else cell


def _cells(line: str) -> list[str]:
    cells = []
    for match in _CELL.finditer(line):
        cells.append(_bare(match[1]) if match[1][:1] in ("'", '"') else match[1])
        if not (match[2] or match[3]):
            break
    return cells


def _column(name: str, kind: str, cells: list[str], lines: list[int]) -> pd.Series:
    column = pd.Series(cells, name=name, dtype=object)
    if kind.startswith("{"):
        wrong = ~column.isin(["?", *_cells(kind[1 : kind.rfind("}")])])
    elif (word := kind.split()[0].lower()) in _NUMERIC:
        wrong = pd.to_numeric(column, errors="coerce").isna() & ~column.isin(["?", "NaN", "nan"])
        column = column.mask(wrong | (column == "?"), "nan").astype(float)
    elif word in _TEXT:
        return column
    else:
        raise ValueError(f"the ARFF type {kind!r} of {name!r} cannot be read. Save it as CSV.")
    if wrong.any():
        row = int(np.argmax(wrong))
        raise ValueError(
            f"line {lines[row]}: {cells[row]!r} is not of {name!r}'s ARFF type {kind}."
        )
    return column


def read_arff(text: str) -> pd.DataFrame:
    numbered = ((n, line.strip()) for n, line in enumerate(re.split(r"\r\n?|\n", text), 1))
    lines = ((number, line) for number, line in numbered if line and line[0] != "%")
    attributes = []
    for _, line in lines:
        if line.lower().startswith("@data"):
            break
        if declared := _ATTRIBUTE.fullmatch(line):
            attributes.append((_bare(declared[1]), declared[2]))
    body = dict(lines)
    require_entries(len(body), len(attributes))
    rows = []
    for number, line in body.items():
        rows.append(_cells(line))
        if line.startswith("{") or len(rows[-1]) != len(attributes):
            raise ValueError(
                f"line {number} needs a value for each of the {len(attributes)} ARFF attributes. "
                "Save sparse or weighted rows as CSV."
            )
    if not rows:
        raise ValueError("this ARFF file has no rows after @data.")
    columns = zip(attributes, zip(*rows, strict=True), strict=True)
    frame = pd.concat([_column(*head, list(cells), list(body)) for head, cells in columns], axis=1)
    frame.attrs["nominal"] = [i for i, (_, kind) in enumerate(attributes) if kind.startswith("{")]
    return frame
