# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
BIN = $(VENV)/bin
PYTEST = pytest -q -n 2 --dist worksteal
# `make gpu` puts ON before its commands, and passes REPORT to the report.
ON ?=
REPORT ?= --minutes 8 --out report

.PHONY: run test test-thorough lint faults test-oldest test-mock gpu sanitize

run: $(VENV)/installed
	$(BIN)/python examples/train_digits.py

test: $(VENV)/installed
	$(BIN)/$(PYTEST) -m 'not thorough'

test-thorough: $(VENV)/installed
	$(BIN)/$(PYTEST) -m thorough

# mypy cannot see through an editable install, so it gets the package as a folder of links.
lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/tilegrad
	for part in bench harness layers reference triton_kernels tilegrad/__init__.py; do ln -sfn ../../../$$part build/typing/tilegrad; done
	cd build/typing && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml -p tilegrad

faults: $(VENV)/installed
	$(BIN)/python tests/planted_faults.py

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/$(PYTEST) tests/triton_kernels tests/harness/test_emulator.py tests/harness/test_properties.py \
		tests/layers/test_binding.py tests/layers/test_compat.py tests/layers/test_normalization.py \
		tests/layers/test_fusing.py tests/layers/test_explain.py tests/layers/test_conv1d.py \
		tests/layers/test_conv_transpose.py tests/compiler

# The code that needs a GPU, on a stand-in for the CUDA runtime with two cards. Status 77 means that it cannot be built.
test-mock: $(VENV)/installed
	MOCKCUDA_DEVICES=2 tests/mockcuda/run --values $(BIN)/$(PYTEST) -m 'gpu or either' || [ $$? = 77 ]

gpu: $(VENV)/installed
	$(ON) $(BIN)/python -c 'import torch; torch.cuda.is_available() or exit("make gpu needs a GPU, and there is none")'
	$(ON) $(BIN)/pytest -q -m gpu; tests=$$?; $(ON) $(BIN)/tilegrad-bench report $(REPORT) && exit $$tests

# Needs a GPU and the CUDA toolkit. PyTorch's allocator would hide small overruns.
sanitize: $(VENV)/installed
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 $(BIN)/pytest -q tests/harness/test_properties.py tests/triton_kernels/test_variants.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[test,lint]'
	touch $@

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q -e '.[test]' 'torch==2.11.*' 'triton==3.6.*' 'torchvision==0.26.*'
	touch $@
