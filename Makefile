BIN := .venv/bin
UV_VERSION := 0.14.1
PYTHON_VERSION := $(shell cat .python-version)

# Run uv instead of searching PATH for it, because a pyenv shim can exist without a working program behind it.
ifeq ($(shell uv --version >/dev/null 2>&1 && echo found),found)
UV := uv
else
UV := $(CURDIR)/.uv/bin/uv
UV_BOOTSTRAP := .uv/bin/uv
endif

# uv installs no bytecode. Unless Python caches it, every process that a test starts compiles PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

INSTALL := "$(UV)" pip install --quiet
CREATE_VENV := "$(UV)" venv --quiet --clear --python $(PYTHON_VERSION)

.PHONY: demo test run-tests lint check-wheel constraints peers

demo: .venv/core-installed
	$(BIN)/python -m lifelong.demo

# The other checks run beside the tests, which often wait for a subprocess.
test: .venv/dev-installed
	$(MAKE) --jobs=2 run-tests lint check-wheel

run-tests: .venv/dev-installed
	$(BIN)/pytest -q -n auto --dist worksteal --doctest-modules tests src

lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-wheel: | $(UV_BOOTSTRAP)
	UV="$(UV)" scripts/check_wheel.sh $(PYTHON_VERSION)

# Pin the latest release of every dependency, for all platforms.
constraints: | $(UV_BOOTSTRAP)
	"$(UV)" pip compile pyproject.toml --quiet --upgrade --all-extras --universal --python-version $(PYTHON_VERSION) \
		--no-annotate --custom-compile-command "make constraints" --output-file constraints.txt

.uv/bin/uv:
	scripts/install_uv.sh $(UV_VERSION) "$(CURDIR)/.uv"

.venv/created: .python-version | $(UV_BOOTSTRAP)
	$(CREATE_VENV) .venv
	touch $@

.venv/core-installed: .venv/created pyproject.toml constraints.txt | $(UV_BOOTSTRAP)
	$(INSTALL) --python .venv --constraints constraints.txt --editable .
	touch $@

.venv/dev-installed: .venv/created pyproject.toml constraints.txt | $(UV_BOOTSTRAP)
	$(INSTALL) --python .venv --constraints constraints.txt --editable ".[dev]"
	touch $@ .venv/core-installed

# Environments for benchmarks/peers.py and benchmarks/avalanche_speed.py. The tests do not use them.
peers: | $(UV_BOOTSTRAP)
	$(CREATE_VENV) .peers/everyday
	$(INSTALL) --python .peers/everyday --constraints constraints.txt \
		adaptive-classifier==0.3.3 sentence-transformers==6.4.0 river==0.28.0 pandas pyarrow
	$(CREATE_VENV) .peers/avalanche
	$(INSTALL) --python .peers/avalanche --constraints constraints.txt \
		avalanche-lib==0.6.0 quadprog==0.1.14 torchvision==0.29.2 --editable .
