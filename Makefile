PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv-lowest
EXTRAS := atari box2d data legacy mlflow mujoco onnx pettingzoo report search video wandb
unexport PYTHONDONTWRITEBYTECODE  # the tests start many processes, which should not each compile the package

.PHONY: demo docs test test-slow test-exhaustive test-wheel test-lowest test-gpu test-cluster check install

demo: install
	$(BIN)/rlpipe train cartpole_ppo

test: install
	$(BIN)/pytest -n 2 -m "not slow" --dist worksteal

test-slow: install
	$(BIN)/pytest -n 3 -m "slow and not exhaustive" --dist worksteal  # many of these wait for other processes

test-exhaustive: install
	$(BIN)/pytest -n 2 -m exhaustive --dist worksteal

test-wheel:
	PYTHON=$(PYTHON) tests/wheel/run

# The test tools have no bounds, so they join after the lowest versions are pinned. gym 0.26 is left to `make test`.
test-lowest:
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct \
		$(EXTRAS:%=--extra %) pyproject.toml > $(LOWEST)/lowest.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --requirement $(LOWEST)/lowest.txt --editable . \
		hypothesis nbclient onnxruntime pytest pytest-timeout pytest-xdist
	$(LOWEST)/bin/pip install --quiet --upgrade --no-deps --target $(LOWEST)/gym-0.25 gym==0.25.2
	$(LOWEST)/bin/pytest -n 2 -m "not slow" --deselect "tests/envs/test_legacy.py::test_gyms_envs_behave_as_gymnasiums[0.26]"
	$(LOWEST)/bin/pytest -n 2 -m slow tests/tools tests/envs/test_legacy.py  # no quick test exports to ONNX or uses DI-toolkit

test-gpu: install
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit(f'torch {torch.__version__} sees no GPU')"
	$(BIN)/pytest -m cuda
	$(BIN)/python benchmarks/throughput.py --device cuda --peers sb3
	cd "$$(mktemp -d)" && $(CURDIR)/$(BIN)/python $(CURDIR)/benchmarks/pong.py pong_ppo --set max_env_step=2000000

test-cluster: install
	PATH="$(CURDIR)/$(BIN):$$PATH" tests/cluster/run

docs: install
	$(BIN)/mkdocs build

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
