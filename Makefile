# Every target needs only Python 3.11+ and make. Each installs what it needs into .venv.
PYTHON ?= python3
VENV ?= .venv
PINS ?= -c constraints.txt
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check $(PINS)
# uv leaves bytecode to the first import. If it is not kept, each process compiles JAX's source again.
unexport PYTHONDONTWRITEBYTECODE
# Icarus Verilog and Yosys go here, unless they are on PATH already.
TOOLS := $(CURDIR)/build/tools
export PATH := $(PATH):$(TOOLS)/bin

.PHONY: run test suite bits rest lint site newest slow exhaustive installs peers bench tools hardware

run: $(VENV)/has-base
	$(BIN)/gfjax run quickstart

# With a sample of the tests of `make slow` and `make peers`.
test: $(VENV)/has-test
	PYTEST_ADDOPTS="-m 'sample or not (slow or exhaustive or installs or peers or hardware)'" \
		$(MAKE) -j bits rest lint site

# The kernels' tests need the compiler as users have it. The others spend their time compiling, so
# they run with its quickest settings. Plain `pytest` runs them all with the usual ones.
# The two parts run at once, so that no core waits for a part to start or to end.
BITS := $(patsubst %,tests/rounding/test_%.py,exact cases codec division scaling stochastic large)
BITS += $(patsubst %,tests/linalg/test_%.py,accumulator aligned) tests/testing/test_selftest.py
USUAL := --xla_cpu_parallel_codegen_split_count=1
QUICK := $(USUAL) --xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false

suite: $(VENV)/has-dev
	$(MAKE) -j bits rest

bits: $(VENV)/has-dev
	XLA_FLAGS="$(USUAL)" $(BIN)/pytest -q $(BITS)

rest: $(VENV)/has-dev tools
	XLA_FLAGS="$(QUICK)" $(BIN)/pytest -q -n 2 --dist worksteal $(addprefix --ignore=,$(BITS))

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

site: $(VENV)/has-dev
	$(BIN)/mkdocs build --strict

# The pins hold the oldest JAX that gfjax accepts. This takes the newest of everything instead.
newest:
	$(MAKE) suite VENV=build/newest PINS=--upgrade USUAL= QUICK=--xla_backend_optimization_level=0

slow:
	PYTEST_ADDOPTS="-m slow" $(MAKE) suite

exhaustive installs: $(VENV)/has-dev tools
	$(BIN)/pytest -q -m $@

peers: $(VENV)/has-rivals
	$(BIN)/pytest -q -m peers

# Where they cannot be installed, `make test` skips their tests and says so.
tools:
	-sh tests/hardware/install.sh "$(TOOLS)"

hardware: $(VENV)/has-dev
	sh tests/hardware/install.sh "$(TOOLS)"
	XLA_FLAGS="$(USUAL)" $(BIN)/pytest -q -n 2 --dist worksteal -m '' tests/hardware

bench: $(VENV)/has-rivals
	$(BIN)/python -m benchmarks $(ONLY)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "gfjax needs Python 3.11 or newer: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)

# uv installs in a tenth of pip's time, but does not read pip's settings, such as a mirror.
EXTRAS := $(addprefix $(VENV)/has-,base dev test peers)
PACKAGE = -e '.$(if $(filter base,$*),,[$*])'
$(EXTRAS): $(VENV)/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) uv
	$(BIN)/uv pip install --python $(BIN)/python $(PINS) $(PACKAGE) || $(INSTALL) $(PACKAGE)
	@touch $@

# PyTorch's usual build for Linux brings gigabytes of CUDA, which no test needs. So pip installs it,
# since its settings may lead to a CPU build. With UV_TORCH_BACKEND=cpu, uv finds one itself.
$(VENV)/has-test $(VENV)/has-peers: $(VENV)/has-dev $(if $(UV_TORCH_BACKEND),,$(VENV)/has-torch)

$(VENV)/has-torch: constraints.txt | $(VENV)/has-dev
	$(INSTALL) --no-deps --no-compile torch
	@touch $@

# llm-compressor asks for an older compressed-tensors, with which transformers loads no zero points.
$(VENV)/has-rivals: $(VENV)/has-peers
	$(INSTALL) --no-deps llmcompressor
	@touch $@
