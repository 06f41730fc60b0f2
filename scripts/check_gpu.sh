#!/usr/bin/env bash
# The CUDA tests and then the table of GPU targets, from a checkout that need not be installed, without the network.
#
#   check_gpu.sh [arguments of `python3 -m scripts.benchmark.gpu`, which --help lists]
#
# The benchmark runs even if a test fails. The exit status is non-zero if either part failed.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
test_timeout=180 # seconds

run_benchmark() { python3 -m scripts.benchmark.gpu "$@"; }

for argument; do
  if [[ $argument == -h || $argument == --help ]]; then
    run_benchmark --help
    exit
  fi
done

test_status=0 benchmark_status=0
# Kernel compilation takes most of the tests' time, and is single-threaded.
(cd "$root" && OMP_NUM_THREADS=1 timeout --signal INT --kill-after 10 "$test_timeout" \
  python3 -m pytest tests/ops tests/modules tests/generation -k 'cuda or device_search' \
  --numprocesses auto --maxprocesses 12 --dist worksteal) || test_status=$?
run_benchmark "$@" || benchmark_status=$?
echo "Exit status of the tests: $test_status; of the benchmark: $benchmark_status. Total time: $SECONDS s."
((test_status == 0 && benchmark_status == 0))
