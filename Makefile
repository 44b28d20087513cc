PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := http,mcp,postgres,ui

.PHONY: demo test test-engine test-postgres bench wheel lint format clean

demo: $(VENV)/.runs
	$(BIN)/python examples/demo.py

test: $(VENV)/.tests
	$(BIN)/pytest -n auto

test-engine: $(VENV)/.tests
	$(BIN)/pytest -n auto tests/flowkit tests/faults/test_endings.py

test-postgres: $(VENV)/.tests
	$(BIN)/pytest -n auto --postgres

bench: $(VENV)/.peers
	$(BIN)/python -m tools.bench.speed

wheel: $(VENV)/.lints
	$(BIN)/python -m tools.check_wheel

lint: $(VENV)/.lints
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.lints
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

clean:
	rm -rf $(VENV) .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache

# Dependency groups need pip 25.1.
$(VENV)/.runs: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.tests: $(VENV)/.runs
	$(BIN)/pip install --quiet --editable ".[$(EXTRAS)]" --group test
	touch $@

$(VENV)/.peers: $(VENV)/.tests
	$(BIN)/pip install --quiet --group bench
	touch $@

$(VENV)/.lints: $(VENV)/.tests
	$(BIN)/pip install --quiet --group lint
	touch $@
