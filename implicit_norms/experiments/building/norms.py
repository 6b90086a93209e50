"""The norms and potentials that a config can name."""

import abc
import math
import re
from typing import Annotated

from pydantic import PlainValidator

from implicit_norms.experiments.schema.errors import not_a_choice
from implicit_norms.experiments.schema.keys import Keys, Tunable
from implicit_norms.experiments.schema.values import AboveOne, Positive
from implicit_norms.geometry import potentials
from implicit_norms.geometry.lp import lp_norm, schatten_norm
from implicit_norms.geometry.norm import Norm
from implicit_norms.geometry.potentials import Potential

_ALIASES = {
    "nuclear": "schatten1",
    "frobenius": "schatten2",
    "spectral": "schatteninf",
    "max_entry": "linf",
}
USUAL_NORMS = ("l1", "l1.5", "l2", "l3", "linf", *_ALIASES, "schatten3")
_NAME = re.compile(r"(l|schatten)(inf|[1-9][0-9]{0,5}(?:\.[0-9]+)?)")


def named_norm(name: str) -> Norm | None:
    """Returns the norm called `l<p>`, `schatten<p>` or by a usual name, if it is one."""
    if not (found := _NAME.fullmatch(_ALIASES.get(name, name))):
        return None
    p = math.inf if found[2] == "inf" else float(found[2])
    return lp_norm(p) if found[1] == "l" else schatten_norm(p)


def _check_name(value: object) -> str:
    if not isinstance(value, str) or named_norm(value) is None:
        raise ValueError(not_a_choice(value, USUAL_NORMS))
    return value


NormName = Annotated[str, PlainValidator(_check_name)]


class PotentialKeys(Keys):
    """The keys that a potential adds to its optimizer's table."""

    @abc.abstractmethod
    def psi(self) -> Potential:
        """Returns the potential, for one grid point."""


class _Power(PotentialKeys):
    p: AboveOne

    def psi(self) -> Potential:
        return potentials.power(self.p)


class _Hyperbolic(PotentialKeys):
    beta: Tunable[Positive]

    def psi(self) -> Potential:
        return potentials.hyperbolic(self.beta)


class _Entropy(PotentialKeys):
    def psi(self) -> Potential:
        return potentials.entropy()


class InitialScale(PotentialKeys):
    """What gradient flow on w = u² - v² follows from u = v = `initial_scale`."""

    initial_scale: Tunable[Positive]

    def psi(self) -> Potential:
        return potentials.hyperbolic(2 * self.initial_scale**2)


POTENTIALS: dict[str, type[PotentialKeys]] = {
    "power": _Power,
    "hyperbolic": _Hyperbolic,
    "entropy": _Entropy,
    "diagonal_network": InitialScale,
}
