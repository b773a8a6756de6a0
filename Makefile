PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo demo-qa test test-quick lint

demo: $(VENV)/.installed
	$(BIN)/relit fit --config configs/pixel-demo.yaml
	@echo "Look at runs/pixel-demo/images/eval_reconstruction.png"

demo-qa: $(VENV)/.installed
	$(BIN)/relit fit --config configs/qa-demo.yaml

test: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist loadfile

test-quick: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes first and alone, so that no other package's wishes choose its build.
$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch==2.13.0
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
