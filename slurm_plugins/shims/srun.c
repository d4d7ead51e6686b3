/*
 * Lets srun start, in a cut job, the steps that it would start in the uncut one.
 *
 * slurmctld fits steps into the job's booking, so a step must ask for the same share of that as it
 * would have of the request. The node then gives the step its real limit (request.c).
 */
#define _GNU_SOURCE
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "shim.h"

static const struct form {
    const char *option, *shortest, *variable;
} forms[] = {
    {"--mem", "--mem", "SLURM_MEM_PER_NODE"},
    {"--mem-per-cpu", "--mem-per-c", "SLURM_MEM_PER_CPU"},
    {"--mem-per-gpu", "--mem-per-g", "SLURM_MEM_PER_GPU"},
};

/* Takes our variables from that process, if it has them for this job. */
static bool inherit_from(pid_t pid, uint32_t job_id)
{
    char path[32], *line = NULL, *staged = NULL;
    size_t size;
    struct cut cut;
    bool found = false;
    snprintf(path, sizeof path, "/proc/%d/environ", pid);
    FILE *variables = fopen(path, "re");
    while (variables && getdelim(&line, &size, '\0', variables) > 0) {
        char *value = line;
        if (!strcmp(strsep(&value, "="), CUT_VARIABLE) && value && cut_parse(value, job_id, &cut))
            found = setenv(CUT_VARIABLE, value, 1) == 0;
        else if (!strcmp(line, STAGED_VARIABLE) && value && !staged)
            staged = strdup(value);
    }
    if (found && staged)
        setenv(STAGED_VARIABLE, staged, 0);
    if (variables)
        fclose(variables);
    free(line);
    free(staged);
    return found;
}

static uint32_t own_job(void)
{
    return strtoul(getenv("SLURM_JOB_ID") ?: getenv("SLURM_JOBID") ?: "0", NULL, 10);
}

/* Snakemake starts srun with no SLURM_ variable but the job's identity. Its ancestors have ours. */
void srun_find_variables(void)
{
    if (own_job() && !getenv(CUT_VARIABLE))
        for (pid_t pid = getppid(); pid > 1 && !inherit_from(pid, own_job());)
            pid = parent_of(pid);
}

/* The last value of an option among the first `count` arguments, and where the arguments go on. */
static const char *value_of(const char *option, const char *shortest, int count, int *after)
{
    const char *value = NULL;
    for (int i = 0; i < count; i++) {
        size_t length = strcspn(command_line[i], "=");
        if (length < strlen(shortest) || strncmp(command_line[i], option, length))
            continue;
        value = command_line[i][length] ? command_line[i] + length + 1 : command_line[++i];
        *after = i + 1;
    }
    return value;
}

/* As Slurm reads a size, which it has checked by now. */
static uint64_t megabytes(const char *text)
{
    char *unit;
    uint64_t number = strtoull(text, &unit, 10);
    int letter = toupper((unsigned char)*unit);
    return letter == 'K' ? (number + 1023) >> 10 : number << (letter == 'G' ? 10 : letter == 'T' ? 20 : 0);
}

/*
 * A step's share of the booking. It is rounded so that as many steps of this size fit at once as in
 * the uncut job, and a step that is too large still does not fit.
 */
static uint64_t share_of_booking(uint64_t step_mb, const struct cut *cut)
{
    uint64_t request_mb = cut_undone(cut, cut->booked_mb), at_once = request_mb / step_mb;
    uint64_t share_mb = (unsigned __int128)step_mb * cut->booked_mb / request_mb;
    uint64_t least_mb = cut->booked_mb / (at_once + 1) + 1;
    return share_mb < least_mb && (!share_mb || least_mb * at_once <= cut->booked_mb) ? least_mb : share_mb;
}

/* An srun from outside the job has none of its variables, and costs slurmctld one more question. */
static bool find_cut(int options, struct cut *cut)
{
    char text[128];
    struct facts facts = {0};
    const char *named = value_of("--jobid", "--jobi", options, &(int){0});
    uint32_t job_id = named ? strtoul(named, NULL, 10) : own_job();
    if (cut_parse(getenv(CUT_VARIABLE) ?: "", job_id, cut))
        return cut->asked_mb;
    if (named && job_id)
        ask_for_facts(job_id, &facts);
    if (!facts.cut.asked_mb)
        return false;
    *cut = facts.cut;
    cut_print(text, sizeof text, job_id, cut);
    return setenv(CUT_VARIABLE, text, 1) == 0;
}

/* srun has parsed its options by now, so we start it again with one more, which overrides them. */
static void run_again_with(const char *option, int at)
{
    int count = 0;
    while (command_line[count])
        count++;
    char **argv = calloc(count + 3, sizeof *argv);
    if (!argv)
        return;
    argv[0] = program_invocation_name;
    memcpy(argv + 1, command_line, at * sizeof *argv);
    argv[at + 1] = (char *)option;
    memcpy(argv + at + 2, command_line + at, (count - at) * sizeof *argv);
    char program[PATH_MAX] = "";
    if (readlink("/proc/self/exe", program, sizeof program - 1) > 0) /* or ps would call it "exe" */
        execv(program, argv);
    free(argv);
}

void srun_fit_step(void)
{
    /* getopt has stopped at the step's own command, whose arguments we leave alone. */
    int options = optind - 1, at = 0;
    struct cut cut;
    if (atoi(getenv(STEP_VARIABLE) ?: "") == getpid()) /* we have started it again already */
        return;
    unsetenv(STEP_VARIABLE);
    const char *size = NULL, *option = NULL;
    for (size_t i = 0; !size && i < COUNT(forms); i++)
        size = value_of(option = forms[i].option, forms[i].shortest, options, &at);
    for (size_t i = 0; !size && i < COUNT(forms); i++)
        size = getenv(forms[i].variable), option = forms[i].option;
    if (!find_cut(options, &cut) || !size || !megabytes(size))
        return;
    char text[64];
    uint64_t put_mb = share_of_booking(megabytes(size), &cut);
    snprintf(text, sizeof text, "%d:%" PRIu64 ":%" PRIu64, getpid(), megabytes(size), put_mb);
    setenv(STEP_VARIABLE, text, 1);
    snprintf(text, sizeof text, "%s=%" PRIu64 "M", option, put_mb);
    run_again_with(text, at);
}
