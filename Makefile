PYTHON ?= python3
CHAT_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Explain in two sentences why the sky is blue.
BIN := .venv/bin
# A file's tests share clusters and runners. With a GPU they run in one process, since each would claim its memory.
JOBS ?= $(if $(shell command -v nvidia-smi),0,2)
PYTEST := $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile

.PHONY: install run test test-slow faults lint protos

install: .venv/developing

# `make run` needs only this much.
.venv/running: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Baton needs Python 3.11 or newer: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

.venv/developing: .venv/running
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev,mlx]'
	@touch $@

# Through the environment, so that quotes in a prompt stay text.
run: export RUN_MODEL := $(or $(value MODEL),$(CHAT_MODEL))
run: export RUN_PROMPT := $(value PROMPT)
run: .venv/running
ifndef MODEL
	$(BIN)/baton generate --model demo --speculate mtp:3 --temperature 0.6 --seed 1 --max-tokens 64 'def read_config(path):'
endif
	$(BIN)/baton generate --model "$$RUN_MODEL" --temperature 0 --max-tokens 128 -- "$$RUN_PROMPT"

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

# Linux only. Options go in FAULTS, as in FAULTS='--seed 2'.
faults: install
	unshare --map-root-user --net --pid --kill-child --mount-proc $(BIN)/python -m tests.faults.run $(FAULTS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: install
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m grpc_tools.protoc -I protos --python_out=protos --grpc_python_out=protos \
		--mypy_out=quiet:protos protos/baton_protos/v1/*.proto
