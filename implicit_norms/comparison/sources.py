"""Files, data frames and arrays, as tables that are all read by the same rules."""

import os
from typing import TypeAlias

import numpy as np
import pandas as pd

from implicit_norms.core.arrays import densify
from implicit_norms.core.types import ArrayLike
from implicit_norms.data.tables.reading import Location, Parsed, parse

TableLike: TypeAlias = Location | pd.DataFrame | ArrayLike


def as_source(table: TableLike) -> Location | pd.DataFrame:
    if isinstance(table, str | os.PathLike | pd.DataFrame):
        return table
    array = np.asarray(densify(table))
    if array.ndim != 2:
        raise ValueError(f"A table must have shape (rows, columns), not {array.shape}.")
    names = [f"column {index + 1}" for index in range(array.shape[1])]
    frame = pd.DataFrame(array * 1.0 if array.dtype == bool else array, columns=names)
    frame.attrs["header"] = False
    return frame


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
