"""The cache of compiled programs.

Functions are traced on every call, so a changed global or closure is never stale, and the arrays
that they close over become arguments. A program is compiled only when it computes something new.
"""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from typing import TypeAlias

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from implicit_norms.core.compiler import safe_options
from implicit_norms.core.memory import emptied_with_jax, make_room, return_freed_memory
from implicit_norms.core.types import Device, PyTree
from implicit_norms.tracing.staging import evaluate, shapes_of, trace
from implicit_norms.tracing.tuning import tuned_for_cpu
from implicit_norms.tracing.unbatching import without_batched_factorisations

CompilerOptions: TypeAlias = tuple[tuple[str, int | str], ...]

_KEPT_PROGRAMS = 256
# A compilation this long leaves more freed memory behind than a network's runs then need.
_LONG_COMPILATION_SECONDS = 2.0
_compiled: collections.OrderedDict[Hashable, "Program"] = collections.OrderedDict()
_cache_lock = threading.RLock()  # tracing a program may empty the cache


def _compile_with(
    lowered: jax.stages.Lowered, safe: dict[str, str], options: CompilerOptions
) -> jax.stages.Compiled:
    # The options only tune speed. A later XLA may not know them, so the last are dropped first.
    for count in range(len(options), 0, -1):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return lowered.compile(safe | dict(options[:count]))  # type: ignore[arg-type]
    return lowered.compile(safe)  # type: ignore[arg-type]


class Program:
    """A function of arrays that is being compiled for one device. It holds none of its data.

    Given a mesh in place of the device, it runs whole on each of the mesh's devices.

    Attributes:
        shapes: those of its outputs.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        examples: PyTree,
        device: Device | Mesh,
        pool: Executor,
        options: CompilerOptions = (),
    ) -> None:
        jaxpr, constants, self.shapes = trace(function, *examples)
        self._structure = jax.tree.structure(self.shapes)
        self._on_mesh = NamedSharding(device, PartitionSpec()) if isinstance(device, Mesh) else None
        sharding = self._on_mesh or jax.sharding.make_single_device_sharding(device)
        on_cpu = next(iter(sharding.device_set)).platform == "cpu"
        # The jaxpr is kept because digests refer to its callbacks by identity.
        self._jaxpr = without_batched_factorisations(tuned_for_cpu(jaxpr)) if on_cpu else jaxpr
        self._lowered = jax.jit(
            lambda *inputs: evaluate(self._jaxpr, *constants, *inputs),
            in_shardings=sharding,
            out_shardings=sharding,
        ).lower(*jax.tree.leaves(examples))
        self._compiling: Future[jax.stages.Compiled] = pool.submit(
            self._compile, safe_options(), options
        )

    def _compile(self, safe: dict[str, str], options: CompilerOptions) -> jax.stages.Compiled:
        lowered, began = self._lowered, time.monotonic()
        del self._lowered
        executable = _compile_with(lowered, safe, options)
        if time.monotonic() - began > _LONG_COMPILATION_SECONDS:
            return_freed_memory()
        return executable

    @property
    def executable(self) -> jax.stages.Compiled:
        return self._compiling.result()

    @property
    def has_failed(self) -> bool:
        future = self._compiling
        return future.cancelled() or (future.done() and future.exception() is not None)

    @functools.cached_property
    def working_bytes(self) -> int:
        """The compiler's own count of the temporary arrays and outputs; 0 if it has none."""
        memory = self.executable.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes if memory else 0

    def __call__(self, *args: PyTree) -> PyTree:
        """Run to completion. Safe to call from several threads."""
        inputs = jax.tree.leaves(args)
        inputs = jax.device_put(inputs, self._on_mesh) if self._on_mesh else inputs
        outputs = jax.block_until_ready(self.executable(*inputs))
        return jax.tree.unflatten(self._structure, outputs)


@emptied_with_jax
def _forget_programs() -> None:
    with _cache_lock:
        _compiled.clear()


def compiled(
    identity: Hashable,
    function: Callable[..., PyTree],
    examples: PyTree,
    device: Device | Mesh,
    pool: Executor,
    options: CompilerOptions = (),
) -> Program:
    """`function` for arguments shaped like `examples`, compiling in the background if it is new.

    `identity` must differ between functions that compute different things from their arguments.
    """
    make_room()
    examples = shapes_of(examples)
    shapes = tuple((leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(examples))
    # Settings such as jax_threefry_partitionable change what one jaxpr compiles to.
    key = (identity, shapes, device, options, str(jax.config.values))
    with _cache_lock:
        if key not in _compiled or _compiled[key].has_failed:
            _compiled[key] = Program(function, examples, device, pool, options)
        _compiled.move_to_end(key)
        while len(_compiled) > _KEPT_PROGRAMS:
            _compiled.popitem(last=False)
        return _compiled[key]
