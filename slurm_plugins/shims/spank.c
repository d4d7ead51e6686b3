/*
 * slurmfit's SPANK plugin: requeues a job that we cut, at its first out-of-memory kill.
 *
 * Only a requeue made while the job is still RUNNING is invisible to its dependents, so it is made
 * here, in slurmstepd. No hook ever fails, and slurmctld is not called until there has been a kill.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <slurm/slurm.h>
#include <slurm/spank.h>

#include "shim.h"

SPANK_PLUGIN(slurmfit, 1);

#define TERMINAL_VARIABLE "SLURM_SFIT_TERMINAL"
/* Time for the requeue's SIGTERM to reach the batch script, before its srun returns to it. */
#define SIGNAL_HEAD_START_S 1
#define NOTICE_PATIENCE_S 10

static uint32_t job_id, step_id;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool tasks_started, kill_handled, watching;
static pthread_t watcher;
static struct pollfd watched[2];
enum { CGROUP, STOP };

/* Returns whether this step has dealt with a kill, now or earlier. */
static bool handle_any_kill(void)
{
    pthread_mutex_lock(&lock);
    enum kill kill = kill_handled ? KILL_NONE : cgroup_saw_kill() ? KILL_STEP : slurmd_log_saw_kill();
    if (kill != KILL_NONE) {
        /* A script that has lost a child may write half a result, so it stops before we ask. */
        cgroup_freeze();
        bool requeued = requeue_if_cut(job_id, kill);
        cgroup_thaw(requeued);
        if (requeued && step_id != SLURM_BATCH_SCRIPT)
            sleep(SIGNAL_HEAD_START_S);
        kill_handled = true;
    }
    bool handled = kill_handled;
    pthread_mutex_unlock(&lock);
    return handled;
}

/* The victim may be a grandchild, whose death ends no task. */
static void *watch(void *unused)
{
    (void)unused;
    while (!handle_any_kill()) {
        if (poll(watched, 2, -1) < 0 && errno != EINTR)
            break;
        if (watched[STOP].revents || watched[CGROUP].revents & POLLNVAL)
            break;
    }
    return NULL;
}

static void start_watcher(void)
{
    watched[CGROUP].fd = cgroup_watch(&watched[CGROUP].events);
    watched[STOP] = (struct pollfd){.fd = eventfd(0, EFD_CLOEXEC), .events = POLLIN};
    if (watched[CGROUP].fd < 0 || watched[STOP].fd < 0)
        return;
    sigset_t all, before; /* slurmstepd's signals are for its own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    watching = pthread_create(&watcher, NULL, watch, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void init_step(spank_t spank)
{
    char step[16] = "batch";
    spank_get_item(spank, S_JOB_ID, &job_id);
    spank_get_item(spank, S_JOB_STEPID, &step_id);
    if (step_id != SLURM_BATCH_SCRIPT)
        snprintf(step, sizeof step, "%u", step_id);
    slurmd_log_watch(job_id, step);
}

/* Advice is for people. Programs parse sbatch's output, stderr included, for the job id. */
static void init_sbatch(void)
{
    if (isatty(STDOUT_FILENO) && isatty(STDERR_FILENO))
        setenv(TERMINAL_VARIABLE, "1", 1);
    else
        unsetenv(TERMINAL_VARIABLE);
}

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    if (spank_context() == S_CTX_REMOTE)
        init_step(spank);
    else if (spank_context() == S_CTX_ALLOCATOR)
        init_sbatch();
    return ESPANK_SUCCESS;
}

/* As root, once the step's cgroup exists and before any task runs. */
int slurm_spank_task_post_fork(spank_t spank, int argc, char **argv)
{
    (void)spank, (void)argc, (void)argv;
    if (!tasks_started)
        start_watcher();
    tasks_started = true;
    return ESPANK_SUCCESS;
}

/* As the user, with the job's own stderr. S_SLURM_RESTART_COUNT is always 0, so the variable tells. */
int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    (void)argc, (void)argv;
    char restarts[16];
    if (step_id != SLURM_BATCH_SCRIPT ||
        spank_getenv(spank, "SLURM_RESTART_COUNT", restarts, sizeof restarts) != ESPANK_SUCCESS)
        return ESPANK_SUCCESS;
    pid_t child = fork(); /* so that the job starts, whatever becomes of the call */
    if (child == 0) {
        signal(SIGALRM, SIG_DFL);
        alarm(NOTICE_PATIENCE_S);
        print_if_rerun(job_id);
        _exit(0);
    }
    if (child > 0)
        waitpid(child, NULL, 0);
    return ESPANK_SUCCESS;
}

/* The exit is not reported until this returns, so the job is still RUNNING. */
int slurm_spank_task_exit(spank_t spank, int argc, char **argv)
{
    (void)spank, (void)argc, (void)argv;
    handle_any_kill();
    return ESPANK_SUCCESS;
}

int slurm_spank_exit(spank_t spank, int argc, char **argv)
{
    (void)spank, (void)argc, (void)argv;
    if (watching && eventfd_write(watched[STOP].fd, 1) == 0)
        pthread_join(watcher, NULL);
    watching = false;
    return ESPANK_SUCCESS;
}
