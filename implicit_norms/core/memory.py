"""Limits on memory: for arrays, for batches, and for the programs that JAX has compiled.

On a CPU, an allocation that is too large gets the process killed without a message. So whatever
builds a Jacobian or a kernel first calls `require_memory`, which also names an alternative.

JAX keeps a program for every shape that a function, or a single eager operation, has met. On a CPU
a solver's takes megabytes and hundreds of memory maps, and a process that runs out of maps crashes.
JAX can only drop all of them at once, so `make_room` does that, rarely, before there are too many.
`as_float` calls it, and nearly every public function calls `as_float`.
"""

import contextlib
import ctypes
import functools
import gc
import numbers
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import jax

from implicit_norms.core.types import Device

# The working set of one batch. Larger batches are no faster once they have left the cache.
_BATCH_BYTES = 128 * 2**20
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def memory_limit(on_host: bool = False) -> float:
    """Returns the bytes that the default device, or the host, has; infinity if that is unknown."""
    statistics = None if on_host else _default_device().memory_stats()
    if statistics and "bytes_limit" in statistics:
        return statistics["bytes_limit"]
    return _host_memory()


def _default_device() -> Device:
    chosen = jax.default_device.value  # a device, the name of a platform, or None
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


@functools.cache
def _host_memory() -> float:
    """The bytes of the machine, or of the container if that is limited to less."""
    try:
        limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    except (AttributeError, OSError, ValueError):
        return float("inf")
    for path in _CONTAINER_LIMITS:
        try:
            limits.append(int(Path(path).read_text()))
        except (OSError, ValueError):
            continue
    return min(limits)


def require_memory(size: float, what: str, alternative: str, *, on_host: bool = False) -> None:
    """Raises MemoryError if `size` bytes exceed the device's memory.

    `what` begins the message, and `alternative` ends it with something that would fit.
    """
    limit = memory_limit(on_host=True) if on_host else memory_limit()
    if size > limit:
        raise MemoryError(
            f"{what} would take {size / 1e9:,.1f} GB, and this device has "
            f"{limit / 1e9:,.1f} GB. {alternative}"
        )


def return_freed_memory() -> None:
    """Frees Python's garbage, and what glibc keeps of a thread's memory for that thread alone."""
    gc.collect()
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Holds back Python's collector of cycles, and then leaves it as it was.

    A trace makes tens of thousands of objects that live until it ends. The collector would take
    them for lasting growth, and walk through the whole process every few traces.
    """
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            stack.callback(gc.enable)
            gc.disable()
        yield


def choose_batch_size(requested: int | None, examples: int, bytes_per_example: int) -> int:
    """Returns `requested`, or else a batch size that keeps the working set bounded."""
    if requested is None:
        requested = max(1, _BATCH_BYTES // max(1, bytes_per_example))
    elif not isinstance(requested, numbers.Integral) or requested < 1:
        raise ValueError(f"batch_size must be a positive integer, got {requested!r}.")
    return min(int(requested), examples)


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
    """The kernel's limit on a process's memory maps, and at most 65,536."""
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
        """Empties the caches if there are too many programs or maps. Most calls return at once."""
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
