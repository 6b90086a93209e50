"""The `implicit-norms` command.

`commands` holds the options and what is printed; the work is done by `experiments` and
`comparison`. The library never changes JAX's settings, since the process is its user's. A command
owns its process, so `compilation` may, and turns on a cache that makes a second run start sooner.
"""

from implicit_norms.cli.commands import main

__all__ = ["main"]
