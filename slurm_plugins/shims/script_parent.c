/*
 * `sfit-node batch`: the parent of a staged job's script, so that the job lasts until it is saved.
 * It passes signals on to the script, and has the worker do the rest (node/staged/task_link.py).
 *
 * It counts against the job's memory. So it is also built as a small program, which the plugin
 * carries inside its own file (stage.c).
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

/* A socket to the worker, and the pipe from which the script reads its variables before it starts. */
enum { WORKER = 3, GATE };
/* These five are as in staging/supervisor.py. */
#define UNSAVED_STATUS 74
#define BROADCAST_MS 50
#define TERM_TIMEOUT_MS 5000
#define KILL_TIMEOUT_MS 30000
static const int passed_on[] = {SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM, SIGTERM, SIGURG, SIGXCPU, SIGWINCH};
/* Time for processes that outlive the script, so that a `tee` can write its last lines. */
#define STRAGGLER_TIMEOUT_MS 1000

static char answer[1 << 17];
static sigset_t awaited;
static int probe_input = -1;
static pid_t probe;
static bool was_told_to_end;

/* Returns the length of `answer`, which is empty if the other end has gone. */
static size_t ask(int link, const char *request, int first, int second)
{
    char text[64];
    ssize_t length = send(link, text, snprintf(text, sizeof text, request, first, second), MSG_NOSIGNAL);
    if (length > 0)
        length = TEMP_FAILURE_RETRY(recv(link, answer, sizeof answer - 1, 0));
    answer[length = length > 0 ? length : 0] = '\0';
    return length;
}

static size_t ask_to_start(int link)
{
    int streams[] = {STDOUT_FILENO, STDERR_FILENO};
    union {
        char bytes[CMSG_SPACE(sizeof streams)];
        struct cmsghdr header;
    } sent = {.header = {.cmsg_len = CMSG_LEN(sizeof streams), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &(struct iovec){".", 1}, .msg_iovlen = 1,
                             .msg_control = &sent, .msg_controllen = sizeof sent};
    memcpy(CMSG_DATA(&sent.header), streams, sizeof streams);
    mode_t mask = umask(0);
    umask(mask);
    return sendmsg(link, &message, MSG_NOSIGNAL) > 0 ? ask(link, "start %d %d", getpid(), mask) : 0;
}

static bool read_status(int *status)
{
    return sscanf(answer, "%d", status) == 1;
}

int status_of_helper(int link)
{
    int status;
    return ask_to_start(link) && read_status(&status) ? status : 1;
}

static bool comes_within(int number, long ms)
{
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, number);
    struct timespec patience = {0, ms * 1000000};
    return TEMP_FAILURE_RETRY(sigtimedwait(&one, NULL, &patience)) == number;
}

/* The probe is an idle process in the job. If it got a signal too, so did the script. */
static void start_probe(void)
{
    int ends[2];
    if (pipe(ends))
        return;
    if ((probe = fork()) == 0) {
        dup2(ends[0], STDIN_FILENO);
        close(ends[1]), close(WORKER), close(GATE);
        /* A copy of slurmstepd would look to the listener like a setuid program. */
        if (prctl(PR_GET_DUMPABLE) != 1)
            execl("/usr/bin/unexpand", "unexpand", NULL);
        _exit(read(STDIN_FILENO, answer, 1));
    }
    close(ends[0]);
    probe_input = ends[1];
}

static void stop_probe(void)
{
    close(probe_input);
    if (probe > 0 && !kill(probe, SIGKILL)) /* the listener may have paused it */
        waitpid(probe, NULL, 0);
    probe = probe_input = -1;
}

static bool probe_also_got(int number)
{
    static unsigned long long pending;
    unsigned long long one = 1ULL << (number - 1);
    char path[32];
    poll(NULL, 0, BROADCAST_MS);
    snprintf(path, sizeof path, "/proc/%d/status", probe);
    read_from(AT_FDCWD, path, answer, sizeof answer);
    const char *field = strstr(answer, "ShdPnd:");
    pending |= field ? strtoull(field + strlen("ShdPnd:"), NULL, 16) : 0;
    stop_probe();
    start_probe();
    bool has_got = pending & one;
    pending &= ~one;
    return has_got;
}

static void start_script(size_t variables_length)
{
    sigemptyset(&awaited);
    sigaddset(&awaited, SIGCHLD);
    for (size_t i = 0; i < COUNT(passed_on); i++)
        sigaddset(&awaited, passed_on[i]);
    for (int number = SIGRTMIN; number <= SIGRTMAX; number++)
        sigaddset(&awaited, number);
    sigprocmask(SIG_BLOCK, &awaited, NULL);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    start_probe();
    answer[variables_length] = '\0'; /* an empty variable ends the list */
    ssize_t written = 0;
    for (size_t at = 0; at <= variables_length && written >= 0; at += written)
        written = write(GATE, answer + at, variables_length + 1 - at);
    close(GATE);
}

/*
 * Returns its exit status, or minus the signal that killed it. The user's own signals, as from
 * `kill $PPID`, are not passed on.
 */
static int wait_for_script(pid_t script)
{
    int status = 0;
    siginfo_t got;
    for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) != script && ended >= 0;) {
        if (ended || sigwaitinfo(&awaited, &got) < 0 || got.si_signo == SIGCHLD)
            continue;
        if (got.si_signo == SIGTERM) {
            was_told_to_end = true;
            ask(WORKER, "terminated", 0, 0);
        }
        if (!probe_also_got(got.si_signo) && !(getuid() && got.si_uid == getuid()))
            kill(script, got.si_signo);
    }
    stop_probe();
    was_told_to_end |= comes_within(SIGTERM, 0);
    return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

static long now_ms(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

static bool all_end_within(long ms)
{
    long deadline = now_ms() + ms;
    pid_t ended;
    while ((ended = waitpid(-1, NULL, WNOHANG)) > 0 || (ended == 0 && now_ms() < deadline))
        if (!ended)
            comes_within(SIGCHLD, 20);
    return ended < 0;
}

static void signal_descendants(int number)
{
    DIR *processes = opendir("/proc");
    for (struct dirent *entry; processes && (entry = readdir(processes));) {
        pid_t pid = atoi(entry->d_name), ancestor = pid;
        while (ancestor > 1 && (ancestor = parent_of(ancestor)) != getpid())
            continue;
        if (ancestor == getpid() && pid != ancestor)
            kill(pid, number);
    }
    if (processes)
        closedir(processes);
}

static void stop_stragglers(void)
{
    if (all_end_within(STRAGGLER_TIMEOUT_MS))
        return;
    signal_descendants(SIGTERM);
    long deadline = now_ms() + KILL_TIMEOUT_MS;
    for (long patience_ms = TERM_TIMEOUT_MS; !all_end_within(patience_ms) && now_ms() < deadline; patience_ms = 100)
        signal_descendants(SIGKILL);
}

static bool has_written_copies(void)
{
    char folder[32], *line = NULL;
    size_t size;
    bool is_found = false;
    snprintf(folder, sizeof folder, "/runs/job%s.", getenv("SLURM_JOB_ID") ?: "");
    FILE *mounts = fopen("/proc/self/mountinfo", "r");
    while (mounts && !is_found && getline(&line, &size, mounts) > 0)
        is_found = strstr(line, folder);
    return is_found;
}

/* Returns the job's status. The worker answers `stop` with "none" if the job is not being stopped. */
static int save(int status)
{
    if (!was_told_to_end || (ask(WORKER, "stop %d", status, 0) && !strcmp(answer, "none"))) {
        stop_stragglers();
        ask(WORKER, "finish %d", status, 0);
    }
    if (read_status(&status) || !has_written_copies())
        return status;
    const char *why = was_told_to_end ? "the job is being stopped; slurmfit will still save its files"
                                      : "the process that saves this job's files has died; the node's agent takes over";
    dprintf(STDERR_FILENO, "sfit: %s\n", why);
    return status ?: UNSAVED_STATUS;
}

/* Slurm tells a signal from an exit status, so we die as the script did. */
static _Noreturn void end_with(int status)
{
    if (status < 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        signal(-status, SIG_DFL);
        sigemptyset(&awaited);
        sigaddset(&awaited, -status);
        sigprocmask(SIG_UNBLOCK, &awaited, NULL);
        kill(getpid(), -status);
    }
    _exit(status < 0 ? 128 - status : status);
}

void be_script_parent(pid_t script)
{
    prctl(PR_SET_NAME, "sfit-node");
    signal(SIGPIPE, SIG_IGN);
    if (chdir("/"))
        end_with(1);
    size_t length = ask_to_start(WORKER);
    if (!strcmp(answer, "none"))
        end_with(UNSAVED_STATUS);
    start_script(strchr(answer, '=') ? length : 0);
    end_with(save(wait_for_script(script)));
}

#ifndef PARENT_PROGRAM
int main(int argc, char **argv)
{
    if (argc == 3)
        be_script_parent(atoi(argv[2]));
    return 2;
}
#endif
