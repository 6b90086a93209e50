"""The traces and programs of one job: one for each route that it tries, and each width."""

from concurrent.futures import Executor

import numpy as np

from implicit_norms.core.types import Device
from implicit_norms.routes.choice import Attempt
from implicit_norms.sweeps.batching import Widths
from implicit_norms.sweeps.grid import unpadded_chunks
from implicit_norms.sweeps.kernels import Kernel, kernel_for
from implicit_norms.sweeps.sizing import fitted_widths
from implicit_norms.sweeps.sources import Portion
from implicit_norms.sweeps.traced_runs import TracedRun

# A decomposition that takes less than this is made whatever the budget.
_NEGLIGIBLE_BYTES = 2**25


class Variants:
    def __init__(self, first: TracedRun, shared: bool, portions: int, pool: Executor) -> None:
        self.first, self._shared, self._pool = first, shared, pool
        self._placement = first.settings.placement
        self._most_lanes = self._placement.lanes_per_call(first.job.lane_count, portions)
        self._runs = {first.attempt: first}
        self._fitted: dict[tuple[Attempt, int], tuple[Attempt, Widths]] = {}
        self._kernels: dict[tuple[Attempt, Widths, Device], Kernel] = {}

    def run(self, attempt: Attempt) -> TracedRun:
        if attempt not in self._runs:
            same = attempt == Attempt((self.first.choice.route.name,))
            self._runs[attempt] = self.first if same else self.first.with_attempt(attempt)
            self._runs[attempt].warned = self.first.warned
        return self._runs[attempt]

    def kernel(self, attempt: Attempt, widths: Widths, device: Device) -> Kernel:
        if (key := (attempt, widths, device)) not in self._kernels:
            run = self.run(attempt)
            self._kernels[key] = kernel_for(run, widths, self._shared, device, self._pool)
        return self._kernels[key]

    def fitted(self, attempt: Attempt, portion: Portion) -> tuple[Attempt, Widths]:
        """The attempt, or a later one if its decomposition cannot fit, and its usual widths."""
        if (key := (attempt, portion.width)) not in self._fitted:
            run, placement = self.run(attempt), self._placement

            def kernel(widths: Widths) -> Kernel:
                return self.kernel(attempt, widths, placement.devices[0])

            widths = fitted_widths(run, Widths(portion.width, self._most_lanes), kernel)
            self._fitted[key] = attempt, widths
            route, room = run.choice.route.name, max(placement.budget, _NEGLIGIBLE_BYTES)
            optional = widths == (1, 1) and route != "general" and len(attempt.allowed) > 1
            if optional and self._most_lanes > 1 and kernel(widths).working_bytes > room:
                self._fitted[key] = self.fitted(attempt.without(route, run.job.name), portion)
        return self._fitted[key]

    def is_usual(self, kernel: Kernel) -> bool:
        return any(kernel.widths.lanes == widths.lanes for _, widths in self._fitted.values())

    def lane_groups(self, portion: Portion) -> list[np.ndarray]:
        _, widths = self.fitted(self.first.attempt, portion)
        return unpadded_chunks(self.first.job.lane_count, widths.lanes)
