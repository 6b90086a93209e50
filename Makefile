# EXTRAS=cuda or EXTRAS=tpu installs JAX for an accelerator.
PYTHON ?= python3
EXTRAS ?=
CONFIG ?= wine-ntk
OUT ?= results/$(basename $(notdir $(CONFIG)))
BIN := .venv/bin
INSTALLED := .venv/.installed-$(EXTRAS)
DEVELOPMENT := .venv/.development

.PHONY: run test lint docs reproduce benchmark install

run: $(INSTALLED)
	$(BIN)/implicit-norms run $(CONFIG) --out $(OUT)

test: $(DEVELOPMENT) $(INSTALLED)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: $(DEVELOPMENT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(DEVELOPMENT)
	$(BIN)/mkdocs build --strict

reproduce: $(INSTALLED)
	$(BIN)/implicit-norms reproduce $(OPTIONS)

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/sweeps.py
	$(BIN)/python benchmarks/max_margin.py

install: $(INSTALLED)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

$(INSTALLED): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".$(if $(EXTRAS),[$(EXTRAS)])"
	@touch $@

$(DEVELOPMENT): pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[dev]"
	@touch $@
