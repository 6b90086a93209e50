"""The devices, threads, hosts and memory that a sweep may use.

Runs are independent, so no array is ever split: whole batches go to the hosts in turn, and on each
host to its devices in turn.
"""

import contextlib
import dataclasses
import functools
import importlib
import numbers
import os
import threading
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import jax
import numpy as np
import threadpoolctl

from implicit_norms.core.checks import require, require_choice
from implicit_norms.core.types import Device, PyTree

DevicesLike: TypeAlias = str | Device | Sequence[Device] | None

_DEFAULT_BUDGET = 2 * 2**30
# On a CPU, malloc keeps about as much freed memory for each thread as the arrays in use take.
_LIVE_SHARE = 0.5


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16)


def choose_devices(devices: DevicesLike) -> tuple[Device, ...]:
    """This process's devices: those given, those of a named platform, or JAX's default ones."""
    if devices is None:
        devices = jax.config.jax_default_device  # type: ignore[attr-defined]
    if isinstance(devices, str):
        require_choice(devices, ("cpu", "gpu", "tpu"), "device")
    if devices is None or isinstance(devices, str):
        try:
            return tuple(jax.local_devices(backend=devices))
        except RuntimeError as error:
            extra = "tpu" if devices == "tpu" else "cuda"
            raise ValueError(
                f"JAX finds no {str(devices).upper()} here. Check the driver, and install the "
                f"'{extra}' extra (make EXTRAS={extra}), or ask for the device 'cpu'."
            ) from error
    chosen = (devices,) if isinstance(devices, jax.Device) else tuple(devices)
    require(
        len({getattr(device, "platform", None) for device in chosen}) == 1
        and all(
            isinstance(d, jax.Device) and d.process_index == jax.process_index() for d in chosen
        ),
        "devices must be 'cpu', 'gpu', 'tpu', or some of jax.local_devices(), all of one kind.",
    )
    return chosen


@dataclasses.dataclass(frozen=True)
class Placement:
    """`budget` is the bytes that the arrays in use may take on each device."""

    devices: tuple[Device, ...]
    budget: float

    @classmethod
    def of(cls, devices: DevicesLike, memory_budget: float | None) -> "Placement":
        chosen = choose_devices(devices)
        if memory_budget is None:
            memory = (chosen[0].memory_stats() or {}).get("bytes_limit")
            memory_budget = memory / 2 if memory else _DEFAULT_BUDGET
        require(
            isinstance(memory_budget, numbers.Real) and float(memory_budget) > 0,
            f"memory_budget must be a positive number of bytes, not {memory_budget!r}.",
        )
        return cls(chosen, memory_budget * (_LIVE_SHARE if chosen[0].platform == "cpu" else 1))

    @property
    def on_cpu(self) -> bool:
        return self.devices[0].platform == "cpu"

    @property
    def workers(self) -> int:
        if not self.on_cpu:
            return 2 * len(self.devices)  # one prepares a chunk while the device runs another
        # The spare ones keep the cores busy while others are in Python.
        return _cores() + _cores() // 2

    def is_filled_by(self, tasks: int) -> bool:
        return tasks >= (_cores() if self.on_cpu else self.workers)

    @property
    def share(self) -> float:
        """The bytes that one call may take, if as many are to run at once as keep a device busy."""
        return self.budget / (_cores() if self.on_cpu else 2)

    def home(self, turn: int) -> Device:
        """The device for a piece of work, when pieces go to each host in turn."""
        return self.devices[turn // jax.process_count() % len(self.devices)]

    @property
    def all_devices(self) -> int:
        return len(self.devices) * jax.process_count()

    def instances_per_call(self, instances: int) -> int:
        # A core runs one seed at a time, which keeps its data in cache, unless there are so many
        # that the calls themselves would dominate.
        if self.on_cpu:
            return max(1, min(instances // 256, 64))
        return min(-(-instances // self.all_devices), 256)

    def lanes_per_call(self, lanes: int, instance_chunks: int) -> int:
        """Few enough that every device has work, and that a CPU keeps its caches."""
        shares = -(-self.all_devices // instance_chunks)
        return min(-(-lanes // shares), 256 if self.on_cpu else 4096)


def mesh_of(tree: PyTree) -> jax.sharding.Mesh | None:
    shardings = [getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(tree)]
    meshes = [s.mesh for s in shardings if isinstance(s, jax.sharding.NamedSharding)]
    return next((mesh for mesh in meshes if isinstance(mesh, jax.sharding.Mesh)), None)


def off_mesh(tree: PyTree) -> PyTree:
    """Each run is on one device, so arrays that lie on a mesh are copied off it."""

    def whole(leaf: jax.Array) -> jax.Array:
        if mesh_of(leaf) is None:
            return leaf
        if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            words = whole(jax.random.key_data(leaf))
            return jax.random.wrap_key_data(words, impl=jax.random.key_impl(leaf))
        return jax.device_put(leaf.item() if leaf.weak_type and not leaf.ndim else np.asarray(leaf))

    return jax.tree.map(whole, tree) if mesh_of(tree) else tree


class MemoryGate:
    """Lets calls run together only while they fit the budget. One may always run alone."""

    def __init__(self, budget: float) -> None:
        self._budget, self._used, self._changed = budget, 0, threading.Condition()

    @contextlib.contextmanager
    def holding(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + size <= self._budget)
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify_all()


def from_all_hosts(array: np.ndarray) -> np.ndarray:
    """Every process's array, stacked. All processes must call this in the same order."""
    from jax.experimental import multihost_utils

    # As bytes, since JAX would narrow float64.
    raw = multihost_utils.process_allgather(array.ravel().view(np.uint8))
    return np.asarray(raw).view(array.dtype).reshape(-1, *array.shape)


@functools.cache
def _native_pools() -> threadpoolctl.ThreadpoolController:
    # jaxlib borrows SciPy's LAPACK on first use, and only a loaded library can be found.
    importlib.import_module("scipy.linalg")
    return threadpoolctl.ThreadpoolController()


def one_blas_thread(wanted: bool) -> contextlib.AbstractContextManager[object]:
    """With a seed on every core, LAPACK's own threads would only spin and take turns with them."""
    return _native_pools().limit(limits=1, user_api="blas") if wanted else contextlib.nullcontext()
