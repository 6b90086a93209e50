"""Labels each value of a jaxpr by what a rotation of the parameters does to it.

The parameters' leaves are the pieces of one long vector. A value is a scalar that no rotation
changes, a piece of a vector that rotates with them, a piece of an inner product, or unknown. Each
label holds the value as a term in whole vectors, so that the program can be run again in fewer
coordinates with every constant as it was traced. No number is ever tried.
"""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from implicit_norms.core.types import DType, PyTree
from implicit_norms.tracing.digests import describe, describe_operation
from implicit_norms.tracing.marks import PREFIX
from implicit_norms.tracing.staging import Atom, called_jaxpr, opened, type_of


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """An operation on other terms. `detail` is a name, a literal, a type or an equation."""

    operation: str
    arguments: tuple["Term", ...]
    detail: PyTree
    is_vector: bool


class Terms:
    """Makes each distinct term once, so that equal expressions are one object."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Term] = {}

    def make(
        self,
        operation: str,
        *arguments: Term,
        detail: PyTree = None,
        key: Hashable = None,
        is_vector: bool = False,
    ) -> Term:
        """`key` stands for a `detail` that cannot be hashed."""
        identity = (operation, arguments, detail if key is None else key, is_vector)
        if identity not in self._made:
            self._made[identity] = Term(operation, arguments, detail, is_vector)
        return self._made[identity]


def reachable(roots: Iterable[Term]) -> list[Term]:
    """The roots and all that they are made from, arguments first."""
    seen: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in seen:
            for argument in term.arguments:
                visit(argument)
            seen[term] = None

    for root in roots:
        visit(root)
    return list(seen)


def inputs_of(roots: Iterable[Term]) -> set[Hashable]:
    return {term.detail for term in reachable(roots) if term.operation == "input"}


# Operations that are linear in their vectors, once their scalars are fixed.
LINEAR: dict[str, Callable[..., jax.Array]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mul": lambda x, factor: x * jnp.asarray(factor, x.dtype),
    "div": lambda x, divisor: x / jnp.asarray(divisor, x.dtype),
    "select": jax.lax.select_n,
}


def evaluate_terms(
    roots: Sequence[Term],
    inputs: Mapping[Hashable, jax.Array],
    like: jax.Array,
    functions: Mapping[str, Callable[[jax.Array], jax.Array]],
) -> list[jax.Array]:
    """The roots' values, for vectors shaped like `like`. `functions` serve marked calls."""
    values: dict[Term, PyTree] = {}
    for term in reachable(roots):
        arguments = [values[argument] for argument in term.arguments]
        match term.operation:
            case "input":
                value = inputs[term.detail]
            case "literal":
                value = term.detail
            case "zero":
                value = jnp.zeros_like(like)
            case "bind":
                value = term.detail.primitive.bind(*arguments, **term.detail.params)
            case "item":
                value = arguments[0][term.detail]
            case "cast":
                value = jnp.asarray(arguments[0], term.detail)
            case "inner":
                value = jnp.sum(arguments[0] * arguments[1])
            case "marked":
                value = functions[term.detail](*arguments)
            case _:
                value = LINEAR[term.operation](*arguments)
        values[term] = value
    return [values[root] for root in roots]


@dataclasses.dataclass(frozen=True)
class Invariant:
    """An array that no rotation changes. If all its entries are equal, `entry` is their value."""

    term: Term
    entry: Term | None
    is_zero: bool = False


@dataclasses.dataclass(frozen=True)
class Piece:
    """The entries, in order, that belong to some of the leaves.

    They are those of the vector `term`, or their absolute values; or products whose sum over all
    leaves is the scalar `term`; or those products, summed over these leaves.
    """

    kind: Literal["vector", "absolute", "products", "sum"]
    term: Term
    leaves: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Unknown:
    cause: str


Behaviour: TypeAlias = Invariant | Piece | Unknown
_SAME_ENTRIES = {"copy", "copy_p", "stop_gradient", "real", "conj", "reshape", "squeeze"}
_SAME_ENTRIES |= {"broadcast_in_dim", "convert_element_type", "transpose", "expand_dims"}
_ENTRYWISE = {"add", "add_any", "sub", "neg", "mul", "div", "select_n", "sqrt", "square"}
_ENTRYWISE |= {"integer_pow"}


class Labeller:
    """For parameters whose leaves have these sizes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.terms, self._sizes = Terms(), sizes
        self.zero_vector = self.terms.make("zero", is_vector=True)

    def constant(self, value: object, dtype: DType) -> Invariant:
        array = np.asarray(value, dtype)
        term = self.terms.make("literal", detail=array, key=describe(array))
        return Invariant(term, None if array.ndim else term, not array.any())

    def whole(self, labels: Sequence[Behaviour]) -> Term | Unknown:
        """The vector whose pieces these are, if each leaf has one and all are computed alike."""
        pieces = [label for label in labels if not is_always_zero(label)]
        if not pieces:
            return self.zero_vector
        for label in pieces:
            if isinstance(label, Unknown):
                return label
        vectors = [p for p in labels if isinstance(p, Piece) and p.kind == "vector"]
        if not vectors:
            return Unknown("a value that does not rotate with the parameters")
        covered = sorted(itertools.chain(*(piece.leaves for piece in vectors)))
        if covered != list(range(len(self._sizes))) or len({p.term for p in vectors}) > 1:
            return Unknown("a different rule for each leaf")
        return vectors[0].term

    def run(
        self, jaxpr: core.Jaxpr, constants: list, inputs: Sequence[Behaviour]
    ) -> list[Behaviour]:
        labels: dict[core.Var, Behaviour] = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, constants, strict=True):
            labels[var] = self.constant(value, type_of(var).dtype)

        def read(atom: Atom) -> Behaviour:
            if isinstance(atom, core.Literal):
                return self.constant(atom.val, type_of(atom).dtype)
            return labels[atom]

        for eqn in jaxpr.eqns:
            outputs = self._equation(eqn, [read(atom) for atom in eqn.invars])
            labels.update(zip(eqn.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, eqn: core.JaxprEqn, inputs: list[Behaviour]) -> list[Behaviour]:
        name = eqn.primitive.name
        if name == "jit" and eqn.params["name"].startswith(PREFIX):
            return self._marked(eqn, inputs)
        if body := called_jaxpr(eqn):
            return self.run(*body, inputs)
        if name == "cond":
            branches = [self.run(*opened(b), inputs[1:]) for b in eqn.params["branches"]]
            cases = zip(eqn.outvars, *branches, strict=True)
            return [self._select(inputs[0], options, var) for var, *options in cases]
        if unknown := [label for label in inputs if isinstance(label, Unknown)]:
            return [unknown[0]] * len(eqn.outvars)
        if not any(isinstance(label, Piece) for label in inputs):
            return self._invariants(eqn, [x for x in inputs if isinstance(x, Invariant)])
        if name == "split" and isinstance(inputs[0], Piece):
            return self._split(eqn, inputs[0])
        label = self._with_pieces(eqn, inputs) if len(eqn.outvars) == 1 else None
        return [self._summed(label, eqn) if label else _refused(eqn, inputs)] * len(eqn.outvars)

    def _marked(self, eqn: core.JaxprEqn, inputs: list[Behaviour]) -> list[Behaviour]:
        """A function of one whole vector, to a scalar or to pieces like its argument's."""
        name = eqn.params["name"].removeprefix(PREFIX)
        if name.endswith("vector"):  # what it closes over comes first
            inputs = inputs[len(inputs) - len(eqn.outvars) :]
        vector = self.whole(inputs)
        order = [leaf for x in inputs if isinstance(x, Piece) for leaf in x.leaves]
        if order != sorted(order):
            vector = Unknown("the leaves in another order")
        if isinstance(vector, Unknown):
            return [vector] * len(eqn.outvars)
        if not name.endswith("vector"):
            scalar = self.terms.make("marked", vector, detail=name)
            term = self.terms.make("cast", scalar, detail=type_of(eqn.outvars[0]).dtype)
            return [Invariant(term, term)]
        term = self.terms.make("marked", vector, detail=name, is_vector=True)
        return [dataclasses.replace(x, term=term) if isinstance(x, Piece) else x for x in inputs]

    def _invariants(self, eqn: core.JaxprEqn, inputs: list[Invariant]) -> list[Behaviour]:
        def bound(arguments: list[Term]) -> Term:
            return self.terms.make("bind", *arguments, detail=eqn, key=describe_operation(eqn))

        name, term = eqn.primitive.name, bound([label.term for label in inputs])
        if eqn.primitive.multiple_results:
            items = [self.terms.make("item", term, detail=i) for i in range(len(eqn.outvars))]
            if name == "split":
                return [dataclasses.replace(inputs[0], term=item) for item in items]
            shapes = [type_of(var).shape for var in eqn.outvars]
            return [Invariant(t, None if s else t) for t, s in zip(items, shapes, strict=True)]
        result, zeros = type_of(eqn.outvars[0]), [label.is_zero for label in inputs]
        entries = [label.entry for label in inputs if label.entry]
        entry, is_zero = None, False
        if name in _SAME_ENTRIES:
            given, is_zero = type_of(eqn.invars[0]), zeros[0]
            if (given.shape, given.dtype) == (result.shape, result.dtype) and name != "transpose":
                return [inputs[0]]
            entry = inputs[0].entry
            if entry and given.dtype != result.dtype:
                entry = self.terms.make("cast", entry, detail=result.dtype)
        elif name in _ENTRYWISE:
            entry = bound(entries) if len(entries) == len(inputs) else None
            is_zero = any(zeros) if name == "mul" else all(zeros[name == "select_n" :])
            is_zero &= name not in ("div", "integer_pow")
        elif name == "concatenate":
            is_zero = all(zeros)
        return [Invariant(term, entry if result.shape else term, is_zero)]

    def _with_pieces(self, eqn: core.JaxprEqn, inputs: list[Behaviour]) -> Behaviour | None:
        name, first, result = eqn.primitive.name, inputs[0], type_of(eqn.outvars[0])
        if name == "select_n":
            return self._select(first, inputs[1:], eqn.outvars[0])
        if name == "concatenate":
            return self._joined(eqn, inputs)
        pieces = [label for label in inputs if isinstance(label, Piece)]
        given = [type_of(a) for a, x in zip(eqn.invars, inputs, strict=True) if x in pieces]
        if not jnp.issubdtype(result.dtype, jnp.floating):
            return None
        if result.dtype.itemsize < 4:
            return None  # rounding is entrywise, and in half precision it is not negligible
        if name == "reduce_sum" and pieces[0].kind in ("products", "sum") and result.size == 1:
            return dataclasses.replace(pieces[0], kind="sum")
        if name == "dot_general" and len(pieces) == 2 and _is_inner_product(eqn):
            product = self._product(*inputs)
            return product and dataclasses.replace(product, kind="sum")
        if any(kind.size != result.size for kind in given):
            return None
        if name in _SAME_ENTRIES:
            return first if _keeps_order(eqn) else None
        if len({kind.shape for kind in given}) > 1:
            return None
        return self._arithmetic(eqn, inputs, pieces[0])

    def _arithmetic(
        self, eqn: core.JaxprEqn, inputs: list[Behaviour], piece: Piece
    ) -> Behaviour | None:
        name = eqn.primitive.name
        if name == "dot_general" and not all(type_of(atom).shape for atom in eqn.invars):
            name = "mul"  # by a scalar, as in the derivative of an inner product
        if name == "integer_pow" and eqn.params["y"] == 1:
            return piece
        if name == "abs" and piece.kind == "vector":
            return dataclasses.replace(piece, kind="absolute")
        if name == "square" or (name == "integer_pow" and eqn.params["y"] == 2):
            return self._product(piece, piece)
        if name == "mul" and all(isinstance(label, Piece) for label in inputs):
            return self._product(*inputs)
        if piece.kind == "absolute":
            return None
        if name == "neg":
            return self._derived(piece, "neg")
        if name == "mul" or (name == "div" and inputs[0] is piece):
            other = inputs[1] if inputs[0] is piece else inputs[0]
            entry = other.entry if isinstance(other, Invariant) else None
            return None if entry is None else self._derived(piece, name, entry)
        if name in ("add", "add_any", "sub"):
            return self._sum_or_difference("sub" if name == "sub" else "add", *inputs)
        return None

    def _derived(self, piece: Piece, operation: str, *others: Term) -> Piece:
        term = self.terms.make(operation, piece.term, *others, is_vector=piece.term.is_vector)
        return dataclasses.replace(piece, term=term)

    def _product(self, a: Behaviour, b: Behaviour) -> Piece | None:
        if not (isinstance(a, Piece) and isinstance(b, Piece) and a.leaves == b.leaves):
            return None
        if a.kind == b.kind == "vector" or (a.kind == "absolute" and a == b):
            return Piece("products", self.terms.make("inner", a.term, b.term), a.leaves)
        return None

    def _sum_or_difference(self, operation: str, a: Behaviour, b: Behaviour) -> Behaviour | None:
        if is_always_zero(b):
            return a
        if is_always_zero(a) and isinstance(b, Piece):
            return b if operation == "add" else self._derived(b, "neg")
        if not (isinstance(a, Piece) and isinstance(b, Piece)):
            return None
        if (a.kind, a.leaves) == (b.kind, b.leaves):
            return self._derived(a, operation, b.term)
        apart = not set(a.leaves) & set(b.leaves)
        if operation == "add" and apart and a.term is b.term and self._is_sum(a) & self._is_sum(b):
            return Piece("sum", a.term, tuple(sorted(a.leaves + b.leaves)))
        return None

    def _is_sum(self, piece: Piece) -> bool:
        single = sum(self._sizes[leaf] for leaf in piece.leaves) == 1
        return piece.kind == "sum" or (piece.kind == "products" and single)

    def _summed(self, label: Behaviour, eqn: core.JaxprEqn) -> Behaviour:
        """A sum that has reached every leaf is an inner product, which no rotation changes."""
        if not (isinstance(label, Piece) and label.kind == "sum"):
            return label
        if len(label.leaves) < len(self._sizes):
            return label
        result = type_of(eqn.outvars[0])
        if result.shape:
            return Unknown("a sum that keeps its axes")
        term = self.terms.make("cast", label.term, detail=result.dtype)
        return Invariant(term, term)

    def _select(
        self, condition: Behaviour, cases: Sequence[Behaviour], result: core.Var
    ) -> Behaviour:
        if all(case == cases[0] for case in cases):
            return cases[0]
        if unknown := [label for label in (condition, *cases) if isinstance(label, Unknown)]:
            return unknown[0]
        if not (isinstance(condition, Invariant) and condition.entry):
            return Unknown("a choice made entry by entry")
        pieces = [case for case in cases if isinstance(case, Piece)]
        if not pieces:
            invariants = [case for case in cases if isinstance(case, Invariant)]
            term = self.terms.make("select", condition.entry, *(x.term for x in invariants))
            entry = None if type_of(result).shape else term
            return Invariant(term, entry, all(x.is_zero for x in invariants))
        alike = all((p.kind, p.leaves) == ("vector", pieces[0].leaves) for p in pieces)
        if not (alike and all(case in pieces or is_always_zero(case) for case in cases)):
            return Unknown("a choice between a vector and a constant")
        terms = [case.term if isinstance(case, Piece) else self.zero_vector for case in cases]
        term = self.terms.make("select", condition.entry, *terms, is_vector=True)
        return Piece("vector", term, pieces[0].leaves)

    def _joined(self, eqn: core.JaxprEqn, inputs: list[Behaviour]) -> Behaviour | None:
        pieces = [label for label in inputs if isinstance(label, Piece)]
        leaves = tuple(itertools.chain(*(piece.leaves for piece in pieces)))
        alike = len({(piece.kind, piece.term) for piece in pieces}) == 1
        once = len(pieces) == len(inputs) and len(set(leaves)) == len(leaves)
        if not (alike and once and eqn.params["dimension"] == 0):
            return None
        # Stacked sums add up as products do.
        kind = "products" if pieces[0].kind == "sum" else pieces[0].kind
        if kind == "products":
            leaves = tuple(sorted(leaves))
        return Piece(kind, pieces[0].term, leaves)

    def _split(self, eqn: core.JaxprEqn, piece: Piece) -> list[Behaviour]:
        parts: list[Behaviour] = []
        remaining = list(piece.leaves)
        for var in eqn.outvars:
            taken: list[int] = []
            while remaining and sum(self._sizes[leaf] for leaf in taken) < type_of(var).size:
                taken.append(remaining.pop(0))
            exact = sum(self._sizes[leaf] for leaf in taken) == type_of(var).size
            if not (exact and piece.kind == "vector" and eqn.params["axis"] == 0):
                return [Unknown("a part of a leaf")] * len(eqn.outvars)
            parts.append(dataclasses.replace(piece, leaves=tuple(taken)))
        return parts


def is_always_zero(label: Behaviour) -> bool:
    return isinstance(label, Invariant) and label.is_zero


def _keeps_order(eqn: core.JaxprEqn) -> bool:
    order = eqn.params.get("permutation") or eqn.params.get("dimensions")
    if eqn.primitive.name not in ("transpose", "reshape") or order is None:
        return True
    moved = [axis for axis in order if type_of(eqn.invars[0]).shape[axis] > 1]
    return moved == sorted(moved)


def _is_inner_product(eqn: core.JaxprEqn) -> bool:
    (left, right), _ = eqn.params["dimension_numbers"]
    same_shape = type_of(eqn.invars[0]).shape == type_of(eqn.invars[1]).shape
    aligned = tuple(left) == tuple(right) and (same_shape or len(left) == 1)
    return aligned and type_of(eqn.outvars[0]).size == 1


def _refused(eqn: core.JaxprEqn, inputs: list[Behaviour]) -> Unknown:
    if any(isinstance(label, Piece) and label.kind == "sum" for label in inputs):
        return Unknown("a norm of each leaf alone")
    return Unknown(f"`{eqn.primitive.name}` on the entries of a vector")
