PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet
# The frameworks need only torch's CPU build. Where the default index has a CUDA one, choose another with, for example,
# TORCH='torch --index-url https://download.pytorch.org/whl/cpu'.
TORCH ?= torch==2.13.0
BENCHMARKS := compare overheads other_sources sharing scale endurance

.PHONY: demo test test-all lint bench clean

demo: .venv/core
	$(BIN)/dataprovider demo

test: .venv/test
	$(BIN)/pytest -n 3 --dist worksteal

test-all: .venv/test .venv/frameworks
	REQUIRE_FRAMEWORKS=1 $(BIN)/pytest -n 3 --dist worksteal

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/torch .venv/bench
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

clean:
	rm -rf .venv build dist

.venv/core: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q dataprovider
	touch $@

.venv/test .venv/lint .venv/bench: .venv/core
	$(INSTALL) --editable '.[$(@F)]'
	touch $@

.venv/torch: .venv/core
	$(INSTALL) $(TORCH)
	touch $@

.venv/frameworks: .venv/torch
	$(INSTALL) --editable '.[lightning,keras,jax,ray]'
	touch $@
