PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test test-typer test-triton lint bench gpu-check

install: $(INSTALLED)

# The gpu extra's markers make it a no-op outside Linux on x86-64.
$(INSTALLED): pyproject.toml setup.py $(wildcard csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev,gpu]"
	touch $@

demo: $(INSTALLED)
	$(BIN)/audoformer-train demo --out runs/demo --overwrite

test: $(INSTALLED)
	$(BIN)/python -m pytest

# The commands, under an older typer that names its flags differently.
test-typer: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/older typer==0.27.2
	PYTHONPATH=$(VENV)/older $(BIN)/python -m pytest tests/cli/test_commands.py

# The kernels' launches, under the oldest Triton that a supported torch comes with.
test-triton: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(VENV)/older-triton triton==3.6.0
	PYTHONPATH=$(VENV)/older-triton $(BIN)/python -m pytest tests/kernels/test_triton_launcher.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m pip install --editable ".[bench]"
	$(BIN)/python -m pytest benchmarks/ --benchmark-only

# Installs nothing, so that it runs with no network: it takes .venv if there is one, else $(PYTHON).
gpu-check:
	PYTHONPATH=.:kernels $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu_check $(PARTS)
