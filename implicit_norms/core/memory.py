"""Refuses arrays that cannot fit, and sizes batches that do."""

import functools
import numbers
import os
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
    """Raises MemoryError if `size` bytes exceed the device's memory."""
    limit = memory_limit(on_host=True) if on_host else memory_limit()
    if size > limit:
        raise MemoryError(
            f"{what} would take {size / 1e9:,.1f} GB, and this device has "
            f"{limit / 1e9:,.1f} GB. {alternative}"
        )


def choose_batch_size(requested: int | None, examples: int, bytes_per_example: int) -> int:
    """Returns `requested`, or else a batch size that keeps the working set bounded."""
    if requested is None:
        requested = max(1, _BATCH_BYTES // max(1, bytes_per_example))
    elif not isinstance(requested, numbers.Integral) or requested < 1:
        raise ValueError(f"batch_size must be a positive integer, got {requested!r}.")
    return min(int(requested), examples)
