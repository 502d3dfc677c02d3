PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
# uv is many times as fast, but only pip reads pip's settings, which may name a mirror.
install = $(BIN)/uv pip install --quiet --python $(BIN)/python $(1) || $(PIP) $(1)
# Where Python may not write bytecode, each process would compile its imports anew. Compiling takes
# longer than installing, so it leaves out large parts that little or nothing imports.
UNUSED := /tests/|/mypyc?/|/kubernetes/aio/|/ray/(llm|rllib|tune)/|/torch/testing/_internal/
UNUSED := $(UNUSED)|/onnxruntime/transformers/|/sympy/physics/
# Some packages hold files for a later Python, which fail.
compile = $(BIN)/python -m compileall -qq -x '$(UNUSED)' $(1) || true
# Tests spend much of their time waiting for processes, so more of them run than there are cores.
PYTEST := $(BIN)/python -m pytest --quiet --numprocesses 3
# Root is exempt from a limit on descriptors that users meet.
PYTEST_AS_USER := tests/unprivileged $(PYTEST)
CONFORMANCE := $(BIN)/python tests/conformance/cpython_suite.py
OF_CONTAINERS := tests/clusters/test_*.py tests/clusters/containers/test_*.py
OF_TRANSPORT := $(addprefix tests/,driver objects pool processes state wire test_fiber.py)
OF_SOCKETS := $(addprefix tests/,objects processes wire pool/test_pool_calls.py)
OF_PYTHON := $(addprefix tests/,state wire processes objects/test_managers.py pool/test_pool_calls.py \
	pool/test_executor.py shipping/test_freezing.py shipping/test_library.py runs/test_local_runs.py \
	rl/test_same_environment.py test_public_names.py test_settings.py)
OF_DEPENDENCIES := $(addprefix tests/,cli dashboard wire pool/test_pool_calls.py test_settings.py \
	backends/test_kubernetes_api.py backends/test_rendering.py shipping/test_snapshot.py \
	runs/test_local_runs.py rl/test_learning.py rl/test_mujoco.py rl/test_plot.py rl/test_serving_http.py \
	rl/test_vector_env.py rl/test_warm_start.py extras/test_atari.py extras/test_export.py extras/test_sinks.py)
CASES := not long
FRAMEWORKS := $(VENV)/.libraries $(VENV)/.tensorflow

.PHONY: demo check test test-slow test-supervised test-macos test-core test-conformance test-libraries
.PHONY: test-install test-manual test-extras test-simulators stress
.PHONY: test-clusters test-hosts test-containers test-site test-long test-oldest test-own-cluster
.PHONY: lint docs generate figures bench bench-clusters bench-hosts install-tests compiled
# The targets share a venv, ports and cores.
.NOTPARALLEL:

## Teach a simulated cheetah to run.
demo: $(VENV)/.rl compiled
	$(BIN)/roving train ars HalfCheetah-v5 --steps 3e6 --seconds 100 --out runs/demo

## Lint, and the tests that start no worker.
check: lint compiled
	$(BIN)/python -m pytest --quiet -m pure

## The tests, with workers as children.
test: $(VENV)/.learn compiled
	ROVING_SUPERVISED=0 $(PYTEST_AS_USER) -m "not slow and not long"

## Those that take several seconds each: whole trainings, sweeps and installs.
test-slow: $(VENV)/.lint compiled
	ROVING_SUPERVISED=0 $(PYTEST_AS_USER) -m "slow and not long"

## The tests of the transport again, through supervisors and TLS.
test-supervised: $(VENV)/.learn compiled
	ROVING_SUPERVISED=1 $(PYTEST_AS_USER) -m "not long and not no_workers and not one_pass" \
		$(OF_TRANSPORT) tests/rl/test_iterations.py tests/rl/test_vector_env.py

## The core again, under an imitation of macOS's sockets. XNU= names another.
XNU ?= tests/wire/xnu.c
test-macos: $(VENV)/.dev compiled
	$(CC) -shared -fPIC -o $(VENV)/xnu.so $(XNU)
	ROVING_SUPERVISED=1 tests/unprivileged env LD_PRELOAD=$(abspath $(VENV))/xnu.so $(PYTEST) \
		-m "not slow and not long and not no_workers" $(OF_SOCKETS)

## What depends on Python's version: pickling, bytecode, and the standard library's private names.
test-core: $(VENV)/.dev compiled
	ROVING_SUPERVISED=0 $(PYTEST_AS_USER) -m "not slow and not long" $(OF_PYTHON)

## The interpreter's own multiprocessing tests. With SUPERVISED=1, through supervisors.
SUPERVISED ?= 0
test-conformance: $(VENV)/.dev compiled
	ROVING_SUPERVISED=$(SUPERVISED) $(CONFORMANCE)

## The README's example, from the wheel and from a git URL, in clean venvs.
test-install: $(VENV)/.dev
	$(PYTEST) -m "$(CASES)" tests/install/test_*.py

## The manual's commands and programs. It needs the programs that test-extras does.
test-manual: $(VENV)/.libraries $(VENV)/.extras compiled
	PATH="$(abspath $(BIN)):$$PATH" $(PYTEST) tests/manual/test_*.py

## Ten times the usual sizes. It needs 20 GB of memory, and one test alone takes half an hour.
stress: $(VENV)/.dev compiled
	$(BIN)/python -m pytest --verbose --capture=no tests/stress/test_*.py

## Stable-Baselines3, Gymnasium, PyTorch and scikit-learn on Roving, and the examples of roles.
test-libraries: $(FRAMEWORKS) compiled
	ROVING_SUPERVISED=0 $(PYTEST) -m "$(CASES)" tests/libraries/*.py

## Videos, windows, ONNX, dashboards and S3. .ci/install-programs gets the programs that it needs.
test-extras: $(VENV)/.extras compiled
	PATH="$$PATH:$(abspath $(VENV))/seaweedfs/bin" $(PYTEST) -m "$(CASES)" tests/extras/test_*.py

## gymnax and EnvPool. They have a venv of their own, since gymnax holds Gymnasium back.
test-simulators: $(VENV)-simulators/.simulators compiled
	$(VENV)-simulators/bin/python -m pytest --quiet -m "$(CASES)" tests/simulators/test_*.py

## Real engines, in the labs. Needs root.
test-clusters: test-hosts test-containers

## Slurm, Grid Engine, SSH and Ray.
test-hosts: $(FRAMEWORKS) $(VENV)/.extras compiled
	lab/run-hosts $(BIN)/python python -m pytest --quiet -p no:cacheprovider -m "$(CASES)" \
		tests/clusters/test_*.py tests/clusters/hosts/test_*.py examples/gridengine/tests

## Docker and Kubernetes.
test-containers: $(FRAMEWORKS) $(VENV)/.extras compiled
	lab/run-containers $(BIN)/python $(BIN)/python -m pytest --quiet -m "$(CASES)" $(OF_CONTAINERS)

## Today's Slurm, with accounting, limits and two clusters. CI leaves it out.
test-site: $(VENV)/.dev compiled
	lab/run-site $(BIN)/python python -m pytest --quiet -p no:cacheprovider tests/clusters/site/test_*.py

## The slowest cases, here and in both labs, which CI leaves out.
test-long: $(VENV)/.learn compiled
	ROVING_SUPERVISED=0 $(PYTEST_AS_USER) -m long
	$(MAKE) --keep-going test-conformance test-install test-libraries test-extras test-simulators test-oldest \
		test-clusters test-site CASES=long

## Each dependency at the lowest version that pyproject.toml allows.
test-oldest: $(VENV)/.dev compiled
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)-oldest
	$(BIN)/uv pip install --quiet --python $(VENV)-oldest --compile-bytecode --resolution lowest-direct \
		--editable ".[all,atari,hdf5,onnx,s3,tensorboard,video,wandb]"
	$(BIN)/uv pip install --quiet --python $(VENV)-oldest hypothesis pytest-timeout pytest-xdist
	$(VENV)-oldest/bin/python -m pytest --quiet --numprocesses 3 -m "not long" $(OF_DEPENDENCIES)

## The same on your own engines: see CONTRIBUTING.md.
test-own-cluster: $(VENV)/.libraries $(VENV)/.extras compiled
	$(BIN)/python -m pytest --quiet -m "not lab" $(OF_CONTAINERS)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

## Build the manual into site/. A broken link is an error.
docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

## Rewrite the manual's reference, and the keywords that editors complete, from the source.
generate: $(VENV)/.lint
	$(BIN)/python tools/generate.py

## Run every benchmark, and rebuild docs/results.md. Choose with BENCH=bench SUITES=pool.
BENCH ?= bench bench-clusters bench-hosts
figures:
	rm -f runs/benchmarks/*.png
	$(MAKE) --keep-going $(BENCH) | $(PYTHON) -m benchmarks.page
	for curve in runs/benchmarks/*.png; do test ! -e "$$curve" || cp "$$curve" docs/images; done

## Roving against its peers. Choose with SUITES="pool messages".
## They have a venv of their own, since RLlib holds Gymnasium back.
bench: $(VENV)-simulators/.simulators $(VENV)-sample-factory/.installed
	$(MAKE) VENV=$(VENV)-peers $(VENV)-peers/.peers compiled
	BENCHMARKS_VENV=$(VENV) $(VENV)-peers/bin/python -m benchmarks $(SUITES)

## Against bare kubectl, in the lab. Needs root.
bench-clusters: $(VENV)/.dev compiled
	lab/run-containers $(BIN)/python $(BIN)/python -m benchmarks clusters

## Against Ray's own pool and bare srun, in the lab. Needs root.
bench-hosts: $(VENV)/.libraries compiled
	lab/run-hosts $(BIN)/python python -m benchmarks hosts

# For test-core, test-conformance and test-install, on another Python.
install-tests: UNUSED := $(UNUSED)|/(fontTools|kubernetes|matplotlib|OpenGL|pygments/lexers)/
install-tests: $(VENV)/.dev compiled

# As an installed copy is: where Python may not write bytecode, each worker would compile anew.
compiled: $(VENV)/.rl
	@$(BIN)/python -m compileall -q src benchmarks tests

$(VENV)/.rl: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Roving needs Python 3.11 or later: run make with PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	test -x $(BIN)/uv || $(PIP) uv
	$(call install,--editable ".[rl]")
	$(call compile,$(VENV)/lib)
	touch $@

$(VENV)/.dev: requirements/dev.txt $(VENV)/.rl
	$(call install,--requirement $<)
	$(call compile,$(VENV)/lib)
	touch $@

$(VENV)/.learn: requirements/learn.txt $(VENV)/.dev
	$(call install,--requirement $<)
	$(call compile,$(VENV)/lib)
	touch $@

$(VENV)/.lint: requirements/lint.txt $(VENV)/.learn
	$(call install,--requirement $<)
	$(call compile,$(VENV)/lib)
	touch $@

$(VENV)/.docs: requirements/docs.txt $(VENV)/.rl
	$(call install,--requirement $<)
	touch $@

# With pip, whose settings may offer PyTorch's small build for the CPU.
$(VENV)/.libraries: requirements/libraries.txt $(VENV)/.learn
	$(PIP) --requirement $<
	$(call compile,$(VENV)/lib)
	touch $@

# In a folder of its own, which tests put on their jobs' PYTHONPATH, since it holds h5py back.
$(VENV)/.tensorflow: requirements/tensorflow.txt | $(VENV)/.rl
	rm -rf $(VENV)/tensorflow
	$(call install,--target $(VENV)/tensorflow --requirement $<)
	$(call compile,$(VENV)/tensorflow)
	touch $@

$(VENV)/.extras: requirements/extras.txt $(VENV)/.learn
	$(call install,--requirement $<)
	$(call compile,$(VENV)/lib)
	touch $@

$(VENV)/.peers: requirements/peers.txt $(VENV)/.rl
	$(PIP) --compile --requirement $<
	touch $@

$(VENV)-simulators/.simulators: requirements/simulators.txt $(VENV)/.dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --editable ".[rl,learn]" --requirement $<
	touch $@

# Sample Factory needs NumPy 1 and Gymnasium 0.29.
$(VENV)-sample-factory/.installed: requirements/sample-factory.txt
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	touch $@
