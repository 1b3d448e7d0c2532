PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-all test-heavy soak servers lint bench

demo: $(VENV)/.has-package
	$(BIN)/diskreplay demo

test: $(VENV)/.has-test
	$(BIN)/pytest -q -n 2 -m "not heavy and not soak"

test-all: test test-heavy

test-heavy: $(VENV)/.has-test-all servers
	$(BIN)/pytest -q -n 2 --dist loadgroup -m "heavy and not soak"

# The long runs, whose short versions are among the other tests. CI leaves them out.
soak: $(VENV)/.has-test-all servers
	$(BIN)/pytest -q -n 2 --dist loadgroup -m soak --timeout 3600

servers:
	command -v glusterfsd >/dev/null || tools/servers/install-gluster.sh
	command -v chromium >/dev/null || tools/servers/install-chromium.sh
	test -x .cache/minio/bin/minio || tools/servers/install-minio.sh

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench:
	$(MAKE) VENV=.venv-bench .venv-bench/.has-bench
	test -x .cache/minio/bin/minio || tools/servers/install-minio.sh
	.venv-bench/bin/python -m bench $(BENCH)

$(VENV)/.has-package: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "diskreplay needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable ".[all]"
	touch $@

# One of the dependency groups in pyproject.toml.
$(VENV)/.has-%: $(VENV)/.has-package
	$(INSTALL) --group $*
	touch $@
