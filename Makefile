# Each target sets up what it needs in .venv, with the versions in constraints.txt.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
BIN := .venv/bin
# Few of the installed modules are ever imported, so each is compiled at its first use, and kept.
INSTALL := pip install --quiet --no-compile
PIP := $(BIN)/python -m $(INSTALL) --constraint constraints.txt
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-cuda test-versions test-oldest test-newest lint docs bench

train: .venv/installed
	$(BIN)/stepwell train $(or $(ARGS),--dir runs/digits)
	@echo "To have the stepwell command on your path: . $(BIN)/activate"

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

# On Linux, PyPI's build of the pinned torch is the one for CUDA.
test-cuda: .venv/installed-dev
	$(BIN)/pytest --device cuda -ra $(ARGS)

# The ends of the ranges in pyproject.toml. Each takes a few GB, and is no part of .ci/run.
test-versions: test-oldest test-newest

test-oldest test-newest: test-%: .venv-%/installed
	.venv-$*/bin/pytest -p tests.absent -rs --numprocesses auto --maxprocesses 8 --dist loadfile $(ARGS)

.venv-oldest/installed: pyproject.toml requirements/oldest.txt
	$(OLDEST_PYTHON) -m venv --clear $(@D)
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([0-9.]*\).*/\1==\2.*/p' $< > $(@D)/floors.txt
	$(@D)/bin/python -m $(INSTALL) --constraint $(@D)/floors.txt -e . -r requirements/oldest.txt
	touch $@

.venv-newest/installed: pyproject.toml requirements/dev.txt
	$(NEWEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m $(INSTALL) -e . -r requirements/dev.txt
	touch $@

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/installed-dev
	$(BIN)/mkdocs $(or $(ARGS),build) --strict

bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable ".[plot]"
	touch $@

.venv/installed-%: requirements/%.txt .venv/installed
	$(PIP) --requirement $<
	touch $@
