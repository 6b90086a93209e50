"""Cutting a run into blocks that each take the same, static number of steps."""

import dataclasses
import functools
import math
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

    def stretch(self, size: int, after: int, until: int) -> Stretch:
        """The next `size` blocks on the way from one step to another. After -1 comes step 0."""
        first, last = np.searchsorted(self.ends, [after, until], "right")
        chosen = slice(first, min(first + size - (after < 0), last))
        ends, counts, is_recorded = self.ends[chosen], self.counts[chosen], self.is_recorded[chosen]
        if after < 0:
            ends, counts = np.pad(ends, (1, 0)), np.pad(counts, (1, 0))
            is_recorded = np.append(True, is_recorded)
        filling = (0, size - len(ends))
        return Stretch(
            np.pad(ends, filling, "edge"), np.pad(counts, filling), np.pad(is_recorded, filling)
        )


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
