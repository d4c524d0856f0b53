# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard native/*.?pp native/*/*.?pp)
CPP := $(NATIVE) $(wildcard benchmarks/*.cpp tests/*/*.?pp tests/*/*/*.?pp)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# One at a time. Most modules are never imported, so each is compiled when it first is.
PIP := flock .venv/pyvenv.cfg $(INSTALL) --no-compile
unexport PYTHONDONTWRITEBYTECODE
WITH_TOOLS := PATH="$(CURDIR)/$(BIN):$$PATH"

DRIVER := $(shell $(PYTHON) -c 'import ctypes; print(ctypes.CDLL("libcuda.so.1"))' >/dev/null 2>&1 && echo yes)

.PHONY: run set-up test test-cluster test-gpu lint format sanitize check-ring fuzz soak \
    bench bench-queues bench-cluster bench-rehearsal dist test-dist docs clean

run: .venv/built $(if $(DRIVER),.venv/extra-cuda)
	@$(BIN)/peerlane bench $(if $(FILE),"$(FILE)")

# All that `.ci/run` needs. With --jobs, the core compiles while the rest is installed.
set-up: .venv/built $(addprefix .venv/extra-,test cuda lint docs dist cluster ray)

test: .venv/built .venv/extra-test .venv/extra-cuda
	$(BIN)/pytest --numprocesses 2 --dist worksteal --ignore tests/cluster $(ARGS)

# As root.
CLUSTER := .venv/built .venv/extra-cluster .venv/extra-ray
test-cluster: $(CLUSTER)
	$(BIN)/pytest --numprocesses 3 --dist loadfile tests/cluster $(ARGS)

# Where $(PYTHON) has the dependencies, this builds against them, and so needs no network.
NEEDED := cuda.bindings hypothesis ml_dtypes nanobind pynvml pytest_timeout \
    safetensors scikit_build_core torch typer
HAS_NEEDED := $(PYTHON) -c 'import importlib, sys; list(map(importlib.import_module, sys.argv[1:]))' $(NEEDED)
test-gpu:
	@if $(HAS_NEEDED) 2>/dev/null && command -v cmake >/dev/null; then \
	    $(PYTHON) -m pip install --quiet --no-index --no-deps --no-build-isolation --upgrade \
	        --config-settings=build-dir=build/native --target build/site . || exit; \
	    python="env PYTHONPATH=$(CURDIR)/build/site:$$PYTHONPATH $(PYTHON)"; \
	else \
	    $(MAKE) --no-print-directory .venv/built .venv/extra-test .venv/extra-cuda || exit; \
	    python=$(BIN)/python; \
	fi; \
	$$python -c 'import peerlane; print(peerlane.device("cuda:0").name)' || exit; \
	$$python -m pytest -m gpu tests/contract tests/gpu --hypothesis-profile=brief --timeout-method=thread $(ARGS); tested=$$?; \
	$$python -m benchmarks.gpu && exit $$tested

lint: .venv/built .venv/extra-lint .venv/extra-test  # mypy reads PyTorch's types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python tests/checks/interface/check.py
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/extra-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	$(BIN)/clang-format -i $(CPP)

sanitize: .venv/built .venv/extra-test .venv/extra-cuda
	tests/checks/sanitize/run $(FORM)

check-ring: | $(BIN)/python
	$(BIN)/python tests/checks/ring/check.py $(ARGS)

fuzz: .venv/built .venv/extra-test .venv/extra-fuzz
	$(BIN)/python tests/checks/fuzz.py $(ARGS)

bench: .venv/built .venv/extra-test
	$(BIN)/python -m benchmarks --write docs/benchmarks.md

bench-queues: .venv/built .venv/extra-test .venv/extra-peers
	$(BIN)/python -m benchmarks.messages --write docs/benchmarks.md

bench-cluster: $(CLUSTER)
	PYTHONPATH=tests:tests/cluster $(BIN)/python -m benchmarks.cluster --write docs/cluster.md

bench-rehearsal: .venv/built
	$(BIN)/python -m benchmarks.rehearsal --write docs/routing.md

soak: .venv/built .venv/extra-test
	$(BIN)/python tests/queues/soak.py --kills 1000
	cd tests && ../$(BIN)/python -m faults.soak $(ARGS)

dist: .venv/built .venv/extra-dist
	rm -rf dist
	$(WITH_TOOLS) $(BIN)/python -m build --quiet --no-isolation --sdist --wheel -Cbuild-dir=build
	$(WITH_TOOLS) $(BIN)/auditwheel repair --wheel-dir dist dist/*-linux_*.whl
	rm dist/*-linux_*.whl

# As a user would: in a clean environment, away from this checkout.
test-dist: dist
	away=$$(mktemp -d) && trap 'rm -rf "$$away"' EXIT && $(PYTHON) -m venv "$$away" && cd "$$away" && \
	    bin/pip install --quiet --disable-pip-version-check "$(CURDIR)"/dist/*.whl && bin/peerlane bench

docs: .venv/extra-docs .venv/extra-lint
	$(WITH_TOOLS) $(BIN)/mkdocs build --strict --quiet

clean:
	rm -rf .venv build dist

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Peerlane needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv || { rm -rf .venv; exit 1; }

# Prints the requirements that pyproject.toml lists under a table and a key.
requirements = $(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))$(1), sep="\n")'

.venv/build-tools: pyproject.toml | $(BIN)/python
	@echo "Installing the build tools and the dependencies"
	@$(call requirements,["build-system"]["requires"]) > $@.txt
	@$(call requirements,["project"]["dependencies"]) >> $@.txt
	@$(PIP) -r $@.txt cmake ninja
	@touch $@

.venv/built: .venv/build-tools CMakeLists.txt $(NATIVE)
	@echo "Building Peerlane"
	@$(WITH_TOOLS) $(INSTALL) --no-deps --no-build-isolation --config-settings=build-dir=build --editable .
	@touch $@

# For `tests/stand_in/run --torch`.
.venv/torch-cuda/ready: $(wildcard tests/stand_in/torch_cuda/*.*) tests/stand_in/extensions.hpp \
    | .venv/built .venv/extra-test .venv/extra-cuda
	@echo "Setting up PyTorch's CUDA build for the stand-in driver"
	@$(BIN)/python tests/stand_in/torch_cuda/set_up.py $(@D)
	@touch $@

# NIXL asks for any PyTorch, and would get one of several GB.
.venv/extra-cluster: | .venv/extra-test

.venv/extra-%: pyproject.toml | .venv/build-tools
	@echo "Installing the $* tools"
	@$(call requirements,["project"]["optional-dependencies"]["$*"]) > $@.txt
	@$(PIP) -r $@.txt
	@touch $@
