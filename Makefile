PYTHON ?= python3
CONDA ?= micromamba
LLAMA_CPP ?= .llama-cpp
BIN := .venv/bin

.PHONY: demo test test-llama-cpp lint bench

demo: .venv/installed
	mkdir -p runs
	$(BIN)/python -c 'from pydoc_data.topics import topics; open("runs/python-help.txt", "w", encoding="utf-8").write("\n".join(topics.values()))'
	$(BIN)/treadle pretrain data.train=runs/python-help.txt output=runs/demo train.steps=400 log.every=50
	$(BIN)/treadle generate runs/demo --prompt 'The "for" statement' --max-tokens 120 --seed 0

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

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

bench: .venv/installed
	$(BIN)/python benchmarks/lora.py
	$(BIN)/python benchmarks/data.py
	$(BIN)/python benchmarks/scaling.py

# torch goes first and alone, so that no other package picks a different build of it.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
