"""Clocks, memory, the machine's description, and tables of results."""

import importlib.metadata
import json
import multiprocessing
import os
import platform
import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp


def timed(function: Callable[[], Any], seconds: float = 1.0) -> tuple[float, Any]:
    """The median time of as many calls as start within `seconds`, and the last result."""
    times: list[float] = []
    while not times or sum(times) < seconds:
        start = time.perf_counter()
        result = jax.block_until_ready(function())
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """So that nothing is compiled yet, and the peak memory is this call's own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gigabytes() -> float:
    """The accelerator's peak, or else the whole process's."""
    if device := jax.local_devices()[0].memory_stats():
        return device["peak_bytes_in_use"] / 1e9
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def machine() -> dict[str, Any]:
    device = jax.devices()[0]
    size = 2048 if device.platform == "cpu" else 8192
    matrix, product = jnp.ones((size, size)), jax.jit(lambda a: jnp.dot(a, a, precision="highest"))
    product(matrix).block_until_ready()
    processor = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        processor = names[0].partition(": ")[2] if names else processor
    packages = ("jax", "jaxlib", "optax", "numpy")
    return {
        "device": device.device_kind,
        "processor": processor,
        "cores": os.cpu_count(),
        "product_gflops": round(2 * size**3 / timed(lambda: product(matrix))[0] / 1e9, 1),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
    }


def publish(name: str, rows: Iterable[dict[str, Any]], report: dict[str, Any], out: Path) -> None:
    """Prints a table as its rows come, and after each writes the whole report as JSON."""
    out.parent.mkdir(parents=True, exist_ok=True)
    report[name] = []
    for row in rows:
        if not report[name]:
            print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
        cells = [f"{float(f'{v:.3g}'):g}" if isinstance(v, float) else v for v in row.values()]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        report[name].append(row)
        out.write_text(json.dumps(report, indent=1))
