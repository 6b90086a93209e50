"""Programs that are traced on every call and compiled only when they compute something new.

Tracing each time means that a changed global or closure is never stale, and that the arrays a
function closes over become arguments, so a program does not grow with its data.
"""

import collections
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import jax
import numpy as np

from implicit_norms.operators.checks import collecting, require
from implicit_norms.operators.staging import digest, propagate, summarise

_KEPT_PROGRAMS = 128
_compiled: collections.OrderedDict[Any, tuple[Future[Any], Any]] = collections.OrderedDict()
_cache_lock = threading.Lock()
# On a CPU, two batched LAPACK calls at once can each wait for the other's threads for ever.
_lapack_lock = threading.Lock()


class Checks:
    """Makes a function also return its traced input checks, and raises them afterwards."""

    def __init__(self) -> None:
        self._messages: list[tuple[str, bool]] = []
        self._warned: set[str] = set()

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*args: Any) -> tuple[Any, list[Any]]:
            with collecting() as collected:
                result = function(*args)
            self._messages = collected.messages
            return result, collected.passed

        return checked

    def report(self, passed: list[Any], context: Callable[[int], str]) -> None:
        """`context` describes the first index, along the leading axis, at which a check failed."""
        for flags, (message, fatal) in zip(passed, self._messages, strict=True):
            if not np.all(flags) and message not in self._warned:
                self._warned.update([] if fatal else [message])
                first = int(np.argwhere(~np.atleast_1d(flags))[0, 0])
                require(False, f"{context(first)}: {message}", fatal=fatal)


class Program:
    """`function`, traced for arguments shaped like `examples`."""

    def __init__(self, function: Callable[..., Any], examples: Any, device: Any) -> None:
        closed, self.output_shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        self._jaxpr, self._examples, self._device = closed.jaxpr, examples, device
        self._constants = jax.device_put(list(closed.consts), device)
        self._structure = jax.tree.structure(self.output_shapes)
        self._x64 = bool(jax.config.read("jax_enable_x64"))
        self._key = (digest(self._jaxpr), device, self._x64)

    @property
    def reads_first_input(self) -> bool:
        return any(propagate(self._jaxpr, [i == 0 for i in range(len(self._jaxpr.invars))]))

    @property
    def largest_array(self) -> int:
        return summarise(self._jaxpr).largest_array

    def compile(self, pool: Executor) -> None:
        """Start compiling in the background, unless an equal program has been compiled."""
        jaxpr, sharding = self._jaxpr, jax.sharding.SingleDeviceSharding(self._device)
        with _cache_lock:
            if self._key not in _compiled or _has_failed(_compiled[self._key][0]):
                lowered = jax.jit(
                    lambda constants, inputs: jax.core.eval_jaxpr(jaxpr, constants, *inputs),
                    in_shardings=sharding,
                    out_shardings=sharding,
                ).lower(self._constants, jax.tree.leaves(self._examples))
                # The jaxpr is kept because the digest refers to its callbacks by identity.
                _compiled[self._key] = (pool.submit(lowered.compile), jaxpr)
            _compiled.move_to_end(self._key)
            self._executable, _ = _compiled[self._key]
            while len(_compiled) > _KEPT_PROGRAMS:
                _compiled.popitem(last=False)
        exclusive = self._device.platform == "cpu" and summarise(jaxpr).batched_factorisation
        self._lock: Any = _lapack_lock if exclusive else contextlib.nullcontext()

    def __call__(self, *args: Any) -> Any:
        """Run to completion. Safe to call from several threads."""
        executable = self._executable.result()
        with self._lock, jax.enable_x64(self._x64):
            outputs = jax.block_until_ready(executable(self._constants, jax.tree.leaves(args)))
        return self._structure.unflatten(outputs)


def _has_failed(future: Future[Any]) -> bool:
    return future.cancelled() or (future.done() and future.exception() is not None)
