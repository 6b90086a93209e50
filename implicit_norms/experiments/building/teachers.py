"""The teachers that a config can put in place of its source's targets."""

import abc

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.types import Key, Params
from implicit_norms.experiments.building.kernel_fisher import KernelFisher
from implicit_norms.experiments.building.networks import Architecture, build_network, build_resnet20
from implicit_norms.experiments.schema.keys import (
    Keys,
    Tunable,
)
from implicit_norms.experiments.schema.values import (
    Boolean,
    Count,
    Listed,
    NonNegative,
    Number,
    Positive,
    Whole,
)
from implicit_norms.problems import teachers
from implicit_norms.problems.model import ModelProblem


class TeacherKeys(Keys):
    """The keys that a teacher adds to [data]."""

    noise: Tunable[NonNegative] = 0.0

    @abc.abstractmethod
    def outputs(
        self, key: Key, student: Architecture, start: Params, inputs: jax.Array, y: jax.Array
    ) -> jax.Array:
        """Returns the new targets of `inputs`, whose own are `y`. The student starts at `start`."""


class _AlongFisher(TeacherKeys):
    alignment: Tunable[Number]
    teacher_distance: Positive = 1.0
    teacher_damping: Positive | None = None

    def outputs(
        self, key: Key, student: Architecture, start: Params, inputs: jax.Array, y: jax.Array
    ) -> jax.Array:
        inputs, apply = student.shaped(inputs), build_network(student).apply
        if self.teacher_damping is not None:
            fisher = KernelFisher(student, inputs, self.teacher_damping, -self.alignment / 2)
            step = fisher.apply(fisher.factorise(start), optax.tree.random_like(key, start))
            change = jax.jvp(lambda params: apply(params, inputs), (start,), (step,))[1]
            scale = self.teacher_distance / jnp.sqrt(jnp.mean(change**2))
            return apply(optax.tree.add_scale(start, scale, step), inputs).ravel()
        teacher = teachers.along_fisher(
            key, apply, start, inputs, alignment=self.alignment, distance=self.teacher_distance
        )
        return teacher(inputs).ravel()


class _Trained(TeacherKeys):
    teacher_steps: Tunable[Whole]
    teacher_learning_rate: Positive = 0.01
    teacher_hidden: Listed[Count] | None = None
    teacher_channels: Listed[Count] | None = None
    teacher_resnet: Boolean = False
    teacher_batch_size: Count | None = None
    teacher_standardize: Boolean = False

    def outputs(
        self, key: Key, student: Architecture, start: Params, inputs: jax.Array, y: jax.Array
    ) -> jax.Array:
        if self.teacher_resnet:
            own = build_resnet20()
        else:
            layers = {"hidden": self.teacher_hidden, "channels": self.teacher_channels}
            network = student.at(
                **{n: widths for n, widths in layers.items() if widths is not None}
            )
            own, inputs = build_network(network), network.shaped(inputs)
        task = ModelProblem(own.apply, own.init(key, inputs.shape)[1], inputs, y)
        teacher = teachers.trained(
            task,
            optax.adam(self.teacher_learning_rate),
            self.teacher_steps,
            batch_size=self.teacher_batch_size,
            key=key,
        )
        outputs = teacher(inputs).ravel()
        return (outputs - outputs.mean()) / outputs.std() if self.teacher_standardize else outputs


TEACHERS: dict[str, type[TeacherKeys]] = {"fisher": _AlongFisher, "trained": _Trained}
