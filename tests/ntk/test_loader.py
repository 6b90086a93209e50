import importlib.metadata
import subprocess
import sys

import pytest

from implicit_norms import ntk
from implicit_norms.ntk import loader

FRESH_PROCESS = """
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
from implicit_norms import ntk

assert not any(name.startswith("neural_tangents") for name in sys.modules)
try:
    import neural_tangents
except (ImportError, AttributeError):
    pass
else:
    raise SystemExit("the plain import works, so this no longer tests recovery")

finders = list(sys.meta_path)
with ThreadPoolExecutor(4) as pool:
    modules = list(pool.map(lambda _: ntk.stax, range(4)))
assert all(module is modules[0] for module in modules)
assert modules[0].Dense(1)[2](jax.numpy.ones((1, 2)), None, "ntk") == 1
assert sys.meta_path == finders
assert not hasattr(jax.tree_util, "tree_multimap") and not hasattr(jax, "ShapedArray")

import neural_tangents
assert neural_tangents.stax is modules[0]
"""


@pytest.mark.slow
def test_loads_lazily_from_threads_after_a_failed_import_and_leaves_jax_alone():
    done = subprocess.run([sys.executable, "-c", FRESH_PROCESS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("found, message", [("0.6.5", "0.6.5 is"), (None, "not installed")])
def test_another_version_is_refused_with_the_mend(monkeypatch, found, message):
    def version(name):
        if found is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return found

    monkeypatch.delitem(sys.modules, "neural_tangents", raising=False)
    monkeypatch.setattr(importlib.metadata, "version", version)
    with pytest.raises(ImportError, match=f"{message}.*pip install neural-tangents==0.5.0"):
        loader.load()


def test_unknown_attribute():
    with pytest.raises(AttributeError, match="stacks"):
        _ = ntk.stacks
