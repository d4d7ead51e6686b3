/* Sees the kernel kill a process at the job's own memory limit, and stops the step meanwhile. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "shim.h"

#define ROOT "/sys/fs/cgroup"

static int step_dir = -1, events = -1;
static bool is_v1;
static long limit_hits_at_start, kills_at_start;

static bool write_to(const char *name, const char *text)
{
    int fd = openat(step_dir, name, O_WRONLY | O_CLOEXEC);
    bool written = fd >= 0 && write(fd, text, strlen(text)) > 0;
    if (fd >= 0)
        close(fd);
    return written;
}

static long counter(const char *text, const char *name)
{
    const char *line = strstr(text, name);
    return line ? atol(line + strlen(name)) : 0;
}

/* Reading also re-arms poll(). A kill with no `oom` beside it was the node's doing, not the limit's. */
static void read_events(long *limit_hits, long *kills)
{
    char text[512];
    ssize_t length = pread(events, text, sizeof text - 1, 0);
    text[length > 0 ? length : 0] = '\0';
    *limit_hits = counter(text, "\noom ");
    *kills = counter(text, "\noom_kill ");
}

/* Our own cgroup, cut after /step_N. The job's folder cannot be built from its id: 26.05 hides it. */
static int open_step_dir(void)
{
    char line[PATH_MAX], path[sizeof line + 32];
    int dir = -1;
    FILE *cgroups = fopen("/proc/self/cgroup", "re");
    while (cgroups && dir < 0 && fgets(line, sizeof line, cgroups)) {
        char *step = strstr(line, "/step_");
        is_v1 = strstr(line, ":memory:/") != NULL;
        if (!step || !(is_v1 || strncmp(line, "0::/", 4) == 0))
            continue;
        step[1 + strcspn(step + 1, "/\n")] = '\0';
        snprintf(path, sizeof path, "%s%s", is_v1 ? ROOT "/memory" : ROOT, strchr(line, '/'));
        dir = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    }
    if (cgroups)
        fclose(cgroups);
    return dir;
}

/* v1 signals an eventfd when this cgroup, or one above it, runs out of memory. */
static int watch_v1(void)
{
    char request[32];
    int control = openat(step_dir, "memory.oom_control", O_RDONLY | O_CLOEXEC);
    events = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    snprintf(request, sizeof request, "%d %d", events, control);
    bool registered = write_to("cgroup.event_control", request);
    close(control);
    return registered ? events : -1;
}

int cgroup_watch(short *poll_events)
{
    if ((step_dir = open_step_dir()) < 0)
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
    if (is_v1) /* which also signals the cgroup's removal */
        return eventfd_read(events, &signals) == 0 && !faccessat(step_dir, "tasks", F_OK, 0);
    read_events(&limit_hits, &kills);
    return limit_hits > limit_hits_at_start && kills > kills_at_start;
}

/* Only the tasks' cgroup: the step's also holds slurmstepd. v1 has no such cgroup, and runs on. */
void cgroup_freeze(void)
{
    if (step_dir >= 0)
        write_to("user/cgroup.freeze", "1");
}

void cgroup_thaw(bool kill_first)
{
    if (step_dir < 0)
        return;
    if (kill_first) /* Linux 5.14 and later; before that, Slurm's own signals follow */
        write_to("user/cgroup.kill", "1");
    write_to("user/cgroup.freeze", "0");
}
