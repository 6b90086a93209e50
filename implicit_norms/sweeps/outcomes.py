"""What a batch of finished runs gave."""

from typing import NamedTuple

import numpy as np

# Two computations of a run agree within this share of its largest value, plus so many times what a
# change of the data in their last bits does to it.
_AGREEMENT, _ROUNDINGS = 1e-5, 30


class Outcome(NamedTuple):
    """Arrays whose first two axes are instances and lanes. Metrics then have the steps.

    `fell_back` says that the data refused a faster route. Runs that are only begun have `so_far`:
    the places, among the recorded steps, of those that their metrics cover.
    """

    metrics: list[np.ndarray]
    params: list[np.ndarray]
    diverged: np.ndarray
    route: str
    fell_back: bool
    so_far: np.ndarray | None = None

    def take(self, rows: np.ndarray, lanes: np.ndarray) -> "Outcome":
        cells = np.ix_(rows, lanes)
        metrics, params = ([x[cells] for x in group] for group in (self.metrics, self.params))
        return self._replace(metrics=metrics, params=params, diverged=self.diverged[cells])

    def agrees_with(self, fresh: "Outcome", nudged: "Outcome") -> bool:
        """Up to the rounding of other software or hardware.

        `nudged` is `fresh` again, on data that differ in their last bits. It shows how far each run
        amplifies rounding, as a long one of Adam does without bound.
        """
        if self.so_far is not None:
            fresh, nudged = (
                other._replace(metrics=[x[:, :, self.so_far] for x in other.metrics], params=[])
                for other in (fresh, nudged)
            )
        elif np.any((self.diverged != fresh.diverged) & (fresh.diverged == nudged.diverged)):
            return False
        arrays = [[*each.metrics, *each.params] for each in (self, fresh, nudged)]
        if [x.shape for x in arrays[0]] != [x.shape for x in arrays[1]]:
            return False
        calm = ~(self.diverged | fresh.diverged | nudged.diverged)
        return all(
            _agree(old[calm], new[calm], other[calm], has_steps=index < len(self.metrics))
            for index, (old, new, other) in enumerate(zip(*arrays, strict=True))
        )


def _agree(old: np.ndarray, new: np.ndarray, nudged: np.ndarray, has_steps: bool) -> bool:
    """For arrays with a row for each run."""

    def largest(values: np.ndarray) -> np.ndarray:
        axes = tuple(range(1, values.ndim))
        return np.max(values, axes, keepdims=True, where=np.isfinite(values), initial=0)

    old, new, nudged = (x.astype(float) for x in (old, new, nudged))
    with np.errstate(invalid="ignore"):
        floor, noise = _AGREEMENT * largest(np.abs(new)), np.abs(nudged - new)
        allowed = _ROUNDINGS * largest(noise)
        if has_steps:  # until rounding has begun to show, it excuses nothing
            allowed = allowed * np.maximum.accumulate(noise > floor / _ROUNDINGS, axis=1)
        close = np.abs(old - new) <= floor + allowed
    return bool(np.all(close | (old == new) | (np.isnan(old) & np.isnan(new))))
