"""`train` and `sweep` of a CNN, a ResNet and a transformer, beside hand-written training.

Run it on an idle machine. docs/benchmarks.md describes the method.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from deep_peers import PEERS
from deep_workloads import WORKLOADS, Workload, by_library
from timing import in_new_process, machine, peak_gigabytes, publish, timed

Row = dict[str, Any]


def check_and_estimate(workload: Workload) -> dict[str, float]:
    """On a short run, each peer is timed, and must equal the library."""
    short, estimates = replace(workload, steps=2 * max(1, workload.steps // 20)), {}
    with jax.default_matmul_precision("highest"):  # a GPU's default rounds too much for the check
        expected = by_library(short)()
        for name, make in PEERS.items():
            if name == "vmap" and workload.rates == 1:
                continue
            peer = make(short)
            peer.compile()
            estimates[name], losses = timed(peer, 0.5)
            np.testing.assert_allclose(losses, expected, 1e-4, err_msg=name)
    return estimates


def time_peer(workload: Workload, name: str) -> Row:
    peer = PEERS[name](workload)
    compiling, _ = timed(peer.compile, 0)
    warm, _ = timed(peer, 3)
    return {"warm": warm, "first": compiling + warm, "GB": peak_gigabytes()}


def time_library(workload: Workload) -> Row:
    import xarray  # noqa: F401  (imports are timed on neither side)

    call = by_library(workload)
    first, losses = timed(call, 0)
    assert np.isfinite(losses).all()
    return {"warm": timed(call, 3)[0], "first": first, "GB": peak_gigabytes()}


def comparison(workload: Workload) -> Row:
    estimates = in_new_process(check_and_estimate, workload)
    # Short runs are noisy, so they rule out only a peer that is far behind.
    close = [name for name, t in estimates.items() if t <= 1.5 * min(estimates.values())]
    peers = {name: in_new_process(time_peer, workload, name) for name in close}
    best, peer = min(peers.items(), key=lambda pair: pair[1]["warm"])
    ours = in_new_process(time_library, workload)
    return {
        "workload": workload.name,
        **ours,
        "peer": best,
        **{f"peer {name}": value for name, value in peer.items()},
        "warm speed-up": peer["warm"] / ours["warm"],
        "first speed-up": peer["first"] / ours["first"],
        "memory over the peer's": ours["GB"] / peer["GB"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/deep.json"))
    parser.add_argument("--rows", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    options = parser.parse_args()
    report = {"machine": in_new_process(machine)}
    print(json.dumps(report["machine"]))
    publish("networks", (comparison(WORKLOADS[row]) for row in options.rows), report, options.out)


if __name__ == "__main__":
    main()
