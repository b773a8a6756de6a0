PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := $(VENV)/oldest
GPU_PYTHON ?= $(BIN)/python

.PHONY: demo demo-qa test test-all test-quick test-oldest test-gpu lint docs

# Threads that spin as they wait would slow a demo several times over, if other work starts beside it.
# The pixel model is too small to gain from a second thread at all.
demo: export OMP_NUM_THREADS ?= 1
demo-qa: export OMP_WAIT_POLICY ?= PASSIVE

demo: $(VENV)/.installed
	$(BIN)/relit fit --config configs/pixel-demo.yaml
	@echo "Look at runs/pixel-demo/images/eval_reconstruction.png"

demo-qa: $(VENV)/.installed
	$(BIN)/relit fit --config configs/qa-demo.yaml

test: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow or promise"

# The rest, but for the tests of test-gpu. Those of tests/cluster mostly wait, so they come first,
# and there is a third worker.
test-all: $(VENV)/.installed
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder \
		-m "slow and not promise and not gpu"

test-quick: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

# The quick tests on the oldest transformers that pyproject.toml allows. The plugin that is turned
# off belongs to the newer huggingface_hub.
test-oldest: $(VENV)/.installed $(OLDEST)/.installed
	PYTHONPATH=$(abspath $(OLDEST)) $(BIN)/pytest -n 2 --dist loadfile -m "not slow" \
		-p no:huggingface_hub

# With GPU_PYTHON=python3 it installs nothing. The benchmark runs even if a test fails.
test-gpu: $(if $(filter $(BIN)/python,$(GPU_PYTHON)),$(VENV)/.installed)
	export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1; \
	$(GPU_PYTHON) -m pytest tests/gpu -m gpu --durations=5; tests=$$?; \
	$(GPU_PYTHON) -m benchmarks.gpu && exit $$tests

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The site goes to build/site. A broken link or a docstring that names a missing argument fails it.
docs: $(VENV)/.installed
	PATH=$(abspath $(BIN)):$$PATH mkdocs build --strict

# torch goes first and alone, so that no other package's wishes choose its build.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# This release of transformers needs an older huggingface_hub, and otherwise what is installed.
$(OLDEST)/.installed: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(OLDEST) \
		transformers==5.17.0 huggingface_hub==1.33.0
	touch $@
