PYTHON ?= python3
PORT ?= 8000
# vllm-ascend needs 0.35.0. `make test VLLM=0.36.0` tests the other release.
VLLM := 0.35.0
ifeq ($(VLLM),0.35.0)
VENV := .venv
else
VENV := .venv-$(VLLM)
# vLLM caches what it has learnt about a model under one name, whatever the release.
export VLLM_CACHE_ROOT := $(CURDIR)/$(VENV)/cache
endif
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Without cached bytecode, each process spends many seconds on importing vLLM.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup serve test test-slow lint bench heads

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml setup.py $(wildcard csrc/*)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	test -x $(VENV)/bin/uv || $(VENV)/bin/python -m pip install --quiet uv
	$(VENV)/bin/uv pip install --python $(VENV) --reinstall-package vllm-ascend-spec \
		--editable '.[dev]' vllm==$(VLLM)
	touch $@

serve: setup
	$(VENV)/bin/vllm serve "$$($(VENV)/bin/python tools/fetch_models.py 360M)" \
		--served-model-name smollm2 --host 127.0.0.1 --port $(PORT) \
		--speculative-config '{"method": "suffix", "num_speculative_tokens": 15}'

# Ahead of the tests, so that training has every core.
heads: setup
	$(VENV)/bin/python -m tests.support.train_heads
	$(VENV)/bin/python -m tests.support.model_infos

test: heads
	$(VENV)/bin/pytest -q -n 2 $(ARGS)

test-slow: heads
	$(VENV)/bin/pytest -q -n 2 -m slow $(ARGS)

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/clang-format --dry-run --Werror csrc/*

bench: setup
	$(VENV)/bin/python -m benchmarks $(ARGS)
