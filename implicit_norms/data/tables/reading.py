"""From a path to arrays: for a table seen for the first time, and for one with known columns."""

import contextlib
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from implicit_norms.core.checks import require_choice
from implicit_norms.data.tables import columns as _columns
from implicit_norms.data.tables import files as _files
from implicit_norms.data.tables import layout as _layout
from implicit_norms.data.tables.columns import Column

Location = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How a file is written. None means: tell from its content."""

    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None


class Parsed(NamedTuple):
    """`rows` are numbers in the file. A missing number is NaN in `features`."""

    features: np.ndarray
    targets: np.ndarray
    target: str
    columns: list[Column]
    rows: np.ndarray
    notes: list[str]


@contextlib.contextmanager
def _opened(path: Location, known: Iterable[object], dialect: Dialect) -> Iterator[_layout.Grid]:
    """Yields the file's table, and puts its path before any error about it."""
    if dialect.decimal is not None:
        require_choice(dialect.decimal, (".", ","), "decimal")
    try:
        file, names = Path(path).expanduser(), set(map(_files.fold, known))
        content = _files.open_table(file, dialect.separator, dialect.encoding, dialect.sheet, names)
        if isinstance(content, _files.Lines):
            grid = _layout.from_lines(content, names, dialect.header, dialect.decimal)
        else:
            grid = _layout.from_frame(content)
        if not len(grid.rows):
            raise ValueError("the table has no rows of data.")
        yield grid
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _indices(grid: _layout.Grid, names: Iterable[str | int], role: str) -> set[int]:
    names = [names] if isinstance(names, str | int) else names
    return {_columns.find(grid.names, name, role) for name in names}


def _keep(grid: _layout.Grid, kept: np.ndarray) -> _layout.Grid:
    if kept.all():
        return grid
    cells = [column[kept] for column in grid.cells]
    return grid._replace(cells=cells, rows=grid.rows[kept], parsed={})


def parse(
    path: Location,
    target: str | int | None,
    dialect: Dialect = Dialect(),
    *,
    categorical: Iterable[str | int] = (),
    numeric: Iterable[str | int] = (),
    ignore: Iterable[str | int] = (),
    missing: str = "keep",
) -> Parsed:
    """Reads a table. Without a `target`, `targets` is empty."""
    with _opened(path, [target] if isinstance(target, str) else [], dialect) as grid:
        skipped = _indices(grid, ignore, "ignore:")
        worded = _indices(grid, categorical, "categorical:")
        numbered = _indices(grid, numeric, "numeric:")
        targets, name, kept = np.empty(0), "", np.ones(len(grid.rows), bool)
        if target is not None:
            index = _columns.find(grid.names, target, "the target")
            name, skipped = grid.names[index], skipped | {index}
            if index not in worded and _columns.is_numeric(grid, index):
                targets = _columns.as_numbers(grid, index)
                kept = ~np.isnan(targets)
            else:
                targets = _columns.as_labels(grid, index)
                kept = targets != "?"
                _columns.levels_of(targets, name, grid.notes)
        if not kept.all():
            where = f"{name!r} is missing, from row {grid.rows[np.argmin(kept)]}"
            if missing == "error" or not kept.any():
                raise ValueError(f"the target {where}.")
            grid.notes.append(f"Dropped {np.sum(~kept)} row(s) in which {where}.")
        # Before rows are dropped, which would hide a column that counts them.
        columns = _columns.infer(grid, skipped, worded, numbered)
        grid = _keep(grid, kept)
        targets = targets[kept] if len(targets) else targets
        features, gaps = _columns.encode(grid, columns)
        rows = grid.rows
        if gaps.any() and (missing == "error" or (missing == "drop" and gaps.all())):
            raise ValueError(f"{grid.notes[-1]} Fill them in, or set the option `missing`.")
        if gaps.any() and missing == "drop":
            grid.notes.append(f"Dropped the {gaps.sum()} row(s) that hold them.")
            features, rows = features[~gaps], rows[~gaps]
            targets = targets[~gaps] if len(targets) else targets
        return Parsed(features, targets, name, columns, rows, grid.notes)


def parse_like(path: Location, columns: Sequence[Column], dialect: Dialect = Dialect()) -> Parsed:
    """Reads the `columns` of an earlier table, by name, and leaves any others alone."""
    with _opened(path, [column.name for column in columns], dialect) as grid:
        names = [column.name for column in columns]
        by_position = _layout.numbered(names) and not grid.header
        if by_position and len(names) == len(grid.names) and names != grid.names:
            grid = grid._replace(names=names)
            grid.notes.append(f"Took the {len(names)} columns as the features, in their order.")
        features, _ = _columns.encode(grid, columns)
        return Parsed(features, np.empty(0), "", list(columns), grid.rows, grid.notes)
