#!/usr/bin/env bash
# Runs the daily tests, in the checkout's .venv:   scripts/test.sh [pytest arguments]
# `-m slow`, `-m slurm`, `-m megatron`, `-m ascend` and `-m simulated` choose the other tiers. See CONTRIBUTING.md.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh all,dev
exec python -m pytest -m "not (slow or slurm or megatron or ascend or simulated)" "$@"
