/*
 * slurmfit's SPANK plugin: the hooks that Slurm calls, in the order in which it does. No hook ever
 * fails. Unless something goes wrong, slurmctld gets one question a job.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

#include "shim.h"

SPANK_PLUGIN(slurmfit, 1);

struct step this_step;
static pid_t stepd;
static bool is_noted;
static int last_status;

static void init_step(spank_t spank)
{
    char step[16] = "batch", told[128] = "";
    bool grows = false;
    if (this_step.id == SLURM_BATCH_SCRIPT) {
        sbatch_forget(spank);
        batch_ask_slurmctld(spank);
    } else {
        snprintf(step, sizeof step, "%u", this_step.id);
        spank_getenv(spank, CUT_VARIABLE, told, sizeof told);
        grows = growth_join(this_step.job_id, &this_step.facts.cut);
        this_step.facts.are_known = grows || cut_parse(told, this_step.job_id, &this_step.facts.cut);
    }
    request_note_step(spank, &this_step.facts.cut);
    if (this_step.facts.moved)
        gpu_expect_output();
    if (this_step.facts.moved & MOVED_TO_SHARDS)
        gpu_forget_request(spank);
    if (this_step.facts.are_known && !this_step.facts.cut.asked_mb)
        return;
    slurmd_log_watch(this_step.job_id, step);
    watcher_start(grows);
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
    notes_configure(argc, argv);
    node_find(argc, argv);
    if (spank_context() == S_CTX_REMOTE) {
        stepd = getpid();
        spank_get_item(spank, S_JOB_ID, &this_step.job_id);
        spank_get_item(spank, S_JOB_STEPID, &this_step.id);
        growth_configure(spank);
        init_step(spank);
        stage_offer_options(spank);
        stage_configure(spank, this_step.id == SLURM_BATCH_SCRIPT);
        waiting_begin_step(spank, this_step.id == SLURM_BATCH_SCRIPT);
    } else if (spank_context() == S_CTX_ALLOCATOR) {
        sbatch_tell_hook();
        stage_forget_parent();
        if (!strcmp(program_invocation_short_name, "sbatch")) { /* salloc has no script */
            stage_announce_submission();
            stage_offer_options(spank);
            inputs_begin(argc, argv);
        }
    } else if (spank_context() == S_CTX_SLURMD) {
        notes_mark_slurmd();
    } else if (spank_context() == S_CTX_LOCAL) {
        srun_find_variables();
        stage_announce_step();
    }
    return ESPANK_SUCCESS;
}

/* By now sbatch and srun have read their options, but have not yet copied the environment. */
int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
    (void)spank, (void)argc, (void)argv;
    if (spank_context() == S_CTX_LOCAL)
        srun_fit_step();
    if (spank_context() == S_CTX_LOCAL || spank_context() == S_CTX_ALLOCATOR)
        waiting_read_options();
    inputs_hand_over();
    return ESPANK_SUCCESS;
}

/* In srun, once its job has started. */
int slurm_spank_local_user_init(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    waiting_before_launch(spank);
    return ESPANK_SUCCESS;
}

/* In the job's working directory, which a job container may later take us out of. */
int slurm_spank_user_init(spank_t spank, int argc, char **argv)
{
    (void)spank, (void)argc, (void)argv;
    stage_note_workdir();
    return ESPANK_SUCCESS;
}

/* As root, in each task's own process. */
int slurm_spank_task_init_privileged(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    if (this_step.id != SLURM_EXTERN_CONT)
        stage_prepare_task(spank);
    request_keep_rlimit();
    if (watcher_is_on())
        prctl(PR_SET_NAME, WAITING_TASK);
    return ESPANK_SUCCESS;
}

/* As root, once the step's cgroup exists and before any task runs. */
int slurm_spank_task_post_fork(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    if (!is_noted && this_step.id != SLURM_EXTERN_CONT)
        notes_begin_step(spank, this_step.job_id, stepd);
    is_noted = true;
    watcher_note_fork();
    return ESPANK_SUCCESS;
}

/* As the user, with the job's own stderr. */
int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    if (!watcher_lets_task_start())
        _exit(1);
    if (this_step.id == SLURM_BATCH_SCRIPT)
        batch_tell_of_restarts(spank);
    gpu_note_output();
    waiting_in_task(spank);
    if (this_step.id != SLURM_EXTERN_CONT)
        stage_start_task(spank);
    return ESPANK_SUCCESS;
}

/* The exit is not reported until this returns, so the job is still RUNNING. */
int slurm_spank_task_exit(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    static uint32_t tasks_ended;
    uint32_t tasks = 1;
    spank_get_item(spank, S_TASK_EXIT_STATUS, &last_status);
    if (!watcher_handle_kill() && this_step.facts.moved)
        gpu_rescue_if_out_of_memory(spank, last_status);
    stage_end_task(spank);
    spank_get_item(spank, S_JOB_LOCAL_TASK_COUNT, &tasks);
    if (++tasks_ended >= tasks)
        notes_end_step(last_status);
    return ESPANK_SUCCESS;
}

int slurm_spank_exit(spank_t spank, int argc, char **argv)
{
    (void)spank, (void)argc, (void)argv;
    watcher_stop();
    if (spank_context() == S_CTX_REMOTE)
        growth_end(last_status, this_step.id == SLURM_BATCH_SCRIPT || this_step.id == SLURM_EXTERN_CONT);
    inputs_hand_over(); /* after a bad option, the thread must not outlive the plugin */
    waiting_at_exit();
    return ESPANK_SUCCESS;
}
