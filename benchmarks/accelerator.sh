#!/usr/bin/env bash
# The numerical tests and the benchmarks on a GPU or TPU, from a bare checkout:
#   benchmarks/accelerator.sh cuda|tpu [PART...]
# It installs nothing: PYTHON must have JAX for the device and the package's other dependencies.
# The parts are listed most informative first. Each is stopped after 470 seconds, and writes into
# OUT as it goes. `cpu` in place of the device tries the script itself.
set -euo pipefail
cd "$(dirname "$0")/.."
platform=${1:?usage: benchmarks/accelerator.sh cuda|tpu [PART...]}
shift
python=${PYTHON:-python3}
out=${OUT:-results/$platform}
mkdir -p "$out"
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
export XLA_PYTHON_CLIENT_PREALLOCATE=false OPTIMISED_TESTS=1
# Naming the platform makes JAX fail if it is absent, where it would fall back to the CPU.
if [[ $platform == cpu ]]; then export JAX_PLATFORMS=cpu; else export JAX_PLATFORMS=$platform,cpu; fi
"$python" -c 'import jax; print(jax.__version__, jax.devices()[0].device_kind)' | tee "$out/device.txt"

tests=(-m pytest -v -p no:cacheprovider -m "not slow")
sweeps=(benchmarks/sweeps.py --fill "${FILL:-4}")
[[ $# -gt 0 ]] || set -- accuracy cnn deep stock million first routes own adaptive solvers transforms steps
status=0
for part in "$@"; do
  case $part in
    accuracy) command=(-m pytest -v -p no:cacheprovider -m "accuracy and not slow") ;;
    cnn) command=(benchmarks/deep.py --rows cnn cnn-first cnn-sweep --out "$out/$part.json") ;;
    deep) command=(benchmarks/deep.py --rows resnet transformer memory --out "$out/$part.json") ;;
    stock) command=("${sweeps[@]}" --tables peers --rows 0 1 2 3 4 --out "$out/$part.json") ;;
    million | first | steps) command=("${sweeps[@]}" --tables "$part" --out "$out/$part.json") ;;
    routes) command=("${tests[@]}" tests/routes tests/training tests/sweeps/test_sweep.py) ;;
    own) command=("${sweeps[@]}" --tables peers --rows 5 6 7 8 12 --out "$out/$part.json") ;;
    adaptive) command=("${sweeps[@]}" --tables peers --rows 10 11 13 9 --out "$out/$part.json") ;;
    solvers) command=("${tests[@]}" tests/linalg tests/geometry tests/solutions) ;;
    transforms) command=("${tests[@]}" tests/transforms) ;;
    *) echo "Unknown part: $part" >&2 && exit 2 ;;
  esac
  timeout --kill-after 5 470 "$python" "${command[@]}" 2>&1 | tee "$out/$part.log" || status=1
done
exit $status
