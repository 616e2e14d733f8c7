# Each target sets up what it needs: see scripts/environment.py.
PYTHON ?= python3
BUILD ?= build/dev
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)

# $(call with,needs) starts a command line whose `python` has those packages and this checkout's millpond.
with = python="$$($(PYTHON) scripts/environment.py $(1))" && \
	export PATH="$$(dirname "$$python"):$$PATH" PYTHONPATH="$(CURDIR)/python" &&
export MILLPOND_BUILD = $(BUILD)
# The workers share the cores, so threads that spin while they wait would slow the others.
pytest = OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive "$$python" -m pytest -q -n $(JOBS) --maxprocesses 8
sources = $(shell find include src python/adapter python/binding python/operators tests examples -type f \
	\( -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' -o -name '*.metal' \))

.PHONY: build demo test test-metal test-full test-sanitize fuzz records docs bench bench-check lint format

# $(call compile,folder,options). CMake would otherwise keep the headers of the last Python that it saw.
compile = $(call with,build) cmake -S . -B $(1) -G Ninja --log-level=WARNING -U '*Python*' -U nanobind_DIR -U 'NB_*' \
	-DMILLPOND_PYTHON=ON -DPython_EXECUTABLE="$$python" $(2) && cmake --build $(1) -j $(JOBS)
has_gpu = $(shell nvidia-smi -L 2>/dev/null)

build:
	@$(call compile,$(BUILD),-DMILLPOND_TESTS=ON)

demo_folder = $(if $(has_gpu),$(BUILD),build/demo)
demo_options = $(if $(has_gpu),,-DMILLPOND_CUDA=OFF)
has_tools = $(and $(shell command -v cmake),$(shell command -v ninja))

# The core needs no Python, so a first build starts while the packages install.
demo:
	@$(PYTHON) scripts/environment.py build >/dev/null & \
		$(if $(and $(has_tools),$(if $(wildcard $(demo_folder)),,new)),cmake -S . -B $(demo_folder) -G Ninja \
		--log-level=WARNING $(demo_options) && cmake --build $(demo_folder) -j $(JOBS);) wait $$!
	@$(call compile,$(demo_folder),$(demo_options))
	@$(call with,build) "$$python" examples/demo.py

test: build
	@$(call with,test) ctest --test-dir $(BUILD) --output-on-failure && $(pytest)

test-metal: build
	@$(call with,test) $(pytest) -k metal

test-full: test
	@$(call with,lint) scripts/tidy.sh $(BUILD) '-*,clang-analyzer-*'
	@$(call with,full) "$$python" -m pytest -q -m slow
	@$(call with,full) MILLPOND_ADAPTER=0 $(pytest)
	@$(call with,full) MILLPOND_METAL_SANITIZE=address,undefined MILLPOND_TEST_EFFORT=0.2 $(pytest) -k 'metal and properties'
	@$(call with,full) MILLPOND_METAL_SANITIZE=thread MILLPOND_TEST_EFFORT=0.2 $(pytest) -k 'metal and properties'
	@$(call with,full) for build in address thread aarch64 no-avx; do scripts/cpp_tests.sh $$build || exit 1; done

SECONDS_EACH ?= 1200
fuzz:
	@$(call with,build) scripts/cpp_tests.sh address && scripts/fuzz.sh $(SECONDS_EACH)

records: build
	@$(call with,test) "$$python" tests/guards/records.py

docs: build
	@$(call with,test) "$$python" scripts/write_docs.py

test-sanitize: build
	@$(call with,test) for tool in memcheck racecheck initcheck; do JOBS=$(JOBS) scripts/sanitize_cuda.sh $$tool || exit 1; done

bench: build
	@$(call with,bench) "$$python" -m millpond bench $(ARGS)
	@$(if $(if $(ARGS),,$(has_gpu)),$(call with,bench) "$$python" -m millpond bench --steps)

bench-check: build
	@$(call with,build) "$$python" scripts/bench_check.py $(ARGS)

lint: build
	clang-format --dry-run --Werror $(sources)
	@$(call with,lint) "$$python" -m ruff check && "$$python" -m ruff format --check && "$$python" -m mypy
	@$(call with,lint) scripts/tidy.sh $(BUILD) '-clang-analyzer-*'

format:
	clang-format -i $(sources)
	@$(call with,lint) "$$python" -m ruff check --fix -q; "$$python" -m ruff format
