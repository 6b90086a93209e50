"""The networks of `deep.py`, in plain JAX, with their data, and each as a call of the library."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import implicit_norms as inorm

CLASSES = 10
VOCABULARY, TOKENS, WIDTH, HEADS = 64, 32, 64, 4
IGNORED = -100


def _weights(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.normal(size=shape) / np.prod(shape[:-1]) ** 0.5


def _convolve(x: jax.Array, kernel: jax.Array, stride: int = 1) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", None, None, layout)


def cnn_start(rng: np.random.Generator, channels_first: bool) -> Any:
    kernels = [_weights(rng, 3, 3, *pair) for pair in ((3, 16), (16, 32), (32, 32))]
    layers = [
        (k.transpose(3, 2, 0, 1) if channels_first else k, np.zeros(k.shape[-1])) for k in kernels
    ]
    return layers, _weights(rng, 4 * 4 * 32, CLASSES)


def cnn(params: Any, x: jax.Array, channels_first: bool) -> jax.Array:
    """Three convolutions, each with a ReLU and 2 x 2 pooling by the maximum."""
    layers, head = params
    window = (1, 1, 2, 2) if channels_first else (1, 2, 2, 1)
    for kernel, bias in layers:
        if channels_first:
            x = jax.lax.conv(x, kernel, (1, 1), "SAME") + bias[:, None, None]
        else:
            x = _convolve(x, kernel) + bias
        x = jax.lax.reduce_window(jax.nn.relu(x), -jnp.inf, jax.lax.max, window, window, "VALID")
    return x.reshape(len(x), -1) @ head


def resnet_start(rng: np.random.Generator) -> tuple[Any, Any]:
    """The parameters, and the running means and variances."""
    sizes = {"stem": (3, 3, 3, 16)}
    for block, (before, after) in enumerate(((16, 16), (16, 32), (32, 64))):
        sizes |= {f"{block}a": (3, 3, before, after), f"{block}b": (3, 3, after, after)}
        sizes |= {f"{block}skip": (1, 1, before, after)} if block else {}
    layers = {n: (_weights(rng, *s), np.ones(s[-1]), np.zeros(s[-1])) for n, s in sizes.items()}
    statistics = {name: (np.zeros(size[-1]), np.ones(size[-1])) for name, size in sizes.items()}
    return (layers, _weights(rng, 64, CLASSES)), statistics


def resnet(params: Any, state: Any, x: jax.Array, key: Any, train: bool) -> tuple[jax.Array, Any]:
    """ResNet-8: a stem and three residual blocks, with batch normalisation."""
    (layers, head), state = params, dict(state)

    def layer(name: str, x: jax.Array, stride: int = 1) -> jax.Array:
        kernel, scale, shift = layers[name]
        x, moments = _convolve(x, kernel, stride), state[name]
        if train:
            moments = x.mean((0, 1, 2)), x.var((0, 1, 2))
            state[name] = optax.incremental_update(moments, state[name], 0.1)
        return (x - moments[0]) * jax.lax.rsqrt(moments[1] + 1e-5) * scale + shift

    x = jax.nn.relu(layer("stem", x))
    for block in range(3):
        branch = layer(f"{block}b", jax.nn.relu(layer(f"{block}a", x, 2 if block else 1)))
        x = jax.nn.relu(branch + (layer(f"{block}skip", x, 2) if block else x))
    return x.mean((1, 2)) @ head, state


def transformer_start(rng: np.random.Generator) -> Any:
    shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    blocks = [[_weights(rng, *shape) for shape in shapes] for _ in range(2)]
    tables = [rng.normal(size=(rows, WIDTH)) for rows in (VOCABULARY, TOKENS)]
    return tables, blocks, _weights(rng, WIDTH, VOCABULARY)


def transformer(params: Any, tokens: jax.Array) -> jax.Array:
    """Two causal blocks, normalised before attention and before the MLP."""
    (words, places), blocks, head = params
    x = words[tokens] + places
    for projections, mixing, up, down in blocks:
        heads = (jax.nn.standardize(x) @ projections).reshape(*tokens.shape, 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(heads, 3, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ mixing
        x += jax.nn.gelu(jax.nn.standardize(x) @ up) @ down
    return jax.nn.standardize(x) @ head


@dataclasses.dataclass(frozen=True)
class Workload:
    """Adam, with the validation loss at the start, halfway and at the end. One rate is `train`."""

    name: str
    model: str
    rates: int
    steps: int
    examples: int = 256
    batch_size: int = 32
    held_out: int = 64
    channels_first: bool = False

    @property
    def learning_rates(self) -> np.ndarray:
        return np.geomspace(1e-3, 1e-4, self.rates)

    @property
    def apply(self) -> Callable[..., Any]:
        plain = functools.partial(cnn, channels_first=self.channels_first)
        return {"cnn": plain, "resnet": resnet, "transformer": transformer}[self.model]

    def data(self) -> tuple[Any, Any, Any, Any]:
        """The start, the model's state, and the two splits. Both sides get them ready made."""
        rng, rows, state = np.random.default_rng(0), self.examples + self.held_out, None
        if self.model == "transformer":
            start = transformer_start(rng)
            text = rng.integers(VOCABULARY, size=(rows, TOKENS), dtype=np.int32)
            lengths = rng.integers(TOKENS // 2, TOKENS, size=(rows, 1))
            x, y = text, np.where(np.arange(TOKENS) < lengths, np.roll(text, -1, 1), IGNORED)
        else:
            x, y = rng.normal(size=(rows, 32, 32, 3)), rng.integers(CLASSES, size=rows)
            x = x.transpose(0, 3, 1, 2) if self.channels_first else x
            is_cnn = self.model == "cnn"
            start, state = (
                (cnn_start(rng, self.channels_first), None) if is_cnn else resnet_start(rng)
            )
        n = self.examples
        return jax.device_put((start, state, (x[:n], y[:n]), (x[n:], y[n:])))


WORKLOADS = {
    "cnn": Workload("train, CNN", "cnn", 1, 64),
    "cnn-first": Workload("train, CNN, channels first", "cnn", 1, 64, channels_first=True),
    "cnn-sweep": Workload("sweep, CNN, 4 step sizes", "cnn", 4, 32),
    "resnet": Workload("sweep, ResNet-8, 4 step sizes", "resnet", 4, 8),
    "transformer": Workload("sweep, transformer, 8 step sizes", "transformer", 8, 60, 1024, 16),
    "memory": Workload("sweep, transformer, 32,768 sequences", "transformer", 8, 60, 32_768, 16),
}


def by_library(workload: Workload) -> Callable[[], np.ndarray]:
    """The call that is timed makes the problem too. It returns the losses by rate and record."""
    start, state, (x, y), validation = workload.data()
    options = {"ignore_label": IGNORED} if workload.model == "transformer" else {}
    make, model = inorm.ModelProblem, (workload.apply, start)
    if state is not None:
        make, model = inorm.ModelProblem.stateful, (*model, state)
    shared: dict[str, Any] = {"steps": workload.steps, "batch_size": workload.batch_size}
    shared |= {"record": 2, "metrics": ["validation_loss"]}

    def call() -> np.ndarray:
        problem = make(*model, x, y, "softmax", validation=validation, **options)
        if workload.rates == 1:
            adam = optax.adam(workload.learning_rates.item())
            run = inorm.train(problem, adam, key=jax.random.key(0), **shared)
            return np.asarray(run.metrics["validation_loss"])[None]
        grid = {"learning_rate": workload.learning_rates}
        result = inorm.sweep(problem, {"adam": optax.adam}, grid, progress=False, **shared)
        return result.validation_loss.values.reshape(workload.rates, -1)

    return call
