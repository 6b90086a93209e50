"""Formats that state their columns' types: npy, npz, Parquet, svmlight and ARFF.

Each becomes a data frame. What else a format knows goes in the frame's `attrs`, for `layout`:

  header    False if the columns had no names
  sparse    present if a column that the file lacks is all zeros
  nominal   the indices of the columns that are declared to hold categories

All but ARFF are read by their usual library, and none may unpickle anything.
"""

import io
import re

import numpy as np
import pandas as pd

from implicit_norms.data.tables.cells import require_bytes, require_entries


def _spread(name: str, array: np.ndarray) -> pd.DataFrame:
    """One column for each entry of a row: `name`, or else name1, name2 and so on."""
    array = array.astype(str) if array.dtype.kind == "S" else array
    size = int(np.prod(array.shape[1:]))
    require_entries(len(array), size)
    names = [name] if size == 1 else [f"{name}{index + 1}" for index in range(size)]
    return pd.DataFrame(array.reshape(len(array), size), columns=names)


def without_header(frame: pd.DataFrame) -> pd.DataFrame:
    """Numbers the columns of a frame that was made from a bare array."""
    frame.columns = [f"column {index + 1}" for index in range(frame.shape[1])]
    frame.attrs["header"] = False
    return frame


def read_npz(data: bytes) -> pd.DataFrame:
    """Puts the arrays side by side, so that X and y become the columns X1, X2, ... and y."""
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        try:
            arrays = {name: archive[name] for name in archive.files}
        except ValueError as error:
            raise ValueError(f"{error}. Save arrays of numbers or of str.") from None
    shapes = {name: array.shape for name, array in arrays.items()}
    if len({shape[:1] for shape in shapes.values()}) != 1 or () in shapes.values():
        raise ValueError(f"every array needs the same number of rows, but the shapes are {shapes}.")
    return pd.concat([_spread(name, array) for name, array in arrays.items()], axis=1)


def read_parquet(data: bytes) -> pd.DataFrame:
    """The sizes in the footer are checked first, since Parquet compresses by itself."""
    from pyarrow import parquet

    metadata = parquet.read_metadata(io.BytesIO(data))
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    require_bytes(sum(group.total_byte_size for group in groups))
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


def read_svmlight(text: str) -> pd.DataFrame:
    """The first column is `label`, and the others are x1, x2, ..., made dense."""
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


def read_npy(data: bytes) -> pd.DataFrame:
    """A structured array keeps its fields' names. Any other has numbered columns."""
    try:
        array = np.load(io.BytesIO(data), allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise ValueError(f"{error}. Save a whole array of numbers or of str.") from None
    if not array.ndim:
        raise ValueError("this array is a single value, with no rows.")
    if array.dtype.names:
        return pd.concat([_spread(name, array[name]) for name in array.dtype.names], axis=1)
    return without_header(_spread("", array))


_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\S.*)", re.IGNORECASE)
# A cell, and then a separator, a comment or the line's end.
_CELL = re.compile(rf"\s*({_QUOTED}|[^,\t]*?)(?:\s*(,)|\s+%.*|\s*$| *(\t))")
_NUMERIC, _TEXT = ("numeric", "real", "integer", "int"), ("string", "date")


def _bare(cell: str) -> str:
    return re.sub(r"\\([\\'\"%])", r"\1", cell[1:-1]) if re.fullmatch(_QUOTED, cell) else cell


def _cells(line: str) -> list[str]:
    """The cells of an ARFF row, or of a list of categories. Commas and tabs both separate them."""
    cells = []
    for match in _CELL.finditer(line):
        cells.append(_bare(match[1]) if match[1][:1] in ("'", '"') else match[1])
        if not (match[2] or match[3]):
            break
    return cells


def _column(name: str, kind: str, cells: list[str], lines: list[int]) -> pd.Series:
    """One ARFF attribute's cells, checked against its type. `lines` are for errors."""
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
    """Weka's ARFF. SciPy's reader guesses spaces and quotes from one line, and fails on many."""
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
