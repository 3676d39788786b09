#!/usr/bin/env bash
# Runs `espflock flash ARGS` from this checkout.
exec bash "$(dirname -- "$0")/run.sh" flash "$@"
