/* sbatch's --stage options. They travel in the job's environment, as policy/staging_request.py reads them. */
#define _GNU_SOURCE
#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <regex.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "shim.h"

/* How Slurm passes a plugin's option on to the jobs that a job submits. */
#define INHERITED "SLURM_SPANK__SLURM_SPANK_OPTION_slurmfit_stage_"

/* See SHARES_NOW in staging/calls/needs.py. */
#define SHARES "/proc/slurmfit-"

enum { IN, OUT, SCRATCH, SKIP, ROOM, PREFETCH, PER_NODE, SEPARATE, OPTIONS };
static const char *const keys[] = {"in", "out", "scratch", "skip", "room", "prefetch", "per_node", "separate"};

static bool is_size(const char *text)
{
    regex_t size;
    if (regcomp(&size, "^[0-9]{1,9}([MGT]I?B?)?$", REG_EXTENDED | REG_ICASE | REG_NOSUB))
        return true;
    bool matches = regexec(&size, text, 0, NULL, 0) == 0;
    regfree(&size);
    return matches;
}

static int note_option(int option, const char *value, int remote)
{
    if (remote)
        return 0;
    if (option == ROOM && !is_size(value)) {
        slurm_error("--stage-room=%s is not a size such as 500M or 20G", value);
        return -1;
    }
    char *request = NULL;
    size_t length;
    FILE *text = open_memstream(&request, &length);
    if (!text)
        return 0;
    fprintf(text, "%s&%s=", getenv(ASKED_VARIABLE) ?: "", keys[option]);
    for (const char *at = option < PREFETCH ? value : "1"; *at; at++) {
        if (*at == ',')
            fprintf(text, "&%s=", keys[option]);
        else
            fprintf(text, isalnum((unsigned char)*at) && *at > 0 ? "%c" : "%%%02X", *at & 0xFF);
    }
    if (fclose(text) == 0)
        setenv(ASKED_VARIABLE, request, 1);
    free(request);
    return 0;
}

static struct spank_option options[] = {
    {"stage-in", "DIR,...", "read from a node-local copy", 1, IN, note_option},
    {"stage-out", "DIR,...", "work on a node-local copy, and save it back", 1, OUT, note_option},
    {"stage-scratch", "DIR,...", "empty, node-local and never saved", 1, SCRATCH, note_option},
    {"stage-skip", "GLOB,...", "do not save what matches", 1, SKIP, note_option},
    {"stage-room", "SIZE", "what each written directory may grow by", 1, ROOM, note_option},
    {"stage-prefetch", NULL, "copy inputs while the job starts", 0, PREFETCH, note_option},
    {"stage-per-node", NULL, "nodes write separate files", 0, PER_NODE, note_option},
    {"stage-separate", NULL, "jobs that share an output write separate files", 0, SEPARATE, note_option},
};

void stage_offer_options(spank_t spank)
{
    for (int option = 0; option < OPTIONS; option++)
        spank_option_register(spank, &options[option]);
}

/* A job that a staged job submits starts afresh. */
void stage_forget_parent(void)
{
    char name[sizeof INHERITED + 16];
    for (int option = 0; option < OPTIONS; option++) {
        snprintf(name, sizeof name, INHERITED "%s", keys[option]);
        unsetenv(name);
    }
    unsetenv(ASKED_VARIABLE);
    unsetenv(ADDED_VARIABLE);
    unsetenv(STAGED_VARIABLE);
}

void stage_for_each(const char *request, const char *key, void (*action)(char *path))
{
    for (const char *at = request; at; at = strchr(at, '&')) {
        if (strncmp(at += *at == '&', key, strlen(key)))
            continue;
        char path[PATH_MAX] = "";
        size_t length = 0;
        for (at += strlen(key); *at && *at != '&' && length < sizeof path - 1; at++) {
            unsigned char byte = *at == '+' ? ' ' : *at;
            if (byte == '%' && isxdigit(at[1] & 0xFF) && isxdigit(at[2] & 0xFF))
                at += 2 * sscanf(at + 1, "%2hhx", &byte);
            path[length++] = byte;
        }
        action(path);
    }
}

static void make_with_parents(char *path)
{
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777);
    }
    mkdir(path, 0777);
}

/* A script may count on its scratch directories being there, staged or not. */
void stage_make_scratch(const char *request)
{
    stage_for_each(request, "scratch=", make_with_parents);
}

/* The new job may read what this one has written. */
void stage_announce_submission(void)
{
    if (getenv("SLURM_JOB_ID"))
        rmdir(option_value("--dependency", "--dep", "-d") ? SHARES "later" : SHARES "now");
}

/* After `sbatch --wait`, this job may read what the other one has written. */
void stage_announce_end(void)
{
    if (getenv("SLURM_JOB_ID"))
        rmdir(SHARES "ended");
}

static bool differs_by_task(const char *path)
{
    for (const char *at = path; at && (at = strchr(at, '%')); at++)
        if (strspn(at + 1 + strspn(at + 1, "0123456789"), "tnN"))
            return true;
    return false;
}

/* slurmstepd is outside the view when it enters the step's directory, and opens a task's own output. */
void stage_announce_step(void)
{
    char sign[sizeof SHARES + 2 + PATH_MAX] = SHARES "in", *directory = sign + strlen(sign);
    unsetenv(DIRECTORY_VARIABLE);
    if (!getenv(STAGED_VARIABLE))
        return;
    const char *named = option_value("--chdir", "--chdir", "-D") ?: getenv("SLURM_REMOTE_CWD");
    if (realpath(named ?: ".", directory)) {
        setenv(DIRECTORY_VARIABLE, directory, 1);
        rmdir(sign);
    }
    if (differs_by_task(option_value("--output", "--ou", "-o")) || differs_by_task(option_value("--error", "--er", "-e")))
        rmdir(SHARES "now");
}
