/*
 * The limits of a growing job under cgroup v2. memory.max is what Slurm would have written for the
 * request. memory.high is what the node's pool backs, and belongs to the agent.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "shim.h"

#define MIB (1LL << 20)
/* How far over memory.high a job may be before the guard steps in, with the agent and without it. */
#define OVER_WITH_AGENT (64 * MIB)
#define OVER_WITHOUT (8 * MIB)
/* memory.high on the job throttles slurmstepd too, so a job that is held gets this much on top. */
#define ROOM_FOR_SLURM (32 * MIB)
#define SMALL_STEP (16 * MIB)
#ifndef SYS_open_tree
#define SYS_open_tree 428
#endif
#define A_COPY 1 /* OPEN_TREE_CLONE */

static const char *const limits[] = {"memory.max", "memory.high", "memory.swap.max"};
enum { MAX, HIGH, SWAP, LIMITS };

static char job_path[PATH_MAX];
/* Opened in our own copy of the mount, where `limits_hide` covers no file. */
static int job_dir = -1, tasks_dir = -1;
static int turn = -1, hiders = -1;

/* -1 for "max", and for a file that is not there. */
static int64_t number_in(int dir, const char *name)
{
    char text[32];
    read_from(dir, name, text, sizeof text);
    return *text >= '0' && *text <= '9' ? atoll(text) : -1;
}

/* False where cgroup v2 does not limit this job's memory. */
bool limits_open(void)
{
    char tasks[NAME_MAX + 8];
    if (job_dir < 0 && cgroup_find_job(job_path)) {
        const char *step = job_path + strlen(job_path) + 1; /* the step's part follows the NUL */
        snprintf(tasks, sizeof tasks, "%.*s/user", (int)strcspn(step, "/"), step);
        int tree = syscall(SYS_open_tree, AT_FDCWD, job_path, A_COPY | O_CLOEXEC);
        job_dir = tree >= 0 ? tree : open_dir(AT_FDCWD, job_path);
        tasks_dir = open_dir(job_dir, tasks);
    }
    return number_in(job_dir, limits[MAX]) > 0;
}

static const char *as_slurm_names(int limit)
{
    static char path[PATH_MAX + NAME_MAX];
    snprintf(path, sizeof path, "%s/%s", job_path, limits[limit]);
    return path;
}

/*
 * At each step's start, Slurm writes the booking to the job's limits again, which would kill a job
 * that has grown. So /dev/null is mounted over those files meanwhile. Steps that start together
 * share one such mount.
 */
void limits_hide(int job_notes)
{
    struct stat file;
    if (!limits_open())
        return;
    turn = openat(job_notes, "hiding-turn", O_RDONLY | O_CREAT | O_CLOEXEC, 0600);
    hiders = openat(job_notes, "hiders", O_RDONLY | O_CREAT | O_CLOEXEC, 0600);
    flock(turn, LOCK_EX);
    flock(hiders, LOCK_SH);
    for (int i = 0; i < LIMITS; i++)
        if (!stat(as_slurm_names(i), &file) && S_ISREG(file.st_mode) &&
            mount("/dev/null", as_slurm_names(i), NULL, MS_BIND, NULL))
            slurm_error("slurmfit: cannot protect %s: %m", as_slurm_names(i));
    flock(turn, LOCK_UN);
}

void limits_show(void)
{
    if (hiders < 0)
        return;
    flock(turn, LOCK_EX);
    bool is_last = flock(hiders, LOCK_EX | LOCK_NB) == 0;
    for (int i = 0; is_last && i < LIMITS; i++)
        umount2(as_slurm_names(i), MNT_DETACH);
    flock(hiders, LOCK_UN); /* closing would not do it, as the tasks share these until they exec */
    flock(turn, LOCK_UN);
    close(hiders);
    close(turn);
    hiders = turn = -1;
}

/* Scaling what Slurm wrote keeps the site's AllowedRAMSpace and AllowedSwapSpace. */
static void raise_limits(int dir, const struct cut *cut)
{
    for (int i = 0; i < LIMITS; i++) {
        int64_t bytes = number_in(dir, limits[i]);
        if (bytes > 0)
            write_to(dir, limits[i], "%" PRIu64, cut ? cut_undone(cut, bytes) : request_of_step(bytes));
    }
}

/* What memory.swap.max would be for the uncut job, or -1 for no limit. */
int64_t limits_swap(const struct cut *cut)
{
    int64_t bytes = number_in(job_dir, limits[SWAP]);
    return bytes < 0 ? bytes : (int64_t)cut_undone(cut, bytes);
}

/* With `is_backed`, the agent has set the job's other two limits. */
void limits_raise_job(const struct cut *cut, bool is_backed)
{
    if (is_backed)
        write_to(job_dir, limits[MAX], "%" PRIu64, cut_undone(cut, number_in(job_dir, limits[MAX])));
    else
        raise_limits(job_dir, cut);
    int adopted = open_dir(job_dir, "step_extern/user"); /* ssh sessions */
    raise_limits(adopted, cut);
    close(adopted);
}

void limits_raise_step(void)
{
    raise_limits(tasks_dir, NULL);
}

/* The guard opens its files beforehand: in a job that is over memory.high, open() is throttled too. */
enum { EVENTS, JOB_CURRENT, JOB_HIGH, OWN_CURRENT, OWN_HIGH, OWN_FREEZE, FILES };
static int files[FILES] = {-1, -1, -1, -1, -1, -1};
static int64_t request_bytes;

/* 0 for "max". */
static int64_t get(int file)
{
    char text[256] = "";
    return pread(files[file], text, sizeof text - 1, 0) > 0 ? atoll(text) : 0;
}

static bool put(int file, int64_t value)
{
    char text[32];
    return pwrite(files[file], text, sprintf(text, "%" PRId64, value), 0) > 0;
}

/* A descriptor that polls POLLPRI when the job meets a limit, or -1. */
int limits_watch(const struct cut *cut)
{
    static const char *const names[FILES] = {"memory.events",  "memory.current", "memory.high",
                                             "memory.current", "memory.high",    "cgroup.freeze"};
    request_bytes = cut_undone(cut, cut->booked_mb) * MIB;
    for (int i = 0; i < FILES && limits_open(); i++) {
        int mode = i == JOB_HIGH || i >= OWN_HIGH ? O_RDWR : O_RDONLY;
        files[i] = openat(i < OWN_CURRENT ? job_dir : tasks_dir, names[i], mode | O_CLOEXEC);
        get(i);
    }
    return files[EVENTS];
}

/*
 * Does for this step what the agent should have done (node/growth/cgroup.py): slows its tasks, and
 * freezes them only if they still gain. The agent undoes both.
 */
enum hold limits_hold_if_over(bool agent_is_well)
{
    get(EVENTS); /* which re-arms it */
    int64_t current = get(JOB_CURRENT), high = get(JOB_HIGH), own = get(OWN_CURRENT);
    if (!high || high >= request_bytes || current < high + (agent_is_well ? OVER_WITH_AGENT : OVER_WITHOUT))
        return NOT_HELD;
    if (own < SMALL_STEP || get(OWN_FREEZE)) /* another step is the cause */
        return NOT_HELD;
    bool is_slowed = get(OWN_HIGH) && get(OWN_HIGH) < own;
    put(JOB_HIGH, current + ROOM_FOR_SLURM < request_bytes ? current + ROOM_FOR_SLURM : request_bytes);
    put(is_slowed ? OWN_FREEZE : OWN_HIGH, is_slowed ? 1 : own * 8 / 10);
    return is_slowed ? FROZEN : SLOWED;
}
