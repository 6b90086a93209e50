"""SOAP and Shampoo beside AdamW and Muon: the cost of a step, and the way to a validation loss.

Run it on an idle machine. The protocol is the same for every optimizer:

- It has its own defaults, a constant step size, and a weight decay of 0.01. Shampoo is grafted.
- It tries the six `RATES` on one seed. The best reaches the target in the fewest steps; ties, and
  runs that never reach it, go by their lowest loss.
- That rate then runs on three other seeds, which draw the start and the batches. The table has
  their medians, where a run that misses the target counts as infinite.
- The validation loss is read every ten steps. Neither that nor compiling counts in the seconds.

OpenBLAS has one thread, since its waiting threads take the cores from XLA. A last table gives the
cost of a step with its default number.
"""

import argparse
import functools
import json
import math
import os
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from deep_workloads import TOKENS, VOCABULARY, transformer, transformer_start
from sklearn.datasets import load_digits
from timing import in_new_process, machine, publish

import implicit_norms as inorm

Row = dict[str, Any]
Split = tuple[np.ndarray, np.ndarray]

RATES, SEEDS, BLOCK, WEIGHT_DECAY = np.geomspace(3e-4, 1e-1, 6), (1, 2, 3), 10, 0.01
PERIOD = 3  # blocks, in which SOAP refreshes once and Shampoo three times
OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "adamw": optax.adamw,
    "muon": optax.contrib.muon,
    "shampoo": functools.partial(inorm.shampoo, graft="adam"),
    "soap": inorm.soap,
}


def digits() -> tuple[Split, Split]:
    x, y = load_digits(return_X_y=True)
    held_out, train = np.split(np.random.default_rng(0).permutation(len(y)), [500])
    return (x[train] / 16, y[train]), (x[held_out] / 16, y[held_out])


def mlp_start(rng: np.random.Generator) -> Any:
    shapes = (64, 128), (128, 128), (128, 10)
    return [(rng.normal(size=(m, n)) * (2 / m) ** 0.5, np.zeros(n)) for m, n in shapes]


def mlp(params: Any, x: jax.Array) -> jax.Array:
    for weights, bias in params[:-1]:
        x = jax.nn.relu(x @ weights + bias)
    return x @ params[-1][0] + params[-1][1]


def sequences() -> tuple[Split, Split]:
    """Each token is a fixed permutation of the last one or, as often, another of the one before.

    That takes attention. Guessing has a loss of 4.16, and the best model one of about 0.75.
    """
    rng, rows = np.random.default_rng(0), 4096 + 64
    of_last, of_earlier = rng.permutation(VOCABULARY), rng.permutation(VOCABULARY)
    text = list(rng.integers(VOCABULARY, size=(2, rows)))
    for _ in range(TOKENS):
        text.append(np.where(rng.random(rows) < 0.5, of_last[text[-1]], of_earlier[text[-2]]))
    x, y = np.stack(text[1:-1], 1), np.stack(text[2:], 1)
    return (x[64:], y[64:]), (x[:64], y[:64])


class Task(NamedTuple):
    data: Callable[[], tuple[Split, Split]]
    start: Callable[[np.random.Generator], Any]
    apply: Callable[[Any, jax.Array], jax.Array]
    batch_size: int
    most_steps: int
    target: float


TASKS = {
    "MLP, digits": Task(digits, mlp_start, mlp, 64, 400, 0.12),
    "transformer": Task(sequences, transformer_start, transformer, 16, 400, 1.0),
}


class Run(NamedTuple):
    """`steps` to the target, the lowest loss on the way, and the times of each block of steps."""

    steps: float
    loss: float
    seconds: list[float]
    cpu_seconds: list[float]


def runner(task: Task, name: str) -> Callable[[float, int], Run]:
    """A function of the step size and the seed. All its runs share one compiled program."""
    (x, y), validation = task.data()
    make = functools.partial(OPTIMIZERS[name], weight_decay=WEIGHT_DECAY)

    @jax.jit
    def loss(params: Any, batch: Split) -> jax.Array:
        logits = task.apply(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    def block(carry: Any, batches: Split, rate: jax.Array) -> Any:
        def step(carry: Any, batch: Split) -> tuple[Any, None]:
            params, state = carry
            updates, state = make(rate).update(jax.grad(loss)(params, batch), state, params)
            return (optax.apply_updates(params, updates), state), None

        return jax.lax.scan(step, carry, batches)[0]

    def begin(rng: np.random.Generator) -> Any:
        params = jax.device_put(task.start(rng))
        return params, make(0.1).init(params)

    def draw(rng: np.random.Generator) -> Any:
        rows = rng.integers(len(y), size=(BLOCK, task.batch_size))
        return jax.device_put((x[rows], y[rows]))

    rng = np.random.default_rng(0)
    program = jax.jit(block).lower(begin(rng), draw(rng), np.float32(0)).compile()

    def run(rate: float, seed: int) -> Run:
        rng = np.random.default_rng(seed)
        carry, lowest, seconds, cpu_seconds = begin(rng), math.inf, [], []
        for steps in range(BLOCK, task.most_steps + 1, BLOCK):
            batches, wall, cpu = draw(rng), time.perf_counter(), time.process_time()
            carry = jax.block_until_ready(program(carry, batches, np.float32(rate)))
            seconds.append(time.perf_counter() - wall)
            cpu_seconds.append(time.process_time() - cpu)
            lowest = min(lowest, float(loss(carry[0], validation)))
            if lowest <= task.target:
                return Run(steps, lowest, seconds, cpu_seconds)
        return Run(math.inf, lowest, seconds, cpu_seconds)

    return run


def step_cost(runs: list[Run]) -> Row:
    """With the gradient: the median over periods, each with its share of the refreshes."""

    def cost(each_run: Iterable[list[float]]) -> float:
        # The first period has more refreshes than the others, and is left out.
        starts = ((times, at) for times in each_run for at in range(PERIOD, len(times), PERIOD))
        periods = [sum(times[at : at + PERIOD]) for times, at in starts if times[at + PERIOD - 1 :]]
        return 1000 * statistics.median(periods) / (PERIOD * BLOCK)

    return {
        "ms a step": cost(run.seconds for run in runs),
        "CPU ms a step": cost(run.cpu_seconds for run in runs),
    }


def tuned(task: Task, name: str) -> Row:
    run = runner(task, name)
    trials = {float(rate): run(rate, 0) for rate in RATES}
    best = min(trials, key=lambda rate: (trials[rate].steps, trials[rate].loss))
    runs = [run(best, seed) for seed in SEEDS]
    seconds = [sum(run.seconds) if run.steps < math.inf else math.inf for run in runs]
    return {
        "optimizer": name,
        "step size": best,
        **step_cost([*trials.values(), *runs]),
        "steps": float(statistics.median(run.steps for run in runs)),
        "of each seed": " ".join(str(run.steps) for run in runs),
        "seconds": statistics.median(seconds),
        "lowest loss": statistics.median(run.loss for run in runs),
    }


def comparison(task: Task) -> list[Row]:
    return [tuned(task, name) for name in OPTIMIZERS]


def costs(task: Task) -> list[Row]:
    task = task._replace(most_steps=min(task.most_steps, 6 * PERIOD * BLOCK), target=0)
    return [{"optimizer": n, **step_cost([runner(task, n)(1e-3, 0)])} for n in ("adamw", "soap")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/preconditioners.json"))
    parser.add_argument("--steps", type=int, help="the most steps of a run, in place of its own")
    options = parser.parse_args()
    tasks = {n: t._replace(most_steps=options.steps or t.most_steps) for n, t in TASKS.items()}
    report = {"machine": in_new_process(machine)}
    print(json.dumps(report["machine"]))
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    for name, task in tasks.items():
        print(f"\n{name}: to a validation loss of {task.target} in at most {task.most_steps} steps")
        publish(name, in_new_process(comparison, task), report, options.out)
    del os.environ["OPENBLAS_NUM_THREADS"]
    print("\ntransformer, with OpenBLAS's default threads")
    publish("default threads", in_new_process(costs, tasks["transformer"]), report, options.out)


if __name__ == "__main__":
    main()
