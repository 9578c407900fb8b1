PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
# The release that development uses. `make test VENV=/tmp/old TORCH=2.11.0` tries another.
TORCH ?= 2.13.0
RECIPE ?= recipes/a3c.toml
DEVICE ?= cuda
# The tests start dozens of processes, which would each compile the sources again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test lint pytest test-slow docs benchmark gpu-check

run: $(VENV)/.installed
	$(BIN)/rlplug run $(RECIPE)

test: $(VENV)/.installed-tests
	$(MAKE) --no-print-directory -j2 lint pytest

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

pytest:
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(VENV)/.installed-tests
	$(BIN)/pytest -n 2 --dist worksteal -m slow

gpu-check: $(VENV)/.installed-tests
	$(BIN)/python tests/gpu_check.py --device $(DEVICE)

docs: $(VENV)/.installed
	$(BIN)/rlplug describe > docs/settings.md

benchmark: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet -r tests/benchmarks/requirements.txt
	$(BIN)/python -m pip install --quiet --no-deps "bettermdptools>=0.9" "rl_zoo3>=2.9"  # one pins an old NumPy; the other is only read
	$(BIN)/python tests/benchmarks/speed.py $(ROWS)

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "torch==$(TORCH)" --editable .
	touch $@

$(VENV)/.installed-tests: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@
