/*
 * Sees Slurm kill a step or a job under OverMemoryKill.
 *
 * That kill is a plain SIGKILL or a plain cancel, like a user's. The one thing that tells them apart
 * is the line that Slurm logs just before, so we follow the log that slurmstepd has open.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "shim.h"

#define DESCRIPTORS_SEARCHED 64
/* The line is written moments before the task dies; this is room for a busy node's other lines. */
#define TAIL_BYTES (1 << 20)
/* One poll by slurmd can kill a step and then cancel its job, which would undo an early requeue. */
#define JOB_CANCEL_LAG_S 1
/* Earlier releases log that they cancel a job whose steps together pass the limit, and then do not. */
#define SLURMD_CANCELS_JOBS (SLURM_VERSION_NUMBER >= SLURM_VERSION_NUM(26, 5, 3))

/* After a rotation, slurmstepd may write to either: the file that it began with, or the newest. */
static FILE *first_log, *newest_log;
static char log_path[PATH_MAX];
static char step_killed[96], job_killed[64], own_line[24];
static bool was_cancelled;

/* Before a step has any output files, the log is all that slurmstepd has open for appending. */
static FILE *reopen_log(void)
{
    for (int fd = 0; fd < DESCRIPTORS_SEARCHED; fd++) {
        struct stat file;
        char path[32];
        if (fstat(fd, &file) || !S_ISREG(file.st_mode) || !(fcntl(fd, F_GETFL) & O_APPEND))
            continue;
        snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
        if (readlink(path, log_path, sizeof log_path - 1) < 0)
            log_path[0] = '\0';
        return fopen(path, "re");
    }
    return NULL;
}

void slurmd_log_watch(uint32_t job_id, const char *step)
{
    snprintf(step_killed, sizeof step_killed, "StepId=%u.%s exceeded ", job_id, step);
    snprintf(job_killed, sizeof job_killed, "] Job %u exceeded ", job_id);
    snprintf(own_line, sizeof own_line, "] [%u.", job_id);
    if ((first_log = reopen_log()))
        fseeko(first_log, 0, SEEK_END);
}

static void skip_to_tail(FILE *log_file)
{
    struct stat file;
    off_t position = ftello(log_file);
    if (fstat(fileno(log_file), &file))
        return;
    if (position > file.st_size) /* logrotate's copytruncate */
        position = 0;
    if (position < file.st_size - TAIL_BYTES)
        position = file.st_size - TAIL_BYTES;
    fseeko(log_file, position, SEEK_SET);
}

/*
 * slurmd's own lines have nothing between the time and the message. A step's line could hold a
 * user's text.
 */
static bool is_from_slurmd(const char *line, const char *message)
{
    const char *at = strstr(line, message);
    return at && at == strchr(line, ']');
}

static enum kill read_file(FILE *log_file, enum kill kill)
{
    char line[512];
    skip_to_tail(log_file);
    while (fgets(line, sizeof line, log_file)) {
        bool is_ours = strstr(line, own_line) != NULL;
        if (is_ours && strstr(line, "*** JOB ") && strstr(line, " CANCELLED AT "))
            was_cancelled |= kill == KILL_NONE; /* our own step's kill logs this too */
        else if (is_ours && strstr(line, step_killed) && kill == KILL_NONE)
            kill = KILL_STEP;
        else if (SLURMD_CANCELS_JOBS && !was_cancelled && is_from_slurmd(line, job_killed))
            kill = KILL_JOB;
    }
    return kill;
}

static bool was_rotated(void)
{
    struct stat named, held;
    if (stat(log_path, &named) || fstat(fileno(newest_log ?: first_log), &held))
        return false;
    return S_ISREG(named.st_mode) && (named.st_dev != held.st_dev || named.st_ino != held.st_ino);
}

static enum kill read_on(enum kill kill)
{
    kill = read_file(first_log, kill);
    if (newest_log)
        kill = read_file(newest_log, kill);
    FILE *newer = was_rotated() ? fopen(log_path, "re") : NULL;
    if (!newer)
        return kill;
    if (newest_log)
        fclose(newest_log);
    newest_log = newer;
    return read_file(newest_log, kill);
}

enum kill slurmd_log_saw_kill(void)
{
    if (!first_log)
        return KILL_NONE;
    enum kill kill = read_on(KILL_NONE);
    if (kill == KILL_NONE)
        return kill;
    if (SLURMD_CANCELS_JOBS)
        sleep(JOB_CANCEL_LAG_S);
    return read_on(kill);
}
