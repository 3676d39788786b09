#!/usr/bin/env bash
# Runs the tests, setting up .venv first if needed. Arguments go to pytest; paths are from the checkout's root.
set -euo pipefail
# shellcheck source=.ci/venv.sh
source "$(dirname -- "$0")/.ci/venv.sh"
use_venv dev
cd "$root"
unset PYTHONDONTWRITEBYTECODE # Hundreds of processes would each compile the package again.
export OMP_NUM_THREADS=1 # The workers often wait, but with their virtual boards they fill the cores.
exec python -m pytest --numprocesses 5 --dist worksteal "$@"
