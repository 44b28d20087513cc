PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS := http,mcp,openai-agents,opentelemetry,postgres,pydantic-ai,sqlalchemy,ui

.PHONY: demo test test-slow test-engine test-postgres test-hosts bench wheel lint format clean

demo: $(VENV)/.runs
	$(BIN)/python examples/demo.py

test: $(VENV)/.tests
	$(BIN)/pytest -n auto -m "not slow"

test-slow: $(VENV)/.tests
	$(BIN)/pytest -n auto -m slow

test-engine: $(VENV)/.tests
	$(BIN)/pytest -n auto tests/flowkit tests/integrations tests/faults/test_endings.py

test-postgres: $(VENV)/.tests
	$(BIN)/pytest -n auto --postgres

test-hosts: $(VENV)/.runs
	$(BIN)/python -m tools.hosts --runs 3

bench: $(VENV)/.peers
	$(BIN)/python -m tools.bench.speed

wheel: $(VENV)/.lints
	$(BIN)/python -m tools.wheel $(PYTHON)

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

# Dependency groups need pip 25.1. Where Python may write no bytecode, each process would compile ours again.
$(VENV)/.runs: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --editable .
	$(BIN)/python -m compileall -q flowkit journal projections square tools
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
