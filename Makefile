# Each target installs what it needs into .venv. All that they take from the machine is Python 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --constraints constraints.txt
EXTRAS := local,registry,rtx,s3,tracing

.PHONY: demo test lint bench chaos chaos-memory test-models test-gpu constraints

demo: .venv/demo
	@$(BIN)/inferstream demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: .venv/test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/test
	$(BIN)/python -m benchmarks $(ARGS)

chaos: .venv/test
	$(BIN)/python -m tests.chaos $(ARGS)

chaos-memory: .venv/test
	$(BIN)/python -m tests.chaos.memory

test-models: .venv/test .venv-models/installed
	$(BIN)/pytest -m models -s

test-gpu: .venv/test
	$(BIN)/pytest -m gpu

constraints: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml \
		$(addprefix --extra=,$(shell echo $(EXTRAS) | tr , ' ')) --group test --group bench --output-file constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed; name one with PYTHON=")'
	@echo "Creating .venv" >&2
	@$(PYTHON) -m venv .venv
	@$(BIN)/pip install --quiet --constraint constraints.txt uv

.venv/demo: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing inferstream" >&2
	@$(INSTALL) --python .venv --compile-bytecode --editable '.[local]'
	@touch $@

.venv/test: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python .venv --compile-bytecode --editable '.[$(EXTRAS)]' --group test --group bench
	@touch $@

.venv-models/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-models
	$(BIN)/uv pip install --quiet --python .venv-models --group references
	@touch $@
