PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest -n 2 --dist loadfile
SOURCES := setup.cfg setup.py $(wildcard nnops/kernels/csrc/*.[ch] nnops/kernels/csrc/*/*.h)
DEV_EXTRAS := cuda,dev,docs,examples,hdf5,onnx,plot,tensorboard
KERNEL := nnops/kernels/_native.abi3.so

# The kernel is optional to pip, which succeeds and keeps the old one if the C does not compile.
define install
rm -f $(KERNEL)
$(BIN)/python -m pip install --editable $(1)
@test -f $(KERNEL) || { echo "The C kernel did not build. To see why: PIP_VERBOSE=1 make"; exit 1; }
endef

.PHONY: demo test test-all lint docs benchmark

demo: .venv/.demo-installed
	$(BIN)/python examples/digits.py

# The tests start many processes, which should not each compile the package.
test: .venv/.dev-installed
	$(BIN)/python -m compileall -q nnops
	$(PYTEST) -m "not slow"

test-all: test
	$(PYTEST) -m slow

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy nnops
	$(BIN)/python tools/check_layers.py

docs: .venv/.dev-installed
	PATH="$(CURDIR)/$(BIN):$$PATH" mkdocs build

benchmark: .venv/.dev-installed
	$(BIN)/python -m pip install --quiet "torch>=2.11"
	$(BIN)/python tools/benchmark.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo-installed: $(SOURCES) | $(BIN)/python
	$(call install,".[examples]")
	touch $@

.venv/.dev-installed: $(SOURCES) | $(BIN)/python
	$(call install,".[$(DEV_EXTRAS)]")
	touch $@ .venv/.demo-installed
