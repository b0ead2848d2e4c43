PYTHON ?= python3
BIN := .venv/bin
PYTEST_OPTIONS ?= -q --numprocesses auto --maxprocesses 4 --dist loadfile

OLDEST_VENV ?= build/oldest
OLDEST_TESTS ?= tests/training tests/evaluation tests/export tests/test_notebook.py
KAGGLE_PACKAGES := numpy==2.1.3 torch==2.11.0 torchvision==0.26.0
OLDEST_UV := VIRTUAL_ENV="$(OLDEST_VENV)" "$(OLDEST_VENV)/bin/uv"
CHECK_KAGGLE_PACKAGES := for package in $(KAGGLE_PACKAGES); do \
	$(OLDEST_UV) pip freeze 2>/dev/null | grep -qxF $$package || { echo "Installing dondo replaced $$package." >&2; exit 1; }; done

.PHONY: install demo test test-oldest test-oldest-serving lint benchmark

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/dondo demo

test: install
	$(BIN)/pytest $(PYTEST_OPTIONS)

# Installs dondo twice on top of KAGGLE_PACKAGES: with the newest dependencies, as a user gets them, then with the floors.
$(OLDEST_VENV)/.installed: pyproject.toml Makefile
	@test ! -e "$(OLDEST_VENV)" || test -f "$(OLDEST_VENV)/pyvenv.cfg" || \
		{ echo "OLDEST_VENV ($(OLDEST_VENV)) exists and is not a virtual environment. Choose a new path." >&2; exit 1; }
	$(PYTHON) -m venv --clear "$(OLDEST_VENV)"
	"$(OLDEST_VENV)/bin/pip" install --quiet uv
	$(OLDEST_UV) pip install --quiet $(KAGGLE_PACKAGES)
	$(OLDEST_UV) pip install --quiet --editable .
	@$(CHECK_KAGGLE_PACKAGES)
	$(OLDEST_UV) pip install --quiet --upgrade --resolution lowest-direct --editable ".[test]"
	@$(CHECK_KAGGLE_PACKAGES)
	touch "$@"

# uv compiles no bytecode, so with PYTHONDONTWRITEBYTECODE every subprocess would compile torch again.
test-oldest: $(OLDEST_VENV)/.installed
	PYTHONDONTWRITEBYTECODE= PYTHONPATH="$(CURDIR)" "$(OLDEST_VENV)/bin/pytest" $(PYTEST_OPTIONS) $(OLDEST_TESTS)

test-oldest-serving:
	$(MAKE) test-oldest OLDEST_TESTS=tests/serving

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: install
	$(BIN)/python -m benchmarks.speed
