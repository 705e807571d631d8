PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --durations 10
# Without the widgets' state, a page shows the panel's still form and needs no network.
EXECUTE := $(BIN)/python -m nbconvert --log-level WARN --execute --to html \
	--ExecutePreprocessor.store_widget_state=False --CoalesceStreamsPreprocessor.enabled=True

.PHONY: lab lessons test lint check-installs install

lab: $(INSTALLED)
	$(BIN)/workbench lab --folder notebooks

lessons: $(INSTALLED)
	mkdir -p build/lessons
	cp notebooks/*.ipynb build/lessons
	@for lesson in notebooks/*.ipynb; do \
		name=$$(basename $$lesson); began=$$(date +%s); \
		$(EXECUTE) build/lessons/$$name || exit 1; \
		echo "$$name took $$(($$(date +%s) - began)) s"; \
	done
	@echo "The pages and their results are in build/lessons."

test: $(INSTALLED)
	$(PYTEST) --ignore tests/strategies
	$(PYTEST) tests/strategies  # apart, since their many processes would disturb the other tests' bursts

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check-installs: $(INSTALLED)
	$(BIN)/pytest --verbose --durations 3 tests/check_installs.py

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tf-workbench needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
