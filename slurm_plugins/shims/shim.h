/* The functions that the SPANK plugin's files call in each other. */
#ifndef SLURMFIT_SHIM_H
#define SLURMFIT_SHIM_H

#include <limits.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <time.h>

#include <slurm/spank.h>

#define COUNT(array) (sizeof array / sizeof *array)

/* See policy/staging_request.py. */
#define ASKED_VARIABLE "SLURM_SFIT_STAGE"
#define ADDED_VARIABLE "SLURM_SFIT_PLAN"
#define STAGED_VARIABLE "SLURM_SFIT_STAGED"
#define DIRECTORY_VARIABLE "SLURM_SFIT_CWD"
/* See waiting.c. */
#define WAIT_VARIABLE "SLURM_SFIT_WAIT"
#define AFTER_VARIABLE "SLURM_SFIT_AFTER"
/* From sbatch to job_submit.lua. */
#define INPUT_VARIABLE "SLURM_SFIT_INPUT"
#define CALLED_VARIABLE "SLURM_SFIT_CALLED"
/* Passes a `struct cut` from the batch step to the others. Forging it harms only that job. */
#define CUT_VARIABLE "SLURM_SFIT_CUT"
/*
 * "PID:ASKED:PUT": the memory that the user gave an srun, and the share that we put in its place.
 */
#define STEP_VARIABLE "SLURM_SFIT_STEP"

/*
 * Slurm removes a step's cgroups once, and fails if a process is still dying there. A rerun would
 * then inherit them, with their count of kills, and end OUT_OF_MEMORY. So we wait, up to this long.
 */
#define PARTING_PATIENCE_MS 5000
/* The longest that a question to slurmctld may delay the start of a job that is not cut. */
#define START_PATIENCE_S 5
/* The name of a task that may wait. proctrack/linuxproc signals no process that is named slurmstepd. */
#define WAITING_TASK "sfit-starting"

/* How a job's memory was cut. Every field is 0 for a job that is not cut. */
struct cut {
    char per[8];                 /* node, cpu or gpu */
    uint64_t asked_mb, given_mb; /* per node, CPU or GPU */
    uint64_t booked_mb;          /* on the node that runs the script */
    int may_rerun;
};

enum move { MOVED = 1, MOVED_TO_SHARDS = 2, MOVED_UNSEEN = 4 };

/* What slurmctld says of a job. */
struct facts {
    bool are_known, must_grow, was_given_back;
    bool is_updated; /* `scontrol update` has changed its dependency */
    bool has_sites_dependency; /* see note_sites_dependency in job_submit.lua */
    struct cut cut;
    int moved; /* of enum move */
    uint32_t nodes;
    time_t deadline; /* 0 with no time limit */
    long delay_s;    /* how long slurmctld took to say so, if that was long */
    char name[32];   /* 12, or 12_3 */
};

/* The step that this slurmstepd runs. */
struct step {
    uint32_t job_id, id;
    struct facts facts; /* a later step fills in only `cut` */
};

#pragma GCC visibility push(hidden)

extern struct step this_step;

/* files.c. Reading leaves `text` empty if there is no such file. */
bool write_to(int dir, const char *name, const char *format, ...) __attribute__((format(printf, 3, 4)));
void read_from(int dir, const char *name, char *text, size_t size);
int open_dir(int parent, const char *path);
pid_t parent_of(pid_t pid); /* 0 if it has gone */

/* children.c. Makes `passed` our descriptors from `first` on, and closes all higher ones. */
void pass_only(const int *passed, int first, int count);
/* Does that, and runs a program. Returns only if that fails. */
void execute(char **argv, char **variables, const int *passed, int first, int count);
int wait_for_child(pid_t child); /* returns its wait status */
/* Runs `call` in a child, so that the job starts even if it hangs. Returns 0 on a timeout. */
int call_within(unsigned seconds, int (*call)(spank_t), spank_t spank);
extern char *node_program; /* sfit-node, or NULL */
void node_find(int argc, char **argv);
bool node_config_has_tiers(void);
char **node_environment(char **job);
/* Fills in argv[0], and returns the wait status. The command ends if its caller does. */
int node_call(char **argv, bool is_quiet);

/* sbatch.c. The first is for sbatch and salloc, and the second for the batch step. */
void sbatch_tell_hook(void);
void sbatch_forget(spank_t spank);

/* batch.c. The first fills in `this_step.facts`. */
void batch_ask_slurmctld(spank_t spank);
void batch_tell_of_restarts(spank_t spank);

/* watcher.c: in slurmstepd, in this order. */
void watcher_start(bool has_joined_growth);
bool watcher_is_on(void);
void watcher_note_fork(void);
bool watcher_lets_task_start(void); /* waits; false if the step has ended first */
bool watcher_handle_kill(void);     /* whether this step has dealt with a kill, now or earlier */
void watcher_stop(void);

/* request.c: a cut job sees what it asked for. */
void cut_print(char *text, size_t size, uint32_t job_id, const struct cut *cut);
bool cut_parse(const char *text, uint32_t job_id, struct cut *cut);
uint64_t cut_undone(const struct cut *cut, uint64_t amount);
void request_note_step(spank_t spank, const struct cut *cut);
uint64_t request_of_step(uint64_t amount);
void request_keep_rlimit(void);

/* srun.c: in srun. */
void srun_find_variables(void);
void srun_fit_step(void);

/* growth.c: a step of a job that grows in place. */
void growth_configure(spank_t spank);
bool growth_join(uint32_t job_id, struct cut *cut);
enum verdict { MAY_GROW, CANNOT_GROW, STEP_ENDED };
enum verdict growth_begin(uint32_t job_id, const struct facts *facts, int stop);
void growth_guard(const struct cut *cut, int stop);
void growth_end(int status, bool ends_job);

/* limits.c: such a job's limits under cgroup v2. */
bool limits_open(void);
void limits_hide(int job_notes);
void limits_show(void);
int64_t limits_swap(const struct cut *cut);
void limits_raise_job(const struct cut *cut, bool is_backed);
void limits_raise_step(void);
int limits_watch(const struct cut *cut);
enum hold { NOT_HELD, SLOWED, FROZEN };
enum hold limits_hold_if_over(bool agent_is_well);

/* cgroup.c: kills by the kernel at the job's own limit. */
int cgroup_watch(short *poll_events); /* a descriptor to poll, or -1 where no cgroup limits us */
bool cgroup_find_job(char path[PATH_MAX]);
bool cgroup_v1_limits_memory(void);
void cgroup_leave_job(void);
bool cgroup_saw_kill(void);
void cgroup_sharpen_limit(void);
void cgroup_freeze(bool frozen);
void cgroup_kill(void);
void cgroup_wait_until_empty(void);
void cgroup_remove_antechamber(void);

/* slurmd_log.c: kills by Slurm itself, under OverMemoryKill. */
enum kill { KILL_NONE, KILL_STEP, KILL_JOB, KILL_GPU, KILL_BEFORE_START };
void slurmd_log_watch(uint32_t job_id, const char *step);
enum kill slurmd_log_saw_kill(void);

/* requeue.c: the calls to slurmctld. */
void ask_for_facts(uint32_t job_id, struct facts *facts);
bool requeue_if_cut(uint32_t job_id, enum kill kill);
void print_if_rerun(uint32_t job_id);

/* gpu.c: a moved job that runs out of GPU memory. */
void gpu_expect_output(void);
void gpu_note_output(void);
void gpu_rescue_if_out_of_memory(spank_t spank, int status);
void gpu_forget_request(spank_t spank);

/*
 * command_line.c. `has_option` is true if the command line has `option`, with a value that begins
 * with `start`. The option may be abbreviated, down to `least`.
 */
extern char **command_line;
bool has_option(const char *option, const char *least, const char *start);
/* The option's first value. It may come from the command that follows the options. */
const char *option_value(const char *option, const char *least, const char *letter);

/* inputs.c: in sbatch. */
void inputs_begin(int argc, char **argv);
void inputs_hand_over(void);

/* notes.c: for the agent. */
extern const char *spool;
void notes_configure(int argc, char **argv);
void notes_mark_slurmd(void);
bool array_task_of(spank_t spank, uint32_t *array, uint32_t *task);
void notes_begin_step(spank_t spank, uint32_t job_id, pid_t stepd);
void notes_end_step(int status);

/* stage_options.c: the user's options. */
void stage_offer_options(spank_t spank);
void stage_forget_parent(void);
void stage_announce_end(void);
void stage_announce_step(void);
void stage_for_each(const char *request, const char *key, void (*action)(char *path));
void stage_make_scratch(const char *request);
void stage_announce_submission(void);

/* view.c: as root, in a task. False if the job has no view on this node. */
bool view_join(spank_t spank, bool enters);

/* waiting.c. The first three are for sbatch, salloc and srun, and the others for slurmstepd. */
void waiting_read_options(void);
void waiting_before_launch(spank_t spank);
void waiting_at_exit(void);
void waiting_begin_step(spank_t spank, bool is_batch);
const char *waiting_dependency(void); /* NULL unless the step may follow a stopped job */
void waiting_in_task(spank_t spank);

/* stage.c. */
bool stage_is_on(void);
/* In slurmstepd, in this order. */
void stage_configure(spank_t spank, bool batch);
void stage_note_workdir(void);
void stage_prepare_task(spank_t spank);
void stage_start_task(spank_t spank);
void stage_end_task(spank_t spank);

/* script_parent.c. The first needs its two descriptors. */
_Noreturn void be_script_parent(pid_t script);
int status_of_helper(int link); /* lets it start, and waits for it */

#pragma GCC visibility pop

#endif
