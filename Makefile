PYTHON  ?= python3
VENV    ?= .venv
SUITE   ?= suites/alexnet.toml
ARGS    ?=
STEPS   ?=
BENCH   ?= .venv-bench
HISTORY ?= results/nightly
REPORTS ?= build/nightly
# A command that runs a program on a simulated GPU. The gpu tests use it where it exists and no GPU does.
SIMGPU  ?= ../shared/simgpu/run
MODELS  ?= t4 rtx4090 h100

COMMA    := ,
BIN      := $(VENV)/bin
CUDA     := $(shell $(PYTHON) -I gpubench/devices/driver.py)
GPU_RUN  := $(if $(CUDA),,$(wildcard $(SIMGPU)))
# Linux has the CUDA compilers as wheels, so the tests compile the kernels there even without a GPU.
GPU_TEST := $(if $(CUDA)$(filter Linux,$(shell uname -s)),$(COMMA)$(or $(CUDA),cuda13)$(COMMA)sass)
TESTING  := $(VENV)/.test$(GPU_TEST)
# The releases of PyTorch that are built for each extra's CUDA.
TORCH    ?= $(if $(filter cuda12,$(CUDA)),"torch<2.11","torch>=2.11")
SKIPPED  := $(VENV)/skipped-without-torch.txt
PYTEST   := $(BIN)/python -m pytest -q

# The tests and linters import few of their packages' modules, so each is compiled when it first is, and then kept.
$(TESTING) $(VENV)/.lint: PIP_ARGS := --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-torch test-gpu lint bench nightly ab gpu-check clean
.NOTPARALLEL:

run: $(VENV)/.$(or $(CUDA),base)
	$(BIN)/gpubench run $(SUITE) $(ARGS)

test: $(TESTING)
	$(PYTEST) -n auto --maxprocesses 8 -m "not gpu" --list-torch $(SKIPPED) $(ARGS)
ifeq ($(CUDA)$(GPU_RUN),)
	@echo "Skipping the gpu tests: there is no NVIDIA GPU, and no simulator at SIMGPU=$(SIMGPU)."
else
	@$(MAKE) --no-print-directory test-gpu
endif

# Once PyTorch has been installed: the tests that `make test` skipped without it.
test-torch:
	$(BIN)/python -c "import torch"
	test -s $(SKIPPED)
	$(PYTEST) -n auto --maxprocesses 8 -m "not gpu" @$(SKIPPED) $(ARGS)

# The simulator is an A100 unless it is told otherwise. The tests marked every_gpu run on its other models too.
test-gpu: $(TESTING)
	$(GPU_RUN) $(PYTEST) -n auto --maxprocesses 8 -m gpu --require-gpu $(ARGS)
	$(foreach model,$(if $(GPU_RUN),$(MODELS)),SIMGPU_DEVICE=$(model) SIMGPU_FULL_SIZE=1 SIMGPU_TRUNCATE_MMA=1 \
		$(GPU_RUN) $(PYTEST) -n auto --maxprocesses 8 -m every_gpu --require-gpu &&) true

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# PyTorch's CUDA wheels hold the toolkit's at their own versions, so it gets an environment of its own.
bench: $(BENCH)/.ready
	$(BENCH)/bin/python -m benchmarks.vendor $(SUITE) $(ARGS); first=$$?; \
		$(BENCH)/bin/python -m benchmarks.shapes $(ARGS) && exit $$first

$(BENCH)/.ready: pyproject.toml
	$(PYTHON) -m venv $(BENCH)
	$(BENCH)/bin/python -m pip install -q -e ".$(if $(CUDA),[$(CUDA)])" $(TORCH)
	@touch $@

# Runs the suite into HISTORY, writes the reports to REPORTS, and fails if the gate does.
nightly: $(VENV)/.$(or $(CUDA),base)
	$(BIN)/gpubench nightly "$(SUITE)" --history "$(HISTORY)" --reports "$(REPORTS)" $(ARGS)

ab: $(VENV)/.$(or $(CUDA),base)
	$(BIN)/gpubench ab "$(SUITE)" $(ARGS)

# Installs nothing. STEPS chooses among: doctor health race run tests race-rest tensor-cores pytorch energy ncu sanitizer
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(STEPS) --suite $(SUITE) \
		$(if $(wildcard $(BENCH)/.ready),--torch-python $(BENCH)/bin/python) $(ARGS)

clean:
	rm -rf $(VENV) $(BENCH) .mypy_cache .pytest_cache .ruff_cache .hypothesis

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# A marker file for each list of extras.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q $(PIP_ARGS) -e ".$(if $(filter base,$*),,[$*])"
	@touch $@
