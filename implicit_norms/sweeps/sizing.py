"""How many instances and lanes one call takes, so that the memory budget holds."""

from collections.abc import Callable

import jax

from implicit_norms.sweeps.batching import Widths
from implicit_norms.sweeps.grid import padded_chunks
from implicit_norms.sweeps.kernels import Kernel
from implicit_norms.sweeps.traced_runs import TracedRun
from implicit_norms.tracing.summaries import summarise


def _even(count: int, most: float) -> int:
    return padded_chunks(count, max(1, int(most))).shape[1]


def fitted_widths(run: TracedRun, most: Widths, kernel: Callable[[Widths], Kernel]) -> Widths:
    """A guess from the trace, which the compiler's own analysis then corrects where it matters."""
    placement, trajectory, lanes = run.settings.placement, run.trajectory, run.job.lane_count
    functions = [part for part in (trajectory.step, trajectory.read) if part is not None]
    largest = max(summarise(function.recipe.jaxpr).largest_array for function in functions)
    kept = (trajectory.start, trajectory.finish.shapes)
    per_run = 2 * largest + 3 * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(kept))
    set_up = summarise(run.jaxpr).largest_array
    instances = _even(most.instances, placement.share / (per_run + 3 * set_up))
    widths = Widths(instances, _even(lanes, min(most.lanes, placement.share / instances / per_run)))
    while widths.instances * widths.lanes * (per_run + 3 * set_up) > placement.budget / 8:
        if (room := placement.budget / max(kernel(widths).working_bytes, 1)) >= 1:
            break
        if widths.lanes > 1:
            widths = widths._replace(lanes=_even(lanes, 0.8 * room * widths.lanes))
        elif widths.instances > 1:
            widths = Widths(_even(most.instances, 0.8 * room * widths.instances), 1)
        else:
            break
    return widths
