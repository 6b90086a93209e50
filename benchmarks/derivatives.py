"""A hypergradient through `train`, beside hand-written scans. Run it on an idle machine."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits
from timing import in_new_process, peak_gigabytes, timed
from workloads import WORKLOADS, network

import implicit_norms as inorm

MLP, EXAMPLES, FEATURES = WORKLOADS[4], 100, 2200


class Case(NamedTuple):
    loss: str
    steps: int
    settings: tuple[float, float, float]  # the step size, the momentum and the decay
    decays: bool = False

    def optimizer(self, settings: jax.Array) -> optax.GradientTransformation:
        rate, momentum, decay = settings
        if self.loss == "softmax":
            return optax.adamw(rate, b1=momentum, weight_decay=decay)
        schedule = optax.linear_schedule(rate, 0.0, self.steps) if self.decays else rate
        return optax.chain(optax.add_decayed_weights(decay), optax.sgd(schedule, momentum))

    def data(self) -> tuple[Any, ...]:
        """The training pair, the validation pair and the start."""
        if self.loss == "softmax":
            x, y, start = MLP.data(0)
            pixels, digits = (array[MLP.n :] for array in load_digits(return_X_y=True))
            return (x, y), jax.device_put((pixels / 16, digits)), start
        rng = np.random.default_rng(0)
        X = rng.normal(size=(2 * EXAMPLES, FEATURES)) / FEATURES**0.5
        y = X @ rng.normal(size=FEATURES)
        y = y if self.loss == "squared" else np.sign(y)
        pairs = zip(np.split(X, 2), np.split(y, 2), strict=True)
        return jax.device_put((*pairs, np.zeros(FEATURES)))

    @property
    def batch_size(self) -> int | None:
        return MLP.batch_size if self.loss == "softmax" else None

    def mean_loss(self, params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        if self.loss == "softmax":
            return optax.softmax_cross_entropy_with_integer_labels(network(params, x), y).mean()
        if self.loss == "squared":
            return optax.l2_loss(x @ params, y).mean()
        return jax.nn.softplus(-y * (x @ params)).mean()


CASES = {
    "squared loss, constant step": Case("squared", 5000, (0.01, 0.9, 1e-3)),
    "squared loss, a linear decay": Case("squared", 5000, (0.01, 0.9, 1e-3), decays=True),
    "logistic loss": Case("logistic", 5000, (0.01, 0.9, 1e-3)),
    "an MLP on digits with AdamW": Case("softmax", 500, (0.003, 0.9, 1e-2)),
}


def by_library(case: Case, settings: jax.Array, data: Any) -> jax.Array:
    training, validation, start = data
    if case.loss == "softmax":
        problem: Any = inorm.ModelProblem(network, start, *training, case.loss, validation)
    else:
        problem = inorm.LinearProblem(*training, case.loss, validation, w0=start)
    run = inorm.train(
        problem,
        case.optimizer(settings),
        steps=case.steps,
        batch_size=case.batch_size,
        key=jax.random.key(0),
    )
    return problem.validation_loss(run.params)


def by_hand(wrap: Callable[..., Any]) -> Callable[..., jax.Array]:
    def validation_loss(case: Case, settings: jax.Array, data: Any) -> jax.Array:
        ((x, y), validation, start), optimizer = data, case.optimizer(settings)
        batches = None
        if case.batch_size:
            batches = inorm.batch_indices(jax.random.key(0), len(y), case.batch_size, case.steps)

        def step(carry: Any, rows: jax.Array | None) -> tuple[Any, None]:
            params, state = carry
            batch = (x, y) if rows is None else (x[rows], y[rows])
            gradient = jax.grad(case.mean_loss)(params, *batch)
            updates, state = optimizer.update(gradient, state, params)
            return (optax.apply_updates(params, updates), state), None

        last, _ = jax.lax.scan(wrap(step), (start, optimizer.init(start)), batches, case.steps)
        return case.mean_loss(last[0], *validation)

    return validation_loss


SIDES = {
    "library": by_library,
    "scan": by_hand(lambda step: step),
    "checkpointed scan": by_hand(lambda step: jax.checkpoint(step, prevent_cse=False)),
}


def measure(name: str, side: str, closed: bool = False) -> dict[str, Any]:
    jax.config.update("jax_enable_x64", True)
    case = CASES[name]
    # Data that are arguments are decomposed in every call, and those that are closed over once.
    data = case.data()
    gradient = jax.jit(jax.grad(lambda settings, data=data: SIDES[side](case, settings, data)))
    arguments = [jnp.asarray(case.settings), *([] if closed else [data])]
    first, value = timed(lambda: gradient(*arguments), 0)
    warm = timed(lambda: gradient(*arguments), 3)[0]
    return {"warm": warm, "first": first, "peak GB": peak_gigabytes(), "value": np.asarray(value)}


def main() -> None:
    for name in CASES:
        ours, *others = ({"side": side, **in_new_process(measure, name, side)} for side in SIDES)
        for other in others:
            np.testing.assert_allclose(ours["value"], other["value"], rtol=1e-6)
        peer = min(others, key=lambda other: other["warm"])
        row = {"workload": name, "peer": peer["side"]}
        for figure in ("warm", "first", "peak GB"):
            row |= {figure: ours[figure], f"peer {figure}": peer[figure]}
        row |= {f"{figure} speed-up": peer[figure] / ours[figure] for figure in ("warm", "first")}
        if CASES[name].loss != "softmax":
            closed = in_new_process(measure, name, "library", True)
            np.testing.assert_allclose(closed["value"], peer["value"], rtol=1e-6)
            row |= {f"{figure}, data closed over": closed[figure] for figure in ("warm", "first")}
        print(json.dumps(row, indent=1), flush=True)


if __name__ == "__main__":
    main()
