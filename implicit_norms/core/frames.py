"""Lining the columns of one data frame up with those of another."""

from implicit_norms.core.checks import require
from implicit_norms.core.types import Inputs

Names = tuple[str, ...] | None


def column_names(table: Inputs) -> Names:
    """Those of a data frame, if all are text. Numbered columns are matched by position."""
    columns = getattr(table, "column_names", None) if hasattr(table, "schema") else None
    names = tuple(columns or getattr(table, "columns", ()))
    return names if names and all(isinstance(name, str) for name in names) else None


def in_order_of(expected: Names, table: Inputs, name: str) -> Inputs:
    """The table with its columns in the `expected` order, if it has names for them."""
    found = column_names(table)
    if expected is None or found is None or found == expected:
        return table
    missing, unknown = sorted({*expected} - {*found}), sorted({*found} - {*expected})
    require(
        not (missing or unknown) and len({*found}) == len(found) == len(expected),
        f"The columns of {name} are not those of the training data: it lacks {missing[:5]}, adds "
        f"{unknown[:5]}, or repeats a name. To match them by position, pass a NumPy array.",
    )
    return table.select(list(expected)) if hasattr(table, "schema") else table[list(expected)]
