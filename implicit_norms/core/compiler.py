"""Keeps a faulty part of XLA's CPU compiler switched off.

jaxlib 0.10.2 to 0.12.0 hand sums to the YNNPACK library, which gets some of them wrong, depending
on their shapes. Its plain matrix products are right, and quick, so only those stay on.

XLA reads its flags once, when JAX starts. So importing this module sets one, which protects every
program in the process. If JAX was running already, the flag comes too late. Then the library's own
programs get the same setting from `jit` below, and the user is told that theirs do not.
"""

import functools
import importlib.metadata
import os
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import numpy as np

FUSION_OPTION = "xla_cpu_experimental_ynn_fusion_type"
_PRODUCTS_ONLY = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
_FLAG = f"--{FUSION_OPTION}={_PRODUCTS_ONLY}"
_JAXLIB = importlib.metadata.version("jaxlib")
_IS_FAULTY = (0, 10, 2) <= tuple(map(int, re.findall(r"\d+", _JAXLIB)[:3])) < (0, 12, 1)


def is_transforming() -> bool:
    """Whether the caller runs under jit, vmap, grad or any other transformation."""
    present = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return present != jax.extend.core.get_opaque_trace_state()


def _jax_has_started() -> bool:
    # JAX refuses to change this setting once it has started, and asking so does not start it.
    devices = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(devices) + 1)
    except RuntimeError:
        return True
    jax.config.update("jax_num_cpu_devices", devices)
    return False


def _fuses_sums() -> bool:
    """Whether a sum that is compiled for the CPU without options goes to the faulty library."""
    cpu = jax.sharding.make_single_device_sharding(jax.local_devices(backend="cpu")[0])
    matrix = jax.ShapeDtypeStruct((512, 64), np.float32, sharding=cpu)
    with jax.core.eval_context(), jax.set_mesh(None):
        program = jax.jit(lambda x: (x * x).sum(0)).lower(matrix).compile()
    return "__ynn_fusion" in str(program.as_text())


@functools.cache
def safe_options() -> dict[str, str]:
    """The compiler options that a program needs to be right: none, if the flag took effect."""
    # A script may replace XLA_FLAGS after its imports.
    trusted = _FLAG_IN_TIME and _FLAG in os.environ.get("XLA_FLAGS", "")
    has_cpu = "cpu" in (jax.config.values["jax_platforms"] or "cpu")
    if not _IS_FAULTY or trusted or not has_cpu or not _fuses_sums():
        return {}
    if jax.default_backend() == "cpu":
        warnings.warn(
            f"jaxlib {_JAXLIB} miscomputes some sums on a CPU, and JAX started without the flag "
            "that prevents it. Calls of implicit_norms are protected, but nothing under your own "
            "jit, vmap or grad is. Import implicit_norms before the first JAX operation, add "
            f"{_FLAG} to XLA_FLAGS, or upgrade to jaxlib 0.12.1 or later.",
            RuntimeWarning,
            stacklevel=2,
        )
    return {FUSION_OPTION: _PRODUCTS_ONLY}


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`jax.jit` with `safe_options`. Every program of the library is compiled through it."""
    if function is None:
        return functools.partial(jit, **options)
    plain = jax.jit(function, **options)
    if not _IS_FAULTY:
        return plain
    protected = jax.jit(function, compiler_options={FUSION_OPTION: _PRODUCTS_ONLY}, **options)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Only the outermost program takes options.
        is_needed = safe_options() and not is_transforming()
        return (protected if is_needed else plain)(*args, **kwargs)

    return call


_FLAG_IN_TIME = False
if _IS_FAULTY:
    _flags = os.environ.get("XLA_FLAGS", "")
    if _jax_has_started():
        safe_options()
    elif _FLAG in _flags or FUSION_OPTION not in _flags:
        os.environ["XLA_FLAGS"] = _flags if _FLAG in _flags else f"{_flags} {_FLAG}".strip()
        _FLAG_IN_TIME = True
