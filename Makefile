PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Compiling every module of torch and Ray takes minutes, and few of them are ever imported.
INSTALL := $(BIN)/python -m pip install --no-compile --quiet --disable-pip-version-check
CONDA_VENV := .cache/conda-venv
LOWEST_VENV := .cache/lowest-venv
WHEEL_VENV := .cache/wheel-venv
SANITIZED := .cache/sanitized
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
# It links against glibc 2.17, whereas a system's compiler asks for that system's glibc.
MANYLINUX_GCC := $(abspath .cache/manylinux/bin/x86_64-conda-linux-gnu-gcc)
UV := $(BIN)/uv --quiet
# Three workers keep two cores busy, since tests also wait for the disk and for timers.
# OpenBLAS's threads would spin for 0.1 s in every process that a test starts.
quick_tests = OPENBLAS_NUM_THREADS=1 HYPOTHESIS_PROFILE=$${HYPOTHESIS_PROFILE:-brief} \
	$(1)/bin/pytest -q -n 3 --dist worksteal -m "not heavy and not soak" $(TESTS)
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-twins test-sanitized test-conda test-wheels test-all test-heavy soak
.PHONY: wheels conda-venv servers lint bench

demo: $(VENV)/.has-package
	$(BIN)/diskreplay demo

test: $(VENV)/.has-test
	$(call quick_tests,$(VENV))

# The quick tests on the kernels' NumPy twins, as where there is no compiler, and on the lowest
# versions that pyproject.toml allows.
test-twins: $(LOWEST_VENV)/.has-lowest
	DISKREPLAY_KERNELS=numpy $(call quick_tests,$(LOWEST_VENV))

# The kernels' tests, and those that give them damaged stores, under GCC's sanitizers.
test-sanitized: $(VENV)/.has-test $(SANITIZED)/.has-package
	LD_PRELOAD=$$(gcc -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 PYTHONMALLOC=malloc \
		DISKREPLAY_KERNELS=compiled $(BIN)/pytest -q -n 2 --import-mode append \
		-o pythonpath="$(SANITIZED) . tools" -m "not heavy and not soak" \
		tests/kernels/test_kernels.py tests/read/test_cache.py tests/storage/test_hostile.py

# The quick tests, with the README's examples among them, on conda-forge's newest Python.
test-conda: conda-venv
	$(call quick_tests,$(CONDA_VENV))

# For a new Python, pip compiles some packages: h5py needs HDF5, and -O1 saves time.
# PettingZoo refuses such a Python, but our adapter's tests need only its base classes.
conda-venv:
	test -x $(CONDA_VENV)/bin/python || tools/servers/from-conda-forge.sh conda-venv python pip hdf5
	HDF5_DIR=$(abspath $(CONDA_VENV)) CFLAGS="-O1 -g0" $(MAKE) VENV=$(CONDA_VENV) $(CONDA_VENV)/.has-test
	$(CONDA_VENV)/bin/python -m pip install --quiet --no-deps --ignore-requires-python pettingzoo

# The wheel in a new environment, with NumPy 1 if this Python has it, and no compiler on the PATH.
test-wheels: wheels
	$(UV) venv --clear --python "$$(command -v $(PYTHON))" $(WHEEL_VENV)
	$(UV) pip install --python $(WHEEL_VENV) --no-build dist/*.whl "numpy<2; python_version < '3.13'"
	PATH=$(abspath $(WHEEL_VENV))/bin python tools/check_wheel.py

# An sdist, and from that an x86-64 manylinux wheel for $(PYTHON). Both go to dist/.
# Python's command for linking, and conda-forge's specs, would put our folders into the wheel.
wheels: $(VENV)/.has-packaging
	test -x $(MANYLINUX_GCC) || tools/servers/from-conda-forge.sh manylinux \
		gcc_impl_linux-64 sysroot_linux-64=2.17
	rm -rf build dist
	DISKREPLAY_KERNELS=compiled CC=$(MANYLINUX_GCC) \
		LDSHARED="$(MANYLINUX_GCC) -specs=builtin.specs -shared -pthread -s" \
		$(BIN)/uv build --python "$$(command -v $(PYTHON))" --out-dir build
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --plat manylinux_2_17_x86_64 --only-plat \
		--wheel-dir dist build/*.whl
	mv build/*.tar.gz dist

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

# The test tools are at their newest. The package is this folder, with the kernels of $(VENV).
$(LOWEST_VENV)/.has-lowest: $(VENV)/.has-packaging
	$(UV) venv --clear --python 3.11 $(LOWEST_VENV)
	$(UV) pip compile --python $(LOWEST_VENV) --resolution lowest-direct --extra all pyproject.toml \
		--output-file $(LOWEST_VENV)/lowest.txt
	$(UV) pip install --python $(LOWEST_VENV) --no-build --requirements $(LOWEST_VENV)/lowest.txt --group test
	printf '%s\n' "$(CURDIR)" "$(CURDIR)/tools" > $(LOWEST_VENV)/lib/python3.11/site-packages/diskreplay.pth
	touch $@

$(SANITIZED)/.has-package: $(VENV)/.has-package $(shell find diskreplay -name '*.py')
	rm -rf $(SANITIZED)
	CC=gcc CFLAGS="-g1 $(SANITIZERS)" LDFLAGS="$(SANITIZERS)" \
		$(INSTALL) --no-deps --target $(SANITIZED) .
	touch $@

# One of the dependency groups in pyproject.toml.
$(VENV)/.has-%: $(VENV)/.has-package
	$(INSTALL) --group $*
	touch $@
