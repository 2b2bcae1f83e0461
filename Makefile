PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint clean

demo: .venv/core
	$(BIN)/dataprovider demo

test: .venv/test
	$(BIN)/pytest -n 2

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv build dist

.venv/core: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/%: .venv/core
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
