"""The kinds of optimizer that a config can name, and the keys that each one takes.

Most tables are read from the signature of the optimizer's factory, so that a default is written in
one place:

- `_keys_of` makes those in `KINDS`. An argument becomes a key if `_KEY_TYPES` has its name. The
  preconditioner, the span and the sets come from `Parts`, and any other keeps its default.
- `optax_keys` makes one for any of Optax's optimizers, on first use. There every argument that TOML
  can write is a key, and its type is inferred from its default.

The three kinds that are more than one call have a class of their own. All build only the bare
optimizer: `assembly` adds what any of them may have, such as projections.
"""

import abc
import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from pydantic import InstanceOf, create_model

from implicit_norms.core.arrays import safe_divide
from implicit_norms.core.checks import require
from implicit_norms.core.types import Params, PyTree, ScalarOrSchedule
from implicit_norms.experiments.building.geometry import (
    POTENTIALS,
    PRECONDITIONERS,
    InitialScale,
    NormName,
    PotentialKeys,
    as_linear,
    named_norm,
    rows,
)
from implicit_norms.experiments.building.networks import Architecture, KernelFisher
from implicit_norms.experiments.building.schedules import Schedule
from implicit_norms.experiments.schema.keys import (
    BelowOne,
    Boolean,
    Count,
    Distinct,
    Keys,
    NonEmpty,
    NonNegative,
    Number,
    Positive,
    Text,
    Tunable,
    Whole,
    by_type,
    choice,
    fail,
)
from implicit_norms.geometry.jacobian_span import jacobian_span
from implicit_norms.geometry.norm import Norm, Preconditioner
from implicit_norms.geometry.sets import Ball, Span, data_span
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.solutions.least_squares import min_norm_solution
from implicit_norms.solutions.margins import MaxMargin
from implicit_norms.solutions.max_margin import max_margin_solution
from implicit_norms.transforms.accelerated import accelerated_pgd
from implicit_norms.transforms.base import Step
from implicit_norms.transforms.conventions import extra_arguments, optax_factories
from implicit_norms.transforms.mirror import mirror_descent
from implicit_norms.transforms.natural_gradient import natural_gradient
from implicit_norms.transforms.preconditioned import (
    armijo_pgd,
    normalized_pgd,
    pgd,
    steepest_descent,
)
from implicit_norms.transforms.projections import projected_pgd
from implicit_norms.transforms.second_order import full_matrix_adagrad, full_matrix_adam, newton
from implicit_norms.transforms.shampoo import GRAFTS, shampoo, soap

Projections = Distinct[Annotated[str, choice(("span", "ball"))]]
_PreconditionerName = Annotated[str, choice(PRECONDITIONERS)]
_PotentialName = Annotated[str, choice(POTENTIALS)]


class Parts(NamedTuple):
    """What an optimizer is built from, for one seed and one grid point.

    Attributes:
        preconditioner: the one that the table names, if any.
        sets: those that `project` names, with the span first.
        network: the [network] table, if there is one.
    """

    problem: Problem
    preconditioner: Preconditioner | None
    sets: list[Span | Ball]
    network: Architecture | None = None

    def span(self) -> Span:
        """The span of the training rows, or for a network that of its Jacobian at the start."""
        problem = self.problem
        if isinstance(problem, LinearProblem):
            return data_span(problem.X)
        return jacobian_span(problem.predict, problem.w0, problem.X)


class OptimizerKeys(Keys):
    """One optimizer.

    A subclass adds its own keys, and builds the transformation.

    Attributes:
        projects_itself: `build` applies `Parts.sets`, so `assembly` adds no projection.
        decays_itself: `weight_decay` is the factory's own argument, as for AdamW, so `assembly`
            adds no penalty.
        needs_linear_problem: the kind is refused for a trained network.

    Keys:
        name: its label; by default its `kind`.
        kind: one of those below, or any optimizer of `optax` or `optax.contrib`, whose arguments
            are then keys, with Optax's defaults. For a name that is below too, write
            `optax.adagrad`. Arguments that take functions, masks or dtypes cannot be written, and
            neither can `dpsgd` or the wrapper `schedule_free`.
        project: `["span"]`, `["ball"]` or both: after each step, project onto the span of the
            training rows, or a ball around the start. A network's span is that of its initial
            Jacobian.
        switch_at: after this many steps, go on with plain gradient descent. In `[grid]`, it applies
            only to optimizers that set another `switch_` key.
    """

    projects_itself: ClassVar[bool] = False
    decays_itself: ClassVar[bool] = False
    needs_linear_problem: ClassVar[bool] = False

    name: Text = ""
    kind: Text
    project: Projections = ()
    switch_at: Tunable[Whole | None] = None

    @abc.abstractmethod
    def build(self, parts: Parts) -> optax.GradientTransformation:
        """Returns the bare optimizer. It is traced, and so are the tunable keys."""

    def check(self, key: str) -> None:
        """Raises ConfigError if the keys do not go together."""


class Descent(OptimizerKeys):
    """An optimizer that follows the gradient.

    Keys:
        weight_decay: λ: the optimizer sees loss + λ‖w‖²/2, while the metrics keep the plain loss.
            Where it has an argument of this name, as `adamw`, `shampoo` and `soap` do, the key sets
            that instead. Not for `solution`.
    """

    weight_decay: Tunable[NonNegative | None] = None


class Rated(Descent):
    """An optimizer with a step size.

    Keys:
        learning_rate: the step size, or for `armijo_pgd` the largest. Not for `cocob` or
            `solution`.
        schedule: a factor on the step size: a name, or a table with `kind` and further keys.
    """

    learning_rate: Tunable[Positive]
    schedule: InstanceOf[Schedule] | None = None

    @property
    def rate(self) -> ScalarOrSchedule:
        """The step size to pass on: a number, or a function of the step if there is a schedule."""
        if self.schedule is None:
            return self.learning_rate
        factor = self.schedule.factor()
        return lambda count: self.learning_rate * jnp.asarray(factor(count))


def own_norm(keys: OptimizerKeys, preconditioner: Preconditioner | None = None) -> Norm | None:
    """Returns the norm that the table names, or else its preconditioner's. None is ℓ2."""
    return named_norm(getattr(keys, "norm", None) or "") or preconditioner


def max_margin(problem: LinearProblem, norm: Norm | None) -> MaxMargin:
    """Returns the maximum margin in a norm. The ℓ2 one may have been solved with the data."""
    solution = problem.extras.get("max_margin")
    if solution is None or norm is not None:
        solution = max_margin_solution(problem.X, problem.y, norm=norm)
    require(
        solution.separable,
        "The maximum margin needs separable training data, and these are not. Use more features, "
        "or give radius as a number.",
    )
    return solution


def limit(
    problem: LinearProblem, keys: OptimizerKeys, preconditioner: Preconditioner | None
) -> jax.Array:
    """Returns the smallest least-squares solution, or maximum margin, in the table's geometry.

    That is where an optimizer with this geometry is expected to end. The kind `solution` jumps
    there, and the metrics `solution_distance` and `solution_angle` measure the way to it.
    """
    norm = own_norm(keys, preconditioner)
    if problem.loss == "squared":
        targets = problem.y if problem.offset is None else problem.y - problem.offset
        geometry = keys.psi() if isinstance(keys, PotentialKeys) else norm
        return min_norm_solution(problem.X, targets, norm=geometry, w0=problem.extras.get("start"))
    return max_margin(problem, norm).weights


# An argument of one of these names becomes a key of this type. A table has its keys in this order,
# on which the identity of a stored run depends.
_KEY_TYPES = {
    "norm": NormName,
    "potential": _PotentialName,
    "momentum": Tunable[BelowOne],
    "nesterov": Boolean,
    "normalize": Boolean,
    "preconditioner": _PreconditionerName,
    "damping": Tunable[Positive],
    "b1": Tunable[BelowOne],
    "b2": Tunable[BelowOne],
    "eps": Tunable[Positive],
    "refresh": Count,
    "graft": Annotated[str, choice(GRAFTS)],
    "max_size": Count,
    "weight_decay": Tunable[NonNegative],
}


class _FromFactory(OptimizerKeys):
    """Calls `factory` with the step size, and then with each argument that the table can supply.

    Keys:
        norm: `l` or `schatten` followed by its p, as in `l1.5` or `linf`; `nuclear`, `frobenius`,
            `spectral` or `max_entry`; or an operator norm: `rms_to_rms`, `l1_to_rms`, `rms_to_linf`
            or `l1_to_linf`.
        potential, preconditioner: one of those below. A trained network takes no preconditioner.
        momentum, nesterov, normalize, damping, b1, b2, eps, refresh, graft, max_size: as in the
            function of that name, or for `sgd` in `pgd`. `graft` is `adam` or `sgd`, and `max_size`
            1024 by default.
        dense: works on d x d matrices, and not in the span of the data. It needs `training.route =
            "general"` too.
    """

    factory: ClassVar[Callable[..., optax.GradientTransformation]]

    def check(self, key: str) -> None:
        if getattr(self, "nesterov", False) and getattr(self, "momentum", None) is None:
            fail(f"{key}.nesterov", "has no effect unless momentum is set too")

    def build(self, parts: Parts) -> optax.GradientTransformation:
        """The table may also hold keys of its preconditioner, or of a ball, under any name.

        So the factory's signature decides what is passed, and not the table's fields.
        """
        factory = type(self).factory
        arguments: dict[str, object] = {}
        for name in inspect.signature(factory).parameters:
            if name in ("preconditioner", "sets"):
                arguments[name] = getattr(parts, name)
            elif name == "span":
                arguments[name] = None if getattr(self, "dense", False) else parts.span()
            elif name == "norm":
                arguments[name] = own_norm(self)
            elif name == "potential" and isinstance(self, PotentialKeys):
                arguments[name] = self.psi()
            elif name in _KEY_TYPES and hasattr(self, name):
                arguments[name] = getattr(self, name)
        return factory(self.rate, **arguments) if isinstance(self, Rated) else factory()


def _default(argument: inspect.Parameter) -> object:
    """The default in pydantic's terms, in which an ellipsis makes a key required."""
    return ... if argument.default is argument.empty else argument.default


def _keys_of(
    factory: Callable[..., optax.GradientTransformation],
    *,
    without: str = "",
    required: str = "",
    about: str = "",
) -> type[OptimizerKeys]:
    """Returns the table of a function whose first argument, if it has any, is the step size.

    The argument named by `without` gets no key, and the one named by `required` no default.
    `about` describes it in the manual, in place of the function's docstring.
    """
    arguments = inspect.signature(factory).parameters
    fields: dict[str, Any] = {
        name: (key_type, ... if name == required else _default(arguments[name]))
        for name, key_type in _KEY_TYPES.items()
        if name in arguments and name != without
    }
    # Newton and the full-matrix methods stay in the span anyway. Passing it spares them a d x d
    # matrix, unless `dense` asks for one.
    if "span" in arguments and arguments["span"].default is None:
        fields["dense"] = (Boolean, False)
    base = Rated if arguments else Descent
    keys: Any = create_model(factory.__name__, __base__=(_FromFactory, base), **fields)
    keys.factory, keys.__doc__ = factory, about or factory.__doc__
    keys.needs_linear_problem = "dense" in fields
    keys.projects_itself = "sets" in arguments
    keys.decays_itself = "weight_decay" in arguments
    return keys


# Arguments that take functions, types or pytrees, which TOML cannot write.
_UNWRITABLE = re.compile(r"mask$|dtype|_fn$|_numbers$|^base_optimizer$|^linesearch$")
_WHOLE = re.compile(r"_steps$|^key$|^seed$")
_RANGES = {
    "learning_rate": Positive,
    **dict.fromkeys(("b1", "b2", "b3", "momentum"), BelowOne),
    **dict.fromkeys(("eps", "eps_root", "weight_decay"), NonNegative),
}


class _FromOptax(OptimizerKeys):
    """Passes only the keys that the config sets, so that Optax's own defaults apply to the rest."""

    def build(self, parts: Parts | None = None) -> optax.GradientTransformation:
        """Needs nothing of a problem, so `check` can call it before there is one."""
        name = self.kind.rpartition(".")[2]
        factory = optax_factories()[name]
        given = self.model_fields_set & set(inspect.signature(factory).parameters)
        arguments = {argument: getattr(self, argument) for argument in given}
        if isinstance(self, Rated) and self.schedule:
            arguments["learning_rate"] = self.rate
        return factory(**arguments)

    def check(self, key: str) -> None:
        """Traces one step on shapes alone, since Optax checks some arguments only then."""
        if isinstance(self, Rated) and self.schedule and self.learning_rate is None:
            fail(f"{key}.schedule", "has no effect unless learning_rate is set too")
        first = self.at(**{name: values[0] for name, values in self.axes.items()})

        def step(w: jax.Array) -> Params:
            optimizer = optax.with_extra_args_support(first.build())
            state = optimizer.init(w)
            return optimizer.update(w, state, w, **extra_arguments(state, w.sum(), w, jnp.sum))[0]  # type: ignore[arg-type]

        try:
            jax.eval_shape(step, jax.ShapeDtypeStruct((2, 2), jnp.float32))
        except (ValueError, TypeError, IndexError, AssertionError, ZeroDivisionError) as error:
            fail(key, f"Optax refuses these arguments: {' '.join(str(error).split())[:200]}")


def _value_type(argument: inspect.Parameter) -> object:
    """The type of an Optax argument's key. Only a real number can be traced, and so be an axis."""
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
    """Returns the table of the Optax optimizer of that name.

    It is made from the installed Optax, so an optimizer that a later release adds needs no code
    here.
    """
    arguments = inspect.signature(optax_factories()[name]).parameters
    fields: dict[str, Any] = {
        argument.name: (_value_type(argument), _default(argument))
        for argument in arguments.values()
        if not _UNWRITABLE.search(argument.name)
    }
    base = Rated if "learning_rate" in arguments else Descent
    keys = create_model(name, __base__=(_FromOptax, base), **fields)
    keys.decays_itself = "weight_decay" in arguments
    return keys


_Factors = tuple[tuple[jax.Array, jax.Array], optax.OptState]


class _DiagonalNetwork(InitialScale, Rated):
    """GD on u and v, for the weights u² - v².

    u and v are its state. The problem stays linear in w, so that all the metrics of a linear model
    apply, and the chain rule is taken here. It follows the hyperbolic potential as the step size
    goes to zero, which is what `solution_distance` compares it with.
    """

    needs_linear_problem = True

    def check(self, key: str) -> None:
        if self.project:
            fail(f"{key}.project", "cannot reach the factors of a diagonal network; remove it")

    def build(self, parts: Parts) -> optax.GradientTransformation:
        descent = optax.sgd(self.rate)

        def init(w: jax.Array) -> _Factors:
            factors = (jnp.full_like(w, self.initial_scale),) * 2
            return factors, descent.init(factors)

        def update(g: Params, state: _Factors, params: Params = None) -> tuple[Params, _Factors]:
            (u, v), inner = state
            (du, dv), inner = descent.update((2 * u * g, -2 * v * g), inner)
            return du * (2 * u + du) - dv * (2 * v + dv), ((u + du, v + dv), inner)

        return optax.GradientTransformation(init, update)


def _with_line_search(
    descent: optax.GradientTransformation, largest: ScalarOrSchedule
) -> optax.GradientTransformation:
    """Returns `descent` with each step multiplied by what `armijo_pgd(largest)` would accept.

    The search is that optimizer itself, run on a problem of one variable: the position along the
    direction that `descent` proposes.
    """
    search = armijo_pgd(largest)

    def init(params: Params) -> PyTree:
        return descent.init(params), search.init(jnp.zeros(1, optax.tree.dtype(params, "highest")))

    def update(updates: Params, state: PyTree, params: Params = None, **extra: PyTree) -> Step:
        direction, inner = descent.update(updates, state[0], params)
        # Along this line the loss falls at `slope`, so GD's step of size η is η times `direction`.
        slope = jnp.sqrt(jnp.maximum(-jnp.asarray(optax.tree.vdot(updates, direction)), 0))[None]

        def moved(along: jax.Array) -> Params:
            return optax.tree.scale(safe_divide(along, slope)[0], direction)

        def loss(along: jax.Array) -> jax.Array:
            return extra["value_fn"](optax.tree.add(params, moved(along)))

        along, searched = search.update(
            -slope, state[1], jnp.zeros_like(slope), value=extra["value"], value_fn=loss
        )
        return moved(jnp.asarray(along)), (inner, searched)

    return optax.GradientTransformationExtraArgs(init, update)


class NaturalGradient(Rated):
    """Descent along (F + damping I) ** -power times the gradient, for the Fisher matrix F.

    Keys:
        fisher, fisher_rows: F is taken on the `training` or the `unlabeled` rows; on only this
            many, if given.
        damping, power, refresh: as in `natural_gradient`.
        by_kernel: takes the same steps far faster in a wide network, but needs the squared loss and
            no convolutions.
        line_search: shortens each step as `armijo_pgd` does.
    """

    fisher: Annotated[str, choice(("training", "unlabeled"))]
    fisher_rows: Count | None = None
    refresh: Count | None = None
    damping: Tunable[Positive]
    power: Tunable[NonNegative] = 1.0
    by_kernel: Boolean = False
    line_search: Boolean = False

    def build(self, parts: Parts) -> optax.GradientTransformation:
        if self.line_search:
            return _with_line_search(self._descent(parts, 1.0), self.rate)
        return self._descent(parts, self.rate)

    def _descent(self, parts: Parts, rate: ScalarOrSchedule) -> optax.GradientTransformation:
        """The steps themselves, with F taken on the first `fisher_rows` rows of a split.

        `by_kernel` takes the same steps through `KernelFisher`, which knows the network's layers.
        Otherwise the model is a black box to `natural_gradient`.
        """
        problem = parts.problem
        inputs = rows(problem, self.fisher)[: self.fisher_rows]
        if self.by_kernel:
            assert parts.network is not None
            fisher = KernelFisher(parts.network, inputs, self.damping, self.power)
            return optax.chain(fisher.scaling(self.refresh), optax.scale_by_learning_rate(rate))
        return natural_gradient(
            rate,
            problem.predict,
            inputs,
            loss=str(problem.loss) if problem.loss in ("logistic", "softmax") else "squared",
            damping=self.damping,
            power=self.power,
            refresh=self.refresh,
        )


class Solution(OptimizerKeys):
    """No training: one step to the minimum-norm solution, or to the maximum margin.

    Keys:
        preconditioner, norm, potential: for `solution`, at most one of the three.
    """

    needs_linear_problem = True

    preconditioner: _PreconditionerName | None = None
    norm: NormName | None = None
    potential: _PotentialName | None = None

    def check(self, key: str) -> None:
        given = [name for name in ("preconditioner", "norm", "potential") if getattr(self, name)]
        if len(given) > 1:
            fail(f"{key}.{given[1]}", f"cannot go with {given[0]}; keep one of them")

    def build(self, parts: Parts) -> optax.GradientTransformation:
        weights = limit(as_linear(parts.problem), self, parts.preconditioner)
        return optax.stateless(lambda _, params: optax.tree.sub(weights, params))


KINDS: dict[str, type[OptimizerKeys]] = {
    "sgd": _keys_of(pgd, without="preconditioner", about="Gradient descent."),
    "pgd": _keys_of(pgd, required="preconditioner"),
    "projected_pgd": _keys_of(projected_pgd),
    "accelerated_pgd": _keys_of(
        lambda rate, sets, preconditioner=None: accelerated_pgd(rate, preconditioner, *sets),
        about="PGD with Nesterov's acceleration.",
    ),
    "normalized_pgd": _keys_of(normalized_pgd),
    "armijo_pgd": _keys_of(armijo_pgd),
    "steepest_descent": _keys_of(steepest_descent),
    "mirror_descent": _keys_of(mirror_descent),
    "diagonal_network": _DiagonalNetwork,
    "natural_gradient": NaturalGradient,
    "newton": _keys_of(newton),
    "full_matrix_adagrad": _keys_of(full_matrix_adagrad),
    "full_matrix_adam": _keys_of(full_matrix_adam),
    "shampoo": _keys_of(shampoo),
    "soap": _keys_of(soap),
    "adagrad": _keys_of(
        lambda rate: optax.adagrad(rate, 0.0, 1e-20),
        about="The textbook Adagrad, without the accumulator that shrinks Optax's first steps.",
    ),
    "adam": _keys_of(optax.adam, without="nesterov"),
    "cocob": _keys_of(lambda: optax.contrib.cocob(), about="Coin betting."),
    "solution": Solution,
}
