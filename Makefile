PYTHON ?= python3
BIN := .venv/bin
PACKAGES := slurmctld slurmd slurmdbd slurm-client munge mariadb-server libslurm-dev lua-socket \
	gcc libc6-dev libgomp1 iproute2 procps python3-venv xfsprogs
TEST_PACKAGES := acl attr default-jdk-headless git libfuse3-dev pkg-config rsync util-linux-extra
# A plain `pip install torch` brings several GB of CUDA.
TORCH := torch==2.13.0
# pip would compile on one core, and much that is never used. A few files never compile.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -x '/(tests?|testing|transformers/models)/'
# The cluster tests act as several users, which takes root. They change nothing outside their folders.
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo env PYTHONDONTWRITEBYTECODE=1)

# Otherwise each worker would rewrite the asserts of every package that has a plugin for pytest.
PYTEST := $(AS_ROOT) env PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/pytest -q -p no:cacheprovider \
	-p xdist.plugin -p _hypothesis_pytestplugin --dist loadfile --no-loadscope-reorder

.PHONY: setup setup-tests demo test test-quick test-cluster test-no-cluster lint benchmark

setup:
	@scripts/install-packages $(PACKAGES)
	@$(MAKE) --no-print-directory --silent .venv/installed

.venv/installed: setup.cfg staging/bulk.c
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("slurmfit needs Python 3.11 or later; name one with PYTHON=")'
	@echo "slurmfit: installing into .venv, with a CPU build of torch (about 1.5 GB)"
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile '$(TORCH)+cpu' 2>/dev/null || \
		$(BIN)/pip install -q --no-compile --index-url https://download.pytorch.org/whl/cpu '$(TORCH)'
	@# pip uses one core, so another compiles torch meanwhile.
	$(COMPILE) .venv/lib/*/site-packages/torch .venv/lib/*/site-packages/sympy & \
		$(BIN)/pip install -q --no-compile -e '.[embed,feed,test]'; status=$$?; wait; exit $$status
	@$(COMPILE) -j0 .venv/lib || true
	$(BIN)/python -m compileall -q predictor slurm_plugins staging
	touch $@

demo: setup
	@if unshare --user --map-current-user --net true 2>/dev/null; then as=; else as="$(AS_ROOT)"; fi; \
		$$as $(BIN)/python -m slurm_plugins.sandbox.demo

setup-tests: setup
	@scripts/install-packages $(TEST_PACKAGES)

test: setup-tests
	@$(MAKE) --no-print-directory --keep-going --output-sync -j3 lint test-cluster test-no-cluster

# Each file has a Slurm of its own, and mostly waits for it.
test-cluster:
	$(PYTEST) -n 6 tests/cluster

test-no-cluster:
	$(PYTEST) -n 2 --ignore tests/cluster

test-quick: setup-tests
	$(PYTEST) -n 2 --ignore tests/cluster -m 'not slow'

lint:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: setup-tests
	@scripts/install-packages rclone
	$(AS_ROOT) $(BIN)/python -m benchmarks.submit_path
	$(AS_ROOT) $(BIN)/python -m benchmarks.memory_bound_queue
	$(AS_ROOT) $(BIN)/python -m benchmarks.staging_speed
	$(BIN)/pip install -q pillow
	$(AS_ROOT) $(BIN)/python -m benchmarks.staging_unasked
	$(AS_ROOT) $(BIN)/python -m benchmarks.growth_speed
	$(AS_ROOT) $(BIN)/python -m benchmarks.agent_cost

-include tests/guest/guest.mk
-include tests/matrix/matrix.mk
-include tests/packaging/packaging.mk
