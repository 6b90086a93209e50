"""The schedules that a config can name. Each is a factor on the optimizer's `learning_rate`.

As a factor, a schedule leaves `learning_rate` free to be a grid axis. The names of these classes
are part of a stored run's identity (see `output`), so they must stay as they are.
"""

from typing import Self

import jax
import jax.numpy as jnp
import optax

from implicit_norms.experiments.schema.keys import (
    Count,
    Keys,
    Positive,
    Several,
    Share,
    Text,
    Whole,
    fail,
    read_selector,
)


class Schedule(Keys):
    """A linear warm-up from 0 to 1, and then a constant 1.

    Keys:
        kind: one of those below.
        warmup_steps: the length of the warm-up.
        steps: where the factor stops changing. If left out, it is `training.steps`.
    """

    kind: Text
    warmup_steps: Whole = 0
    # By default training.steps, which `lasting` fills in.
    steps: Count = 0

    def _decay(self, steps: int) -> optax.Schedule:
        """The factor after the warm-up, as a function of the steps since its end."""
        return optax.constant_schedule(1.0)

    def lasting(self, steps: int, key: str) -> Self:
        """Returns the schedule with its length filled in, and checked, for a run of `steps`."""
        schedule = self.at(steps=self.steps or steps)
        if self.warmup_steps >= schedule.steps:
            fail(f"{key}.warmup_steps", f"must be below the schedule's {schedule.steps} steps")
        return schedule

    def factor(self) -> optax.Schedule:
        """Returns the whole factor, as a function of the step."""
        decay = self._decay(self.steps - self.warmup_steps)
        if not self.warmup_steps:
            return decay
        warmup = optax.linear_schedule(0.0, 1.0, self.warmup_steps)
        return optax.join_schedules([warmup, decay], [self.warmup_steps])


class _Linear(Schedule):
    """Falls in a straight line to `final`.

    Keys:
        final: the last factor.
    """

    final: Share = 0.0

    def _decay(self, steps: int) -> optax.Schedule:
        return optax.linear_schedule(1.0, self.final, steps)


class _Cosine(_Linear):
    """Falls along a cosine to `final`."""

    def _decay(self, steps: int) -> optax.Schedule:
        return optax.cosine_decay_schedule(1.0, steps, self.final)


class _Exponential(Schedule):
    """Goes geometrically to `final`.

    Keys:
        final: the last factor.
    """

    final: Positive

    def _decay(self, steps: int) -> optax.Schedule:
        return optax.exponential_decay(1.0, steps, self.final, end_value=self.final)


class _InverseSqrt(Schedule):
    """sqrt(w / (w + t)), t steps after a warm-up of w steps, with w at least 1."""

    def _decay(self, steps: int) -> optax.Schedule:
        scale = max(self.warmup_steps, 1)
        return lambda count: jax.lax.rsqrt(1 + jnp.clip(count, 0, steps) / scale)


class _Piecewise(Schedule):
    """Multiplies by `scale` at each of `boundaries`, which count from step 0, warm-up included.

    Keys:
        boundaries, scale: the steps at which the factor changes, and by how much.
    """

    boundaries: Several[Count]
    scale: Positive = 0.1

    def lasting(self, steps: int, key: str) -> Self:
        schedule = super().lasting(steps, key)
        if not self.warmup_steps <= min(self.boundaries) <= max(self.boundaries) < schedule.steps:
            fail(f"{key}.boundaries", f"must lie after the warm-up and below {schedule.steps}")
        return schedule

    def _decay(self, steps: int) -> optax.Schedule:
        scales = {step - self.warmup_steps: self.scale for step in self.boundaries}
        return optax.piecewise_constant_schedule(1.0, scales)


SCHEDULES: dict[str, type[Schedule]] = {
    "constant": Schedule,
    "linear": _Linear,
    "cosine": _Cosine,
    "exponential": _Exponential,
    "inverse_sqrt": _InverseSqrt,
    "piecewise": _Piecewise,
}


def read_schedule(given: object, key: str, steps: int) -> Schedule:
    """Returns the checked schedule of a table, or of a bare name."""
    table = given if isinstance(given, dict) else {"kind": given}
    kind = read_selector(table, key, "kind", SCHEDULES, Schedule.model_fields)
    return SCHEDULES[kind].read(table, key).lasting(steps, key)
