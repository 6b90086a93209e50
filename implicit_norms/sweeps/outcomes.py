"""What a rectangle of runs has given so far. It is the same in memory and in a checkpoint."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from implicit_norms.routes.choice import Attempt


class Varies(NamedTuple):
    """Whether an array differs between instances, and between lanes."""

    instances: bool = False
    lanes: bool = False


# A loop's state by leaf path. Each array starts with an axis of instances and one of lanes, either
# of length 1 if the leaf does not vary along it. So it fits a batch of any width.
Leaves: TypeAlias = dict[str, np.ndarray]
# What a batch expects of those leaves: one run's type, and what it varies along.
Layout: TypeAlias = Mapping[str, tuple[jax.ShapeDtypeStruct, Varies]]


class Values(NamedTuple):
    """Arrays over instances and lanes. The first three then have the steps recorded so far.

    Attributes:
        diverged: whether a run that ended at that step would count as diverged.
        losses: the training loss, which decides that. Only a run that can go on needs it.
        params, model_state: the leaves of a finished run, if they are kept.
    """

    metrics: list[np.ndarray]
    diverged: np.ndarray
    losses: np.ndarray | None = None
    params: Sequence[np.ndarray] = ()
    model_state: Sequence[np.ndarray] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """Some `rows` of a portion at some `lanes` of a job, both ascending, after `step` steps.

    Attributes:
        attempt: the one route that computed them.
        fell_back: the data refused a faster route.
        state: reads the state from which they can go on, or gives None if it does not fit.
        doubts: for stored runs, names for what only recomputing them can vouch for.
    """

    rows: np.ndarray
    lanes: np.ndarray
    step: int
    values: Values
    attempt: Attempt
    fell_back: bool
    finished: bool
    state: Callable[[Layout], Leaves | None] | None = None
    doubts: frozenset[str] = frozenset()

    @property
    def route(self) -> str:
        return self.attempt.allowed[0]

    @property
    def records(self) -> int:
        return self.values.diverged.shape[2]

    def picking(self, rows: np.ndarray, lanes: np.ndarray) -> "Outcome":
        """Its runs at these indices."""
        read = self.state

        def state(layout: Layout) -> Leaves | None:
            leaves = read(layout) if read else None
            return jax.tree.map(lambda x: x[_cells(x, rows, lanes)], leaves)

        return dataclasses.replace(
            self,
            rows=self.rows[rows],
            lanes=self.lanes[lanes],
            values=jax.tree.map(lambda x: x[np.ix_(rows, lanes)], self.values),
            state=state if read else None,
        )

    def within(self, rows: np.ndarray, lanes: np.ndarray) -> "Outcome":
        """Those of its runs that lie in another rectangle."""
        mine = np.flatnonzero(np.isin(self.rows, rows)), np.flatnonzero(np.isin(self.lanes, lanes))
        return self.picking(*mine)


def _cells(array: np.ndarray, rows: np.ndarray, lanes: np.ndarray) -> tuple[np.ndarray, ...]:
    """An index of these runs, in an array that may have one entry for all along either axis."""
    return np.ix_(rows * (array.shape[0] > 1), lanes * (array.shape[1] > 1))


def joined(parts: Sequence[Outcome], rows: np.ndarray, lanes: np.ndarray) -> Outcome:
    """One rectangle from outcomes that cover it, and that are at the same step on one route."""
    parts = [part for whole in parts if (part := whole.within(rows, lanes)).values.diverged.size]
    places = [(rows.searchsorted(part.rows), lanes.searchsorted(part.lanes)) for part in parts]

    def together(arrays: Sequence[np.ndarray], varies: Varies = Varies(True, True)) -> np.ndarray:
        leading = (len(rows) if varies.instances else 1, len(lanes) if varies.lanes else 1)
        whole = np.empty((*leading, *arrays[0].shape[2:]), arrays[0].dtype)
        for array, place in zip(arrays, places, strict=True):
            whole[_cells(whole, *place)] = array
        return whole

    def state(layout: Layout) -> Leaves | None:
        each = [leaves for part in parts if part.state and (leaves := part.state(layout))]
        if len(each) < len(parts):
            return None
        return {path: together([x[path] for x in each], v) for path, (_, v) in layout.items()}

    values = jax.tree.map(lambda *arrays: together(arrays), *(part.values for part in parts))
    return dataclasses.replace(parts[0], rows=rows, lanes=lanes, values=values, state=state)
