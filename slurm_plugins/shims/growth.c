/*
 * Registers a step of a growing job with the node's agent, and then guards the job.
 *
 * The agent decides how much memory each job may hold. The guard is a thread that covers for the
 * agent. It throttles a job that is far over its share, starts a stand-in (`sfit-node grow`) if the
 * agent is down, and kills an agent that hangs. node/growth/notes.py describes the files.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "shim.h"

#define LOOK_EVERY_MS 1000
/* The pause after an event, since a job that streams files meets memory.high all the time. */
#define REST_MS 50
/* These count the guard's checks and not seconds, so a suspended machine raises no alarm. */
#define LATE_LOOKS 3
#define HUNG_LOOKS 60
#define LOOKS_BETWEEN_STAND_INS 10
/* If no agent or stand-in has appeared after this many checks, none will. */
#define START_LOOKS 30

static char folder[PATH_MAX / 2], name[32], node[NAME_MAX];
static uid_t uid;
static int notes = -1, answers = -1, agent_lock = -1, wake = -1;
static char heard[64];
static int looks_unheard;

void growth_configure(spank_t spank)
{
    snprintf(folder, sizeof folder, "%s/growth", spool);
    snprintf(node, sizeof node, "%s", getenv("SLURMD_NODENAME") ?: "");
    spank_get_item(spank, S_JOB_UID, &uid);
}

static int open_file(int dir, const char *file, int flags)
{
    return openat(dir, file, flags | O_NOFOLLOW | O_CLOEXEC, 0600);
}

/* Opened for reading too, so that a write never raises SIGPIPE. */
static void wake_agent(void)
{
    char text[PATH_MAX];
    snprintf(text, sizeof text, "%s/wake", folder);
    if (wake < 0)
        wake = open_file(AT_FDCWD, text, O_RDWR | O_NONBLOCK);
    if (write(wake, text, *name ? sprintf(text, "%s\n", name) : sprintf(text, "%d\n", getpid())) < 0)
        return; /* the agent also checks by itself, every few seconds */
}

static void make_file(const char *file)
{
    close(open_file(notes, file, O_WRONLY | O_CREAT));
}

static void note_step(void)
{
    char file[32];
    snprintf(file, sizeof file, "step.%d", getpid());
    make_file(file);
}

/* For a later step. Returns whether the job grows here, and then hides its limits from Slurm. */
bool growth_join(uint32_t job_id, struct cut *cut)
{
    char text[PATH_MAX];
    glob_t found;
    snprintf(text, sizeof text, "%s/jobs/%u.*", folder, job_id);
    if (glob(text, 0, NULL, &found))
        return false;
    for (char **path = found.gl_pathv; *path && notes < 0; path++) {
        int dir = open_dir(AT_FDCWD, *path), batch = open_file(dir, "answers", O_RDONLY);
        read_from(dir, "job", text, sizeof text);
        bool is_alive = flock(batch, LOCK_SH | LOCK_NB) && errno == EWOULDBLOCK;
        close(batch);
        if (is_alive && !strncmp(text, "1\n", 2) && cut_parse(text + 2, job_id, cut)) {
            snprintf(name, sizeof name, "%s", strrchr(*path, '/') + 1);
            notes = dir;
        } else {
            close(dir);
        }
    }
    globfree(&found);
    if (notes < 0)
        return false;
    note_step();
    limits_hide(notes);
    return true;
}

/* The stand-in is detached and in no job. It gets the agent's lock as its standard input. */
static void start_stand_in(void)
{
    char *variables[8] = {0};
    int count = 0;
    for (char **own = environ; *own && count < 7; own++)
        if (!strncmp(*own, "PATH=", 5) || !strncmp(*own, "SLURM_CONF=", 11))
            variables[count++] = *own;
    pid_t child = fork();
    if (child == 0) {
        sigset_t none;
        sigemptyset(&none);
        sigprocmask(SIG_SETMASK, &none, NULL);
        cgroup_leave_job();
        int null = open("/dev/null", O_RDWR);
        if (setsid() < 0 || chdir("/") || fork() != 0)
            _exit(0);
        execute((char *[]){node_program, "grow", (char *)spool, NULL}, variables,
                (int[]){agent_lock, null, null}, 0, 3);
        _exit(1);
    }
    while (child > 0 && waitpid(child, NULL, 0) < 0 && errno == EINTR)
        continue;
}

static void open_agent_lock(void)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/lock", folder);
    if (agent_lock >= 0)
        close(agent_lock);
    agent_lock = open_file(AT_FDCWD, path, O_RDWR | O_CREAT);
}

/*
 * Checks the heartbeat: the agent or stand-in holds the lock file, and keeps writing its pid and
 * the time there.
 */
static void check_agent(void)
{
    static int looks_until_stand_in;
    char before[sizeof heard];
    strcpy(before, heard);
    ssize_t length = pread(agent_lock, heard, sizeof heard - 1, 0);
    heard[length > 0 ? length : 0] = '\0';
    looks_unheard = *heard && *before && strcmp(heard, before) ? 0 : looks_unheard + 1;
    if (answers < 0 || looks_until_stand_in-- > 0) /* the rest is for the batch step */
        return;
    if (flock(agent_lock, LOCK_EX | LOCK_NB) == 0) {
        if (node_program && ftruncate(agent_lock, 0) == 0)
            start_stand_in();
        open_agent_lock();
        looks_until_stand_in = looks_unheard > LATE_LOOKS ? LOOKS_BETWEEN_STAND_INS : 0;
    } else if (looks_unheard >= HUNG_LOOKS && atoi(heard) > 1) {
        kill(atoi(heard), SIGKILL);
    }
}

/* Waits until the `answers` file has this many lines. Returns the last, or NULL. */
static const char *await_answer(int lines, int stop, int patience_s)
{
    static char text[512];
    time_t began = time(NULL), looked = 0;
    for (int pause_ms = 1;; pause_ms += pause_ms < 100 ? 1 + pause_ms / 8 : 0) {
        ssize_t length = pread(answers, text, sizeof text - 1, 0);
        text[length > 0 ? length : 0] = '\0';
        char *line = text, *end;
        for (int i = 1; (end = strchr(line, '\n')) && i < lines; i++)
            line = end + 1;
        if (end)
            return *end = '\0', line;
        if (time(NULL) != looked)
            looked = time(NULL), check_agent();
        if (looks_unheard > (*heard ? 2 * HUNG_LOOKS : START_LOOKS) || (patience_s && looked > began + patience_s))
            return NULL;
        if (poll(&(struct pollfd){stop, POLLIN, 0}, 1, pause_ms) > 0)
            return NULL;
    }
}

/* slurmstepd's own copy of slurm.conf. We only read it. */
static const slurm_conf_t *settings(void)
{
    return dlsym(RTLD_DEFAULT, "slurm_conf");
}

static bool slurm_kills_at_the_booking(void)
{
    return !settings() || settings()->job_acct_oom_kill || cgroup_v1_limits_memory();
}

static bool write_note(uint32_t job_id, const struct facts *facts)
{
    char path[PATH_MAX], cut[128], cgroup[PATH_MAX] = "";
    snprintf(name, sizeof name, "%u.%d", job_id, getpid());
    snprintf(path, sizeof path, "%s/jobs/%s", folder, name);
    if (mkdir(path, 0700) || (notes = open_dir(AT_FDCWD, path)) < 0)
        return false;
    note_step();
    answers = open_file(notes, "answers", O_RDONLY | O_CREAT);
    make_file("draft");
    if (limits_open())
        cgroup_find_job(cgroup);
    cut_print(cut, sizeof cut, job_id, &facts->cut);
    return flock(answers, LOCK_EX) == 0 &&
           write_to(notes, "draft", "1\n%s\n%s\n%s\n%u\n%ld\n%ld\n%s\n%" PRId64 "\n%ld\n", cut, facts->name,
                    node, uid, (long)time(NULL), (long)facts->deadline, cgroup, limits_swap(&facts->cut),
                    facts->delay_s) &&
           renameat(notes, "draft", notes, "job") == 0;
}

/* Later steps and the agent ignore a note whose lock is free. */
static void withdraw_note(void)
{
    if (answers >= 0)
        flock(answers, LOCK_UN);
    answers = -1;
    wake_agent();
}

/* For the batch step, before its script begins. On a crowded node, the answer may take long. */
enum verdict growth_begin(uint32_t job_id, const struct facts *facts, int stop)
{
    const char *answer = NULL;
    if (facts->nodes == 1 && !slurm_kills_at_the_booking() && write_note(job_id, facts)) {
        open_agent_lock();
        wake_agent();
        answer = await_answer(1, stop, 0);
    }
    if (answer && !strcmp(answer, "start")) {
        if (limits_open())
            limits_raise_job(&facts->cut, true);
        return MAY_GROW;
    }
    if (poll(&(struct pollfd){stop, POLLIN, 0}, 1, 0) > 0)
        return STEP_ENDED;
    withdraw_note();
    return CANNOT_GROW;
}

/* Runs the guard until the step ends. */
void growth_guard(const struct cut *cut, int stop)
{
    struct pollfd watched[] = {{stop, POLLIN, 0}, {limits_watch(cut), POLLPRI, 0}};
    if (answers < 0) {
        open_agent_lock();
        wake_agent();
    }
    for (time_t looked = time(NULL); !watched[0].revents;) {
        enum hold hold = limits_hold_if_over(looks_unheard < LATE_LOOKS);
        if (hold == FROZEN)
            make_file("frozen");
        if (hold != NOT_HELD)
            wake_agent();
        if (time(NULL) != looked)
            looked = time(NULL), check_agent();
        if (poll(watched, 2, LOOK_EVERY_MS) > 0 && watched[1].revents)
            poll(watched, 1, REST_MS);
    }
}

/*
 * Called for the steps of all jobs, since a cut job may be waiting for the memory that one frees.
 *
 * The node starts no job until a batch step has exited. So a cut job's batch step waits here until
 * the pool no longer needs its booking. The wait is short, because Slurm drains the node of a step
 * that outlasts UnkillableStepTimeout.
 */
void growth_end(int status, bool ends_job)
{
    limits_show(); /* if the launch failed */
    if (answers >= 0) {
        make_file(status ? "failed" : "ended");
        wake_agent();
        const char *notice = await_answer(2, -1, settings()->unkillable_timeout / 2 ?: 1);
        if (notice && *notice)
            dprintf(STDERR_FILENO, "%s\n", notice);
    }
    if (*name || ends_job)
        withdraw_note();
}
