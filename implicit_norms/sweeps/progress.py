"""Reporting how many runs have finished."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def reporting(progress: Any, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that adds to the count of finished runs."""
    if callable(progress):
        done = 0

        def advance(runs: int) -> None:
            nonlocal done
            done += runs
            if runs:
                progress(done, total)

        yield advance
    elif progress or (progress is None and _is_watched()):
        from tqdm.auto import tqdm

        delay = 0 if progress else 2  # unasked, a bar appears only for a long sweep
        with tqdm(total=total, unit="run", desc="sweep", delay=delay) as bar:
            yield bar.update
    else:
        yield lambda runs: None


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
