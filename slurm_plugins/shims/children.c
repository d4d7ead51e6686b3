/* Starts the processes that work for the plugin, most of which are commands of sfit-node. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

#define MOST_VARIABLES 512

char *node_program;
static char *config;

void pass_only(const int *passed, int first, int count)
{
    int parked[count], end = first + count;
    for (int i = 0; i < count; i++)
        parked[i] = fcntl(passed[i], F_DUPFD_CLOEXEC, end);
    for (int i = 0; i < count; i++)
        dup2(parked[i], first + i);
    bool closed = false;
#ifdef SYS_close_range
    closed = syscall(SYS_close_range, end, ~0U, 0) == 0;
#endif
    for (int fd = end; !closed && fd < 65536; fd++)
        close(fd);
}

void execute(char **argv, char **variables, const int *passed, int first, int count)
{
    umask(022); /* slurmstepd has taken the job's, which could let its user write to root's files */
    pass_only(passed, first, count);
    execve(argv[0], argv, variables);
}

void node_find(int argc, char **argv)
{
    for (int i = 0; i < argc; i++) {
        if (!strncmp(argv[i], "node=", 5))
            node_program = argv[i] + 5;
        if (!strncmp(argv[i], "config=", 7) && asprintf(&config, "SFIT_CONFIG=%s", argv[i] + 7) < 0)
            config = NULL;
    }
}

/* Staging needs the key `tiers`. If the word is there for another reason, that only costs time. */
bool node_config_has_tiers(void)
{
    FILE *file = fopen(config ? strchr(config, '=') + 1 : "/etc/slurmfit/slurmfit.toml", "re");
    char *line = NULL;
    size_t size;
    bool is_found = false;
    while (file && !is_found && getline(&line, &size, file) > 0)
        is_found = line[strspn(line, " \t")] != '#' && strstr(line, "tiers");
    if (file)
        fclose(file);
    free(line);
    return is_found;
}

/*
 * The environment for sfit-node: a few of root's variables. With `job`, also its SLURM ones, but
 * none that could load code.
 */
char **node_environment(char **job)
{
    static char *variables[MOST_VARIABLES + 1];
    int count = 0;
    if (config)
        variables[count++] = config;
    for (char **own = environ; *own && count < MOST_VARIABLES; own++)
        if (!strncmp(*own, "PATH=", 5) || !strncmp(*own, "SLURM_CONF=", 11))
            variables[count++] = *own;
    for (; job && *job && count < MOST_VARIABLES; job++)
        if (!strncmp(*job, "SLURM", 5) && strncmp(*job, "SLURM_CONF=", 11))
            variables[count++] = *job;
    variables[count] = NULL;
    return variables;
}

int wait_for_child(pid_t child)
{
    int status = -1;
    while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    return status;
}

/* With vfork, since fork may not be called from one of its own handlers. */
int node_call(char **argv, bool is_quiet)
{
    if (!(argv[0] = node_program) || access(node_program, X_OK))
        return -1;
    int null = open("/dev/null", O_RDWR | O_CLOEXEC), streams[] = {null, null, is_quiet ? null : STDERR_FILENO};
    char **variables = node_environment(NULL);
    pid_t child = vfork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execute(argv, variables, streams, 0, 3);
        _exit(1);
    }
    close(null);
    return wait_for_child(child);
}

int call_within(unsigned seconds, int (*call)(spank_t), spank_t spank)
{
    pid_t child = fork();
    if (child == 0) {
        sigset_t none;
        sigemptyset(&none);
        signal(SIGALRM, SIG_DFL);
        sigprocmask(SIG_SETMASK, &none, NULL);
        alarm(seconds);
        _exit(call(spank));
    }
    int status = 0;
    while (child > 0 && (waitpid(child, &status, WUNTRACED) < 0 ? errno == EINTR : WIFSTOPPED(status)))
        if (WIFSTOPPED(status)) /* the job's user stopped it, so its alarm would never come */
            kill(child, SIGKILL);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 0;
}
