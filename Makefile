# Every target needs only Python 3.11+ and make. Each installs what it needs into .venv.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: run test lint exhaustive peers bench

run: .venv/has-base
	$(BIN)/gfjax run quickstart

# Tests of bits need the compiler as users have it. The others spend their time compiling, so
# they run with its quickest settings. Plain `pytest` runs them all with the usual ones.
BITS := $(addprefix tests/,formats rounding linalg optim testing test_ops.py models/test_transformer.py)
QUICK := --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile $(BITS)
	XLA_FLAGS="$(QUICK)" $(BIN)/pytest -q -n 2 --dist loadfile $(addprefix --ignore=,$(BITS))

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

exhaustive: .venv/has-dev
	$(BIN)/pytest -q -m exhaustive

peers: .venv/has-peers
	$(BIN)/pytest -q -m peers

bench: .venv/has-peers
	$(BIN)/python -m benchmarks

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gfjax needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/has-base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	@touch $@

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e '.[$*]'
	@touch $@
