"""Turns the data, features and network of a config into a problem for each seed."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from implicit_norms import ntk
from implicit_norms.core.memory import require_memory
from implicit_norms.experiments.building.networks import BY_QUADRATURE, build_network
from implicit_norms.experiments.building.sources import SPLITS, Sample
from implicit_norms.experiments.building.teachers import teacher_targets
from implicit_norms.experiments.schema.axes import with_axes
from implicit_norms.experiments.schema.config import Config
from implicit_norms.experiments.schema.keys import Settings
from implicit_norms.models.network import count_entries
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.problems.model import ModelProblem
from implicit_norms.solutions.max_margin import max_margin_solution


def _rows(data: Settings) -> dict[str, slice]:
    """Maps each split that has rows to their place in a sample."""
    ends = itertools.accumulate(data[split] for split in SPLITS)
    pairs = zip(SPLITS, ends, strict=True)
    return {split: slice(end - data[split], end) for split, end in pairs if data[split]}


def _draw(config: Config, key: jax.Array, data: Settings) -> tuple[Sample, Any]:
    """Returns a seed's examples, and its network's initial parameters if there is a network."""
    data_key, network_key, teacher_key, noise_key = jax.random.split(key, 4)
    images, clean, noisy, population, extras = config.source.draw(data_key, data)
    inputs = images
    if not config.network.get("channels"):
        inputs = inputs.reshape(len(inputs), -1)
    start = None
    if config.network:
        start = build_network(config.network).init(network_key, inputs.shape)[1]
        size = count_entries(start)
        require_memory(4 * size, f"A network of {size:,} parameters", "Narrow network.hidden.")
    if data["teacher"]:
        clean = teacher_targets(teacher_key, data, config.network, start, images, clean)
        noisy = clean + data["noise"] * jax.random.normal(noise_key, clean.shape)
    if config.training["loss"] != "squared":
        clean, noisy = (jnp.where(y > 0, 1, -1).astype(y.dtype) for y in (clean, noisy))
    return Sample(inputs, clean, noisy, population if config.has_teacher else {}, extras), start


def _features(config: Config, start: Any, inputs: jax.Array, train: slice) -> jax.Array:
    kind = config.features["kind"]
    if kind == "network":
        return inputs
    if kind == "raw":
        ones = jnp.ones((len(inputs), int(config.features["intercept"])), inputs.dtype)
        return jnp.concatenate([inputs, ones], axis=1)
    network = build_network(config.network)
    if kind == "empirical_ntk":
        return ntk.empirical_features(network.apply, start, inputs)
    # Quadrature multiplies the memory of every kernel entry by its number of points.
    batch_size = 1 if config.network["activation"] in BY_QUADRATURE else None
    return ntk.analytic_features(network.kernel, inputs[train], batch_size=batch_size)(inputs)


def precision(config: Config) -> Any:
    """The context to draw a config's problems in: a key gives other data in float64."""
    return jax.enable_x64(config.training["float64"] or bool(jax.config.read("jax_enable_x64")))


def problem_factory(config: Config, weights: Any = None) -> Callable[..., Problem]:
    """Returns the function from a seed's key, and the data's axes, to its problem.

    `weights` is a DataArray over seed and parameter. Each problem carries its seed's row.
    """
    apply = build_network(config.network).apply if config.network else None
    # Solved with the data, it is compiled and run once, not once for each optimizer.
    metrics, classifies = config.training["metrics"], config.training["loss"] != "squared"
    shares_margin = "max_margin_angle" in metrics or (classifies and "solution_angle" in metrics)

    def build(key: jax.Array, data: Settings) -> Problem:
        (sample, start), rows = _draw(config, key, data), _rows(data)
        X = _features(config, start, sample.inputs, rows["train"])
        splits: dict[str, Any] = {
            split: (X[at], (sample.clean if split == "test" else sample.noisy)[at])
            for split, at in rows.items()
        }
        x, y = splits.pop("train")
        extras = {"unlabeled": splits.pop("unlabeled", [None])[0], **sample.population}
        loss = config.training["loss"]
        if apply and config.features["kind"] == "network":
            return ModelProblem(apply, start, x, y, loss, **splits, **extras)
        if apply and config.features.get("offset"):
            offset = apply(start, sample.inputs).ravel()
            splits = {split: (*pair, offset[rows[split]]) for split, pair in splits.items()}
            extras["offset"] = offset[rows["train"]]
        carried = dict(sample.extras)
        if weights is not None:
            row = jnp.argmax(jax.random.key_data(key)[-1] == weights["seed"].values)
            carried["weights"] = jnp.asarray(weights.values)[row]
        if shares_margin:
            carried["max_margin"] = max_margin_solution(x, y)
        return LinearProblem(x, y, loss, **splits, **extras)._replace(extras=carried)

    return with_axes(build, config.data)
