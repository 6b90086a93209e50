"""A bound on the compiled programs that JAX keeps.

JAX keeps a program for every shape that a function, or a single eager operation, has met. On a CPU
a solver's takes megabytes and hundreds of memory maps, and a process that runs out of maps crashes.
JAX can only drop all of them at once, so that is done, rarely, before there are too many.
"""

import contextlib
import functools
import threading
from collections.abc import Callable
from pathlib import Path

import jax

_MOST_PROGRAMS = 4000
# Counting the maps takes milliseconds, so it waits for this many new programs.
_PROGRAMS_A_LOOK = 8
_own_caches: list[Callable[[], None]] = []


def _maps() -> int:
    """How many memory maps the process has; 0 where the system does not say."""
    with contextlib.suppress(OSError):
        return Path("/proc/self/maps").read_bytes().count(b"\n")
    return 0


def _most_maps() -> int:
    with contextlib.suppress(OSError, ValueError):
        return min(int(Path("/proc/sys/vm/max_map_count").read_text()), 2**16)
    return 2**16


class _Ledger:
    """The programs compiled since JAX's caches were last emptied."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._restart()
        jax.monitoring.register_event_duration_secs_listener(self._count)

    def _restart(self) -> None:
        self._programs = self._seen = 0
        # Half of what is left, so that maps which are held elsewhere do not cause endless emptying.
        self._allowed_maps = (_maps() + _most_maps()) // 2

    def _count(self, event: str, duration_secs: float, **details: str | int) -> None:
        self._programs += event == "/jax/core/compile/backend_compile_duration"

    def settle(self) -> None:
        if self._programs < self._seen + _PROGRAMS_A_LOOK:
            return
        with self._lock:
            self._seen = self._programs
            if self._programs > _MOST_PROGRAMS or _maps() > self._allowed_maps:
                for empty in (jax.clear_caches, *_own_caches):
                    empty()
                self._restart()


_ledger = functools.cache(_Ledger)


def emptied_with_jax(empty: Callable[[], None]) -> None:
    """Register a cache of the library's own, whose programs JAX cannot drop."""
    _own_caches.append(empty)


def make_room() -> None:
    """Empty JAX's caches if they have grown too large. What is still in use is compiled again."""
    _ledger().settle()
