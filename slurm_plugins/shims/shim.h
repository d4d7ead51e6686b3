/* What the parts of the SPANK plugin offer each other. */
#ifndef SLURMFIT_SHIM_H
#define SLURMFIT_SHIM_H

#include <stdbool.h>
#include <stdint.h>

#pragma GCC visibility push(hidden)

/* cgroup.c: kills by the kernel at the job's own limit. */
int cgroup_watch(short *poll_events); /* a descriptor to poll, or -1 where no cgroup limits us */
bool cgroup_saw_kill(void);
void cgroup_sharpen_limit(void);
void cgroup_freeze(bool frozen);
void cgroup_kill(void);

/* slurmd_log.c: kills by Slurm itself, under OverMemoryKill. */
enum kill { KILL_NONE, KILL_STEP, KILL_JOB };
void slurmd_log_watch(uint32_t job_id, const char *step);
enum kill slurmd_log_saw_kill(void);

/* requeue.c: the calls to slurmctld. */
enum cut { CUT_UNKNOWN, CUT_NO, CUT_YES };
enum cut ask_if_cut(uint32_t job_id);
bool requeue_if_cut(uint32_t job_id, enum kill kill);
void print_if_rerun(uint32_t job_id);

#pragma GCC visibility pop

#endif
