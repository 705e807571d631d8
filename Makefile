PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10

.PHONY: lab test lint install

lab: $(INSTALLED)
	$(BIN)/workbench lab --folder notebooks

test: $(INSTALLED)
	$(PYTEST) --ignore tests/strategies
	$(PYTEST) tests/strategies  # apart, since their many processes would disturb the other tests' bursts

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tf-workbench needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
