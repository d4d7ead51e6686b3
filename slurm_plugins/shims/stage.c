/*
 * Gives the tasks of a staged job their view, and hands over to sfit-node.
 *
 * The batch task gets a mount namespace and a `mounter`, which runs as root outside the job and
 * starts whatever else is needed. The task then becomes the script's parent (script_parent.c). Other
 * tasks on that node join the same namespace (view.c). One on another node gets its own, with its
 * own mounter. If any of it fails to start, the job runs unstaged.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "shim.h"

#define MOUNTER_PATIENCE_MS 30000
#define WISHES_BYTES 32768
/* The descriptors that the mounter gets, from 3 on. */
enum { LINK, HOME_NAMESPACE, HOME_ROOT, DESCRIPTORS };
/* What the mounter is told of the job. See node/staged/job_start.py. */
static const char *const told[] = {
    "SLURM_HET_SIZE", "SLURM_JOB_NAME", "SLURM_JOB_NUM_NODES", "SLURM_RESTART_COUNT", WAIT_VARIABLE,
};

static char workdir[PATH_MAX] = "/", directory[PATH_MAX];
static char asked[WISHES_BYTES], added[WISHES_BYTES], refusal[512];
static int descriptors[DESCRIPTORS] = {-1, -1, -1};
static bool is_batch, is_last_step, nothing_is_here, has_joined;

/* script_parent.c as a program. Inside this file, it can never be missing or of another release. */
extern const char parent_program[] __attribute__((visibility("hidden")));
extern const char parent_program_end[] __attribute__((visibility("hidden")));
__asm__(".pushsection .rodata\n"
        "parent_program: .incbin \"" PARENT_PROGRAM "\"\n"
        "parent_program_end:\n"
        ".popsection");

void stage_configure(spank_t spank, bool batch)
{
    is_batch = batch;
    if (spank_getenv(spank, batch ? ASKED_VARIABLE : STAGED_VARIABLE, asked, sizeof asked))
        *asked = '\0';
    if (!batch || spank_getenv(spank, ADDED_VARIABLE, added, sizeof added))
        *added = '\0';
    if (batch)
        spank_unsetenv(spank, STAGED_VARIABLE);
}

void stage_note_workdir(void)
{
    if (!getcwd(workdir, sizeof workdir))
        strcpy(workdir, "/");
}

/* Our copying must not count against the job's memory, but it keeps to the job's cores. */
static void leave_job(void)
{
    cpu_set_t cores;
    bool has_cores = sched_getaffinity(0, sizeof cores, &cores) == 0;
    cgroup_leave_job();
    if (has_cores)
        sched_setaffinity(0, sizeof cores, &cores);
}

static void become_mounter(spank_t spank, int link)
{
    uid_t uid;
    gid_t gid, *groups;
    int count = 0;
    char job[16], user[16], group[16], *others = NULL;
    size_t length;
    if (spank_get_item(spank, S_JOB_UID, &uid) || spank_get_item(spank, S_JOB_GID, &gid) ||
        spank_get_item(spank, S_JOB_SUPPLEMENTARY_GIDS, &groups, &count))
        return;
    snprintf(job, sizeof job, "%u", this_step.job_id);
    snprintf(user, sizeof user, "%u", uid);
    snprintf(group, sizeof group, "%u", gid);
    FILE *list = open_memstream(&others, &length);
    for (int i = 0; list && i < count; i++)
        fprintf(list, "%u ", groups[i]);
    int null = open("/dev/null", O_RDWR);
    if (!list || fclose(list) || chdir("/") || setsid() < 0)
        return;
    descriptors[LINK] = fcntl(link, F_DUPFD, 3);
    for (int fd = 0; fd < 3; fd++)
        dup2(null, fd);
    char *step = is_batch ? "script" : is_last_step ? "finish" : "task", *node = getenv("SLURMD_NODENAME") ?: "";
    char *argv[15 + COUNT(told)] = {node_program, "mounter", step, node, job, user, group, others, workdir, asked, added};
    char value[4096], **next = argv + 11;
    for (size_t i = 0; i < COUNT(told); i++)
        if (!spank_getenv(spank, told[i], value, sizeof value) && asprintf(next, "%s=%s", told[i], value) > 0)
            next++;
    uint32_t array, task;
    if (is_batch && array_task_of(spank, &array, &task) && asprintf(next, "SLURM_ARRAY_JOB_ID=%u", array) > 0 &&
        asprintf(next + 1, "SLURM_ARRAY_TASK_ID=%u", task) > 0)
        next += 2;
    if (waiting_dependency() && asprintf(next, AFTER_VARIABLE "=%s", waiting_dependency()) > 0)
        next++;
    *next = NULL;
    leave_job();
    execute(argv, node_environment(NULL), descriptors, 3, DESCRIPTORS);
}

/* Returns why not, or NULL. */
static const char *start_mounter(spank_t spank)
{
    static char answer[sizeof refusal];
    int pair[2];
    if (!node_program || access(node_program, X_OK))
        return "sfit-node is not installed on this node";
    descriptors[HOME_NAMESPACE] = open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC);
    descriptors[HOME_ROOT] = open_dir(AT_FDCWD, "/");
    if (unshare(CLONE_NEWNS) || mount("", "/", NULL, MS_REC | MS_SLAVE, NULL))
        return "slurmd may not make a mount namespace";
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, pair))
        return strerror(errno);
    descriptors[LINK] = pair[0];
    pid_t child = fork();
    if (child == 0) { /* fork twice, so that the job has no child that it did not make */
        if (fork() == 0)
            become_mounter(spank, pair[1]);
        _exit(0);
    }
    close(pair[1]);
    wait_for_child(child);
    struct pollfd ready = {.fd = pair[0], .events = POLLIN};
    if (poll(&ready, 1, MOUNTER_PATIENCE_MS) <= 0 || read(pair[0], answer, sizeof answer - 1) <= 0)
        return "sfit-node did not start";
    if (*answer == 'N') /* Ready, provided that no setuid program gains rights from here on. */
        return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ? strerror(errno) : NULL;
    nothing_is_here = *answer == 'U'; /* Refused, and the job has staged nothing on this node. */
    return *answer == 'R' ? NULL : answer + 1;
}

static void close_descriptors(void)
{
    for (int i = 0; i < DESCRIPTORS; i++)
        if (descriptors[i] >= 0 && close(descriptors[i]) <= 0)
            descriptors[i] = -1;
}

static bool asks_to_write(void)
{
    return strstr(asked, "out=") || strstr(asked, "scratch=");
}

static bool is_in_spool(const char *folder, const char *name, int length)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s%.*s", spool, folder, length, name);
    return access(path, F_OK) == 0;
}

bool stage_is_on(void)
{
    return is_in_spool("stages", "", 0);
}

/* The service marks the job ready at submit. If it became ready later, the agent leaves a file. */
static bool may_be_staged_unasked(void)
{
    const char *key = strstr(added, "key=");
    int length = key ? strspn(key += 4, "0123456789abcdef") : 0;
    return length && strstr(added, "may_stage=") && (strstr(added, "ready=") || is_in_spool("ready/", key, length));
}

/* The step `sfit-node finish KEY` saves this node's outputs. NULL for any other step. */
static const char *key_of_last_step(spank_t spank)
{
    int count = 0;
    char **argv;
    bool is_ours = !spank_get_item(spank, S_JOB_ARGV, &count, &argv) && count == 3 && node_program &&
                   !strcmp(argv[0], node_program) && !strcmp(argv[1], "finish");
    return is_ours ? argv[2] : NULL;
}

/* A mounter runs that step outside the job. If none starts, the step runs as it is. */
static bool take_over_last_step(spank_t spank)
{
    const char *key = key_of_last_step(spank);
    if (!key)
        return false;
    snprintf(asked, sizeof asked, "key=%s", key);
    is_last_step = true;
    if (start_mounter(spank))
        close_descriptors();
    return true;
}

void stage_prepare_task(spank_t spank)
{
    if (!getcwd(directory, sizeof directory))
        *directory = '\0';
    if (!is_batch && (take_over_last_step(spank) || (has_joined = view_join(spank, true))))
        return;
    bool is_asked = strstr(asked, "in=") || asks_to_write();
    if (!is_asked && !(is_batch && (may_be_staged_unasked() || waiting_dependency())))
        return;
    const char *why_not = start_mounter(spank);
    if (!why_not && is_batch && !view_join(spank, false))
        why_not = "sfit-node did not start";
    if (why_not) {
        snprintf(refusal, sizeof refusal, "%s", is_asked ? why_not : "");
        close_descriptors();
    }
}

/* The task entered its directory before the mounts, so it is still in the shared one. */
static void enter_directory_again(spank_t spank)
{
    if (!is_batch && !strcmp(directory, "/tmp")) /* where Slurm goes if it finds no such directory */
        spank_getenv(spank, DIRECTORY_VARIABLE, directory, sizeof directory);
    if (*directory && chdir(directory))
        dprintf(STDERR_FILENO, "sfit: the working directory is not in the staged view\n");
}

/* The script's side of the fork. Each variable is NAME=VALUE and a NUL, and an empty one ends the list. */
static void wait_at_gate(spank_t spank, int gate)
{
    FILE *variables = fdopen(gate, "r");
    char *line = NULL, *value;
    size_t size;
    while (variables && getdelim(&line, &size, '\0', variables) > 0) {
        if (!(value = strchr(line, '='))) {
            fclose(variables);
            free(line);
            return;
        }
        *value++ = '\0';
        spank_setenv(spank, line, value, 1);
    }
    _exit(1);
}

/* Where programs in memory are forbidden, this process does the same work, but is larger. */
static void become_parent(pid_t script, char **variables)
{
    char pid[16];
    ssize_t size = parent_program_end - parent_program;
    snprintf(pid, sizeof pid, "%d", script);
    signal(SIGXFSZ, SIG_IGN);
    int program = memfd_create("sfit-node", MFD_CLOEXEC);
    if (write(program, parent_program, size) == size)
        fexecve(program, (char *[]){"sfit-node", "batch", pid, NULL}, variables);
    close(program);
    environ = variables;
    be_script_parent(script);
}

static void supervise(spank_t spank, char **variables)
{
    int gate[2];
    pid_t script = pipe2(gate, O_CLOEXEC) ? -1 : fork();
    if (script == 0) {
        close(gate[1]);
        wait_at_gate(spank, gate[0]);
    } else if (script > 0) {
        pass_only((int[]){descriptors[LINK], gate[1]}, 3, 2);
        become_parent(script, variables);
    }
}

/* The task inherits this descriptor. Without it, an automounter could unmount the directory. */
static void keep_in_use(char *path)
{
    openat(descriptors[HOME_ROOT], path + 1, O_PATH);
}

void stage_start_task(spank_t spank)
{
    char **job = NULL;
    bool has_view = has_joined || descriptors[LINK] >= 0;
    if (is_last_step && has_view)
        _exit(status_of_helper(descriptors[LINK]));
    if (*refusal)
        dprintf(STDERR_FILENO, "sfit: nothing is staged: %s\n", refusal);
    if (*refusal && is_batch)
        stage_make_scratch(asked);
    if (has_view && !has_joined && spank_get_item(spank, S_JOB_ENV, &job) == ESPANK_SUCCESS) {
        if (is_batch)
            supervise(spank, node_environment(job));
        else if ((has_view = status_of_helper(descriptors[LINK]) == 0))
            stage_for_each(asked, "out=", keep_in_use);
        close_descriptors();
    }
    if (has_view)
        enter_directory_again(spank);
    /*
     * A task with no view would miss the files that the script has written, and could give a wrong
     * result.
     */
    if (!is_batch && !has_view && asks_to_write() && !nothing_is_here) {
        dprintf(STDERR_FILENO, "sfit: this task cannot see the job's staged files, so it stops\n");
        _exit(1);
    }
}

void stage_end_task(spank_t spank)
{
    if (*asked || key_of_last_step(spank) || (is_batch && (may_be_staged_unasked() || waiting_dependency())))
        cgroup_remove_antechamber();
}
