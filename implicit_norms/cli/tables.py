"""The `compare` and `predict` commands. They import their work late, so that --help is quick."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.decorators import FC

from implicit_norms.cli.messages import plain_messages, writing_into
from implicit_norms.data.tables.cells import Dialect

_PATH = click.Path(path_type=Path)
_DIALECT = ("header", "separator", "decimal", "encoding", "sheet", "transpose")


def _dialect_options(command: Callable[..., None]) -> Callable[..., None]:
    options = (
        click.option("--header/--no-header", default=None, help="Whether columns have names."),
        click.option("--separator", metavar="CHAR", help="The cell separator, or 'tab'."),
        click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark."),
        click.option("--encoding", help="The text encoding, such as cp1251."),
        click.option("--sheet", help="The sheet of a workbook."),
        click.option("--transpose", is_flag=True, help="The file has an example in each column."),
    )
    for option in reversed(options):
        command = option(command)
    return command


def _columns(name: str, text: str) -> Callable[[FC], FC]:
    return click.option(name, multiple=True, metavar="COLUMN", help=f"{text} May be repeated.")


@click.command(context_settings={"show_default": True})
@click.argument("table", type=_PATH)
@click.option(
    "--target",
    required=True,
    metavar="COLUMN",
    help="The column to predict: its name, or its number from 1.",
)
@click.option(
    "--out", type=_PATH, metavar="DIR", help="Folder for the result.  [default: results/NAME]"
)
@click.option(
    "--unlabeled",
    type=_PATH,
    metavar="FILE",
    help="More rows, with no targets, to estimate the covariance from.",
)
@click.option(
    "--task",
    type=click.Choice(["regression", "classification"]),
    help="By default, detected from the target.",
)
@click.option(
    "--features",
    type=click.Choice(["raw", "ntk"]),
    default="raw",
    help="Fit the columns themselves, or a wide network's features of them.",
)
@click.option("--standardize/--no-standardize", default=True, help="Scale each column on its own.")
@click.option("--folds", type=click.IntRange(2), default=5, help="Cross-validation folds.")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Cross-validation repeats.")
@click.option(
    "--max-rows",
    type=click.IntRange(1),
    help="Subsample a longer table to this many rows.  [default: 1000, or 400 for ntk]",
)
@click.option(
    "--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Random seed for the splits."
)
@_columns("--categorical", "A column to one-hot encode.")
@_columns("--numeric", "A column to keep, though it looks like an identifier.")
@_columns("--ignore", "A column to leave out.")
@click.option(
    "--missing", type=click.Choice(["mean", "drop", "error"]), default="mean", help="For gaps."
)
@_dialect_options
@plain_messages()
def compare(
    table: Path, target: str, out: Path | None, unlabeled: Path | None, **options: Any
) -> None:
    """Compare norms, optimizers and ridge on TABLE, by cross-validation.

    TABLE is CSV, TSV, xlsx, Parquet, npy, npz, ARFF or svmlight; its format is detected from its
    content, unless you set an option. Writes report.html, scores.csv, summary.csv and model.json.
    """
    from implicit_norms.comparison.results import check_output
    from implicit_norms.comparison.workflow import compare_norms
    from implicit_norms.data.tables.reading import parse, parse_like

    out = Path("results", table.name.split(".")[0]) if out is None else out
    check_output(out)
    dialect = Dialect(**{name: options.pop(name) for name in _DIALECT})
    reading = {name: options.pop(name) for name in ("categorical", "numeric", "ignore", "missing")}
    parsed = parse(table, target, dialect, **reading)
    extra = None if unlabeled is None else parse_like(unlabeled, parsed.columns, dialect)
    with writing_into(out, resumes=False):
        compared = compare_norms(parsed, extra, f"Norms compared on {table.name}", **options)
        compared.save(out)
    click.echo(compared)
    click.echo(f"\nReport: {out / 'report.html'}")


@click.command()
@click.argument("folder", metavar="DIR", type=_PATH)
@click.argument("table", type=_PATH)
@_dialect_options
@plain_messages()
def predict(folder: Path, table: Path, **dialect: Any) -> None:
    """Apply the model that `compare` saved in DIR to TABLE.

    Columns are matched by name, and others are ignored. Prints CSV: each row's number in TABLE,
    and its prediction.
    """
    import numpy as np

    from implicit_norms.comparison.saved import load
    from implicit_norms.data.tables.reading import parse_like
    from implicit_norms.reports.text import as_csv

    saved = load(folder)
    parsed = parse_like(table, saved.columns, Dialect(**dialect))
    if np.isnan(parsed.features).any():
        parsed.notes.append("A missing number takes its column's mean over the training rows.")
    for note in parsed.notes:
        click.echo(f"Note: {note}", err=True)
    rows = zip(parsed.rows.tolist(), saved.predict(parsed.features), strict=True)
    click.echo(as_csv([("row", f"predicted {saved.target}"), *rows]).encode(), nl=False)
