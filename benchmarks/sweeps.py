"""`inorm.sweep` beside hand-written sweeps. Prints tables and writes JSON.

Run it on an idle machine. docs/benchmarks.md describes the method.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from peers import PEERS
from steps import step_costs
from timing import in_new_process, machine, peak_gigabytes, timed
from workloads import WORKLOADS, Workload, by_library

Row = dict[str, Any]
_OPTAX = ("vmap", "lax.map")


def _is_cubic(workload: Workload) -> bool:
    return workload.optimizer == "Full-matrix Adagrad"


def check_and_estimate(workload: Workload) -> Row:
    """Every peer must equal the library in float64. Then each is timed on a short run."""
    small = replace(workload, seeds=1, grid=1 if _is_cubic(workload) else 2, steps=100, records=2)
    with jax.enable_x64(True):
        expected = by_library(small)().train_loss[0]
        for name, peer in PEERS.items():
            np.testing.assert_allclose(peer(small)(), expected, 1e-6, 1e-12, err_msg=name)
    estimates, short = {}, max(1, workload.steps // 100)
    for name, peer in PEERS.items():
        # The difference of two lengths leaves the set-up out of the cost of a step.
        first, second = (
            timed(peer(replace(workload, steps=steps, records=1)), 0.3)[0]
            for steps in (short, 3 * short)
        )
        estimates[name] = first + (second - first) / (2 * short) * (workload.steps - short)
    return estimates


def time_peer(workload: Workload, name: str) -> Row:
    start = time.perf_counter()
    peer = PEERS[name](workload)
    building = time.perf_counter() - start
    warm, _ = timed(peer, 3)
    return {"warm": warm, "cold": building + warm, "GB": peak_gigabytes()}


def time_library(workload: Workload) -> Row:
    import xarray  # noqa: F401  (imports are timed on neither side)

    cold, result = timed(lambda: by_library(workload)(), 0)
    assert not result.diverged.any()
    warm, _ = timed(by_library(workload), 3)
    return {"route": result.route.item(), "warm": warm, "cold": cold, "GB": peak_gigabytes()}


def comparison(workloads: list[Workload], gflops: float) -> Iterator[Row]:
    for workload in workloads:
        estimates = in_new_process(check_and_estimate, workload)
        # Short runs are noisy, so they rule out only a peer that is far behind.
        limit = 1.5 * min(estimates[name] for name in _OPTAX)
        close = [name for name in _OPTAX if estimates[name] <= limit]
        peers = {name: in_new_process(time_peer, workload, name) for name in close}
        better, peer = min(peers.items(), key=lambda pair: pair[1]["warm"])
        ours = in_new_process(time_library, workload)
        yield {
            "workload": workload.name,
            **ours,
            "% of rate": workload.flops / ours["warm"] / gflops / 1e7,
            "peer": better,
            **{f"peer {name}": value for name, value in peer.items()},
            "peer % of rate": workload.flops / peer["warm"] / gflops / 1e7,
            "warm speed-up": peer["warm"] / ours["warm"],
            "cold speed-up": peer["cold"] / ours["cold"],
            **{f"{name} (estimate)": seconds for name, seconds in estimates.items()},
        }


def _warm(workload: Workload) -> float:
    # On a CPU one seed compiles the same program as many, which saves a full run.
    by_library(replace(workload, seeds=1) if jax.default_backend() == "cpu" else workload)()
    return timed(by_library(workload), 0.3)[0]


def _scaling_row(workload: Workload) -> Row:
    base = replace(workload, steps=max(10, workload.steps // 20), records=10)
    seconds = _warm(base)
    row: Row = {"workload": workload.name, "steps": base.steps, "seconds": seconds}
    for axis in ("seeds", "grid", "steps", "d"):
        row[f"10x {axis}"] = _warm(replace(base, **{axis: 10 * getattr(base, axis)})) / seconds
    return row


def _many_runs(index: int) -> Row:
    workload = replace(WORKLOADS[index], seeds=100, grid=1000, steps=4, records=2)
    seconds, result = timed(by_library(workload), 0)
    runs = int(result.ran.sum())
    return {"workload": workload.name, "runs": runs, "cold": seconds, "GB": peak_gigabytes()}


def print_table(rows: Iterator[Row]) -> list[Row]:
    kept: list[Row] = []
    for row in rows:
        if not kept:
            print(f"\n| {' | '.join(row)} |\n{'|---' * len(row)}|")
        cells = [f"{float(f'{v:.3g}'):g}" if isinstance(v, float) else str(v) for v in row.values()]
        print(f"| {' | '.join(cells)} |", flush=True)
        kept.append(row)
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks.json"))
    parser.add_argument("--tables", nargs="+", choices=["peers", "scaling", "memory", "steps"])
    parser.add_argument("--rows", nargs="+", type=int, choices=range(len(WORKLOADS)))
    parser.add_argument("--fill", type=int, default=1, help="multiplies the seeds and step sizes")
    options = parser.parse_args()
    workloads = [
        replace(workload, seeds=options.fill * workload.seeds, grid=options.fill * workload.grid)
        for index, workload in enumerate(WORKLOADS)
        if options.rows is None or index in options.rows
    ]
    report = {"machine": in_new_process(machine)}
    print(json.dumps(report["machine"]))
    tables: dict[str, Callable[[], Iterator[Row]]] = {
        "peers": lambda: comparison(workloads, report["machine"]["product_gflops"]),
        "scaling": lambda: (in_new_process(_scaling_row, workload) for workload in workloads),
        "memory": lambda: (in_new_process(_many_runs, index) for index in (0, 6)),
        "steps": lambda: iter(in_new_process(step_costs)),
    }
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for name in options.tables or tables:
        report[name] = print_table(tables[name]())
        options.out.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
