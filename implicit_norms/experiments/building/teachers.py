"""The teachers of [data]: networks whose outputs replace a source's targets.

A teacher is a second class, mixed into the source's table, whose inputs it keeps. As in `sampling`,
do not change how a key is used: stored runs would no longer match new ones.
"""

import abc

import jax
import jax.numpy as jnp
import optax

from implicit_norms.core.types import Key, Params
from implicit_norms.experiments.building.networks import (
    Architecture,
    KernelFisher,
    build_network,
    build_resnet20,
)
from implicit_norms.experiments.schema.keys import (
    Boolean,
    Count,
    Keys,
    Listed,
    NonNegative,
    Number,
    Positive,
    Tunable,
    Whole,
)
from implicit_norms.problems import teachers
from implicit_norms.problems.model import ModelProblem


class TeacherKeys(Keys):
    """The keys that a teacher adds to [data].

    Keys:
        noise: the standard deviation that is added to the targets.
    """

    noise: Tunable[NonNegative] = 0.0

    @abc.abstractmethod
    def outputs(
        self, key: Key, student: Architecture, start: Params, inputs: jax.Array, y: jax.Array
    ) -> jax.Array:
        """Returns the new targets of `inputs`, whose own are `y`. The student starts at `start`."""


class _AlongFisher(TeacherKeys):
    """The student itself, moved from its start in a direction weighted by its Fisher matrix.

    Keys:
        alignment, teacher_distance: as in `teachers.along_fisher`, on the inputs of all splits.
        teacher_damping: for a large network without convolutions: draws the teacher from (F +
            damping) ** alignment, which needs no stored Jacobian.
    """

    alignment: Tunable[Number]
    teacher_distance: Positive = 1.0
    teacher_damping: Positive | None = None

    def outputs(
        self, key: Key, student: Architecture, start: Params, inputs: jax.Array, y: jax.Array
    ) -> jax.Array:
        """With `teacher_damping`, the direction comes from `KernelFisher`, which stores no
        Jacobian.

        It is then scaled so that, to first order, the outputs move by `teacher_distance` in root
        mean square.
        """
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
    """Another network, which Adam has fitted to the source's own targets for `teacher_steps`.

    Keys:
        teacher_steps, teacher_learning_rate, teacher_batch_size: of Adam, on the rows of all
            splits; by default in one batch.
        teacher_hidden, teacher_channels: its layers; by default the student's.
        teacher_resnet: a ResNet-20 without batch normalisation, in place of those layers.
        teacher_standardize: gives the outputs mean 0 and variance 1.
    """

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
        """The teacher has the student's architecture, but for the layers that its keys replace.

        It is fitted on the rows of all splits. That leaks nothing, since it only defines the
        targets.
        """
        if self.teacher_resnet:
            own = build_resnet20()
        else:
            layers = {"hidden": self.teacher_hidden, "channels": self.teacher_channels}
            network = student.at(**{n: given for n, given in layers.items() if given is not None})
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
