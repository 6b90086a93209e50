"""The teachers that a config can put in place of its source's targets."""

from typing import Any

import jax
import optax

from implicit_norms.experiments._fields import Field, Settings, integer, number, several
from implicit_norms.experiments._networks import build_network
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
    },
}


def teacher_targets(
    key: jax.Array, data: Settings, network: Settings, start: Any, inputs: jax.Array, y: jax.Array
) -> jax.Array:
    """Returns the teacher's outputs on `inputs`. The student starts at `start`."""
    if data["teacher"] == "fisher":
        teacher = teachers.along_fisher(
            key,
            build_network(network).apply,
            start,
            inputs,
            alignment=data["alignment"],
            distance=data["teacher_distance"],
        )
    else:
        hidden = network["hidden"] if data["teacher_hidden"] is None else data["teacher_hidden"]
        own = build_network({**network, "hidden": hidden})
        task = ModelProblem(own.apply, own.init(key, inputs.shape)[1], inputs, y)
        optimizer = optax.adam(data["teacher_learning_rate"])
        teacher = teachers.trained(task, optimizer, data["teacher_steps"])
    return teacher(inputs).ravel()
