"""The metrics that a config can name: those of `sweep`, and two distances travelled."""

from collections.abc import Iterable
from typing import Any

import jax

from implicit_norms import ntk
from implicit_norms.training import metrics


def _parameter_distance(problem: Any, params: Any) -> jax.Array:
    return ntk.parameter_distance(params, problem.w0)


def _function_distance(problem: Any, params: Any) -> jax.Array:
    return ntk.function_distance(problem.predict, params, problem.w0, problem.test.X)


_DISTANCES = {"parameter_distance": _parameter_distance, "function_distance": _function_distance}
NAMES = (*metrics.NAMES, *_DISTANCES)


def for_sweep(names: Iterable[str]) -> dict[str, Any]:
    return {name: _DISTANCES.get(name, name) for name in names}
