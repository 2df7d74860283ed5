PYTHON ?= python3
# Pinned and installed first, so that a CPU build is used where pip is set up to find one.
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: demo test lint quick slow slurm chaos differential fuzz soak bench gpu docs wheel install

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

slurm: install  ## launch/slurm.sbatch under a real SLURM. It needs root, slurmctld, slurmd and munge.
	$(BIN)/pytest -m slow tests/launch/test_real_slurm.py

chaos: install  ## Random kills, freezes and partitions of every role
	$(BIN)/python -m tests.chaos

differential: install  ## Many more generated jobs and inputs than `make test` tries
	TORCHEST_EXAMPLES=$${TORCHEST_EXAMPLES:-500} $(BIN)/pytest --timeout 0 tests/differential tests/data/formats/test_differential.py

fuzz: install  ## Generated input for the C extension, under AddressSanitizer
	$(BIN)/python -m tests.fuzz

soak: install  ## 100,000 steps and 500 checkpoints, watching every role for leaks
	$(BIN)/python -m tests.soak

bench: install .venv-peers .venv-tensorflow  ## Against hand-written loops and other trainers
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.input
	$(BIN)/python -m benchmarks.table
	$(BIN)/python -m benchmarks.dynamic_table
	$(BIN)/python -m benchmarks.traffic

gpu:  ## The GPU tests and benchmark, into build/gpu-report.md. It installs nothing.
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m tests.gpu

.venv-peers:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet "$(TORCH)"
	$@/bin/pip install --quiet lightning accelerate pytorch-ignite tensorboard

.venv-tensorflow:
	$(PYTHON) -m venv $@
	$@/bin/pip install --quiet tensorflow-cpu==2.15.1

docs: install  ## The API and command reference, into build/docs
	$(BIN)/python docs/build_reference.py

wheel: install  ## Build the sdist and the wheel, and try them outside the checkout
	VENV=$(VENV) .ci/wheel

install: $(INSTALLED)

$(INSTALLED): setup.cfg setup.py $(wildcard torchest/core/native/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)"
	$(BIN)/pip install --quiet --editable ".[data,serve,grpc,s3,zmq,mlflow,wandb,examples,dev]"
	$(BIN)/python -m compileall -q torchest
	touch $@
