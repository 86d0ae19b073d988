# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
BIN = $(VENV)/bin

.PHONY: run test lint faults test-oldest sanitize

run: $(VENV)/installed
	$(BIN)/python examples/train_digits.py

test: $(VENV)/installed
	$(BIN)/pytest -q -n 2 --dist worksteal

# mypy cannot see through an editable install, so it gets the namespace as a folder of links.
lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/tilegrad
	for folder in bench harness layers reference triton_kernels; do ln -sfn ../../../$$folder build/typing/tilegrad/$$folder; done
	cd build/typing && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml -p tilegrad

faults: $(VENV)/installed
	$(BIN)/python tests/planted_faults.py

test-oldest: $(OLDEST)/installed
	$(OLDEST)/bin/pytest -q -n 2 --dist worksteal tests/test_binding.py tests/test_compat.py tests/test_compiled_*.py tests/test_properties.py

# Needs a GPU and the CUDA toolkit. PyTorch's allocator would hide small overruns.
sanitize: $(VENV)/installed
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 $(BIN)/pytest -q tests/test_properties.py tests/test_variants.py

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e '.[test,lint]'
	touch $@

$(OLDEST)/installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install -q -e '.[test]' 'torch==2.11.*' 'triton==3.6.*' 'torchvision==0.26.*'
	touch $@
