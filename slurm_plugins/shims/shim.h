/* What the parts of the SPANK plugin offer each other. */
#ifndef SLURMFIT_SHIM_H
#define SLURMFIT_SHIM_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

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
bool cgroup_find_job(char path[PATH_MAX]);
bool cgroup_saw_kill(void);
void cgroup_sharpen_limit(void);
void cgroup_freeze(bool frozen);
void cgroup_kill(void);
void cgroup_wait_until_empty(void);
void cgroup_remove_antechamber(void);

/* slurmd_log.c: kills by Slurm itself, under OverMemoryKill. */
enum kill { KILL_NONE, KILL_STEP, KILL_JOB, KILL_GPU };
void slurmd_log_watch(uint32_t job_id, const char *step);
enum kill slurmd_log_saw_kill(void);

/* requeue.c: the calls to slurmctld. */
enum cut { CUT_UNKNOWN, CUT_NO, CUT_YES };
enum move { MOVED = 4, MOVED_TO_SHARDS = 8, MOVED_UNSEEN = 16 };
int ask_what_we_did(uint32_t job_id); /* an enum cut, and any of enum move */
bool requeue_if_cut(uint32_t job_id, enum kill kill);
void print_if_rerun(uint32_t job_id);

/* gpu.c: a moved job that runs out of GPU memory. */
enum sign { SIGN_UNREADABLE, SIGN_NONE, SIGN_VAGUE, SIGN_SURE };
void gpu_expect_output(void);
void gpu_note_output(void);
enum sign gpu_read_output(spank_t spank);
void gpu_forget_request(spank_t spank);

/* command_line.c. `has_option` is true if it has one, which may be abridged to `least`, with a value
 * that starts so. */
extern char **command_line;
bool has_option(const char *option, const char *least, const char *start);

/* inputs.c: in sbatch. */
void inputs_begin(int argc, char **argv);
void inputs_note_size(void);

/* notes.c: for the agent. */
void notes_configure(int argc, char **argv);
void notes_mark_slurmd(void);
void notes_begin_step(spank_t spank, uint32_t job_id, pid_t stepd);
void notes_end_step(void);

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
