"""Optional packages. A release of one that does not import beside this JAX skips its tests."""

import importlib
import os

import pytest


def framework(name):
    try:
        return importlib.import_module(name)
    except Exception as error:
        if os.environ.get("REQUIRE_FRAMEWORKS"):
            raise
        pytest.skip(f"{name} does not import here: {error!r}", allow_module_level=True)
