"""Cutting a run into blocks that each take the same, static number of steps."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

# What a block costs beside its steps, and what masking adds to a step, both in steps.
_BLOCK_OVERHEAD, _MASK_OVERHEAD = 4, 0.1
# The batches of a whole block are laid out before it starts.
_LONGEST_WITH_BATCHES = 1024


class Stretch(NamedTuple):
    """Blocks in a row, which one call takes. One with a count of 0 takes no steps."""

    ends: np.ndarray
    counts: np.ndarray
    is_recorded: np.ndarray


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Every recorded step ends a block. One with fewer than `length` steps to take idles first.

    An accelerator can run a loop without waiting for the host only if its count is static.
    """

    recorded: tuple[int, ...]
    length: int
    examples: int
    batch_size: int | None
    resumed_at: int = 0

    @classmethod
    def of(
        cls, recorded: tuple[int, ...], examples: int, batch_size: int | None, longest: float
    ) -> "Blocks":
        if batch_size is not None:
            longest = min(longest, _LONGEST_WITH_BATCHES)
        return cls(recorded, _best_length(recorded, max(1, int(longest))), examples, batch_size)

    @functools.cached_property
    def ends(self) -> np.ndarray:
        pairs = zip(self.recorded, self.recorded[1:], strict=False)
        inner = [
            np.arange(start + self.length, end, self.length)
            for start, end in pairs
            if end - start > self.length
        ]
        ends = np.unique(np.concatenate([self.recorded, [self.resumed_at], *inner]))
        return ends[1:].astype(np.int32)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        return np.diff(self.ends, prepend=self.recorded[0]).astype(np.int32)

    @functools.cached_property
    def is_recorded(self) -> np.ndarray:
        return np.isin(self.ends, self.recorded)

    @functools.cached_property
    def has_idle_steps(self) -> bool:
        return bool(np.any(self.counts < self.length))

    @property
    def batches(self) -> int:
        """The number of batches in an epoch."""
        return self.examples // (self.batch_size or self.examples)

    @functools.cached_property
    def epochs(self) -> int:
        """The most epochs that one block touches."""
        first, last = (self.ends - self.counts) // self.batches, (self.ends - 1) // self.batches
        return int(np.max(last - first, initial=0)) + 1

    def stretches(self, size: int, after: int | None) -> Iterator[Stretch]:
        """What is left after a step, `size` blocks at a time. With None, step 0 is recorded too."""
        left = self.ends > (after or 0)
        ends, counts, is_recorded = self.ends[left], self.counts[left], self.is_recorded[left]
        if after is None:
            ends, counts = np.pad(ends, (1, 0)), np.pad(counts, (1, 0))
            is_recorded = np.append(True, is_recorded)
        filling = (0, -len(ends) % size)
        filled = np.pad(ends, filling, "edge"), *(np.pad(x, filling) for x in (counts, is_recorded))
        return map(Stretch, *(x.reshape(-1, size) for x in filled))


@functools.lru_cache(64)
def _best_length(recorded: tuple[int, ...], longest: int) -> int:
    gaps, repeats = np.unique(np.diff(recorded), return_counts=True)
    if not len(gaps):
        return 1
    longest, common = min(longest, int(gaps[-1])), int(np.gcd.reduce(gaps))
    small = np.arange(1, math.isqrt(common) + 1)
    small = small[common % small == 0]
    parts = -(-gaps[-1] // -(-gaps[-1] // longest))
    tried = np.concatenate([small, common // small, np.geomspace(1, longest, 64), [parts]])
    lengths = np.unique(np.rint(tried[tried <= longest]).astype(np.int64))
    blocks = -(-gaps[None, :] // lengths[:, None]) @ repeats
    step_cost = np.where(common % lengths == 0, 1, 1 + _MASK_OVERHEAD)
    return int(lengths[np.argmin(blocks * (lengths * step_cost + _BLOCK_OVERHEAD))])
