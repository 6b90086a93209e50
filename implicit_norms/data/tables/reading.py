"""From a file, a data frame or an array to a matrix of features.

`parse` reads a table that is seen for the first time, and decides on its columns. `parse_like`
reads a later one by those decisions, and makes none of its own. Frames and arrays take the same
path as files, so that `compare` treats a table alike in Python and on the command line.

Missing numbers stay NaN here. Only the caller knows which rows their means may be taken from.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from implicit_norms.core.arrays import densify
from implicit_norms.core.checks import require_choice
from implicit_norms.core.types import ArrayLike
from implicit_norms.data.tables import frames, layout
from implicit_norms.data.tables.cells import Dialect, Lines, fold
from implicit_norms.data.tables.columns import (
    Column,
    as_labels,
    as_numbers,
    encode,
    find,
    infer,
    is_numeric,
    levels_of,
)
from implicit_norms.data.tables.files import open_table

Location = str | os.PathLike[str]
TableLike: TypeAlias = Location | pd.DataFrame | ArrayLike


class Parsed(NamedTuple):
    """A table as arrays.

    Attributes:
        features: shape (n, d), with NaN for a missing number.
        targets: shape (n,), floats or text. Empty if no target was named.
        target: its column's name, as the file spells it.
        columns: the input columns, each of which gives one feature or one for each category.
        rows: the n numbers of the rows in the file, which skip those that were dropped.
        notes: a sentence for everything that was skipped, guessed or encoded.
    """

    features: np.ndarray
    targets: np.ndarray
    target: str
    columns: list[Column]
    rows: np.ndarray
    notes: list[str]


@contextlib.contextmanager
def _opened(
    path: Location | pd.DataFrame, known: Iterable[object], dialect: Dialect
) -> Iterator[layout.Grid]:
    """Yields the file's table, and puts its path before any error about it."""
    if dialect.decimal is not None:
        require_choice(dialect.decimal, (".", ","), "decimal")
    in_memory = isinstance(path, pd.DataFrame)
    try:
        names = set(map(fold, known))
        content = path if in_memory else open_table(Path(path).expanduser(), dialect, names)
        if isinstance(content, Lines):
            grid = layout.from_lines(content, names, dialect)
        else:
            grid = layout.from_frame(content, names, dialect)
        if not len(grid.rows):
            raise ValueError("the table has no rows of data.")
        yield grid
    except ValueError as error:
        raise ValueError(f"{'The table' if in_memory else path}: {error}") from None


def _indices(grid: layout.Grid, names: Iterable[str | int], role: str) -> set[int]:
    names = [names] if isinstance(names, str | int) else names
    return {find(grid.names, name, role) for name in names}


def _keep(grid: layout.Grid, kept: np.ndarray) -> layout.Grid:
    """The grid with only the `kept` rows."""
    if kept.all():
        return grid
    cells = [column[kept] for column in grid.cells]
    return grid._replace(cells=cells, rows=grid.rows[kept], parsed={})


def parse(
    path: Location | pd.DataFrame,
    target: str | int | None,
    dialect: Dialect = Dialect(),
    *,
    categorical: Iterable[str | int] = (),
    numeric: Iterable[str | int] = (),
    ignore: Iterable[str | int] = (),
    missing: str = "keep",
) -> Parsed:
    """Reads a table, with the options of `read_table`.

    A row without a target is dropped. Of the policies for other gaps, "drop" and "error" are
    applied here, and any other leaves NaN.
    """
    with _opened(path, [target] if isinstance(target, str) else [], dialect) as grid:
        skipped = _indices(grid, ignore, "ignore:")
        numbered = _indices(grid, numeric, "numeric:")
        worded = _indices(grid, categorical, "categorical:") | set(grid.nominal) - numbered
        targets, name, kept = np.empty(0), "", np.ones(len(grid.rows), bool)
        if target is not None:
            index = find(grid.names, target, "the target")
            name, skipped = grid.names[index], skipped | {index}
            if index not in worded and is_numeric(grid, index):
                targets = as_numbers(grid, index)
                kept = ~np.isnan(targets)
            else:
                targets = as_labels(grid, index)
                kept = targets != "?"
                levels_of(targets, name, grid.notes)
        if not kept.all():
            where = f"{name!r} is missing, from row {grid.rows[np.argmin(kept)]}"
            if missing == "error" or not kept.any():
                raise ValueError(f"the target {where}.")
            grid.notes.append(f"Dropped {np.sum(~kept)} row(s) in which {where}.")
        # Before rows are dropped, which would hide a column that counts them.
        columns = infer(grid, skipped, worded | set(grid.coded) - numbered, numbered)
        grid = _keep(grid, kept)
        targets = targets[kept] if len(targets) else targets
        features, gaps = encode(grid, columns)
        rows = grid.rows
        if gaps.any() and (missing == "error" or (missing == "drop" and gaps.all())):
            raise ValueError(f"{grid.notes[-1]} Fill them in, or set the option `missing`.")
        if gaps.any() and missing == "drop":
            grid.notes.append(f"Dropped the {gaps.sum()} row(s) that hold them.")
            features, rows = features[~gaps], rows[~gaps]
            targets = targets[~gaps] if len(targets) else targets
        return Parsed(features, targets, name, columns, rows, grid.notes)


def parse_like(
    path: Location | pd.DataFrame, columns: Sequence[Column], dialect: Dialect = Dialect()
) -> Parsed:
    """Reads the `columns` of an earlier table, by name, and leaves any others alone.

    If neither table has a header, the new one may lack the target's column: as many columns as
    there are features are then taken in their order.
    """
    names = [column.name for column in columns]
    with _opened(path, names, dialect) as grid:
        by_position = layout.numbered(names) and not grid.header
        if by_position and len(names) == len(grid.names) and names != grid.names:
            grid = grid._replace(names=names)
            grid.notes.append(f"Took the {len(names)} columns as the features, in their order.")
        features, _ = encode(grid, columns)
        return Parsed(features, np.empty(0), "", list(columns), grid.rows, grid.notes)


def as_source(table: TableLike) -> Location | pd.DataFrame:
    """Returns a path or a frame as it is, and an array as a frame with numbered columns."""
    if isinstance(table, str | os.PathLike | pd.DataFrame):
        return table
    array = np.asarray(densify(table))
    if array.ndim != 2:
        raise ValueError(f"A table must have shape (rows, columns), not {array.shape}.")
    return frames.without_header(pd.DataFrame(array * 1.0 if array.dtype == bool else array))


def labelled_table(table: TableLike, target: str | int | ArrayLike) -> Parsed:
    """`target` names a column, or holds a value for each row."""
    source, numeric = as_source(table), []
    if source is not table:  # an array's columns are all features, even one that counts the rows
        numeric = [name for name, column in source.items() if column.dtype.kind in "iuf"]  # type: ignore[union-attr]
    if isinstance(target, str | int | np.integer):
        return parse(source, target if isinstance(target, str) else int(target), numeric=numeric)
    if not isinstance(source, pd.DataFrame):
        raise ValueError("For a file, target is the name or the number of one of its columns.")
    values = np.asarray(target)
    if values.shape not in ((len(source),), (len(source), 1)):
        raise ValueError(f"target needs one value for each of {len(source)} rows: {values.shape}.")
    name = str(getattr(target, "name", None) or "target")
    if name in source.columns:
        raise ValueError(f"The table has a column {name!r} too. Pass its name as the target.")
    return parse(source.assign(**{name: values.ravel()}), name, numeric=numeric)
