PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow test-wheel check install

demo: install
	$(BIN)/rlpipe train cartpole_ppo

test: install
	$(BIN)/pytest -n 2 -m "not slow"

test-slow: install
	$(BIN)/pytest -n 2 -m slow --dist worksteal

test-wheel:
	PYTHON=$(PYTHON) tests/wheel/run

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
