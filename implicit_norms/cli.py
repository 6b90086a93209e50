"""The `implicit-norms` command."""

import contextlib
import io
import sys
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path

import click


@contextlib.contextmanager
def _plain_messages() -> Iterator[None]:
    """Shows what a user can mend as one line each, without a traceback or a source line."""

    def show(message: Warning | str, *_: object, **__: object) -> None:
        click.echo(f"Warning: {message}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except (ValueError, MemoryError, ImportError, OSError) as error:
            raise click.ClickException(" ".join(str(error).split("\n"))) from error


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="implicit-norms")
def main() -> None:
    """See which norm an optimizer minimises, and how well it generalises."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A title may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")


@main.command()
@click.argument("config")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Folder for the result.  [default: results/NAME]",
)
def run(config: str, out: Path | None) -> None:
    """Run CONFIG, a TOML file or a name from `list`.

    Writes results.nc, PNG figures and report.html. They replace an earlier result in the same
    folder; other files there are left alone.
    """
    # Imported here, so that --help need not wait for xarray and matplotlib.
    from implicit_norms.experiments._config import load_config
    from implicit_norms.experiments._output import REPORT
    from implicit_norms.experiments._run import run_config
    from implicit_norms.experiments._summary import summarize

    out = Path("results", Path(config).stem) if out is None else out
    with _plain_messages():
        checked = load_config(config)
        summary = summarize(checked, run_config(checked, out, progress=True))
    click.echo(f"\n{checked.title}\n\n{summary}\n\n{textwrap.fill(summary.caption, 100)}")
    click.echo(f"\nReport: {out / REPORT}")


@main.command("list")
def list_configs() -> None:
    """List the bundled configs."""
    from implicit_norms.experiments._files import bundled_configs, parse_toml, read_text

    with _plain_messages():
        paths = bundled_configs()
        for name, path in paths.items():
            title = parse_toml(read_text(path)).get("title", "")
            click.echo(f"{name:<{max(map(len, paths))}}  {title}")
