/*
 * Slurm lets `sbatch --wait` return, and a singleton start, while a stopped job is still COMPLETING.
 * A restart of slurmctld may let other dependents start too. So these run `sfit-node wait` first
 * (node/staged/waiting.py), which ends once that job's files are saved. A dependent from sbatch waits
 * in its worker instead.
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
#define IN_STEP "step"

/* The options of sbatch, salloc or srun, from all their sources. These are in no header of Slurm's. */
extern char opt[] __attribute__((weak));
extern bool slurm_option_isset(void *options, const char *name) __attribute__((weak));
extern char *slurm_option_get(void *options, const char *name) __attribute__((weak));

/* SPANK does not tell sbatch its job's id. So the job is known by a ticket, in WAIT_VARIABLE. */
static char ticket[16];
static char *job_name = "", *dependency, *outer_job;
static bool has_no_command;
static int turn = -1; /* a file that one task locks while it waits, and then marks for the others */

static bool is_set(const char *option)
{
    void *options = opt;
    return options && slurm_option_isset && slurm_option_get && slurm_option_isset(options, option);
}

/*
 * Meanwhile, a signal ends this process as it would end a command. Returns false if `own_job` is
 * named, and has ended during the wait.
 */
static bool wait_for_files(char *own_job, bool is_quiet)
{
    static const int endings[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM};
    sigset_t allowed, before;
    sigemptyset(&allowed);
    for (size_t i = 0; i < sizeof endings / sizeof *endings; i++) {
        if (signal(endings[i], SIG_DFL) == SIG_IGN)
            signal(endings[i], SIG_IGN);
        sigaddset(&allowed, endings[i]);
    }
    pthread_sigmask(SIG_UNBLOCK, &allowed, &before);
    char name[512]; /* with a prefix, since a name may look like an option */
    snprintf(name, sizeof name, "name=%s", job_name);
    int status = stage_call((char *[]){NULL, "wait", ticket, dependency ?: "", name, own_job, NULL}, is_quiet);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return !WIFEXITED(status) || WEXITSTATUS(status) != OWN_JOB_ENDED;
}

/* salloc has no hook between its allocation and its command. So we wait in the command's process. */
static void after_fork(void)
{
    char *job = getenv("SLURM_JOB_ID");
    if (job && strcmp(job, outer_job) && !wait_for_files(job, false))
        _exit(1); /* as salloc does if its job is cancelled before the command starts */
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
    } else if (is_set("dependency") && spank_context() == S_CTX_LOCAL) {
        setenv(WAIT_VARIABLE, IN_STEP, 1); /* on the node, signals and scancel reach the wait */
    } else if (is_set("dependency") && !outer_job && (outer_job = strdup(getenv("SLURM_JOB_ID") ?: ""))) {
        dependency = slurm_option_get(opt, "dependency");
        job_name = slurm_option_get(opt, "job-name") ?: "";
        has_no_command = is_set("no-shell");
        pthread_atfork(NULL, NULL, after_fork);
    }
}

void waiting_at_exit(void)
{
    if (*ticket || has_no_command) /* programs parse sbatch's stderr too */
        wait_for_files("", *ticket && !isatty(STDERR_FILENO));
}

void waiting_begin_step(spank_t spank)
{
    char text[16];
    if (!spank_getenv(spank, WAIT_VARIABLE, text, sizeof text) && !strcmp(text, IN_STEP) && stage_is_on())
        turn = memfd_create("slurmfit", MFD_CLOEXEC);
}

void waiting_in_task(spank_t spank)
{
    static char name[4096], after[65536];
    spank_unsetenv(spank, WAIT_VARIABLE);
    if (turn < 0 || spank_getenv(spank, "SLURM_JOB_DEPENDENCY", dependency = after, sizeof after))
        return;
    spank_getenv(spank, "SLURM_JOB_NAME", job_name = name, sizeof name);
    prctl(PR_SET_NAME, "sfit-starting"); /* proctrack/linuxproc signals no process that is named slurmstepd */
    while (lockf(turn, F_LOCK, 0) && errno == EINTR)
        continue;
    if (pread(turn, &(char){0}, 1, 0) == 0)
        wait_for_files("", false);
    dprintf(turn, ".");
    close(turn);
}
