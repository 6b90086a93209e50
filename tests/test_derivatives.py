"""Every public function's derivatives against central differences, where formulas break.

The points have tied and zero entries, and repeated singular values. Each case moves all its
arguments along one random direction, in forward and in reverse mode.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import implicit_norms as inorm
from implicit_norms import ntk, potentials, synthetic, teachers, theory
from tests.oracles import gaussian, optax_loop

D = 4
EYE, ONES, ZEROS, V = np.eye(D), np.ones(D), np.zeros(D), gaussian(0, D)
# Orthonormal rows, so all singular values are equal, and one column is zero.
X, Y, LABELS = EYE[:3], np.array([1.0, 1.0, 0.0]), np.array([1, -1, 1])

# Types and results, work on the host, and functions whose results are whole numbers.
NOT_DIFFERENTIABLE = {
    *("Ball", "Loss", "Norm", "PrecisionWarning", "Preconditioner", "Span"),
    *("Learned", "Optimum", "RKHSSchedule", "Risk"),
    *("diagnose", "load_results", "read_table", "save_results", "select_best", "sweep"),
    *("halving", "restore", "sample_trials", "layer_norms", "network_profile"),
    *("batch_indices", "eigenvalues", "relative_margin", "stax"),
}
CASES = {}


def case(names, *args, slow=True, **options):
    def add(function):
        marks = [pytest.mark.slow] * slow
        CASES[names] = pytest.param(function, args, options, id=function.__name__, marks=marks)

    return add


def square(A):
    return A @ A.T


def network(w, x):
    return jnp.tanh(x @ w)


def gaussian_kernel(a, b, _=None):
    return jnp.exp(-jnp.sum((a[:, None] - b[None]) ** 2, axis=2))


def known(A, noise):
    return {"covariance": square(A), "prior": square(A), "noise_variance": noise}


@case(
    "as_preconditioner Dense Diagonal Kronecker LowRank MatrixFree inverse_covariance",
    EYE,
    ONES,
    ZEROS,
)
def preconditioners(A, diagonal, v):
    forms = [
        inorm.as_preconditioner(diagonal[0]),
        inorm.Dense(square(A)),
        inorm.Diagonal(diagonal),
        inorm.LowRank(A[:, :2]),
        inorm.Kronecker(square(A[:2]), diagonal[:2]),
        inorm.inverse_covariance(A[:3], damping=diagonal[0]),
    ]
    free = inorm.MatrixFree(lambda u: square(A) @ u, D)
    return [P.sqrt().apply(v + V) for P in forms] + [free.solve(v + V)]


@case("operator_norm layerwise_norm", X, 1.0)
def norms_of_layers(W, scale):
    pairs = ("rms", "rms"), ("l1", "rms"), ("rms", "linf")
    norm = inorm.layerwise_norm([inorm.operator_norm(*pair) for pair in pairs], [scale, 2, 3])
    w = [W, W**2, W.T]
    moves = *norm.steepest_direction(w), *norm.project_to_ball(w, 0.1)
    # The largest of equal singular values has no derivative.
    apart = [W + gaussian(1, *W.shape), *w[1:]]
    return [*moves, norm.norm(apart), norm.dual_norm(w)]


@case("lp_norm schatten_norm norm_ball data_span", X, 1.0, slow=False)
def norms_and_sets(W, radius):
    norms = inorm.lp_norm(4), inorm.schatten_norm(1), inorm.schatten_norm(np.inf)
    nearest = [inorm.norm_ball(radius / 2, norm=norm).project(W) for norm in norms]
    polar = norms[2].steepest_direction(W)
    return [*nearest, polar, norms[0].norm(W), norms[1].norm(W), inorm.data_span(W).project(V)]


@case("min_norm_solution ridge_solution pgd_iterate pgd_flow", X, Y, 0.5)
def closed_forms(X, y, t):
    paths = inorm.ridge_solution(X, y, t), inorm.pgd_iterate(X, y, t, 3), inorm.pgd_flow(X, y, t)
    return [inorm.min_norm_solution(X, y), *paths]


@case("max_margin_solution margin_preconditioner equivalent_preconditioner norm_profile", X, V)
def margins_and_equivalent_norms(X, w):
    found = inorm.max_margin_solution(X, LABELS)
    return [
        found.weights,
        inorm.equivalent_preconditioner(w, X, X @ w).apply(V),
        inorm.margin_preconditioner(w, X, np.sign(V[:3])).apply(V),
        inorm.norm_profile(w, X, X @ w, norms={"l2": None})["l2"],
    ]


# A difference of two solves is only as good as their gaps, over the step.
@case("", gaussian(1, 3, 6), gaussian(2, 3), step=3e-3, tolerance=2e-2)
def the_least_nuclear_norm(X, y):
    return inorm.min_norm_solution([X.reshape(3, 3, 2)], y, norm=inorm.schatten_norm(1))


@case("analytic_features misspecification", EYE, slow=False)
def kernels(x):
    features = ntk.analytic_features(gaussian_kernel, x)
    return [features(x), features(X + 0.5), ntk.misspecification(gaussian_kernel(x, x), V)]


@case("empirical_features empirical_kernel function_distance parameter_distance", ZEROS, X)
def empirical_kernels(w, x):
    return [
        ntk.empirical_features(network, w, x),
        ntk.empirical_kernel(network, w, x),
        ntk.function_distance(network, w, V, x),
        ntk.parameter_distance(w, V),
    ]


@case("jacobian_span", ZEROS, X)
def the_span_of_a_jacobian(w, x):
    return [inorm.jacobian_span(network, w, x).project(V)]


def two_steps(optimizers, X, y, w):
    loss = lambda w: jnp.mean((X @ w - y) ** 2) / 2
    return [optax_loop(optimizer, loss, w, 2)[0] for optimizer in optimizers]


@case(
    "pgd scale_by_preconditioner normalized_pgd armijo_pgd accelerated_pgd steepest_descent "
    "mirror_descent power hyperbolic entropy",
    *(X, Y, ONES, 0.3),
)
def first_order_methods(X, y, P, rate):
    optimizers = [
        inorm.pgd(rate, P),
        optax.chain(inorm.scale_by_preconditioner(P), optax.sgd(rate)),
        inorm.normalized_pgd(rate, P),
        inorm.armijo_pgd(rate, P),
        inorm.accelerated_pgd(rate, P),
        inorm.steepest_descent(rate, inorm.lp_norm(1.5), momentum=0.5),
        inorm.mirror_descent(rate, potentials.power(2)),
        inorm.mirror_descent(rate, potentials.hyperbolic(rate)),
    ]
    positive = two_steps([inorm.mirror_descent(rate, potentials.entropy())], X, y, ONES)
    return two_steps(optimizers, X, y, ZEROS) + positive


@case("project_to_span projected projected_pgd switch switch_to_gd", X, Y, 0.3)
def projections_and_switches(X, y, rate):
    span, sgd = inorm.data_span(X), optax.sgd(rate)
    optimizers = [
        optax.chain(sgd, inorm.project_to_span(span)),
        inorm.projected(sgd, inorm.norm_ball(rate)),
        inorm.projected_pgd(rate, None, span),
        inorm.switch(sgd, sgd, 1),
        inorm.switch_to_gd(sgd, rate, 1, project=span),
    ]
    return two_steps(optimizers, X, y, V)


@case("newton full_matrix_adagrad full_matrix_adam natural_gradient", X, Y, 0.3)
def curvature_methods(X, y, rate):
    optimizers = [
        inorm.newton(rate, damping=rate),
        inorm.full_matrix_adagrad(rate, eps=0.1),
        inorm.full_matrix_adam(rate, eps=0.1),
        inorm.natural_gradient(rate, network, X, damping=rate),
    ]
    return two_steps(optimizers, X, y, ZEROS)


@case("shampoo scale_by_shampoo soap scale_by_soap", gaussian(1, 3, D, 2), 0.3)
def kronecker_factored_methods(gradients, rate):
    """The left factor is singular at first. No singular values are tied, since SOAP jumps there."""

    def steps(optimizer):
        step = lambda state, g: optimizer.update(g, state, g)[::-1]
        return jax.lax.scan(step, optimizer.init(gradients[0]), gradients)[1]

    options = {"b1": rate, "b2": rate, "eps": rate, "weight_decay": rate}
    return [steps(inorm.shampoo(rate, graft="adam", **options)), steps(inorm.soap(rate, **options))]


@case("train LinearProblem ModelProblem student_problem trained", X, Y, 0.3)
def training(X, y, rate):
    linear, model = inorm.LinearProblem(X, y), inorm.ModelProblem(network, jnp.zeros(D), X, y)
    teacher = teachers.trained(model, optax.sgd(rate), 2)
    student = teachers.student_problem(
        jax.random.key(0), network, jnp.zeros(D), teacher, X, noise=rate
    )
    return [inorm.train(p, optax.sgd(rate), steps=2, record=1).params for p in (linear, student)]


@case("along_fisher", X, 0.3)
def a_teacher_along_the_fisher_matrix(x, alignment):
    teacher = teachers.along_fisher(
        jax.random.key(0), network, jnp.zeros(D), x, alignment=alignment
    )
    return [teacher(EYE)]


@case("aligned ill_conditioned rkhs separable_mixture", 0.0, 2.0)
def synthetic_problems(zero, two):
    key, sizes = jax.random.key(0), {"n": 3, "d": D, "test": 0}
    problems = [
        synthetic.aligned(key, alignment=zero, noise=two, **sizes),
        synthetic.ill_conditioned(key, spread=two, noise=two, **sizes),
        synthetic.rkhs(key, capacity=two, **sizes),
        synthetic.separable_mixture(key, separation=two, **sizes),
    ]
    return [jnp.append(problem.X, problem.y) for problem in problems]


@case("excess_risk best_stopping_time leave_one_out", X, EYE, Y, 0.5)
def risks_on_given_rows(X, A, y, noise):
    return [
        theory.excess_risk(X, time=noise, **known(A, noise)).total,
        theory.best_stopping_time(X, **known(A, noise)).value,
        theory.leave_one_out(X, y, ridge=noise).risk,
    ]


@case("asymptotic_risk best_interpolation transition_exponent", np.array([1.0, 1, 3, 3]), 0.5)
def asymptotic_risks(spectrum, noise):
    population = {"covariance": spectrum, "prior": 1.0, "noise_variance": noise}
    return [
        theory.asymptotic_risk(2, **population).total,
        theory.best_interpolation(2, **population).risk.total,
        theory.transition_exponent(2, covariance=spectrum),
    ]


@case(
    "optimal_preconditioner interpolated_preconditioner variance_optimal_preconditioner "
    "bias_optimal_preconditioner",
    *(X[:2], EYE, 0.5),
)
def chosen_preconditioners(X, A, noise):
    chosen = [
        theory.optimal_preconditioner(X, covariance=square(A), teacher=V, noise_variance=noise),
        theory.interpolated_preconditioner(square(A), noise, kind="geometric"),
        theory.variance_optimal_preconditioner(square(A)),
        theory.bias_optimal_preconditioner(square(A)),
    ]
    return [P.apply(ONES) for P in chosen]


@case("learn_preconditioner", X, 0.5)
def a_learned_preconditioner(X, noise):
    population = {"covariance": 1.0, "teacher": V, "noise_variance": noise}
    return [theory.learn_preconditioner(X, optax.sgd(0.1), steps=2, **population).history]


@case(
    "rademacher_bound vc_bound margin_bound exponential_margin_rate squared_hinge_margin_rate "
    "rkhs_regression rkhs_schedule",
    *(X, 0.5),
)
def bounds_and_kernel_regression(X, t):
    distinct = X * np.array([[1.0], [2.0], [3.0]])  # the largest of equal lengths has a kink
    return [
        theory.rademacher_bound(X, t),
        theory.vc_bound(X, t),
        theory.margin_bound(LABELS @ X, X, LABELS, t),
        theory.exponential_margin_rate(distinct, LABELS, t / 10, 10**6),
        theory.squared_hinge_margin_rate(distinct, LABELS, 10**4),
        theory.rkhs_regression(gaussian_kernel, X, Y, EYE, steps=3, unlabeled=X, damping=t),
        theory.rkhs_schedule(100, smoothness=t, capacity=2.0).damping,
    ]


@case("NAMES", X, np.array([1.0, -1.0, 2.0]), 0.5)
def the_named_metrics(X, y, rate):
    """Step 0 is left out, since some are NaN there. That must not spoil the later derivatives."""
    splits = {"validation": (2 * X, y), "test": (X[::-1], y), "teacher": ONES, "noise_variance": 1}
    of_labels = [name for name in inorm.metrics.NAMES if "accuracy" in name or "margin" in name]
    # The largest of equal eigenvalues, and the least of equal margins, have kinks.
    distinct = X * np.array([[1.0], [2.0], [3.0]]) + 0.1
    others = [name for name in inorm.metrics.NAMES if name not in (*of_labels, "sharpness")]
    runs = [
        inorm.train(problem, optax.adam(rate), steps=2, metrics=names)
        for problem, names in (
            (inorm.LinearProblem(X + 0.1, y, **splits), others),
            (
                inorm.LinearProblem(distinct, LABELS, "logistic", (X + 0.1, LABELS), (X, LABELS)),
                [*of_labels, "sharpness"],
            ),
        )
    ]
    return [values[1:] for run in runs for values in run.metrics.values()]


@case("alignment angle margin optimality sharpness", X, V, 0.5)
def the_metrics_with_arguments(X, direction, rate):
    distinct, P = X * np.array([[1.0], [2.0], [3.0]]) + 0.1, 1 + direction**2
    metrics = {
        name: getattr(inorm.metrics, name)(direction if name == "angle" else P)
        for name in ("alignment", "angle", "margin", "optimality", "sharpness")
    }
    problem = inorm.LinearProblem(distinct, LABELS, "logistic")
    run = inorm.train(problem, optax.sgd(rate), steps=2, metrics=metrics)
    layers = {"layers": inorm.metrics.layer_norms()}
    outputs = inorm.LinearProblem(distinct, gaussian(1, 3, 2))
    matrix_run = inorm.train(outputs, optax.sgd(rate), steps=2, metrics=layers)
    return [values[1:] for values in jax.tree.leaves((run.metrics, matrix_run.metrics))]


def test_every_public_name_has_a_case_or_no_derivative():
    modules = inorm, inorm.metrics, ntk, potentials, synthetic, teachers, theory
    public = {name for module in modules for name in module.__all__}
    public -= {module.__name__.split(".")[-1] for module in modules}
    assert public == NOT_DIFFERENTIABLE | set(" ".join(CASES).split())


@pytest.mark.parametrize("function, args, options", CASES.values())
def test_derivatives_equal_central_differences(function, args, options, x64):
    step, tolerance = options.get("step", 1e-5), options.get("tolerance", 1e-5)
    directions = [gaussian(90 + i, *np.shape(arg)) for i, arg in enumerate(args)]

    @jax.jit
    def along_the_line(t):
        at = lambda t: function(*(arg + t * v for arg, v in zip(args, directions, strict=True)))
        values, linear = jax.linearize(at, t)
        weights = [jnp.cos(jnp.arange(x.size) + 1.0).reshape(x.shape) for x in values]
        return values, linear(1.0), weights, jax.linear_transpose(linear, t)(weights)[0]

    _, forward, weights, reverse = along_the_line(0.0)
    ends = zip(along_the_line(step)[0], along_the_line(-step)[0], strict=True)
    expected = [(after - before) / (2 * step) for after, before in ends]
    for index, (slope, difference) in enumerate(zip(forward, expected, strict=True)):
        allowed = tolerance * np.linalg.norm(difference) + 1e-9
        assert np.linalg.norm(slope - difference) < allowed, f"result {index}"
    size = sum(np.abs(difference).sum() for difference in expected)
    assert abs(reverse - sum(map(np.vdot, weights, expected))) < tolerance * size
