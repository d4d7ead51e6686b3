# What is too slow for `make test`: real packages in new environments, and less usual sites.
.PHONY: test-install

test-install: setup
	$(AS_ROOT) env PYTHON=$(PYTHON) tests/packaging/run-tests
	$(AS_ROOT) env SFIT_TEST_SITES=1 $(BIN)/pytest -p no:cacheprovider tests/cluster/test_install_sites.py
