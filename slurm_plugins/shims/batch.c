/* Before a batch script begins: asks slurmctld what we did to the job, and tells it of a rerun. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "shim.h"

#define RESTARTS_VARIABLE "SLURM_RESTART_COUNT"
/* From job_submit.lua: the request of a job that may be cut. Only a hint, as users can set it too. */
#define SIZED_VARIABLE "SLURM_SFIT_SIZED"
#define LONG_PATIENCE_S 120

static struct facts *answer; /* shared with the child that asks */

static int ask(spank_t spank)
{
    (void)spank;
    ask_for_facts(this_step.job_id, answer);
    return 0;
}

static bool may_be_cut(spank_t spank)
{
    char asked[32], per_node[32] = "", per_cpu[32] = "";
    if (spank_getenv(spank, SIZED_VARIABLE, asked, sizeof asked))
        return false;
    spank_unsetenv(spank, SIZED_VARIABLE);
    spank_getenv(spank, "SLURM_MEM_PER_NODE", per_node, sizeof per_node);
    spank_getenv(spank, "SLURM_MEM_PER_CPU", per_cpu, sizeof per_cpu);
    return strcmp(asked, per_node) && strcmp(asked, per_cpu);
}

/*
 * A job that may be cut waits until slurmctld answers. Otherwise it could be killed at a limit that
 * its owner never chose.
 */
void batch_ask_slurmctld(spank_t spank)
{
    char text[128];
    time_t began = time(NULL);
    bool must_know = may_be_cut(spank);
    spank_unsetenv(spank, CUT_VARIABLE);
    answer = mmap(0, sizeof *answer, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (answer == MAP_FAILED)
        return;
    call_within(must_know ? LONG_PATIENCE_S : START_PATIENCE_S, ask, spank);
    while (must_know && !answer->are_known) {
        sleep(START_PATIENCE_S);
        call_within(LONG_PATIENCE_S, ask, spank);
    }
    if (!answer->are_known) { /* Any job with GPUs may have been moved. A requeue reads the token. */
        this_step.facts.moved = MOVED;
        return;
    }
    this_step.facts = *answer;
    this_step.facts.delay_s = time(NULL) - began > START_PATIENCE_S ? time(NULL) - began : 0;
    if (this_step.facts.cut.asked_mb)
        spank_get_item(spank, S_JOB_ALLOC_MEM, &this_step.facts.cut.booked_mb);
    cut_print(text, sizeof text, this_step.job_id, &this_step.facts.cut);
    spank_setenv(spank, CUT_VARIABLE, text, 1);
}

static int print_notice(spank_t spank)
{
    (void)spank;
    print_if_rerun(this_step.job_id);
    return 0;
}

/*
 * A job that was requeued before its script began must not count that as a restart, or the script
 * would look for files from an earlier run. S_SLURM_RESTART_COUNT is always 0, so we read the
 * variable.
 */
void batch_tell_of_restarts(spank_t spank)
{
    char text[16];
    if (spank_getenv(spank, RESTARTS_VARIABLE, text, sizeof text))
        return;
    int restarts = atoi(text);
    snprintf(text, sizeof text, "%d", restarts - 1);
    if (!this_step.facts.was_given_back)
        call_within(START_PATIENCE_S, print_notice, spank);
    else if (restarts > 1)
        spank_setenv(spank, RESTARTS_VARIABLE, text, 1);
    else
        spank_unsetenv(spank, RESTARTS_VARIABLE);
}
