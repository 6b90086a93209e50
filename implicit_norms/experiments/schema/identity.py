"""Names what a result depends on. Checkpoints are stored under this name, so it must not change."""

import hashlib
from typing import NamedTuple

from implicit_norms.experiments.building.real_data import Points
from implicit_norms.experiments.schema.config import Config
from implicit_norms.experiments.schema.figures import (
    is_predicted,
)
from implicit_norms.experiments.schema.keys import (
    Keys,
)

# These keys came after the first release, and count only where a config sets them.
_LATER = (
    *("classes", "transpose", "nonzeros", "start", "keep_state"),
    *("weight_decay", "schedule", "norm", "potential", "ball_norm"),
    *("stop_at_loss", "by_kernel", "line_search", "teacher_damping"),
)
# These grow, or act only on finished runs.
_MAY_CHANGE = ("seeds", "steps", "record", "keep_state", "select_by", "compare", "diverges_above")


def _plain(keys: Keys | None) -> dict[str, object]:
    if keys is None:
        return {}
    unused = set(_LATER) - keys.model_fields_set
    values = {name: value for name, value in keys if name not in unused}
    return values | {"dimension": keys.dimension} if isinstance(keys, Points) else values


class _WithAxes(NamedTuple):
    keys: Keys

    def __repr__(self) -> str:
        axes = self.keys.axes
        fixed = {name: value for name, value in _plain(self.keys).items() if name not in axes}
        return f"Tunable(fixed={fixed}, axes={axes})"


def _hashed(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def growth_key(case: Config, *place: object) -> str:
    """Returns a sweep's name without what may grow. `sweep` itself tells changed optimizers."""
    free = {*case.data.axes, *_MAY_CHANGE}
    tables = map(_plain, (case.data, case.features, case.network, case.training))
    return _hashed((place, [{n: v for n, v in table.items() if n not in free} for table in tables]))


def settings_key(config: Config) -> str:
    """Returns a hash of the settings. Texts, claims and the look of figures are no part of it."""
    parts = [
        (
            name,
            _WithAxes(case.data),
            *map(_plain, (case.features, case.network, case.training)),
            {label: _WithAxes(keys) for label, keys in case.optimizers.items()},
        )
        for name, case in config.cases.items() or [(None, config)]
    ]
    extras = [
        any(figure.kind == "boundaries" for figure in config.figures),
        any(map(is_predicted, config.figures)),
    ]
    return _hashed((parts, extras))
