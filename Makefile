PYTHON ?= python3
JOBS ?= 2

BIN := .venv/bin
UV := $(BIN)/uv
LOCK := requirements-dev.txt
INSTALLED := .venv/.installed
CORE := .venv/.core-built
PIPECAT := 1.15.0
TURN_MODEL := .venv/turn-model/smart-turn-v3.2-cpu.onnx
# Each test process keeps to one core: the tensors are too small to share out.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n $(JOBS) --dist worksteal --benchmark-disable

.PHONY: test test-install test-clients lint demo setup lock gpu-check

# Triton either interprets or compiles for the life of a process, so the tests take two runs.
test: lint
	$(PYTEST) tests
	$(PYTEST) tests/compiled $(wildcard tests/gpu)
	$(MAKE) test-install

# The wheel as a user gets it today: in a new environment, with the newest versions allowed and no lock.
test-install: setup
	$(BIN)/python -m pytest tests/test_install.py

# These frameworks pin their own versions of the OpenAI client, so each gets an environment.
test-clients: setup
	$(PYTHON) -m venv .venv/clients/pipecat && .venv/clients/pipecat/bin/pip install 'pipecat-ai[openai]==$(PIPECAT)'
	$(PYTHON) -m venv .venv/clients/livekit && .venv/clients/livekit/bin/pip install 'livekit-agents[openai]==1.8.9'
	$(PYTHON) -m venv .venv/clients/agents && .venv/clients/agents/bin/pip install 'openai-agents[voice]==0.30.0'
	$(PYTHON) -m venv .venv/clients/langchain && .venv/clients/langchain/bin/pip install 'langchain-openai==1.7.4'
	OMNI_CLIENTS=.venv/clients $(PYTEST) tests/live/test_frameworks.py tests/server/test_frameworks.py

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/hadolint --failure-threshold style Dockerfile
	$(BIN)/check-jsonschema --builtin-schema vendor.compose-spec compose.yaml

demo: setup
	$(BIN)/python examples/ask.py

setup: $(CORE) $(TURN_MODEL)

# Keeps every pin that still fits pyproject.toml. `make lock UPGRADE=--upgrade` takes the newest instead.
lock: | $(UV)
	$(UV) pip compile --quiet pyproject.toml --extra dev --universal --python-version 3.11 $(UPGRADE) \
		--custom-compile-command 'make lock' --output-file $(LOCK)

# Uses the torch and Triton that the machine already has, and no network.
gpu-check:
	$(PYTHON) -m bench.gpu_check $(PART) $(if $(OUT),--out '$(OUT)')

$(UV):
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint $(LOCK) uv

$(INSTALLED): $(LOCK) | $(UV)
	$(UV) pip sync --python $(BIN)/python $(LOCK)
	touch $@

# Tests take the turn model from its makers' wheel, so that they need no hub.
$(TURN_MODEL): | $(INSTALLED)
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --target $(@D)/wheel pipecat-ai==$(PIPECAT)
	cp $(@D)/wheel/pipecat/audio/turn/smart_turn/data/$(@F) $@
	rm -r $(@D)/wheel

# An editable install builds the core in place. With no isolation, it does so with the locked setuptools and pybind11.
$(CORE): $(INSTALLED) pyproject.toml setup.py $(wildcard csrc/*.cpp csrc/*.h)
	$(UV) pip install --python $(BIN)/python --no-deps --no-build-isolation --reinstall --editable .
	touch $@
