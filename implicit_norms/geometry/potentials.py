"""Potentials for `mirror_descent`: sums ψ(w) = Σ ψ(wᵢ) of a convex function of each entry.

On the squared loss, mirror descent from w0 ends at the interpolant that is nearest w0 in the
Bregman divergence ψ(w) - ψ(w0) - <∇ψ(w0), w - w0>, which `min_norm_solution` computes.
"""

import abc
import math
from typing import cast

import jax.numpy as jnp
from jax import Array

from implicit_norms.core.arrays import as_float, safe_power
from implicit_norms.core.checks import namespace, require
from implicit_norms.core.pytrees import Node
from implicit_norms.core.types import Params, ScalarLike
from implicit_norms.geometry.lp import (
    as_exponent,
    between_ends,
    conjugate_exponent,
    is_traced_exponent,
    signed_power,
)

__all__ = ["entropy", "hyperbolic", "power"]


class Potential(Node, abc.ABC):
    """What the functions of `inorm.potentials` return: a convex function ψ of each entry.

    Pass it to `mirror_descent`, or as `norm=` to `min_norm_solution`.
    """

    @abc.abstractmethod
    def to_dual(self, w: Array) -> Array:
        """Returns z = ∇ψ(w), shaped like w."""

    @abc.abstractmethod
    def to_primal(self, z: Array) -> Array:
        """Returns the w with ∇ψ(w) = z, shaped like z."""

    @abc.abstractmethod
    def conjugate(self, z: Array) -> Array:
        """Returns the convex conjugate ψ*(z) of each entry, up to a constant.

        Its derivative is `to_primal`.
        """

    def check_start(self, leaf: Params) -> None:
        """Raise if a starting point lies outside the potential's domain."""


class Power(Potential):
    """ψ(w) = |w|^p / p, from `power`."""

    _static = ("p",)

    def __init__(self, p: float) -> None:
        self.p = as_exponent(p)
        if self.p in (1, math.inf):
            raise ValueError(
                f"The power potential needs 1 < p < inf, not {p}. For that norm, use "
                "steepest_descent with inorm.lp_norm(p)."
            )

    def __repr__(self) -> str:
        return f"power({self.p:g})"

    def to_dual(self, w: Array) -> Array:
        return signed_power(w, self.p - 1)

    def to_primal(self, z: Array) -> Array:
        return signed_power(z, 1 / (self.p - 1))

    def conjugate(self, z: Array) -> Array:
        q = conjugate_exponent(self.p)
        return safe_power(jnp.abs(z), q) / q


class TracedPower(Potential):
    """`Power` for a traced p, in which it has derivatives."""

    def __init__(self, p: ScalarLike) -> None:
        self.p = between_ends(p)

    def to_dual(self, w: Array) -> Array:
        return signed_power(w, self.p.astype(w.dtype) - 1)

    def to_primal(self, z: Array) -> Array:
        return signed_power(z, 1 / (self.p.astype(z.dtype) - 1))

    def conjugate(self, z: Array) -> Array:
        return z * self.to_primal(z) * (1 - 1 / self.p.astype(z.dtype))


class Hyperbolic(Potential):
    """ψ(w) = w asinh(w/β) - sqrt(w² + β²), from `hyperbolic`. A bad traced β gives NaN."""

    def __init__(self, beta: ScalarLike) -> None:
        beta = as_float(beta, "beta")
        value = namespace(beta).asarray(beta)
        if beta.ndim:
            raise ValueError(f"beta must be a scalar, not of shape {beta.shape}.")
        require((value > 0) & (value < math.inf), "beta must be positive and finite.")
        self.beta = beta

    def _scale(self, like: Array) -> Array:
        return jnp.where(self.beta > 0, self.beta, jnp.nan).astype(like.dtype)

    def to_dual(self, w: Array) -> Array:
        return jnp.arcsinh(w / self._scale(w))

    def to_primal(self, z: Array) -> Array:
        return self._scale(z) * jnp.sinh(z)

    def conjugate(self, z: Array) -> Array:
        return 2 * self._scale(z) * jnp.sinh(z / 2) ** 2  # β cosh z, less the β that would cancel


class Entropy(Potential):
    """ψ(w) = w log w - w, from `entropy`."""

    def to_dual(self, w: Array) -> Array:
        return jnp.log(w)

    def to_primal(self, z: Array) -> Array:
        return jnp.exp(z)

    def conjugate(self, z: Array) -> Array:
        return jnp.exp(z)

    def check_start(self, leaf: Params) -> None:
        require(
            namespace(leaf).asarray(leaf) > 0,
            "The entropy potential needs a start that is positive in every entry, since a zero "
            "never moves. Pass one, as in w0=jnp.full(d, 0.1).",
        )


def power(p: ScalarLike) -> Potential:
    """The potential that leads mirror descent from 0 to the least ℓp norm, for 1 < p < inf.

    It is ψ(w) = |w|^p / p. With p = 2, mirror descent is gradient descent. p may be traced, and
    so learned by its gradient; one outside the range then gives NaN.

    Returns:
        A `Potential`, for `mirror_descent` or `min_norm_solution`.

    Reference: Gunasekar et al. (2018), Characterizing Implicit Bias in Terms of Optimization
    Geometry.

    >>> import implicit_norms as inorm
    >>> cubic = inorm.potentials.power(3)
    >>> inorm.min_norm_solution([[1.0, 4.0]], [9.0], norm=cubic).round(3).tolist()
    [1.0, 2.0]
    """
    return TracedPower(p) if is_traced_exponent(p) else Power(cast(float, p))


def hyperbolic(beta: ScalarLike) -> Potential:
    """A potential that leads to the least ℓ2 norm for a large β, and the least ℓ1 for a small one.

    It is ψ(w) = w asinh(w/β) - sqrt(w² + β²).

    Gradient flow on w = u² - v² from u = v = α follows it, with β = 2α².

    Returns:
        A `Potential`, for `mirror_descent` or `min_norm_solution`.

    Reference: Woodworth et al. (2020), Kernel and Rich Regimes in Overparametrized Models.

    >>> import implicit_norms as inorm
    >>> sparse = inorm.potentials.hyperbolic(1e-8)
    >>> inorm.min_norm_solution([[1.0, 2.0]], [4.0], norm=sparse).round(2).tolist()
    [0.0, 2.0]
    """
    return Hyperbolic(beta)


def entropy() -> Potential:
    """The potential whose mirror descent is the multiplicative update, on positive weights.

    It is ψ(w) = w log w - w.

    Returns:
        A `Potential`, for `mirror_descent` or `min_norm_solution`.

    Reference: Kivinen and Warmuth (1997), Exponentiated Gradient versus Gradient Descent for Linear
    Predictors.

    >>> import implicit_norms as inorm
    >>> entropy = inorm.potentials.entropy()
    >>> w = inorm.min_norm_solution([[1.0, 1.0]], [8.0], norm=entropy, w0=[1.0, 3.0])
    >>> [round(entry, 3) for entry in w.tolist()]
    [2.0, 6.0]
    """
    return Entropy()
