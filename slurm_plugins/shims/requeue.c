/*
 * Asks slurmctld what we did to a job, and requeues a job, held, so that its request can be
 * restored.
 */
#define _GNU_SOURCE
#define SLURM_BACKWARD_COMPAT /* from 26.05, slurm_load_job takes a job id only with this */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <slurm/slurm.h>
#include <slurm/slurm_errno.h>
#include <slurm/spank.h>

#include "shim.h"

/* The start of our token in AdminComment, which only admins can write. See docs/design/formats.md. */
#define TOKEN "sfit1:"
/* How long an outage of slurmctld may last. After that, the controller's fallback takes over. */
#define PATIENCE_S 600
/* The tries if slurmctld answers but refuses our update, as a site's own hook may make it do. */
#define REFUSALS 5

struct job {
    job_info_msg_t *reply;
    slurm_job_info_t *info;
    const char *token;
    char name[32];
};

/* The last task of an array has the array's own id, which would name every task. */
static bool load_job(uint32_t job_id, struct job *job)
{
    *job = (struct job){0};
    if (slurm_load_job(&job->reply, job_id, SHOW_ALL | SHOW_LOCAL) != SLURM_SUCCESS)
        return errno == ESLURM_INVALID_JOB_ID;
    for (uint32_t i = 0; i < job->reply->record_count; i++) {
        slurm_job_info_t *info = &job->reply->job_array[i];
#if SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 0)
        if (info->step_id.job_id == job_id)
#else
        if (info->job_id == job_id)
#endif
            job->info = info;
    }
    if (!job->info)
        return true;
    if (job->info->array_task_id == NO_VAL)
        snprintf(job->name, sizeof job->name, "%u", job_id);
    else
        snprintf(job->name, sizeof job->name, "%u_%u", job->info->array_job_id,
                 job->info->array_task_id);
    for (const char *at = job->info->admin_comment; at && (at = strstr(at, TOKEN)); at++)
        job->token = at;
    return true;
}

static void free_job(struct job *job)
{
    if (job->reply)
        slurm_free_job_info_msg(job->reply);
}

/* Where the value of ",key=" starts, or "" if the token has none. */
static const char *value_of(const struct job *job, const char *key)
{
    const char *at = job->token ? strstr(job->token, key) : NULL;
    return at && at < job->token + strcspn(job->token, " \t\n") ? at + strlen(key) : "";
}

static bool has(const struct job *job, const char *key, const char *value)
{
    return strncmp(value_of(job, key), value, strlen(value)) == 0;
}

static uint64_t number(const struct job *job, const char *key)
{
    return strtoull(value_of(job, key), NULL, 10);
}

/*
 * The job's memory per node, CPU or GPU, as the token names it. 0 if the job now has another form.
 */
static uint64_t memory_of(const struct job *job)
{
    uint64_t memory = job->info->pn_min_memory;
    const char *per_gpu = strrchr(job->info->mem_per_tres ?: "", ':');
    if (has(job, ",per=", "gpu"))
        return per_gpu ? strtoull(per_gpu + 1, NULL, 10) : 0;
    return has(job, ",per=", memory & MEM_PER_CPU ? "cpu" : "node") ? memory & ~MEM_PER_CPU : 0;
}

/* False if someone has set the job's memory by hand since our cut. */
static bool runs_below_its_request(const struct job *job)
{
    if (!has(job, ",state=", "cut") && !has(job, ",state=", "oom"))
        return false;
    uint64_t given_mb = number(job, ",given=");
    return given_mb && memory_of(job) == given_mb && given_mb < number(job, ",asked=");
}

static bool runs_on_a_smaller_gpu(const struct job *job)
{
    return *value_of(job, ",moved=") && !has(job, ",state=", "rescued");
}

static bool all_succeeded(int status, job_array_resp_msg_t *tasks)
{
    bool succeeded = status == SLURM_SUCCESS;
    for (uint32_t i = 0; tasks && i < tasks->job_array_count; i++)
        succeeded = succeeded && tasks->error_code[i] == SLURM_SUCCESS;
    if (tasks)
        slurm_free_job_array_resp(tasks);
    return succeeded;
}

/*
 * Marks the token before a requeue. `state=oom` tells our hold from a user's. `held=1` says that
 * the job had a hold before ours. `once=1` says that it had --no-requeue, which we lift only to
 * requeue it before its script has begun.
 */
static bool mark(struct job *job, bool was_held, enum kill kill)
{
    if (has(job, ",state=", "oom"))
        return true;
    const char *comment = job->info->admin_comment, *state = value_of(job, ",state=");
    job_desc_msg_t update;
    job_array_resp_msg_t *tasks = NULL;
    slurm_init_job_desc_msg(&update);
    update.job_id_str = job->name;
    update.requeue = job->info->requeue ? NO_VAL16 : 1;
    const char *cause = kill == KILL_GPU ? ",cause=gpu" : kill == KILL_BEFORE_START ? ",cause=node" : "";
    if (asprintf(&update.admin_comment, "%.*soom%s%s%s%s", (int)(state - comment), comment,
                 was_held ? ",held=1" : "", job->info->requeue ? "" : ",once=1", cause,
                 state + strcspn(state, ", ")) < 0)
        return false;
    int status = slurm_update_job2(&update, &tasks);
    free(update.admin_comment);
    return all_succeeded(status, tasks);
}

static bool requeue(struct job *job, uint32_t only_if)
{
    job_array_resp_msg_t *tasks = NULL;
    int status = slurm_requeue2(job->name, only_if | JOB_REQUEUE_HOLD, &tasks);
    return all_succeeded(status, tasks);
}

static bool is_ours_to_requeue(const struct job *job, enum kill kill)
{
    if (kill == KILL_BEFORE_START)
        return runs_below_its_request(job);
    if (kill == KILL_GPU)
        return job->info->requeue && runs_on_a_smaller_gpu(job);
    return job->info->requeue && runs_below_its_request(job) && !has(job, ",grow=", "1");
}

enum progress { NOT_OURS, REQUEUED, STEPPED, REFUSED };

/*
 * Takes the next step from the job's current state, so a lost answer or another node's try does no
 * harm.
 */
static enum progress advance(struct job *job, enum kill kill, bool *we_requeued)
{
    if (!job->info || !is_ours_to_requeue(job, kill))
        return NOT_OURS;
    switch (job->info->job_state & JOB_STATE_BASE) {
    case JOB_RUNNING:
    case JOB_SUSPENDED:
        /* With JOB_RUNNING, a job that was cancelled meanwhile stays cancelled. */
        return mark(job, !job->info->priority, kill) && requeue(job, JOB_RUNNING) ? STEPPED : REFUSED;
    case JOB_CANCELLED:
        /*
         * slurmd cancels a job whose steps together pass the limit. An ended job cannot be marked.
         */
        if (kill != KILL_JOB)
            return NOT_OURS;
        *we_requeued = true;
        return requeue(job, 0) ? STEPPED : REFUSED;
    case JOB_PENDING:
        if (*we_requeued && !mark(job, false, kill))
            return REFUSED;
        return *we_requeued || has(job, ",state=", "oom") ? REQUEUED : NOT_OURS;
    default:
        return NOT_OURS;
    }
}

void ask_for_facts(uint32_t job_id, struct facts *facts)
{
    struct job job;
    bool answered = load_job(job_id, &job);
    if (job.info && runs_below_its_request(&job)) {
        struct cut *cut = &facts->cut;
        sscanf(value_of(&job, ",per="), "%7[a-z]", cut->per);
        cut->asked_mb = number(&job, ",asked=");
        cut->given_mb = cut->booked_mb = number(&job, ",given=");
        if (has(&job, ",per=", "cpu"))
            cut->booked_mb *= job.info->num_cpus / (job.info->num_nodes ?: 1);
        facts->must_grow = has(&job, ",grow=", "1");
        cut->may_rerun = job.info->requeue && !facts->must_grow;
        facts->nodes = job.info->num_nodes;
        facts->deadline = job.info->time_limit == INFINITE ? 0 : job.info->end_time;
        memcpy(facts->name, job.name, sizeof job.name);
    }
    if (runs_on_a_smaller_gpu(&job))
        facts->moved = MOVED | (has(&job, ",moved=", "shard") ? MOVED_TO_SHARDS : 0) |
                       (has(&job, ",unseen=", "1") ? MOVED_UNSEEN : 0);
    facts->was_given_back = has(&job, ",state=", "rescued") && has(&job, ",cause=", "node");
    facts->is_updated = job.info && job.info->delay_boot % 60 == 1; /* see job_submit.lua */
    facts->has_sites_dependency = job.info && strstr(job.info->admin_comment ?: "", "sfit-after=");
    facts->are_known = answered;
    free_job(&job);
}

bool requeue_if_cut(uint32_t job_id, enum kill kill)
{
    bool we_requeued = false;
    time_t deadline = time(NULL) + PATIENCE_S;
    for (int tries = 0; tries < REFUSALS && time(NULL) < deadline;) {
        struct job job;
        if (!load_job(job_id, &job)) {
            sleep(1);
            continue;
        }
        enum progress progress = advance(&job, kill, &we_requeued);
        free_job(&job);
        if (progress == REQUEUED)
            slurm_info("slurmfit: job %u %s and is requeued", job_id,
                       kill == KILL_BEFORE_START ? "cannot grow on this node" : "outgrew its cut");
        if (progress == REQUEUED || progress == NOT_OURS)
            return progress == REQUEUED;
        if (progress == REFUSED)
            sleep(1);
        tries++;
    }
    slurm_error("slurmfit: slurmctld would not requeue job %u", job_id);
    return false;
}

static void print_cause(const struct job *job)
{
    if (has(job, ",cause=", "gpu")) {
        dprintf(STDERR_FILENO, "slurmfit: this job failed on the smaller GPU that we moved it to. "
                               "It now runs again from the top, with what you asked for.\n");
        return;
    }
    dprintf(STDERR_FILENO,
            "slurmfit: this job %s because we cut its request to %" PRIu64 " MB a %s. "
            "It now runs again from the top, with the %" PRIu64 " MB that you asked for.\n",
            has(job, ",cause=", "slow") ? "had too little page cache" : "ran out of memory",
            number(job, ",given="), has(job, ",per=", "cpu") ? "CPU" : has(job, ",per=", "gpu") ? "GPU" : "node",
            number(job, ",asked="));
}

void print_if_rerun(uint32_t job_id)
{
    struct job job;
    if (load_job(job_id, &job) && has(&job, ",state=", "rescued") &&
        number(&job, ",restarts=") == job.info->restart_cnt)
        print_cause(&job);
    free_job(&job);
}
