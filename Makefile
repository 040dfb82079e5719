PYTHON ?= python3
# cpu or gpu: which faiss to install
FAISS ?= cpu
BIN := .venv/bin

.PHONY: install demo test lint
install: .venv/installed-$(FAISS)

.venv/installed-$(FAISS): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[$(FAISS),dev]"
	touch $@

demo: install
	$(BIN)/python -m fedrobust.simulate --config demo --overwrite

test: install
	$(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
