# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard native/*.?pp native/*/*.?pp)
CPP := $(NATIVE) $(wildcard benchmarks/*.cpp tests/stand_in/*.?pp)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: run test lint format bench clean

run: .venv/built
	@$(BIN)/peerlane bench $(if $(FILE),"$(FILE)")

test: .venv/built .venv/extra-test
	$(BIN)/pytest $(ARGS)

lint: .venv/built .venv/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/extra-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CPP)

bench: .venv/built .venv/extra-test
	$(BIN)/python -m benchmarks --write docs/benchmarks.md

clean:
	rm -rf .venv build

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Peerlane needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

# Prints the requirements that pyproject.toml lists under a table and a key.
requirements = $(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))$(1), sep="\n")'

.venv/build-tools: pyproject.toml | $(BIN)/python
	@echo "Installing the build tools"
	@$(call requirements,["build-system"]["requires"]) > $@.txt
	@$(PIP) -r $@.txt cmake ninja
	@touch $@

.venv/built: .venv/build-tools CMakeLists.txt $(NATIVE)
	@echo "Building Peerlane"
	@PATH="$(CURDIR)/$(BIN):$$PATH" $(PIP) --no-build-isolation --config-settings=build-dir=build --editable .
	@touch $@

.venv/extra-%: pyproject.toml | $(BIN)/python
	@echo "Installing the $* tools"
	@$(call requirements,["project"]["optional-dependencies"]["$*"]) > $@.txt
	@$(PIP) -r $@.txt
	@touch $@
