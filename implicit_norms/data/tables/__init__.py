"""A user's own table, as arrays."""

import os
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from implicit_norms.core.checks import require_choice
from implicit_norms.data.tables.cells import Dialect

__all__ = ["Table", "read_table"]


class Table(NamedTuple):
    """What `read_table` returns.

    Attributes:
        features: float64, shape (n, d).
        targets: shape (n,): floats, or text labels. None if no target was named.
        columns: the d names. A one-hot column is named `column=value`.
        notes: a sentence for everything that was skipped, encoded or filled in.
    """

    features: np.ndarray
    targets: np.ndarray | None
    columns: tuple[str, ...]
    notes: tuple[str, ...]


def read_table(
    path: str | os.PathLike[str],
    target: str | int | None = None,
    *,
    categorical: Iterable[str | int] = (),
    numeric: Iterable[str | int] = (),
    ignore: Iterable[str | int] = (),
    missing: str = "mean",
    header: bool | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    transpose: bool = False,
) -> Table:
    """Reads a table from a file, as a matrix of features and a vector of targets.

    It reads CSV, TSV, xlsx, Parquet, npy, npz, ARFF and svmlight, also in gzip, bzip2 or xz.

    The limits are 128 MiB unpacked, and 20 million entries after encoding.

    Text columns are one-hot encoded, and identifier columns left out. Each such decision is in
    `.notes`, and is also given as a warning. An ambiguous file is a ValueError that names the
    option that settles it. A column is given by name, in any letter case, or by its number:
    1 is the first, and -1 the last.

    Args:
        path: the file. Its format is detected from its content.
        target: the column to predict. Rows in which it is missing are dropped.
        categorical: columns to one-hot encode, though they look like numbers or identifiers.
        numeric: columns to keep as numbers, though they look like identifiers.
        ignore: columns to leave out.
        missing: for `?`, `NA` and empty cells. "mean" fills in the column's mean, and "keep"
            leaves NaN; both make it a category of its own in a text column. "drop" drops the
            row, and "error" refuses the file.
        header, separator, decimal, encoding, sheet: by default, detected from the content.
        transpose: the file has an example in each column, and the names in its first column.

    Returns:
        A `Table` with `.features` of shape (n, d), `.targets` of shape (n,), the d names in
        `.columns`, and `.notes`.

    >>> import implicit_norms as inorm, pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "doses.csv")
    ...     _ = path.write_text("dose;Yield\\n0,5;1\\n1,5;4\\n")
    ...     table = inorm.read_table(path, target="yield")
    >>> table.features.tolist(), table.targets.tolist(), table.columns
    ([[0.5], [1.5]], [1.0, 4.0], ('dose',))
    """
    # These load pandas, which `import implicit_norms` must not.
    from implicit_norms.data.tables.columns import feature_names
    from implicit_norms.data.tables.reading import parse

    require_choice(missing, ("mean", "keep", "drop", "error"), "missing")
    dialect = Dialect(header, separator, decimal, encoding, sheet, transpose)
    features, targets, _, columns, _, notes = parse(
        path,
        target,
        dialect,
        categorical=categorical,
        numeric=numeric,
        ignore=ignore,
        missing=missing,
    )
    if missing == "mean" and (gaps := np.isnan(features)).any():
        means = np.nansum(features, 0) / np.maximum(np.sum(~gaps, 0), 1)
        features = np.where(gaps, means, features)
        notes.append("Filled in each missing number with its column's mean.")
    if notes:
        warnings.warn(f"{path}: {' '.join(notes)}", stacklevel=2)
    return Table(
        features, None if target is None else targets, feature_names(columns), tuple(notes)
    )
