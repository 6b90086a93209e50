#!/usr/bin/env bash
# The numerical tests and the benchmarks on a GPU or TPU: benchmarks/accelerator.sh cuda|tpu
set -euo pipefail
cd "$(dirname "$0")/.."
platform=${1:?usage: benchmarks/accelerator.sh cuda|tpu}
python=${PYTHON:-.venv/bin/python}
# Naming the platform makes JAX fail if it is absent, where it would fall back to the CPU.
export JAX_PLATFORMS=$platform,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false
"$python" -c 'import jax, sys; print(jax.devices()); sys.exit(jax.default_backend() == "cpu" and "JAX finds no accelerator.")'
status=0
# The tests would otherwise turn the compiler's optimisations off.
XLA_FLAGS=${XLA_FLAGS:-} JAX_DISABLE_MOST_OPTIMIZATIONS=0 \
  "$python" -m pytest -q tests/{geometry,solutions,transforms,training,ntk,theory} \
  tests/sweeps/test_{routes,sweep}.py || status=$?
"$python" benchmarks/sweeps.py --fill "${FILL:-8}" --tables peers memory steps \
  --out "results/benchmarks-$platform.json"
exit $status
