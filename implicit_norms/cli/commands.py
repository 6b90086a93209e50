"""The commands: `run`, `reproduce` and `list` for configs, and `compare` and `predict` for tables.

Each imports its work inside its function, so that --help does not wait for pandas, scikit-learn and
matplotlib. Its docstring is its help. Results go to standard output, and notes and progress to
standard error, so that the output of `predict` can be piped.
"""

import contextlib
import errno
import io
import os
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from click.decorators import FC

from implicit_norms.cli.compilation import compile_quickly, keep_compiled_programs
from implicit_norms.data.tables.cells import Dialect


@contextlib.contextmanager
def _plain_messages() -> Iterator[None]:
    """Shows each warning, and each error that a user can fix, in one line.

    Any other exception is a fault of the library, and keeps its traceback.
    """

    def show(message: Warning | str, *_: object, **__: object) -> None:
        click.echo(f"Warning: {message}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except (ValueError, MemoryError, ImportError, OSError) as error:
            raise click.ClickException(" ".join(str(error).split("\n"))) from error


@contextlib.contextmanager
def _writing_into(out: Path, *, resumes: bool) -> Iterator[None]:
    """Says what a full disk leaves, and how to go on."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT):
            raise
        advice = "Free some space, or name another folder with --out, and run it again."
        if resumes:
            advice = (
                "Free some space, or move the folder and name its new place with --out: the run "
                "then goes on from the work that it could keep."
            )
        raise click.ClickException(
            f"There is no room to write into {out} ({os.strerror(error.errno)}). Any earlier "
            f"result there is intact. {advice}"
        ) from error


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="implicit-norms")
def main() -> None:
    """See which norm an optimizer minimises, and how well it generalises."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A title may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")


_PATH = click.Path(path_type=Path)
_device_option = click.option(
    "--device",
    type=click.Choice(["cpu", "gpu", "tpu"]),
    help="Run on this kind of device, or fail if there is none.  [default: JAX's own choice]",
)
_quick_option = click.option("--quick", is_flag=True, help="Fewer seeds and steps, as a trial.")
_data_option = click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="DIR",
    help="Folder that holds mushroom, MNIST or CIFAR-10.",
)


def _usual_folder(name: str, quick: bool) -> Path:
    """A quick result gets a folder of its own, since it may not replace one of full size."""
    return Path("results", f"{name}-quick" if quick else name)


def _out_option(default: str) -> Callable[[FC], FC]:
    text = f"Folder for the result.  [default: {default}]"
    return click.option("--out", type=_PATH, metavar="DIR", help=text)


@main.command()
@click.argument("config")
@_out_option("results/NAME, or results/NAME-quick")
@_device_option
@_quick_option
@_data_option
def run(config: str, out: Path | None, device: str | None, quick: bool, data: Path | None) -> None:
    """Run CONFIG, a TOML file or a name from `list`.

    Writes results.nc, PNG figures and report.html. Another experiment's result in the same folder
    moves to a subfolder; other files there are left alone. An interrupted run resumes where it
    stopped, and more seeds, grid values or optimizers compute only the new runs.
    """
    from implicit_norms.experiments.loading import load_config
    from implicit_norms.experiments.report import summarize
    from implicit_norms.experiments.running import check_output, compute, publish
    from implicit_norms.reports.pages import REPORT

    out = out or _usual_folder(Path(config).stem, quick)
    with _plain_messages(), _writing_into(out, resumes=not quick):
        keep_compiled_programs()
        checked = load_config(config, quick=quick, folder=data)
        check_output(checked, out)
        for name, reason in checked.absent.items():
            click.echo(f"Skipped {name}: {reason}", err=True)
        result = compute(checked, out, progress=True, device=device)
        _, verdicts = publish(checked, result, out, device)
    summary = summarize(checked, result)
    click.echo(f"\n{checked.title}\n\n{summary}\n\n{textwrap.fill(summary.caption, 100)}\n")
    if summary.edge_warning:
        click.echo(f"{textwrap.fill(summary.edge_warning, 100)}\n")
    for row in verdicts:
        click.echo(f"{row.verdict:<12}  {row.claim}\n{'':<12}  {row.measured}")
    if verdicts:
        click.echo()
    click.echo(f"Report: {out / REPORT}")


@main.command()
@_out_option("results/reproduce, or results/reproduce-quick")
@_device_option
@_quick_option
@_data_option
@click.option(
    "--only",
    multiple=True,
    metavar="PREFIX",
    help="Run only the configs whose names start with this.",
)
def reproduce(
    out: Path | None, device: str | None, quick: bool, data: Path | None, only: tuple[str, ...]
) -> None:
    """Run every bundled experiment, and judge the claims of both papers.

    Writes report.html, claims.csv and a folder for each experiment. It downloads nothing, and
    resumes if it is interrupted. A claim that fails is a finding, so the exit status is still 0.
    """
    from implicit_norms.experiments.report import QUICK_CAVEAT, tally
    from implicit_norms.experiments.running import reproduce_all
    from implicit_norms.reports.pages import REPORT

    out = out or _usual_folder("reproduce", quick)
    if quick:  # its time goes into compiling, not running
        compile_quickly()
    with _plain_messages(), _writing_into(out, resumes=True):
        keep_compiled_programs()
        rows = reproduce_all(out, quick=quick, only=only, data=data, device=device)
    for name, row in rows:
        if row.verdict != "holds":
            click.echo(f"{row.verdict:<12}  {name}: {row.claim}")
    click.echo(f"\nIn all, {tally(row for _, row in rows)}.")
    if quick:
        click.echo(QUICK_CAVEAT)
    click.echo(f"Report: {out / REPORT}")


@main.command("list")
@_plain_messages()
def list_configs() -> None:
    """List the bundled configs."""
    from implicit_norms.experiments.loading import bundled_configs, parse_toml, read_text

    paths = bundled_configs()
    for name, path in paths.items():
        title = parse_toml(read_text(path)).get("title", "")
        click.echo(f"{name:<{max(map(len, paths))}}  {title}")


def _dialect_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds an option for each field of `Dialect`."""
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


@main.command(context_settings={"show_default": True})
@click.argument("table", type=_PATH)
@click.option(
    "--target",
    required=True,
    metavar="COLUMN",
    help="The column to predict: its name, or its number from 1.",
)
@_out_option("results/NAME")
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
@_plain_messages()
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
    dialect = Dialect(**{name: options.pop(name) for name in Dialect._fields})
    reading = {name: options.pop(name) for name in ("categorical", "numeric", "ignore", "missing")}
    parsed = parse(table, target, dialect, **reading)
    extra = None if unlabeled is None else parse_like(unlabeled, parsed.columns, dialect)
    with _writing_into(out, resumes=False):
        compared = compare_norms(parsed, extra, f"Norms compared on {table.name}", **options)
        compared.save(out)
    click.echo(compared)
    click.echo(f"\nReport: {out / 'report.html'}")


@main.command()
@click.argument("folder", metavar="DIR", type=_PATH)
@click.argument("table", type=_PATH)
@_dialect_options
@_plain_messages()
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
