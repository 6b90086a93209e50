"""Programs that are traced on every call and compiled only when they compute something new.

Tracing each time means that a changed global or closure is never stale, and that the arrays a
function closes over become arguments, so a program does not grow with its data.
"""

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

import jax
import numpy as np

from implicit_norms.core.checks import collecting, require
from implicit_norms.tracing.digests import content_hash, digest
from implicit_norms.tracing.staging import propagate
from implicit_norms.tracing.summaries import summarise
from implicit_norms.tracing.unbatching import without_batched_factorisations

_KEPT_PROGRAMS = 128
_compiled: collections.OrderedDict[Any, tuple[Future[Any], Any]] = collections.OrderedDict()
_cache_lock = threading.Lock()


class Checks:
    """Makes a function also return its traced input checks, and raises them afterwards."""

    def __init__(self) -> None:
        self._messages: list[Any] = []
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
        for flags, (message, kind) in zip(map(np.asarray, passed), self._messages, strict=True):
            fatal = kind is None
            if not flags.all() and message not in self._warned:
                self._warned.update([] if fatal else [message])
                first = int(np.argwhere(~np.atleast_1d(flags))[0, 0])
                require(False, f"{context(first)}: {message}", fatal=fatal)


class Program:
    """`function`, traced for arguments shaped like `examples`."""

    def __init__(self, function: Callable[..., Any], examples: Any, devices: Sequence[Any]) -> None:
        closed, self.output_shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
        self._jaxpr, self._consts = closed.jaxpr, list(closed.consts)
        self._examples, self._devices = jax.tree.leaves(examples), devices
        self._structure = jax.tree.structure(self.output_shapes)

    @property
    def reads_first_input(self) -> bool:
        return any(propagate(self._jaxpr, [i == 0 for i in range(len(self._jaxpr.invars))]))

    @property
    def largest_array(self) -> int:
        return summarise(self._jaxpr).largest_array

    @property
    def largest_input(self) -> int:
        return max(x.size * x.dtype.itemsize for x in (*self._consts, *self._examples))

    def fingerprint(self) -> str:
        return content_hash([digest(self._jaxpr), self._consts])

    def compile(self, pool: Executor) -> None:
        """Start compiling in the background, unless an equal program has been compiled."""
        self._on = {
            device: (self._executable(device, pool), jax.device_put(self._consts, device))
            for device in self._devices
        }

    def _executable(self, device: Any, pool: Executor) -> Future[Any]:
        jaxpr, sharding = self._jaxpr, jax.sharding.make_single_device_sharding(device)
        key = (digest(jaxpr), device, jax.config.read("jax_enable_x64"))
        with _cache_lock:
            if key not in _compiled or _has_failed(_compiled[key][0]):
                tuned = jaxpr
                if device.platform == "cpu":
                    tuned = without_batched_factorisations(jaxpr)
                lowered = jax.jit(
                    lambda constants, inputs: jax.core.eval_jaxpr(tuned, constants, *inputs),
                    in_shardings=sharding,
                    out_shardings=sharding,
                ).lower(jax.device_put(self._consts, device), self._examples)
                # The jaxpr is kept because the digest refers to its callbacks by identity.
                _compiled[key] = (pool.submit(lowered.compile), jaxpr)
            _compiled.move_to_end(key)
            while len(_compiled) > _KEPT_PROGRAMS:
                _compiled.popitem(last=False)
            return _compiled[key][0]

    def __call__(self, device: Any, *args: Any) -> Any:
        """Run to completion. Safe to call from several threads."""
        compiling, constants = self._on[device]
        executable = compiling.result()
        outputs = jax.block_until_ready(executable(constants, jax.tree.leaves(args)))
        return jax.tree.unflatten(self._structure, outputs)


def _has_failed(future: Future[Any]) -> bool:
    return future.cancelled() or (future.done() and future.exception() is not None)
