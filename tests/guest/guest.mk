# The tests of rescues and peaks under real cgroups, in an emulated machine.
# CGROUP=v1 picks the old hierarchy.
CGROUP ?= v2
GUEST_CPUS ?= 1
GUEST_MINUTES ?= 60
GUEST_TESTS ?= $(addprefix tests/cluster/, \
	test_rescue.py test_no_rescue.py test_rescue_outages.py test_rescue_cgroups.py \
	test_peaks_cgroups.py)

.PHONY: test-guest

test-guest: setup
	@scripts/install-packages qemu-system-x86 busybox-static cpio kmod e2fsprogs
	@$(MAKE) --no-print-directory --silent build/guest/initrd
	@$(BIN)/python -m compileall -q predictor slurm_plugins staging
	@tests/guest/boot $(CGROUP) $(GUEST_CPUS) $(GUEST_MINUTES) tests/guest/run-tests $(GUEST_TESTS)

build/guest/initrd: tests/guest/build-initrd tests/guest/init
	tests/guest/build-initrd build/guest
