"""An optimizer's traced `init` and `update` as terms in whole vectors, and what follows of them.

The state's leaves are labelled as `init` leaves them, and `update` is run on those labels. If every
output is again a sum of scaled vectors or an invariant scalar, induction over the steps does the
rest. The resulting `Proof` also shows whether the step is linear, and whether it reads the origin.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence

from implicit_norms.routes.proving.rotations import (
    LINEAR,
    Behaviour,
    Invariant,
    Labeller,
    Piece,
    Term,
    Unknown,
    inputs_of,
    is_always_zero,
    reachable,
)
from implicit_norms.tracing.functions import Recipe
from implicit_norms.tracing.staging import type_of

PRECONDITIONED = "preconditioned_vector"


class _Refusal(Exception):
    """Carries the cause."""


@dataclasses.dataclass(frozen=True, eq=False)
class Proof:
    """The optimizer in whole vectors. `start` and `following` give the state, by name.

    `slots` labels each leaf of the optimizer's own state: the term of one that is not always zero
    is the input of that name.
    """

    start: Mapping[Hashable, Term]
    following: Mapping[Hashable, Term]
    update: Term
    slots: Sequence[Behaviour]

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
    def clocks(self) -> list[Hashable]:
        """The parts of the state that depend on the number of steps alone, such as counts."""
        others: set[Hashable] = {"value"}

        def is_clock(name: Hashable) -> bool:
            terms = [self.start[name], self.following[name]]
            return not (inputs_of(terms) & others or any(t.is_vector for t in reachable(terms)))

        while found := {name for name in self.start.keys() - others if not is_clock(name)}:
            others |= found
        return [name for name in self.start if name not in others]

    @functools.cached_property
    def reads_parameters(self) -> bool:
        """Whether it knows where the origin is: from the parameters, or by asking the loss."""
        states = [terms[name] for terms in (self.start, self.following) for name in self.live]
        asks = any(term.operation == "marked" and "value" in term.detail for term in self._terms)
        return asks or "params" in inputs_of([self.update, *states])

    @functools.cached_property
    def is_linear(self) -> bool:
        """Whether every step is the same linear map of the gradient, parameters and state."""
        vectors = [name for name in self.live if self.start[name].is_vector]
        varying = {"gradient", "params", "value", *vectors}
        varying |= {name for name in self.live if not _is_input(self.following[name], name)}
        for term in reachable([self.update, *(self.following[name] for name in vectors)]):
            linear = term.operation in ("input", "zero", *LINEAR) or _is_mark(term, PRECONDITIONED)
            if term.is_vector and not linear:
                return False
            scalars = [argument for argument in term.arguments if not argument.is_vector]
            if term.is_vector and inputs_of(scalars) & varying:
                return False
        return True

    @functools.cached_property
    def is_preconditioned(self) -> bool:
        return any(_is_mark(term, PRECONDITIONED) for term in self._terms)

    @property
    def _terms(self) -> list[Term]:
        return reachable([self.update, *(self.following[name] for name in self.live)])

    def respects_preconditioner(self) -> bool:
        """Whether it keeps gradients and steps apart, as coordinates in which P = I require.

        Only P turns a gradient into a step, and an inner product pairs one of each.
        """
        if self.reads_parameters:
            return False
        known: dict[Hashable, frozenset[str]] = {"gradient": _GRADIENT}
        vectors = [name for name in self.live if self.start[name].is_vector]
        for _ in range(len(vectors) + 1):
            kinds: dict[Term, frozenset[str]] = {}
            for term in self._terms:
                given = [kinds[argument] for argument in term.arguments if argument.is_vector]
                kinds[term] = frozenset().union(*given) if term.is_vector else frozenset()
                if term.operation == "input" and term.is_vector:
                    kinds[term] = known.get(term.detail, frozenset())
                elif _is_mark(term, PRECONDITIONED):
                    kinds[term] = _STEP
            known |= {name: kinds[self.following[name]] for name in vectors}
        for term in self._terms:
            given = [kinds[argument] for argument in term.arguments if argument.is_vector]
            if term.operation == "inner" and set(given) != {_GRADIENT, _STEP}:
                return False
            if _is_mark(term, PRECONDITIONED) and given != [_GRADIENT]:
                return False
        return kinds[self.update] == _STEP


_GRADIENT, _STEP = frozenset(["gradient"]), frozenset(["step"])


def _is_mark(term: Term, name: str) -> bool:
    return term.operation == "marked" and term.detail == name


def _is_input(term: Term, name: Hashable) -> bool:
    return term.operation == "input" and term.detail == name


@functools.lru_cache(256)
def proof_of(init: Recipe, update: Recipe, sizes: tuple[int, ...]) -> Proof | str:
    if init.jaxpr.effects or update.jaxpr.effects:
        return "it has side effects, such as printing"
    try:
        proof = _Prover(sizes).proof(init, update)
    except _Refusal as refusal:
        return f"it is not proved to treat all directions alike, since it uses {refusal}"
    if proof.is_preconditioned and not proof.respects_preconditioner():
        return "beside its preconditioner, it uses the parameters or a Euclidean length"
    return proof


class _Prover:
    def __init__(self, sizes: tuple[int, ...]) -> None:
        self._labeller, self._count = Labeller(sizes), len(sizes)

    def _scalar(self, name: Hashable, shape: tuple[int, ...]) -> Behaviour:
        term = self._labeller.terms.make("input", detail=name)
        return Invariant(term, None if shape else term)

    def _piece(self, name: Hashable, leaves: tuple[int, ...]) -> Behaviour:
        term = self._labeller.terms.make("input", detail=name, is_vector=True)
        return Piece("vector", term, leaves)

    def _pieces(self, name: str) -> list[Behaviour]:
        return [self._piece(name, (leaf,)) for leaf in range(self._count)]

    def _run(self, recipe: Recipe, prefix: str, inputs: list[Behaviour]) -> list[Behaviour]:
        constants = recipe.jaxpr.invars[: len(recipe.jaxpr.invars) - len(inputs)]
        labels = [self._scalar(f"{prefix} {i}", type_of(v).shape) for i, v in enumerate(constants)]
        return self._labeller.run(recipe.jaxpr, [], [*labels, *inputs])

    def _whole(self, labels: Sequence[Behaviour]) -> Term:
        term = self._labeller.whole(labels)
        if isinstance(term, Unknown):
            raise _Refusal(term.cause)
        return term

    def _state(self, kinds: list[Behaviour], shapes: list[tuple[int, ...]]) -> list[Behaviour]:
        """The state as inputs. Each leaf's first piece is of one vector, its second of another."""
        labels: list[Behaviour] = []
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

    def proof(self, init: Recipe, update: Recipe) -> Proof:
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
            if not any(is_always_zero(old) and not is_always_zero(new) for old, new in pairs):
                break
            kinds = [new if is_always_zero(old) else old for old, new in pairs]
        for leaf, label in enumerate(updates):
            if isinstance(label, Piece) and label.leaves != (leaf,):
                raise _Refusal("one leaf's update for another")
        update_term = self._whole(updates)
        first, later = self._by_name(state, start), self._by_name(state, following)
        return Proof(start=first, following=later, update=update_term, slots=state)

    def _by_name(self, state: list[Behaviour], values: list[Behaviour]) -> dict[Hashable, Term]:
        terms: dict[Hashable, Term] = {}
        vectors: dict[Hashable, list[Behaviour]] = collections.defaultdict(list)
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


def _summary(piece: Piece) -> str:
    if piece.kind == "vector":
        return "a state that starts as a nonzero constant"
    return "a norm of each leaf alone" if piece.kind == "sum" else "a size for each entry"
