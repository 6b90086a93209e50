"""The `implicit-norms` command."""

import io
import sys

import click

from implicit_norms.cli import configs, tables

__all__ = ["main"]


@click.group(
    commands=[configs.run, configs.reproduce, configs.list_configs, tables.compare, tables.predict],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="implicit-norms")
def main() -> None:
    """See which norm an optimizer minimises, and how well it generalises."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A title may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
