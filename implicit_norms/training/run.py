"""What `train` returns, and how a later call goes on from it."""

from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from implicit_norms.core.checks import is_concrete, require
from implicit_norms.core.flatten import cast_like
from implicit_norms.core.pytrees import Extended
from implicit_norms.core.types import Params, PyTree
from implicit_norms.models.network import Settings, with_settings, without_settings
from implicit_norms.problems.base import Problem
from implicit_norms.problems.stepping import Progress, first_progress
from implicit_norms.tracing.staging import trace
from implicit_norms.transforms.base import Transformation

_Run = TypeVar("_Run", bound="Run")


class _Fields(NamedTuple):
    params: Params
    metrics: dict[str, PyTree]
    steps: jax.Array
    diverged: jax.Array


class Run(Extended, _Fields):  # type: ignore[misc]
    """What `train` returns. It unpacks as (params, metrics, steps, diverged).

    Orbax stores it as it is. The target to restore it to can be `jax.eval_shape` of the same call,
    with `route="general"`.

    A shortcut cannot recover `opt_state` for the full-matrix methods, `accelerated_pgd`, or a
    momentum in `steepest_descent` or in a chain that has a preconditioner. Nor can it for a state
    with a part that no update reads, unless that is a count or a schedule's value, as in
    `optax.inject_hyperparams`, and the run has at most a million steps.

    Attributes:
        params: the final parameters, shaped like `problem.w0`. An Equinox module gets its
            activations and other settings back, so that it can be called.
        metrics: each metric by name, with the recorded steps along its first axis. One that
            returns a pytree is a dictionary of such arrays, by leaf path.
        steps: the recorded steps, a vector of integers.
        diverged: whether the last loss is not finite, or a million times the first.
        state: the model's final state, or None if it has none.
        opt_state: the optimizer's final state, which `resume=` needs. It is None after a shortcut
            that cannot recover it; `route="general"` always keeps it.
    """

    state: PyTree = None
    opt_state: PyTree = None
    # What the optimizer updates, if it scores other weights than those.
    _trained: PyTree = None
    _settings: Settings = ()

    __replace__ = Extended._replace  # noqa: SLF001

    def _flatten(self) -> tuple[list[tuple[PyTree, PyTree]], PyTree]:
        arrays = self._replace(params=without_settings(self.params, self._settings))
        vars(arrays).pop("_settings", None)
        children, names = super(Run, arrays)._flatten()
        return children, (names, self._settings)

    @classmethod
    def _unflatten(cls, structure: PyTree, children: PyTree) -> Self:
        names, settings = structure
        return showing_settings(super()._unflatten(names, children), settings)


def showing_settings(run: _Run, settings: Settings) -> _Run:
    # A traced function may return `params` alone, and can return nothing but arrays.
    params = with_settings(run.params, settings) if is_concrete(run.params) else run.params
    return run._replace(params=params, _settings=settings)


def progress_of(run: Run, problem: Problem, optimizer: Transformation) -> Progress:
    """Where the run stopped, once that is known to suit this problem and optimizer."""
    if not isinstance(run, Run):
        raise TypeError(f"resume must be a run that train returned, not a {type(run).__name__}.")
    wanted = trace(lambda: first_progress(problem, optimizer, jax.random.key(0))).shapes
    require(
        run.opt_state is not None or wanted.opt_state is None,
        "This run cannot be resumed, since it has no opt_state. Its shortcut could not recover "
        "that for this optimizer. Train its first part with route='general'.",
    )
    params, trained = without_settings(run.params, problem.settings), run._trained  # noqa: SLF001
    found = Progress(params if trained is None else trained, run.opt_state, run.state)
    for part, given, like in (
        ("parameters", params, problem.w0),
        ("model state", found.state, wanted.state),
        ("optimizer state", found.opt_state, wanted.opt_state),
    ):
        if _layout(given) != _layout(like):
            raise ValueError(
                f"The run to resume has {part} of {_layout(given)}, but this call needs "
                f"{_layout(like)}. Its optimizer and problem may differ in their numbers, but not "
                "in their kind or their shapes."
            )
    return cast_like(jax.tree.map(jnp.asarray, found), wanted)


def _layout(tree: PyTree) -> tuple[PyTree, list[tuple[int, ...]]]:
    return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]
