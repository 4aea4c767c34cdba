#!/usr/bin/env bash
# Runs the tests, in an environment of their own:   scripts/test.sh [pytest arguments]
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/environment.sh all,dev
exec python -m pytest "$@"
