PYTHON ?= python3
# Pinned and installed first, so that a CPU build is used where pip is set up to find one.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint quick slow chaos soak install

demo: install  ## Train on handwritten digits, on two replicas
	$(BIN)/torchest run configs/digits.yaml

test: lint  ## Lint, types, import layers and the test suite
	$(BIN)/pytest -n 2

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

quick: install  ## The tests that start no process
	$(BIN)/pytest -n 2 -m "not processes and not slow and not gpu"

slow: install  ## The tests that take minutes
	$(BIN)/pytest -m slow

chaos: install  ## Random kills, freezes and partitions of every role
	$(BIN)/python -m tests.chaos

soak: install  ## 100,000 steps and 500 checkpoints, watching every role for leaks
	$(BIN)/python -m tests.soak

install: $(INSTALLED)

$(INSTALLED): setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[data,serve,s3,examples,dev]"
	touch $@
