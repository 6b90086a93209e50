"""How XLA is asked to compile a run for a CPU. Accelerators get its defaults."""

import platform

import numpy as np
from jax.extend import core

from implicit_norms.core.compiler import FUSION_OPTION
from implicit_norms.sweeps.traced_runs import TracedRun
from implicit_norms.tracing.programs import CompilerOptions
from implicit_norms.tracing.staging import type_of
from implicit_norms.tracing.summaries import all_equations, flops_of, summarise

# A CPU computes this many in less time, unoptimised, than optimising the program would take.
_FEW_ENTRIES = 2e7
_UNOPTIMISED = ("xla_backend_optimization_level", 0)

# XLA's default library for products, YNNPACK, wakes its threads for each one, and they then compete
# with the runs on the other cores. This option switches it off. The other library is slower on
# small products, in float64 and in convolutions, and is not measured off x86.
_PLAIN_PRODUCTS = (FUSION_OPTION, "")
_LARGE_PRODUCT_FLOPS = 2e5
_ON_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _entries(run: TracedRun) -> float:
    """The array entries that all of a job's runs compute, outside products and factorisations."""
    recorded, trajectory = run.settings.recorded, run.trajectory
    each = len(recorded) * summarise(trajectory.read.recipe.jaxpr).entries
    if trajectory.step is not None:
        step = summarise(trajectory.step.recipe.jaxpr)
        each += recorded[-1] * (step.entries + step.flops)  # small products are compiled too
    return run.instances.size * (summarise(run.jaxpr).entries + run.job.lane_count * each)


def _has_large_float32_products(step: core.Jaxpr) -> bool:
    equations = list(all_equations(step))
    products = [eqn for eqn in equations if eqn.primitive.name == "dot_general"]
    return (
        any(flops_of(eqn) >= _LARGE_PRODUCT_FLOPS for eqn in products)
        and all(type_of(eqn.outvars[0]).dtype == np.float32 for eqn in products)
        and not any(eqn.primitive.name == "conv_general_dilated" for eqn in equations)
    )


def compiler_options(run: TracedRun) -> CompilerOptions:
    if not run.settings.placement.on_cpu:
        return ()
    if _entries(run) <= _FEW_ENTRIES:
        return (_UNOPTIMISED,)
    step = run.trajectory.step
    if _ON_X86 and step is not None and _has_large_float32_products(step.recipe.jaxpr):
        return (_PLAIN_PRODUCTS,)
    return ()
