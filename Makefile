PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
# With an NVIDIA driver, TensorFlow gets CUDA's libraries too.
GPU ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo ,gpu)
# conftest.py groups and orders the tests, so xdist must not.
OPTIONS := --numprocesses 2 --dist loadgroup --no-loadscope-reorder --durations 10 $(ONLY)
# Where writing bytecode is switched off, each new process would compile the package again.
PYTEST := $(BIN)/python -m compileall -q workbench && $(BIN)/pytest $(OPTIONS)
# Without the widgets' state, a page shows the panel's still form and needs no network.
EXECUTE := $(BIN)/python -m nbconvert --log-level WARN --execute --to html \
	--ExecutePreprocessor.store_widget_state=False --CoalesceStreamsPreprocessor.enabled=True

.PHONY: lab lessons test-quick test test-long test-oldest test-colab lint install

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

test-quick: $(INSTALLED)
	$(PYTEST) -m quick

test: $(INSTALLED)
	$(PYTEST) -m "not long"

test-long: $(INSTALLED)
	$(PYTEST) -m long
	$(if $(ONLY),,$(MAKE) test-oldest test-colab)

test-oldest test-colab: test-%: $(INSTALLED)
	$(BIN)/python -m tests.stacks $* build/$*
	build/$*/bin/python -m compileall -q workbench
	PYTHONDONTWRITEBYTECODE= build/$*/bin/pytest $(OPTIONS) -m "not long" --ignore tests/test_stacks.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

$(INSTALLED): pyproject.toml stacks/newest.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "tf-workbench needs Python 3.11 or later. Name one: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint stacks/newest.txt --editable '.[dev$(GPU)]'
	touch $@
