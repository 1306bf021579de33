PYTHON ?= python3
VENV ?= .venv
# Your own Python, if it has torch: it may have vLLM with its GPU libraries too.
GPU_PYTHON ?= $(or $(shell $(PYTHON) -c 'import sys, torch; print(sys.executable)' 2>/dev/null),$(VENV)/bin/python)
PACK_FOR ?= 3.12
PACKED = pydantic safetensors filelock lazy-loader tqdm ninja pytest pytest-timeout hypothesis
STACKS ?= $(basename $(notdir $(wildcard tests/stacks/requirements/*.txt)))
USUAL_STACKS = deepspeed sglang verl vllm-0.24
PYTEST = $(VENV)/bin/pytest -q --durations=15
DEMO_RUN ?= runs/demo-rl
export VIRTUAL_ENV := $(abspath $(VENV))
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)

.PHONY: build demo demo-rl test test-engines test-store stacks test-stacks test-gpu gpu-pack quick sweep mutants lint bench

$(VENV)/.ready: pyproject.toml tests/architectures/requirements.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	test -x $(VENV)/bin/uv || $(VENV)/bin/python -m pip install --quiet uv
	$(VENV)/bin/uv pip install --quiet --compile-bytecode -r pyproject.toml --all-extras --group dev
	$(VENV)/bin/uv pip install --quiet --compile-bytecode --no-deps -r tests/architectures/requirements.txt
	touch $@

$(VENV)/stacks/%/.ready: tests/stacks/requirements/%.txt | $(VENV)/.ready
	rm -rf $(@D)
	$(VENV)/bin/uv pip install --quiet --no-deps --target $(@D) -r $< $(STACK_FLAGS)
	touch $@

# Its code is all Python, and tests/stacks/bridge_cpu gives it the little that it needs of 3.12.
$(VENV)/stacks/bridge/.ready: STACK_FLAGS = --python-version 3.12

$(VENV)/seaweedfs/bin/weed: | $(VENV)/.ready
	micromamba create --yes --quiet --prefix $(VIRTUAL_ENV)/seaweedfs --channel conda-forge seaweedfs

stacks: $(STACKS:%=$(VENV)/stacks/%/.ready)

build: $(VENV)/.ready
	$(VENV)/bin/maturin develop --uv --quiet

demo: build
	$(VENV)/bin/pydist demo $(if $(MODEL),"$(MODEL)")

# The trainer stops after three steps, and a new one resumes. So does a later `make demo-rl`.
demo-rl: build
	$(VENV)/bin/python -m tests.engines.beside --twice HuggingFaceTB/SmolLM2-135M-Instruct \
		--dtype=bfloat16 examples/grpo.py --more=3 --save="$(DEMO_RUN)"
	@echo "The run is saved in $(DEMO_RUN). Run this again to go on, or delete that to start anew."

# The GPU tests run from the pack, on the simulated card, in a Python that has only torch and numpy.
test test-gpu: PACK_FOR = $$($(GPU_PYTHON) -c 'import platform; print(platform.python_version())')
test: GPU_PYTHON = $(VENV)/bin/python
test: build gpu-pack
	cargo test --quiet
	$(PYTEST)
	$(VENV)/bin/python -m tests.gpu.bare_python target/bare
	target/bare/bin/python dist/gpu/run.py --simulated tests || (cat dist/gpu/target/gpu-logs/*; false)

test-engines: build $(USUAL_STACKS:%=$(VENV)/stacks/%/.ready)
	$(PYTEST) -m engines
	STACKS="$(USUAL_STACKS)" $(PYTEST) -m stacks

test-store: build $(VENV)/seaweedfs/bin/weed
	$(PYTEST) -m store tests/checkpoint

test-stacks: build stacks $(VENV)/seaweedfs/bin/weed
	STACKS="$(STACKS)" $(PYTEST) -m "stacks or wide"

gpu-pack: build
	rm -rf dist/gpu
	$(VENV)/bin/maturin build --quiet --release --out dist/gpu/wheels
	$(VENV)/bin/pip download --quiet --dest dist/gpu/wheels --only-binary :all: \
		--python-version $(PACK_FOR) $(PACKED)
	cp -r tests benchmarks pyproject.toml dist/gpu
	cp tests/gpu/run_packed.py dist/gpu/run.py

test-gpu: gpu-pack
	$(GPU_PYTHON) dist/gpu/run.py $(ONLY)

quick: build
	HYPOTHESIS_PROFILE=quick SCHEDULES=300 $(PYTEST) -m "not slow"

sweep: build $(addprefix $(VENV)/stacks/,sglang/.ready bridge/.ready torchao/.ready)
	$(VENV)/bin/python -m tests.architectures.against_transformers
	$(VENV)/bin/python -m tests.architectures.against_vllm
	$(VENV)/bin/python -m tests.architectures.todays_models
	$(VENV)/bin/python -m tests.architectures.drafts
	$(VENV)/bin/python -m tests.architectures.connecting
	$(VENV)/bin/python -m tests.stacks torchao -m tests.architectures.against_peft
	$(VENV)/bin/python -m tests.architectures.against_bridge
	$(VENV)/bin/python -m tests.architectures.converting
	$(VENV)/bin/python -m tests.stacks sglang -m tests.architectures.against_sglang

mutants: build
	$(VENV)/bin/python -m tests.mutants $(ONLY)

lint: build
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/python -m mypy.stubtest pydist._native
	cargo fmt --check
	cargo clippy --quiet --all-targets --all-features -- -D warnings

bench: build $(addprefix $(VENV)/stacks/,sglang/.ready s3/.ready) $(VENV)/seaweedfs/bin/weed
	$(VENV)/bin/python -m benchmarks $(ONLY)
