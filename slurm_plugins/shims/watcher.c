/*
 * The thread that watches a step of a cut job.
 *
 * Where the job can grow, that thread is its guard (growth.c). Otherwise it requeues the job at its
 * first out-of-memory kill. Only a requeue made while the job is still RUNNING is invisible to its
 * dependents, so it is made here, in slurmstepd.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "shim.h"

/* Time for the requeue's SIGTERM to reach the batch script, before its srun returns to it. */
#define SIGNAL_HEAD_START_S 1

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool grows, kill_handled, watching;
static pthread_t watcher;
/* Three eventfds. Each is signalled once. */
static int tasks_forked, tasks_may_start, step_ended;

/*
 * Requeues after a kill. The step is frozen first: a script that has lost a child could write half
 * a result.
 */
static void rescue(enum kill kill)
{
    cgroup_freeze(true);
    if (this_step.facts.cut.may_rerun) /* kill now: a requeue's SIGCONT would thaw the step */
        cgroup_kill();
    bool requeued = requeue_if_cut(this_step.job_id, kill);
    if (requeued)
        cgroup_kill();
    cgroup_freeze(false);
    if (requeued)
        cgroup_wait_until_empty();
    if (requeued && this_step.id != SLURM_BATCH_SCRIPT)
        sleep(SIGNAL_HEAD_START_S);
}

bool watcher_handle_kill(void)
{
    pthread_mutex_lock(&lock);
    enum kill kill = kill_handled ? KILL_NONE : cgroup_saw_kill() ? KILL_STEP : slurmd_log_saw_kill();
    if (kill != KILL_NONE) {
        rescue(kill);
        kill_handled = true;
    }
    bool handled = kill_handled;
    pthread_mutex_unlock(&lock);
    return handled;
}

/* Returns false if the step ended first. */
static bool wait_for(int event, short kind)
{
    struct pollfd either[] = {{event, kind, 0}, {step_ended, POLLIN, 0}};
    while (poll(either, 2, -1) < 0 && errno == EINTR)
        continue;
    return !either[1].revents && !(either[0].revents & POLLNVAL);
}

/*
 * Watches the cgroup's events, since the killed process may be a grandchild, whose death ends no
 * task.
 */
static void watch_for_kills(void)
{
    short kind;
    int kills = cgroup_watch(&kind);
    if (kills >= 0 && this_step.facts.cut.may_rerun)
        cgroup_sharpen_limit();
    eventfd_write(tasks_may_start, 1);
    while (kills >= 0 && !watcher_handle_kill() && wait_for(kills, kind))
        continue;
}

/*
 * Returns whether the script may begin. A job that must grow and cannot is requeued before it does.
 */
static bool settle_cut(void)
{
    enum verdict verdict = growth_begin(this_step.job_id, &this_step.facts, step_ended);
    grows = verdict == MAY_GROW;
    if (verdict != CANNOT_GROW || !this_step.facts.must_grow)
        return verdict != STEP_ENDED;
    if (requeue_if_cut(this_step.job_id, KILL_BEFORE_START))
        return false;
    if (limits_open()) { /* the requeue was refused, so raise the limits to the request */
        limits_raise_job(&this_step.facts.cut, false);
        limits_raise_step();
    }
    return true;
}

static void *watch(void *unused)
{
    (void)unused;
    if (!wait_for(tasks_forked, POLLIN))
        return NULL;
    if (this_step.id == SLURM_BATCH_SCRIPT && this_step.facts.cut.asked_mb && !settle_cut())
        return NULL;
    if (!grows) {
        watch_for_kills();
        return NULL;
    }
    limits_show();
    limits_raise_step();
    eventfd_write(tasks_may_start, 1);
    growth_guard(&this_step.facts.cut, step_ended);
    return NULL;
}

/*
 * The thread is started in the first hook. With SlurmdParameters=contain_spank, later hooks run in
 * short-lived processes. Those share slurmstepd's memory, but their threads and descriptors end
 * with them.
 */
void watcher_start(bool has_joined_growth)
{
    grows = has_joined_growth;
    tasks_forked = eventfd(0, EFD_CLOEXEC);
    tasks_may_start = eventfd(0, EFD_CLOEXEC);
    step_ended = eventfd(0, EFD_CLOEXEC);
    if (tasks_forked < 0 || tasks_may_start < 0 || step_ended < 0)
        return;
    sigset_t all, before; /* slurmstepd's signals are for its own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    watching = pthread_create(&watcher, NULL, watch, NULL) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

bool watcher_is_on(void)
{
    return watching;
}

void watcher_note_fork(void)
{
    if (watching)
        eventfd_write(tasks_forked, 1);
}

bool watcher_lets_task_start(void)
{
    return !watching || wait_for(tasks_may_start, POLLIN);
}

void watcher_stop(void)
{
    if (watching && eventfd_write(step_ended, 1) == 0)
        pthread_join(watcher, NULL);
    watching = false;
}
