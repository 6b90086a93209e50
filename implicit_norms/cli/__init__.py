"""The `implicit-norms` command."""

from implicit_norms.cli.commands import main

__all__ = ["main"]
