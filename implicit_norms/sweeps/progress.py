"""Reporting how many runs have finished."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeAlias

Progress: TypeAlias = bool | Callable[[int, int], None] | None


@contextlib.contextmanager
def reporting(progress: Progress, total: int) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes the number of finished runs, with the shares of running ones."""
    done = 0

    def report(runs: float) -> None:
        nonlocal done
        before, done = done, max(done, int(runs))
        if callable(progress):
            if done > before:
                progress(done, total)
        elif progress and 4 * done // total > 4 * before // total:
            # A log gets a line for each quarter, and no bar.
            print(f"sweep: {done}/{total} runs", file=sys.stderr)

    if (progress is None or progress is True) and _is_watched():
        from tqdm.auto import tqdm

        delay = 0 if progress else 2  # by default, a bar appears only for a long sweep
        layout = "{l_bar}{bar}| {n:.0f}/{total} runs [{elapsed}<{remaining}]"
        with tqdm(total=total, desc="sweep", delay=delay, bar_format=layout, miniters=0) as bar:
            yield lambda runs: bar.update(max(0, min(runs, total) - bar.n))
    else:
        yield report


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
