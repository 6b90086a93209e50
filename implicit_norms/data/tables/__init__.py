"""A user's own table, as arrays.

A file passes through four forms, each made by its own module:

  files      path -> `Lines`, which are rows of text (`delimited`, and workbooks), or a data frame
             if the format states its types (`frames`)
  layout     either of those -> a `Grid`: named columns, without titles and totals
  columns    `Grid` -> a list of `Column`s, which says how each is encoded -> a matrix
  reading    drives these, and deals with the target and with gaps

The list of columns is all that is learnt from a table. A saved model keeps it, so that a later file
is encoded in the same way, whatever its format.

Files come as people save them, and a silent misreading is the worst outcome. So every guess follows
one rule. Where the content settles a question, the answer is taken, and anything skipped or changed
gets a note. Where it does not, the error names the row and the option that settles it. That is also
why cells stay text until their column is understood: pandas would by then have merged the
categories 1.1 and 1.10, and lost the numbers of the rows.
"""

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

    The formats give these columns:

    - CSV and TSV are cut at commas, semicolons, tabs, bars or spaces, or as a `sep=` line says.
      They may be UTF-8, UTF-16, UTF-32 or Windows-1252, which is taken for any other code page.
    - xlsx: those of the one sheet that has the named columns.
    - Parquet: a column `e` of lists becomes `e1`, `e2`, ...
    - npz: an array `X` becomes `X1`, `X2`, ..., and a vector keeps its name.
    - npy, and a file with no header: `column 1`, `column 2`, ... A record array keeps its names.
    - ARFF: as declared, so a nominal column is one-hot. No sparse or weighted rows.
    - svmlight: `label`, then `x` and each index.
    - MATLAB, R, HDF5, GEO, pickled and old Excel files are refused, with a way to convert them.

    Title rows, empty rows, a repeated header and a last row labelled "Total" are skipped. Single
    quotes are removed, and numbers aligned with spaces among tabs are cut at both. Decimal commas
    and thousands separators are read. An empty cell, `?`, `NA`, `N/A`, `#N/A`, `<NA>`, `NaN` and
    `null` are missing, in any letter case, unless ARFF declares one a category.

    An identifier is an unnamed first column, one with a name like `id`, a row count, or text that
    hardly repeats. Other whole numbers that all differ, or nearly all in the first column, are
    kept, with a note from 10 rows on. Codes stay numbers unless ARFF or pandas declares them
    categories. As categories, `1.1` and `1.10` differ.

    These are errors: a first row that could be names or data, such as wavelengths, unless it has
    the target's name; `1,234` as the only evidence of a decimal mark; a word, date, percentage or
    infinity among numbers; a row of another length; an open quote; two columns of one name; and
    several sheets that could hold the table.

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
    roles = {"categorical": categorical, "numeric": numeric, "ignore": ignore}
    parsed = parse(path, target, dialect, missing=missing, **roles)
    features, notes = parsed.features, parsed.notes
    if missing == "mean" and (gaps := np.isnan(features)).any():
        means = np.nansum(features, 0) / np.maximum(np.sum(~gaps, 0), 1)
        features = np.where(gaps, means, features)
        notes.append("Filled in each missing number with its column's mean.")
    if notes:
        warnings.warn(f"{path}: {' '.join(notes)}", stacklevel=2)
    targets = None if target is None else parsed.targets
    return Table(features, targets, feature_names(parsed.columns), tuple(notes))
