#!/usr/bin/env bash
# Prints the python of an environment with mistral.rs, over the .venv that ci/install makes.
# Usage: ci/install-mistral.rs [VERSION]
set -euo pipefail
cd "$(dirname "$0")/.."

version=${1:-0.9.5}
exec ci/overlay "$PWD/.venv/bin/python" "mistral.rs-$version" "mistralrs==$version"
