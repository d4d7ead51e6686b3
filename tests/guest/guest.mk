# The tests that need real cgroups or systemd, in an emulated machine.
# CGROUP=v1 picks the old hierarchy, where no job can grow. SLURM=26.05 picks another release.
CGROUP ?= v2
SLURM ?=
GUEST_CPUS ?= 1
GUEST_MINUTES ?= 120
GROWTH_TESTS := test_growth.py test_growth_cgroups.py test_growth_outages.py test_same_result.py
GUEST_TESTS ?= $(addprefix tests/cluster/, $(if $(filter v2,$(CGROUP)),$(GROWTH_TESTS)) \
	test_rescue.py test_no_rescue.py test_rescue_outages.py test_rescue_cgroups.py \
	test_peaks_cgroups.py)

NFS_STAGE_TESTS ?= $(addprefix tests/staging/test_,colleagues.py edges.py in_place.py like_a_plain_directory.py \
	nothing_is_lost.py several_jobs.py unasked_input.py unasked_output.py)
NFS_CLUSTER_TESTS ?= $(addprefix tests/cluster/test_staging,_several_jobs.py .py _limits.py)

.PHONY: guest test-guest test-nfs test-systemd

guest: setup
	@scripts/install-packages qemu-system-x86 busybox-static cpio kmod e2fsprogs
	@$(MAKE) --no-print-directory --silent build/guest/initrd
	@$(BIN)/python -m compileall -q predictor slurm_plugins staging

test-guest: guest
ifneq ($(SLURM),)
	@scripts/install-packages debootstrap
	@tests/matrix/build-tree $(SLURM) $(MATRIX_DIR)/$(SLURM) $(PACKAGES) $(TEST_PACKAGES)
endif
	@tests/guest/boot $(CGROUP) $(GUEST_CPUS) $(GUEST_MINUTES) \
		$(if $(SLURM),tests/matrix/enter $(MATRIX_DIR)/$(SLURM)) tests/guest/run-tests $(GUEST_TESTS)

test-nfs: guest
	@scripts/install-packages $(TEST_PACKAGES) nfs-kernel-server autofs
	@tests/guest/boot v2 $(GUEST_CPUS) $(GUEST_MINUTES) tests/guest/staging-on-nfs $(NFS_STAGE_TESTS)
	@tests/guest/boot v2 $(GUEST_CPUS) $(GUEST_MINUTES) \
		env SFIT_TEST_NFS=1 tests/guest/run-tests --basetemp=/guest/disk/tmp $(NFS_CLUSTER_TESTS)

test-systemd: guest
	@scripts/install-packages systemd dbus cron
	@tests/guest/boot v2 $(GUEST_CPUS) $(GUEST_MINUTES) \
		tests/guest/under-systemd tests/guest/install-as-documented

build/guest/initrd: tests/guest/build-initrd tests/guest/init
	tests/guest/build-initrd build/guest
