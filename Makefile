# EXTRAS=cuda, EXTRAS=cuda13 or EXTRAS=tpu installs JAX for an accelerator.
# LOWEST=1 installs the lowest version of each dependency that pyproject.toml allows.
# UV=uv installs with that program, which is quicker than pip.
PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=
CONFIG ?= wine-ntk
OUT ?= results/$(basename $(notdir $(CONFIG)))
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed-$(EXTRAS)
PINS := $(if $(LOWEST),$(VENV)/lowest.txt)
PIP := $(if $(UV),$(UV) pip install --python $(VENV),$(BIN)/python -m pip install --no-compile)
INSTALL := $(PIP) -q $(PINS:%=-c %)
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: run test test-slow lint docs figures reproduce benchmark install install-test

run: $(INSTALLED)
	$(BIN)/implicit-norms run $(CONFIG) --out $(OUT)

# Most tests compile without optimisations, which is quicker. Those of accuracy compile as users do.
test: install-test
	$(PYTEST) -m "not slow and not accuracy"
	OPTIMISED_TESTS=1 $(PYTEST) -m "not slow and accuracy"

test-slow: install-test
	$(PYTEST) -m "slow and not accuracy"
	OPTIMISED_TESTS=1 $(PYTEST) -m "slow and accuracy"

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.extra-docs
	$(BIN)/mkdocs build --strict

figures: $(INSTALLED) $(VENV)/.frameworks
	$(BIN)/python docs/figures.py

reproduce: $(INSTALLED)
	$(BIN)/implicit-norms reproduce $(OPTIONS)

benchmark: $(INSTALLED)
	$(BIN)/python benchmarks/sweeps.py
	$(BIN)/python benchmarks/deep.py
	$(BIN)/python benchmarks/preconditioners.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/derivatives.py
	$(BIN)/python benchmarks/max_margin.py
	$(BIN)/python benchmarks/norms.py
	$(BIN)/python benchmarks/leave_one_out.py
	$(BIN)/python benchmarks/risk.py
	$(BIN)/python benchmarks/networks.py
	$(BIN)/python benchmarks/network_profile.py
	$(BIN)/python benchmarks/compiler_flag.py

install: $(INSTALLED)

install-test: $(INSTALLED) $(VENV)/.extra-test $(VENV)/.frameworks

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/lowest.txt: pyproject.toml | $(BIN)/python
	sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\(.*\)",/\1==\2/p' $< > $@

$(INSTALLED): pyproject.toml $(PINS) | $(BIN)/python
	$(INSTALL) -e ".$(if $(EXTRAS),[$(EXTRAS)])"
	@touch $@

$(VENV)/.extra-%: pyproject.toml | $(BIN)/python
	$(INSTALL) -e ".[$*]"
	@touch $@

# The tests of a framework that does not install, or does not import, are skipped.
$(VENV)/.frameworks: pyproject.toml | $(BIN)/python
	-$(INSTALL) -e ".[frameworks]"
	@touch $@
