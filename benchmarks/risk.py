"""The time and peak memory of an exact risk curve where a d x d matrix would take 40 GB."""

import jax
import jax.numpy as jnp
from timing import peak_gigabytes, timed

import implicit_norms as inorm

ROWS, FEATURES, TIMES = 200, 100_000, 1000


def main() -> None:
    covariance = 1 / jnp.arange(1, FEATURES + 1)
    X = jax.random.normal(jax.random.key(0), (ROWS, FEATURES)) * covariance**0.5
    known = {"covariance": covariance, "prior": 1 / FEATURES, "noise_variance": 1.0}
    times = jnp.geomspace(1e-2, 1e4, TIMES)

    def curve() -> jax.Array:
        return inorm.theory.excess_risk(X, covariance**-0.5, time=times, **known).total

    first, risk = timed(curve, 0)
    assert jnp.all(jnp.isfinite(risk))
    print("| First call | Warm | Peak memory |\n|---|---|---|")
    print(f"| {first:.1f} s | {timed(curve, 3)[0]:.1f} s | {peak_gigabytes():.2f} GB |")


if __name__ == "__main__":
    main()
