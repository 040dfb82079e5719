PYTHON ?= python3
# cpu or gpu: which faiss to install
FAISS ?= cpu
BIN := .venv/bin
# Only the modules that are used get compiled, at their first import. Without that cache every start is slow.
unexport PYTHONDONTWRITEBYTECODE
# Two processes of one thread each are much faster than one of two.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal

.PHONY: install demo test test-slow test-all lint
install: .venv/installed-$(FAISS)

.venv/installed-$(FAISS): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --editable ".[$(FAISS),dev]"
	touch $@

demo: install
	$(BIN)/python -m fedrobust.simulate --config demo --overwrite

test: install
	$(PYTEST)

test-slow: install
	$(PYTEST) -m slow

test-all: install
	$(PYTEST) -m ""

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/lint_methods.py fedrobust
