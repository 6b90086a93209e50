"""Counts of steps and iterations, which compiled loops hold in 32 bits."""

import numbers

import jax

from implicit_norms.core.checks import LARGEST_COUNT, require_count


def as_limit(value: int, name: str, minimum: int = 0) -> int:
    """A bound on a count. One that no loop can reach is as good as the largest that it can."""
    if isinstance(value, jax.Array):
        raise ValueError(
            f"{name} must be a Python int, not an array. With optax.inject_hyperparams, add "
            f'"{name}" to static_args.'
        )
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return require_count(min(value, LARGEST_COUNT) if whole else value, name, minimum)
