"""Tables as aligned text, and as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_NUMBER = re.compile(r"[-+]?\d*\.?\d+(e[-+]?\d+)?")


def text_table(
    rows: Iterable[Sequence[str]], header: Sequence[str] = (), *, rule: bool = False
) -> str:
    """Left-aligned columns of cells as they are given. `rule` underlines the header.

    The callers have rounded their numbers already, so tabulate must not parse and print them again.
    """
    import tabulate

    style = "simple" if rule else "plain"
    return tabulate.tabulate(rows, header, style, disable_numparse=True)


def as_csv(rows: Iterable[Sequence[object]]) -> str:
    """Returns CSV text that is safe to open in a spreadsheet.

    A cell of text that starts with =, +, - or @ would be run as a formula, so it gets a leading
    apostrophe. A signed number is left as it is.
    """

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@"))
        return f"'{cell}" if risky and not _NUMBER.fullmatch(str(cell)) else cell

    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return buffer.getvalue()
