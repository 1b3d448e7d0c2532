PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every module of torch and Ray takes minutes, and few of them are ever imported.
INSTALL := $(BIN)/python -m pip install --no-compile --quiet --disable-pip-version-check
CONDA_VENV := .cache/conda-venv
SANITIZED := .cache/sanitized
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-twins test-sanitized test-conda test-all test-heavy soak servers lint bench

demo: $(VENV)/.has-package
	$(BIN)/diskreplay demo

# Three workers keep two cores busy, since tests also wait for the disk and for timers.
# OpenBLAS's threads would spin for 0.1 s in every process that a test starts.
test: $(VENV)/.has-test
	OPENBLAS_NUM_THREADS=1 HYPOTHESIS_PROFILE=$${HYPOTHESIS_PROFILE:-brief} \
		$(BIN)/pytest -q -n 3 --dist worksteal -m "not heavy and not soak" $(TESTS)

# The quick tests of reading and drawing on the kernels' NumPy twins, as where there is no compiler.
test-twins:
	DISKREPLAY_KERNELS=numpy $(MAKE) test TESTS="--ignore=tests/formats \
		--ignore=tests/commands --ignore=tests/diagnostics"

# The kernels' tests, and those that give them damaged stores, under GCC's sanitizers.
test-sanitized: $(VENV)/.has-test
	rm -rf $(SANITIZED)
	CC=gcc CFLAGS="-g1 $(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		$(INSTALL) --no-deps --target $(SANITIZED) .
	LD_PRELOAD=$$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		DISKREPLAY_KERNELS=compiled $(BIN)/pytest -q -n 2 --import-mode append \
		-o pythonpath="$(SANITIZED) . tools" -m "not heavy and not soak" \
		tests/kernels/test_kernels.py tests/read/test_cache.py tests/storage/test_hostile.py

# The quick tests, with the README's examples among them, on conda-forge's newest Python.
# For a new Python, pip compiles some packages: h5py needs HDF5, and -O1 saves time.
# PettingZoo refuses such a Python, but our adapter's tests need only its base classes.
test-conda:
	test -x $(CONDA_VENV)/bin/python || tools/servers/from-conda-forge.sh conda-venv python pip hdf5
	HDF5_DIR=$(abspath $(CONDA_VENV)) CFLAGS="-O1 -g0" $(MAKE) VENV=$(CONDA_VENV) $(CONDA_VENV)/.has-test
	$(CONDA_VENV)/bin/python -m pip install --quiet --no-deps --ignore-requires-python pettingzoo
	$(MAKE) VENV=$(CONDA_VENV) test

test-all: test test-heavy

# The quick tests that Hypothesis generates run again here, with six times the examples.
test-heavy: $(VENV)/.has-test-all servers
	$(BIN)/pytest -q -n 3 --dist loadgroup -m "(heavy or hypothesis) and not soak"

# The long runs, whose short versions are among the other tests. CI leaves them out.
soak: $(VENV)/.has-test-all servers
	$(BIN)/pytest -q -n 2 --dist loadgroup -m soak --timeout 3600

servers: $(VENV)/.has-package
	command -v glusterfsd >/dev/null || tools/servers/install-gluster.sh
	command -v chromium >/dev/null || tools/servers/install-chromium.sh
	test -x .cache/minio/bin/minio || tools/servers/install-minio.sh
	test -e .cache/lerobot/ready || tools/servers/install-lerobot.sh
	test -e .cache/lerobot-av/ready || tools/servers/install-lerobot-av.sh $(BIN)/python
	test -e .cache/d3rlpy/ready || tools/servers/install-d3rlpy.sh $(BIN)/python

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench:
	$(MAKE) VENV=.venv-bench .venv-bench/.has-bench
	test -x .cache/minio/bin/minio || tools/servers/install-minio.sh
	test -e .cache/lerobot/ready || tools/servers/install-lerobot.sh
	test -e .cache/d3rlpy/ready || tools/servers/install-d3rlpy.sh .venv-bench/bin/python
	.venv-bench/bin/python -m bench $(BENCH)

$(VENV)/.has-package: pyproject.toml tools/build_kernels.py $(wildcard diskreplay/*/*.pyx diskreplay/*/*.pxi)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "diskreplay needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable ".[all]"
	touch $@

# One of the dependency groups in pyproject.toml.
$(VENV)/.has-%: $(VENV)/.has-package
	$(INSTALL) --group $*
	touch $@
