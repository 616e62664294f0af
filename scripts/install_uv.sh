#!/usr/bin/env bash
# Usage: install_uv.sh VERSION ABSOLUTE_DIRECTORY
# Install uv as ABSOLUTE_DIRECTORY/bin/uv, with the first interpreter that has a working pip or venv module.
set -euo pipefail
version=$1
output_directory=$2
# The wheel contains a native executable, so the version of the installing interpreter is irrelevant.
pip_arguments=(install --quiet --ignore-requires-python --only-binary :all: "uv==$version")

# In the checkout, pyenv's shims fail unless pyenv has the version in .python-version.
cd /
for python in python3 python3.15 python3.14 /usr/bin/python3; do
    if "$python" -m pip --version >/dev/null 2>&1; then
        "$python" -m pip "${pip_arguments[@]}" --upgrade --target "$output_directory" || continue
    elif "$python" -m venv "$output_directory" >/dev/null 2>&1; then
        "$output_directory/bin/python" -m pip "${pip_arguments[@]}" || continue
    else
        continue
    fi
    exit 0
done
echo "Could not install uv $version with pip or venv. Install uv on PATH and run make again." >&2
exit 1
