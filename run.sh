#!/usr/bin/env bash
# Runs `espflock ARGS` from this checkout, setting up .venv first if needed.
set -euo pipefail
# shellcheck source=.ci/venv.sh
source "$(dirname -- "$0")/.ci/venv.sh"
use_venv run
exec "$venv/bin/espflock" "$@"
