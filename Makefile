PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint schema

run: .venv/installed
	$(BIN)/launch cluster_specs/local4.yaml jobs/char_lstm.py

test: .venv/installed-dev
	$(BIN)/pytest $(TESTS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

schema: .venv/installed
	$(BIN)/python -c 'import json; from launcher.spec.model import json_schema as s; print(json.dumps(s(), indent=2))' \
		> cluster_specs/spec.schema.json

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
