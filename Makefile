PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check install

demo: install
	$(BIN)/rlpipe train cartpole_ppo

test: install
	$(BIN)/pytest

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	$(BIN)/pip install --quiet --upgrade --no-deps --target .venv/gym-0.25 gym==0.25.2  # the tests need both APIs
	touch $@
