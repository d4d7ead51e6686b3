/*
 * What the plugin leaves in the spool for `sfit-node agent`. node/spool.py reads the steps,
 * and node/agent/plugin_check.py the mark of slurmd.
 */
#define _GNU_SOURCE
#include <ctype.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include <slurm/slurm.h>

#include "shim.h"

#define QUOTED(text) #text
#define TEXT_OF(macro) QUOTED(macro)
/* No notes are written if the agent has been silent this long, or they would fill the disk. */
#define PULSE_FRESH_S 3600

/* The agent finds this in the file, and so can tell a stale plugin without loading it. */
__attribute__((used)) static const char built_for[] =
    "slurmfit built for " TEXT_OF(SLURM_VERSION_NUMBER) ", with growth 1";

const char *spool = "/var/spool/slurmfit";
static char note[PATH_MAX];

void notes_configure(int argc, char **argv)
{
    for (int i = 0; i < argc; i++)
        if (!strncmp(argv[i], "spool=", 6))
            spool = argv[i] + 6;
}

/* The name from `slurmd -N`, or else "@host", which tells the agent to look the host up. */
static void name_slurmd(char *name, size_t room)
{
    char *argument = NULL;
    size_t size;
    bool is_value = false;
    snprintf(name, room, "@host");
    FILE *arguments = fopen("/proc/self/cmdline", "re");
    while (arguments && getdelim(&argument, &size, '\0', arguments) > 0) {
        bool is_option = !strncmp(argument, "-N", 2);
        if (is_value || (is_option && argument[2]))
            snprintf(name, room, "%s", argument + 2 * !is_value);
        is_value = is_option && !argument[2];
    }
    if (arguments)
        fclose(arguments);
    free(argument);
}

/*
 * The lock lasts as long as slurmd does. So the mark is unlocked if slurmd started without the
 * plugin.
 */
void notes_mark_slurmd(void)
{
    char name[NAME_MAX], path[PATH_MAX], program[PATH_MAX] = "";
    Dl_info plugin;
    name_slurmd(name, sizeof name);
    mkdir(spool, 0755);
    snprintf(path, sizeof path, "%s/slurmd", spool);
    mkdir(path, 0755);
    snprintf(path, sizeof path, "%s/slurmd/%s", spool, name);
    int mark = open(path, O_RDWR | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0644);
    if (mark < 0)
        return;
    if (dladdr(built_for, &plugin) && readlink("/proc/self/exe", program, sizeof program - 1) > 0)
        dprintf(mark, "%s\n%s\n", plugin.dli_fname, program);
    fcntl(mark, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK});
}

static bool has_agent(void)
{
    char path[PATH_MAX];
    struct stat pulse;
    snprintf(path, sizeof path, "%s/pulse", spool);
    return stat(path, &pulse) == 0 && time(NULL) < pulse.st_mtime + PULSE_FRESH_S;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Only for a batch step. The job's variables can be forged, or inherited from another job's task. */
bool array_task_of(spank_t spank, uint32_t *array, uint32_t *task)
{
    return !spank_get_item(spank, S_JOB_ARRAY_ID, array) && !spank_get_item(spank, S_JOB_ARRAY_TASK_ID, task) &&
           *task < NO_VAL;
}

/* Notes the plan of a batch step that is to be watched. The job's owner can forge that plan. */
static void note_plan(spank_t spank, FILE *to)
{
    static char plan[32768];
    char nodes[16] = "";
    uint32_t step_id = 0, array, task;
    spank_get_item(spank, S_JOB_STEPID, &step_id);
    if (step_id != SLURM_BATCH_SCRIPT || spank_getenv(spank, ADDED_VARIABLE, plan, sizeof plan))
        return;
    for (const char *at = plan; *at; at++)
        if (!isgraph(*at & 0x7F) || *at & 0x80)
            return;
    spank_getenv(spank, "SLURM_JOB_NUM_NODES", nodes, sizeof nodes);
    bool is_task = array_task_of(spank, &array, &task);
    fprintf(to, "\fplan\n%.3f %u %d %s&nodes=%d", now(), is_task ? array : 0, is_task ? (int)task : -1, plan, atoi(nodes));
}

/* slurmstepd's own pid is passed in, since a hook may run in a process of its own. */
void notes_begin_step(spank_t spank, uint32_t job_id, pid_t stepd)
{
    char cgroup[PATH_MAX] = "";
    uid_t uid;
    const char *node = getenv("SLURMD_NODENAME");
    if (!node || !has_agent() || spank_get_item(spank, S_JOB_UID, &uid))
        return;
    cgroup_find_job(cgroup);
    snprintf(note, sizeof note, "%s/steps/%u.%d", spool, job_id, stepd);
    int fd = open(note, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
    static char whole[65536]; /* so that the agent never reads half of it */
    FILE *file = fd < 0 ? NULL : fdopen(fd, "w");
    if (!file) {
        *note = '\0';
        return;
    }
    setvbuf(file, whole, _IOFBF, sizeof whole);
    fprintf(file, "1\n%u\n%s\n%ld\n%s\n", uid, node, (long)time(NULL), cgroup);
    note_plan(spank, file);
    fclose(file);
}

static void copy_file(const char *cgroup, const char *name, int to)
{
    char path[PATH_MAX + NAME_MAX], text[8192];
    snprintf(path, sizeof path, "%s/%s", cgroup, name);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return;
    ssize_t length = read(fd, text, sizeof text);
    if (length > 0)
        dprintf(to, "\f%s\n%.*s", name, (int)length, text);
    close(fd);
}

/* The job's cgroup is about to go, so its last readings are taken here. */
void notes_end_step(int status)
{
    static const char *const files[] = {
        "memory.stat",     "memory.peak",    "memory.max",
        "memory.pressure", "memory.events",  "memory.max_usage_in_bytes",
        "memory.failcnt",  "memory.memsw.failcnt", "memory.limit_in_bytes",
    };
    char cgroup[PATH_MAX], ended[PATH_MAX + 8];
    struct rusage tasks;
    int fd = *note ? open(note, O_WRONLY | O_APPEND | O_NOFOLLOW | O_CLOEXEC) : -1;
    if (fd < 0)
        return;
    if (getrusage(RUSAGE_CHILDREN, &tasks) == 0)
        dprintf(fd, "\fmaxrss\n%ld\n", tasks.ru_maxrss);
    dprintf(fd, "\fend\n%.3f %d", now(), status);
    bool has_cgroup = cgroup_find_job(cgroup);
    for (size_t i = 0; has_cgroup && i < sizeof files / sizeof *files; i++)
        copy_file(cgroup, files[i], fd);
    close(fd);
    snprintf(ended, sizeof ended, "%s.ended", note);
    rename(note, ended);
    *note = '\0';
}
