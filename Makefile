# `make demo` and `make test` need only Python 3.11 or newer, Go and make. CONTRIBUTING.md lists the targets.
PYTHON ?= python3
# TORCH=cpu takes torch's small build without CUDA.
TORCH ?=
# What pytest runs, and with which options.
TESTS ?=

# uv compiles nothing, so with this set each of the many processes would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python --constraints constraints.txt $(TORCH:%=--torch-backend %)

.PHONY: demo test lint pytest go-test test-hosts constraints has-go
.NOTPARALLEL:

demo: has-go .venv/installed
	$(BIN)/fedloom demo

test: lint go-test pytest

lint: has-go .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@unformatted=$$(gofmt -l chaincode) && test -z "$$unformatted" || { echo "Run gofmt -w $$unformatted" >&2; exit 1; }
	cd chaincode && go vet ./...

go-test: has-go
	cd chaincode && go test ./...

pytest: has-go .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 $(TESTS)

test-hosts: has-go .venv/installed-dev
	FEDLOOM_TEST_HOSTS=1 $(BIN)/pytest tests/consortium/test_page.py

constraints: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file constraints.txt

has-go:
	@command -v go >/dev/null || { echo "Fedloom's contract is built with Go, which is not on PATH." \
		"Install it from https://go.dev/dl." >&2; exit 2; }

.venv/installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable '.[dev]'
	@touch $@ .venv/installed

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { echo "Fedloom needs Python 3.11" \
		"or newer, which $(PYTHON) is not. Name one, as in: make demo PYTHON=python3.11" >&2; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
