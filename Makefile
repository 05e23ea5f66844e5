# `make demo` and `make test` each work alone in a fresh clone. They share one virtual environment,
# with seqext installed in editable mode.
PYTHON ?= python3
VENV ?= .venv
# pip's arguments for torch, used when the environment is made: TORCH=torch==2.11.0, say.
TORCH ?= torch

PIP = $(VENV)/bin/python -m pip install --disable-pip-version-check
SOURCES = setup.py pyproject.toml $(shell find csrc -type f)

.PHONY: demo test lint clean

demo: $(VENV)/with-demo
	$(VENV)/bin/python examples/forecast.py

# The workers share the cores, so idle OpenMP threads must not spin.
test: $(VENV)/with-test
	OMP_WAIT_POLICY=passive $(VENV)/bin/python -m pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/with-lint
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \
		| xargs $(VENV)/bin/clang-format --dry-run --Werror

clean:
	rm -rf $(VENV) build seqext/libseqext_* seqext/_C.*.so seqext/_C.*.pyd seqext/cuda.json seqext.egg-info

# The build's tools go into the environment itself: an isolated build would fetch torch again.
# They include nvcc, if there is a GPU and no toolkit.
$(VENV)/with-torch: Makefile
	$(PYTHON) -m venv $(VENV)
	$(PIP) $(TORCH)
	set -f; $(PIP) 'setuptools>=77' ninja pybind11 $$($(VENV)/bin/python csrc/cuda/build.py)
	touch $@

# seqext with one of its extras. Only what has changed is compiled again.
$(VENV)/with-%: $(VENV)/with-torch $(SOURCES)
	$(PIP) --no-build-isolation --editable '.[$*]'
	touch $@
