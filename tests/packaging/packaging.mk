.PHONY: test-packaging

test-packaging: setup
	$(AS_ROOT) env PYTHON=$(PYTHON) tests/packaging/run-tests
