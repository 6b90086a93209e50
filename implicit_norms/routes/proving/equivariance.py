"""Proving from its trace that an optimizer commutes with rotations, and running it in any basis."""

from collections.abc import Callable, Hashable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
import optax
from jax.extend import core

from implicit_norms.core.checks import is_concrete
from implicit_norms.core.flatten import cast_like
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import Params, PyTree
from implicit_norms.geometry.preconditioners import Preconditioner
from implicit_norms.losses.base import Objective
from implicit_norms.problems.base import Penalty
from implicit_norms.routes.proving.proofs import PRECONDITIONED, Proof, proof_of
from implicit_norms.routes.proving.rotations import Piece, evaluate_terms
from implicit_norms.tracing.functions import Staged
from implicit_norms.tracing.marks import PREFIX, all_owned_by, noting_owners, opaque
from implicit_norms.tracing.staging import inner_jaxprs, shapes_of
from implicit_norms.transforms.base import Transformation
from implicit_norms.transforms.conventions import extra_arguments, scores_other_weights

# A closed form takes no steps, and must not spend long on counting them.
_MOST_STEPS_TO_COUNT = 10**6


class Equivariant(Node):
    """An optimizer that commutes with rotations, for parameters that are one array of any size.

    If it has a `preconditioner` P, the basis must be P⁻¹-orthonormal, so that P is the identity.
    """

    _static = ("_proof", "_recipes")

    def __init__(
        self, proof: Proof, init: Staged, update: Staged, P: Preconditioner | None
    ) -> None:
        self._proof, self._recipes, self.preconditioner = proof, (init.recipe, update.recipe), P
        self._constants = {f"init {i}": value for i, value in enumerate(init.constants)}
        self._constants |= {f"update {i}": value for i, value in enumerate(update.constants)}

    @property
    def keeps_derivatives(self) -> bool:
        """Whether the proved terms have the optimizer's derivatives, and not only its values."""
        return not any(_bends_derivatives(recipe.jaxpr) for recipe in self._recipes)

    @property
    def reads_parameters(self) -> bool:
        return self._proof.reads_parameters

    @property
    def is_linear(self) -> bool:
        return self._proof.is_linear

    @property
    def vector_states(self) -> list[int]:
        """Which entries of the state are vectors."""
        return [i for i, name in enumerate(self._proof.live) if self._proof.start[name].is_vector]

    def init(self, params: jax.Array) -> list[jax.Array]:
        terms = [self._proof.start[name] for name in self._proof.live]
        inputs: PyTree = {**self._constants, "params": params}
        return evaluate_terms(terms, inputs, params, _MEANINGS)

    def update(
        self,
        gradient: jax.Array,
        state: Sequence[jax.Array],
        params: jax.Array,
        value: jax.Array | None = None,
        value_fn: Objective | None = None,
        **unused: object,
    ) -> tuple[jax.Array, list[jax.Array]]:
        proof, functions = self._proof, dict(_MEANINGS)
        inputs: PyTree = {**self._constants, "gradient": gradient, "params": params, "value": value}
        inputs |= zip(proof.live, state, strict=True)
        if value_fn is not None:
            for name, function in (("value", value_fn), ("log_value", value_fn.log_value)):
                functions |= {name: function, f"{name}_gradient_vector": jax.grad(function)}
        terms = [proof.update, *(proof.following[name] for name in proof.live)]
        update, *following = evaluate_terms(terms, inputs, params, functions)
        return update, following

    def transformation(self) -> Transformation:
        return Transformation(self.init, self.update)  # type: ignore[arg-type]

    def _clocks_after(self, steps: int) -> dict[Hashable, jax.Array]:
        proof = self._proof

        def read(terms: PyTree, clocks: list[jax.Array]) -> list[jax.Array]:
            inputs: PyTree = self._constants | dict(zip(proof.clocks, clocks, strict=False))
            return evaluate_terms([terms[name] for name in proof.clocks], inputs, jnp.zeros(()), {})

        first = read(proof.start, [])
        last = jax.lax.fori_loop(0, steps, lambda _, now: read(proof.following, now), first)
        return dict(zip(proof.clocks, last, strict=True))

    def own_state(
        self,
        state: Sequence[jax.Array],
        vector: Callable[[jax.Array], Params],
        like: PyTree,
        steps: int,
    ) -> PyTree:
        """The state as the optimizer itself keeps it, given the vector that coordinates stand for.

        Parts that no update reads were left out. It is None unless they follow from `steps`, or if
        a preconditioner's basis leaves open whether a vector is a gradient or a step.
        """
        proof = self._proof
        values = dict(zip(proof.live, state, strict=True))
        if len(values) < len(proof.start) and steps <= _MOST_STEPS_TO_COUNT:
            values = self._clocks_after(steps) | values
        if len(values) < len(proof.start) or (proof.is_preconditioned and self.vector_states):
            return None
        pieces = {proof.live[i]: jax.tree.leaves(vector(state[i])) for i in self.vector_states}
        shapes, structure = jax.tree.flatten(like)

        def leaf(slot: PyTree, shape: jax.ShapeDtypeStruct) -> jax.Array:
            if isinstance(slot, Piece):
                parts = [pieces[slot.term.detail][i].ravel() for i in slot.leaves]
                return jnp.concatenate(parts).reshape(shape.shape).astype(shape.dtype)
            return jnp.zeros_like(shape) if slot.is_zero else values[slot.term.detail]

        return jax.tree.unflatten(structure, map(leaf, proof.slots, shapes))


def _bends_derivatives(jaxpr: core.Jaxpr) -> bool:
    """Terms drop custom rules and `stop_gradient`, and compute both sides of a `cond`."""

    def is_mark(eqn: core.JaxprEqn) -> bool:
        if eqn.primitive.name.startswith("custom_"):
            return all(is_mark(inside) for body in inner_jaxprs(eqn) for inside in body.eqns)
        return eqn.primitive.name == "jit" and eqn.params["name"].startswith(PREFIX)

    return any(
        eqn.primitive.name.startswith(("custom_", "stop_gradient", "cond"))
        or any(map(_bends_derivatives, inner_jaxprs(eqn)))
        for eqn in jaxpr.eqns
        if not is_mark(eqn)
    )


_MEANINGS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "cancelling_scale": lambda vector: jax.lax.stop_gradient(jnp.max(jnp.abs(vector))),
    PRECONDITIONED: lambda vector: vector,
}


def _stand_in(name: str) -> Callable[[Params], jax.Array]:
    """Any function that no rotation of both the data and the parameters changes."""
    value = opaque(name, lambda leaves: sum(jnp.sum(leaf) for leaf in leaves))
    gradient = opaque(f"{name}_gradient_vector", lambda leaves: [2 * leaf for leaf in leaves])
    function = jax.custom_vjp(lambda leaves: value(leaves))
    function.defvjp(
        lambda leaves: (value(leaves), leaves),
        lambda leaves, scale: ([scale * leaf for leaf in gradient(leaves)],),
    )
    return lambda params: function(jax.tree.leaves(params))


_VALUE, _LOG_VALUE = _stand_in("value"), _stand_in("log_value")


class _AnyObjective:
    def __init__(self, penalty: Penalty | None, has_exponential_tail: bool) -> None:
        self._penalty, self.has_exponential_tail = penalty, has_exponential_tail and not penalty

    def __call__(self, params: Params) -> jax.Array:
        return _VALUE(params) + (self._penalty(params) if self._penalty else 0)

    def log_value(self, params: Params) -> jax.Array:
        return _LOG_VALUE(params) if self.has_exponential_tail else jnp.log(self(params))


def prove(
    optimizer: Transformation, w0: Params, penalty: Penalty | None, has_exponential_tail: bool
) -> Equivariant | str:
    """The optimizer, with the penalty as a part of it; or what stands in the way of a proof."""
    params = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), w0)
    objective = _AnyObjective(penalty, has_exponential_tail)
    leaves = jax.tree.leaves(params)
    states = []

    def init(params: Params) -> list[jax.Array]:
        state = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), optimizer.init(params))
        states.append(shapes_of(state))
        return jax.tree.leaves(state)

    def update(gradient: Params, params: Params, value: jax.Array, state: PyTree) -> PyTree:
        if penalty is not None:
            extra, slope = jax.value_and_grad(penalty)(params)
            value, gradient = value + extra, optax.tree.add(gradient, slope)
        arguments = extra_arguments(state, value, gradient, objective)
        updates, following = optimizer.update(gradient, state, params, **arguments)
        jax.tree.map(lambda *_: None, updates, params)  # they must have one structure
        return jax.tree.leaves((updates, cast_like(following, state)))

    try:
        first = Staged(init, params)
        if scores_other_weights(states[0]):
            return "the weights that it scores are not those that it trains"
        value = jax.ShapeDtypeStruct((), leaves[0].dtype)
        with noting_owners() as owners:
            step = Staged(update, params, params, value, states[0])
        P = cast(Preconditioner, owners[0]) if owners else None
        if not all_owned_by(P, PRECONDITIONED, step.recipe.jaxpr):
            return "it applies more than one preconditioner"
        if not is_concrete(P):
            # One that `optax.inject_hyperparams` rebuilds holds values of a trace that has ended.
            with noting_owners() as again:
                Staged(update, params, params, value, states[0])
            if not again or again[0] is not P:
                return "it makes its preconditioner anew in each step"
        sizes = tuple(leaf.size for leaf in leaves)
        proof = proof_of(first.recipe, step.recipe, sizes)
    except Exception as error:
        # The plain loop meets a real mistake again, and reports it.
        return f"its update could not be analysed ({type(error).__name__})"
    if isinstance(proof, str):
        return proof
    return Equivariant(proof, first, step, P if proof.is_preconditioned else None)
