PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
PYTEST = $(BIN)/pytest -n auto --dist loadfile

.PHONY: demo test test-slow test-optimized lint api bench check-accelerator

demo: $(VENV)/.demo
	$(BIN)/python -m experiments.digits

test: $(VENV)/.dev
	$(PYTEST) -m "not slow" $(TESTS)

# The browser tests need chromium, Spark's need Java, and the PyTorch oracles need torch.
test-slow: $(VENV)/.slow
	$(PYTEST) -m slow $(TESTS)

# The other targets tell XLA to hurry. This compiles the kernels and whole steps as users do.
test-optimized: TESTS ?= tests/kernels tests/integration/test_strategies_with_features.py
test-optimized: $(VENV)/.dev
	$(PYTEST) --optimize -m "not slow" $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Pins new public names in tests/stored/api.txt, and rewrites docs/api.md.
api: $(VENV)/.dev
	$(BIN)/python -m tests.api

# With the core dependencies alone. EXTRA=cuda13, cuda12 or tpu also installs the device's plugin.
check-accelerator: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(EXTRA),[$(EXTRA)])"
	$(BIN)/python -m experiments.check_accelerator $(OPTIONS)

# PyTorch takes part if it is installed: .venv/bin/pip install torch==2.13.0
bench: $(VENV)/.bench
	$(BIN)/python -m experiments.benchmarks.steps
	$(BIN)/python -m experiments.benchmarks.steps.compiling
	$(BIN)/python -m experiments.benchmarks.steps.epochs
	$(BIN)/python -m experiments.benchmarks.steps.scaling
	$(BIN)/python -m experiments.benchmarks.prediction
	$(BIN)/python -m experiments.benchmarks.kernels
	$(BIN)/python -m experiments.benchmarks.dimensions
	$(BIN)/python -m experiments.benchmarks.attention
	$(BIN)/python -m experiments.benchmarks.sharded_memory
	$(BIN)/python -m experiments.benchmarks.gradcheck speed
	$(BIN)/python -m experiments.benchmarks.encoding
	$(BIN)/python -m experiments.benchmarks.embeddings
	$(BIN)/python -m experiments.benchmarks.statistics_cost
	$(BIN)/python -m experiments.benchmarks.tables
	$(BIN)/python -m experiments.benchmarks.requests

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev $(VENV)/.slow $(VENV)/.bench: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
