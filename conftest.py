"""Shared test set-up. Tests run in float32 unless they ask for the `x64` fixture.

A test with `float32` in its name is about rounding, and is marked `accuracy`.
"""

import gc
import importlib.metadata
import os

# The suite is dominated by compiling small programs, which these flags make quicker.
if not os.environ.get("OPTIMISED_TESTS"):
    flags = "--xla_backend_optimization_level=0"
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # an unknown flag is fatal
        flags += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        flags += " --xla_llvm_disable_expensive_passes=true"
    else:
        flags += " --xla_backend_extra_options=xla_cpu_disable_tiled_emitter"
    os.environ.setdefault("XLA_FLAGS", flags)
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# Test processes share the cores, and waiting BLAS threads would spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
if cache := os.environ.get("TEST_COMPILATION_CACHE"):
    os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "true"
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# The command line would otherwise fill the cache in the home folder.
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")

import hypothesis
import jax
import pytest

import implicit_norms  # noqa: F401  (before JAX starts, so that its compiler flag takes effect)

# Tracing makes many objects that live on, and the collector would walk them again and again.
gc.set_threshold(100_000, 20, 100)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    begun = set()
    for item in items:
        if item.get_closest_marker("mostly_slow") and not item.get_closest_marker("slow"):
            if item.function in begun:
                item.add_marker(pytest.mark.slow)
            begun.add(item.function)
        if "float32" in item.name:
            item.add_marker(pytest.mark.accuracy)


@pytest.fixture(autouse=True, scope="module")
def _spare_the_collector():
    # JAX's caches keep growing, and every full collection would walk them again.
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture
def x64():
    # Set globally, not by context manager, so that worker threads see it too.
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)
