PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Tests spend much of their time waiting for processes, so more of them run than there are cores.
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses 3

.PHONY: demo test test-conformance test-libraries test-clusters test-own-cluster
.PHONY: lint bench bench-clusters compiled

## Teach a simulated cheetah to run.
demo: $(VENV)/.rl compiled
	$(BIN)/roving train ars HalfCheetah-v5 --steps 3e6 --seconds 100 --out runs/demo

## The tests: once with workers as children, once through supervisors and TLS.
test: $(VENV)/.dev compiled
	ROVING_SUPERVISED=0 $(PYTEST)
	ROVING_SUPERVISED=1 $(PYTEST) -m "not no_workers and not one_pass"

## The interpreter's own multiprocessing tests, both ways.
test-conformance: $(VENV)/.dev compiled
	ROVING_SUPERVISED=0 $(BIN)/python tests/conformance/cpython_suite.py
	ROVING_SUPERVISED=1 $(BIN)/python tests/conformance/cpython_suite.py

## Stable-Baselines3, Gymnasium, PyTorch and scikit-learn on Roving, both ways.
test-libraries: $(VENV)/.libraries compiled
	ROVING_SUPERVISED=0 $(PYTEST) tests/libraries/*.py
	ROVING_SUPERVISED=1 $(PYTEST) tests/libraries/*.py

## Docker and Kubernetes, in the lab. Needs root.
test-clusters: $(VENV)/.libraries compiled
	lab/run $(BIN)/python $(BIN)/python -m pytest --quiet tests/clusters/test_*.py

## The same on your own engines: see docs/contributing.md.
test-own-cluster: $(VENV)/.libraries compiled
	$(BIN)/python -m pytest --quiet -m "not lab" tests/clusters/test_*.py

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

## Roving against its peers. Choose with SUITES="pool messages".
bench: $(VENV)/.peers compiled
	$(BIN)/python -m benchmarks $(SUITES)

## Against bare kubectl, in the lab. Needs root.
bench-clusters: $(VENV)/.dev compiled
	lab/run $(BIN)/python $(BIN)/python -m benchmarks clusters

# As an installed copy is: where Python may not write bytecode, each worker would compile anew.
compiled: $(VENV)/.rl
	@$(BIN)/python -m compileall -q src benchmarks

$(VENV)/.rl: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Roving needs Python 3.11 or later: run make with PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable ".[rl]"
	touch $@

$(VENV)/.dev: requirements/dev.txt $(VENV)/.rl
	$(INSTALL) --requirement $<
	touch $@

$(VENV)/.libraries: requirements/libraries.txt $(VENV)/.dev
	$(INSTALL) --requirement $<
	touch $@

$(VENV)/.peers: requirements/peers.txt $(VENV)/.rl
	$(INSTALL) --requirement $<
	touch $@
