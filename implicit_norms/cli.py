"""The `implicit-norms` command."""

import contextlib
import importlib.metadata
import io
import os
import sys
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import jax

from implicit_norms._table_commands import compare, predict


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


def _keep_compiled_programs() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has placed one already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        jax.config.update("jax_compilation_cache_dir", os.path.join(home, "implicit-norms", "jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def _compile_quickly() -> None:
    """Trades the speed of programs for that of compiling them. Call it before JAX first runs."""
    jax.config.update("jax_disable_most_optimizations", True)
    # This halves the time on a CPU. Later versions lack the flag, and an unknown flag is fatal.
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="implicit-norms")
def main() -> None:
    """See which norm an optimizer minimises, and how well it generalises."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A title may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")


_device_option = click.option(
    "--device",
    type=click.Choice(["cpu", "gpu", "tpu"]),
    help="Run there, or fail if there is none.  [default: JAX's own choice]",
)
_quick_option = click.option("--quick", is_flag=True, help="Fewer seeds and steps, as a trial.")
_data_option = click.option(
    "--data",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    metavar="DIR",
    help="Folder that holds mushroom, MNIST or CIFAR-10.",
)


def _out_option(default: str) -> Any:
    text = f"Folder for the result.  [default: {default}, or {default}-quick]"
    return click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help=text)


@main.command()
@click.argument("config")
@_out_option("results/NAME")
@_device_option
@_quick_option
@_data_option
def run(config: str, out: Path | None, device: str | None, quick: bool, data: Path | None) -> None:
    """Run CONFIG, a TOML file or a name from `list`.

    Writes results.nc, PNG figures and report.html. They replace an earlier result in the same
    folder; other files there are left alone. An interrupted run resumes where it stopped.
    """
    # Imported here, so that --help need not wait for xarray and matplotlib.
    from implicit_norms.experiments._loading import load_config
    from implicit_norms.experiments._output import REPORT
    from implicit_norms.experiments._run import check_output, compute, publish
    from implicit_norms.experiments._summary import summarize

    out = Path("results", Path(config).stem + "-quick" * quick) if out is None else out
    with _plain_messages():
        _keep_compiled_programs()
        checked = load_config(config, quick=quick, folder=data)
        check_output(checked, out)
        for name, reason in checked.absent.items():
            click.echo(f"Skipped {name}: {reason}", err=True)
        result = compute(checked, out, progress=True, device=device)
        _, verdicts = publish(checked, result, out)
    summary = summarize(checked, result)
    click.echo(f"\n{checked.title}\n\n{summary}\n\n{textwrap.fill(summary.caption, 100)}\n")
    for row in verdicts:
        click.echo(f"{row.verdict:<9}  {row.claim}\n{'':<9}  {row.measured}")
    click.echo("\n" * bool(verdicts) + f"Report: {out / REPORT}")


@main.command()
@_out_option("results/reproduce")
@_device_option
@_quick_option
@_data_option
@click.option("--only", multiple=True, metavar="PREFIX", help="Configs whose names start so.")
def reproduce(out: Path | None, **options: Any) -> None:
    """Run every bundled experiment, and judge the claims of both papers.

    Writes report.html, claims.csv and a folder for each experiment. It downloads nothing, and
    resumes if it is interrupted. A claim that fails is a finding, so the exit status is still 0.
    """
    from implicit_norms.experiments import _output, _report, _reproduce

    out = Path("results", "reproduce" + "-quick" * options["quick"]) if out is None else out
    if options["quick"]:  # its time goes into compiling, not running
        _compile_quickly()
    with _plain_messages():
        _keep_compiled_programs()
        rows = _reproduce.reproduce(out, tell=lambda line: click.echo(line, err=True), **options)
    for name, row in rows:
        if row.verdict != "holds":
            click.echo(f"{row.verdict:<9}  {name}: {row.claim}")
    click.echo(f"\nIn all, {_report.tally(row for _, row in rows)}.")
    if options["quick"]:
        click.echo(_report.QUICK_CAVEAT)
    click.echo(f"Report: {out / _output.REPORT}")


@main.command("list")
def list_configs() -> None:
    """List the bundled configs."""
    from implicit_norms.experiments._files import bundled_configs, parse_toml, read_text

    with _plain_messages():
        paths = bundled_configs()
        for name, path in paths.items():
            title = parse_toml(read_text(path)).get("title", "")
            click.echo(f"{name:<{max(map(len, paths))}}  {title}")


for _command in (compare, predict):
    assert _command.callback is not None
    _command.callback = _plain_messages()(_command.callback)
    main.add_command(_command)
