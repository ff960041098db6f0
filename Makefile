PYTHON ?= python3
CONDA ?= micromamba
LLAMA_CPP ?= .llama-cpp
BIN := .venv/bin
# A GPU host is often offline, so there .venv is used if it exists, and else the host's own Python.
ON_GPU := PYTHONPATH=src HF_HUB_OFFLINE=1 $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))

.PHONY: demo test test-all test-gpu test-llama-cpp lint bench bench-gpu

demo: .venv/installed
	$(BIN)/treadle pretrain data.train=builtin:python-help output=runs/demo train.steps=400 log.every=50
	$(BIN)/treadle generate runs/demo --prompt 'The "for" statement' --max-tokens 120 --seed 0

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

test-all: test
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m exhaustive

test-gpu:
	$(ON_GPU) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no CUDA GPU here.")'
	$(ON_GPU) -m pytest tests/test_gpu.py

# Opt-in, as llama.cpp is a download of about 1 GB from conda-forge.
test-llama-cpp: .venv/installed $(LLAMA_CPP)/bin/llama-perplexity
	PATH="$(abspath $(LLAMA_CPP))/bin:$$PATH" $(BIN)/pytest -m llama_cpp

$(LLAMA_CPP)/bin/llama-perplexity:
	$(CONDA) create --yes --prefix $(abspath $(LLAMA_CPP)) --channel conda-forge llama.cpp

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed .peers/trl/installed .peers/litgpt/installed
	$(BIN)/python benchmarks/peers.py

bench-gpu:
	$(ON_GPU) benchmarks/peers.py --device cuda

.peers/%/installed: benchmarks/%-requirements.txt
	$(PYTHON) -m venv .peers/$*
	.peers/$*/bin/pip install --quiet --constraint constraints.txt torch
	.peers/$*/bin/pip install --quiet --requirement $<
	touch $@

# torch goes first and alone, so that no other package picks a different build of it.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
