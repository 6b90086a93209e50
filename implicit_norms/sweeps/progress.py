"""Reporting how many runs have finished."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def reporting(progress: Any, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that adds to the count of finished runs."""
    done = 0

    def advance(runs: int) -> None:
        nonlocal done
        before, done = done, done + runs
        if callable(progress) and runs:
            progress(done, total)
        elif progress and 4 * done // total > 4 * before // total:
            # A log gets a line for each quarter, and no bar.
            print(f"sweep: {done}/{total} runs", file=sys.stderr)

    if (progress is None or progress is True) and _is_watched():
        from tqdm.auto import tqdm

        delay = 0 if progress else 2  # unasked, a bar appears only for a long sweep
        with tqdm(total=total, unit="run", desc="sweep", delay=delay) as bar:
            yield bar.update
    else:
        yield advance


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
