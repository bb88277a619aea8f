PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow lint bench

demo: $(VENV)/.demo
	$(BIN)/python -m experiments.digits

test: $(VENV)/.dev
	$(BIN)/pytest -n auto --dist loadfile -m "not slow"

test-slow: $(VENV)/.slow
	$(BIN)/pytest -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# PyTorch takes part if it is installed: .venv/bin/pip install torch==2.13.0
bench: $(VENV)/.dev
	$(BIN)/python -m experiments.benchmarks.kernels
	$(BIN)/python -m experiments.benchmarks.cnn_step
	$(BIN)/python -m experiments.benchmarks.gradcheck speed
	$(BIN)/python -m experiments.benchmarks.encoding
	$(BIN)/python -m experiments.benchmarks.embeddings
	$(BIN)/python -m experiments.benchmarks.statistics_cost
	$(BIN)/python -m experiments.benchmarks.tables

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.dev $(VENV)/.slow: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
