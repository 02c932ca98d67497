PYTHON ?= python3
BIN := .venv/bin
PROTOS := backstop_proto/health.proto backstop_proto/podresources.proto backstop_proto/deviceplugin.proto
protoc = .venv-proto/bin/python -m grpc_tools.protoc -Iproto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) $(PROTOS)
install_tools = $(BIN)/python -c 'import asyncio; from backstop_sandbox import tools; asyncio.run(tools.install_for_tests($(1)))'
OLD_KUEUE := 0.17.8
# SHUFFLE=SEED runs the tests in another order.
PYTEST := $(BIN)/pytest -q --numprocesses=2 --shuffle="$(SHUFFLE)"
# A test that hangs prints its stack and fails. The limit leaves time for one that must first compile a tool.
PYTEST += -o faulthandler_timeout=900 -o faulthandler_exit_on_timeout=true
BY_FILE := --dist=loadfile --no-loadscope-reorder

.PHONY: setup demo tools check test test-versions test-features test-driver test-plugin test-trainer test-operators test-node test-gpu test-long images push tag soak soak-backlog soak-agent lint bench manifests docs proto proto-check lock

setup: .venv/.ready

.venv/.ready: pyproject.toml requirements/dev.txt
	@echo "Installing the Python packages into .venv (about a minute)"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements/dev.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

.venv-proto/.ready: requirements/proto.txt
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet -r requirements/proto.txt
	touch $@

# SCENARIO=withdraw plays a withdrawal of 8 GPUs out of 100.
demo: setup
	$(BIN)/gpu-backstop demo $(if $(SCENARIO),--scenario=$(SCENARIO))

tools: setup
	$(call install_tools,)

# Lint, and every test that needs no cluster.
check: lint
	$(PYTEST) --dist=worksteal -m "not cluster and not long"

test: lint proto-check tools
	$(PYTEST) $(BY_FILE) -m "not long"

# The tests that need a cluster, on the older Kueue; then an upgrade from the last release, which needs git.
test-versions: setup
	$(call install_tools,"$(OLD_KUEUE)")
	$(PYTEST) $(BY_FILE) -m cluster --kueue-version=$(OLD_KUEUE)
	$(PYTEST) tests/compat/upgrade

# Generated clusters: CLUSTERS through the planner alone, then REAL on real Kueue, counting up from SEED.
soak: setup
	$(BIN)/python -m tests.simulation.soak --clusters=$(or $(CLUSTERS),5000) --real=$(or $(REAL),50) --seed=$(or $(SEED),0)

# RECOVERIES on each Kueue version while new borrowers arrive, half of them with every core kept busy.
soak-backlog: setup
	$(BIN)/python -m tests.cluster.kueue.backlog --recoveries=$(or $(RECOVERIES),50)

# LIVES of a node, each once healthy and once with a hard fault.
soak-agent: setup
	$(BIN)/python -m tests.simulation.lives $(or $(LIVES),10000)

# DRA, NVLink racks and MultiKueue, which each need a control plane of their own.
test-features: setup
	$(BIN)/pytest -q tests/environments/features

# NVIDIA's real library. It needs Debian, and no GPU.
test-driver: setup
	$(BIN)/pytest -q tests/environments/driver

# NVIDIA's real device plugin, on the simulated NVML. It needs a C compiler, and user namespaces for `unshare`.
test-plugin: setup
	$(BIN)/pytest -q tests/environments/plugin

# The example trainer under real torchrun. It installs PyTorch (2 GB), and needs `ip` and user namespaces.
test-trainer: setup
	$(BIN)/pytest -q tests/environments/trainer

test-operators: setup
	$(BIN)/pytest -q tests/environments/operators

# What takes too long for every change: each crash of a repair and of the history, twenty nodes at once, the wheel,
# and the cases that are marked long.
test-long: setup
	$(PYTEST) $(BY_FILE) -m long

# The images and the chart under a real kubelet and kernel, in a QEMU guest.
test-node: setup
	$(BIN)/pytest -q -x -s tests/environments/node

# The real NVML path on this machine's GPUs. It only reads, and records what NVML answers.
test-gpu: setup
	$(BIN)/python -m tests.environments.gpu.report bench/out/nvml.json

# REGISTRY=registry.example.com/infra names them for a push. BUILDER is docker, podman or buildah.
# A node never pulls a tag that it has, so the tag has a digest of all that goes into the images.
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
IMAGE_INPUTS := agent cli core proto reconciler requirements/agent.txt requirements/reconciler.txt pyproject.toml Dockerfile.*
DIGEST = $(shell find $(IMAGE_INPUTS) -type f -not -name '*.pyc' | LC_ALL=C sort | xargs cksum | $(PYTHON) -c \
	'import hashlib, sys; print(hashlib.sha256(sys.stdin.buffer.read()).hexdigest()[:12])')
TAG ?= $(VERSION)-$(DIGEST)
IMAGE = $(if $(REGISTRY),$(REGISTRY)/)gpu-backstop-$$name
BUILDER ?= $(shell for tool in docker podman buildah; do $$tool info >/dev/null 2>&1 && echo $$tool && break; done)
images:
	$(if $(BUILDER),,$(error this needs Docker with a running engine, Podman or Buildah))
	for name in agent reconciler; do \
		$(BUILDER) build --file Dockerfile.$$name $(if $(BASE),--build-arg BASE=$(BASE)) \
			--tag $(IMAGE):$(TAG) --tag $(IMAGE):$(VERSION) . || exit; \
	done

push:
	$(if $(REGISTRY),,$(error say where to, as in REGISTRY=registry.example.com/infra))
	for name in agent reconciler; do for tag in $(TAG) $(VERSION); do $(BUILDER) push $(IMAGE):$$tag || exit; done; done

tag:
	@echo $(TAG)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# PARTS="losses agent" runs only those. TRACE is the path of the InfiniteHBD fault_trace.json.
bench: setup
	$(BIN)/pip install --quiet -r requirements/bench.txt
	$(BIN)/python -m bench $(PARTS) $(if $(TRACE),--trace="$(TRACE)")

manifests: setup
	$(BIN)/python -m deploy.render

docs: setup
	$(BIN)/python docs/generate.py

proto: .venv-proto/.ready
	$(call protoc,proto)

proto-check: .venv-proto/.ready
	@out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && $(call protoc,"$$out") && \
	for file in "$$out"/backstop_proto/*; do \
		cmp "$$file" "proto/backstop_proto/$${file##*/}" || { echo "run 'make proto'"; exit 1; }; \
	done && echo "generated gRPC code is current"

# Needs uv.
COMPILE := uv pip compile --quiet --no-header --no-annotate --python-version 3.11
lock:
	$(COMPILE) pyproject.toml requirements/dev.in --extra sandbox -o requirements/dev.txt
	$(COMPILE) pyproject.toml -c requirements/dev.txt -o requirements/agent.txt \
		$(addprefix --no-emit-package=,cffi cryptography grpcio-health-checking pycparser)
	$(COMPILE) pyproject.toml -c requirements/dev.txt -o requirements/reconciler.txt \
		$(addprefix --no-emit-package=,jeepney nvidia-ml-py tenacity)
	$(COMPILE) requirements/bench.in -c requirements/dev.txt -o requirements/bench.txt
	$(COMPILE) requirements/proto.in -o requirements/proto.txt
