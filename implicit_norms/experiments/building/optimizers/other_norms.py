"""The optimizers that choose a norm which is not quadratic."""

from typing import Annotated

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.types import Params, Updates
from implicit_norms.experiments.building.norms import (
    POTENTIALS,
    InitialScale,
    NormName,
    PotentialKeys,
)
from implicit_norms.experiments.building.optimizers.base import Parts, Rated, own_norm
from implicit_norms.experiments.schema.errors import fail
from implicit_norms.experiments.schema.keys import Tunable
from implicit_norms.experiments.schema.values import BelowOne, Boolean, choice
from implicit_norms.transforms.mirror import mirror_descent
from implicit_norms.transforms.preconditioned import steepest_descent

PotentialName = Annotated[str, choice(POTENTIALS)]
_Factors = tuple[tuple[jax.Array, jax.Array], optax.OptState]


class SteepestDescent(Rated):
    norm: NormName
    momentum: Tunable[BelowOne | None] = None

    def build(self, parts: Parts) -> optax.GradientTransformation:
        return steepest_descent(self.rate, own_norm(self), momentum=self.momentum)


class MirrorDescent(Rated):
    potential: PotentialName
    normalize: Boolean = False

    def build(self, parts: Parts) -> optax.GradientTransformation:
        assert isinstance(self, PotentialKeys)
        return mirror_descent(self.rate, self.psi(), normalize=self.normalize)


class DiagonalNetwork(InitialScale, Rated):
    """GD on u and v, which are its state. The weights move as u² - v² does."""

    needs_linear_problem = True

    def check(self, key: str) -> None:
        if self.project:
            fail(f"{key}.project", "cannot reach the factors of a diagonal network; remove it")

    def build(self, parts: Parts) -> optax.GradientTransformation:
        descent = optax.sgd(self.rate)

        def init(w: jax.Array) -> _Factors:
            factors = (jnp.full_like(w, self.initial_scale),) * 2
            return factors, descent.init(factors)

        def update(g: Updates, state: _Factors, params: Params = None) -> tuple[Updates, _Factors]:
            (u, v), inner = state
            (du, dv), inner = descent.update((2 * u * g, -2 * v * g), inner)
            return du * (2 * u + du) - dv * (2 * v + dv), ((u + du, v + dv), inner)

        return optax.GradientTransformation(init, update)
