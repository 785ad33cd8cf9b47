PYTHON ?= python3
BIN := .venv/bin
SOURCES := setup.cfg setup.py $(wildcard nnops/kernels/csrc/*.[ch] nnops/kernels/csrc/*/*.h)

.PHONY: demo test lint benchmark

demo: .venv/.demo-installed
	$(BIN)/python examples/digits.py

# The tests start many processes, which should not each compile the package.
test: .venv/.dev-installed
	$(BIN)/python -m compileall -q nnops
	$(BIN)/python -m pytest -n 2 --dist loadfile

lint: .venv/.dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy nnops
	$(BIN)/python tools/check_layers.py

benchmark: .venv/.dev-installed
	$(BIN)/python tools/benchmark.py

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.demo-installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[examples]"
	touch $@

.venv/.dev-installed: $(SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[cuda,dev,examples,hdf5,onnx,plot,tensorboard]"
	touch $@ .venv/.demo-installed
