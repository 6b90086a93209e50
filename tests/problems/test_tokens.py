"""Token labels, padding, augmentation and the running loss, beside loops written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import xarray
from scipy.special import log_softmax

import implicit_norms as inorm
from tests.frameworks import framework
from tests.oracles import gaussian

RNG, KEY = np.random.default_rng(0), jax.random.key(4)
TOKENS, TABLE = RNG.integers(5, size=(8, 6)), gaussian(0, 5, 5)
# Sequences of different lengths, two of them empty.
PADDING = np.arange(6) >= np.array([6, 0, 3, 1, 0, 5, 2, 6])[:, None]
LABELS = RNG.integers(1, 5, size=(8, 6))


def bigram(table, tokens):
    return table[tokens]


@pytest.mark.parametrize("ignored", [-100, 0, None])
@pytest.mark.parametrize("weighted", [False, True])
def test_loss_gradient_and_accuracy_are_means_over_the_labels_that_count(ignored, weighted):
    labels = LABELS if ignored is None else np.where(PADDING, ignored, LABELS)
    weight = np.arange(8.0) if weighted else None
    options = {"ignore_label": ignored, "sample_weight": weight, "validation": (TOKENS, labels)}
    problem = inorm.ModelProblem(bigram, TABLE, TOKENS, labels, "softmax", **options)
    names = ["train_loss", "train_accuracy", "validation_loss", "validation_accuracy"]
    run = inorm.train(problem, optax.sgd(1.0), steps=1, metrics=names)

    logs, hot, counts = log_softmax(TABLE[TOKENS], -1), np.eye(5)[LABELS], labels != ignored
    shares = counts * (np.ones(8) if weight is None else weight)[:, None]
    values = -np.sum(logs * hot, -1), logs.argmax(-1) == LABELS
    expected = [np.average(each, weights=w) for w in (shares, counts) for each in values]
    np.testing.assert_allclose([run.metrics[name][0] for name in names], expected, rtol=1e-5)
    np.testing.assert_allclose(problem.validation_loss(problem.w0), expected[2], rtol=1e-5)
    np.testing.assert_allclose(problem.linearize().train_loss(np.zeros(25)), expected[0], rtol=1e-5)
    gradient = np.zeros((5, 5))
    np.add.at(gradient, TOKENS, (np.exp(logs) - hot) * shares[..., None] / shares.sum())
    np.testing.assert_allclose(run.params, TABLE - gradient, atol=1e-6)


def test_a_batch_of_padding_with_any_logits_takes_no_step():
    labels = np.where(PADDING, -100, LABELS)[1:3]
    model = lambda table, x: table[x[..., 0]] + jnp.where(x[..., 1:] < 0, jnp.nan, 0)
    x = np.stack([TOKENS[1:3], labels], -1)
    problem = inorm.ModelProblem(model, TABLE, x, labels, "softmax", ignore_label=-100)
    metrics = ["batch_loss", "train_accuracy"]
    run = inorm.train(problem, optax.sgd(0.1), steps=2, batch_size=1, key=KEY, metrics=metrics)
    assert min(run.metrics["batch_loss"][1:]) == 0 and not run.diverged
    assert np.isfinite(run.params).all() and np.isfinite(run.metrics["train_accuracy"]).all()


@pytest.mark.parametrize(
    "labels, options, message",
    [
        (np.where(PADDING, -100, LABELS), {}, "ignore_label=-100"),
        (LABELS + 1, {}, "from 0 to 4"),
        (LABELS / 2, {}, "from 0 to 4"),
        (LABELS[:, :5], {}, "logits have shape"),
        (0 * LABELS, {"ignore_label": 0}, "Every label"),
        (LABELS, {"ignore_label": 0.5}, "whole number"),
        (LABELS, {"ignore_label": 0, "loss": "squared"}, "needs loss"),
        (LABELS, {"augment": lambda key, x, y: x}, "must return"),
        (LABELS, {"augment": lambda key, x, y: (x[:1], y[:1])}, "keep that shape"),
        (LABELS, {"augment": lambda key, x, y: (x, y / 2)}, "whole"),
    ],
)
def test_bad_labels_and_augmentations_are_named(labels, options, message):
    with pytest.raises(ValueError, match=message):
        problem = inorm.ModelProblem(
            bigram, TABLE, TOKENS, labels, **{"loss": "softmax", **options}
        )
        inorm.train(problem, optax.sgd(0.1), steps=1)


def test_the_fisher_matrix_of_a_token_model_has_a_softmax_at_each_position(x64):
    natural = inorm.natural_gradient(1.0, bigram, TOKENS, loss="softmax", damping=0.1)
    gradient = gaussian(1, 5, 5)
    step, _ = natural.update(gradient, natural.init(jnp.asarray(TABLE)), jnp.asarray(TABLE))
    for token, p in enumerate(np.exp(log_softmax(TABLE, -1))):
        fisher = np.sum(token == TOKENS) / 8 * (np.diag(p) - np.outer(p, p)) + 0.1 * np.eye(5)
        np.testing.assert_allclose(step[token], -np.linalg.solve(fisher, gradient[token]), 1e-6)


def by_hand(loss, params, x, y, size, steps, augment=None, optimizer=optax.adam(0.01)):
    """The last parameters and each step's loss, with the keys that the manual states."""

    @jax.jit
    def step(params, state, x, y):
        value, gradient = jax.value_and_grad(loss)(params, x, y)
        updates, state = optimizer.update(gradient, state, params)
        return optax.apply_updates(params, updates), state, value

    state, values = optimizer.init(params), []
    for index, rows in enumerate(np.asarray(inorm.batch_indices(KEY, len(y), size, steps))):
        key = jax.random.fold_in(jax.random.fold_in(KEY, 0x6175676D), index)
        pair = augment(key, x[rows], y[rows]) if augment else (x[rows], y[rows])
        params, state, value = step(params, state, *pair)
        values.append(value)
    return params, np.array(values)


X, Y = np.float32(gaussian(2, 8, 3)), np.float32(gaussian(3, 8))


def noisy(key, x, y):
    return x + jax.random.normal(key, x.shape), y


def noisy_problem(key=None):
    return inorm.ModelProblem(lambda w, x: x @ w, jnp.ones(3), X, Y, augment=noisy)


@pytest.mark.parametrize("size", [4, 8])
def test_augmentation_changes_the_steps_and_the_batch_loss_but_no_evaluation(size):
    loss = lambda w, x, y: jnp.mean((x @ w - y) ** 2) / 2
    options = {"record": [1, 7], "metrics": ["train_loss", "batch_loss"], "batch_size": size}
    run = inorm.train(noisy_problem(), optax.adam(0.01), steps=10, key=KEY, **options)
    params, values = by_hand(loss, jnp.ones(3), X, Y, size, 10, noisy)
    np.testing.assert_allclose(run.params, params, rtol=1e-5)
    np.testing.assert_allclose(run.metrics["train_loss"][-1], loss(params, X, Y), rtol=1e-5)
    means = [np.nan, *map(np.mean, np.split(values, [1, 5, 7]))]
    np.testing.assert_allclose(run.metrics["batch_loss"], means, rtol=1e-5)


@pytest.mark.mostly_slow
@pytest.mark.parametrize("problem", [noisy_problem, noisy_problem()], ids=["function", "fixed"])
def test_both_follow_the_seed_and_survive_a_resume(problem, tmp_path, stepped):
    def swept(steps, **options):
        options |= {"seeds": [4, 5], "record": [5], "metrics": ["batch_loss"], "keep_params": True}
        return inorm.sweep(problem, {"adam": optax.adam(0.01)}, steps=steps, **options)

    swept(10, checkpoint=tmp_path, keep_state=True)
    longer = swept(20, checkpoint=tmp_path, keep_state=True)
    assert sum(stepped) == 2 * 20
    xarray.testing.assert_allclose(longer, swept(20))
    run = inorm.train(noisy_problem(), optax.adam(0.01), steps=20, key=KEY)
    np.testing.assert_allclose(longer.params[0, 0], run.params, rtol=1e-5)
    assert not np.allclose(longer.params[0, 1], run.params, rtol=1e-3)


def assert_close(found, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.slow
def test_a_flax_transformer_matches_its_own_loop():
    nn = framework("flax.linen")

    class Transformer(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x = nn.Embed(5, 8)(tokens)
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            return nn.Dense(5)(x + nn.Dense(8)(nn.gelu(nn.Dense(16)(x))))

    def loss(params, x, y):
        losses = optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y.clip(0))
        return jnp.sum(losses * (y >= 0)) / jnp.maximum(jnp.sum(y >= 0), 1)

    model, labels, sgd = Transformer(), np.where(PADDING, -100, LABELS), optax.sgd(0.1, 0.5)
    start = model.init(KEY, TOKENS)
    problem = inorm.ModelProblem(model.apply, start, TOKENS, labels, "softmax", ignore_label=-100)
    run = inorm.train(problem, sgd, steps=8, batch_size=2, key=KEY)
    assert_close(run.params, by_hand(loss, start, TOKENS, labels, 2, 8, optimizer=sgd)[0])
    assert_close(run.metrics["train_loss"][-1], loss(run.params, TOKENS, labels))


@pytest.mark.slow
def test_an_equinox_cnn_matches_its_own_loop():
    eqx = framework("equinox")
    layers = [eqx.nn.Conv2d(2, 3, 3, key=KEY), eqx.nn.Lambda(jax.nn.relu), eqx.nn.MaxPool2d(2, 2)]
    model = eqx.nn.Sequential([*layers, eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(12, 4, key=KEY)])
    arrays, rest = eqx.partition(model, eqx.is_array)
    images, labels = np.float32(gaussian(4, 8, 2, 6, 6)), np.arange(8) % 4

    def flipped(key, x, y):
        return jnp.where(jax.random.bernoulli(key, shape=(len(x), 1, 1, 1)), x[..., ::-1], x), y

    def loss(arrays, x, y):
        logits = jax.vmap(eqx.combine(arrays, rest))(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    apply = lambda model, x: jax.vmap(model)(x)
    problem = inorm.ModelProblem(apply, model, images, labels, "softmax", augment=flipped)
    run = inorm.train(problem, optax.adam(0.01), steps=8, batch_size=4, key=KEY)
    expected, _ = by_hand(loss, arrays, images, labels, 4, 8, flipped)
    assert_close(eqx.filter(run.params, eqx.is_array), expected)


def test_a_resumed_run_draws_and_averages_as_one_long_run_does():
    options = {"key": KEY, "batch_size": 4, "metrics": ["batch_loss"], "record": [3, 6]}
    problem, adam = noisy_problem(), optax.adam(0.01)
    first = inorm.train(problem, adam, steps=7, **options)
    second = inorm.train(problem, adam, steps=6, resume=first, **options)
    loss = lambda w, x, y: jnp.mean((x @ w - y) ** 2) / 2
    params, values = by_hand(loss, jnp.ones(3), X, Y, 4, 13, noisy)
    np.testing.assert_allclose(second.params, params, rtol=1e-5)
    means = [np.nan, values[7:10].mean(), values[10:].mean()]
    np.testing.assert_allclose(second.metrics["batch_loss"], means, rtol=1e-5)
