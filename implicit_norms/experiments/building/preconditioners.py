"""The preconditioners that a config can name: their keys, and how each is built."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import optax

from implicit_norms import theory
from implicit_norms.experiments.schema.keys import Field, Settings, choice, integer, number, text
from implicit_norms.geometry.covariance import inverse_covariance
from implicit_norms.geometry.preconditioners import Diagonal
from implicit_norms.solutions.equivalent import equivalent_preconditioner, margin_preconditioner

POWER = {"power": Field(number(least=0), 1.0, tunable=True)}
_DAMPING = number(least=0)
_ALPHA = {"alpha": Field(number(least=0, most=1), tunable=True)}


def _damping_or_rule(value: Any, key: str) -> Any:
    return (choice(("rkhs",)) if isinstance(value, str) else _DAMPING)(value, key)


def rows(problem: Any, name: str) -> Any:
    return problem.X if name == "training" else problem.unlabeled


def population(problem: Any, *, averaged: bool = True) -> Settings:
    """The keywords of `theory`. `averaged` takes the source's prior, if it has one."""
    prior = problem.extras.get("prior") if averaged else None
    target = {"teacher": problem.teacher} if prior is None else {"prior": prior}
    return {"covariance": problem.covariance, "noise_variance": problem.noise_variance, **target}


def _sample(problem: Any, settings: Settings) -> Any:
    X = rows(problem, settings["preconditioner"])
    return inverse_covariance(X, power=settings["power"], damping=settings["damping"])


def _population(problem: Any, settings: Settings) -> Any:
    damping = settings["damping"]
    damping = problem.extras["rkhs_damping"] if isinstance(damping, str) else damping
    # Every source with a population has independent columns.
    return Diagonal((problem.covariance.values + damping) ** -settings["power"])


def _interpolated(problem: Any, settings: Settings) -> Any:
    kind = settings["preconditioner"]
    return theory.interpolated_preconditioner(problem.covariance, settings["alpha"], kind=kind)


def _random(problem: Any, settings: Settings) -> Any:
    return Diagonal(jax.random.normal(jax.random.key(settings["draw"]), problem.X.shape[1:]) ** 2)


def _learned(problem: Any, settings: Settings) -> Any:
    return theory.learn_preconditioner(
        problem.X,
        optax.adam(settings["learner_rate"]),
        steps=settings["learner_steps"],
        form=settings["form"],
        objective=settings["objective"],
        **population(problem),
    ).preconditioner


def _equivalent(problem: Any, settings: Settings) -> Any:
    w = problem.extras["weights"]
    if problem.loss == "squared":
        # Its own predictions, since an optimizer fits y only approximately.
        return equivalent_preconditioner(w, problem.X, problem.predict(w, problem.X))
    return margin_preconditioner(w, problem.X, problem.y)


class Kind(NamedTuple):
    fields: Mapping[str, Field]
    build: Callable[[Any, Settings], Any]
    needs_population: bool = False


_SAMPLE = Kind({"damping": Field(_DAMPING, tunable=True), **POWER}, _sample)
KINDS = {
    "training": _SAMPLE,
    "unlabeled": _SAMPLE,
    "population": Kind(
        {"damping": Field(_damping_or_rule, 0.0, tunable=True), **POWER}, _population, True
    ),
    "additive": Kind(_ALPHA, _interpolated, True),
    "geometric": Kind(_ALPHA, _interpolated, True),
    "prior": Kind({}, lambda p, _: theory.bias_optimal_preconditioner(p.extras["prior"]), True),
    "optimal": Kind({}, lambda p, _: theory.optimal_preconditioner(p.X, **population(p)), True),
    "learned": Kind(
        {
            "objective": Field(choice(("risk", "operator", "frobenius")), "risk"),
            "form": Field(choice(("diagonal", "full")), "diagonal"),
            "learner_steps": Field(integer(1), 200),
            "learner_rate": Field(number(above=0), 0.1),
        },
        _learned,
        True,
    ),
    "random": Kind({"draw": Field(integer(0), 0)}, _random),
    "equivalent": Kind({"equivalent_to": Field(text)}, _equivalent),
}
FIELDS = {name: field for kind in KINDS.values() for name, field in kind.fields.items()}


def build_preconditioner(problem: Any, settings: Settings) -> Any:
    name = settings.get("preconditioner")
    return None if name is None else KINDS[name].build(problem, settings)
