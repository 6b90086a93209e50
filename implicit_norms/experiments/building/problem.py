"""Turns the data, features and network of a config into a problem for each seed.

`draw` gives the seed's examples and its initial network, `_features` maps all the examples at once,
and the rows are then cut into splits. A trained network becomes a `ModelProblem`, and everything
else a `LinearProblem`, which is what lets a sweep take its shortcuts.

An optimizer's factory and a metric are given nothing but the problem. So whatever else they need of
a seed, such as its prior or its maximum margin, travels in the problem's `extras`.
"""

import contextlib
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import xarray as xr

from implicit_norms import ntk
from implicit_norms.core.memory import require_memory
from implicit_norms.core.types import Key, Params, PyTree
from implicit_norms.experiments.building.metrics import solved_shares
from implicit_norms.experiments.building.networks import BY_QUADRATURE, StaxNetwork, build_network
from implicit_norms.experiments.building.sampling import DataSource, Sample
from implicit_norms.experiments.building.teachers import TeacherKeys
from implicit_norms.experiments.schema.config import Config
from implicit_norms.experiments.schema.keys import with_axes
from implicit_norms.problems.base import Problem
from implicit_norms.problems.linear import LinearProblem
from implicit_norms.problems.model import ModelProblem
from implicit_norms.solutions.max_margin import max_margin_solution


def _rows(data: DataSource) -> dict[str, slice]:
    """Maps each split that has rows to their place in a sample."""
    pairs = zip(data.sizes.items(), itertools.accumulate(data.sizes.values()), strict=True)
    return {split: slice(end - size, end) for (split, size), end in pairs if size}


def _network(config: Config, sample: Sample) -> StaxNetwork:
    """Under softmax a trained network has an output for each class. Features are those of one."""
    assert config.network is not None
    several = config.training.softmax and config.features.kind == "network"
    return build_network(config.network, sample.clean.shape[1] if several else 1)


def draw(config: Config, key: Key, data: DataSource) -> tuple[Sample, Params]:
    """Returns a seed's examples, and its network's initial parameters if there is a network.

    The inputs are shaped for the network, or else flat, and the targets are final: the teacher's if
    there is one, and signs if the loss takes two classes. `data` is the config's table at one point
    of its axes.
    """
    data_key, network_key, teacher_key, noise_key = jax.random.split(key, 4)
    sample = data.draw_classes(data_key) if config.training.softmax else data.draw(data_key)
    images, clean, noisy, population, extras = sample
    inputs, start = images.reshape(len(images), -1), None
    if config.network:
        inputs, init = config.network.shaped(images), _network(config, sample).init
        start = init(network_key, inputs.shape)[1]
        size = sum(leaf.size for leaf in jax.tree.leaves(start))
        require_memory(4 * size, f"A network of {size:,} parameters", "Narrow network.hidden.")
        if isinstance(data, TeacherKeys):
            clean = data.outputs(teacher_key, config.network, start, images, clean)
            noisy = clean + data.noise * jax.random.normal(noise_key, clean.shape)
    if config.training.signed:
        clean, noisy = (jnp.where(y > 0, 1, -1).astype(y.dtype) for y in (clean, noisy))
    return Sample(inputs, clean, noisy, population if config.has_teacher else {}, extras), start


def _features(config: Config, start: Params, sample: Sample, train: slice) -> jax.Array:
    """The inputs of the model, for all splits. Analytic features rest on the `train` rows."""
    kind, inputs = config.features.kind, sample.inputs
    if kind == "network":
        return inputs
    if config.network is None:
        ones = jnp.ones((len(inputs), int(config.has_intercept)), inputs.dtype)
        return jnp.concatenate([inputs, ones], axis=1)
    network = _network(config, sample)
    if kind == "empirical_ntk":
        return ntk.empirical_features(network.apply, start, inputs)
    # Quadrature multiplies the memory of every kernel entry by its number of points.
    batch_size = 1 if config.network.activation in BY_QUADRATURE else None
    return ntk.analytic_features(network.kernel, inputs[train], batch_size=batch_size)(inputs)


def precision(config: Config) -> contextlib.AbstractContextManager[object]:
    """Returns the context to draw a config's problems in: a key gives other data in float64."""
    return jax.enable_x64(config.training.float64 or bool(jax.config.read("jax_enable_x64")))


def problem_factory(config: Config, weights: xr.DataArray | None = None) -> Callable[..., Problem]:
    """Returns the function from a seed's key, and the data's axes, to its problem.

    `weights` is a DataArray over seed and parameter, for an `equivalent` preconditioner. Each
    problem carries its seed's row, which it finds by the last word of its key: that is the seed
    itself.
    """
    # Solved with the data, it is compiled and run once, not once for each optimizer.
    training, metrics = config.training, config.training.metrics
    angles = {"max_margin_angle", "solution_angle"} if training.signed else {"max_margin_angle"}
    shares_margin = not training.softmax and not angles.isdisjoint(metrics)

    def build(key: jax.Array, data: DataSource) -> Problem:
        (sample, start), rows = draw(config, key, data), _rows(data)
        X = _features(config, start, sample, rows["train"])
        splits: dict[str, PyTree] = {
            split: (X[at], (sample.clean if split == "test" else sample.noisy)[at])
            for split, at in rows.items()
        }
        x, y = splits.pop("train")
        # `extras` are keywords of the problem's class, and `carried` becomes its own `.extras`.
        extras = {"unlabeled": splits.pop("unlabeled", [None])[0], **sample.population}
        loss = training.loss
        if config.features.kind == "network":
            apply = _network(config, sample).apply
            return ModelProblem(apply, start, x, y, loss, **splits, **extras)
        if config.has_offset:
            offset = _network(config, sample).apply(start, sample.inputs).ravel()
            splits = {split: (*pair, offset[rows[split]]) for split, pair in splits.items()}
            extras["offset"] = offset[rows["train"]]
        carried = dict(sample.extras)
        if weights is not None:
            row = jnp.argmax(jax.random.key_data(key)[-1] == weights["seed"].values)
            carried["weights"] = jnp.asarray(weights.values)[row]
        if training.start:
            shape = (x.shape[1], *y.shape[1:])
            extras["w0"] = carried["start"] = jnp.full(shape, training.start, x.dtype)
        if shares_margin:
            carried["max_margin"] = max_margin_solution(x, y)
        problem = LinearProblem(x, y, loss, **splits, **extras)
        return problem._replace(extras=carried | solved_shares(metrics, problem))

    return with_axes(build, config.data)
