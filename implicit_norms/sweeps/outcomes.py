"""What a batch of finished runs gave."""

from typing import NamedTuple

import numpy as np

_RELATIVE_AGREEMENT, _ABSOLUTE_AGREEMENT = 1e-3, 1e-5


class Outcome(NamedTuple):
    """Arrays whose first two axes are instances and lanes. Metrics then have the steps.

    `fell_back` says that the data refused a faster route.
    """

    metrics: list[np.ndarray]
    params: list[np.ndarray]
    diverged: np.ndarray
    route: str
    fell_back: bool

    def take(self, rows: np.ndarray, lanes: np.ndarray) -> "Outcome":
        cells = np.ix_(rows, lanes)
        metrics, params = ([x[cells] for x in group] for group in (self.metrics, self.params))
        return self._replace(metrics=metrics, params=params, diverged=self.diverged[cells])

    def agrees_with(self, fresh: "Outcome") -> bool:
        """Up to the rounding of other software or hardware."""
        mine, theirs = [*self.metrics, *self.params], [*fresh.metrics, *fresh.params]
        if [x.shape for x in mine] != [x.shape for x in theirs]:
            return False
        calm = ~fresh.diverged
        for old, new in zip(mine, theirs, strict=True):
            old, new = old[calm].astype(float), new[calm].astype(float)
            floor = _ABSOLUTE_AGREEMENT * np.max(np.abs(new), where=np.isfinite(new), initial=0)
            if not np.allclose(old, new, _RELATIVE_AGREEMENT, floor, equal_nan=True):
                return False
        return np.array_equal(self.diverged, fresh.diverged)
