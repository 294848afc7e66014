PYTHON ?= python3
PORT ?= 8000
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Without cached bytecode, each process spends many seconds on importing vLLM.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup serve test test-slow lint bench heads

setup: .venv/installed

.venv/installed: pyproject.toml setup.py $(wildcard csrc/*)
	test -d .venv || $(PYTHON) -m venv .venv
	test -x .venv/bin/uv || .venv/bin/python -m pip install --quiet uv
	.venv/bin/uv pip install --python .venv --reinstall-package vllm-ascend-spec --editable '.[dev]'
	touch $@

serve: setup
	.venv/bin/vllm serve "$$(.venv/bin/python tools/fetch_models.py 360M)" \
		--served-model-name smollm2 --host 127.0.0.1 --port $(PORT) \
		--speculative-config '{"method": "suffix", "num_speculative_tokens": 15}'

# Ahead of the tests, so that training has every core.
heads: setup
	.venv/bin/python -m tests.support.train_heads
	.venv/bin/python -m tests.support.model_infos

test: heads
	.venv/bin/pytest -q -n 2 $(ARGS)

test-slow: heads
	.venv/bin/pytest -q -n 2 -m slow $(ARGS)

lint: setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache
	.venv/bin/clang-format --dry-run --Werror csrc/*

bench: setup
	for name in step tuner verification decoding drafters copies experts quantization recurrent kept_states overhead scaling false_winners; do \
		.venv/bin/python -m benchmarks.$$name || exit 1; done
