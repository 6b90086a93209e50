"""A record costs what its metrics need, and chunks change no number."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit, log_softmax

import implicit_norms as inorm
from implicit_norms.problems import model as models
from implicit_norms.tracing import programs
from implicit_norms.tracing.rows import treats_rows_apart
from tests.frameworks import framework
from tests.oracles import gaussian

W, KEY = np.float32(gaussian(0, 6, 6)), jax.random.key(0)
CHOICES = np.array([1, 0, 3])
APART = {
    "mlp": lambda x: jax.nn.gelu(x @ W) @ W,
    "layer norm": lambda x: jax.nn.standardize(x, axis=-1),
    "attention": lambda x: jax.nn.softmax(x @ x.mT) @ x,
    "merged": lambda x: (x.reshape(-1, 6) @ W).reshape(len(x), -1),
    "time first": lambda x: jax.lax.scan(
        lambda h, x: (jnp.tanh(h @ W + x), None), 0 * x[:, 0], x.swapaxes(0, 1)
    )[0],
    "convolution": lambda x: jax.lax.conv(x, jnp.ones((2, 4, 3)), (1,), "SAME"),
    "pooling": lambda x: jax.lax.reduce_window(
        x, -np.inf, jax.lax.max, (1, 2, 2), (1, 2, 2), "VALID"
    ),
    "lookup": lambda x: jnp.asarray(W)[x.argmax(-1)][:, CHOICES],
    "picked": lambda x: jnp.take_along_axis(x, x.argmax(-1)[..., None], -1),
    "along time": lambda x: jnp.pad(jnp.sort(x, 1).cumsum(1)[:, ::-1], ((0, 0), (1, 0), (0, 0))),
}
COUPLED = {
    "batch norm": lambda x: x - x.mean(0),
    "its length": lambda x: x / len(x),
    "its length, inside": lambda x: jax.jit(lambda x: x * np.full(6, len(x)))(x),
    "position": lambda x: x + jnp.arange(len(x))[:, None, None],
    "running sum": lambda x: x.cumsum(0),
    "rolled": lambda x: jnp.roll(x, 1, 0),
    "reversed": lambda x: x[::-1],
    "sorted": lambda x: jnp.sort(x, 0),
    "ranked": lambda x: jax.lax.top_k(x.T, len(x))[0].T,
    "shifted": lambda x: jax.lax.pad(x, 0.0, ((1, -1, 0), (0, 0, 0), (0, 0, 0))),
    "contrastive": lambda x: (x[:, 0] @ x[:, 0].T).sum(1),
    "scrambled": lambda x: x.reshape(24, len(x)).sum(0),
    "permuted": lambda x: x[x[:, 0].argmax(-1)],
    "first row": lambda x: x - x[0],
    "halves": lambda x: x.reshape(-1, 6)[: len(x)],
    "noise": lambda x: x + jax.random.normal(KEY, x.shape),
    "over rows": lambda x: jax.lax.scan(lambda h, x: (h + x, h), jnp.zeros((4, 6)), x)[1],
    "smoothed": lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, (3, 1, 1), (1, 1, 1), "SAME"),
    "by size": lambda x: x if len(x) < 10 else jnp.tanh(x),
    "if any is large": lambda x: jax.lax.cond(x.max() > 1, jnp.tanh, jnp.sin, x),
}


def shapes(rows):
    return (jax.ShapeDtypeStruct((rows, 4, 6), np.float32),)


@pytest.mark.parametrize("name", [*APART, *COUPLED])
def test_rows_are_proved_apart_only_if_they_are(name):
    assert treats_rows_apart((APART | COUPLED)[name], shapes, 4, 24) == (name in APART)


@pytest.mark.slow
def test_the_usual_layers_of_flax_are_proved():
    nn = framework("flax.linen")
    layers = [
        nn.Conv(6, 3),
        nn.BatchNorm(use_running_average=True),
        nn.LayerNorm(),
        nn.GroupNorm(2),
    ]
    layers += [nn.MultiHeadAttention(2), nn.RNN(nn.GRUCell(6)), lambda x: nn.avg_pool(x, (2,))]
    model = nn.Sequential(layers)
    params = jax.jit(model.init)(KEY, jnp.ones((1, 4, 6)))
    assert treats_rows_apart(model.apply, lambda rows: (params, *shapes(rows)), 4, 24)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(models, "_CHUNK_BYTES", {"cpu": 400, "accelerator": 400})


RNG = np.random.default_rng(0)
TOKENS, LABELS = RNG.integers(6, size=(53, 4)), RNG.integers(-1, 6, size=(53, 4))


def bigram(table, tokens):
    return table[tokens]


def centred(table, tokens):
    return table[tokens] - table[tokens].mean(0)


def masked_mean(logits, labels):
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
    return jnp.mean(losses, where=labels >= 0)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("how", ["train", "function"])
@pytest.mark.parametrize(
    "model, loss, chunks",
    [
        (bigram, "softmax", (4, True)),
        (bigram, masked_mean, (4, False)),
        (centred, "softmax", (53, False)),
    ],
)
def test_chunks_give_the_numbers_of_the_whole_split(model, loss, chunks, how, small_chunks):
    weight = np.linspace(0, 1, 53) if loss == "softmax" else np.ones(53)

    def problem(key=None):
        options = {"ignore_label": -1, "sample_weight": weight} if loss == "softmax" else {}
        return inorm.ModelProblem(
            model, W, TOKENS, LABELS, loss, test=(TOKENS[5:], LABELS[5:]), **options
        )

    assert problem().chunks(53) == chunks
    names = ["train_loss", "train_accuracy", "test_loss", "test_accuracy"]
    if how == "train":
        params, found, *_ = inorm.train(problem(), optax.sgd(1.0), steps=2, metrics=names)
    else:
        result = inorm.sweep(
            problem, {"a": optax.sgd(1.0)}, steps=2, metrics=names, keep_params=True
        )
        params, found = result.params.values.reshape(6, 6), result.isel(optimizer=0, seed=0)
    expected = []
    for rows, weights in ((slice(None), weight[:, None]), (slice(5, None), 1)):
        logs, labels = log_softmax(model(np.float64(params), TOKENS[rows]), -1), LABELS[rows]
        for values in (
            -np.take_along_axis(logs, labels[..., None], -1)[..., 0],
            logs.argmax(-1) == labels,
        ):
            expected.append(np.average(values, weights=weights * (labels >= 0)))
    np.testing.assert_allclose([found[name][-1] for name in names], expected, rtol=1e-5)


def test_a_derivative_passes_through_the_chunks(small_chunks, x64):
    problem = inorm.ModelProblem(bigram, np.float64(W), TOKENS, LABELS, "softmax", ignore_label=-1)
    last = lambda rate: inorm.train(problem, optax.sgd(rate), steps=1).metrics["train_loss"][-1]
    gradient = jax.grad(problem.train_loss)(problem.w0)
    ends = [problem.train_loss(problem.w0 - rate * gradient) for rate in (0.9999, 1.0001)]
    np.testing.assert_allclose(jax.grad(last)(1.0), (ends[1] - ends[0]) / 2e-4, rtol=1e-6)


@pytest.mark.parametrize("metric", ["batch_loss", "validation_loss"])
def test_a_record_makes_no_pass_over_training_data_that_no_metric_reads(metric):
    sizes = set()
    model = lambda w, x: sizes.add(len(x)) or x @ w
    x, y = gaussian(1, 50, 6), gaussian(2, 50)
    problem = inorm.ModelProblem(model, np.zeros(6), x, y, validation=(x[:9], y[:9]))
    sizes.clear()
    options = {"steps": 30, "batch_size": 5, "metrics": [metric]}
    result = inorm.sweep(problem, {"sgd": optax.sgd}, {"learning_rate": [0.1, 3.0]}, **options)
    assert sizes == ({5} if metric == "batch_loss" else {5, 9})
    assert result.diverged.values.ravel().tolist() == [False, True]


def test_working_memory_does_not_grow_with_the_outputs_of_all_the_data():
    tokens = RNG.integers(200, size=(20_000, 8))
    problem = inorm.ModelProblem(bigram, np.zeros((200, 200)), tokens, tokens, "softmax")
    inorm.sweep(problem, {"sgd": optax.sgd(0.1)}, steps=0, batch_size=4)
    logits = 4 * tokens.size * 200
    assert next(reversed(programs._compiled.values())).working_bytes < logits / 10


DERIVATIVES = ["gradient_norm", "sharpness", {"alignment": inorm.metrics.alignment()}]


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_metrics_of_derivatives_are_the_same_in_chunks(loss, small_chunks, x64):
    x, y, w = gaussian(1, 101, 6), np.sign(gaussian(2, 101)), gaussian(3, 6)
    weight = np.linspace(0, 2, 101)
    penalty = (lambda w: w @ w / 2) if loss == "squared" else None
    options = {"sample_weight": weight, "penalty": penalty}
    problem = inorm.ModelProblem(lambda w, x: (x * w[None]).sum(1), w, x, y, loss, **options)
    assert problem.chunks(101).size < 101
    found = inorm.train(problem, optax.sgd(0.1), steps=0, metrics=DERIVATIVES).metrics
    wrong = expit(-y * (x @ w))
    slopes, bends = (x @ w - y, 1) if loss == "squared" else (-y * wrong, wrong * (1 - wrong))
    gradient = (weight * slopes) @ x / 101 + (loss == "squared") * w
    hessian = (x.T * weight * bends) @ x / 101 + (loss == "squared") * np.eye(6)
    length = np.linalg.norm(gradient)
    expected = length, np.linalg.eigvalsh(hessian)[-1], -w @ gradient / length / np.linalg.norm(w)
    np.testing.assert_allclose(np.ravel(list(found.values())), expected, 1e-8)


@pytest.mark.parametrize("metric", DERIVATIVES, ids=["gradient_norm", "sharpness", "alignment"])
def test_metrics_of_derivatives_keep_the_activations_of_one_chunk(metric):
    x, layers = gaussian(1, 40_000, 2), [gaussian(2, 2, 1000), gaussian(3, 1000)]
    model = lambda layers, x: jnp.tanh(x @ layers[0]) @ layers[1]
    problem = inorm.ModelProblem(model, layers, x, x[:, 0] > 0, "logistic")
    run = lambda problem: inorm.train(problem, optax.sgd(0.1), steps=0, metrics=metric).metrics
    memory = jax.jit(run).lower(problem).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * len(x) * 1000 / 2


@pytest.mark.parametrize("chosen", [None, "highest"])
def test_a_networks_own_products_follow_jaxs_precision(chosen):
    def run(x):
        problem = inorm.ModelProblem(lambda w, x: jnp.tanh(x @ w), jnp.ones(6), x, np.ones(6))
        return inorm.train(problem, optax.adam(0.1), steps=4)[:2]

    with jax.default_matmul_precision(chosen):
        text = jax.export.export(jax.jit(run), platforms=["cuda"])(W).mlir_module()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert len(products) >= 3 and {"HIGHEST" in line for line in products} == {bool(chosen)}
