PYTHON ?= python3
BIN := .venv/bin
# Drivers from 580 on run CUDA 13, and older ones CUDA 12.
DRIVER := $(firstword $(subst ., ,$(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -E '^[0-9]+\.')))
CUDA := $(if $(DRIVER),$(shell test $(DRIVER) -ge 580 && echo cu13 || echo cu12))

.PHONY: demo test lint api

demo: .venv/demo-ready
	$(BIN)/python examples/01_*.py

test: lint .venv/vllm-ready
	$(BIN)/pytest -n auto --maxprocesses 12

lint: .venv/test-ready
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: .venv/test-ready
	$(BIN)/python -m tools.write_api

$(BIN)/python:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'

.venv/demo-ready: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.$(if $(CUDA),[$(CUDA)])'
	touch $@

# The tests compile CUDA kernels even where there is no GPU to run them.
.venv/test-ready: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$(or $(CUDA),cu13)]' --group test
	touch $@

# vLLM pins CUDA builds of its dependencies. So it goes beside the others, where only its tests' processes look.
.venv/vllm-ready: tests/vllm/requirements.txt | $(BIN)/python
	rm -rf .venv/vllm
	$(BIN)/pip install --quiet --no-deps --no-compile --only-binary :all: --target .venv/vllm --requirement $<
	touch $@
