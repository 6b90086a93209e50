"""Imports neural-tangents 0.5.0 on a JAX that has dropped some of the names it uses.

Its modules run with a private `__import__`, which hands out views of JAX and SciPy with those
names restored. No JAX or SciPy module is written to, so other code sees no change.
"""

import builtins
import functools
import importlib
import importlib.machinery
import importlib.metadata
import sys
import threading
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax

_PACKAGE = "neural_tangents"
_VERSION = "0.5.0"
_lock = threading.RLock()


def _eigvalsh(a: object, eigvals: object = None, **kwargs: object) -> object:
    import scipy.linalg

    return scipy.linalg.eigvalsh(a, subset_by_index=eigvals, **kwargs)


@functools.cache
def _restored() -> dict[str, dict[str, object]]:
    """Maps each module that needs a view to the names that the view adds."""
    return {
        "jax": {"ShapedArray": jax.core.ShapedArray},
        "jax.random": {"KeyArray": jax.Array},
        "jax.tree_util": {"tree_multimap": jax.tree_util.tree_map},
        "jax.interpreters": {},
        # Only used in isinstance checks, which no array of today should pass.
        "jax.interpreters.pxla": {"ShardedDeviceArray": type("ShardedDeviceArray", (), {})},
        "scipy": {},
        "scipy.linalg": {"eigvalsh": _eigvalsh},
    }


@functools.cache
def _view(name: str) -> ModuleType:
    """A module that has the restored names, and reads all others from the real one."""

    def read_through(attribute: str) -> object:
        child = f"{name}.{attribute}"
        return _view(child) if child in _restored() else getattr(sys.modules.get(name), attribute)

    view = ModuleType(name)
    vars(view).update(_restored()[name], __getattr__=read_through)
    return view


def _import_views(*args: Any, **kwargs: Any) -> ModuleType:
    module = builtins.__import__(*args, **kwargs)
    return _view(module.__name__) if module.__name__ in _restored() else module


class _Loader(importlib.machinery.SourceFileLoader):
    """Runs a module with the private `__import__`, which its functions keep for later imports."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = {**vars(builtins), "__import__": _import_views}
        super().exec_module(module)


class _Finder:
    """Gives `_Loader` to the modules of neural-tangents, and declines all others."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] != _PACKAGE:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _Loader(name, spec.origin)
        return spec


def _check_version() -> None:
    try:
        found = importlib.metadata.version("neural-tangents")
    except importlib.metadata.PackageNotFoundError:
        found = None
    if found != _VERSION:
        state = "it is not installed" if found is None else f"{found} is installed"
        raise ImportError(
            f"implicit_norms.ntk needs neural-tangents {_VERSION}, but {state}. "
            f"Run: pip install neural-tangents=={_VERSION}"
        )


def _forget() -> None:
    for name in [name for name in list(sys.modules) if name.partition(".")[0] == _PACKAGE]:
        del sys.modules[name]


def load() -> ModuleType:
    """Returns the `neural_tangents` package, importing it on the first call."""
    with _lock:
        loaded = sys.modules.get(_PACKAGE)
        if loaded is not None and isinstance(loaded.__loader__, _Loader):
            return loaded
        _check_version()
        # A failed plain import leaves behind submodules that hold the real JAX, not the views.
        _forget()
        finder = _Finder()
        sys.meta_path.insert(0, finder)
        try:
            return importlib.import_module(_PACKAGE)
        except (ImportError, AttributeError) as error:
            _forget()
            raise ImportError(
                f"neural-tangents {_VERSION} could not be loaded on jax {jax.__version__}: "
                f"{error}. It is known to load on jax 0.10 to 0.12."
            ) from error
        finally:
            sys.meta_path.remove(finder)
