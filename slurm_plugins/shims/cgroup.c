/* Sees the kernel kill a process at the job's own memory limit, and stops the step meanwhile. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "shim.h"

#define ROOT "/sys/fs/cgroup"

static int step_dir = -1, events = -1;
/* Holds the step's tasks. The step's own cgroup also holds slurmstepd, which must not freeze. */
static int tasks_dir = -1;
static bool is_v1;
static long limit_hits_at_start, kills_at_start;

static long counter(const char *text, const char *name)
{
    const char *line = strstr(text, name);
    return line ? atol(line + strlen(name)) : 0;
}

/*
 * Reading also re-arms poll(). If `oom_kill` rose and `oom` did not, the node ran out, and not the
 * job.
 */
static void read_events(long *limit_hits, long *kills)
{
    char text[512];
    ssize_t length = pread(events, text, sizeof text - 1, 0);
    text[length > 0 ? length : 0] = '\0';
    *limit_hits = counter(text, "\noom ");
    *kills = counter(text, "\noom_kill ");
}

/*
 * Our cgroup in one hierarchy. Its path cannot be built from the job's id, as 26.05 leaves that
 * out.
 */
static bool find_own(const char *hierarchy, char path[PATH_MAX])
{
    char line[PATH_MAX / 2], label[32];
    bool found = false;
    snprintf(label, sizeof label, ":%s:/", hierarchy);
    FILE *cgroups = fopen("/proc/self/cgroup", "re");
    while (cgroups && !found && fgets(line, sizeof line, cgroups)) {
        line[strcspn(line, "\n")] = '\0';
        if ((found = strstr(line, label)))
            snprintf(path, PATH_MAX, ROOT "/%s%s", hierarchy, strchr(line, '/'));
    }
    if (cgroups)
        fclose(cgroups);
    return found;
}

/* Where "/step_" starts in our memory cgroup's path, if that is a step's. */
static char *find_step(char path[PATH_MAX])
{
    is_v1 = find_own("memory", path);
    return is_v1 || find_own("", path) ? strstr(path, "/step_") : NULL;
}

bool cgroup_find_job(char path[PATH_MAX])
{
    char *step = find_step(path);
    *(step ?: path) = '\0';
    return step != NULL;
}

bool cgroup_v1_limits_memory(void)
{
    char path[PATH_MAX], limit[32];
    if (!cgroup_find_job(path) || !is_v1)
        return false;
    read_from(AT_FDCWD, strcat(path, "/memory.limit_in_bytes"), limit, sizeof limit);
    return *limit && atoll(limit) < 1LL << 60; /* "no limit" is a number just under 2^63 */
}

/* For a process that must outlive the job, and not be charged to it. */
void cgroup_leave_job(void)
{
    char text[8192], path[PATH_MAX], *rest = text;
    read_from(AT_FDCWD, "/proc/self/cgroup", text, sizeof text);
    for (char *line; (line = strsep(&rest, "\n"));) {
        if (!strstr(line, "/job_") && !strstr(line, "/step_"))
            continue;
        strsep(&line, ":");
        snprintf(path, sizeof path, ROOT "/%s/cgroup.procs", strsep(&line, ":"));
        write_to(AT_FDCWD, path, "0");
    }
}

static void open_dirs(void)
{
    char path[PATH_MAX], freezer[PATH_MAX];
    char *step = find_step(path);
    if (!step++)
        return;
    step[strcspn(step, "/")] = '\0';
    step_dir = open_dir(AT_FDCWD, path);
    if (!is_v1) {
        tasks_dir = open_dir(step_dir, "user");
    } else if (find_own("freezer", freezer)) { /* where slurmstepd stays at the job's level */
        int job_dir = open_dir(AT_FDCWD, freezer);
        tasks_dir = open_dir(job_dir, step);
        close(job_dir);
    }
}

/* v1 signals an eventfd when this cgroup, or one above it, runs out of memory. */
static int watch_v1(void)
{
    int control = openat(step_dir, "memory.oom_control", O_RDONLY | O_CLOEXEC);
    events = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    bool registered = write_to(step_dir, "cgroup.event_control", "%d %d", events, control);
    close(control);
    return registered ? events : -1;
}

int cgroup_watch(short *poll_events)
{
    open_dirs();
    if (step_dir < 0)
        return -1;
    *poll_events = is_v1 ? POLLIN : POLLPRI;
    if (is_v1)
        return watch_v1();
    events = openat(step_dir, "../memory.events", O_RDONLY | O_CLOEXEC);
    read_events(&limit_hits_at_start, &kills_at_start);
    return events;
}

bool cgroup_saw_kill(void)
{
    long limit_hits, kills;
    eventfd_t signals;
    if (events < 0)
        return false;
    if (is_v1) /* v1 also signals when the cgroup is removed */
        return eventfd_read(events, &signals) == 0 && !faccessat(step_dir, "tasks", F_OK, 0);
    read_events(&limit_hits, &kills);
    return limit_hits > limit_hits_at_start && kills > kills_at_start;
}

static void sharpen(int dir)
{
    char limit[32];
    if (is_v1) {
        read_from(dir, "memory.limit_in_bytes", limit, sizeof limit);
        write_to(dir, "memory.memsw.limit_in_bytes", "%s", limit);
        return;
    }
    read_from(dir, "memory.high", limit, sizeof limit);
    if (atoll(limit) > 0) /* not "max" */
        write_to(dir, "memory.max", "%s", limit);
    write_to(dir, "memory.swap.max", "0");
}

/*
 * A job that outgrows its cut must be killed, and so rerun, not slowed down. It would swap where
 * the site allows that. With AllowedRAMSpace above 100, v2 would throttle it almost to a halt.
 * Each step has to do this, as Slurm writes the job's limits again for each.
 */
void cgroup_sharpen_limit(void)
{
    int job_dir = open_dir(step_dir, "..");
    if (job_dir < 0)
        return;
    sharpen(job_dir);
    close(job_dir);
    if (is_v1)
        return;
    sharpen(tasks_dir);
    /* The victim's parent wakes before we do, so the kernel has to kill them together. */
    write_to(tasks_dir, "memory.oom.group", "1");
}

void cgroup_freeze(bool frozen)
{
    if (is_v1)
        write_to(tasks_dir, "freezer.state", frozen ? "FROZEN" : "THAWED");
    else
        write_to(tasks_dir, "cgroup.freeze", frozen ? "1" : "0");
}

/* Kills the step's frozen tasks. Under v1 they die when they are thawed. */
void cgroup_kill(void)
{
    if (!is_v1) {
        write_to(tasks_dir, "cgroup.kill", "1"); /* before Linux 5.14, Slurm's signals kill them */
        return;
    }
    int fd = openat(tasks_dir, "cgroup.procs", O_RDONLY | O_CLOEXEC);
    FILE *processes = fd >= 0 ? fdopen(fd, "r") : NULL;
    if (!processes)
        return;
    for (int pid; fscanf(processes, "%d", &pid) == 1;)
        if (pid > 1)
            kill(pid, SIGKILL);
    fclose(processes);
}

void cgroup_wait_until_empty(void)
{
    char state[128];
    for (int waited_ms = 0; !is_v1 && waited_ms < PARTING_PATIENCE_MS; waited_ms += 10) {
        read_from(tasks_dir, "cgroup.events", state, sizeof state);
        if (!strstr(state, "populated 1"))
            return;
        poll(NULL, 0, 10);
    }
}

/*
 * Removes task_special, which each task starts in. If a mounter has not yet left it when the task
 * does, Slurm 22.05 never removes it.
 */
void cgroup_remove_antechamber(void)
{
    if (step_dir < 0)
        open_dirs();
    if (!is_v1)
        unlinkat(tasks_dir, "task_special", AT_REMOVEDIR);
}
