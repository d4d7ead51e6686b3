/* What the parts of the SPANK plugin offer each other. */
#ifndef SLURMFIT_SHIM_H
#define SLURMFIT_SHIM_H

#include <stdbool.h>
#include <stdint.h>

#include <slurm/spank.h>

/* See node/wishes.py. */
#define ASKED_VARIABLE "SLURM_SFIT_STAGE"
#define ADDED_VARIABLE "SLURM_SFIT_PLAN"
#define STAGED_VARIABLE "SLURM_SFIT_STAGED"
#define DIRECTORY_VARIABLE "SLURM_SFIT_CWD"

/*
 * Slurm removes a step's cgroups once, and fails if a process is still dying there. A rerun would
 * then inherit them, with their count of kills, and end OUT_OF_MEMORY. So we wait, up to this long.
 */
#define PARTING_PATIENCE_MS 5000

#pragma GCC visibility push(hidden)

/* cgroup.c: kills by the kernel at the job's own limit. */
int cgroup_watch(short *poll_events); /* a descriptor to poll, or -1 where no cgroup limits us */
bool cgroup_saw_kill(void);
void cgroup_sharpen_limit(void);
void cgroup_freeze(bool frozen);
void cgroup_kill(void);
void cgroup_wait_until_empty(void);
void cgroup_remove_antechamber(void);

/* slurmd_log.c: kills by Slurm itself, under OverMemoryKill. */
enum kill { KILL_NONE, KILL_STEP, KILL_JOB };
void slurmd_log_watch(uint32_t job_id, const char *step);
enum kill slurmd_log_saw_kill(void);

/* requeue.c: the calls to slurmctld. */
enum cut { CUT_UNKNOWN, CUT_NO, CUT_YES };
enum cut ask_if_cut(uint32_t job_id);
bool requeue_if_cut(uint32_t job_id, enum kill kill);
void print_if_rerun(uint32_t job_id);

/* stage_options.c: the user's options. */
void stage_offer_options(spank_t spank);
void stage_forget_parent(void);
void stage_note_directory(void);
void stage_make_directories(const char *wishes);

/* stage.c: in slurmstepd, in this order. */
void stage_configure(spank_t spank, bool batch, int argc, char **argv);
void stage_note_workdir(void);
void stage_prepare_task(spank_t spank);
void stage_start_task(spank_t spank);
void stage_wait_for_mounters(void);

#pragma GCC visibility pop

#endif
