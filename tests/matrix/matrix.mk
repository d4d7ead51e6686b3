# The cluster tests on each release of Slurm. One that this machine lacks runs from a Debian tree.
MATRIX_DIR ?= build/matrix
MATRIX_RELEASES ?= 22.05 24.11 26.05
MATRIX_TESTS ?= tests/cluster

.PHONY: test-matrix

test-matrix: setup
	@scripts/install-packages $(TEST_PACKAGES) debootstrap
	@$(AS_ROOT) tests/matrix/run-tests '$(MATRIX_DIR)' '$(MATRIX_RELEASES)' \
		'$(PACKAGES) $(TEST_PACKAGES)' $(MATRIX_TESTS)
