"""Synthetic problems from Vaswani et al. (2020) and Amari et al. (2021).

Each generator maps a PRNG key to a `LinearProblem`, so it can be the problem of a sweep. `n`,
`validation`, `unlabeled` and `test` count the rows of each split, and `d` the features; the other
numbers may be traced. Test targets have no label noise. Regression problems carry `.teacher`,
`.covariance` and `.noise_variance`, which is what `implicit_norms.theory` takes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from implicit_norms.core.arrays import as_float, precise
from implicit_norms.core.checks import namespace, require, require_choice, require_count
from implicit_norms.core.types import PyTree, ScalarLike
from implicit_norms.geometry.low_rank import LowRank
from implicit_norms.problems.linear import LinearProblem

__all__ = [
    "aligned",
    "eigenvalues",
    "ill_conditioned",
    "relative_margin",
    "rkhs",
    "separable_mixture",
]


class _Sizes(NamedTuple):
    """The number of rows in each split. All are drawn as one matrix, and cut in this order."""

    n: int
    validation: int
    unlabeled: int
    test: int

    @property
    def total(self) -> int:
        pairs = self._asdict().items()
        return sum(require_count(size, name, int(name == "n")) for name, size in pairs)

    def problem(
        self, X: Array, y: Array, clean: Array, loss: str, **known: PyTree
    ) -> LinearProblem:
        """`clean` is y without noise, for the test split. `known` describes the population."""
        first = self.n + self.validation
        second = first + self.unlabeled
        return LinearProblem(
            X[: self.n],
            y[: self.n],
            loss,
            validation=(X[self.n : first], y[self.n : first]) if self.validation else None,
            test=(X[second:], clean[second:]) if self.test else None,
            unlabeled=X[first:second] if self.unlabeled else None,
            **known,
        )


def _at_least(value: ScalarLike, least: float, name: str) -> Array:
    """A checked number, which under a trace is NaN if it is bad."""
    value = as_float(value, name)
    if value.ndim:
        raise ValueError(f"{name} must be a scalar, not of shape {value.shape}.")
    values = namespace(value).asarray(value)
    ok = (values >= least) & (abs(values) < float("inf"))
    require(ok, f"{name} must be finite" + (f" and at least {least}." if least > -jnp.inf else "."))
    return jnp.where(ok, value, jnp.nan)


def _regression(
    key: Array,
    sizes: _Sizes,
    X: Array,
    teacher: Array,
    variances: Array,
    noise: ScalarLike,
    *,
    loss: str = "squared",
    residual: tuple[ScalarLike, ScalarLike] = (0.0, 0.0),
) -> LinearProblem:
    """Targets X teacher + a residual + noise. `residual` holds its values and its variance.

    Under any other loss than the squared, the labels are the signs of those targets.
    """
    noise = _at_least(noise, 0, "noise")
    clean = X @ teacher + residual[0]
    y = clean + noise * jax.random.normal(key, clean.shape)
    if loss != "squared":
        # Unlike sign(), this gives no zeros; unlike a comparison alone, it keeps NaN.
        y, clean = (jnp.where(f == 0, 1, jnp.sign(f)) for f in (y, clean))
        return sizes.problem(X, y, clean, loss, covariance=variances)
    known = {"teacher": teacher, "covariance": variances, "noise_variance": noise**2 + residual[1]}
    return sizes.problem(X, y, clean, loss, **known)


def eigenvalues(d: int, spectrum: str = "two_point", condition_number: ScalarLike = 20.0) -> Array:
    """Makes the spectrum of a covariance with a given condition number.

    "two_point" has half of them at each end. "power_law" is j ** -a for j = 1, ..., d, with
    a = log(condition_number) / log(d).

    Returns:
        d decreasing eigenvalues with mean 1, shape (d,). The first is `condition_number` times the
        last.

    >>> from implicit_norms.problems import synthetic
    >>> synthetic.eigenvalues(4, "two_point", 3.0).round(4).tolist()
    [1.5, 1.5, 0.5, 0.5]
    """
    require_choice(spectrum, ("two_point", "power_law"), "spectrum")
    index = jnp.arange(require_count(d, "d", 2), dtype=float)
    depth = jnp.floor(2 * index / d) if spectrum == "two_point" else jnp.log1p(index) / jnp.log(d)
    values = _at_least(condition_number, 1, "condition_number") ** -depth
    return values / jnp.mean(values)


@precise
def ill_conditioned(
    key: Array,
    *,
    n: int = 100,
    d: int = 800,
    spread: ScalarLike = 10.0,
    noise: ScalarLike = 0.0,
    loss: str = "squared",
    population_key: Array | None = None,
    validation: int = 0,
    unlabeled: int = 0,
    test: int = 400,
) -> LinearProblem:
    """Draws Gaussian rows with Σ = I + diag(δ²), and random true weights (a teacher) of length 1.

    δ has standard deviation `spread`, and the label noise `noise`. Under a classification `loss`
    the labels are the signs of the targets. `population_key` draws Σ and the teacher, so that
    they can stay the same from one `key` to the next.

    Returns:
        A `LinearProblem` with X of shape (n, d).

    Reference: Vaswani et al. (2020), Appendix E.2.1.

    >>> import jax
    >>> from implicit_norms.problems import synthetic
    >>> synthetic.ill_conditioned(jax.random.key(0), n=5, d=8).X.shape
    (5, 8)
    """
    sizes, d = _Sizes(n, validation, unlabeled, test), require_count(d, "d", 1)
    own_key, input_key, noise_key = jax.random.split(key, 3)
    delta, teacher = jax.random.normal(
        own_key if population_key is None else population_key, (2, d)
    )
    variances = 1 + (_at_least(spread, 0, "spread") * delta) ** 2
    X = jax.random.normal(input_key, (sizes.total, d)) * jnp.sqrt(variances)[None, :]
    teacher /= jnp.linalg.norm(teacher)
    return _regression(noise_key, sizes, X, teacher, variances, noise, loss=loss)


@precise
def aligned(
    key: Array,
    *,
    n: int = 300,
    d: int = 600,
    spectrum: str = "two_point",
    condition_number: ScalarLike = 20.0,
    alignment: ScalarLike = 0.0,
    noise: ScalarLike = 0.0,
    misspecification: ScalarLike = 0.0,
    validation: int = 0,
    unlabeled: int = 0,
    test: int = 400,
) -> LinearProblem:
    """Draws Gaussian rows with Σ from `eigenvalues`, and true weights from the prior Σʳ/d.

    r = `alignment` is 0 for an isotropic prior, positive for an aligned (easy) one, and -1 for the
    misaligned one that suits natural gradient. The label noise has standard deviation `noise`.

    `misspecification` is the variance of a further term in the targets, proportional to
    |x|² - tr Σ, that no linear model fits. It is included in `.noise_variance`.

    Returns:
        A `LinearProblem` with X of shape (n, d), under the squared loss.

    Reference: Amari et al. (2021), slide "Bias Term: Well-specified Case".

    >>> import jax
    >>> from implicit_norms.problems import synthetic
    >>> float(synthetic.aligned(jax.random.key(0), n=5, d=8, noise=0.5).noise_variance)
    0.25
    """
    sizes = _Sizes(n, validation, unlabeled, test)
    variances = eigenvalues(d, spectrum, condition_number)
    teacher_key, input_key, noise_key = jax.random.split(key, 3)
    prior = variances ** _at_least(alignment, -jnp.inf, "alignment") / d
    teacher = jnp.sqrt(prior) * jax.random.normal(teacher_key, (d,))
    X = jax.random.normal(input_key, (sizes.total, d)) * jnp.sqrt(variances)[None, :]
    power = _at_least(misspecification, 0, "misspecification")
    quadratic = (jnp.sum(X**2, axis=1) - jnp.sum(variances)) / jnp.sqrt(2 * jnp.sum(variances**2))
    residual = jnp.sqrt(power) * quadratic, power
    return _regression(noise_key, sizes, X, teacher, variances, noise, residual=residual)


@precise
def rkhs(
    key: Array,
    *,
    n: int = 1024,
    d: int = 512,
    smoothness: ScalarLike = 0.5,
    capacity: ScalarLike = 2.0,
    noise: ScalarLike = 0.5,
    validation: int = 0,
    unlabeled: int = 0,
    test: int = 400,
) -> LinearProblem:
    """Kernel regression on [0, 1] with eigenvalues λⱼ = j ** -capacity, for j = 1, ..., d.

    The features are sqrt(λⱼ) Φⱼ(x), with Φⱼ = sqrt(2) cos(πjx) and x uniform, so Σ = diag(λ). The
    target is the sum of λⱼ ** smoothness Φⱼ / sqrt(j), and the label noise has standard
    deviation `noise`. PGD with P = (Σ + α)⁻¹ is the damped update of `theory.rkhs_schedule`.

    Returns:
        A `LinearProblem` with X of shape (n, d), under the squared loss.

    Reference: Amari et al. (2021), slide "RKHS Regression: Fast Decay of Population Risk".

    >>> import jax
    >>> from implicit_norms.problems import synthetic
    >>> synthetic.rkhs(jax.random.key(0), n=5, d=2).covariance.values.tolist()
    [1.0, 0.25]
    """
    sizes = _Sizes(n, validation, unlabeled, test)
    j = jnp.arange(1, require_count(d, "d", 1) + 1, dtype=float)
    variances = j ** -_at_least(capacity, 0, "capacity")
    input_key, noise_key = jax.random.split(key)
    x = jax.random.uniform(input_key, (sizes.total,))
    X = jnp.cos(jnp.pi * jnp.outer(x, j)) * jnp.sqrt(2 * variances)[None, :]
    teacher = variances ** (_at_least(smoothness, 0, "smoothness") - 0.5) / jnp.sqrt(j)
    return _regression(noise_key, sizes, X, teacher, variances, noise)


@precise
def separable_mixture(
    key: Array,
    *,
    n: int = 500,
    d: int = 100,
    separation: ScalarLike = 2.0,
    gap: ScalarLike = 0.1,
    loss: str = "exponential",
    validation: int = 0,
    unlabeled: int = 0,
    test: int = 400,
) -> LinearProblem:
    """Two equally likely classes N(±separation u, I), for a random unit vector u.

    A row with y x'u below `gap` is reflected about that value. So `.teacher`, which is u,
    separates every split with at least that margin.

    Returns:
        A `LinearProblem` with X of shape (n, d), and labels of -1 and +1.

    >>> import jax
    >>> from implicit_norms.problems import synthetic
    >>> problem = synthetic.separable_mixture(jax.random.key(0), n=50, d=3, gap=0.5)
    >>> bool((problem.y * (problem.X @ problem.teacher)).min() >= 0.5)
    True
    """
    sizes, d = _Sizes(n, validation, unlabeled, test), require_count(d, "d", 1)
    separation, gap = _at_least(separation, 0, "separation"), _at_least(gap, 0, "gap")
    direction_key, input_key, label_key = jax.random.split(key, 3)
    u = jax.random.normal(direction_key, (d,))
    u /= jnp.linalg.norm(u)
    Z = jax.random.normal(input_key, (sizes.total, d))
    along = Z @ u
    Z += jnp.outer(gap + jnp.abs(along + separation - gap) - along, u)
    y = jax.random.rademacher(label_key, (sizes.total,), Z.dtype)
    # E (gap + |t|)² for t ~ N(shift, 1) is the second moment along u.
    shift = separation - gap
    folded = shift * jax.scipy.special.erf(shift / 2**0.5) + 2 * jax.scipy.stats.norm.pdf(shift)
    covariance = LowRank(u[:, None], gap**2 + 2 * gap * folded + shift**2)
    return sizes.problem(y[:, None] * Z, y, y, loss, teacher=u, covariance=covariance)


@precise
def relative_margin(
    key: Array,
    *,
    n: int = 100,
    loss: str = "exponential",
    validation: int = 0,
    unlabeled: int = 0,
    test: int = 1900,
) -> LinearProblem:
    """Two long, thin Gaussians in the plane, on which the ℓ2 margin points the wrong way.

    x given y is N(yμ, C), with μ = -(7.6, 5.2) and C = [[4.25, 4.225], [4.225, 4.25]]. `.teacher`
    is the Bayes direction C⁻¹μ, and `.covariance` is C + μμ'.

    Returns:
        A `LinearProblem` with X of shape (n, 2), and labels of -1 and +1.

    Reference: Vaswani et al. (2020), Appendix F.3.

    >>> import jax
    >>> from implicit_norms.problems import synthetic
    >>> synthetic.relative_margin(jax.random.key(0)).X.shape
    (100, 2)
    """
    sizes = _Sizes(n, validation, unlabeled, test)
    input_key, label_key = jax.random.split(key)
    mean, within = -0.4 * jnp.array([19.0, 13.0]), jnp.array([[17.0, 16.9], [16.9, 17.0]]) / 4
    y = jax.random.rademacher(label_key, (sizes.total,), mean.dtype)
    X = jax.random.multivariate_normal(input_key, jnp.outer(y, mean), within)
    teacher, covariance = jnp.linalg.solve(within, mean), within + jnp.outer(mean, mean)
    return sizes.problem(X, y, y, loss, teacher=teacher, covariance=covariance)
