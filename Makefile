PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: install install-dev demo figures test lint wheel-check

install: .venv/installed
install-dev: .venv/installed-dev

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) ".[dev]"
	touch $@

demo: install
	$(BIN)/sbicompare compare seit4l

FIGURES := outbreak compare_methods accuracy calibration tolerance summaries generations amortisation surveillance benchmark

# For example: make figures OPTIONS=--quick, or OPTIONS="--peer-data DIR". docs/results.md lists the options.
figures: install
	for name in $(FIGURES); do $(BIN)/python experiments/$$name.py $(OPTIONS) || exit; done

test: install-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

wheel-check: install-dev
	$(BIN)/python .ci/check_wheel.py
