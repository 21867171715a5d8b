# Uses the active Python if it has torch, and otherwise makes a .venv.
ifndef PYTHON
HAS_TORCH := $(shell python3 -c "import importlib.util as u; print(u.find_spec('torch') is not None)")
PYTHON := $(if $(filter True,$(HAS_TORCH)),python3,.venv/bin/python)
endif

CPP_SOURCES := $(shell find csrc examples tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')
# torch looks for ninja on PATH, and pip puts it beside the interpreter.
WITH_SCRIPTS = PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$$PATH"
# Each worker would start a thread for every core, and those spin while they wait for each other.
PYTEST = OMP_NUM_THREADS=1 $(PYTHON) -m pytest
OLDEST = .venv-oldest/bin/python

.PHONY: run test oldest stress fuzz sanitize faults spills bench lint build requirements

run: build
	$(PYTHON) -m examples.train

test: build
	$(PYTEST) --numprocesses=auto --maxprocesses=8

# The kernels are shared, and the first import builds a binding for that torch. transformers 5.0 is
# the first whose experts can be replaced.
oldest: build
	$(PYTHON) -m venv .venv-oldest
	$(OLDEST) -m pip install --quiet --no-compile -r requirements-oldest.txt
	$(OLDEST) -c 'from torchlass._runtime.native import unavailable_reason as why; assert not why, why'
	OMP_NUM_THREADS=1 $(OLDEST) -m pytest tests/package/test_smoke.py
	$(OLDEST) -m pip install --quiet --no-compile transformers==5.0.0 peft==0.18.1
	OMP_NUM_THREADS=1 $(OLDEST) -m pytest tests/package/test_smoke.py

stress: build
	$(PYTHON) -m tests.tools.stress

# Each property-based test runs on the GPU, with 2,000 cases.
fuzz: build
	$(PYTEST) tests/kernels/test_properties.py -m gpu --cases=2000 --numprocesses=10

sanitize: build
	$(PYTHON) -m tests.tools.sanitize

faults: build
	$(PYTHON) -m tests.tools.plant_faults

spills: build
	$(PYTHON) -m tests.tools.spills

bench: build
	$(PYTHON) -m benchmarks.gemm

lint: requirements
	$(PYTHON) -m pip install --quiet -r requirements-lint.txt
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(WITH_SCRIPTS) clang-format --dry-run --Werror $(CPP_SOURCES)

build: requirements
	$(WITH_SCRIPTS) $(PYTHON) setup.py build_ext --inplace

requirements: | $(filter .venv/%,$(PYTHON))
	$(PYTHON) -m pip install --quiet -r requirements-dev.txt

.venv/bin/python:
	python3 -m venv .venv
