"""The leaves of an Equinox module that are not arrays, such as its activation or dropout rate.

No compiled program can take or return them, so a run holds None in their place. They are put back
into the parameters that a user gets, which can then be called.
"""

import sys
from typing import TypeAlias

import jax

from implicit_norms.core.types import Params, PyTree

# Each setting with its path.
Settings: TypeAlias = tuple[tuple[jax.tree_util.KeyPath, PyTree], ...]


def _is_none(node: object) -> bool:
    return node is None


def settings_of(params: Params) -> Settings:
    module = getattr(sys.modules.get("equinox"), "Module", ())
    nodes = jax.tree.leaves_with_path(params, lambda node: isinstance(node, module))
    return tuple(
        ((*outer, *inner), leaf)
        for outer, node in nodes
        if isinstance(node, module)
        for inner, leaf in jax.tree.leaves_with_path(node)
        if not hasattr(leaf, "dtype")
    )


def with_settings(params: Params, settings: Settings) -> Params:
    if not settings:
        return params
    values = dict(settings)
    return jax.tree.map_with_path(
        lambda path, leaf: values.get(path, leaf), params, is_leaf=_is_none
    )


def without_settings(params: Params, settings: Settings) -> Params:
    return with_settings(params, tuple((path, None) for path, _ in settings))
