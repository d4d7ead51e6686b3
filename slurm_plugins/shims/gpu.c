/*
 * Tells whether a job that we moved to a smaller GPU ran out of its memory.
 *
 * Slurm does not limit GPU memory, so the only sign is what the job's framework prints.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shim.h"

/* A launcher's own report of the failure comes after the message, and may be long. */
#define TAIL_BYTES (4 << 20)

enum sign { SIGN_UNREADABLE, SIGN_NONE, SIGN_VAGUE, SIGN_SURE };

/* Sure signs can only come from a GPU. Vague ones count only if the job has failed. */
static const char *const sure_signs[] = {
    "CUDA out of memory",   "CUDA error: out of memory", "CUDA_ERROR_OUT_OF_MEMORY",
    "cuda.OutOfMemoryError", "cuda.memory.OutOfMemoryError", "cudaErrorMemoryAllocation",
    "STATUS_ALLOC_FAILED",  "RESOURCE_EXHAUSTED: Out of memory", "OOM when allocating tensor",
    "OUT_OF_DEVICE_MEMORY", "MEM_OBJECT_ALLOCATION_FAILURE", "Out of GPU memory",
    /* PyTorch asks NVML who holds the memory, to word its error. On MIG it is refused, and asserts. */
    "NVML_SUCCESS == r INTERNAL ASSERT FAILED",
};
static const char *const vague_signs[] = {
    "ut of memory", "OutOfMemory", "OUT_OF_MEMORY", "ResourceExhausted", "ailed to allocate",
    "NVML_SUCCESS == ", /* PyTorch's other assertions on the way to that error */
};

/* The script's stdout and stderr, as its own process finds them just before it starts. */
static struct output {
    char path[PATH_MAX];
    off_t began_at;
} *outputs;

void gpu_expect_output(void)
{
    outputs = mmap(0, 2 * sizeof *outputs, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (outputs == MAP_FAILED)
        outputs = NULL;
}

void gpu_note_output(void)
{
    for (int i = 0; outputs && i < 2; i++) {
        char link[32];
        struct stat file;
        snprintf(link, sizeof link, "/proc/self/fd/%d", STDOUT_FILENO + i);
        if (!fstat(STDOUT_FILENO + i, &file) && readlink(link, outputs[i].path, PATH_MAX - 1) > 0)
            outputs[i].began_at = file.st_size;
    }
}

/* Whether the text has one of the signs. Lines that `set -x` has echoed do not count. */
static bool holds(const char *text, size_t length, const char *const *signs, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        const char *at = text;
        for (; (at = memmem(at, text + length - at, signs[i], strlen(signs[i]))); at++) {
            const char *line_end = memrchr(text, '\n', at - text);
            if (*(line_end ? line_end + 1 : text) != '+')
                return true;
            at = memchr(at, '\n', text + length - at) ?: text + length - 1;
        }
    }
    return false;
}

static enum sign search(struct output *output)
{
    struct stat file;
    output->path[PATH_MAX - 1] = '\0';
    int fd = open(output->path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &file) || !S_ISREG(file.st_mode))
        return SIGN_UNREADABLE;
    off_t from = output->began_at <= file.st_size ? output->began_at : 0;
    if (from < file.st_size - TAIL_BYTES)
        from = file.st_size - TAIL_BYTES;
    char *text = malloc(TAIL_BYTES);
    ssize_t length = text ? pread(fd, text, TAIL_BYTES, from) : -1;
    if (length < 0)
        return SIGN_UNREADABLE;
    if (holds(text, length, sure_signs, COUNT(sure_signs)))
        return SIGN_SURE;
    return holds(text, length, vague_signs, COUNT(vague_signs)) ? SIGN_VAGUE : SIGN_NONE;
}

static bool become_user(spank_t spank)
{
    uid_t uid;
    gid_t gid, *groups;
    int count;
    if (spank_get_item(spank, S_JOB_UID, &uid) || spank_get_item(spank, S_JOB_GID, &gid) ||
        spank_get_item(spank, S_JOB_SUPPLEMENTARY_GIDS, &groups, &count))
        return false;
    return getuid() == uid || (!setgroups(count, groups) && !setgid(gid) && !setuid(uid));
}

/* Call this in a child that then exits: it gives up root, and frees nothing. */
static enum sign read_output(spank_t spank)
{
    if (!outputs || !become_user(spank))
        return SIGN_UNREADABLE;
    enum sign out = search(&outputs[0]), errors = search(&outputs[1]);
    return out >= SIGN_VAGUE && out > errors ? out : errors;
}

/* sbatch has left the request in the environment, where srun would ask for GPUs that are not there. */
void gpu_forget_request(spank_t spank)
{
    spank_unsetenv(spank, "SLURM_GPUS");
    spank_unsetenv(spank, "SLURM_GPUS_PER_NODE");
}

/* Slurm's fatal() exits with 1, which must not read as an answer. */
#define ANSWERED 64

static int answer_with_sign(spank_t spank)
{
    return ANSWERED + read_output(spank);
}

/*
 * If the job's output cannot be read, any failure may come from our move, except SIGKILL and
 * SIGTERM.
 */
void gpu_rescue_if_out_of_memory(spank_t spank, int status)
{
    int sign = call_within(START_PATIENCE_S, answer_with_sign, spank) - ANSWERED;
    int signal = WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status) - 128;
    bool failed = status && signal != SIGKILL && signal != SIGTERM;
    if (sign == SIGN_SURE || (failed && (sign != SIGN_NONE || this_step.facts.moved & MOVED_UNSEEN)))
        requeue_if_cut(this_step.job_id, KILL_GPU);
}
