"""Shows each error that a user can fix in one line, without a traceback or a source line."""

import contextlib
import errno
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import click


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    def show(message: Warning | str, *_: object, **__: object) -> None:
        click.echo(f"Warning: {message}", err=True)

    with warnings.catch_warnings():
        warnings.showwarning = show
        try:
            yield
        except (ValueError, MemoryError, ImportError, OSError) as error:
            raise click.ClickException(" ".join(str(error).split("\n"))) from error


@contextlib.contextmanager
def writing_into(out: Path, *, resumes: bool) -> Iterator[None]:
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
