/*
 * Slurm lets `sbatch --wait` return, and a singleton start, while a stopped job is still COMPLETING.
 * Other dependents start too if that job leaves COMPLETING early, as at a restart of slurmctld. So
 * these run `sfit-node wait` first (node/staged/waiting.py), which ends once that job's files are
 * saved. A dependent from sbatch waits in its worker instead, which can add to its time limit.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

#define OWN_JOB_ENDED 3
#define HOLDERS_PARTITION "slurmfit"
/* srun tells its step one of the first two, in WAIT_VARIABLE. The last two are in slurm/dependency.py. */
#define IN_STEP "step"
#define UPDATED "updated"
#define UNCHECKED "unchecked"

/* The options of sbatch, salloc or srun, from all their sources. These are in no header of Slurm's. */
extern char opt[] __attribute__((weak));
extern bool slurm_option_isset(void *options, const char *name) __attribute__((weak));
extern char *slurm_option_get(void *options, const char *name) __attribute__((weak));

/* SPANK does not tell sbatch its job's id. So the job is known by a ticket, in WAIT_VARIABLE. */
static char ticket[16];
static char *job_name = "", *dependency, *outer_job;
static bool has_no_command, looks_for_mark;
static int turn = -1; /* a file that one task locks while it waits, and then marks for the others */

static bool is_set(const char *option)
{
    void *options = opt;
    return options && slurm_option_isset && slurm_option_get && slurm_option_isset(options, option);
}

static char *value_of(const char *option)
{
    return (is_set(option) ? slurm_option_get(opt, option) : NULL) ?: "";
}

/*
 * `job` is sbatch's ticket, or else the job's id. Meanwhile, a signal ends this process as it would
 * end a command. Returns false if salloc's job has ended during the wait.
 */
static bool wait_for_files(char *caller, char *job, bool is_quiet)
{
    static const int endings[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    sigset_t allowed, before;
    sigemptyset(&allowed);
    for (size_t i = 0; i < COUNT(endings); i++) {
        if (signal(endings[i], SIG_DFL) == SIG_IGN)
            signal(endings[i], SIG_IGN);
        sigaddset(&allowed, endings[i]);
    }
    pthread_sigmask(SIG_UNBLOCK, &allowed, &before);
    char name[512]; /* with a prefix, since a name may look like an option */
    snprintf(name, sizeof name, "name=%s", job_name);
    int status = node_call((char *[]){NULL, "wait", caller, job, dependency ?: "", name, NULL}, is_quiet);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return !WIFEXITED(status) || WEXITSTATUS(status) != OWN_JOB_ENDED;
}

/* salloc has no hook between its allocation and its command. So we wait in the command's process. */
static void after_fork(void)
{
    char *job = getenv("SLURM_JOB_ID");
    if (job && strcmp(job, outer_job) && !wait_for_files("salloc", job, false))
        _exit(1); /* as salloc does if its job is cancelled before the command starts */
}

/* Whether srun or salloc must find out if `scontrol update` or the site gave its job a dependency. */
static bool update_would_matter(void)
{
    return strcmp(value_of("partition"), HOLDERS_PARTITION) && node_config_has_tiers();
}

void waiting_read_options(void)
{
    const char *program = program_invocation_short_name;
    if (!strcmp(program, "sbatch")) {
        unsigned long long number = 0;
        if (!*ticket && is_set("wait") && getrandom(&number, sizeof number, GRND_NONBLOCK) > 0) {
            snprintf(ticket, sizeof ticket, "%012llx", number >> 16);
            setenv(WAIT_VARIABLE, ticket, 1);
        }
    } else if (spank_context() == S_CTX_LOCAL) {
        looks_for_mark = !getenv("SLURM_JOB_ID") && !is_set("jobid") && update_would_matter();
        if (is_set("dependency"))
            setenv(WAIT_VARIABLE, IN_STEP, 1); /* on the node, signals and scancel reach the wait */
    } else if (!outer_job && (is_set("dependency") || update_would_matter()) &&
               (outer_job = strdup(getenv("SLURM_JOB_ID") ?: ""))) {
        dependency = value_of("dependency");
        job_name = value_of("job-name");
        has_no_command = is_set("no-shell");
        pthread_atfork(NULL, NULL, after_fork);
    }
}

void waiting_before_launch(spank_t spank)
{
    uint32_t job_id;
    struct facts facts = {0};
    if (looks_for_mark && !spank_get_item(spank, S_JOB_ID, &job_id))
        ask_for_facts(job_id, &facts);
    if (facts.is_updated || facts.has_sites_dependency)
        setenv(WAIT_VARIABLE, UPDATED, 1);
}

void waiting_at_exit(void)
{
    if (*ticket) { /* programs parse sbatch's stderr too */
        wait_for_files("sbatch", ticket, !isatty(STDERR_FILENO));
        stage_announce_end();
    } else if (has_no_command) {
        wait_for_files("salloc", "", false);
    }
}

/* A job that COMPLETED has saved its files. One that was stopped may not have. */
static bool may_name_a_stopped_job(char *text)
{
    for (char *one; (one = strsep(&text, ",?"));) /* a bare id means afterany */
        if (*one && strncasecmp(one, "afterok:", 8) && strncasecmp(one, "aftercorr:", 10))
            return true;
    return false;
}

void waiting_begin_step(spank_t spank, bool is_batch)
{
    static char text[128 * 1024]; /* Slurm's own limit */
    char told[16] = "", restarts[16];
    spank_getenv(spank, WAIT_VARIABLE, told, sizeof told);
    if (spank_getenv(spank, AFTER_VARIABLE, text, sizeof text))
        spank_getenv(spank, "SLURM_JOB_DEPENDENCY", text, sizeof text);
    spank_unsetenv(spank, AFTER_VARIABLE);
    bool is_updated = is_batch ? this_step.facts.is_updated : !strcmp(told, UPDATED);
    const char *mark = is_updated ? UPDATED : is_batch && !this_step.facts.are_known ? UNCHECKED : "";
    if (!(is_batch || is_updated || !strcmp(told, IN_STEP)) || !stage_is_on())
        return;
    bool is_rerun = is_batch && !spank_getenv(spank, "SLURM_RESTART_COUNT", restarts, sizeof restarts);
    if (asprintf(&dependency, "%s,%s", text, mark) < 0 || !(*mark || is_rerun || may_name_a_stopped_job(text)))
        dependency = NULL;
    if (dependency && !is_batch)
        turn = memfd_create("slurmfit", MFD_CLOEXEC);
}

const char *waiting_dependency(void)
{
    return dependency;
}

void waiting_in_task(spank_t spank)
{
    static char name[4096], job[16];
    spank_unsetenv(spank, WAIT_VARIABLE);
    if (turn < 0)
        return;
    spank_getenv(spank, "SLURM_JOB_NAME", job_name = name, sizeof name);
    snprintf(job, sizeof job, "%u", this_step.job_id);
    prctl(PR_SET_NAME, WAITING_TASK);
    while (lockf(turn, F_LOCK, 0) && errno == EINTR)
        continue;
    if (pread(turn, &(char){0}, 1, 0) == 0)
        wait_for_files("srun", job, false);
    dprintf(turn, ".");
    close(turn);
}
