#!/usr/bin/env bash
# Usage: [UV=path/to/uv] check_wheel.sh PYTHON_VERSION
# Build a wheel from the source distribution, install it without extras, and use it outside the checkout.
set -euo pipefail
python_version=$1
uv=${UV:-uv}
repository=$(cd "$(dirname "$0")/.." && pwd)
temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
cd "$temporary_directory"
# PYTHONPATH could shadow the wheel. The bytecode cache lets the commands below share one compilation.
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

"$uv" build --quiet --python "$python_version" --out-dir dist "$repository"
"$uv" venv --quiet --python "$python_version" environment
cp "$repository/constraints.txt" .
"$uv" pip install --quiet --python environment --constraints constraints.txt dist/*.whl

printf '%s\n' a,b,label 0,1,cat 1,0,cat 1,1,cat 20,21,dog 21,20,dog 21,21,dog >first.csv
printf '%s\n' a,b,label 0,40,emu 1,41,emu 1,40,emu >second.csv
printf '%s\n' a,b 0,0 20,20 0,41 >test.csv
environment/bin/lifelong learn model first.csv --set features=256
environment/bin/lifelong learn model second.csv
environment/bin/lifelong predict model test.csv --unknown-rate 0 --output predictions.csv
environment/bin/lifelong report model --output report.html # reads the packaged template
environment/bin/python - <<'PYTHON'
import csv

with open("predictions.csv", newline="") as stream:
    labels = [row["label"] for row in csv.DictReader(stream)]
expected_labels = ["cat", "dog", "emu"]
if labels != expected_labels:
    raise SystemExit(f"The installed wheel predicted {labels}, expected {expected_labels}.")
PYTHON
echo "The wheel check passed on Python $python_version."
