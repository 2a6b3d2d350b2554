PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

DATA ?= $(ONWARD_TEST_DATA)

.PHONY: demo quick test long lint docs accuracy benchmark gpu simulated

demo: $(VENV)/.installed
	$(BIN)/onward train digits --run-dir runs/digits

quick: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --quick --numprocesses 2 -rfE

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m "not long" --numprocesses 2

long: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m long --numprocesses 2

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	$(BIN)/python docs/site/build.py

accuracy: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/accuracy.py $(DATA)

benchmark: $(VENV)/.installed-peers
	$(BIN)/python benchmarks/speed

gpu: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -m gpu --numprocesses 4
	$(BIN)/python benchmarks/gpu

simulated: $(VENV)/.installed-dev
	$(BIN)/python tests/support/simulated_cuda pytest -m gpu --numprocesses 2

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ $(VENV)/.installed

# The site needs neither torch nor onward.
$(VENV)/.installed-docs: constraints.txt | $(BIN)/python
	$(INSTALL) zensical
	touch $@

# pip reads dependency groups from 25.1 on.
$(VENV)/.installed-peers: $(VENV)/.installed
	$(INSTALL) 'pip>=25.1'
	$(INSTALL) --group peers
	touch $@
