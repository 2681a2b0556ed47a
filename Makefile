# Each target does its own set-up, from Python 3.10+, make and a C compiler.
PYTHON ?= python3
VENV ?= .venv
DEMO_VENV := .venv-demo
BIN := $(VENV)/bin
TOOLS := .tools
export PATH := $(PATH):$(abspath $(TOOLS))/bin

PLUGIN_PROJECTS := $(wildcard plugins/*/pyproject.toml) examples/backend-opencl/pyproject.toml
PACKAGES := core/tilewheel $(patsubst %/__init__.py,%,$(wildcard plugins/*/tilewheel_*/__init__.py))
PACKAGES += devtools examples/backend-opencl/tilewheel_opencl examples/llm/src/tilewheel_llm examples/training/src/tilewheel_training benchmarks
PYTEST := $(BIN)/pytest -n 2 --dist worksteal --durations 15 tests $(wildcard plugins/*/tests examples/*/tests)
FAST_TESTS := tests/test_frontend.py tests/test_ir.py tests/test_interpreter.py tests/test_kernel_errors.py tests/test_functions.py
FAST_TESTS += tests/test_signatures.py tests/test_chip_passes.py tests/call/test_backends.py tests/released/test_released.py
FAST_TESTS += tests/packaging/test_build_errors.py plugins/simt/tests plugins/tensix/tests/test_verifier.py

# Set-up leaves bytecode to be written on first import, which costs less than compiling all of PyTorch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs check test test-all sanitize bench lint setup simulator

demo:
	$(PYTHON) -m venv $(DEMO_VENV)
	$(DEMO_VENV)/bin/pip install --quiet .
	$(DEMO_VENV)/bin/pip install --quiet --no-build-isolation ./examples/kernels
	$(DEMO_VENV)/bin/python examples/kernels/demo.py

check: lint
	$(BIN)/pytest -n 2 --dist worksteal -q -m "not full" $(FAST_TESTS)

test: lint simulator
	$(PYTEST) -m "not full"

test-all: lint simulator
	$(PYTEST)

# The call path, the pool and every kernel under ASan and UBSan, with GCC on Linux. Python itself is not instrumented, so
# the runtime is preloaded (with libstdc++, whose exceptions it must find), and the tests count leaks themselves.
SANITIZED ?= tests/call plugins/cpu/tests -m "not full"
SANITIZER_FLAGS := -Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all --param asan-instrumentation-with-call-threshold=0
sanitize: setup
	CC="env -u LD_PRELOAD gcc" CFLAGS="$(SANITIZER_FLAGS)" \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so.6)" PYTHONMALLOC=malloc \
	ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:abort_on_error=1 UBSAN_OPTIONS=print_stacktrace=1:abort_on_error=1 \
	$(BIN)/pytest --capture=sys $(SANITIZED)

bench: setup
	$(BIN)/python -m benchmarks

# The site is build/site/index.html.
docs: setup
	$(BIN)/pip install --quiet -e ".[docs]"
	$(BIN)/zensical build

lint: setup
	$(TOOLS)/bin/actionlint .github/workflows/*.yml
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy $(PACKAGES)
	$(BIN)/lint-imports --no-cache

# Does nothing the second time.
simulator: setup
	$(BIN)/tilewheel-tensix-setup
	$(BIN)/tilewheel-dm-setup
	$(BIN)/python -m devtools.arm

setup: $(VENV)/installed $(TOOLS)/installed

$(TOOLS)/installed: devtools/programs.py | $(VENV)/installed
	$(BIN)/python -m devtools.programs $(TOOLS)
	echo > $@

# A plugin lists what its tests need under the extra `test`.
$(VENV)/installed: pyproject.toml $(PLUGIN_PROJECTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile -e ".[dev]" $(patsubst %/pyproject.toml,-e "%[test]",$(PLUGIN_PROJECTS))
	echo > $@
