"""Every optimizer of Optax, with its own arguments as keys."""

import functools
import inspect
import re
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import optax
from pydantic import create_model

from implicit_norms.core.types import Updates
from implicit_norms.experiments.building.optimizers.base import Descent, OptimizerKeys, Parts, Rated
from implicit_norms.experiments.schema.errors import fail
from implicit_norms.experiments.schema.keys import Tunable
from implicit_norms.experiments.schema.values import (
    BelowOne,
    Boolean,
    NonEmpty,
    NonNegative,
    Number,
    Positive,
    Text,
    Whole,
    by_type,
)
from implicit_norms.transforms.conventions import extra_arguments, optax_factories

# Arguments that take functions, types or pytrees, which TOML cannot write.
_UNWRITABLE = re.compile(r"mask$|dtype|_fn$|_numbers$|^base_optimizer$|^linesearch$")
_WHOLE = re.compile(r"_steps$|^key$|^seed$")
_RANGES = {
    "learning_rate": Positive,
    **dict.fromkeys(("b1", "b2", "b3", "momentum"), BelowOne),
    **dict.fromkeys(("eps", "eps_root", "weight_decay"), NonNegative),
}


class _FromOptax(OptimizerKeys):
    def build(self, parts: Parts) -> optax.GradientTransformation:
        return self.optax_optimizer()

    def optax_optimizer(self) -> optax.GradientTransformation:
        name = self.kind.rpartition(".")[2]
        factory = optax_factories()[name]
        given = self.model_fields_set & set(inspect.signature(factory).parameters)
        arguments = {argument: getattr(self, argument) for argument in given}
        if isinstance(self, Rated) and self.schedule:
            arguments["learning_rate"] = self.rate
        return factory(**arguments)

    def check(self, key: str) -> None:
        if isinstance(self, Rated) and self.schedule and self.learning_rate is None:
            fail(f"{key}.schedule", "has no effect unless learning_rate is set too")
        first = self.at(**{name: values[0] for name, values in self.axes.items()})

        def step(w: jax.Array) -> Updates:
            optimizer = optax.with_extra_args_support(first.optax_optimizer())
            state = optimizer.init(w)
            return optimizer.update(w, state, w, **extra_arguments(state, w.sum(), w, jnp.sum))[0]  # type: ignore[arg-type]

        try:
            jax.eval_shape(step, jax.ShapeDtypeStruct((2, 2), jnp.float32))
        except (ValueError, TypeError, IndexError, AssertionError, ZeroDivisionError) as error:
            fail(key, f"Optax refuses these arguments: {' '.join(str(error).split())[:200]}")


def _value_type(argument: inspect.Parameter) -> object:
    default = argument.default
    if isinstance(default, bool | str):
        return Boolean if isinstance(default, bool) else Text
    if isinstance(default, tuple):
        return NonEmpty[Annotated[str | float, by_type(str, Text, Number)]]
    if isinstance(default, int) or _WHOLE.search(argument.name):
        return Whole
    return Tunable[_RANGES.get(argument.name, Number)]  # type: ignore[misc]


@functools.cache
def optax_keys(name: str) -> type[OptimizerKeys]:
    """Returns the table of the Optax optimizer of that name."""
    arguments = inspect.signature(optax_factories()[name]).parameters
    fields: dict[str, Any] = {
        argument.name: (
            _value_type(argument),
            ... if argument.default is argument.empty else argument.default,
        )
        for argument in arguments.values()
        if not _UNWRITABLE.search(argument.name)
    }
    base = Rated if "learning_rate" in arguments else Descent
    keys = create_model(name, __base__=(_FromOptax, base), **fields)
    keys.decays_itself = "weight_decay" in arguments
    return keys
