PYTHON ?= python3
VENV ?= .venv
export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)

.PHONY: build demo demo-rl test test-engines quick sweep mutants lint bench

$(VENV)/.ready: pyproject.toml tests/architectures/requirements.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	test -x $(VENV)/bin/uv || $(VENV)/bin/python -m pip install --quiet uv
	$(VENV)/bin/uv pip install --quiet --compile-bytecode -r pyproject.toml --all-extras --group dev
	$(VENV)/bin/uv pip install --quiet --no-deps -r tests/architectures/requirements.txt
	touch $@

build: $(VENV)/.ready
	$(VENV)/bin/maturin develop --uv --quiet

demo: build
	$(VENV)/bin/pydist demo $(if $(MODEL),"$(MODEL)")

demo-rl: build
	$(VENV)/bin/python -m tests.engines.beside HuggingFaceTB/SmolLM2-135M-Instruct --dtype=float32 \
		examples/grpo.py

test: build
	cargo test --quiet
	$(VENV)/bin/pytest -q

test-engines: build
	$(VENV)/bin/pytest -q -m engines

quick: build
	$(VENV)/bin/pytest -q -m "not slow"

sweep: build
	$(VENV)/bin/python -m tests.architectures.against_transformers
	$(VENV)/bin/python -m tests.architectures.against_vllm

mutants: build
	$(VENV)/bin/python -m tests.mutants

lint: build
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/python -m mypy.stubtest pydist._native
	cargo fmt --check
	cargo clippy --quiet --all-targets --all-features -- -D warnings

bench: build
	$(VENV)/bin/python -m benchmarks $(ONLY)
