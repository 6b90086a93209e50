import jax
import numpy as np
import pytest
import scipy.special

from implicit_norms import ntk
from implicit_norms.data.datasets import load_dataset
from implicit_norms.experiments.building.networks import build_network
from implicit_norms.experiments.building.problem import draw, problem_factory
from implicit_norms.experiments.loading import load_config, parse_config
from tests.experiments.configs import SMALL, edited, with_network

KEY = jax.random.key(0)


def problem_of(text, key=KEY, **axes):
    return jax.jit(problem_factory(parse_config(text, "name")))(key, **axes)


def test_splits_are_disjoint_fresh_per_seed_and_scaled_by_the_training_rows():
    inputs, labels = load_dataset("wine")
    text = edited("train = 12", "train = 12\nvalidation = 5\npositive_classes = [1]")
    raw = problem_of(text.replace("train = 12", "train = 12\nstandardize = false"))
    rows = np.vstack([raw.X, raw.validation.X, raw.unlabeled, raw.test.X])
    found = np.abs(rows[:, None] - inputs[None]).sum(axis=2).argmin(axis=1)
    assert sorted(found) == list(range(178))
    np.testing.assert_array_equal(raw.test.y, np.where(labels[found[37:]] == 1, 1, -1))
    scaled, train = problem_of(text), inputs[found[:12]]
    expected = (inputs[found[37:]] - train.mean(axis=0)) / train.std(axis=0)
    np.testing.assert_allclose(scaled.test.X, expected, atol=1e-4)
    assert not np.allclose(problem_of(text, jax.random.key(1)).X, scaled.X)


def test_label_noise_spares_the_test_set():
    text = edited("train = 12", "train = 100\nlabel_noise = [0, 0.3]")
    clean, noisy = (problem_of(text, label_noise=level) for level in (0.0, 0.3))
    assert abs(np.mean(clean.y != noisy.y) - 0.3) < 4 * np.sqrt(0.3 * 0.7 / 100)
    np.testing.assert_array_equal(clean.test.y, noisy.test.y)


def test_gaussians_have_the_stated_covariance_teacher_and_noise():
    source = '"gaussian"\ndimension = 3\ncondition_number = 4\nnoise = 0.5'
    problem = problem_of(edited('"wine"', source, "train = 12", "train = 20000"))
    variances = np.array([4, 2, 1]) * 3 / 7
    np.testing.assert_allclose(problem.covariance.to_dense(), np.diag(variances), rtol=1e-5)
    np.testing.assert_allclose(np.var(problem.X, axis=0), variances, rtol=0.04)
    np.testing.assert_allclose(np.var(problem.y - problem.X @ problem.teacher), 0.25, rtol=0.04)
    assert problem.noise_variance == 0.25


def test_wine_ntk_features_are_the_gradients_of_a_true_sigmoid_network():
    config = load_config("wine-ntk")
    sample, ((W, b), _, (v, _)) = draw(config, KEY, config.data)
    x, W, b, v = (np.float64(array) for array in (sample.inputs[:50], W, b, v))
    hidden = scipy.special.expit(x @ W / np.sqrt(13) + b)
    slopes = hidden * (1 - hidden) * v.T / 10
    by_weight = (x[:, :, None] * slopes[:, None] / np.sqrt(13)).reshape(50, -1)
    problem = jax.jit(problem_factory(config))(KEY)
    expected = np.hstack([by_weight, slopes, hidden / 10, np.ones((50, 1))])
    np.testing.assert_allclose(problem.X, expected, atol=1e-6)
    assert problem.unlabeled.shape == (50, 1501) and problem.test.X.shape == (78, 1501)
    other = draw(config, jax.random.key(1), config.data)[1]
    assert not np.allclose(other[0][0], W)


@pytest.mark.slow
def test_an_offset_makes_the_linear_problem_start_where_the_network_does():
    network = problem_of(with_network("network", "hidden = [5]"))
    text = with_network("empirical_ntk", "hidden = [5]")
    linear = problem_of(text.replace("[network]", "offset = true\n[network]"))
    np.testing.assert_allclose(linear.offset, network.predict(network.w0, network.X), atol=1e-6)
    expected = network.predict(network.w0, network.test.X)
    np.testing.assert_allclose(linear.test.offset, expected, atol=1e-6)


def test_analytic_features_of_a_linear_network():
    raw = problem_of(SMALL)
    problem = problem_of(with_network("analytic_ntk", "weight_std = 2\nbias_std = 0.5"))
    # In the NTK parameterisation, each layer's scale multiplies its gradient.
    expected = 4 * raw.test.X @ raw.X.T / 13 + 0.25
    np.testing.assert_allclose(problem.test.X @ problem.X.T, expected, atol=1e-3)


@pytest.mark.parametrize(
    "network",
    [
        'channels = [2048]\nactivation = "sigmoid"',
        'channels = [2048]\npooling = "average"\nkernel_size = 2',
    ],
)
def test_wide_convolutional_networks_approach_their_analytic_kernels(network):
    config = parse_config(with_network("network", network, '"wine"', '"digits"'), "name")
    sample, start = draw(config, KEY, config.data)
    built, x = build_network(config.network), sample.inputs[:3]
    limit = jax.jit(lambda x: built.kernel(x, None, "ntk"))(x)
    # Four times the relative scale of a mean of 2048 squared Gaussians.
    tolerance = 4 * np.sqrt(2 / 2048)
    np.testing.assert_allclose(ntk.empirical_kernel(built.apply, start, x), limit, rtol=tolerance)


@pytest.mark.slow
def test_a_trained_teacher_learns_the_source_labels():
    data = 'train = 12\nteacher = "trained"\nteacher_steps = [0, 300]\nteacher_hidden = [30]'
    text = with_network("network", "hidden = [2]", "train = 12", data)
    labels = problem_of(SMALL).test.y
    early, late = (problem_of(text, teacher_steps=steps).test.y for steps in (0, 300))
    assert np.mean((late - labels) ** 2) < 0.2 * np.mean((early - labels) ** 2)


def test_a_fisher_teacher_lies_at_the_stated_distance_from_a_linear_student():
    data = 'train = 178\nteacher = "fisher"\nalignment = -1\nteacher_distance = 0.5'
    text = with_network("network", "", "train = 12\nunlabeled = 20", data, "test_", "train_")
    problem = problem_of(text)
    np.testing.assert_allclose(problem.train_loss(problem.w0), 0.5**2 / 2, rtol=1e-4)
