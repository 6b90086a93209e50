"""Proving from its trace that an optimizer commutes with rotations, and running it in any basis."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.flatten import cast_like
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import OptState, Params, PyTree, Updates
from implicit_norms.losses.base import Objective
from implicit_norms.problems.base import Penalty
from implicit_norms.tracing.functions import Recipe, Staged
from implicit_norms.tracing.marks import marked
from implicit_norms.tracing.rotations import Invariant, Label, Labeller, Piece, Unknown
from implicit_norms.tracing.staging import shapes_of, type_of
from implicit_norms.tracing.terms import LINEAR, Term, evaluate_terms, inputs_of, reachable
from implicit_norms.transforms.base import Transformation


class _Refusal(Exception):
    """Carries the cause."""


@dataclasses.dataclass(frozen=True, eq=False)
class _Proof:
    """The optimizer in whole vectors. `start` and `following` give the state, by name."""

    start: Mapping[Hashable, Term]
    following: Mapping[Hashable, Term]
    update: Term

    @functools.cached_property
    def live(self) -> list[Hashable]:
        """The parts of the state that an update depends on, sooner or later."""
        found: set[Hashable] = set()
        while True:
            read = inputs_of([self.update, *(self.following[name] for name in found)])
            if read & self.start.keys() == found:
                return [name for name in self.start if name in found]
            found = read & self.start.keys()

    @functools.cached_property
    def reads_parameters(self) -> bool:
        states = [terms[name] for terms in (self.start, self.following) for name in self.live]
        return "params" in inputs_of([self.update, *states])

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether every step is the same linear map of the gradient, parameters and state."""
        vectors = [name for name in self.live if self.start[name].is_vector]
        varying = {"gradient", "params", "value", *vectors}
        varying |= {name for name in self.live if not _is_input(self.following[name], name)}
        for term in reachable([self.update, *(self.following[name] for name in vectors)]):
            if term.is_vector and term.operation not in ("input", "zero", *LINEAR):
                return False
            scalars = [argument for argument in term.arguments if not argument.is_vector]
            if term.is_vector and inputs_of(scalars) & varying:
                return False
        return True


def _is_input(term: Term, name: Hashable) -> bool:
    return term.operation == "input" and term.detail == name


class Equivariant(Node):
    """An optimizer that commutes with rotations, for parameters that are one array of any size."""

    _static = ("_proof",)

    def __init__(self, proof: _Proof, constants: dict[Hashable, jax.Array]) -> None:
        self._proof, self._constants = proof, constants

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
        return evaluate_terms(terms, {**self._constants, "params": params}, params, _MEANINGS)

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


_MEANINGS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "cancelling_scale": lambda vector: jax.lax.stop_gradient(jnp.max(jnp.abs(vector))),
}


def _stand_in(name: str) -> Callable[[Params], jax.Array]:
    """Any function that no rotation of both the data and the parameters changes."""
    value = marked(name, lambda leaves: sum(jnp.sum(leaf) for leaf in leaves))
    gradient = marked(f"{name}_gradient_vector", lambda leaves: [2 * leaf for leaf in leaves])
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

    def update(gradient: Updates, params: Params, value: jax.Array, state: OptState) -> PyTree:
        if penalty is not None:
            extra, slope = jax.value_and_grad(penalty)(params)
            value, gradient = value + extra, optax.tree.add(gradient, slope)
        updates, following = optimizer.update(
            gradient, state, params, value=value, grad=gradient, value_fn=objective
        )
        jax.tree.map(lambda *_: None, updates, params)  # they must have one structure
        return jax.tree.leaves((updates, cast_like(following, state)))

    try:
        first = Staged(init, params)
        step = Staged(update, params, params, jax.ShapeDtypeStruct((), leaves[0].dtype), states[0])
        sizes = tuple(leaf.size for leaf in leaves)
        proof = _proof(first.recipe, step.recipe, sizes)
    except Exception as error:
        # The plain loop meets a real mistake again, and reports it.
        return f"its update could not be analysed ({type(error).__name__})"
    if isinstance(proof, str):
        return proof
    constants: dict[Hashable, jax.Array]
    constants = {f"init {i}": value for i, value in enumerate(first.constants)}
    constants |= {f"update {i}": value for i, value in enumerate(step.constants)}
    return Equivariant(proof, constants)


@functools.lru_cache(256)
def _proof(init: Recipe, update: Recipe, sizes: tuple[int, ...]) -> _Proof | str:
    if init.jaxpr.effects or update.jaxpr.effects:
        return "it has side effects, such as printing"
    try:
        return _Prover(sizes).proof(init, update)
    except _Refusal as refusal:
        return f"it does not commute with rotations, since it uses {refusal}"


class _Prover:
    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._labeller, self._count = Labeller(sizes), len(sizes)

    def _scalar(self, name: Hashable, shape: tuple[int, ...]) -> Label:
        term = self._labeller.terms.make("input", detail=name)
        return Invariant(term, None if shape else term)

    def _piece(self, name: Hashable, leaves: tuple[int, ...]) -> Label:
        term = self._labeller.terms.make("input", detail=name, is_vector=True)
        return Piece("vector", term, leaves)

    def _pieces(self, name: str) -> list[Label]:
        return [self._piece(name, (leaf,)) for leaf in range(self._count)]

    def _run(self, recipe: Recipe, prefix: str, inputs: list[Label]) -> list[Label]:
        constants = recipe.jaxpr.invars[: len(recipe.jaxpr.invars) - len(inputs)]
        labels = [self._scalar(f"{prefix} {i}", type_of(v).shape) for i, v in enumerate(constants)]
        return self._labeller.run(recipe.jaxpr, [], [*labels, *inputs])

    def _whole(self, labels: Sequence[Label]) -> Term:
        term = self._labeller.whole(labels)
        if isinstance(term, Unknown):
            raise _Refusal(term.cause)
        return term

    def _state(self, kinds: list[Label], shapes: list[tuple[int, ...]]) -> list[Label]:
        """The state as inputs. Each leaf's first piece is of one vector, its second of another."""
        labels: list[Label] = []
        seen: collections.Counter[int] = collections.Counter()
        for index, (kind, shape) in enumerate(zip(kinds, shapes, strict=True)):
            if isinstance(kind, Piece) and kind.kind == "vector":
                labels.append(self._piece(("vector", seen[kind.leaves[0]]), kind.leaves))
                seen.update(kind.leaves)
            elif isinstance(kind, Invariant):
                labels.append(kind if kind.is_zero else self._scalar(("scalar", index), shape))
            else:
                raise _Refusal(kind.cause if isinstance(kind, Unknown) else _summary(kind))
        return labels

    def proof(self, init: Recipe, update: Recipe) -> _Proof:
        start = self._run(init, "init", self._pieces("params"))
        shapes = [type_of(atom).shape for atom in init.jaxpr.outvars]
        given = [*self._pieces("gradient"), *self._pieces("params"), self._scalar("value", ())]
        # A leaf that starts as zeros shows what it is once a step has written to it.
        kinds = start
        while True:
            state = self._state(kinds, shapes)
            outputs = self._run(update, "update", [*given, *state])
            updates, following = outputs[: self._count], outputs[self._count :]
            pairs = list(zip(kinds, following, strict=True))
            if not any(_is_zero(old) and not _is_zero(new) for old, new in pairs):
                break
            kinds = [new if _is_zero(old) else old for old, new in pairs]
        for leaf, label in enumerate(updates):
            if isinstance(label, Piece) and label.leaves != (leaf,):
                raise _Refusal("one leaf's update for another")
        update_term = self._whole(updates)
        return _Proof(self._by_name(state, start), self._by_name(state, following), update_term)

    def _by_name(self, state: list[Label], values: list[Label]) -> dict[Hashable, Term]:
        terms: dict[Hashable, Term] = {}
        vectors: dict[Hashable, list[Label]] = collections.defaultdict(list)
        for slot, value in zip(state, values, strict=True):
            if isinstance(value, Unknown):
                raise _Refusal(value.cause)
            if isinstance(slot, Piece):
                if isinstance(value, Piece) and value.leaves != slot.leaves:
                    raise _Refusal("one leaf's state for another")
                vectors[slot.term.detail].append(value)
            elif isinstance(value, Piece):
                raise _Refusal(_summary(value))
            elif isinstance(slot, Invariant) and not slot.is_zero:
                terms[slot.term.detail] = value.term
        return terms | {name: self._whole(pieces) for name, pieces in vectors.items()}


def _is_zero(label: Label) -> bool:
    return isinstance(label, Invariant) and label.is_zero


def _summary(piece: Piece) -> str:
    if piece.kind == "vector":
        return "a state that starts as a nonzero constant"
    return "a norm of each leaf alone" if piece.kind == "sum" else "a size for each entry"
