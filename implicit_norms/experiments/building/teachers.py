"""The teachers that a config can put in place of its source's targets."""

from typing import Any

import jax
import optax

from implicit_norms.experiments.building.networks import build_network, build_resnet20
from implicit_norms.experiments.schema.keys import (
    Field,
    Settings,
    boolean,
    integer,
    number,
    several,
)
from implicit_norms.problems import teachers
from implicit_norms.problems.model import ModelProblem

_NOISE = {"noise": Field(number(least=0), 0.0, tunable=True)}
# The keys that each kind of teacher adds to [data].
FIELDS = {
    "fisher": {
        **_NOISE,
        "alignment": Field(number(), tunable=True),
        "teacher_distance": Field(number(above=0), 1.0),
    },
    "trained": {
        **_NOISE,
        "teacher_steps": Field(integer(0), tunable=True),
        "teacher_learning_rate": Field(number(above=0), 0.01),
        "teacher_hidden": Field(several(integer(1), empty=True, distinct=False), None),
        "teacher_channels": Field(several(integer(1), empty=True, distinct=False), None),
        "teacher_resnet": Field(boolean, False),
        "teacher_batch_size": Field(integer(1), None),
        "teacher_standardize": Field(boolean, False),
    },
}


def _shaped_for(network: Settings, inputs: jax.Array) -> jax.Array:
    return inputs if network["channels"] else inputs.reshape(len(inputs), -1)


def _trained(
    key: jax.Array, data: Settings, network: Settings, inputs: jax.Array, y: jax.Array
) -> jax.Array:
    if data["teacher_resnet"]:
        own = build_resnet20()
    else:
        layers = {name: data[f"teacher_{name}"] for name in ("hidden", "channels")}
        network = network | {name: value for name, value in layers.items() if value is not None}
        own, inputs = build_network(network), _shaped_for(network, inputs)
    task = ModelProblem(own.apply, own.init(key, inputs.shape)[1], inputs, y)
    teacher = teachers.trained(
        task,
        optax.adam(data["teacher_learning_rate"]),
        data["teacher_steps"],
        batch_size=data["teacher_batch_size"],
        key=key,
    )
    outputs = teacher(inputs).ravel()
    return (outputs - outputs.mean()) / outputs.std() if data["teacher_standardize"] else outputs


def teacher_targets(
    key: jax.Array, data: Settings, network: Settings, start: Any, inputs: jax.Array, y: jax.Array
) -> jax.Array:
    """Returns the teacher's outputs on `inputs`. The student starts at `start`."""
    if data["teacher"] == "trained":
        return _trained(key, data, network, inputs, y)
    inputs = _shaped_for(network, inputs)
    teacher = teachers.along_fisher(
        key,
        build_network(network).apply,
        start,
        inputs,
        alignment=data["alignment"],
        distance=data["teacher_distance"],
    )
    return teacher(inputs).ravel()
