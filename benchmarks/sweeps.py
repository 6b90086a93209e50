"""`inorm.sweep` beside hand-written sweeps. Prints tables, and writes JSON after every row.

Run it on an idle machine. docs/benchmarks.md describes the method.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from first_call import first_calls
from peers import PEERS
from steps import step_costs
from timing import in_new_process, machine, peak_gigabytes, publish, timed
from workloads import WORKLOADS, Workload, by_library

Row = dict[str, Any]


def check_and_estimate(workload: Workload) -> Row:
    """Every peer must equal the library in float64. Then each is timed on a short run."""
    small = replace(workload, seeds=2, grid=2, steps=20, records=2)
    with jax.enable_x64(True):
        expected = by_library(small)().train_loss[0]
        for name, make in PEERS.items():
            np.testing.assert_allclose(make(small)(), expected, 1e-6, 1e-12, True, name)
    estimates = {}
    for name, make in PEERS.items():
        peer = make(replace(workload, steps=max(2, workload.steps // 25), records=1))
        peer.compile()
        estimates[name] = timed(peer, 0.5)[0]
    return estimates


def time_peer(workload: Workload, name: str) -> Row:
    peer = PEERS[name](workload)
    compiling, _ = timed(peer.compile, 0)
    warm, _ = timed(peer, 3)
    return {"warm": warm, "first": compiling + warm, "GB": peak_gigabytes()}


def time_library(workload: Workload) -> Row:
    import xarray  # noqa: F401  (imports are timed on neither side)

    call = by_library(workload)
    first, result = timed(call, 0)
    assert not result.diverged.any()
    warm, _ = timed(call, 3)
    return {"route": result.route.item(), "warm": warm, "first": first, "GB": peak_gigabytes()}


def comparison(workloads: list[Workload]) -> Iterator[Row]:
    for workload in workloads:
        estimates = in_new_process(check_and_estimate, workload)
        # Short runs are noisy, so they rule out only a peer that is far behind.
        close = [name for name, t in estimates.items() if t <= 1.3 * min(estimates.values())]
        peers = {name: in_new_process(time_peer, workload, name) for name in close}
        better, peer = min(peers.items(), key=lambda pair: pair[1]["warm"])
        ours = in_new_process(time_library, workload)
        yield {
            "workload": workload.name,
            **ours,
            "peer": better,
            **{f"peer {name}": value for name, value in peer.items()},
            "warm speed-up": peer["warm"] / ours["warm"],
            "first speed-up": peer["first"] / ours["first"],
        }


def _a_million_runs(workload: Workload) -> Row:
    many = replace(workload, n=20, d=60, seeds=100, grid=10_000, steps=100, records=2)
    seconds, result = timed(by_library(many), 0)
    runs = int(result.ran.sum())
    return {"workload": many.name, "runs": runs, "first": seconds, "GB": peak_gigabytes()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/benchmarks.json"))
    parser.add_argument("--tables", nargs="+", choices=["peers", "first", "million", "steps"])
    parser.add_argument("--rows", nargs="+", type=int, choices=range(len(WORKLOADS)))
    parser.add_argument("--fill", type=int, default=1, help="multiplies the seeds and step sizes")
    options = parser.parse_args()
    workloads = [
        replace(workload, seeds=options.fill * workload.seeds, grid=options.fill * workload.grid)
        for workload in (WORKLOADS[index] for index in options.rows or range(len(WORKLOADS)))
    ]
    report = {"machine": in_new_process(machine)}
    print(json.dumps(report["machine"]))
    many = [WORKLOADS[0], replace(WORKLOADS[0], optimizer="optax.adam")]
    tables: dict[str, Callable[[], Iterator[Row]]] = {
        "peers": lambda: comparison(workloads),
        "first": first_calls,
        "million": lambda: (in_new_process(_a_million_runs, workload) for workload in many),
        "steps": lambda: iter(in_new_process(step_costs)),
    }
    for name in options.tables or tables:
        publish(name, tables[name](), report, options.out)


if __name__ == "__main__":
    main()
