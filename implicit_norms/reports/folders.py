"""Replaces the files of a result together, and loses neither another result nor a user's file.

`--out` may name any folder, even one full of the user's own work, so the folder is never replaced
itself. A command writes its files into a scratch folder inside it, and they are then moved into
place one by one, with copies of the old ones to go back to if a move fails.

A file is overwritten only if its content shows that the same command wrote it. Even then the
earlier result is kept, in `earlier-N`, unless the new one holds all that it did.
"""

import abc
import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import ClassVar

from implicit_norms.core.checks import warn

_MARK_WITHIN = 512


def is_marked(path: Path, mark: str) -> bool:
    """Whether `mark` stands near the start of the file."""
    with path.open("rb") as file:
        return mark.encode() in file.read(_MARK_WITHIN).replace(b"\r", b"")


class ResultFolder(abc.ABC):
    """The `--out` folder of one command, which a subclass teaches to know its own files.

    A command calls `check` before its work, so that it fails early, and writes within `staged`,
    which checks again, since files may have appeared in the meantime.
    """

    # What one use of the command is called, and what it raises for a folder that it cannot use.
    work: ClassVar[str]
    refusal: ClassVar[type[ValueError]] = ValueError

    def __init__(self, path: Path) -> None:
        self.path = path

    @abc.abstractmethod
    def wrote(self, file: Path) -> bool:
        """Whether an earlier use of the command wrote this file."""

    @abc.abstractmethod
    def is_repeated_in(self, new: Path) -> bool:
        """Whether the result in the folder `new` holds all that the earlier one does."""

    def hand_over(self, kept: Path) -> None:  # noqa: B027
        """Moves whatever else belongs to the earlier result into the folder that keeps it."""

    def optional_files(self) -> Collection[str]:
        """The files of the earlier result that go if the new one lacks them."""
        return ()

    def _is_ours(self, name: str) -> bool:
        return (self.path / name).is_file() and self.wrote(self.path / name)

    def check(self, names: Collection[str]) -> None:
        """Refuses the folder unless `names` can be written into it with nothing lost."""
        places = (self.path, *self.path.absolute().parents)
        existing = next(path for path in places if os.path.lexists(path))
        if not existing.is_dir():
            raise self.refusal(f"--out: {existing} is a file; name a folder")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise self.refusal(f"--out: {existing} is not writable; name another folder")
        for name in names:
            if os.path.lexists(self.path / name) and not self._is_ours(name):
                raise self.refusal(
                    f"--out: {self.path / name} exists and is not from an earlier {self.work}; "
                    "move it, or name another folder"
                )

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """Yields an empty folder. On success its files replace the earlier result.

        If they do not repeat that result, it is kept in a subfolder, which a warning names.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        # Inside the folder, because a rename is atomic only within one file system.
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=self.path) as scratch:
            new, backup = Path(scratch, "new"), Path(scratch, "backup")
            new.mkdir()
            backup.mkdir()
            yield new
            self._swap(new, backup)

    def _swap(self, new: Path, backup: Path) -> None:
        """Moves the files of `new` into place. On any failure, Ctrl-C too, the old ones return."""
        out, names = self.path, sorted(path.name for path in new.iterdir())
        self.check(names)
        lacking = set(self.optional_files()) - set(names)
        stale = [p.name for p in out.iterdir() if p.name in lacking and self._is_ours(p.name)]
        for name in (*names, *stale):
            if (out / name).exists():
                # A copy, so that even a killed process leaves a whole file under every name.
                shutil.copy2(out / name, backup / name)
        keep = any(backup.iterdir()) and not self.is_repeated_in(new)
        if keep:
            places = (out / f"earlier-{number}" for number in itertools.count(1))
            backup = backup.rename(next(path for path in places if not os.path.lexists(path)))
        try:
            for name in names:
                os.replace(new / name, out / name)
            for name in stale:
                (out / name).unlink()
        except BaseException:
            for name in (*names, *stale):
                if (new / name).exists():
                    continue
                if (backup / name).exists():
                    os.replace(backup / name, out / name)
                else:
                    (out / name).unlink(missing_ok=True)
            shutil.rmtree(backup)
            raise
        if keep:
            self.hand_over(backup)
            warn(f"{out} held the result of another {self.work}, which is now in {backup}.")
