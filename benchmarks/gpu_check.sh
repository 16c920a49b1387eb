#!/usr/bin/env bash
# Builds, tests and times pyclever on a GPU, offline and within eight minutes. Results go to $1 (default build/gpu).
# It installs nothing: docs/development.md lists what the Python in $PYTHON must have.
set -euo pipefail
cd "$(dirname "$0")/.."
python=("${PYTHON:-python3}" -P) # -P keeps the checkout from shadowing the build.
results=${1:-build/gpu}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
mkdir -p "$results"
export PYTHONPATH=$site PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1

"${python[@]}" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("gpu-check needs a CUDA device")'
timeout 100 "${python[@]}" -m pip install --quiet --no-index --no-build-isolation --no-deps --target "$site" .
"${python[@]}" -m pyclever info | tee "$results/info.txt"
grep -q '^triton *works' "$results/info.txt"

# The targets come first. They get what the build has left of the first 420 seconds, and save after each one.
failed=0
left=$((420 - SECONDS))
timeout $left "${python[0]}" benchmarks/gpu.py "$results" $left >"$results/gpu.txt" 2>&1 || failed=1
cat "$results/tables.md" || tail -n 40 "$results/gpu.txt"

# Most of the tests' time goes into compiling kernels, which runs in parallel where pytest-xdist is installed.
workers=()
if "${python[@]}" -c 'import xdist' 2>/dev/null; then workers=(--numprocesses 12); fi
OMP_NUM_THREADS=1 timeout $((475 - SECONDS)) "${python[@]}" -m pytest -q --tb=short "${workers[@]}" \
  tests/{engines,backends,adapter,evaluation,scoring} \
  -k 'triton or test_fused or test_tensor_core or tf32 or first_use or on_cuda' 2>&1 | tee "$results/tests.txt" || failed=1
exit $failed
