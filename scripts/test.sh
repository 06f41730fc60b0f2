#!/usr/bin/env bash
# Create .venv, then run ruff, mypy, import-linter and the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh" dev
cd "$root"
ruff check .
ruff format --check .
mypy
lint-imports --no-logo
# For these small models, one process per core is faster than threads.
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
