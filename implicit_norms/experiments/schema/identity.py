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
    *("classes", "transpose", "nonzeros", "start"),
    *("weight_decay", "schedule", "norm", "potential", "ball_norm"),
)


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


def settings_key(config: Config) -> str:
    """Texts, claims and the look of figures are no part of it."""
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
    return hashlib.sha256(repr((parts, extras)).encode()).hexdigest()[:12]
