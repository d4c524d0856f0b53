# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(wildcard native/*.?pp native/*/*.?pp)
CPP := $(NATIVE) $(wildcard native/*/*.cu benchmarks/*.cpp tests/*/*.?pp tests/*/*/*.?pp)
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# One at a time. Most modules are never imported, so each is compiled when it first is.
PIP := flock .venv/pyvenv.cfg $(INSTALL) --no-compile
unexport PYTHONDONTWRITEBYTECODE
WITH_TOOLS := PATH="$(CURDIR)/$(BIN):$$PATH"

DRIVER := $(shell $(PYTHON) -c 'import ctypes; print(ctypes.CDLL("libcuda.so.1"))' >/dev/null 2>&1 && echo yes)

.PHONY: run set-up test test-slow test-cluster test-gpu test-torch-cuda test-kernels test-gvisor test-oldest \
    test-newest test-executor test-vllm bench-vllm lint format sanitize check-ring check-ptx ptx fuzz soak \
    soak-cluster bench bench-queues bench-tasks bench-cluster \
    bench-rehearsal dist test-dist docs clean

run: .venv/built $(if $(DRIVER),.venv/extra-cuda)
	@$(BIN)/peerlane bench $(if $(FILE),"$(FILE)")

# All that `.ci/run` needs. With --jobs, the core compiles while the rest is installed.
set-up: .venv/built $(addprefix .venv/extra-,test cuda lint ptx docs dist cluster ray) .venv/torch-cuda/ready

ON_ONE_HOST := $(BIN)/pytest --numprocesses 2 --dist worksteal --ignore tests/cluster
test: .venv/built .venv/extra-test .venv/extra-cuda
	$(ON_ONE_HOST) -m "not slow" $(ARGS)

test-slow: .venv/built .venv/extra-test .venv/extra-cuda
	$(ON_ONE_HOST) -m slow $(ARGS)

# As root.
CLUSTER := .venv/built .venv/extra-cluster .venv/extra-ray
test-cluster: $(CLUSTER)
	$(BIN)/pytest --numprocesses 3 --dist loadfile tests/cluster $(ARGS)

test-gpu:
	@PYTHON="$(PYTHON)" tests/checks/gpu/run $(STEPS)

# FORM=short runs a part of each of the next two, as `.ci/run` does.
SHORT := $(filter short,$(FORM))
PYTEST := pytest -q --numprocesses 2 --dist worksteal --hypothesis-profile brief -p no:cacheprovider
ON_GPUS := $(PYTEST) -m gpu --timeout-method thread
WITH_TORCH := tests/stand_in/run --torch

test-torch-cuda: .venv/torch-cuda/ready
	$(WITH_TORCH) $(ON_GPUS) $(if $(SHORT),,tests/contract) tests/gpu tests/pytorch $(ARGS)
	PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True $(WITH_TORCH) $(ON_GPUS) \
	    $(if $(SHORT),tests/pytorch/test_cuda.py -k "gpus or memory",tests/contract tests/gpu tests/pytorch) $(ARGS)
	$(if $(SHORT),,$(WITH_TORCH) --p2p none $(ON_GPUS) tests/contract tests/gpu tests/pytorch $(ARGS))

test-kernels: .venv/built .venv/extra-test .venv/extra-cuda check-ptx
	$(BIN)/$(PYTEST) --every-fault tests/simulated/test_kernels.py tests/simulated/test_faults.py -k kernels $(ARGS)
	PEERLANE_KERNELS=0 tests/stand_in/run $(ON_GPUS) tests/contract tests/gpu tests/pytorch $(ARGS)

# As root.
IN_GVISOR := tests/checks/gvisor/run
SANDBOXED := $(if $(SHORT),$(addprefix tests/,contract/test_versions.py queues/test_messages.py queues/test_sharing.py),\
    tests/contract tests/queues tests/versions)
test-gvisor: .venv/built .venv/extra-test .venv/extra-cuda
	tests/stand_in/run true
	$(IN_GVISOR) $(BIN)/$(PYTEST) -m "not gpu" $(SANDBOXED) tests/memory/test_pool.py $(ARGS)
	$(IN_GVISOR) tests/stand_in/run $(ON_GPUS) $(if $(SHORT),tests/gpu/test_queues.py,tests/contract tests/gpu) $(ARGS)

# With micromamba. As root, Ray's tests run too.
test-oldest test-newest:
	tests/checks/versions/run $(@:test-%=%) $(ARGS)

# With Python 3.11, and Debian's libpython3.11-testsuite.
test-executor: .venv/built
	$(BIN)/python tests/checks/executor.py

# As root.
BESIDE_VLLM := tests/checks/vllm/run
test-vllm: build/vllm/peerlane
	$(BESIDE_VLLM) pytest tests/checks/vllm $(ARGS)

lint: .venv/built .venv/extra-lint .venv/extra-test  # mypy reads PyTorch's types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/checks/interface/typed_calls.py
	$(BIN)/lint-imports --no-logo
	$(BIN)/python tests/checks/circles.py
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

check-ptx: .venv/extra-ptx
	$(BIN)/python tests/checks/kernels/ptx.py

ptx: .venv/extra-ptx
	$(BIN)/python tests/checks/kernels/ptx.py --renew

fuzz: .venv/built .venv/extra-test .venv/extra-fuzz
	$(BIN)/python tests/checks/fuzz.py $(ARGS)

bench: .venv/built .venv/extra-test
	$(BIN)/python -m benchmarks --write docs/benchmarks.md

bench-queues: .venv/built .venv/extra-test .venv/extra-peers
	$(BIN)/python -m benchmarks.messages --write docs/benchmarks.md

bench-tasks: .venv/built .venv/extra-test .venv/extra-peers .venv/extra-ray
	PYTHONPATH=tests:tests/cluster $(BIN)/python -m benchmarks.tasks --write docs/benchmarks.md

bench-cluster: $(CLUSTER)
	PYTHONPATH=tests:tests/cluster $(BIN)/python -m benchmarks.cluster --write docs/cluster.md

bench-vllm: build/vllm/peerlane
	$(BESIDE_VLLM) python -m benchmarks.vllm_updates --write docs/vllm.md

bench-rehearsal: .venv/built
	$(BIN)/python -m benchmarks.rehearsal --write docs/routing.md

# As root.
soak-cluster: $(CLUSTER)
	PYTHONPATH=tests:tests/cluster $(BIN)/python -m soak $(ARGS)

soak: .venv/built .venv/extra-test
	$(BIN)/python tests/queues/soak.py --kills 1000
	cd tests && ../$(BIN)/python -m queues.executor_soak
	cd tests && ../$(BIN)/python -m versions.soak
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

build/vllm/kernels.so: tests/checks/vllm/set-up $(wildcard tests/checks/vllm/platform/*/*.py)
	@echo "Setting up vLLM for the CPU"
	@PYTHON="$(PYTHON)" tests/checks/vllm/set-up $(@D)

build/vllm/peerlane: build/vllm/kernels.so pyproject.toml CMakeLists.txt $(NATIVE)
	@$(@D)/bin/pip install --quiet --disable-pip-version-check --editable .
	@$(@D)/bin/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include model.safetensors
	@touch $@

# NIXL asks for any PyTorch, and would get one of several GB.
.venv/extra-cluster: | .venv/extra-test

.venv/extra-%: pyproject.toml | .venv/build-tools
	@echo "Installing the $* tools"
	@$(call requirements,["project"]["optional-dependencies"]["$*"]) > $@.txt
	@$(PIP) -r $@.txt
	@touch $@
