"""Metrics of how well a model fits: losses, accuracies and the population risk."""

import jax
import jax.numpy as jnp

from implicit_norms.losses.base import TokenSoftmax, mean_of
from implicit_norms.losses.targets import as_signs, leaves_targets_alone
from implicit_norms.problems.base import Problem, Split
from implicit_norms.routes.views import Reading, Snapshot, View
from implicit_norms.training.weight_metrics import linear_weights

SPLITS = ("train", "validation", "test")


def loss(name: str, view: View) -> Reading:
    return view.loss(view.problem.split(name))


def accuracy(name: str, view: View) -> Reading:
    problem, split = view.problem, view.problem.split(name)
    if isinstance(problem.criterion, TokenSoftmax):
        return _token_accuracy(view, split, problem.criterion)
    outputs, criterion, shape = view.outputs(split), problem.criterion, problem.output_shape
    classes = counted = None
    if criterion.targets == "classes":
        classes = jnp.argmax(split.y, axis=1)
    elif shape and split.y.shape[1:] == shape[:-1]:
        classes = split.y
        counted = (classes >= 0) & (classes < shape[-1])  # any other label is padding
    else:
        score = _two_class_accuracy(problem, split, name)

    def read(at: Snapshot) -> jax.Array:
        scores = outputs(at)
        if classes is None:
            share = score(scores)
        else:
            hits = jnp.argmax(scores, axis=-1) == classes
            share = jnp.mean(hits, dtype=scores.dtype, where=counted)
        return jnp.where(jnp.all(jnp.isfinite(scores)), share, jnp.nan)

    return read


def _token_accuracy(view: View, split: Split, loss: TokenSoftmax) -> Reading:
    classes, counts = view.classes(split), loss.counts(split.y)
    weight = view.problem.full_batch.weight if view.is_training(split) else None

    def read(at: Snapshot) -> jax.Array:
        predicted, finite = classes(at)
        hits = (counts & (predicted == split.y)).astype(view.problem.dtype)
        return jnp.where(jnp.all(finite | ~counts), mean_of(loss, hits, split.y, weight), jnp.nan)

    return read


def _two_class_accuracy(problem: Problem, split: Split, name: str) -> Reading:
    labels = [part.y for part in (problem.training_split, problem.validation, problem.test) if part]
    positive = as_signs(split.y, f"y, for {name}_accuracy", among=labels) > 0
    criterion, pool = problem.criterion, jnp.concatenate(labels).astype(problem.dtype)

    def is_positive(scores: jax.Array) -> jax.Array:
        if criterion.signed_labels:
            return scores > 0
        if not leaves_targets_alone(criterion):
            return scores > (pool.min() + pool.max()) / 2
        # Only the loss knows whether a score is a logit or an estimate of the label.
        ends = [jnp.full_like(split.y, end) for end in (pool.min(), pool.max())]
        low, high = (criterion.value(scores, end) for end in ends)
        return high < low if low.shape == scores.shape else scores > 0

    def score(scores: jax.Array) -> jax.Array:
        share = jnp.mean(is_positive(scores) == positive, dtype=scores.dtype)
        if scores.ndim == 2 and scores.shape[1] > 1:
            hits = jnp.argmax(scores, axis=1) == jnp.argmax(positive, axis=1)
            one_hot = jnp.all(jnp.sum(positive, axis=1) == 1)
            share = jnp.where(one_hot, jnp.mean(hits, dtype=scores.dtype), share)
        return share

    return score  # type: ignore[return-value]


def population_risk(view: View) -> Reading:
    problem, weights = linear_weights(view, "population_risk")
    covariance = problem.covariance
    if problem.teacher is None or covariance is None:
        raise ValueError("population_risk needs a problem with teacher= (and covariance=).")
    teacher = problem.weight_matrix(problem.teacher)
    noise = teacher.shape[1] * problem.noise_variance.astype(teacher.dtype)

    def read(at: Snapshot) -> jax.Array:
        error = weights(at) - teacher
        return jnp.sum(error * covariance.matmul(error)) + noise

    return read
