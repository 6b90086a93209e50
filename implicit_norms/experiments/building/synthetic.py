"""The generators of `problems.synthetic`, as a config names them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from implicit_norms import theory
from implicit_norms.experiments.schema.keys import Field, Settings, choice, integer, number
from implicit_norms.problems import synthetic
from implicit_norms.problems.linear import LinearProblem


class Generator(NamedTuple):
    """A generator, and the keys it adds to [data]. They are its arguments, with `d` spelt out."""

    function: Callable[..., LinearProblem]
    fields: Mapping[str, Field]
    has_classes: bool = False
    extras: Callable[[Settings, Settings], Settings] = lambda population, data: {}

    def draw(self, key: jax.Array, data: Settings) -> tuple[jax.Array, jax.Array, dict[str, Any]]:
        """Returns the rows and targets of every split in order, and the population."""
        settings = {"d" if name == "dimension" else name: data[name] for name in self.fields}
        if (seed := settings.pop("population_seed", None)) is not None:
            settings["population_key"] = jax.random.key(seed)
        labelled = data["train"] + data["validation"] + data["unlabeled"]
        problem = self.function(key, n=labelled, test=data["test"], **settings)
        inputs, targets = problem.X, problem.y
        if problem.test is not None:
            inputs = jnp.concatenate([inputs, problem.test.X])
            targets = jnp.concatenate([targets, problem.test.y])
        known = ("teacher", "covariance", "noise_variance")
        return inputs, targets, {name: getattr(problem, name) for name in known}


def _amount(default: float, least: float | None = 0) -> Field:
    return Field(number(least=least), default, tunable=True)


def _prior(population: Settings, data: Settings) -> Settings:
    return {"prior": population["covariance"].values ** data["alignment"] / data["dimension"]}


def _rkhs_damping(_: Settings, data: Settings) -> Settings:
    rule = theory.rkhs_schedule(
        data["train"], smoothness=data["smoothness"], capacity=data["capacity"]
    )
    return {"rkhs_damping": rule.damping}


GENERATORS = {
    "ill_conditioned": Generator(
        synthetic.ill_conditioned,
        {
            "dimension": Field(integer(1), 800),
            "spread": _amount(10.0),
            "noise": _amount(0.0),
            "population_seed": Field(integer(0), None),
        },
    ),
    "aligned": Generator(
        synthetic.aligned,
        {
            "dimension": Field(integer(2), 600),
            "spectrum": Field(choice(("two_point", "power_law")), "two_point"),
            "condition_number": Field(number(least=1), 20.0),
            "alignment": _amount(0.0, least=None),
            "noise": _amount(0.0),
            "misspecification": _amount(0.0),
        },
        extras=_prior,
    ),
    "rkhs": Generator(
        synthetic.rkhs,
        {
            "dimension": Field(integer(1), 512),
            "smoothness": Field(number(above=0), 0.5, tunable=True),
            "capacity": Field(number(above=1), 2.0, tunable=True),
            "noise": _amount(0.5),
        },
        extras=_rkhs_damping,
    ),
    "separable_mixture": Generator(
        synthetic.separable_mixture,
        {"dimension": Field(integer(1), 100), "separation": _amount(2.0), "gap": _amount(0.1)},
        has_classes=True,
    ),
    "relative_margin": Generator(synthetic.relative_margin, {}, has_classes=True),
}
