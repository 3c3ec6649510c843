PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint test-all bench

demo: .venv/has-test
	$(BIN)/python examples/digits.py

test: .venv/has-test
	$(BIN)/python -m pytest -n 2

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Tests that need PyTorch, MPI or Dask skip themselves where these are missing.
test-all: .venv/has-torch .venv/has-cluster test

# An installed package comes with its bytecode, as the peers do; an editable one may not.
bench: .venv/has-bench
	$(BIN)/python -m compileall -q src
	mkdir -p build
	$(BIN)/python -m benchmarks --json build/results.json
	$(BIN)/python -m benchmarks.chart build/results.json build/training.png

.venv/has-canter: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet "pip>=25.1"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

.venv/has-%: .venv/has-canter
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
