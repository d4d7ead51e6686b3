# The tests that need real cgroups or systemd, in an emulated machine.
# CGROUP=v1 picks the old hierarchy.
CGROUP ?= v2
GUEST_CPUS ?= 1
GUEST_MINUTES ?= 60
GUEST_TESTS ?= $(addprefix tests/cluster/, \
	test_rescue.py test_no_rescue.py test_rescue_outages.py test_rescue_cgroups.py \
	test_peaks_cgroups.py)

.PHONY: guest test-guest test-systemd

guest: setup
	@scripts/install-packages qemu-system-x86 busybox-static cpio kmod e2fsprogs
	@$(MAKE) --no-print-directory --silent build/guest/initrd
	@$(BIN)/python -m compileall -q predictor slurm_plugins staging

test-guest: guest
	@tests/guest/boot $(CGROUP) $(GUEST_CPUS) $(GUEST_MINUTES) tests/guest/run-tests $(GUEST_TESTS)

test-systemd: guest
	@scripts/install-packages systemd dbus cron
	@tests/guest/boot v2 $(GUEST_CPUS) $(GUEST_MINUTES) \
		tests/guest/under-systemd tests/guest/install-as-documented

build/guest/initrd: tests/guest/build-initrd tests/guest/init
	tests/guest/build-initrd build/guest
