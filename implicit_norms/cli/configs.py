"""The commands that work on configs. They import their work late, so that --help is quick."""

import textwrap
from collections.abc import Callable
from pathlib import Path

import click
from click.decorators import FC

from implicit_norms.cli.compilation import compile_quickly, keep_compiled_programs
from implicit_norms.cli.messages import plain_messages, writing_into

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
    return Path("results", f"{name}-quick" if quick else name)


def _out_option(default: str) -> Callable[[FC], FC]:
    text = f"Folder for the result.  [default: {default}, or {default}-quick]"
    return click.option("--out", type=click.Path(path_type=Path), metavar="DIR", help=text)


@click.command()
@click.argument("config")
@_out_option("results/NAME")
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
    from implicit_norms.experiments.running import check_output, compute, publish
    from implicit_norms.experiments.summary import summarize
    from implicit_norms.reports.pages import REPORT

    out = out or _usual_folder(Path(config).stem, quick)
    with plain_messages(), writing_into(out, resumes=not quick):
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


@click.command()
@_out_option("results/reproduce")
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
    from implicit_norms.experiments.reproduce import reproduce_all
    from implicit_norms.reports.pages import REPORT

    out = out or _usual_folder("reproduce", quick)
    if quick:  # its time goes into compiling, not running
        compile_quickly()
    with plain_messages(), writing_into(out, resumes=True):
        keep_compiled_programs()
        rows = reproduce_all(
            out,
            quick=quick,
            only=only,
            data=data,
            device=device,
            tell=lambda line: click.echo(line, err=True),
        )
    for name, row in rows:
        if row.verdict != "holds":
            click.echo(f"{row.verdict:<12}  {name}: {row.claim}")
    click.echo(f"\nIn all, {tally(row for _, row in rows)}.")
    if quick:
        click.echo(QUICK_CAVEAT)
    click.echo(f"Report: {out / REPORT}")


@click.command("list")
def list_configs() -> None:
    """List the bundled configs."""
    from implicit_norms.experiments.schema.files import bundled_configs, parse_toml, read_text

    with plain_messages():
        paths = bundled_configs()
        for name, path in paths.items():
            title = parse_toml(read_text(path)).get("title", "")
            click.echo(f"{name:<{max(map(len, paths))}}  {title}")
