"""The names of Optax's optimizers, which estimators and configs both take."""

import functools
import inspect
from collections.abc import Callable

import optax

# The first needs a gradient for each example, and the second another optimizer.
_UNUSABLE = ("dpsgd", "schedule_free")


@functools.cache
def optax_factories() -> dict[str, Callable[..., optax.GradientTransformation]]:
    """Returns the functions of `optax` and `optax.contrib` that make a whole optimizer."""
    return {
        name: function
        for module in (optax.contrib, optax)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if not name.startswith(("_", "scale_by_")) and name not in _UNUSABLE
        if any("learning_rate" in argument for argument in inspect.signature(function).parameters)
    }
